"""The removals that all widths offer, put in one order: to meet a budget, or by the nats of loss that they add."""

import heapq
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise, takewhile
from typing import NamedTuple

import torch
from torch import nn

from ....edits import Edit, Offer, Place, Ranking
from ....probing.probe import Probe
from ....probing.progress import with_progress
from ...tracing.tally import Ledger, Tally
from ...tracing.widths import Group, Values, Width, replacing, resize, select, values_of
from ..readings import TINY, Reading, measure
from . import surgeon

BUDGET_TOLERANCE = 0.005  # a step that ends more than this share below the budget is a last resort
_LARGE_OVERSHOOT = 0.02  # an order that ends more than this share below it is planned again
_MOST_REPLANS = 4  # each takes as long as the first plan, and gains less
# A cut that saves a smaller share of the cost is not worth the measurement that follows it.
_LEAST_SAVING = 0.04


class Step(NamedTuple):
    """The removal that takes a group to its next allowed size: `length` of its steps, which add `loss`."""

    group: Group
    length: int
    loss: float


class Plan(NamedTuple):
    """Removals in their order, and the cost that they leave."""

    order: list[Step]
    left: float


class Cuts:
    """The removals on offer. Making it measures the `groups`, and ranks up to that `share` of the units of each.

    Attributes:
        ledger: The measure of the model's size.
        steps: Each group's removals, in their order.
    """

    def __init__(
        self, probe: Probe, groups: Sequence[Group], ledger: Ledger, ranking: Ranking, share: float
    ) -> None:
        groups = [group for group in groups if group.size > group.least]
        self.ledger = ledger
        self.readings = measure(probe, [width for group in groups for width in group]) if groups else {}
        ends = {
            group: [0, *accumulate(group.moves(group.least, math.ceil(group.size * share)))]
            for group in groups
            if all(width in self.readings for width in group)
        }
        limits = [(width, its[-1] * group.stride(width)) for group, its in ends.items() for width in group]
        self.ranked = {
            width: surgeon.rank(width, self.readings[width], limit, ranking)
            for width, limit in with_progress(limits, "Ranking widths")
        }
        self.steps = {group: [self._step(group, *each) for each in pairwise(ends[group])] for group in ends}

    def _step(self, group: Group, start: int, end: int) -> Step:
        strides = ((self.ranked[width].costs, group.stride(width)) for width in group)
        return Step(group, end - start, sum(sum(costs[start * n : end * n]) for costs, n in strides))

    def by_loss(self) -> list[Step]:
        """All removals, cheapest first. Sorting by the running maximum keeps each group's own in their order."""
        levels = {group: accumulate((step.loss for step in its), max) for group, its in self.steps.items()}
        pairs = (pair for group, its in self.steps.items() for pair in zip(levels[group], its, strict=True))
        return [step for _, step in sorted(pairs, key=lambda pair: pair[0])]

    def towards(self, budget: float, gone: Collection[nn.Module] = ()) -> Plan:
        """A greedy plan that reaches `budget`, by the loss added for the cost saved, if the modules `gone` go too."""
        plan = self._cheapest(budget, gone, [])
        # If the plan overshoots, a large step came last. Taking such a step first lets fewer small ones suffice.
        for group in [*dict.fromkeys(step.group for step in reversed(plan.order))][:_MOST_REPLANS]:
            if plan.left >= budget * (1 - _LARGE_OVERSHOOT):
                break
            taken = sum(step.group is group for step in plan.order)
            again = self._cheapest(
                budget, gone, self.steps[group][: taken + (group is not plan.order[-1].group)]
            )
            plan = again if plan.left < again.left <= budget else plan
        return plan

    def _cheapest(self, budget: float, gone: Collection[nn.Module], first: list[Step]) -> Plan:
        """A plan that begins with some steps of one group."""
        tally, order, steps = Tally(self.ledger, self.steps, gone=gone), [*first], [*self.steps.values()]
        for step in first:
            tally.apply(step.group, -step.length)

        def saving(step: Step) -> float:
            return -tally.change(step.group, -step.length)

        too_large: list[tuple[float, int, int]] = []
        heap = sorted(
            (step.loss / saving(step), at, 0)
            for at, (step, *_) in enumerate(steps)
            if step not in first and saving(step) > 0
        )
        while heap and tally.total > budget:
            _, at, turn = heapq.heappop(heap)
            step = steps[at][turn]
            if tally.total - (saved := saving(step)) < budget * (1 - BUDGET_TOLERANCE):
                too_large.append((saved, at, turn))
                continue
            tally.apply(step.group, -step.length)
            order.append(step)
            for following in steps[at][turn + 1 : turn + 2]:
                rate = following.loss / following.length * step.length / saved
                heapq.heappush(heap, (rate, at, turn + 1))
        if tally.total > budget and too_large:
            _, at, turn = min(too_large, key=lambda each: (each[0], steps[each[1]][each[2]].loss))
            order.append(step := steps[at][turn])
            tally.apply(step.group, -step.length)
        return Plan(order, tally.total)

    def offer(self, order: Sequence[Step]) -> Offer:
        tally = Tally(self.ledger, self.steps)
        model_costs = [tally.apply(step.group, -step.length) for step in order]
        return Offer(
            [step.loss for step in order], lambda count: self.edit(order[:count]), model_costs=model_costs
        )

    def edit(self, order: Sequence[Step], refit: bool = True) -> Edit:
        """The edit that removes the units. Each reader shrinks as soon as it is refitted, which spares memory."""
        removed = self._removed(order)
        kept = {each: torch.tensor(sorted({*range(each.size)} - {*units})) for each, units in removed.items()}
        values = values_of(kept)
        smaller: Values = {}
        readers = self._readers(removed) if refit else {}
        for place, readings in with_progress([*readers.items()], "Refitting layers"):
            surgeon.refit(values, readings)
            smaller |= select({place: values.pop(place)}, kept)
        return resize(smaller | select(values, kept), kept)

    def _removed(self, order: Sequence[Step]) -> dict[Width, list[int]]:
        counts: Counter[Group] = Counter()
        for step in order:
            counts[step.group] += step.length
        return {
            width: self.ranked[width].units[: count * group.stride(width)]
            for group, count in counts.items()
            for width in group
        }

    def _readers(self, removed: dict[Width, list[int]]) -> dict[Place, list[tuple[Reading, list[int]]]]:
        found: dict[Place, list[tuple[Reading, list[int]]]] = {}
        for width, units in removed.items():
            for reading in self.readings[width]:
                found.setdefault(reading.slot.place, []).append((reading, units))
        return found

    @torch.no_grad()
    def in_nats(self, probe: Probe, order: Sequence[Step], bar: float) -> Offer:
        """An offer in nats, with a trial to confirm that the removals under `bar` add no more together.

        The steps' losses are squared gradients. Divided by the loss's true curvature they give its dispersion, which is
        how much of it is one nat. The curvature is a central difference along the change that all removals would make.
        """
        offer = self.offer(order)
        values: Values = {}
        for readings in self._readers(self._removed(order)).values():
            surgeon.refit(values, readings)
        mirrored = {place: 2 * place.tensor - value for place, value in values.items()}
        now, there, opposite = (probe.noisy_loss(replacing(each)) for each in ({}, values, mirrored))
        curvature = ((there + opposite) / 2 - now) * probe.n_sampled
        noise = sum(offer.values) / max(curvature, TINY) + TINY
        losses = [each * probe.n_rows / probe.n_sampled / noise**2 for each in offer.values]
        count = len([*takewhile(lambda loss: loss < bar, losses)])
        before = probe.loss() if count else 0.0
        while count and not (probe.loss(offer.take(count)) - before) * probe.n_rows / noise <= count * bar:
            count //= 2
        if count and offer.model_costs[count - 1] > (1 - _LEAST_SAVING) * self.ledger.total:
            count = 0
        # The removals that were not confirmed are offered at no less than `bar`, so the policy leaves them.
        confirmed, others = losses[:count], [max(loss, bar) for loss in losses[count:]]
        return replace(offer, values=confirmed + others, noise=noise)
