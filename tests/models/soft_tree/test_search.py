"""The soft tree's offers: a predicted gain or cost is what the edit does on rows that the search never saw."""

import pytest
import torch
from torch.nn.functional import pad

from tests.helpers import apply
from zoo import SoftDecisionTree
from zoo.callbacks import Probe
from zoo.models.soft_tree.prior import gate_penalty, gate_precision
from zoo.models.soft_tree.search import TreeSearch, draw_rows


def probe(tree, x, *rest):
    return Probe(tree, [(x, *rest)], len(x))


def splits(tree, *rows, max_depth=12):
    return tree.propose_splits(probe(tree, *rows), max_depth=max_depth, jitter=0.2, priced=True)


@torch.no_grad()
def mean_loss(tree, x, y):
    return float(tree.batch_loss(x, y, None))


def tree_of(gates, leaves):
    """A complete tree from each gate's weights and bias, and each leaf's values."""
    gates, leaves = torch.tensor(gates).float(), torch.tensor(leaves).float()
    tree = SoftDecisionTree(gates.shape[1] - 1, leaves.shape[1], depth=len(gates).bit_length())
    tree.gate_weight.data, tree.gate_bias.data, tree.leaf_values.data = gates[:, :-1], gates[:, -1:], leaves
    return tree


def logistic_rows(n_rows, n_features=4):
    x = torch.randn(n_rows, n_features)
    return x, torch.bernoulli((3 * (x[:, 0] - x[:, 1])).sigmoid()).long()


def step_rows(n_rows):
    x = torch.randn(n_rows, 4)
    return x, (x[:, 0] > 0.5) + 0.7 * torch.randn(n_rows) - 0.31


@pytest.mark.parametrize(("make", "n_outputs"), [(logistic_rows, 2), (step_rows, 1)])
def test_a_gain_is_realised_on_fresh_rows(make, n_outputs):
    tree, fresh = SoftDecisionTree(4, n_outputs, depth=0), make(20_000)
    offer, before = splits(tree, *make(2000)), mean_loss(tree, *fresh)
    apply(offer.take(1))
    assert offer.values[0] == pytest.approx(2000 * (before - mean_loss(tree, *fresh)) / offer.noise, rel=0.12)


def test_leaves_that_share_their_rows_do_not_both_claim_the_gain():
    tree, rows = tree_of([[0, 0, 0, 0, 0]], [[0], [0]]), step_rows(2000)
    offer, before = splits(tree, *rows), mean_loss(tree, *rows)
    apply(offer.take(2))
    assert sum(offer.values) < 2000 * (before - mean_loss(tree, *rows)) / offer.noise
    assert offer.values[0] > 100


@pytest.mark.parametrize("n_features", [2, 30, 300])
@pytest.mark.parametrize("n_classes", [2, 10])
def test_no_split_of_noise_pays(n_features, n_classes):
    rows = torch.randn(200, n_features), torch.arange(200) % n_classes
    assert max(splits(SoftDecisionTree(n_features, n_classes, depth=0), *rows).values) < 0


def test_very_wide_rows_of_few_factors_are_split_along_those():
    mixing = torch.randn(4, 600) / 2
    (x, y), (fresh_x, fresh_y) = logistic_rows(400), logistic_rows(2000)
    tree = SoftDecisionTree(600, 2, depth=0)
    apply(splits(tree, x @ mixing, y).take(1))
    assert (tree(fresh_x @ mixing).argmax(1) == fresh_y).float().mean() > 0.84
    assert tree.propose_removals(probe(tree, x @ mixing, y)).values[0] > 50


def test_row_weights_decide_which_rows_a_split_serves():
    x = torch.randn(1000, 2)
    heavy = torch.arange(1000) < 300
    tree = SoftDecisionTree(2, 2, depth=0)
    apply(splits(tree, x, (x[:, 0].where(heavy, x[:, 1]) > 0).long(), 3.3 * heavy + 0.01).take(1))
    along, across = tree.gate_weight[0].abs()
    assert along > 5 * across


def test_leaves_with_nothing_to_explain_or_no_depth_left_are_not_offered():
    tree, x = tree_of([[1000, 0]], [[9, -9], [-9, 9]]), torch.linspace(-1, 1, 100)[:, None]
    assert not splits(tree, x, (x[:, 0] > 0).long()).values
    middle = (x[:, 0].abs() < 0.5).long()
    assert len(splits(tree, x, middle).values) == 2
    assert not splits(tree, x, middle, max_depth=1).values


