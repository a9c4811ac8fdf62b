"""The default rule of `UnitInsertion` and `TreeDeepening`: when a model grows, and when growth stops."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from .base import DEFAULT_PRICE, Decision, Evidence, Policy

# A mean loss over n rows has a standard error of about this share of itself, over the root of n.
_LOSS_SPREAD = 1.5
# On more rows, ever smaller gains would count, each bought with a round of a much larger model.
_MOST_ROWS_THAT_COUNT = 40_000
_STILL_LEARNING = 0.15
# A small model has few places to search, so one search may miss by chance what a later one finds.
_EARLY_ROUNDS, _SMALL_SIZE, _MOST_EARLY_PROGRESS = 10, 10, 0.25


@dataclass
class GainPolicy(Policy):
    """Take every growth that is worth more than `price` nats, for as long as the loss bears the gains out.

    A round has stalled if the loss is not a standard error below its best. Growth ends after `patience` such
    rounds in a row, or when nothing pays and the loss has stopped falling fast. A last growth that left the
    loss higher than before is undone. A small model that has found something, but has most of its loss left,
    keeps searching through the early rounds.

    Without a `RoundSchedule` an epoch may be too short to show anything. There a growth step that stalls or finds
    nothing doubles the wait for the next, growth ends after more than `patience` of them in a row (twice as many
    while growth still pays), and nothing is undone.

    Args:
        price: The nats of training loss, summed over the rows, that a unit or a split must remove.
        patience: The stalled rounds in a row that end growth.

    Example:
        >>> from zoo.callbacks import UnitInsertion
        >>> insertion = UnitInsertion(growth_policy=GainPolicy(price=10, patience=4))
    """

    state_keys = ("best_loss", "first_loss", "loss_before_growth", "strikes", "next_check")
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
            yield from self._after_epoch(evidence)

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

    def _after_epoch(self, evidence: Evidence) -> Iterator[Decision]:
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


def _standard_error(evidence: Evidence) -> float:
    return _LOSS_SPREAD / math.sqrt(min(evidence.n_rows, _MOST_ROWS_THAT_COUNT))
