"""Removing hidden units, and folding what they did into the bias and the units that remain."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...policies.base import PRUNING_MARGIN
from .quadratic import TINY, Quadratic


class Removals(NamedTuple):
    """Units in the order of their removal.

    Attributes:
        outgoing: The reader's weights beforehand, (units, out), then a row of zeros for a bias.
        stand_ins: For each removal, 1 for the unit, and minus the coefficients of its regression on those that remain.
    """

    units: list[int]
    costs: list[float]
    outgoing: Tensor
    stand_ins: list[Tensor]

    def fold(self, count: int, n_units: int) -> tuple[Tensor, Tensor]:
        """The reader's weights (out, units) after the first `count` removals, and what to add to its bias."""
        outgoing = self.outgoing.clone()
        for unit, stand_ins in zip(self.units[:count], self.stand_ins, strict=False):
            outgoing.addr_(stand_ins, outgoing[unit].clone(), alpha=-1)
        return outgoing[:n_units].T, outgoing[n_units:].sum(0)


def cheapest_units(loss: Quadratic, incoming: Tensor, limit: int) -> Removals:
    """The `limit` units whose removal, one after another, adds least loss once the other weights are refitted.

    This is the optimal brain surgeon of Hassibi and Stork, on whole units. A cost is net of the prior's penalty
    on the unit's `incoming` weights (units, in), and of `PRUNING_MARGIN` times its complexity penalty.
    """
    inverse, count = loss.inverse_gram.clone(), len(incoming)
    squares = loss.centred(loss.sample.hidden).square().T
    # How a unit's curvature is spread over the outputs, since the Gram matrix knows only their mean.
    spread = squares @ loss.sample.curvature + TINY
    spread = (spread / spread.mean(1, keepdim=True)).cpu().double()
    refund = (
        loss.decay * incoming.square().sum(1) / 2
        + PRUNING_MARGIN * loss.complexity_penalty * loss.present_degrees_of_freedom
    )
    refund = refund.cpu().double()
    outgoing = torch.nn.functional.pad(loss.outgoing.cpu().double(), (0, 0, 0, len(inverse) - count))
    removals = Removals([], [], outgoing.clone(), [])
    for _ in range(limit):
        costs = (outgoing[:count].square() * spread).sum(1) / inverse.diag()[:count] / 2 - refund
        costs[removals.units] = torch.inf
        unit = int(costs.argmin())
        stand_ins = inverse[unit] / inverse[unit, unit]
        outgoing.addr_(stand_ins, outgoing[unit].clone(), alpha=-1)
        inverse.addr_(inverse[unit].clone(), stand_ins, alpha=-1)
        removals.units.append(unit)
        removals.costs.append(float(costs[unit]))
        removals.stand_ins.append(stand_ins)
    return removals
