"""Which units of a width add least loss when removed, and how the readers are refitted to do without them.

This is the optimal brain surgeon of Hassibi and Stork, on whole units and the factored curvature of `readings`. A
cost is ½ Σ (xᵀDg)² for the change D that removal and refitting make to the readers, so all layers compare.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ....edits import Ranking
from ...tracing.widths import Values, Width
from ..readings import TINY, Reading, whiten

_BLOCKS = 24  # a width is ranked in so many blocks of units, which is much faster than one unit at a time


class Ranked(NamedTuple):
    """A width's units in the order of their removal, and what each costs given those before it."""

    units: list[int]
    costs: list[float]


def rank(width: Width, readings: Sequence[Reading], limit: int, ranking: Ranking) -> Ranked:
    """The `limit` cheapest units. They go in blocks, so that the work is done in large matrix products."""
    if ranking != "loss":
        return _by_activation(width, readings, limit, ranking)
    readers = [_Reader(each, width.size) for each in readings]
    device = readings[0].gram.device
    units: list[int] = []
    costs: list[float] = []
    while len(units) < limit:
        alone = torch.zeros(width.size, device=device)
        for reader in readers:
            alone.index_add_(0, *reader.costs_alone())
        alone[units] = math.inf
        cheapest = alone.topk(min(math.ceil(width.size / _BLOCKS), limit - len(units)), largest=False)
        block = cheapest.indices
        if len(block) > 1:
            # Of two duplicate units each is cheap only while the other stays, so try the block before taking it.
            cheap = sum(each.remove(block, on_trial=True) for each in readers) <= 2 * cheapest.values[-1]
            block = torch.cat([block[:1], block[1:][cheap[1:]]])
        units += block.tolist()
        costs += torch.stack([each.remove(block) for each in readers]).sum(0).tolist()
    return Ranked(units, sorted(costs))


def _by_activation(width: Width, readings: Sequence[Reading], limit: int, ranking: Ranking) -> Ranked:
    """By the variance of a unit's activation, or by its sd times the summed outgoing weights."""
    values = torch.zeros(width.size, device=readings[0].gram.device)
    for each in readings:
        squares = each.gram.diagonal(dim1=1, dim2=2) / (each.weight[:, None] + TINY)
        value = (squares - each.mean.square()).clamp_min(0)
        if ranking != "variance":
            value = value.sqrt() * each.outgoing().abs().sum(2)
        values.index_add_(0, each.units, value.mean(0).view_as(each.columns).mean(1))
    cheapest = values.topk(limit, largest=False)
    return Ranked(cheapest.indices.tolist(), cheapest.values.tolist())


class _Reader:
    """One reading, updated by Gaussian elimination as units are removed. Its columns are standardised.

    Attributes:
        inverse: The inverse of the columns' correlation matrix.
        effect: Each column's outgoing weights times the gradient's sketch, which is how much it matters to the loss.
    """

    def __init__(self, reading: Reading, n_units: int) -> None:
        correlation, spread = reading.covariance()
        self.inverse = torch.cholesky_inverse(torch.linalg.cholesky(correlation))
        self.effect = reading.outgoing() @ reading.sketch * spread[:, :, None]
        self.units = reading.units
        self.columns = torch.arange(reading.columns.numel(), device=spread.device).view_as(reading.columns)
        self.alive = torch.ones_like(self.units, dtype=torch.bool)
        self.place_of = self.units.new_full((n_units,), -1)
        self.place_of[self.units] = torch.arange(len(self.units), device=spread.device)

    def costs_alone(self) -> tuple[Tensor, Tensor]:
        """The units that are left, and what each would cost if it were the next to go."""
        columns = self.columns[self.alive]
        blocks, effect = self.inverse[:, columns[:, :, None], columns[:, None]], self.effect[:, columns]
        whitened = effect / blocks.clamp_min(TINY).sqrt() if columns.shape[1] == 1 else whiten(blocks, effect)
        return self.units[self.alive], whitened.square().sum((0, 2, 3)) / 2

    def remove(self, block: Tensor, on_trial: bool = False) -> Tensor:
        """Take the units of `block` out one after another, and return their costs."""
        places = self.place_of[block]
        here = places >= 0
        columns = self.columns[places[here]].flatten()
        rows = self.inverse[:, columns]
        whitened = whiten(rows[:, :, columns], self.effect[:, columns])
        costs = torch.zeros(len(block), device=block.device)
        costs[here] = whitened.square().sum((0, 2)).view(-1, self.columns.shape[1]).sum(1) / 2
        if not on_trial:
            stand_ins = whiten(rows[:, :, columns], rows)
            self.effect.baddbmm_(stand_ins.mT, whitened, alpha=-1)
            self.inverse.baddbmm_(stand_ins.mT, stand_ins, alpha=-1)
            self.alive[places[here]] = False
        return costs


def refit(values: Values, readings: Sequence[tuple[Reading, Sequence[int]]]) -> None:
    """Put into `values` a reader's weight and bias, refitted by least squares without each reading's given units."""
    weight = None
    for reading, removed in readings:
        place, bias = reading.slot.place, reading.bias
        gone = torch.isin(reading.units, reading.units.new_tensor(removed))
        gone = gone.repeat_interleave(reading.columns.shape[1])
        if reading.slot.traced.tied or not gone.any():
            continue
        if weight is None:
            values[place] = weight = reading.editable(place.tensor.detach())
        matrix, columns = reading.matrix(weight), reading.columns.flatten()
        correlation, spread = reading.covariance()
        old = matrix[:, columns].float()
        change, kept = -old, correlation[:, ~gone]
        lost = kept[:, :, gone] @ (old * spread[:, :, None])[:, gone]
        made_up = torch.cholesky_solve(lost, torch.linalg.cholesky(kept[:, :, ~gone]))
        # A unit that was zero on every row has no variance, and so gets no share of the removed units' weights.
        change[:, ~gone] = made_up / spread[:, ~gone, None] * (spread[:, ~gone, None] > 2 * TINY**0.5)
        matrix[:, columns] = (old + change).to(matrix)
        if bias:
            offset = (reading.mean[:, None] @ change).flatten()
            values[bias] = values.get(bias, bias.tensor.detach()) - offset.to(bias.tensor)
