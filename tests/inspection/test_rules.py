import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import quiet_trainer
from tests.inspection.reader import follow
from tests.inspection.tables import COLOUR, messy_table, new_rows, with_random_gates
from zoo import SoftDecisionTree
from zoo.callbacks import Pruning, TreeDeepening
from zoo.datamodules import ArrayDataModule, WineDataModule
from zoo.datamodules.encoding.scaling import shortest
from zoo.inspection import rules


def signed_leaves(model, rows):
    logits = model.gate_logits(model.schema.encoder.transform(rows)).detach()
    return model.router(50 * logits.sign()).argmax(0).numpy(), logits.abs().amin(0).numpy()


def hand_made(weights, bias):
    model = SoftDecisionTree(len(weights), 2)
    with torch.no_grad():
        model.gate_weight.copy_(torch.tensor([weights]))
        model.gate_bias.fill_(bias)
        model.leaf_values.copy_(5 * torch.eye(2))
    return model


@pytest.mark.parametrize("n_columns", [1, 2, 3, 8])
@pytest.mark.parametrize("seed", range(3))
def test_printed_rules_are_the_whole_hard_tree(fitted, n_columns, seed):
    tree, rows = with_random_gates(fitted[0], n_columns, seed).to_hard_tree(), new_rows(150)
    read = str if tree.schema.target.classes else float
    assert [*map(read, follow(rules(tree), rows))] == tree.predict(rows).tolist()


@pytest.mark.parametrize("n_columns", [1, 2, 8])
@pytest.mark.parametrize("seed", range(8))
def test_rounding_moves_only_rows_that_a_gate_is_undecided_on(classifier, n_columns, seed):
    model, rows = with_random_gates(classifier[0], n_columns, seed), messy_table()
    rows.loc[::5, "tiny"] = rows.loc[::7, COLOUR] = None
    leaves, nearest = signed_leaves(model, rows)
    moved = model.to_hard_tree().apply(rows) != leaves
    assert moved.mean() < 0.03
    assert (nearest[moved] < 0.2).all()


def test_rules_escape_control_characters(classifier):
    assert rules(classifier[0].to_hard_tree()).replace("\n", "").isprintable()


def test_a_tie_falls_as_it_does_on_paper():
    tree = hand_made([1.0, 0.1], -0.3).to_hard_tree()
    assert rules(tree).startswith("if x0 + 0.1 * x1 <= 0.3:")
    assert 0.1 + 0.1 * 2 > 0.3
    assert tree.predict([[0.1, 2], [0.1, 2.000001]]).tolist() == [0, 1]


def test_one_column_prints_as_a_threshold_whatever_its_sign():
    tree = hand_made([0.0, -2.0], 3.0).to_hard_tree()
    assert rules(tree).splitlines()[:2] == ["if x1 <= 1.5:", "    predict 1  # 1 99%, 0 1%"]
    rows = [[np.inf, 1.5], [np.nan, 1.6], [0, np.inf], [0, -np.inf], [0, np.nan]]
    assert tree.predict(rows).tolist() == [1, 0, 0, 1, 1]


def test_a_gate_that_never_turns_is_left_out():
    tree = hand_made([0.0, 0.0], 1.0).to_hard_tree()
    assert (tree.n_leaves, tree.depth, rules(tree)) == (1, 0, "predict 1  # 1 99%, 0 1%")
    assert tree.predict_proba(np.zeros((3, 2))).argmax(1).tolist() == [1, 1, 1]


def test_agreement_is_measured_on_the_rows_given():
    model, data = SoftDecisionTree(), WineDataModule()
    quiet_trainer(TreeDeepening(), Pruning(), max_epochs=20).fit(model, data)
    assert model.to_hard_tree().agreement is None
    assert model.to_hard_tree(data.raw("test")[0]).agreement >= 0.97
    noise = model.schema.encoder.frame(torch.rand(500, 13, dtype=torch.float64) * 5).assign(
        proline=700, alcohol=13
    )
    tree = model.to_hard_tree(noise)
    assert tree.agreement == (tree.predict(noise) == model.predict(noise)).mean()
    assert rules(tree) == rules(model.to_hard_tree())
    with pytest.raises(ValueError, match="no rows"):
        model.to_hard_tree(noise[:0])


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame])
def test_blocks_do_not_change_the_answer(container):
    rows = np.random.default_rng(0).normal(size=(20_000, 5))
    model = SoftDecisionTree(depth=6)
    quiet_trainer(max_epochs=1).fit(model, ArrayDataModule(rows[:200], rows[:200, 0] > 0))
    tree = pickle.loads(pickle.dumps(model.to_hard_tree()))
    assert (tree.apply(container(rows)) == signed_leaves(model, rows)[0]).mean() > 0.98
    assert (tree.apply(container(rows))[-50:] == tree.apply(rows[-50:])).all()


def test_a_regression_tree_has_no_probabilities(regressor):
    with pytest.raises(ValueError, match="use predict"):
        regressor[0].to_hard_tree().predict_proba(new_rows())


@given(st.floats(-1e12, 1e12), st.floats(0, 10))
def test_shortest_stays_within_its_tolerance(value, tolerance):
    assert abs(shortest(value, tolerance) - value) <= tolerance


def test_shortest_drops_digits():
    assert [shortest(32017.3, 20), shortest(2.4532, 0.004), shortest(0.003, 0.01)] == [32000, 2.45, 0]


def test_hard_leaves_are_averages_of_training_rows_not_the_soft_extremes(regressor):
    model, data = regressor
    rows, targets = data.raw("train")
    tree = model.to_hard_tree(data.raw("test")[0])
    assert targets.min() <= tree.leaves.min() <= tree.leaves.max() <= targets.max()
    means = pd.Series(model.predict(rows)).groupby(signed_leaves(model, rows)[0]).mean()
    np.testing.assert_allclose(tree.leaves[means.index, 0], means, atol=targets.std() / 500)


def test_changed_weights_do_not_keep_old_hard_leaves(classifier):
    model = with_random_gates(classifier[0], 2, 0)
    np.testing.assert_allclose(model.to_hard_tree().leaves, model.leaf_values.detach().softmax(1), atol=1e-6)
