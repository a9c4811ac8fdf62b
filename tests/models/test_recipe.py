"""What decides how a model is trained."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers import quiet_trainer
from zoo import GALEnsemble, GALNetwork, HierarchicalMixtureOfExperts, SoftDecisionTree, SoftForest
from zoo.callbacks import Pruning
from zoo.datamodules import ArrayDataModule
from zoo.models.optimizers.shampoo import Shampoo

KINDS = [GALNetwork, HierarchicalMixtureOfExperts, SoftDecisionTree, SoftForest]
kinds = pytest.mark.parametrize("kind", KINDS)


def table(n_rows=50, **options):
    X = np.random.default_rng(0).normal(size=(n_rows, 2))
    return ArrayDataModule(X, X[:, 0] > 0, val_fraction=0, test_fraction=0, **options)


def started(model, data, *callbacks):
    trainer = quiet_trainer(*callbacks, max_steps=1)
    trainer.fit(model, data)
    return trainer


@kinds
@pytest.mark.parametrize(
    ("options", "optimizer"),
    [
        ({}, Shampoo),
        ({"optimizer": "adam"}, torch.optim.Adam),
        ({"optimizer": "sgd"}, torch.optim.SGD),
        ({"lr": 0.003}, torch.optim.Adam),
        ({"schedule": "constant"}, torch.optim.Adam),
    ],
)
def test_the_options_choose_the_optimizer_and_the_recipe_is_what_runs(kind, options, optimizer):
    trainer = started(model := kind(**options), table())
    assert type(trainer.optimizers[0]) is optimizer
    assert str(model.recipe).startswith(optimizer.__name__)
    assert trainer.optimizers[0].defaults["lr"] == model.recipe.lr == options.get("lr", model.recipe.lr)
    assert len(trainer.train_dataloader) == model.recipe.min_steps
    assert model.recipe == model.recipe_for(50)


@pytest.mark.parametrize("kind", [*KINDS, GALEnsemble])
def test_the_number_of_rows_never_changes_the_optimizer(kind):
    assert len({kind(3, 2).recipe_for(rows).optimizer for rows in (10, 2047, 2048, 10**7)}) == 1


@kinds
def test_neither_does_a_plain_loader_or_a_further_parameter(kind):
    model, loader = kind(4, 3), DataLoader(TensorDataset(torch.randn(8, 4), torch.arange(8) % 3), 4)
    model.temperature = torch.nn.Parameter(torch.ones(()))
    (optimizer,) = started(model, loader).optimizers
    assert type(optimizer) is Shampoo and model.recipe.batch_size == 4
    assert {each for group in optimizer.param_groups for each in group["params"]} == {*model.parameters()}


def test_gates_that_are_to_be_sparse_are_not_whitened():
    plain, sparse = (started(SoftDecisionTree(), table(), Pruning(max_features=each)) for each in (None, 2))
    assert plain.optimizers[0].whitening is not None and sparse.optimizers[0].whitening is None


def test_a_batch_size_of_the_users_is_in_the_recipe():
    trainer = started(model := GALNetwork(), table(batch_size=10))
    assert (model.recipe.batch_size, len(trainer.train_dataloader)) == (10, 5)
    assert model.recipe.lr < model.recipe_for(50).lr


@pytest.mark.parametrize("kind", [SoftDecisionTree, SoftForest])
def test_the_plan_for_a_gpu_takes_fewer_and_larger_steps_through_a_large_table(kind):
    on_cpu, on_gpu = (kind(plan_for=each).recipe_for(250_000) for each in ("cpu", "gpu"))
    assert on_gpu.batch_size > 1.5 * on_cpu.batch_size and on_gpu.min_steps <= on_cpu.min_steps
