"""New units for any kind of width: draw some at random, and estimate how much loss each would remove.

Candidates for all widths enter one trial together, with zero outgoing weights. A candidate is worth the share of the
gradient at its readers that a regression on its activation explains, beyond what the present units do. Its slope is
estimated on each half of the rows. The product of the two is an unbiased estimate of the squared slope.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...edits import NEW, Edit, Offer
from ...probing.probe import Probe
from ..tracing.dims import Sizes
from ..tracing.tally import Ledger, Tally
from ..tracing.widths import Group, Values, Width, replacing, resize, select, values_of
from .readings import TINY, Reading, measure, whiten

_LEAST_CANDIDATES = 16  # lets a very narrow layer more than double


def offer_units(
    probe: Probe,
    parameters: Ledger,
    cost: Ledger,
    work: Ledger,
    rooms: Mapping[Group, int],
    budget: float,
    bar: float,
) -> Offer:
    """Offer to double each group, as far as it has room and the model's `parameters` stay within `budget`.

    The units are in the order of the share of the gradient that they explain for their `cost`, which is scaled so that
    the whole model costs its parameters. Those under `bar` are offered at no gain. `work` gives the slowdowns.
    """
    tally = Tally(parameters, rooms)
    moves = {}
    for group, room in rooms.items():
        affordable = (budget - tally.total) / tally.change(group, 1)
        least = max(_LEAST_CANDIDATES // group.stride(group.widths[0]), 1)
        lengths = group.moves(group.size + room, max(int(min(group.size, 2 * max(affordable, 0))), least))
        if lengths and affordable >= lengths[0]:
            moves[group] = lengths
    counts = {group: sum(lengths) for group, lengths in moves.items()}
    if not counts:
        return Offer()
    by_width = {width: count * group.stride(width) for group, count in counts.items() for width in group}
    sizes = {width.atom: width.size + count for width, count in by_width.items()}
    values = _widened(by_width, sizes)
    readings = measure(probe, [*by_width], replacing(values), sizes, with_slopes=True)
    shares = {width: _shares(width, readings.get(width, ()), count) for width, count in by_width.items()}
    widened, slowed = Tally(cost, counts, sizes), Tally(work, counts)
    scale = parameters.total / sum(term.cost for term in cost.terms if term.dims)
    # A unit that does no work in inference, as in an auxiliary head, still costs something.
    prices = {group: max(widened.change(group, 1) * scale, 1.0) for group in counts}
    chosen: list[tuple[Group, int]] = []
    gains: list[float] = []
    model_costs: list[int] = []
    slowdowns: list[float] = []
    blocked = set()
    for rate, share, group, length in _best_first(shares, moves, prices):
        if group in blocked or tally.total + tally.change(group, length) > budget:
            blocked.add(group)
            continue
        chosen.append((group, length))
        # For a single output under a squared loss this is exact.
        gains.append(share * probe.n_rows / 2 if rate > bar else 0.0)
        model_costs.append(tally.apply(group, length))
        slowdowns.append(slowed.apply(group, length) / work.total)

    def take(count: int) -> Edit:
        added = {group: sum(length for each, length in chosen[:count] if each is group) for group in counts}
        taken = {width: added[group] * group.stride(width) for group in counts for width in group}
        best = {width: shares[width].topk(taken[width]).indices + width.size for width in taken}
        units = {width: torch.cat([torch.arange(width.size), best[width]]) for width in taken}
        sources = {width: each.where(each < width.size, NEW) for width, each in units.items()}
        return resize(select(values, units, sizes), sources)

    return Offer(gains, take, model_costs=model_costs, slowdowns=slowdowns)


def _best_first(
    shares: dict[Width, Tensor], moves: dict[Group, list[int]], prices: dict[Group, float]
) -> list[tuple[float, float, Group, int]]:
    """For each move of a group: its share of the gradient divided by its cost, that share, the group and its length."""
    counts = {group: sum(lengths) for group, lengths in moves.items()}
    explained = {group: sum(float(shares[width].sum()) for width in group) for group in counts}
    overall = sum(explained.values()) / sum(prices[group] * count for group, count in counts.items())
    found = []
    for group, count in counts.items():
        # Shrunk halfway to the network's mean, since a narrow or dead layer hides the worth of those before it.
        rate = (explained[group] / count / prices[group] + overall) / 2
        # Noise can take the estimate below zero. The units must still be on offer, for a size that is asked for.
        rate = max(rate, TINY / prices[group])
        size, added = group.size, 0
        for length in moves[group]:
            # One candidate's share is mostly noise, so the group's total is spread in inverse proportion to the width.
            fall = (size + count / 2) / (size + added + length / 2)
            found.append((rate * fall**2, rate * fall * prices[group] * length, group, length))
            added += length
    return sorted(found, key=lambda each: -each[0])


def _widened(counts: Mapping[Width, int], sizes: Sizes) -> Values:
    """The widths' tensors with `counts` more units, which nothing reads yet, and so with the new `sizes`.

    A new unit has random incoming weights, from new units too, and no bias. In all else, such as a norm's scale or a
    depthwise filter, it copies one of the old.
    """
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
            spread = math.prod(value.shape[axis] for axis in slot.traced.read) ** -0.5
            if "normalised" in width.atom.traits or not slot.traced.read:
                # As large as the old units, so that the statistics which they share move little.
                spread = float(along[~new].square().mean().sqrt())
            along[new] = torch.randn_like(along[new]) * spread
        elif slot.reads or slot.place.name.endswith(("bias", "running_mean")):
            along[new] = 0
    return values


def _shares(width: Width, readings: Sequence[Reading], count: int) -> Tensor:
    """The share of the gradient at the readers that each of `count` candidates explains, given the units before it."""
    found = torch.zeros(width.size + count)
    for reading in readings:
        correlation, spread = reading.covariance()
        slopes = reading.slopes / spread[:, :, None]
        if reading.bias:
            slopes = slopes - (reading.mean / spread)[:, :, None] * reading.drift[:, :, None]
        # The present units come first, so they are regressed out of each candidate.
        first, second = whiten(correlation, slopes)
        explained = (4 * first * second).sum(2) / (reading.rows + TINY)
        by_unit = explained.sum(0).view_as(reading.columns).sum(1)
        found.index_add_(0, reading.units.cpu(), by_unit.cpu())
    # The parts of one reader have the same gradient.
    energy = {(each.slot.place, each.matrix): float(each.energy.sum()) for each in readings}
    return found[width.size :] / (sum(energy.values()) + TINY)
