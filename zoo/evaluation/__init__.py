"""Comparing models on shared folds."""

from zoo.evaluation.cross_validation import Scores, cross_validate
from zoo.evaluation.folds import Fold, halvings, repeated_folds
from zoo.evaluation.significance import (
    Verdict,
    combined_5x2cv_f_test,
    f_test_of_scores,
    mcnemar_test,
    paired_t_test,
    t_test_of_scores,
)

__all__ = [
    "Fold",
    "Scores",
    "Verdict",
    "combined_5x2cv_f_test",
    "cross_validate",
    "f_test_of_scores",
    "halvings",
    "mcnemar_test",
    "paired_t_test",
    "repeated_folds",
    "t_test_of_scores",
]
