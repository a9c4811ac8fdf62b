"""Each test against an independent implementation, on its edge cases, and by simulation."""

import numpy as np
import pytest
from scipy import stats
from sklearn.base import clone
from sklearn.datasets import load_diabetes, load_iris, load_wine
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier, ExtraTreeClassifier

from benchmarks.false_alarms import TESTS, false_alarm_rate
from zoo.evaluation import (
    combined_5x2cv_f_test,
    f_test_of_scores,
    mcnemar_test,
    paired_t_test,
    t_test_of_scores,
)

X, Y = load_wine(return_X_y=True)
A, B = GaussianNB(), DecisionTreeClassifier(max_depth=2, random_state=0)
FITTING_TESTS = pytest.mark.parametrize("test", [combined_5x2cv_f_test, paired_t_test])


def disagreeing(only_a, only_b):
    """Labels, and two predictions that are both right on 40 rows and both wrong on 5."""
    counts = [only_a, only_b, 40, 5]
    return np.ones(sum(counts), int), np.repeat([1, 0, 1, 0], counts), np.repeat([0, 1, 1, 0], counts)


def test_the_f_test_follows_the_papers_formula():
    squares = variances = 0
    for seed in range(5):
        halves = StratifiedKFold(2, shuffle=True, random_state=seed).split(X, Y)
        gaps = [
            clone(A).fit(X[i], Y[i]).score(X[j], Y[j]) - clone(B).fit(X[i], Y[i]).score(X[j], Y[j])
            for i, j in halves
        ]
        squares += sum(gap**2 for gap in gaps)
        variances += sum((gap - np.mean(gaps)) ** 2 for gap in gaps)
    result = combined_5x2cv_f_test(A, B, X, Y)
    assert result.statistic == pytest.approx(squares / (2 * variances))
    assert result.p_value == pytest.approx(stats.f.sf(squares / (2 * variances), 10, 5))
    assert result.scores_a[8:] - result.scores_b[8:] == pytest.approx(gaps)


def test_the_t_test_is_scipys_with_the_variance_corrected():
    folds = [StratifiedKFold(5, shuffle=True, random_state=seed) for seed in (3, 4)]
    a, b = (np.concatenate([cross_val_score(model, X, Y, cv=cv) for cv in folds]) for model in (A, B))
    expected = stats.ttest_rel(a, b).statistic / np.sqrt(1 + 10 / 4)
    result = paired_t_test(A, B, X, Y, n_folds=5, n_repeats=2, random_state=3)
    assert result.statistic == pytest.approx(expected)
    assert result.p_value == pytest.approx(2 * stats.t.sf(abs(expected), 9))
    assert result.difference == pytest.approx(a.mean() - b.mean())


@pytest.mark.parametrize(
    ("only_a", "only_b"), [(1, 0), (3, 3), (2, 9), (20, 4), (15, 10), (30, 70), (40, 40)]
)
def test_mcnemar_is_binomial_on_small_counts_and_chi_squared_on_large(only_a, only_b):
    count = only_a + only_b
    if count < 25:
        expected = stats.binomtest(only_a, count).pvalue
    else:
        shift = np.sign(only_b - only_a) / 2
        expected = stats.chisquare([only_a + shift, only_b - shift]).pvalue
    result = mcnemar_test(*disagreeing(only_a, only_b))
    assert result.p_value == pytest.approx(expected)
    assert result.difference == pytest.approx((only_a - only_b) / (count + 45))
    assert result.winner == (None if expected >= 0.05 else "a" if only_a > only_b else "b")


@FITTING_TESTS
def test_identical_models_give_p_1_even_when_random(test):
    result = test(ExtraTreeClassifier(), ExtraTreeClassifier(), X, Y)
    assert (result.statistic, result.p_value, result.winner, result.difference) == (0, 1, None, 0)
    assert "no winner" in str(result)


def test_identical_predictions_give_p_1():
    assert mcnemar_test(*disagreeing(0, 0)).p_value == 1


@FITTING_TESTS
def test_a_perfect_model_beats_a_dummy_although_no_fold_differs_from_another(test):
    labels = load_iris().target
    result = test(DummyClassifier(), DecisionTreeClassifier(), labels[:, None], labels)
    assert result.p_value < 1e-8
    assert result.difference == pytest.approx(-2 / 3)
    assert "b wins" in str(result)


def test_one_row_of_difference_is_no_evidence_although_it_does_not_vary():
    assert f_test_of_scores([0.51] * 2 + [0.5] * 8, [0.5] * 10, step=0.01).p_value > 0.2
    assert t_test_of_scores([0.51] * 2, [0.5] * 2, 2, step=0.01).p_value > 0.2
    assert t_test_of_scores([0.0] * 2, [1.0] * 2, 2).statistic == -np.inf


@FITTING_TESTS
def test_regressors_are_compared_by_r2(test):
    result = test(LinearRegression(), DummyRegressor(), *load_diabetes(return_X_y=True))
    assert result.winner == "a"
    assert result.difference == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("name", TESTS)
def test_false_alarms_are_about_alpha_at_most(name):
    assert false_alarm_rate(TESTS[name], gap=1, n_tables=200) <= 0.075


@pytest.mark.parametrize("n_rows", [30, 500])
def test_false_alarms_of_mcnemar_are_alpha_at_most(n_rows):
    predictions = np.random.default_rng(0).random((2000, 2, n_rows)) < 0.8
    assert (
        0.005
        < np.mean([mcnemar_test(np.ones(n_rows, bool), *pair).significant for pair in predictions])
        <= 0.055
    )


@pytest.mark.parametrize(
    ("predicted", "message"),
    [
        ([0, 1], "has 2 labels"),
        ([[0], [1], [1]], r"shape \(3, 1\)"),
        ([], r"shape \(0,\)"),
        (["0", "1", "1"], "the labels of y_true are 0, 1"),
        ([5, 7, 7], "holds 5, 7"),
        ([0.0, 0.9, 1.0], "holds 0.0, 0.9"),
        ([0, np.nan, 1], "missing values"),
    ],
)
def test_mcnemar_refuses_labels_that_do_not_match(predicted, message):
    with pytest.raises(ValueError, match=message):
        mcnemar_test([0, 1, 1], [0, 1, 0], predicted)


def test_mcnemar_takes_a_class_that_the_test_rows_lack():
    assert mcnemar_test(["a", "b"], ["a", "b"], ["a", "rare"]).difference == 0.5


@FITTING_TESTS
@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [(Y[1:], {}, "177 labels"), (Y[:, None], {}, "shape"), (Y, {"alpha": 5}, "alpha")],
)
def test_the_fitting_tests_refuse_bad_input(test, labels, options, message):
    with pytest.raises(ValueError, match=message):
        test(A, B, X, labels, **options)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [([1] * 10, [1] * 9, "shapes"), ([1] * 9, [1] * 9, "9"), ([np.nan] * 10, [1] * 10, "finite")],
)
def test_bad_scores_are_refused(a, b, message):
    with pytest.raises(ValueError, match=message):
        f_test_of_scores(a, b)
    with pytest.raises(ValueError, match=message):
        t_test_of_scores(a, b, 5)


def test_the_t_test_allows_for_the_fewer_folds_of_a_table_of_few_distinct_rows():
    X, y = np.random.default_rng(0).normal(size=(8, 5)).repeat(20, 0), np.arange(8.0).repeat(20) % 2
    verdict = paired_t_test(DummyClassifier(), GaussianNB(), X, y, n_folds=10)
    assert len(verdict.scores_a) == 8
