"""The rule of `Pruning` when it is given a size to reach."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..options import at_least
from .base import Decision, Evidence, Policy


@dataclass
class BudgetPolicy(Policy):
    """Prune the module to a budget in a few cuts, each of which removes the same fraction of it.

    It makes fewer cuts if the run is too short to train after them, and removes whatever is still due when the run
    ends. It waits while another callback grows the same layers, and while the learning rate warms up, but not
    beyond the middle of the run.

    Args:
        amount: The share of the module's cost to remove: of its parameters, unless `Pruning` is given another `cost`.
        max_params: The most parameters that the module may keep.
        cuts: The most growth steps over which to spread the removal.

    Example:
        >>> from zoo.callbacks import Pruning
        >>> at_once = Pruning(policy=BudgetPolicy(amount=0.5, cuts=1))
    """

    state_keys = ("goal", "cuts_made")
    budgeted = True

    amount: float = 0.0
    max_params: int | None = None
    cuts: int = 3
    goal: int | None = field(default=None, init=False)
    cuts_made: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        if not 0 <= self.amount < 1:
            raise ValueError(
                f"amount is the share of the parameters, or of another cost, to remove, under 1, not {self.amount!r}."
            )
        at_least("max_params", self.max_params, 1)

    def goal_for(self, model_cost: int) -> int:
        """`amount` is a share of the cost at the first cut, after which the goal stays fixed."""
        return self.goal or int(min(model_cost * (1 - self.amount), self.max_params or math.inf))

    def waits_for_warm_up(self, epoch: int, epochs_left: float) -> bool:
        return epoch < epochs_left

    def decide(self, evidence: Evidence) -> Iterator[Decision]:
        if evidence.others_growing and evidence.epoch < evidence.epochs_left:
            return
        cuts_left = min(self.cuts - self.cuts_made, evidence.epochs_left / 2)
        self.cuts_made += 1
        # A round schedule ends the run once growth has ended, which leaves time for one cut only.
        yield from self._cut(evidence, 1 if evidence.in_rounds else max(math.ceil(cuts_left), 1))
        most = self.goal_for(evidence.model_cost) * (1 + evidence.cost_tolerance)
        if evidence.model_cost <= most and not evidence.others_growing:
            yield Decision("finish")

    def conclude(self, evidence: Evidence) -> Iterator[Decision]:
        yield from self._cut(evidence, 1)

    def _cut(self, evidence: Evidence, cuts_left: int) -> Iterator[Decision]:
        self.goal = goal = self.goal_for(evidence.model_cost)
        # Geometric interpolation: each of the cuts that are left divides the cost by the same factor.
        target: float = goal ** (1 / cuts_left) * evidence.model_cost ** (1 - 1 / cuts_left)

        def enough(count: int) -> bool:
            return evidence.model_cost_after(Decision("prune", count=count)) <= target

        # One offer may not reach the target, so go on for as long as the cost falls.
        before = math.inf
        # A measured cost need only be near, and the more so the more cuts are left to correct it.
        near = max(target, goal) * (1 + evidence.cost_tolerance * cuts_left)
        while near < evidence.model_cost < before and (costs := evidence.costs()):
            before, changes = evidence.model_cost, len(evidence.history)
            count = 1 + bisect_left(range(1, len(costs)), True, key=enough)
            yield Decision("prune", f"on the way to {goal:,} {evidence.cost_unit}", count)
            if len(evidence.history) == changes and evidence.costs() != costs:
                before = math.inf  # the cut was turned down, and other widths are on offer
