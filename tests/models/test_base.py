"""What every model does with the batches and the settings of someone else's program."""

import doctest
import pkgutil
import warnings
from functools import partial
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import zoo.models
from tests.helpers import assert_same_weights, quiet_trainer
from zoo import (
    GALNetwork,
    HierarchicalMixtureOfExperts,
    OmnivariateDecisionTree,
    SoftDecisionTree,
    SoftForest,
    WeightedKNN,
    estimators,
)
from zoo.callbacks import Pruning, TreeDeepening, UnitInsertion
from zoo.datamodules import ArrayDataModule, DataWarning
from zoo.models.numerics import blocks

GRADIENT = [
    SoftDecisionTree,
    GALNetwork,
    HierarchicalMixtureOfExperts,
    partial(SoftForest, n_trees=2, depth=1),
]
GRADIENT_FREE = [OmnivariateDecisionTree, partial(WeightedKNN, condense=True)]


def resizers(model):
    if isinstance(model, WeightedKNN):
        return [Pruning()]
    return [UnitInsertion() if isinstance(model, GALNetwork) else TreeDeepening(), Pruning()]


def table(n_outputs, n_rows=128):
    x = torch.randn(n_rows, 3)
    return x, x[:, 0] - x[:, 1] if n_outputs == 1 else (x[:, 0] > 0).long()


def cases():
    return [*((make, n) for make in GRADIENT for n in (1, 2)), *((make, 2) for make in GRADIENT_FREE)]


@pytest.mark.parametrize(("make", "n_outputs"), cases())
def test_targets_and_weights_in_a_column_train_as_those_in_a_vector(make, n_outputs):
    (x, y), weight, fits = table(n_outputs), torch.rand(128) + 0.5, []
    for shape in ((-1,), (-1, 1)):
        seed_everything(0, verbose=False)
        model, loader = (
            make(3, n_outputs),
            DataLoader(TensorDataset(x, y.view(shape), weight.view(shape)), 64),
        )
        trainer = quiet_trainer(*resizers(model), max_epochs=3)
        trainer.fit(model, loader, loader)
        fits.append((model, float(trainer.callback_metrics["val_loss"])))
    assert_same_weights(fits[0][0], fits[1][0])
    assert fits[0][1] == fits[1][1]


def test_several_targets_a_row_are_refused():
    with pytest.raises(ValueError, match=r"one target and weight a row, not \(4, 4\)"):
        GALNetwork(3, 1).training_step((torch.zeros(4, 3), torch.zeros(4, 4)), 0)


@pytest.mark.parametrize("make", GRADIENT)
def test_a_step_outside_any_fit_gives_a_loss(make):
    model = make(3, 2)
    model.training_step(table(2), 0).backward()
    assert all(each.grad.isfinite().all() for each in model.parameters() if each.requires_grad)


@pytest.mark.parametrize("make", GRADIENT)
def test_it_trains_on_a_stream_of_unknown_length(make):
    x, y = table(2, 640)

    class Stream(IterableDataset):
        def __iter__(self):
            return zip(x.split(32), y.split(32), strict=True)

    model = make(3, 2)
    quiet_trainer(*resizers(model), max_epochs=4).fit(model, DataLoader(Stream(), batch_size=None))
    assert model.eval().score_batch((x, y)).error < 0.1


@pytest.fixture
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(("make", "n_outputs"), cases())
def test_it_fits_where_float64_is_the_default(make, n_outputs, float64_by_default):
    model, (x, y) = make(), (each.numpy() for each in table(n_outputs))
    data = ArrayDataModule(x, y, np.linspace(0.5, 1.5, len(x)))
    trainer = quiet_trainer(*resizers(model), max_epochs=4, limit_train_batches=30)
    trainer.fit(model, data)
    assert len(trainer.predict(model, data)[0]) == len(data.test_rows.x)
    assert np.mean((model.predict(x) - y) ** 2) < 0.2 * y.var() + 0.1
    if hasattr(model, "to_hard_router"):
        router = model.to_hard_router(x)
        assert 0 < router.agreement == router.agreement_on(x)


