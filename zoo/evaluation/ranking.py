"""Several models' scores on the same folds, best first, each tested against the best."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import studentized_range
from sklearn.metrics import roc_auc_score

from zoo.evaluation.cross_validation import Record, Scores, Table
from zoo.evaluation.significance import t_test_of_scores

_IMBALANCE = 1.5  # the largest class over the smallest


def rank(scores: Mapping[str, Scores], n_folds: int, by: str = "score") -> dict[str, float | None]:
    """The models' names, best first, each with the p-value of its gap to the best. The best has None.

    The best was chosen on these scores, so its lead is the widest of all gaps. As in the Games-Howell test, the
    corrected t is therefore looked up in the distribution of the range of this many means. For two models, that
    is the t distribution.
    """
    best, *others = sorted(scores, key=lambda name: -scores[name].mean(by))
    p_values: dict[str, float | None] = {best: None}
    for name in others:
        t = t_test_of_scores(scores[best][by], scores[name][by], n_folds, step=scores[best].step).statistic
        degrees = len(scores[best].records) - 1
        p_values[name] = float(studentized_range.sf(abs(t) * math.sqrt(2), len(scores), degrees))
    return p_values


def is_imbalanced(classes: ArrayLike, weights: ArrayLike | None = None) -> bool:
    """Whether naming the largest class for every row would get a flattering accuracy. Classes are numbers."""
    totals = np.bincount(np.asarray(classes), None if weights is None else np.asarray(weights))
    return bool(totals.max() > _IMBALANCE * totals[totals > 0].min())


def auroc(estimator: Any, test: Table) -> Record:
    """The mean over classes, each against the rest. Nothing where the test rows are all of one class."""
    if hasattr(estimator, "predict_proba"):
        confidence = estimator.predict_proba(test.rows)
    elif hasattr(estimator, "decision_function"):
        margins = estimator.decision_function(test.rows)
        confidence = margins if margins.ndim == 2 else np.column_stack([-margins, margins])
    else:
        confidence = estimator.predict(test.rows)[:, None] == estimator.classes_
    counted = slice(None) if test.weights is None else test.weights > 0
    areas = [
        roc_auc_score(is_class, column, sample_weight=test.weights)
        for label, column in zip(estimator.classes_, confidence.T, strict=True)
        if len(np.unique((is_class := test.targets == label)[counted])) == 2
    ]
    return {"auroc": float(np.mean(areas))} if areas else {}
