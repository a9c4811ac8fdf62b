"""The default rule of `TreeDeepening`, and of `UnitInsertion` on one layer: when to grow, and when to stop."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from .base import DEFAULT_PRICE, Decision, Evidence, Policy


@dataclass
class GainPolicy(Policy):
    """Take every growth whose predicted gain exceeds `price` nats, for as long as the training loss keeps falling.

    A growth step has *stalled* if the loss is not one standard error below its best so far. That standard error comes
    from the rows' own losses, so a larger table detects smaller improvements, and neither the scale of the loss nor a
    constant in it matters.

    Under a `RoundSchedule` the model converges between growth steps. Growth then ends after `patience` stalls in a row,
    or after one stall with no gain on offer. If the last growth has left the loss higher than before, it is undone.

    Otherwise an epoch may be too short to show anything. A growth step that stalls or finds nothing then doubles the
    wait for the next. Growth ends after more than `patience` of those in a row, or twice as many while gains are still
    on offer. Nothing is undone.

    Args:
        price: The nats of training loss, summed over the rows, that a unit or a split must remove.
        patience: The stalls in a row that end growth.

    Example:
        >>> from zoo.callbacks import UnitInsertion
        >>> insertion = UnitInsertion(growth_policy=GainPolicy(price=10, patience=4))
    """

    state_keys = ("best_loss", "loss_before_growth", "strikes", "next_check")
    priced = True

    price: float = DEFAULT_PRICE
    patience: int = 2
    best_loss: float = field(default=math.inf, init=False)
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
        before, self.loss_before_growth = self.loss_before_growth, math.inf
        self.strikes = 0 if self._made_progress(evidence) else self.strikes + 1
        if self.strikes < self.patience and (growth := self._growth(evidence)):
            self.loss_before_growth = evidence.total_loss
            yield Decision("remember")
            yield growth
        elif self.strikes:
            if evidence.total_loss > before:
                yield Decision("undo", "the loss rose")
            yield Decision("finish")

    def _after_epoch(self, evidence: Evidence) -> Iterator[Decision]:
        progressing = self._made_progress(evidence)
        # After a wait, grow even without progress: the optimizer may just be slow.
        growth = self._growth(evidence) if progressing or self.strikes else None
        self.strikes = 0 if progressing and growth else self.strikes + 1
        self.next_check = evidence.epoch + 2**self.strikes
        if growth:
            yield growth
        if self.strikes > self.patience * (2 if growth else 1):
            yield Decision("finish")

    def _made_progress(self, evidence: Evidence) -> bool:
        best, self.best_loss = self.best_loss, min(self.best_loss, evidence.total_loss)
        return best == math.inf or evidence.total_loss < best - evidence.standard_error

    def _growth(self, evidence: Evidence) -> Decision | None:
        gains = list(takewhile(lambda gain: gain > self.price, evidence.gains))
        return Decision("grow", f"worth {sum(gains):.1f} nats", len(gains)) if gains else None