def test_the_optimism_is_that_of_refitting_without_each_row():
    x, y = (each.double() if each.is_floating_point() else each for each in logistic_rows(60, 8))
    tree = tree_of([[0] * 9], [[20, -20], [-20, 20]]).double()
    sample = TreeSearch(tree, probe(tree, x, y), 1.0).sample
    precision, x1 = torch.ones(1, 9).double(), pad(x, (0, 1), value=1)

    # One ridge logistic regression without each row, and a last one on all.
    kept, gates = pad(1 - torch.eye(60), (0, 0, 0, 1), value=1).double(), torch.zeros(61, 9).double()
    for _ in range(20):
        p = (gates @ x1.T).sigmoid()
        hessian = (x1 * (kept * p * (1 - p))[..., None]).mT @ x1 + torch.eye(9)
        gates += torch.linalg.solve(hessian, kept * (y - p) @ x1 - gates)
    sign, logits = 2.0 * y - 1, gates[-1:] @ x1.T
    answers, held_out = (sign * logits).sigmoid(), (sign * (gates[:-1] * x1).sum(1)).sigmoid()
    exact = float((answers / held_out).log().sum())
    assert float(sample.gate_optimism(answers, logits, sign[None], precision)) == pytest.approx(
        exact, rel=0.25
    )


@pytest.mark.parametrize("weight", [[0.5, -0.4, 0.3, 0.6] * 4, [30.0] + [0.01] * 15], ids=["dense", "sparse"])
def test_the_search_and_the_training_feel_the_same_prior(weight):
    weight = torch.tensor([weight], requires_grad=True)
    (pull,) = torch.autograd.grad(gate_penalty(weight), weight)
    torch.testing.assert_close(gate_precision(weight) * weight, pull)


def test_a_sharp_cut_of_one_column_is_cheap_however_wide_the_table():
    one = pad(torch.tensor([[20.0]]), (0, 99))
    assert gate_penalty(one) < 10 < 100 < gate_penalty(torch.full((1, 100), 2.0))


def test_drawn_rows_keep_sums_unbiased():
    values = torch.rand(100) ** 3
    rows, boost = draw_rows((values + 0.05).expand(4000, -1), 10)
    assert float((values[rows] * boost).sum(1).mean()) == pytest.approx(float(values.sum()), rel=0.02)
    rows, boost = draw_rows(values[None], 500)
    assert sorted(rows[0].tolist()) == [*range(100)]
    assert boost.eq(1).all()


def test_agreeing_twins_and_unreached_subtrees_go_first_and_cost_nothing():
    x, y = logistic_rows(2000)
    useful, far_left, any_cut = [3, -3, 0, 0, 0], [0, 0, 0, 0, -30], [0, 0, 1, 0, 0]
    tree = tree_of([useful, far_left, any_cut], [[3, -3], [-5, 5], [-3, 3], [-3, 3]])
    offer, before = tree.propose_removals(probe(tree, x, y)), mean_loss(tree, x, y)
    assert [cost < 1 for cost in offer.values] == [True, True, False]
    apply(offer.take(2))
    assert tree.gate_weight.tolist() == [useful[:-1]]
    assert mean_loss(tree, x, y) == pytest.approx(before, abs=1e-5)


def test_a_subtree_can_take_the_place_of_its_gate():
    x, y = logistic_rows(2000)
    tree = tree_of([[0, 0, 1, 0, 0], [3, -3, 0, 0, 0], [0, 0, 0, 1, 0]], [[4, -4], [-4, 4], [0, 0], [0, 0]])
    offer, before = tree.propose_removals(probe(tree, x, y)), mean_loss(tree, x, y)
    apply(offer.take(1))
    assert tree.gate_weight.tolist() == [[3, -3, 0, 0]]
    assert -offer.values[0] == pytest.approx(2000 * (before - mean_loss(tree, x, y)), rel=0.05)


def test_twins_merge_into_their_average_and_one_leaf_has_nothing_to_cut():
    tree, x = tree_of([[0, 0]], [[-1], [3]]), torch.randn(100, 1)
    apply(tree.propose_removals(probe(tree, x, 1 + torch.randn(100))).take(1))
    assert tree.leaf_values.item() == pytest.approx(1)
    assert not tree.propose_removals(probe(tree, x, torch.randn(100))).values


def test_a_sample_of_the_table_prices_one_leaf_for_each_sixteen_of_its_rows():
    tree, x = SoftDecisionTree(2, 2, depth=3), torch.randn(160, 2)
    batch = x, (x[:, 0] > 0).long()
    whole, sampled = (
        tree.propose_splits(Probe(tree, [batch], n_rows), max_depth=9, jitter=0, priced=True).values
        for n_rows in (160, 1600)
    )
    assert len(sampled) == 2 < len(whole)
