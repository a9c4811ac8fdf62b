"""How often each test of significance finds a difference between two models that are equally good."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin

from benchmarks.common import print_table
from zoo.evaluation import (
    Verdict,
    combined_5x2cv_f_test,
    cross_validate,
    halvings,
    mcnemar_test,
    paired_t_test,
)
from zoo.evaluation.significance import rank

N_ROWS = 100
N_TABLES = 500


class NearestMean(ClassifierMixin, BaseEstimator):
    """Looks at some columns only, and is quick enough to be fitted thousands of times."""

    def __init__(self, columns: slice) -> None:
        self.columns = columns

    def fit(self, X: Any, y: Any) -> Self:
        self.means_ = np.array([X[y == label, self.columns].mean(0) for label in (0, 1)])
        return self

    def predict(self, X: Any) -> Any:
        return np.square(X[:, None, self.columns] - self.means_).sum(2).argmin(1)


def mcnemar_on_a_half(a: BaseEstimator, b: BaseEstimator, X: Any, y: Any, random_state: int) -> Verdict:
    _, train, test = halvings(y, random_state)[0]
    return mcnemar_test(y[test], *(model.fit(X[train], y[train]).predict(X[test]) for model in (a, b)))


TESTS = {"5x2cv F": combined_5x2cv_f_test, "corrected t": paired_t_test, "McNemar": mcnemar_on_a_half}


def false_alarm_rate(test: Callable[..., Verdict], gap: float, n_tables: int = N_TABLES) -> float:
    """Each model sees three columns of its own, in which two classes lie `gap` sd apart."""
    rng, models = np.random.default_rng(0), (NearestMean(slice(3)), NearestMean(slice(3, 6)))
    labels = np.arange(N_ROWS) % 2
    tables = rng.normal(size=(n_tables, N_ROWS, 6)) + gap * labels[:, None]
    return float(
        np.mean([test(*models, X, labels, random_state=5 * at).significant for at, X in enumerate(tables)])
    )


def ranking_false_alarm_rate(gap: float, n_tables: int = 200) -> float:
    """How often `zoo compare` parts any of six such models from the best."""
    rng, labels = np.random.default_rng(0), np.arange(N_ROWS) % 2
    models = {str(at): NearestMean(slice(3 * at, 3 * at + 3)) for at in range(6)}
    tables = rng.normal(size=(n_tables, N_ROWS, 18)) + gap * labels[:, None]
    rankings = (rank(cross_validate(models, X, labels), n_folds=5) for X in tables)
    return float(np.mean([any(p is not None and p < 0.05 for p in each.values()) for each in rankings]))


if __name__ == "__main__":
    rows = []
    for gap in (1, 0.5, 0):
        rates = [*(false_alarm_rate(test, gap) for test in TESTS.values()), ranking_false_alarm_rate(gap)]
        rows.append([gap, *(f"{rate:.3f}" for rate in rates)])
    print_table(["gap", *TESTS, "zoo compare"], rows)
