"""Deepening that keeps the function exactly is a fixed point of gradient descent; jitter escapes it."""

import pytest
import torch
from lightning.pytorch import Callback

from tests.helpers import quiet_trainer
from zoo import SoftDecisionTree
from zoo.callbacks import TreeDeepening
from zoo.datamodules import WineDataModule


class NewLevelGradients(Callback):
    """At each step after the first growth: the new gates' gradients, and their left and right leaves'."""

    def __init__(self):
        self.steps = []

    def on_after_backward(self, trainer, tree):
        if tree.n_leaves == 4:
            gates = torch.cat([tree.gate_weight.grad[1:], tree.gate_bias.grad[1:]], 1)
            self.steps.append(
                (gates, tree.leaf_values.grad[0::2].clone(), tree.leaf_values.grad[1::2].clone())
            )


def deepen(balance, **options):
    # Not Adam, whose fused kernel rounds the last few weights of a tensor differently, and so parts two siblings.
    tree = SoftDecisionTree(balance=balance, schedule="constant", optimizer="sgd", lr=0.01, regularization=0)
    watcher = NewLevelGradients()
    deepening = TreeDeepening("validation", max_depth=2, **options)
    quiet_trainer(deepening, watcher, max_epochs=8).fit(tree, WineDataModule(batch_size=64))
    assert len(watcher.steps) >= 8
    assert watcher.steps[0][0].dtype == torch.float32
    return watcher.steps


@pytest.mark.parametrize("balance", [0.0, 0.001])
def test_without_jitter_new_gates_get_no_gradient_and_siblings_the_same(balance):
    for gates, left, right in deepen(balance, jitter=0):
        # Some processors round the lanes of a vector differently, so siblings agree only to the last digits.
        assert gates.abs().max() < 1e-7
        torch.testing.assert_close(left, right, rtol=0, atol=1e-7)
        assert left.abs().max() > 1e-3


def test_the_default_jitter_escapes():
    for gates, left, right in deepen(0.001):
        assert gates.any(1).all()
        assert not torch.equal(left, right)
