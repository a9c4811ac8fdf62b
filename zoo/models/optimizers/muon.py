"""An optimizer for stacks of weight matrices. torch's own Muon takes only single ones."""

from typing import Any

import torch
from torch import Tensor

from zoo.models.numerics.precision import UNDERFLOW, at_least_float32
from zoo.models.optimizers.capturable import (
    MOMENTUM,
    SQUARE_MEMORY,
    Capturable,
    Number,
    blend_in,
    count_step,
    descend,
)

# Two odd polynomials, each a minimax fit. One after the other, they take singular values from 0.03 to 1 to 1 ± 0.39.
_POLYNOMIALS = (7.2994, -20.1711, 14.4541), (2.9251, -2.1883, 0.4762)


class StackedMuon(Capturable):
    """Muon (Jordan and others, 2024) for the groups that are marked "orthogonal", and AdamW for the others.

    Muon steps about equally far in every direction of a matrix's momentum. Neighbouring ramps are nearly the same
    input, and Adam needs several times as many steps to tell them apart.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0, "orthogonal": False})

    def numbers(self, group: dict[str, Any]) -> tuple[float, ...]:
        """The rate, and the share of a weight that its decay leaves."""
        return group["lr"], max(0.0, 1 - group["lr"] * group["weight_decay"])

    def update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any], *numbers: Number) -> None:
        lr, kept = numbers
        if group["weight_decay"]:
            weight.mul_(kept)
        descend(weight, (_muon if group["orthogonal"] else _adam)(gradient, self.state[weight]), lr)


def _muon(gradient: Tensor, state: dict[str, Any]) -> Tensor:
    if not state:
        state["momentum"] = torch.zeros_like(gradient)
    momentum = state["momentum"].lerp_(gradient, 1 - MOMENTUM)
    ahead = at_least_float32(gradient.lerp(momentum, MOMENTUM))
    return orthogonalised(ahead.flatten(0, -3)).view_as(gradient)


def _adam(gradient: Tensor, state: dict[str, Any]) -> Tensor:
    if not state:
        state.update(steps=0, momentum=torch.zeros_like(gradient), square=torch.zeros_like(gradient))
    share = count_step(state, gradient)
    momentum = blend_in(state["momentum"], gradient, share, MOMENTUM)
    square = blend_in(state["square"], gradient * gradient, share, SQUARE_MEMORY)
    return momentum / square.sqrt().clamp_min_(1e-9)


def orthogonalised(matrices: Tensor) -> Tensor:
    """Each of `matrices` (count, rows, columns), with its larger singular values moved to about 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    # The polynomials are taken of the small Gram matrix, so the wide one is read only twice.
    gram = matrices.bmm(matrices.mT)
    size = torch.linalg.vector_norm(gram, dim=(1, 2), keepdim=True).clamp_min_(UNDERFLOW**0.5)
    first = _factor(gram.div_(size), *_POLYNOMIALS[0])
    second = _factor(first.bmm(gram).bmm(first), *_POLYNOMIALS[1])
    return second.bmm(first).mul_(size.rsqrt_()).bmm(matrices)


def _factor(gram: Tensor, linear: float, cubic: float, quintic: float) -> Tensor:
    factor = gram.baddbmm(gram, gram, beta=cubic, alpha=quintic)
    factor.diagonal(dim1=1, dim2=2).add_(linear)
    return factor
