"""The rule of `Pruning` when it is given a size to reach."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field

from .base import Decision, Evidence, Policy


@dataclass
class BudgetPolicy(Policy):
    """Cut the module down to a number of parameters, by equal shares in some growth steps.

    It takes fewer cuts where the run is too short to train after them, and what is still due when the run ends goes
    then. While another callback grows the same part, it waits for half of the run.

    Args:
        amount: The share of the module's parameters to remove.
        max_params: The most parameters that the module may keep.
        cuts: The most growth steps over which to spread the removal.

    Example:
        >>> from zoo.callbacks import Pruning
        >>> at_once = Pruning(policy=BudgetPolicy(amount=0.5, cuts=1))
    """

    state_keys = ("goal", "cuts_made")

    amount: float = 0.0
    max_params: int | None = None
    cuts: int = 3
    goal: int | None = field(default=None, init=False)
    cuts_made: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        if not 0 <= self.amount < 1:
            raise ValueError(
                f"amount is the share of the parameters to remove, under 1, not {self.amount!r}."
            )
        if self.max_params is not None and not self.max_params >= 1:
            raise ValueError(f"max_params must be at least 1, not {self.max_params!r}.")

    def goal_for(self, parameters: int) -> int:
        """The parameters to end with. `amount` is of those that the module has at the first cut."""
        return self.goal or int(min(parameters * (1 - self.amount), self.max_params or math.inf))

    def decide(self, evidence: Evidence) -> Iterator[Decision]:
        if evidence.others_growing and evidence.epoch < evidence.epochs_left:
            return
        cuts_left = min(self.cuts - self.cuts_made, evidence.epochs_left / 2)
        self.cuts_made += 1
        # Rounds end when growth does.
        yield from self._cut(evidence, 1 if evidence.in_rounds else max(math.ceil(cuts_left), 1))
        if evidence.parameters <= self.goal_for(evidence.parameters) and not evidence.others_growing:
            yield Decision("finish")

    def conclude(self, evidence: Evidence) -> Iterator[Decision]:
        yield from self._cut(evidence, 1)

    def _cut(self, evidence: Evidence, cuts_left: int) -> Iterator[Decision]:
        self.goal = goal = self.goal_for(evidence.parameters)
        target: float = goal ** (1 / cuts_left) * evidence.parameters ** (1 - 1 / cuts_left)

        def enough(count: int) -> bool:
            return evidence.parameters_after(Decision("prune", count=count)) <= target

        before = math.inf
        while max(target, goal) < evidence.parameters < before and (costs := evidence.costs()):
            before, changes = evidence.parameters, len(evidence.history)
            yield Decision(
                "prune",
                f"on the way to {goal:,} parameters",
                1 + bisect_left(range(1, len(costs)), True, key=enough),
            )
            if len(evidence.history) == changes and evidence.costs() != costs:
                before = math.inf  # the cut was turned down, and other widths are on offer
