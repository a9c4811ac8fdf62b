"""The one path that `zoo fit` and the estimators take: `check` before the fit, and `apply` after it."""

from typing import Any

from zoo.datamodules import TabularDataModule
from zoo.decisions.intervals import can_have_intervals, fit_intervals
from zoo.decisions.thresholds import ThresholdRule
from zoo.models.base import TabularModule

THRESHOLD_OPTIONS = ("threshold", "costs", "positive")
"""The arguments of `ThresholdRule`, in order. The command and the classifiers have options of these names."""


class Decisions:
    """What is to be measured once a model is trained.

    Args:
        threshold, costs, positive: Those of `ThresholdRule`. With none of them, the likeliest class is predicted.
        intervals: Whether a regression gets intervals. One whose user has given validation rows always does.
    """

    def __init__(
        self, threshold: Any = None, costs: Any = None, positive: Any = None, intervals: bool = False
    ) -> None:
        options = threshold, costs, positive
        self.rule = ThresholdRule(*options) if any(each is not None for each in options) else None
        self.intervals = intervals

    def needs_validation(self, model: TabularModule) -> bool:
        """Whether rows must be held out for this. A model with folds has out-of-fold predictions in their place."""
        return not model.has_folds and (self.rule.needs_rows if self.rule else self.intervals)

    def check(self, model: TabularModule, data: TabularDataModule) -> None:
        """Raises ValueError, before any time is spent on training, for what `apply` could not work with."""
        if self.rule:
            self.rule.check(model, data)
        elif self.intervals and not can_have_intervals(model, data):
            raise ValueError("Intervals need held-out rows. Raise val_fraction, or give fit X_val and y_val.")

    def apply(self, model: TabularModule, data: TabularDataModule) -> None:
        if self.rule:
            self.rule.apply(model, data)
        elif self.intervals or (data.classes is None and "val" in data.source.given):
            fit_intervals(model, data)
