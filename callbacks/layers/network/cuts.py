"""The removals that all widths offer, put in one order: to meet a budget, or by their cost in nats."""

import heapq
from collections import Counter
from dataclasses import dataclass, replace
from itertools import takewhile

import torch

from ...cost import Cost
from ...edits import Offer
from ...probing.probe import Probe
from ..tracing.widths import Group, Tally, Values, Width, replacing, without
from . import surgeon
from .readings import TINY, Reading

_BUDGET_TOLERANCE, _LARGE_OVERSHOOT = 0.005, 0.05
# A smaller share of the parameters is not worth another pass over the sample.
_LEAST_SAVING = 0.04


@dataclass
class Cuts:
    """The removals on offer. An order of them lists, for each, the group that takes its next step."""

    cost: Cost
    costs: dict[Group, list[float]]
    ranked: dict[Width, surgeon.Ranked]
    readings: dict[Width, list[Reading]]

    def towards(self, budget: int) -> tuple[list[Group], list[float]]:
        """The cheapest for each parameter first. Near the budget, smaller units go in the place of a large one."""
        order, costs, left = self._cheapest(budget, [])
        if left < budget * (1 - _LARGE_OVERSHOOT):
            # The budget needs a large step. If that comes first, fewer of the small ones have to go.
            again = self._cheapest(budget, [each for each in order if each is order[-1]])
            if left < again[2] <= budget:
                order, costs, _ = again
        return order, costs

    def _cheapest(self, budget: int, first: list[Group]) -> tuple[list[Group], list[float], int]:
        """An order that begins with some steps of one group, its costs, and the parameters that it leaves."""
        tally, groups = Tally(self.cost, self.costs), [*self.costs]
        order, costs = [*first], [self.costs[group][turn] for turn, group in enumerate(first)]
        for group in first:
            tally.apply(group, -1)
        too_large: list[tuple[int, float, int]] = []
        heap = sorted(
            (self.costs[each][0] / -tally.change(each, -1), at, 0)
            for at, each in enumerate(groups)
            if each not in first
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
            tally.apply(groups[at], -1)
        return order, costs, tally.total

    def offer(self, order: list[Group], costs: list[float]) -> Offer:
        tally = Tally(self.cost, self.costs)
        model_costs = [tally.apply(group, -1) for group in order]
        return Offer(costs, lambda count: without(*self.folded(order[:count])), model_costs=model_costs)

    def folded(self, order: list[Group]) -> tuple[Values, dict[Width, list[int]]]:
        removed = {
            width: self.ranked[width].units[: count * group.stride(width)]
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
        if count and offer.model_costs[count - 1] > (1 - _LEAST_SAVING) * self.cost.total():
            count = 0
        return replace(offer, values=costs[:count] + [max(cost, bar) for cost in costs[count:]], noise=noise)
