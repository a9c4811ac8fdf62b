"""The best cut along one of the columns that a gate reads."""

from typing import NamedTuple

import torch
from torch import Tensor

_LEAST_MASS = 0.02  # of the heaviest row's
_SLOPE = 8.0  # logits for each standard deviation
_PSEUDO_ROWS = 0.5


class Stump(NamedTuple):
    """`gate` (features + 1,) reads `column` alone. `means` (2, outputs) are the targets' on its left and right."""

    column: int
    gate: Tensor
    means: Tensor


def purest_stump(gate: Tensor, x: Tensor, targets: Tensor, mass: Tensor, owners: Tensor) -> Stump | None:
    """The cut that leaves the least variance in `targets` (rows, outputs), if any column varies.

    A column's rows are ordered by its part of the gate's logit, which also places categories and missing cells.
    `x` (rows, features + 1) ends in a 1, and `mass` (rows,) weighs the rows.
    """
    arriving = mass > _LEAST_MASS * mass.max()
    x, targets, mass = x[arriving, :-1], targets[arriving], mass[arriving, None]
    overall = (mass * targets).sum(0) / mass.sum()
    deviations, best, stump = mass * (targets - overall), 0.0, None
    for column in owners[gate[:-1] != 0].unique().tolist():
        own = (owners == column).nonzero()[:, 0]
        parts, order = (x[:, own] @ gate[own]).sort()
        left, sums = mass[order].cumsum(0)[:-1], deviations[order].cumsum(0)[:-1]
        sides = torch.stack([left, mass.sum() - left])
        gains = sums.square().sum(1) * sides.reciprocal().sum(0)[:, 0] * (parts.diff() > 0)
        if len(gains) and (gain := float(gains[cut := int(gains.argmax())])) > best:
            alone = torch.zeros_like(gate)
            alone[own], alone[-1] = gate[own], -parts[cut : cut + 2].mean()
            means = overall + torch.stack([sums[cut], -sums[cut]]) / (sides[:, cut] + _PSEUDO_ROWS)
            best, stump = gain, Stump(column, alone * _SLOPE / parts.std(), means)
    return stump
