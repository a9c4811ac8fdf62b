"""Tables and settings on which a fit once crashed or misled. test_defaults.py has those that its grid can make."""

import numpy as np
import pytest
import torch
from sklearn.metrics import root_mean_squared_error

from tests.estimators.sizes import small
from tests.helpers import quiet_trainer
from zoo import (
    GALEnsemble,
    GALNetwork,
    HierarchicalMixtureOfExperts,
    SoftDecisionTree,
    SoftForest,
)
from zoo.callbacks import Pruning, TreeDeepening, UnitInsertion
from zoo.datamodules import ArrayDataModule
from zoo.estimators import (
    GALEnsembleRegressor,
    GALRegressor,
    MixtureOfExpertsRegressor,
    SoftForestRegressor,
    SoftTreeRegressor,
)

GROWERS = {
    GALEnsemble: UnitInsertion,
    GALNetwork: UnitInsertion,
    HierarchicalMixtureOfExperts: TreeDeepening,
    SoftDecisionTree: TreeDeepening,
    SoftForest: TreeDeepening,
}


def wavy(n_rows=300):
    """A table that is worth a large model."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 3))
    return X, np.sin(3 * X[:, 0]) + X[:, 1] * X[:, 2] + rng.normal(0, 0.1, n_rows)


@pytest.mark.parametrize("estimator", [GALRegressor, MixtureOfExpertsRegressor])
def test_the_absolute_loss_ignores_one_huge_target(estimator):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(800, 3))
    y = X @ [1, -2, 0.5] + rng.normal(0, 0.1, 800)
    model = estimator(loss="absolute", random_state=0).fit(X[:300], np.r_[1e30, y[1:300]])
    assert model.score(X[300:], y[300:]) > 0.95


@pytest.mark.parametrize(
    ("estimator", "max_hidden"), [(GALEnsembleRegressor, 8), (GALRegressor, 8), (GALRegressor, 1)]
)
def test_max_hidden_holds_from_the_first_epoch(estimator, max_hidden):
    model = estimator(max_hidden=max_hidden, random_state=0, **small(estimator)).fit(*wavy())
    assert max(record["size"] for record in model.module_.curve) <= max_hidden


@pytest.mark.parametrize("limit", [{"max_leaves": 2}, {"max_depth": 1}], ids=str)
@pytest.mark.parametrize("estimator", [SoftTreeRegressor, MixtureOfExpertsRegressor, SoftForestRegressor])
def test_a_limit_below_the_starting_size_of_a_tree_holds(estimator, limit):
    model = estimator(depth=3, max_epochs=3, random_state=0, **limit).fit(*wavy()).module_
    assert model.topology.depth <= 1
    assert model.size <= limit.get("max_leaves", model.size)


def test_the_ensemble_refuses_to_grow_between_its_rounds():
    with pytest.raises(ValueError, match="every_n_steps"):
        quiet_trainer(UnitInsertion(every_n_steps=5)).fit(GALEnsemble(), ArrayDataModule(*wavy()))


def test_the_last_training_loss_of_the_ensemble_does_not_jump():
    curve = GALEnsembleRegressor(random_state=0).fit(*wavy()).module_.curve
    assert "train_loss" not in curve[-1]
    losses = [record["train_loss"] for record in curve[:-1]]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("n_groups", [3, 9])
def test_few_groups_stay_whole_so_their_levels_do_not_score(n_groups):
    rng = np.random.default_rng(0)
    groups = np.arange(450) % n_groups
    X = rng.normal(size=(n_groups, 20))[groups] + rng.normal(0, 0.1, (450, 20))
    y = rng.normal(size=n_groups)[groups] + rng.normal(0, 0.1, 450)
    assert GALEnsembleRegressor(random_state=0).fit(X, y, groups=groups).cv_scores_["r2"] < 0.5


@pytest.mark.parametrize("kind", GROWERS)
def test_a_loaded_model_takes_the_plan_that_it_is_given(kind):
    trainer = quiet_trainer(max_epochs=1, limit_train_batches=1)
    trainer.fit(kind(), ArrayDataModule(*wavy()))
    trainer.save_checkpoint("model.ckpt")
    as_saved, for_gpu = (
        kind.load_from_checkpoint("model.ckpt", **each) for each in ({}, {"plan_for": "gpu"})
    )
    assert for_gpu.plan(100_000).batch_size > as_saved.plan(100_000).batch_size


@pytest.mark.parametrize("kind", GROWERS)
def test_mixed_precision_keeps_the_difference_between_two_nearly_equal_columns(kind):
    rng = np.random.default_rng(0)
    level, difference, noise = rng.normal(size=(3, 600))
    X, y = np.c_[level, level + 0.1 * difference], difference + 0.01 * noise
    model, data = kind(), ArrayDataModule(X, y, seed=0)
    trainer = quiet_trainer(GROWERS[kind](), Pruning(), max_epochs=100, precision="bf16-mixed")
    trainer.fit(model, data)
    rows, truth = data.raw("test")
    predicted, mixed = model.predict(rows), torch.cat(trainer.predict(model, data)).numpy()
    error = root_mean_squared_error(truth, predicted)
    assert error < 0.1
    # Rounding the two columns to bfloat16 alone would move a prediction by about 0.02.
    assert root_mean_squared_error(predicted, mixed) < 0.01
    assert trainer.test(model, data, verbose=False)[0]["test_rmse"] == pytest.approx(error, abs=0.003)
