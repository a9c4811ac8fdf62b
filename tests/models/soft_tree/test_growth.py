"""The soft tree under its default callbacks: what it reaches, and what decides its size."""

import numpy as np
import pytest
from sklearn.datasets import load_digits, load_wine, make_friedman1
from sklearn.model_selection import StratifiedKFold

from benchmarks import patterns
from zoo.callbacks import TreeDeepening
from zoo.datamodules import SegmentDataModule
from zoo.estimators import SoftTreeClassifier, SoftTreeRegressor


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(
    ("make", "least"), [(patterns.xor, 0.97), (patterns.spirals, 0.97), (patterns.checkerboard, 0.92)]
)
def test_growth_gets_past_a_first_split_that_buys_nothing(make, least, seed):
    assert SoftTreeClassifier(random_state=seed).fit(*make(seed)).score(*make(100 + seed)) >= least


@pytest.mark.parametrize("seed", [7, 16, 80, 147])
def test_a_search_that_misses_early_does_not_end_growth(seed):
    tree = SoftTreeClassifier(random_state=seed).fit(*patterns.checkerboard(seed))
    assert tree.score(*patterns.checkerboard(1000)) > 0.85


@pytest.mark.parametrize("shape", [(1000, 10, 3), (200, 100, 2), (600, 40, 10)])
def test_random_labels_get_at_most_two_leaves(shape):
    assert SoftTreeClassifier(random_state=0).fit(*patterns.random_labels(0, *shape)).size_ <= 2


@pytest.mark.parametrize("seed", [10, 11, 19])
def test_shuffled_labels_on_real_rows_get_at_most_two_leaves(seed):
    X, y = SegmentDataModule().raw()
    shuffled = np.random.default_rng(seed).permutation(y)
    assert SoftTreeClassifier(random_state=seed).fit(X, shuffled).size_ <= 2


def test_the_epoch_limit_does_not_decide_the_size():
    fits = [
        SoftTreeClassifier(random_state=0, max_epochs=n).fit(*patterns.spirals(0, 600)) for n in (50, 100)
    ]
    assert fits[0].history_ == fits[1].history_
    assert len(fits[0].module_.curve) == len(fits[1].module_.curve) < 50


def test_the_price_trades_size_against_accuracy():
    X, y = load_digits(return_X_y=True)
    cheap, dear = (SoftTreeClassifier(random_state=0, price=p).fit(X[::2], y[::2]) for p in (2, 150))
    assert 10 <= cheap.size_ <= 20
    assert dear.size_ < 10
    assert cheap.score(X[1::2], y[1::2]) > max(0.92, dear.score(X[1::2], y[1::2]))
    for change in cheap.history_[:2]:
        assert change.realised_gain == pytest.approx(change.predicted_gain, rel=0.35)


def test_max_leaves_is_filled_and_not_passed():
    assert SoftTreeClassifier(random_state=0, max_leaves=5).fit(*load_digits(return_X_y=True)).size_ == 5
    with pytest.raises(ValueError, match="max_leaves"):
        TreeDeepening(max_leaves=1)


def test_regression_finds_what_no_line_fits_and_nothing_in_noise():
    X, y = make_friedman1(1600, noise=1, random_state=0)
    tree = SoftTreeRegressor(random_state=0).fit(X[:800], y[:800])
    assert tree.score(X[800:], y[800:]) > 0.9  # a line reaches 0.73
    assert tree.size_ <= 24
    assert SoftTreeRegressor(random_state=0).fit(X, np.random.default_rng(0).permutation(y)).size_ <= 2


def test_the_hard_tree_agrees_on_held_out_wine():
    X, y = load_wine(return_X_y=True)
    agreement = [
        SoftTreeClassifier(random_state=0).fit(X[train], y[train]).to_hard_tree(X[test]).agreement
        for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(X, y)
    ]
    assert np.mean(agreement) >= 0.99


@pytest.mark.parametrize(
    ("X", "y"),
    [
        ([[0.0], [1.0]], [0, 1]),
        ([[0.0], [1.0]] * 20, [0, 1, 1, 0] * 10),
        (np.arange(30.0)[:, None], np.arange(30) // 2),
    ],
    ids=["two rows", "equal rows that disagree", "two rows a class"],
)
@pytest.mark.parametrize("regularization", [0, 1])
def test_degenerate_tables_give_finite_probabilities(X, y, regularization):
    tree = SoftTreeClassifier(random_state=0, regularization=regularization).fit(X, y)
    np.testing.assert_allclose(tree.predict_proba(X).sum(1), 1, atol=1e-5)
