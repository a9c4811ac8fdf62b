"""Comparing models on shared folds."""

from zoo.evaluation.folds import Fold, halvings, repeated_folds
from zoo.evaluation.protocol import Scores, cross_validate

__all__ = ["Fold", "Scores", "cross_validate", "halvings", "repeated_folds"]
