"""An optimizer for stacks of weight matrices. torch's own Muon takes only single ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zoo.models.precision import at_least_float32

_MOMENTUM, _SQUARE_MOMENTUM = 0.75, 0.99
# Two odd polynomials, each a minimax fit. One after the other, they take singular values from 0.03 to 1 to 1 ± 0.39.
_POLYNOMIALS = (7.2994, -20.1711, 14.4541), (2.9251, -2.1883, 0.4762)
_LEAST_SIZE = 1e-17  # the square of anything smaller underflows


class StackedMuon(torch.optim.Optimizer):
    """Muon (Jordan and others, 2024) for the groups that are marked "orthogonal", and AdamW for the others.

    Muon steps about equally far in every direction of a matrix's momentum. Neighbouring ramps are nearly the same
    input, and Adam needs several times as many steps to tell them apart.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0, "orthogonal": False})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                lr, rule = group["lr"], _muon if group["orthogonal"] else _adam
                for weight in (each for each in group["params"] if each.grad is not None):
                    if group["weight_decay"]:
                        weight.mul_(max(0.0, 1 - lr * group["weight_decay"]))
                    rule(weight, weight.grad, self.state[weight], lr)
        return loss


def _muon(weight: Tensor, gradient: Tensor, state: dict[str, Any], lr: float) -> None:
    if not state:
        state["momentum"] = torch.zeros_like(gradient)
    momentum = state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
    ahead = at_least_float32(gradient.lerp(momentum, _MOMENTUM))
    weight.sub_(orthogonalised(ahead.flatten(0, -3)).view_as(weight), alpha=lr)


def _adam(weight: Tensor, gradient: Tensor, state: dict[str, Any], lr: float) -> None:
    if not state:
        state.update(steps=0, momentum=torch.zeros_like(gradient), square=torch.zeros_like(gradient))
    state["steps"] += 1
    # Until there are enough steps to forget, both averages are plain means.
    momentum = state["momentum"].lerp_(gradient, max(1 - _MOMENTUM, 1 / state["steps"]))
    square = state["square"].lerp_(gradient * gradient, max(1 - _SQUARE_MOMENTUM, 1 / state["steps"]))
    weight.addcdiv_(momentum, square.sqrt().clamp_min_(1e-9), value=-lr)


def orthogonalised(matrices: Tensor) -> Tensor:
    """Each of `matrices` (count, rows, columns), with its larger singular values moved to about 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    # The polynomials are taken of the small Gram matrix, so the wide one is read only twice.
    gram = matrices.bmm(matrices.mT)
    size = torch.linalg.vector_norm(gram, dim=(1, 2), keepdim=True).clamp_min_(_LEAST_SIZE)
    first = _factor(gram.div_(size), *_POLYNOMIALS[0])
    second = _factor(first.bmm(gram).bmm(first), *_POLYNOMIALS[1])
    return second.bmm(first).mul_(size.rsqrt_()).bmm(matrices)


def _factor(gram: Tensor, linear: float, cubic: float, quintic: float) -> Tensor:
    factor = gram.baddbmm(gram, gram, beta=cubic, alpha=quintic)
    factor.diagonal(dim1=1, dim2=2).add_(linear)
    return factor
