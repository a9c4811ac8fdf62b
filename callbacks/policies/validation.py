"""Rules that go by the validation loss."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from .base import Decision, Evidence
from .best_so_far import BestSoFarPolicy

# A run with no epoch limit is planned as if it had this one.
_LONGEST_PLAN = 1000


@dataclass
class ValidationPolicy(BestSoFarPolicy):
    """Change a hidden layer only when validation has stalled.

    It waits while the loss falls by more than `min_progress` of itself a check and the error has improved
    within `error_patience` checks. Then it drops the weakest unit if the loss does not rise, and else adds
    one. It finishes after `patience` changes with no progress.
    """

    needs_validation = True

    check_every: int = 5
    min_progress: float = 0.01
    error_patience: int = 2
    patience: int = 5
    best_error: float = field(default=math.inf, init=False)
    checks_since_better_error: int = field(default=0, init=False)
    fruitless_changes: int = field(default=0, init=False)

    def decide(self, evidence: Evidence) -> Iterator[Decision]:
        if evidence.epoch % self.check_every:
            return
        loss, error = evidence.validation
        progressing = loss < self.best_loss * (1 - self.min_progress)
        yield from self.remember_if_best(evidence)
        self.checks_since_better_error = 0 if error < self.best_error else self.checks_since_better_error + 1
        self.best_error = min(error, self.best_error)
        if progressing:
            self.fruitless_changes = 0
            if self.checks_since_better_error < self.error_patience:
                return
        if self.fruitless_changes >= self.patience:
            yield Decision("finish")
            return
        self.fruitless_changes += 1
        self.checks_since_better_error = 0
        drop = Decision("prune", "validation loss does not rise without it", ranking="contribution")
        if evidence.costs("contribution") and evidence.validation_after(drop).loss <= loss:
            yield drop
        elif evidence.gains:
            yield Decision("grow", f"validation stalled at loss {loss:.3g}")


@dataclass
class TrialPolicy(BestSoFarPolicy):
    """Give each of at most `n_sizes` sizes an equal share of the epochs.

    The first growth that does not improve the best validation loss is undone, and ends growth. With
    `all_at_once`, growth takes all that is on offer, which deepens a tree by a level.
    """

    needs_validation = True

    n_sizes: int = 4
    all_at_once: bool = True
    best_before_growth: float = field(default=math.inf, init=False)

    def decide(self, evidence: Evidence) -> Iterator[Decision]:
        yield from self.remember_if_best(evidence)
        share = max(1, int(min(evidence.epoch + evidence.epochs_left, _LONGEST_PLAN) // self.n_sizes))
        if evidence.epoch % share:
            return
        if self.best_loss >= self.best_before_growth:
            yield Decision("undo", "validation loss did not improve")
            yield Decision("finish")
        elif evidence.epochs_left >= share and evidence.gains:
            self.best_before_growth = self.best_loss
            count = len(evidence.gains) if self.all_at_once else 1
            yield Decision("grow", f"validation loss improved to {self.best_loss:.3g}", count)
