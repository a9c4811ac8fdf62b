"""Tests of whether two models differ by more than chance, and a ranking of several."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import bdtr, chdtrc, fdtrc, stdtr
from scipy.stats import studentized_range
from sklearn.base import BaseEstimator

from zoo.datamodules import distinct, quote
from zoo.evaluation.cross_validation import Scores, Table, are_regressors, cross_validate
from zoo.evaluation.folds import label_vector
from zoo.models.objectives.task import ALPHA
from zoo.models.omnivariate.f_test import combined_f

EXACT_BELOW = 25  # with fewer disagreements than this, chi-squared is a poor stand-in for the binomial

Vector = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Verdict:
    """The outcome of a two-sided test between models a and b.

    Attributes:
        test: The test's name.
        statistic: Its F, t or chi-squared.
        p_value: The chance of so large a statistic, were the models equally good.
        alpha: The p-value under which there is a `winner`.
        scores_a, scores_b: Each model's accuracy or R² on each fold. For McNemar's test, 1 or 0 on each row.

    Example:
        >>> verdict = t_test_of_scores([0.9, 0.8, 0.9], [0.5, 0.5, 0.6], n_folds=3)
        >>> verdict.winner, round(verdict.difference, 2)
        ('a', 0.33)
    """

    test: str
    statistic: float
    p_value: float
    alpha: float
    scores_a: Vector
    scores_b: Vector

    @property
    def difference(self) -> float:
        """The mean score of a, less that of b."""
        return float((self.scores_a - self.scores_b).mean())

    @property
    def significant(self) -> bool:
        return self.p_value < self.alpha

    @property
    def winner(self) -> Literal["a", "b"] | None:
        """None where the test cannot tell them apart."""
        if not self.significant or not self.difference:
            return None
        return "a" if self.difference > 0 else "b"

    def __str__(self) -> str:
        outcome = f"{self.winner} wins" if self.winner else "no winner"
        return f"{self.test}: {outcome} (a - b = {self.difference:+.4f}, p = {self.p_value:.3g})"


def combined_5x2cv_f_test(
    a: BaseEstimator,
    b: BaseEstimator,
    X: Any,
    y: Any,
    alpha: float = ALPHA,
    random_state: int = 0,
    n_jobs: int | None = None,
) -> Verdict:
    """Alpaydın's test (1999): fits each estimator ten times, on five halvings used both ways round.

    It takes the two folds of a halving to be independent, but a pattern that both halves share by chance helps in both
    directions. So it raises too many false alarms on a small table where the models barely beat the base rate.

    Args:
        a, b: Two classifiers, or two regressors.
        X: The rows. Copies of a row stay in one half.
        y: One label or number for each row.
        alpha: The p-value under which there is a winner.
        random_state: The first of the five halvings' seeds.
        n_jobs: Fits to run at once.

    Example:
        >>> from sklearn import datasets, dummy, naive_bayes
        >>> X, y = datasets.load_wine(return_X_y=True)
        >>> combined_5x2cv_f_test(naive_bayes.GaussianNB(), dummy.DummyClassifier(), X, y).winner
        'a'
    """
    _check_alpha(alpha)
    first, second = _score_pair(a, b, X, y, range(random_state, random_state + 5), 2, n_jobs)
    return f_test_of_scores(first["score"], second["score"], alpha, first.step)


def paired_t_test(
    a: BaseEstimator,
    b: BaseEstimator,
    X: Any,
    y: Any,
    n_folds: int = 10,
    alpha: float = ALPHA,
    random_state: int = 0,
    n_repeats: int = 1,
    n_jobs: int | None = None,
) -> Verdict:
    """The t test over shared folds, with Nadeau and Bengio's correction (2003) for their shared training rows.

    Args:
        a, b: Two classifiers, or two regressors.
        X: The rows. Copies of a row stay in one fold.
        y: One label or number for each row.
        n_folds: The folds in a round.
        alpha: The p-value under which there is a winner.
        random_state: The first round's seed.
        n_repeats: The rounds.
        n_jobs: Fits to run at once.

    Example:
        >>> from sklearn import datasets, dummy, naive_bayes
        >>> X, y = datasets.load_wine(return_X_y=True)
        >>> paired_t_test(dummy.DummyClassifier(), naive_bayes.GaussianNB(), X, y).winner
        'b'
    """
    _check_alpha(alpha)
    first, second = _score_pair(a, b, X, y, range(random_state, random_state + n_repeats), n_folds, n_jobs)
    n_folds = len(first.records) // n_repeats  # a table of few distinct rows gets fewer than were asked for
    return t_test_of_scores(first["score"], second["score"], n_folds, alpha, first.step)


def mcnemar_test(y_true: Any, predicted_a: Any, predicted_b: Any, alpha: float = ALPHA) -> Verdict:
    """Compares two models' predictions for one test set, on the rows that only one of them gets right.

    With few such rows the test is the exact binomial one, and its statistic is the smaller count. With more it
    is chi-squared with a continuity correction.

    Args:
        y_true: The label of each test row.
        predicted_a, predicted_b: The labels that each model predicts.
        alpha: The p-value under which there is a winner.

    Example:
        >>> print(mcnemar_test([1] * 8, [1] * 8, [0] * 7 + [1]))
        exact McNemar test: a wins (a - b = +0.8750, p = 0.0156)
    """
    _check_alpha(alpha)
    truth = label_vector(y_true, "y_true")
    right_a, right_b = _hits(truth, predicted_a, "predicted_a"), _hits(truth, predicted_b, "predicted_b")
    only_a, only_b = int((right_a > right_b).sum()), int((right_b > right_a).sum())
    if (count := only_a + only_b) < EXACT_BELOW:
        fewer = min(only_a, only_b)
        p_value = min(1.0, 2 * float(bdtr(fewer, count, 0.5)))
        return Verdict("exact McNemar test", float(fewer), p_value, alpha, right_a, right_b)
    statistic = max(0, abs(only_a - only_b) - 1) ** 2 / count
    return Verdict("McNemar test", statistic, float(chdtrc(1, statistic)), alpha, right_a, right_b)


def f_test_of_scores(
    scores_a: ArrayLike, scores_b: ArrayLike, alpha: float = ALPHA, step: float = 0.0
) -> Verdict:
    """The combined 5x2cv F test, from ten scores each in the order of `halvings`.

    Args:
        scores_a, scores_b: The ten scores of each model.
        alpha: The p-value under which there is a winner.
        step: What one test row adds to a score. A difference in accuracy can by chance be the same on every fold,
            which would make the statistic infinite. So its variance is at least what one row in one fold would give.

    Example:
        >>> f_test_of_scores([0.9, 0.8] * 5, [0.5] * 10).winner
        'a'
    """
    a, b = _paired(scores_a, scores_b, alpha)
    if len(a) != 10:
        raise ValueError(f"The 5x2cv F test needs ten scores for each model, not {len(a)}.")
    statistic = float(combined_f((a - b).reshape(5, 2))[0])
    if step:
        statistic = min(statistic, float(np.square((a - b) / step).sum()))
    return Verdict("combined 5x2cv F test", statistic, float(fdtrc(10, 5, statistic)), alpha, a, b)


def t_test_of_scores(
    scores_a: ArrayLike, scores_b: ArrayLike, n_folds: int, alpha: float = ALPHA, step: float = 0.0
) -> Verdict:
    """The corrected t test, from one or more rounds of `n_folds` folds.

    The variance of the mean difference is taken as s² (1 / all folds + 1 / (`n_folds` - 1)). The second term allows
    for the training rows that the folds share.

    Args:
        scores_a, scores_b: Each model's score on each of the same folds.
        n_folds: The folds in a round.
        alpha: The p-value under which there is a winner.
        step: As for `f_test_of_scores`.

    Example:
        >>> t_test_of_scores([0.9, 0.7, 0.8], [0.8, 0.8, 0.7], n_folds=3).significant
        False
    """
    a, b = _paired(scores_a, scores_b, alpha)
    if n_folds < 2 or len(a) % n_folds:
        raise ValueError(
            f"{len(a)} scores are not whole rounds of {n_folds} folds; a round needs two or more."
        )
    mean, variance = float((a - b).mean()), max(float((a - b).var(ddof=1)), step**2 / len(a))
    error = math.sqrt(variance * (1 / len(a) + 1 / (n_folds - 1)))
    statistic = mean / error if error else mean and math.copysign(math.inf, mean)
    p_value = 2 * float(stdtr(len(a) - 1, -abs(statistic)))
    return Verdict("corrected paired t test", statistic, p_value, alpha, a, b)


def rank(
    scores: Mapping[str, Scores], n_folds: int, by: str = "score", is_loss: bool = False
) -> dict[str, float | None]:
    """The models' names, best first, each with the p-value of its gap to the best. The best has None.

    The best was chosen on these scores, so its lead is biased upwards. As in the Games-Howell test, the
    corrected t is therefore looked up in the distribution of the range of this many means. For two models, that
    is the t distribution.
    """
    best, *others = sorted(scores, key=lambda name: scores[name].mean(by) * (1 if is_loss else -1))
    p_values: dict[str, float | None] = {best: None}
    step, degrees = 0.0 if is_loss else scores[best].step, len(scores[best].records) - 1
    for name in others:
        t = t_test_of_scores(scores[best][by], scores[name][by], n_folds, step=step).statistic
        p_values[name] = float(studentized_range.sf(abs(t) * math.sqrt(2), len(scores), degrees))
    return p_values


def _score_pair(
    a: BaseEstimator, b: BaseEstimator, X: Any, y: Any, seeds: Iterable[int], n_folds: int, n_jobs: int | None
) -> Iterable[Scores]:
    folds = Table.of(X, y).folds(seeds, n_folds, stratify=not are_regressors([a, b]))
    return cross_validate({"a": a, "b": b}, X, y, folds=folds, n_jobs=n_jobs).values()


def _check_alpha(alpha: float) -> None:
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, not {alpha}.")


def _paired(scores_a: ArrayLike, scores_b: ArrayLike, alpha: float) -> tuple[Vector, Vector]:
    _check_alpha(alpha)
    a, b = np.asarray(scores_a, np.float64), np.asarray(scores_b, np.float64)
    if a.ndim != 1 or a.shape != b.shape or not len(a):
        raise ValueError(f"The scores have shapes {a.shape} and {b.shape}; each needs one score a fold.")
    if not np.isfinite(a - b).all():
        raise ValueError("A fold's score is not a finite number. Use fewer folds, or more rows.")
    return a, b


def _hits(truth: NDArray[Any], predicted: Any, name: str) -> Vector:
    predicted = label_vector(predicted, name)
    if len(predicted) != len(truth):
        raise ValueError(f"{name} has {len(predicted)} labels, but y_true has {len(truth)}.")
    classes, guesses = distinct(truth)[0], distinct(predicted)[0]
    # A test set may lack a class that a model predicts, so an unknown label alone proves no mismatch.
    disjoint = len(classes) > 1 and not set(classes) & set(guesses)
    if disjoint or not {*map(_kind, guesses)} <= {*map(_kind, classes)}:
        raise ValueError(f"{name} holds {quote(guesses)}, but the labels of y_true are {quote(classes)}.")
    return np.asarray(truth == predicted, np.float64)


def _kind(label: Any) -> str:
    if not isinstance(label, Number):
        return "text"
    return "fraction" if isinstance(label, float) and not label.is_integer() else "whole number"
