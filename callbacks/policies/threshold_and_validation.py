"""The growth rules that go by the training error or the validation loss, and end on the best weights seen."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from .base import Decision, Evidence, Policy

# A run with no epoch limit is planned as if it had this one.
_LONGEST_PLAN = 1000


@dataclass
class BestSoFarPolicy(Policy):
    """Remembers the weights with the lowest loss, and goes back to them when the run ends."""

    best_loss: float = field(default=math.inf, init=False)

    def loss(self, evidence: Evidence) -> float:
        return (evidence.validation if self.needs_validation else evidence.train).loss

    def remember_if_best(self, evidence: Evidence) -> Iterator[Decision]:
        if self.loss(evidence) < self.best_loss:
            self.best_loss = self.loss(evidence)
            yield Decision("remember")

    def conclude(self, evidence: Evidence) -> Iterator[Decision]:
        if self.best_loss < self.loss(evidence):
            yield Decision("undo", f"back to the best loss, {self.best_loss:.3g}")


@dataclass
class ThresholdPolicy(BestSoFarPolicy):
    """Every `check_every` epochs, drop dead units; if there are none, grow when the error exceeds `max_error`.

    Args:
        max_error: The training error above which the model grows.
        min_variance: A unit is dead when its activation's variance is under this.
        check_every: The epochs between two growth steps.
        all_at_once: Take all that is on offer, which deepens a tree by a level.

    Example:
        >>> from zoo.callbacks import TreeDeepening
        >>> deepening = TreeDeepening(ThresholdPolicy(max_error=0.05, check_every=2))
    """

    state_keys = ("best_loss",)

    max_error: float = 0.1
    min_variance: float = 1e-4
    check_every: int = 5
    all_at_once: bool = False

    def decide(self, evidence: Evidence) -> Iterator[Decision]:
        if evidence.epoch % self.check_every:
            return
        yield from self.remember_if_best(evidence)
        error = evidence.train.error
        if dead := sum(variance < self.min_variance for variance in evidence.costs("variance")):
            yield Decision("prune", f"activation variance under {self.min_variance:g}", dead, "variance")
        elif error > self.max_error and evidence.gains:
            count = len(evidence.gains) if self.all_at_once else 1
            yield Decision("grow", f"training error {error:.3f} exceeds {self.max_error:g}", count)


@dataclass
class ValidationPolicy(BestSoFarPolicy):
    """Change a hidden layer only when validation has stalled.

    Then it drops the weakest unit if the loss does not rise, and else adds one.

    Args:
        check_every: The epochs between two growth steps.
        min_progress: The loss has stalled if it falls by no more than this share of itself in a growth step.
        error_patience: The error has stalled after so many growth steps without a new best.
        patience: Growth ends after so many changes in a row with no progress.

    Example:
        >>> from zoo.callbacks import UnitInsertion
        >>> insertion = UnitInsertion(growth_policy=ValidationPolicy(check_every=2))
    """

    state_keys = ("best_loss", "best_error", "checks_since_better_error", "fruitless_changes")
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

    The first growth that does not improve the best validation loss is undone, and ends growth.

    Args:
        n_sizes: The most sizes to try.
        all_at_once: Take all that is on offer, which deepens a tree by a level.

    Example:
        >>> from zoo.callbacks import TreeDeepening
        >>> deepening = TreeDeepening(TrialPolicy(n_sizes=3))
    """

    state_keys = ("best_loss", "best_before_growth")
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
