"""Grow what is worth its price, and prune what is not."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from .base import Decision, Evidence, Policy

DEFAULT_PRICE = 2.0

PRUNING_MARGIN = 0.5
"""A part stays while it is worth this share of what it had to be worth to enter."""

# A mean loss over n rows has a standard error of about this share of itself, over the root of n.
_LOSS_SPREAD = 1.5
# On more rows, ever smaller gains would count, each bought with a round of a much larger model.
_MOST_ROWS_THAT_COUNT = 40_000
_STILL_LEARNING = 0.15
# A small model has few places to search, so one search may miss by chance what a later one finds.
_EARLY_ROUNDS, _SMALL_SIZE, _MOST_EARLY_PROGRESS = 10, 10, 0.25
_STEPS_TO_MATURE = 500
_STEPS_TO_RECOVER = 100


@dataclass
class GainPolicy(Policy):
    """Take every growth that is worth more than `price` nats, for as long as the loss bears the gains out.

    A round has stalled if the loss is not a standard error below its best. Growth ends after `patience` such
    rounds in a row, or when nothing pays and the loss has stopped falling fast. A last growth that left the
    loss higher than before is undone. A small model that has found something, but has most of its loss left,
    keeps searching through the early rounds.

    Without a `RoundSchedule` an epoch may be too short to show anything, so a stalled or idle check doubles
    the wait for the next.
    """

    priced = True

    price: float = DEFAULT_PRICE
    patience: int = 2
    best_loss: float = field(default=math.inf, init=False)
    first_loss: float = field(default=math.inf, init=False)
    loss_before_growth: float = field(default=math.inf, init=False)
    strikes: int = field(default=0, init=False)
    next_check: int = field(default=0, init=False)

    def decide(self, evidence: Evidence) -> Iterator[Decision]:
        if not evidence.learns_between_checks:
            yield self._growth(evidence) or Decision("finish")
        elif evidence.in_rounds:
            yield from self._after_round(evidence)
        elif evidence.epoch >= self.next_check:
            yield from self._in_passing(evidence)

    def _after_round(self, evidence: Evidence) -> Iterator[Decision]:
        loss, before = evidence.total_loss, self.loss_before_growth
        progress, self.loss_before_growth = self._progress(loss), math.inf
        if progress == math.inf:
            self.first_loss = loss
        searching = loss <= before and self._has_barely_started(evidence)
        self.strikes = 0 if searching or progress > _standard_error(evidence) else self.strikes + 1
        if self.strikes < self.patience and (growth := self._growth(evidence)):
            self.loss_before_growth = loss
            yield Decision("remember")
            yield growth
        elif searching:
            return
        elif self.strikes or progress < _STILL_LEARNING or (progress == math.inf and not evidence.history):
            if loss > before:
                yield Decision("undo", "the loss rose")
            yield Decision("finish")

    def _has_barely_started(self, evidence: Evidence) -> bool:
        progress = (self.first_loss - evidence.total_loss) / (abs(self.first_loss) or 1.0)
        return (
            _standard_error(evidence) < progress < _MOST_EARLY_PROGRESS
            and evidence.epoch < _EARLY_ROUNDS
            and evidence.size <= _SMALL_SIZE
            and bool(evidence.history and evidence.gains)
        )

    def _in_passing(self, evidence: Evidence) -> Iterator[Decision]:
        progressing = self._progress(evidence.total_loss) > _standard_error(evidence)
        # After a wait, what pays is taken even without progress: a slow optimizer has not shown it to be wrong.
        growth = self._growth(evidence) if progressing or self.strikes else None
        self.strikes = 0 if progressing and growth else self.strikes + 1
        self.next_check = evidence.epoch + 2**self.strikes
        if growth:
            yield growth
        if self.strikes > self.patience * (2 if growth else 1):
            yield Decision("finish")

    def _progress(self, loss: float) -> float:
        """The share by which `loss` is below the best so far."""
        best, self.best_loss = self.best_loss, min(self.best_loss, loss)
        return math.inf if best == math.inf else (best - loss) / (abs(best) or 1.0)

    def _growth(self, evidence: Evidence) -> Decision | None:
        gains = list(takewhile(lambda gain: gain > self.price, evidence.gains))
        return Decision("grow", f"worth {sum(gains):.1f} nats", len(gains)) if gains else None


@dataclass
class CostPolicy(Policy):
    """Remove every part that is worth less than `PRUNING_MARGIN` times the `price`.

    It waits until growth has ended, so the two cannot chase each other. Under a `RoundSchedule` it then prunes
    once, and the finishing epochs repair the model. Otherwise it gives the model some hundreds of steps to learn,
    or half of the epochs that are left, and then prunes and pauses in turn until every part is worth keeping.
    """

    priced = True

    price: float = DEFAULT_PRICE
    last_growing_epoch: int = field(default=0, init=False)
    due_at_step: int = field(default=_STEPS_TO_MATURE, init=False)

    def decide(self, evidence: Evidence) -> Iterator[Decision]:
        if evidence.others_growing:
            self.last_growing_epoch, self.due_at_step = evidence.epoch, evidence.step + _STEPS_TO_MATURE
        elif evidence.in_rounds and self.last_growing_epoch:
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

    def _removal(self, evidence: Evidence) -> Decision | None:
        bar = self.price * PRUNING_MARGIN
        costs = list(takewhile(lambda cost: cost < bar, evidence.costs()))
        return Decision("prune", f"worth under {bar:g} nats each", len(costs)) if costs else None


def _standard_error(evidence: Evidence) -> float:
    return _LOSS_SPREAD / math.sqrt(min(evidence.n_rows, _MOST_ROWS_THAT_COUNT))
