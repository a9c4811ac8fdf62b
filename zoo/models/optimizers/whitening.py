"""Seeing through correlated inputs, at a cost in proportion to their number.

Only the strongest directions of the rows are measured. Beyond them, inputs count as uncorrelated.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zoo.models.precision import at_least_float32, exact_product

_SAMPLE_ROWS = 2048
_POWER_STEPS = 2
_AXES = 32
_LEAST_DAMPING = 0.02
_MOMENTUM, _SQUARE_MOMENTUM = 0.8, 0.95
_TINY = 1e-20


def spread_rows(x: Tensor) -> Tensor:
    """Enough rows, from all over `x`, to show its principal axes."""
    return x[:: math.ceil(len(x) / _SAMPLE_ROWS)]


def principal_axes(x: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The largest mean squares (n,) of rows `x` (rows, inputs), least first, and their directions (inputs, n).

    They are exact where there are at most `most` inputs. No global random number is drawn.
    """
    rows = at_least_float32(spread_rows(x)).cpu().contiguous()
    basis = torch.eye(min(most, x.shape[1]), dtype=rows.dtype)
    if x.shape[1] > most:
        basis = torch.randn(x.shape[1], most, dtype=rows.dtype, generator=torch.Generator().manual_seed(0))
        for _ in range(_POWER_STEPS):
            basis = torch.linalg.qr(rows.T @ (rows @ basis)).Q
        rows = rows @ basis
    squares, turn = torch.linalg.eigh((rows.T @ rows / len(rows)).double())
    return squares.clamp_min(0).to(x.device, rows.dtype), (basis @ turn.to(basis)).to(x.device)


class WhitenedAdam(torch.optim.Optimizer):
    """Adam with one step size for each gate and each leaf, in which the gates see whitened inputs.

    A step moves a gate's logits by about its rate however many inputs it has, and as readily along a faint direction
    of the rows as along a strong one. The moments start afresh when the tree changes shape.

    Args:
        groups: Each tensor has a line for a node. Those of the group marked "whitened" are (gates, inputs).
        inputs: What the gates read, (rows, inputs).
        damping: Added to the variance along each direction, where a standardised feature's is 1.
    """

    def __init__(self, groups: list[dict[str, Any]], inputs: Tensor, damping: float = 0.0) -> None:
        super().__init__(groups, {"lr": 0.0, "whitened": False})
        squares, axes = principal_axes(inputs, _AXES)
        squares = squares + (_LEAST_DAMPING + damping)
        rest = 1 / float(squares[0])
        like = at_least_float32(groups[0]["params"][0])
        self._inverse = rest, axes.to(like), (axes * (1 / squares - rest)).T.to(like)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_inverse": self._inverse}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for weight in (each for each in group["params"] if each.grad is not None):
                    gradient = at_least_float32(weight.grad)
                    heading = self._whitened(gradient) if group["whitened"] else gradient
                    _move(weight, gradient, heading, self.state[weight], group["lr"])
        return loss

    def _whitened(self, gradient: Tensor) -> Tensor:
        """Times the inverse of the inputs' second moments, in which all but the strongest axes count alike."""
        rest, axes, corrections = self._inverse
        return exact_product(exact_product(gradient, axes), corrections).add_(gradient, alpha=rest)


def _move(weight: Tensor, gradient: Tensor, heading: Tensor, state: dict[str, Any], lr: float) -> None:
    if not state:
        state.update(steps=0, momentum=torch.zeros_like(weight), square=weight.new_zeros(len(weight)))
    state["steps"] += 1
    # Until there are enough steps to forget, the average is a plain mean.
    share = max(1 - _SQUARE_MOMENTUM, 1 / state["steps"])
    square, heading = state["square"].lerp_((heading * gradient).sum(1).to(weight), share), heading.to(weight)
    ahead = heading.lerp(state["momentum"].lerp_(heading, 1 - _MOMENTUM), _MOMENTUM)
    weight.addcmul_(ahead, square.clamp_min(_TINY).rsqrt_()[:, None], value=-lr)
