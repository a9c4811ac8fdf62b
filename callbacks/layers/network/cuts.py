"""The removals that all widths offer, put in one order: to meet a budget, or by the nats of loss that they add."""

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

_BUDGET_TOLERANCE = 0.005  # a step that ends more than this share below the budget is a last resort
_LARGE_OVERSHOOT = 0.05  # an order that ends more than this share below it is planned again
# A cut that saves a smaller share of the cost is not worth the measurement that follows it.
_LEAST_SAVING = 0.04


@dataclass
class Cuts:
    """The removals on offer. An *order* is a list of groups, in which each entry removes that group's next step.

    Attributes:
        cost: The measure of the model's size.
        losses: For each group, the loss that each of its steps adds.
    """

    cost: Cost
    losses: dict[Group, list[float]]
    ranked: dict[Width, surgeon.Ranked]
    readings: dict[Width, list[Reading]]

    def towards(self, budget: int) -> tuple[list[Group], list[float]]:
        """A greedy order that reaches `budget`, by the loss added for the cost saved, and its losses."""
        order, losses, left = self._cheapest(budget, [])
        if left < budget * (1 - _LARGE_OVERSHOOT):
            # The budget needs a large step. If that comes first, fewer of the small ones have to go.
            again = self._cheapest(budget, [each for each in order if each is order[-1]])
            if left < again[2] <= budget:
                order, losses, _ = again
        return order, losses

    def _cheapest(self, budget: int, first: list[Group]) -> tuple[list[Group], list[float], int]:
        """An order that begins with some steps of one group, its losses, and the cost that it leaves."""
        tally, groups = Tally(self.cost, self.losses), [*self.losses]
        order, losses = [*first], [self.losses[group][turn] for turn, group in enumerate(first)]
        for group in first:
            tally.apply(group, -1)
        too_large: list[tuple[int, float, int]] = []
        heap = sorted(
            (self.losses[each][0] / -tally.change(each, -1), at, 0)
            for at, each in enumerate(groups)
            if each not in first
        )
        while heap and tally.total > budget:
            _, at, turn = heapq.heappop(heap)
            group, saving = groups[at], -tally.change(groups[at], -1)
            if tally.total - saving < budget * (1 - _BUDGET_TOLERANCE):
                too_large.append((saving, self.losses[group][turn], at))
                continue
            tally.apply(group, -1)
            order.append(group)
            losses.append(self.losses[group][turn])
            if turn + 1 < len(self.losses[group]):
                heapq.heappush(heap, (self.losses[group][turn + 1] / saving, at, turn + 1))
        if tally.total > budget and too_large:
            _, loss, at = min(too_large)
            order.append(groups[at])
            losses.append(loss)
            tally.apply(groups[at], -1)
        return order, losses, tally.total

    def offer(self, order: list[Group], losses: list[float]) -> Offer:
        tally = Tally(self.cost, self.losses)
        model_costs = [tally.apply(group, -1) for group in order]
        return Offer(losses, lambda count: without(*self.folded(order[:count])), model_costs=model_costs)

    def folded(self, order: list[Group]) -> tuple[Values, dict[Width, list[int]]]:
        """The readers' refitted weights, still in their old shapes, and the units that `order` removes."""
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
        """Put the offer's values in nats, and confirm by a trial that the removals under `bar` add no more together.

        The values are squared gradients. Divided by the loss's true curvature they give its dispersion, which is how
        much of it is one nat. The curvature is a central difference along the change that all removals would make.
        """
        values, _ = self.folded(order)
        mirrored = {place: 2 * place.tensor - value for place, value in values.items()}
        now, there, opposite = (probe.noisy_loss(replacing(each)) for each in ({}, values, mirrored))
        curvature = ((there + opposite) / 2 - now) * probe.n_sampled
        noise = sum(offer.values) / max(curvature, TINY) + TINY
        losses = [each * probe.n_rows / probe.n_sampled / noise**2 for each in offer.values]
        count = len([*takewhile(lambda loss: loss < bar, losses)])
        before = probe.loss() if count else 0.0
        while count and not (probe.loss(offer.take(count)) - before) * probe.n_rows / noise <= count * bar:
            count //= 2
        if count and offer.model_costs[count - 1] > (1 - _LEAST_SAVING) * self.cost.total():
            count = 0
        # The removals that were not confirmed are offered at no less than `bar`, so the policy leaves them.
        confirmed, others = losses[:count], [max(loss, bar) for loss in losses[count:]]
        return replace(offer, values=confirmed + others, noise=noise)
