"""The steps after a fit: a threshold between two classes, or intervals round a predicted number.

Both are measured on rows that the model has not learnt, and never on the test rows. Both go into the model's schema,
and so into its checkpoints.
"""

from zoo.decisions.intervals import can_have_intervals, fit_intervals, interval_scores
from zoo.decisions.steps import Decisions
from zoo.decisions.thresholds import choose_threshold

__all__ = ["Decisions", "can_have_intervals", "choose_threshold", "fit_intervals", "interval_scores"]
