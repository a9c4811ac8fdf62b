"""The losses for a number."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import mean_absolute_error, mean_pinball_loss, mean_tweedie_deviance
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers import quiet_trainer
from zoo import GALNetwork, estimators
from zoo.datamodules import ArrayDataModule, Target
from zoo.estimators import GALRegressor, SoftTreeRegressor, load
from zoo.inspection import Overview
from zoo.models.objectives.losses import Loss
from zoo.models.scoring.scoreboard import scores_of

LOSSES = {
    "absolute": ({}, "mae", mean_absolute_error),
    "quantile": ({"quantile": 0.8}, "pinball", partial(mean_pinball_loss, alpha=0.8)),
    "poisson": ({}, "deviance", partial(mean_tweedie_deviance, power=1)),
    "tweedie": ({"tweedie_power": 1.3}, "deviance", partial(mean_tweedie_deviance, power=1.3)),
}
REGRESSORS = {
    "GALRegressor": {},
    "SoftTreeRegressor": {},
    "MixtureOfExpertsRegressor": {"max_epochs": 6},
    "SoftForestRegressor": {"max_epochs": 2, "n_trees": 2, "depth": 3},
    "GALEnsembleRegressor": {"max_epochs": 3, "n_members": 3},
}


def waits(n_rows=1000, seed=0):
    """Exponential about a mean that the first column sets, so the quantile q is -log(1 - q) means."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1.5, 1.5, (n_rows, 2))
    return X, rng.exponential(10 * np.exp(X[:, 0])), 10 * np.exp(X[:, 0])


def fitted_task(name, labels):
    options = {"quantile": None, "tweedie_power": None} | LOSSES[name][0]
    loss, target = Loss.named(name, **options), Target.of_numbers("y", labels)
    loss.fit(target, target.encode(labels), None)
    return loss.task, target


@pytest.mark.parametrize("name", LOSSES)
@given(scale=st.sampled_from([1e-6, 1.0, 1e7]), offset=st.sampled_from([0, 3, 1000]), seed=st.integers(0, 99))
def test_its_score_is_scikit_learns_at_any_scale(name, scale, offset, seed):
    labels = (np.random.default_rng(seed).poisson(1.0, 200) + offset) * scale
    task, target = fitted_task(name, labels)
    outputs = task.link(torch.linspace(-1, 1, 200)[:, None])
    outputs = target.choose(outputs)
    found = scores_of(task, target, outputs[:, None], target.encode(labels), None)[LOSSES[name][1]]
    assert float(found) == pytest.approx(LOSSES[name][2](labels, target.decode(outputs)), rel=2e-3)


@pytest.mark.parametrize("name", LOSSES)
def test_the_searches_slopes_are_those_of_the_loss(name):
    labels = waits(50)[1]
    task, target = fitted_task(name, labels)
    task, y = replace(task, noise=0.3), target.encode(labels).double()
    scores = torch.linspace(-3, 6, 50, dtype=torch.float64)[None, None].requires_grad_()
    outputs = task.link(scores, 1)
    by_score, by_output = torch.autograd.grad(task.true_class_losses(outputs, y).sum(), (scores, outputs))
    torch.testing.assert_close(task.score_derivatives(outputs, y)[0], by_score)
    torch.testing.assert_close(task.slope(outputs, y), -by_output / 0.3)
    torch.testing.assert_close(task.leaf_values(outputs), scores)


@pytest.mark.parametrize("name", LOSSES)
def test_a_score_of_zero_is_the_best_constant(name):
    labels = waits()[1]
    task, target = fitted_task(name, labels)
    losses = task.leaf_losses(torch.tensor([[-0.05], [0.0], [0.05]]), target.encode(labels)).mean(1)
    assert losses.argmin() == 1


@pytest.mark.parametrize("kind", REGRESSORS)
@pytest.mark.parametrize(("name", "in_means"), [("quantile", -np.log(0.2)), ("tweedie", 1.0)])
def test_each_model_predicts_what_its_loss_asks_for_and_keeps_it(kind, name, in_means):
    (X, y, _), (new, _, mean) = waits(), waits(seed=1)
    model = getattr(estimators, kind)(loss=name, random_state=0, **LOSSES[name][0], **REGRESSORS[kind])
    predicted = model.fit(X, y).predict(0.99 * new)
    assert np.median(np.abs(np.log(predicted / (mean * in_means)))) < 0.2
    model.save("model.ckpt")
    np.testing.assert_array_equal(load("model.ckpt").predict(0.99 * new), predicted)
    assert load("model.ckpt").get_params()["loss"] == name