def test_sparse_gates_are_fitted_where_float64_is_the_default(float64_by_default):
    tree, (x, y) = SoftDecisionTree(), (each.numpy() for each in table(2))
    quiet_trainer(Pruning(max_features=1)).fit(tree, ArrayDataModule(x, y))
    assert tree.widest_gate == 1
    assert np.mean(tree.to_hard_tree().predict(x) == y) > 0.9


@pytest.mark.parametrize("make", GRADIENT)
def test_a_regression_has_no_probabilities(make):
    model, x = make(), torch.randn(60, 3).numpy()
    data = ArrayDataModule(x, np.full(60, 0.0001), task="regression")
    quiet_trainer(*resizers(model), limit_train_batches=4).fit(model, data)
    with pytest.raises(ValueError, match="predicts numbers"):
        model.predict_proba(x)


def test_sgd_survives_an_overflow_in_its_first_step():
    # Rows this heavy make the scaled gradient overflow even in float32, which the first and last layers keep.
    (x, y), scaler = table(2), torch.amp.GradScaler("cpu", 2.0**127, backoff_factor=2.0**-127)
    model, rows = GALNetwork(3, 2, optimizer="sgd"), TensorDataset(x, y, torch.full([len(x)], 128.0))
    plugin = MixedPrecision("16-mixed", "cpu", scaler)
    try:
        # This also fills unset memory with NaN.
        trainer = quiet_trainer(plugins=[plugin], deterministic=True, max_epochs=1)
        trainer.fit(model, DataLoader(rows, 32))
    finally:
        torch.use_deterministic_algorithms(False)
    assert scaler.get_scale() < 2.0**127
    assert all(each.isfinite().all() for each in model.parameters())


@pytest.mark.parametrize("kind", [SoftDecisionTree, HierarchicalMixtureOfExperts])
def test_unseen_cells_raise_one_warning_however_many_runs_the_rows_take(kind, monkeypatch):
    rows = pd.DataFrame({"colour": ["red", "blue"] * 30})
    model = kind()
    quiet_trainer(max_epochs=1).fit(model, ArrayDataModule(rows, rows["colour"] == "red"))
    harden = model.to_hard_tree if kind is SoftDecisionTree else model.to_hard_router
    monkeypatch.setattr(blocks, "block_size", lambda *_: 7)
    for use in (model.predict, model.predict_proba, harden, harden().predict, harden().apply):
        with warnings.catch_warnings(record=True) as raised:
            warnings.simplefilter("always")
            use(rows.replace("red", "green"))
        assert [each.category for each in raised] == [DataWarning]
        assert "30" in str(raised[0].message)


def test_the_examples_in_the_docstrings_hold():
    found = pkgutil.walk_packages(zoo.models.__path__, "zoo.models.")
    results = [doctest.testmod(import_module(each.name)) for each in found]
    assert sum(each.attempted for each in results)
    assert not sum(each.failed for each in results)


@pytest.mark.parametrize(
    "name", [name for name in estimators.__all__ if name.endswith("Regressor") and name != "ModuleRegressor"]
)
def test_a_constant_target_is_predicted_as_it_is(name):
    X = np.random.default_rng(0).normal(size=(60, 3))
    model = getattr(estimators, name)(max_epochs=2, random_state=0).fit(X, np.full(60, 0.0001))
    np.testing.assert_allclose(model.predict(3 * X), 0.0001, rtol=1e-12)


@pytest.mark.parametrize("kind", [GALNetwork, HierarchicalMixtureOfExperts, SoftDecisionTree, SoftForest])
def test_a_rate_that_is_given_is_adams(kind):
    X = np.random.default_rng(0).normal(size=(60, 2))
    trainer = quiet_trainer(max_epochs=1, max_steps=1)
    trainer.fit(kind(lr=0.01), ArrayDataModule(X, X[:, 0]))
    assert type(trainer.optimizers[0]) is torch.optim.Adam
    assert trainer.optimizers[0].defaults["lr"] == 0.01
