"""An optimizer for networks of one hidden layer, which needs a third of Adam's steps.

Neighbouring ramps are nearly the same input, and hidden units learn nearly the same thing. Adam moves each weight
on its own, so it takes many steps to tell either apart. Here weights (units, inputs) with gradient G move by

    L^(-1/2) momentum(G M)        L = the running mean of G M Gᵀ

M is the inverse of the inputs' second moments, which the model measures. L is one of the two factors of Shampoo
(Gupta, Koren and Singer 2018). Output weights have the same L over their units, and no M. All else follows Adam.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from zoo.callbacks.layers.pair.spectrum import times_blocks
from zoo.models.precision import at_least_float32

_MOMENTUM = 0.8
# A step's length, in units of the rate: of one unit's sum, of one unit's outgoing weights, and of a lone weight.
_STRIDES = {"inputs": 5.0, "outputs": 5.0, "other": 1.0}
_MOST_UNITS = 256  # beyond them, L would cost more than the steps that it saves
_NODES = 0.15, 0.7, 3.0
_TINY = 1e-30


class Shampoo(torch.optim.Optimizer):
    """Takes steps of about the same length along every axis of the inputs and of the units.

    Args:
        groups: Each has a "side": "inputs" for weights (..., units, inputs), "outputs" for weights
            (..., outputs, units), or "other".
        lr: The rate, which means about what it does for Adam.

    Example:
        >>> layer = torch.nn.Linear(3, 2)
        >>> optimizer = Shampoo([{"params": [layer.weight], "side": "inputs"}, {"params": [layer.bias]}], 0.05)
        >>> optimizer.adapt(whitening=torch.eye(3)[None], pace=1.0)
    """

    whitening: Tensor | None = None  # not under a parameter, whose state an edit may drop

    def __init__(self, groups: list[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, {"lr": lr, "side": "other", "pace": 1.0})

    def adapt(self, whitening: Tensor, pace: float) -> None:
        """Go on with M, as its blocks (count, size, size), and at the share `pace` of the scheduled rate."""
        self.whitening = whitening
        for group in self.param_groups:
            group["pace"] = pace

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"whitening": self.whitening}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.whitening = state_dict.get("whitening")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                side = group["side"]
                whitening = self.whitening if side == "inputs" else None
                for weight in (each for each in group["params"] if each.grad is not None):
                    move = _move(at_least_float32(weight.grad), self.state[weight], side, whitening)
                    weight.sub_(move, alpha=group["lr"] * group["pace"] * _STRIDES[side])
        return loss


def _move(gradient: Tensor, state: dict[str, Any], side: str, whitening: Tensor | None) -> Tensor:
    gradient = gradient.mT if side == "outputs" else gradient
    whitened = gradient if whitening is None else times_blocks(gradient, whitening.to(gradient))
    jointly = side != "other" and 1 < gradient.shape[-2] <= _MOST_UNITS
    if jointly:
        square = whitened @ gradient.mT
    elif side == "other":
        square = gradient * gradient
    else:
        square = (whitened * gradient).sum(-1, keepdim=True).abs_()
    # An edit leaves no state where the units have changed, unless they happen to be as many as the inputs.
    if "steps" not in state or state["square"].shape != square.shape:
        state.update(steps=0, momentum=torch.zeros_like(whitened), square=torch.zeros_like(square))
    elif state["square"].dtype != square.dtype:  # loading casts the state like the weights
        state.update(momentum=state["momentum"].to(square), square=state["square"].to(square))
    state["steps"] += 1
    # Until there are enough steps to forget, both averages are plain means.
    news = max(1 - _MOMENTUM, 1 / state["steps"])
    ahead = whitened.lerp(state["momentum"].lerp_(whitened, news), _MOMENTUM)
    square = state["square"].lerp_(square, news)
    move: Tensor = _inverse_root(square) @ ahead if jointly else ahead * (square + _TINY).rsqrt_()
    return move.mT if side == "outputs" else move


def _inverse_root(squares: Tensor) -> Tensor:
    """About the power -1/2 of `squares` (..., n, n), but bounded along their least eigenvalues.

    x^(-1/2) is the integral of 2 / (π (x + t²)) over t > 0. Three terms of it are near enough, and unlike an
    eigendecomposition they do not make a GPU wait for the host.
    """
    size = squares.diagonal(dim1=-2, dim2=-1).mean(-1, keepdim=True).abs_().add_(_TINY).sqrt_()
    nodes = size * _nodes(size.ndim, size.dtype, size.device)
    shifted = squares / nodes[..., None]
    shifted.diagonal(dim1=-2, dim2=-1).add_(nodes)
    inverses: Tensor = torch.linalg.inv_ex(shifted).inverse
    return inverses.sum(0)


@cache
def _nodes(ndim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(_NODES, dtype=dtype).view(-1, *[1] * ndim).to(device)
