"""Meeting a budget in a cost that is measured, by correcting the forecast against trial models."""

from dataclasses import dataclass, replace
from operator import attrgetter

from ....cost import Cost
from ....edits import Offer
from .cuts import Cuts, Plan

_MOST_TRIALS = 4  # interpolation has then come as near as the steps in a kernel's time allow


@dataclass
class Aim:
    """A plan, and the cost that was `found` by measuring a model of its sizes. `plan.left` is the forecast."""

    cuts: Cuts
    plan: Plan
    found: float

    @property
    def realised(self) -> float:
        """The share of the forecast saving that is real."""
        total = self.cuts.ledger.total
        return max(total - self.found, 0) / (total - self.plan.left) if self.plan.left < total else 1.0

    def offer(self) -> Offer:
        offer, total = self.cuts.offer(self.plan.order), self.cuts.ledger.total
        corrected = [round(total - (total - each) * self.realised) for each in offer.model_costs]
        return replace(offer, model_costs=corrected)


def aim_at(goal: int, cuts: Cuts, cost: Cost) -> Aim:
    """The plan that comes nearest to `goal`, by the method of false position. An exact cost needs no trial."""
    budget, total, forecast = float(goal), cuts.ledger.total, attrgetter("plan.left")
    tried = [Aim(cuts, Plan([], total), total)]
    for _ in range(_MOST_TRIALS):
        plan = cuts.towards(budget)
        if not cost.tolerance or not plan.order:
            return Aim(cuts, plan, plan.left)
        tried.append(last := Aim(cuts, plan, cost.total(cuts.edit(plan.order, refit=False))))
        if abs(last.found - goal) <= cost.tolerance * goal:
            # Within the tolerance. Report the goal itself, so that the policy takes the whole plan.
            return replace(last, found=goal)
        if last.found > goal and plan.left > budget:  # nothing more is on offer
            return last
        above = min((each for each in tried if each.found > goal), key=forecast, default=None)
        below = max((each for each in tried if each.found < goal), key=forecast, default=None)
        if above and below:
            share = (above.found - goal) / (above.found - below.found)
            budget = above.plan.left + share * (below.plan.left - above.plan.left)
        else:
            budget = total - (total - goal) / last.realised if last.found < total else 2 * plan.left - total
    return min(tried[1:], key=lambda each: (each.found > goal, abs(each.found - goal)))
