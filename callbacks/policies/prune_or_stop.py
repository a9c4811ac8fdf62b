"""The default rule of `Pruning`: when parts are removed, and when pruning stops."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from .base import DEFAULT_PRICE, PRUNING_MARGIN, Decision, Evidence, Policy

_STEPS_BEFORE_PRUNING = 500  # a unit that has had fewer steps to learn still looks useless
_STEPS_TO_RECOVER = 100  # lets the remaining units adapt to a removal before they are judged again


@dataclass
class CostPolicy(Policy):
    """Remove every part whose removal adds less loss than a share, `PRUNING_MARGIN`, of the `price`.

    It waits until growth has ended, so that the two cannot undo each other. Under a `RoundSchedule` it then prunes
    once, and the finishing epochs repair the model. Otherwise it gives the model some hundreds of steps to learn,
    or half of the epochs that are left, and then prunes and pauses in turn until every part is worth keeping.

    Args:
        price: The nats of training loss, summed over the rows, that a part had to remove to be added.

    Example:
        >>> from zoo.callbacks import Pruning
        >>> pruning = Pruning(policy=CostPolicy(price=10))
    """

    state_keys = ("last_growing_epoch", "due_at_step")
    priced = True

    price: float = DEFAULT_PRICE
    last_growing_epoch: int = field(default=0, init=False)
    due_at_step: int = field(default=_STEPS_BEFORE_PRUNING, init=False)

    def decide(self, evidence: Evidence) -> Iterator[Decision]:
        if evidence.others_growing:
            self.last_growing_epoch, self.due_at_step = evidence.epoch, evidence.step + _STEPS_BEFORE_PRUNING
        elif evidence.in_rounds and (self.last_growing_epoch or evidence.out_of_time):
            if removal := self._removal(evidence):
                yield removal
            yield Decision("finish")
        elif (
            not evidence.learns_between_checks
            or evidence.step >= self.due_at_step
            or evidence.epoch - self.last_growing_epoch >= evidence.epochs_left
        ):
            self.due_at_step = evidence.step + _STEPS_TO_RECOVER
            yield self._removal(evidence) or Decision("finish")

    @property
    def removal_bar(self) -> float:
        return self.price * PRUNING_MARGIN

    def waits_for_warm_up(self, epoch: int, epochs_left: float) -> bool:
        return True

    def _removal(self, evidence: Evidence) -> Decision | None:
        bar = self.removal_bar
        costs = list(takewhile(lambda cost: cost < bar, evidence.costs()))
        return Decision("prune", f"worth under {bar:g} nats each", len(costs)) if costs else None
