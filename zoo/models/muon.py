"""An optimizer for stacks of weight matrices. torch's own Muon takes only single ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zoo.models.precision import at_least_float32

_MOMENTUM, _SQUARE_MOMENTUM = 0.9, 0.99
# Of the odd polynomial that moves singular values towards 1 (Jordan and others, 2024).
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315
_ITERATIONS = 3


class StackedMuon(torch.optim.Optimizer):
    """Muon for the groups that are marked "orthogonal", and AdamW for the others.

    Muon steps about equally far in every direction of a matrix's momentum. Neighbouring ramps are nearly the same
    input, and Adam needs several times as many steps to tell them apart.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0, "orthogonal": False})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for weight in (each for each in group["params"] if each.grad is not None):
                    move = (_muon if group["orthogonal"] else _adam)(weight.grad, self.state[weight])
                    if group["weight_decay"]:
                        weight.mul_(max(0.0, 1 - group["lr"] * group["weight_decay"]))
                    weight.sub_(move, alpha=group["lr"])
        return loss


def _muon(gradient: Tensor, state: dict[str, Any]) -> Tensor:
    if not state:
        state["momentum"] = torch.zeros_like(gradient)
    momentum = state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
    ahead = at_least_float32(gradient.lerp(momentum, _MOMENTUM))
    return orthogonalised(ahead.flatten(0, -3)).reshape(gradient.shape)


def _adam(gradient: Tensor, state: dict[str, Any]) -> Tensor:
    if not state:
        state.update(steps=0, momentum=torch.zeros_like(gradient), square=torch.zeros_like(gradient))
    state["steps"] += 1
    # Until there are enough steps to forget, both averages are plain means.
    momentum = state["momentum"].lerp_(gradient, max(1 - _MOMENTUM, 1 / state["steps"]))
    square = state["square"].lerp_(gradient.square(), max(1 - _SQUARE_MOMENTUM, 1 / state["steps"]))
    move: Tensor = momentum / square.sqrt().add_(1e-9)
    return move


def orthogonalised(matrices: Tensor) -> Tensor:
    """Each of `matrices` (count, rows, columns), with its larger singular values moved to about 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    # The iteration runs on the small Gram matrix, so the wide one is read only twice.
    gram = matrices @ matrices.mT
    size = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-24
    gram /= size
    largest = gram.norm(dim=(1, 2), keepdim=True) + 1e-12
    gram /= largest
    product: Tensor = (size * largest).rsqrt()
    for iteration in range(_ITERATIONS):
        factor = gram.baddbmm(gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        factor.diagonal(dim1=1, dim2=2).add_(_LINEAR)
        product = factor @ product if iteration else factor * product
        if iteration < _ITERATIONS - 1:
            gram = factor @ gram @ factor
    return product @ matrices