@pytest.mark.parametrize("kind", [GALRegressor, SoftTreeRegressor])
def test_growth_prices_the_loss_in_use(kind):
    """The spread alone depends on the row, which a high quantile can use, and a median cannot."""
    rng = np.random.default_rng(0)
    X = rng.uniform(-3, 3, (3000, 1))
    y = rng.normal(size=3000) * np.where(np.sin(3 * X[:, 0]) > 0, 4.0, 0.5)
    options = {"random_state": 0} | ({"bins": 0} if kind is GALRegressor else {})
    high, median = (kind(loss="quantile", quantile=each, **options).fit(X, y) for each in (0.9, 0.5))
    assert median.size_ <= 2 < high.size_


@pytest.mark.parametrize("kind", [GALRegressor, SoftTreeRegressor])
def test_rare_counts_of_pure_noise_grow_nothing(kind):
    rng = np.random.default_rng(0)
    model = kind(loss="poisson", random_state=0).fit(rng.normal(size=(3000, 5)), rng.poisson(0.03, 3000))
    assert model.size_ <= 2


@pytest.mark.parametrize("kind", [GALRegressor, SoftTreeRegressor])
def test_wild_targets_leave_the_median_alone(kind):
    X, y, mean = waits()
    y[::100] = 999_999_999
    model = kind(loss="absolute", random_state=0).fit(X, y)
    assert np.median(np.abs(model.predict(X) / (mean * np.log(2)) - 1)) < 0.25
    if kind is SoftTreeRegressor:
        hard = model.to_hard_tree().predict(X)
        assert hard.mean() == pytest.approx(model.predict(X).mean(), rel=0.03)


@pytest.mark.filterwarnings("ignore:Values beyond")
def test_a_wild_row_does_not_blow_up_the_exponential():
    X, y, _ = waits()
    predicted = GALRegressor(loss="poisson", random_state=0).fit(X, y).predict([[1e9, 0], [-1e9, 0]])
    assert (predicted >= 0).all()
    assert (predicted < 100 * y.max()).all()


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("value", [0.0, 7.0])
def test_a_constant_target_comes_back(name, value):
    X = waits(30)[0]
    assert (GALRegressor(loss=name, max_epochs=2).fit(X, np.full(30, value)).predict(X) == value).all()


def test_row_weights_move_the_quantile():
    X, y = np.arange(400.0)[:, None] % 5, np.arange(400.0) % 2
    model = GALRegressor(loss="absolute", random_state=0)
    assert model.fit(X, y, 1 + 3 * y).predict(X) == pytest.approx(1, abs=0.05)
    assert model.fit(X, y, 4 - 3 * y).predict(X) == pytest.approx(0, abs=0.05)


def test_plain_tensors_are_taken_as_they_are():
    X, y, mean = (torch.tensor(each).float() for each in waits())
    model = GALNetwork(2, 1, initial_hidden=4, loss="poisson")
    quiet_trainer(max_epochs=20).fit(model, DataLoader(TensorDataset(X, y), 100))
    assert (model(X)[:, 0] / mean).log().abs().median() < 0.2
    with pytest.raises(ValueError, match="never negative"):
        quiet_trainer().fit(model, DataLoader(TensorDataset(X, y - 1), 100))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "huber"}, "loss must be one of"),
        ({"quantile": 0.9}, "goes with loss='quantile'"),
        ({"loss": "quantile", "quantile": 90}, "between 0 and 1"),
        ({"loss": "tweedie", "tweedie_power": 2}, "between 1 and 2"),
        ({"loss": "poisson"}, "never negative, and 'target' holds -3"),
    ],
)
def test_what_cannot_work_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        GALRegressor(**options).fit(np.arange(20.0)[:, None], np.arange(20.0) - 3)


def test_the_report_sets_the_loss_beside_its_own_baseline():
    X, y, _ = waits()
    model = GALRegressor(loss="quantile", quantile=0.8, max_epochs=3, random_state=0).fit(X, y)
    overview = Overview(model, held_out=(X, y))
    expected = [
        mean_pinball_loss(y, each, alpha=0.8) for each in (model.predict(X), 0 * y + np.quantile(y, 0.8))
    ]
    assert next(iter(overview.scorecard.comparison.items())) == (
        "pinball loss",
        pytest.approx(expected, rel=1e-3),
    )
    assert "training 0.8 quantile" in overview.scorecard.baseline


def test_one_validation_row_is_scored():
    X, y, _ = waits(50)
    trainer = quiet_trainer(max_epochs=1)
    trainer.fit(GALNetwork(), ArrayDataModule(X, y, validation=(X[:1], y[:1])))
    assert trainer.callback_metrics["val_rmse"] > 0
    assert trainer.callback_metrics["val_r2"].isnan()
