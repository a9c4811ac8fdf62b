"""New units for any kind of width: draw some at random, and measure what each would buy.

Candidates for all widths enter one trial together, with zero outgoing weights. A candidate is worth the share of the
gradient at its readers that a regression on its activation explains, beyond what the present units do. The slope is
measured on two halves of the rows and the two are multiplied, so that chance adds nothing on average.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .readings import TINY, Reading
from .widths import Values, Width, select, values_of

_RIDGE = 0.1


def widened(counts: Mapping[Width, int]) -> Values:
    """The widths' tensors with so many more units each, which nothing reads yet.

    A new unit has random incoming weights, from new units too, and no bias. In all else, such as a norm's scale or a
    depthwise filter, it copies one of the old.
    """
    sizes = {width.atom: width.size + count for width, count in counts.items()}
    units = {
        width: torch.cat([torch.arange(width.size), torch.randint(width.size, (count,))])
        for width, count in counts.items()
    }
    values = select(values_of(counts), units)
    slots = [(width, slot) for width in counts for slot in width.slots]
    for width, slot in sorted(slots, key=lambda each: each[1].makes):
        value = values[slot.place]
        along, new = value.movedim(slot.axis, 0), width.owners(slot, sizes) >= width.size
        if slot.makes:
            fan_in = math.prod(value.shape[axis] for axis in slot.traced.read)
            along[new] = torch.randn_like(along[new]) / fan_in**0.5
        elif slot.reads or slot.place.name.endswith(("bias", "running_mean")):
            along[new] = 0
    return values


def shares(width: Width, readings: Sequence[Reading], count: int) -> Tensor:
    """The share of the gradient at the readers that each of `count` candidates explains, given the units before it."""
    found = torch.zeros(width.size + count)
    for reading in readings:
        correlation, spread = reading.covariance(_RIDGE)
        # The present units come first, so the factor takes out of each candidate all that stands before it.
        slopes = reading.slopes / spread[:, :, None]
        if reading.bias:
            slopes = slopes - (reading.mean / spread)[:, :, None] * reading.drift[:, :, None]
        first, second = torch.linalg.solve_triangular(torch.linalg.cholesky(correlation), slopes, upper=False)
        explained = (4 * first * second).sum(2) / (reading.rows + TINY)
        by_unit = explained.sum(0).view_as(reading.columns).sum(1)
        found.index_add_(0, reading.units.cpu(), by_unit.cpu())
    # The parts of one reader have the same gradient.
    energy = {(each.slot.place, each.matrix): float(each.energy.sum()) for each in readings}
    return found[width.size :] / (sum(energy.values()) + TINY)
