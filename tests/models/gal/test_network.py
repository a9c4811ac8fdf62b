"""The GAL network under its callbacks, with the defaults."""

import numpy as np
import pytest
import torch
from sklearn.datasets import make_blobs, make_friedman1
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from benchmarks import patterns
from tests.helpers import assert_same_weights
from zoo import GALNetwork
from zoo.callbacks import UnitInsertion
from zoo.datamodules import VehicleDataModule
from zoo.estimators import GALClassifier, GALRegressor
from zoo.estimators.module import ModuleRegressor

REFERENCE = {"activation": "sigmoid", "optimizer": "sgd", "schedule": "constant", "regularization": 0}


def gal(X, y, seed=0, **options):
    return GALClassifier(random_state=seed, **options).fit(X, y)


@pytest.fixture(scope="module")
def vehicle():
    return VehicleDataModule().raw()


@pytest.fixture(scope="module")
def grown(vehicle):
    return gal(*vehicle)


def test_the_network_is_its_equation():
    model, x = GALNetwork(3, 4, initial_hidden=5, activation="tanh"), torch.randn(7, 3)
    hidden = (x @ model.hidden.weight.T + model.hidden.bias).tanh()
    torch.testing.assert_close(
        model(x).exp(), (hidden @ model.output.weight.T + model.output.bias).softmax(1)
    )
    assert (model.n_features, model.n_hidden, model.n_outputs) == (3, 5, 4)


@pytest.mark.parametrize("policy", ["gain", "threshold", "validation"])
def test_three_blobs_are_separated(policy):
    X, y = make_blobs(150, centers=[[0, 0], [6, 0], [0, 6]], random_state=0)
    options = {} if policy == "gain" else REFERENCE | {"lr": 0.1, "batch_size": 32, "max_epochs": 30}
    assert gal(X, y, growth_policy=policy, **options).score(X, y) > 0.97


@pytest.mark.parametrize("init", ["residual", "random"])
def test_the_threshold_rule_adds_one_unit_a_check(init):
    options = REFERENCE | {"prune": False, "batch_size": 100, "max_epochs": 11, "growth_init": init}
    model = gal(*patterns.random_labels(0, n_rows=200), growth_policy="threshold", **options)
    assert [(change.epoch, change.size_after) for change in model.history_][:2] == [(5, 3), (10, 4)]


@pytest.mark.parametrize(
    ("make", "least"), [(patterns.xor, 0.97), (patterns.spirals, 0.97), (patterns.checkerboard, 0.92)]
)
def test_growth_gets_past_a_first_step_that_buys_nothing(make, least):
    assert gal(*make(0)).score(*make(1)) >= least


@pytest.mark.parametrize(("n_rows", "n_features", "n_classes"), [(1000, 10, 3), (300, 40, 2), (1000, 2, 2)])
def test_random_labels_get_no_third_unit(n_rows, n_features, n_classes):
    for seed in range(2):
        assert gal(*patterns.random_labels(seed, n_rows, n_features, n_classes), seed).size_ <= 2


@pytest.mark.parametrize("n_classes", [2, 3])
def test_random_labels_on_few_rows_of_many_columns_get_about_the_base_rate(n_classes):
    X, y = patterns.random_labels(0, 2300, 40, n_classes)
    assert log_loss(y[300:], gal(X[:300], y[:300]).predict_proba(X[300:])) < np.log(n_classes) + 0.03


def test_a_rare_random_label_gets_no_third_unit():
    X, y = patterns.random_labels(0, n_classes=10)
    assert gal(X, y == 0).size_ <= 2


def test_many_classes_of_few_rows_get_a_unit_each():
    rng, y = np.random.default_rng(0), np.arange(600) % 30
    X = (rng.normal(size=(30, 30))[y] + rng.normal(size=(600, 30))) @ rng.normal(size=(30, 150))
    model = gal(X[:240], y[:240])
    assert model.size_ >= 29
    assert model.score(X[240:], y[240:]) > 0.85
    assert gal(X[:240], rng.permutation(y[:240])).size_ <= 2


def test_a_small_wide_two_class_table_is_not_learned_by_heart():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3200, 30))
    y = X[:, :10].sum(1) + 2 * rng.logistic(size=3200) > 0
    model = gal(X[:200], y[:200])
    assert model.size_ <= 2
    assert (
        model.score(X[200:], y[200:])
        > LogisticRegression().fit(X[:200], y[:200]).score(X[200:], y[200:]) - 0.02
    )


def test_size_is_a_decision_and_not_a_budget(vehicle, grown):
    assert len(grown.module_.curve) < 30
    assert_same_weights(gal(*vehicle, max_epochs=2 * grown.max_epochs).module_, grown.module_)


def test_the_price_trades_size_against_fit(vehicle, grown):
    models = [grown, gal(*vehicle, price=20), gal(*vehicle, price=1e4)]
    assert models[0].size_ > models[1].size_ > models[2].size_
    assert models[0].score(*vehicle) > models[1].score(*vehicle) > models[2].score(*vehicle)


def test_the_history_has_gains_and_nothing_grows_after_pruning(grown):
    growths = [change for change in grown.history_ if change.action == "grow"]
    assert len(growths) > 1
    for change in growths:
        assert change.predicted_gain > grown.price * (change.size_after - change.size_before)
    assert growths[0].realised_gain > growths[0].predicted_gain
    assert all(change.epoch > growths[-1].epoch for change in grown.history_ if change.action == "prune")


def test_pruning_alone_shrinks_a_wide_network(vehicle):
    model = gal(*vehicle, initial_hidden=48, grow=False)
    assert model.size_ <= 24
    assert model.score(*vehicle) > 0.85


def test_regression_grows_for_a_signal_and_not_for_noise():
    X, y = make_friedman1(1600, noise=1, random_state=0)
    model = GALRegressor(random_state=0).fit(X[:800], y[:800])
    assert model.score(X[800:], y[800:]) > 0.92
    assert GALRegressor(random_state=0).fit(X, np.random.default_rng(0).permutation(y)).size_ <= 2


def test_a_target_with_no_noise_is_fitted_closely_and_growth_still_ends():
    X = np.random.default_rng(0).normal(size=(500, 3))
    model = GALRegressor(random_state=0).fit(X, X @ [1, 2, 3])
    assert model.score(X, X @ [1, 2, 3]) > 0.999
    assert model.size_ <= 16 and len(model.module_.curve) < 30


def test_a_large_table_shows_a_gain_that_a_sample_of_it_hides():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200_000, 4))
    y = 0.05 * (X[:, 1] * X[:, 2] + X[:, 0] * X[:, 3]) + rng.normal(size=len(X))

    def size(**options):
        parts = {"module": GALNetwork(initial_hidden=1, bins=0), "callbacks": [UnitInsertion(**options)]}
        return ModuleRegressor(**parts, max_epochs=4, batch_size=4096, random_state=0).fit(X, y).size_

    assert size(sample_rows=2000) == 1 < size()
