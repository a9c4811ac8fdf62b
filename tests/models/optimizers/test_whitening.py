"""The optimizer of the soft tree and the forest, and when they choose it."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers import quiet_trainer
from zoo import SoftDecisionTree, SoftForest
from zoo.callbacks import Pruning
from zoo.datamodules import ArrayDataModule, IrisDataModule
from zoo.models.optimizers.whitening import WhitenedAdam, principal_axes


@pytest.mark.parametrize("width", [3, 200])
def test_the_strongest_axes_are_found_without_a_global_random_number(width):
    x = torch.randn(500, 2) @ torch.randn(2, width) + torch.randn(500, width) / 10
    state = torch.get_rng_state()
    squares, axes = principal_axes(x, 8)
    exact, directions = torch.linalg.eigh(x.T @ x / 500)

    assert torch.get_rng_state().equal(state)
    torch.testing.assert_close(squares[-2:], exact[-2:], rtol=1e-3, atol=0)
    torch.testing.assert_close((axes[:, -2:] * directions[:, -2:]).sum(0).abs(), torch.ones(2))


@pytest.mark.parametrize("width", [2, 100])
def test_a_faint_difference_between_two_inputs_is_learnt_sooner_than_by_adam(width):
    x = 3 * torch.randn(1000, 1) + torch.randn(1000, width) / 4
    y = 3 * (x[:, 0] - x[:, 1])

    def loss_after(make, lr):
        weight = torch.zeros(1, width, requires_grad=True)
        optimizer = make([{"params": [weight], "lr": lr, "whitened": True}])
        for _ in range(15):
            optimizer.zero_grad()
            (x @ weight[0] - y).square().mean().backward()
            optimizer.step()
        return float((x @ weight[0].detach() - y).square().mean())

    whitened = loss_after(lambda groups: WhitenedAdam(groups, x), 0.15)
    assert whitened < min(loss_after(torch.optim.Adam, lr) for lr in (0.003, 0.01, 0.03, 0.1)) / 2


def numbers():
    X = np.random.default_rng(0).normal(size=(50, 4))
    return ArrayDataModule(X, X.sum(1))


def optimizer_of(model, data, *callbacks, **fitting):
    trainer = quiet_trainer(*callbacks, max_steps=2 if fitting else 1)
    trainer.fit(model, data, **fitting)
    return trainer, type(trainer.optimizers[0])


@pytest.mark.parametrize("kind", [SoftDecisionTree, SoftForest])
def test_it_is_the_default_only_where_it_can_see_the_table_and_every_parameter(kind):
    loader = DataLoader(TensorDataset(torch.randn(8, 4), torch.arange(8) % 3), 4)
    extended = kind()
    extended.temperature = torch.nn.Parameter(torch.ones(()))
    assert optimizer_of(kind(), numbers())[1] is WhitenedAdam
    assert optimizer_of(kind(4, 3), loader)[1] is torch.optim.Adam
    assert optimizer_of(extended, numbers())[1] is torch.optim.Adam


def test_gates_that_are_to_be_sparse_train_with_adam():
    assert optimizer_of(SoftDecisionTree(), numbers(), Pruning(max_features=2))[1] is torch.optim.Adam


def test_a_run_that_began_with_adam_resumes_with_it():
    optimizer_of(SoftForest(optimizer="adam"), IrisDataModule())[0].save_checkpoint("adam.ckpt")
    assert optimizer_of(SoftForest(), IrisDataModule(), ckpt_path="adam.ckpt")[1] is torch.optim.Adam


@pytest.mark.parametrize("kind", [SoftDecisionTree, SoftForest])
def test_the_plan_for_a_gpu_takes_fewer_and_larger_steps_through_a_large_table(kind):
    X = np.random.default_rng(0).normal(size=(250_000, 1))
    data, loaders = ArrayDataModule(X, X[:, 0] > 0, val_fraction=0, test_fraction=0), []
    for device in ("cpu", "gpu"):
        trainer = quiet_trainer(max_steps=1)
        trainer.fit(kind(depth=1, plan_for=device), data)
        loaders.append(trainer.train_dataloader)
    on_cpu, on_gpu = loaders
    assert on_gpu.batch_size > 1.5 * on_cpu.batch_size
    assert len(on_gpu) < len(on_cpu)
