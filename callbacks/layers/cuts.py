"""The removals that all widths offer, put in one order: to meet a budget, or by their cost in nats."""

import heapq
from collections import Counter
from dataclasses import dataclass, replace
from itertools import takewhile

import torch

from ..edits import Offer
from ..probing.probe import Probe
from . import surgeon
from .readings import TINY, Reading
from .widths import Group, Tally, Values, Width, replacing, without

_BUDGET_TOLERANCE = 0.005
# A smaller share of the parameters is not worth another pass over the sample.
_LEAST_SAVING = 0.04


@dataclass
class Cuts:
    """The removals on offer. An order of them lists, for each, the group that loses its next unit."""

    total: int
    costs: dict[Group, list[float]]
    ranked: dict[Width, surgeon.Ranked]
    readings: dict[Width, list[Reading]]

    def towards(self, budget: int) -> tuple[list[Group], list[float]]:
        """The cheapest for each parameter first. Near the budget, smaller units go in the place of a large one."""
        tally, groups = Tally(self.total, self.costs), [*self.costs]
        order: list[Group] = []
        costs: list[float] = []
        too_large: list[tuple[int, float, int]] = []
        heap = sorted(
            (self.costs[each][0] / -tally.change(each, -1), at, 0) for at, each in enumerate(groups)
        )
        while heap and tally.total > budget:
            _, at, turn = heapq.heappop(heap)
            group, saving = groups[at], -tally.change(groups[at], -1)
            if tally.total - saving < budget * (1 - _BUDGET_TOLERANCE):
                too_large.append((saving, self.costs[group][turn], at))
                continue
            tally.apply(group, -1)
            order.append(group)
            costs.append(self.costs[group][turn])
            if turn + 1 < len(self.costs[group]):
                heapq.heappush(heap, (self.costs[group][turn + 1] / saving, at, turn + 1))
        if tally.total > budget and too_large:
            _, cost, at = min(too_large)
            order.append(groups[at])
            costs.append(cost)
        return order, costs

    def offer(self, order: list[Group], costs: list[float]) -> Offer:
        tally = Tally(self.total, self.costs)
        parameters = [tally.apply(group, -1) for group in order]
        return Offer(costs, lambda count: without(*self.folded(order[:count])), parameters=parameters)

    def folded(self, order: list[Group]) -> tuple[Values, dict[Width, list[int]]]:
        removed = {
            width: self.ranked[width].units[:count]
            for group, count in Counter(order).items()
            for width in group
        }
        values: Values = {}
        for width, units in removed.items():
            surgeon.fold(values, self.readings[width], units)
        return values, removed

    @torch.no_grad()
    def in_nats(self, probe: Probe, offer: Offer, order: list[Group], bar: float) -> Offer:
        """Scale the costs by what the loss really does, in which no kind of task is assumed.

        The readers are changed as for all removals, and by as much the other way, so that the slope cancels and
        the curvature remains. Squared gradients over curvature are the loss's dispersion: how much of it is a nat.
        """
        values, _ = self.folded(order)
        mirrored = {place: 2 * place.tensor - value for place, value in values.items()}
        now, there, opposite = (probe.noisy_loss(replacing(each)) for each in ({}, values, mirrored))
        bend = ((there + opposite) / 2 - now) * probe.n_sampled
        noise = sum(offer.values) / max(bend, TINY) + TINY
        costs = [cost * probe.n_rows / probe.n_sampled / noise**2 for cost in offer.values]
        count = len([*takewhile(lambda cost: cost < bar, costs)])
        before = probe.loss() if count else 0.0
        while count and not (probe.loss(offer.take(count)) - before) * probe.n_rows / noise <= count * bar:
            count //= 2
        if count and offer.parameters[count - 1] > (1 - _LEAST_SAVING) * self.total:
            count = 0
        return replace(offer, values=costs[:count] + [max(cost, bar) for cost in costs[count:]], noise=noise)
