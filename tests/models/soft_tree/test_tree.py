"""The state dict holds all of a soft tree."""

from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers import quiet_trainer
from zoo import SoftDecisionTree
from zoo.callbacks import Pruning, load_resized
from zoo.checkpoints import load_model
from zoo.datamodules import IrisDataModule

RELEASED = Path(__file__).parents[2] / "cli/checkpoints/0.1.0/readable_tree.ckpt"


def assert_same_hard_form(copy, tree):
    assert copy.sparse == tree.sparse
    copy.schema = tree.schema
    np.testing.assert_array_equal(copy.to_hard_tree().leaves, tree.to_hard_tree().leaves)


@pytest.mark.parametrize("max_features", [None, 1])
def test_the_hard_leaves_and_the_sparse_gates_travel_with_the_weights(max_features):
    tree = SoftDecisionTree(depth=2)
    trainer = quiet_trainer(Pruning(max_features=max_features), max_epochs=2)
    trainer.fit(tree, IrisDataModule())
    trainer.save_checkpoint("tree.ckpt", weights_only=True)

    assert tree.sparse == bool(max_features) and tree.within_limits
    assert not np.allclose(tree.to_hard_tree().leaves, tree.leaf_values.detach().softmax(1), atol=1e-4)
    for state in (
        {name: value.clone() for name, value in tree.state_dict().items()},
        torch.load("tree.ckpt"),
    ):
        assert_same_hard_form(load_resized(SoftDecisionTree(), state), tree)


def test_a_released_checkpoint_keeps_its_hard_form_and_its_bare_weights_load():
    contents, tree = torch.load(RELEASED), load_model(RELEASED)
    assert tree.sparse
    np.testing.assert_array_equal(tree.to_hard_tree().leaves, contents["growzoo"]["hard_leaves"][1].double())
    assert_same_hard_form(load_resized(SoftDecisionTree(), tree.state_dict()), tree)
    assert load_resized(SoftDecisionTree(), contents).gate_weight.equal(tree.gate_weight)
