import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.tree import DecisionTreeClassifier

from tests.helpers import quiet_trainer
from zoo import OmnivariateDecisionTree
from zoo.callbacks import Pruning, ThresholdPolicy, TreeDeepening, load_resized
from zoo.datamodules import ArrayDataModule, IrisDataModule, VehicleDataModule
from zoo.models.omnivariate.f_test import combined_f
from zoo.models.omnivariate.node_selection import choose_gate, group_classes, split_gain
from zoo.models.omnivariate.splitters import SPLITTERS, linear, univariate


def uniform(rows=400, features=2):
    return np.random.default_rng(0).uniform(-1, 1, (rows, features))


def fitted(x, y, *callbacks, weight=None, **options):
    model = OmnivariateDecisionTree(**options)
    data = ArrayDataModule(x, y, weight, val_fraction=0, test_fraction=0)
    quiet_trainer(*callbacks, max_epochs=30).fit(model, data)
    return model


def until_pure(max_depth):
    return TreeDeepening(ThresholdPolicy(max_error=0, check_every=1, all_at_once=True), max_depth=max_depth)


def test_the_tree_uses_both_branches():
    model, data = OmnivariateDecisionTree(), IrisDataModule(val_fraction=0)
    quiet_trainer(TreeDeepening(max_depth=3), max_epochs=10).fit(model, data)
    arrivals = model.leaf_of(data.train_rows.x).bincount(minlength=model.n_leaves)
    assert model.n_leaves >= 3
    assert arrivals.all()
    assert arrivals.tolist() == model.leaf_counts.sum(1).tolist()
    x, y = data.raw("test")
    assert (model.predict(x) == y).mean() >= 0.9


@pytest.mark.parametrize(
    ("kind", "rule"),
    [
        ("univariate", lambda x: x[:, 1] > 0),
        ("linear", lambda x: x[:, 0] + x[:, 1] > 0),
        ("nonlinear", lambda x: x[:, 0] * x[:, 1] > 0),
    ],
)
@pytest.mark.parametrize("selection", ["accuracy", "test"])
def test_a_node_takes_the_simplest_kind_that_fits(kind, rule, selection):
    x = uniform(1200)
    x = x[(np.abs(x).min(1) > 0.1) & (np.abs(x.sum(1)) > 0.3)]
    model = fitted(x[:500], rule(x[:500]), selection=selection)
    assert (model.split_kinds, model.split_rules) == ([kind], [selection])
    assert (model.predict(x[500:]) == rule(x[500:])).mean() > 0.98


def test_the_test_keeps_a_simpler_kind_that_is_only_a_little_worse():
    x = torch.randn(120, 2)
    y = (x[:, 0] + 0.3 * x[:, 1] + 0.3 * torch.randn(120) > 0).long()

    def univariate_share(rule):
        choices = [choose_gate(x, y, torch.ones(120), ["univariate", "linear"], rule) for _ in range(20)]
        assert {choice.rule for choice in choices} == {rule}
        return np.mean([choice.kind == "univariate" for choice in choices])

    assert univariate_share("accuracy") + 0.3 < univariate_share("test")


@pytest.mark.parametrize(("smaller_group", "rule"), [(49, "accuracy"), (50, "test")])
def test_the_test_needs_fifty_rows_a_group(smaller_group, rule):
    x = uniform(200)
    assert fitted(x, x[:, 0].argsort().argsort() < smaller_group, selection="test").split_rules[0] == rule


@pytest.mark.parametrize("kind", SPLITTERS)
def test_kinds_can_be_restricted(kind):
    model = fitted(*VehicleDataModule().raw(), TreeDeepening(max_depth=2), kinds=[kind])
    assert {*model.split_kinds} == {kind}
    assert bool(model.gate_output.any()) == (kind == "nonlinear")
    if kind == "univariate":
        assert (model.gate_weight != 0).sum((1, 2)).eq(1).all()


def test_it_deepens_a_level_an_epoch_to_the_limit():
    deepening = TreeDeepening(max_depth=3)
    x = uniform(800, 3)
    model = fitted(x, (x > 0) @ [1, 2, 4] * 2 + (x[:, 0] ** 2 > 0.25), deepening, kinds=["univariate"])
    assert [record["size"] for record in model.curve] == [1, 2, 4, 8, 8]
    assert all(
        change.realised_gain == pytest.approx(change.predicted_gain, rel=0.5) for change in deepening.history
    )


def test_batched_prediction_equals_a_walk_row_by_row():
    data = VehicleDataModule()
    quiet_trainer(until_pure(4), max_epochs=5).fit(model := OmnivariateDecisionTree(min_rows=100), data)
    topology = model.topology

    def walk(row):
        edge = -1
        while edge in topology.gate_edges:
            gate = topology.gate_edges.index(edge)
            sums = model.gate_weight[gate] @ row + model.gate_bias[gate]
            edge = 2 * gate + int(sums[0] + model.gate_output[gate] @ sums[1:].tanh() > 0)
        return topology.leaf_edges.index(edge)

    x = data.test_rows.x
    assert len({*map(len, topology.leaf_paths)}) > 1
    assert model.leaf_of(x.repeat(40, 1)).tolist() == [*map(walk, x)] * 40
    torch.testing.assert_close(load_resized(OmnivariateDecisionTree(), model.state_dict())(x), model(x))
    torch.testing.assert_close(model(x).exp().sum(1), torch.ones(len(x)))


def test_random_labels_give_no_tree():
    assert fitted(uniform(600, 10), np.random.default_rng(1).integers(3, size=600)).n_leaves <= 2


def test_a_small_leaf_of_a_large_table_gets_rows_of_its_own():
    x = uniform(6000)
    y = np.where(x[:, 0] < 0.8, 0, 1 + (x[:, 1] > 0))
    model = fitted(x, y, TreeDeepening(sample_rows=80), kinds=["univariate"], min_rows=40)
    assert (model.predict(x) == y).mean() > 0.99


def test_a_rare_class_is_not_sampled_away():
    x = uniform(3000)
    y = np.arange(3000) < 2
    assert fitted(x, y, TreeDeepening(sample_rows=20), kinds=["linear"]).predict(x).sum() <= 2


def test_a_class_that_is_nowhere_the_majority_still_shapes_the_tree():
    x = uniform(2000)
    y = np.random.default_rng(1).random(2000) < np.where(x[:, 0] > 0, 0.15, 0.01)
    low, high = fitted(x, y).predict_proba(np.array([[-0.5, 0], [0.5, 0]]))[:, 1]
    assert low < 0.04 < 0.1 < high


def test_weights_decide_between_rows_that_disagree():
    x = np.tile(uniform(100), (2, 1))
    y = np.r_[x[:100, 0] > 0, x[:100, 1] > 0]
    for heavy in (0, 1):
        model = fitted(x, y, weight=np.where(np.arange(200) // 100 == heavy, 20.0, 1.0))
        assert (model.predict(x) == (x[:, heavy] > 0)).mean() > 0.95


def test_a_leaf_needs_min_rows():
    x = uniform(30)
    assert [fitted(x, x[:, 0] > 0, min_rows=least).n_leaves > 1 for least in (30, 31)] == [True, False]


@pytest.mark.parametrize("kind", SPLITTERS)
def test_equal_rows_with_different_labels_end_growth(kind):
    x = np.repeat([[0.0], [1.0]], 60, 0)
    y = np.r_[np.arange(60) % 3, np.full(60, 3)]
    model = fitted(x, y, until_pure(6), kinds=[kind])
    assert model.n_leaves == 2
    np.testing.assert_allclose(model.predict_proba(x[:1]), [[1 / 3, 1 / 3, 1 / 3, 0]], atol=0.01)


@pytest.mark.parametrize("kind", ["linear", "nonlinear"])
def test_more_features_than_rows(kind):
    y = np.arange(140) % 2
    x = uniform(140, 300) + 0.4 * y[:, None]
    assert (fitted(x[:40], y[:40], kinds=[kind]).predict(x[40:]) == y[40:]).mean() > 0.95


def test_pruning_merges_leaves_that_are_not_worth_their_price():
    x = uniform(300)
    y = (x[:, 0] > 0) ^ (np.random.default_rng(1).random(300) < 0.1)
    model = fitted(x, y, until_pure(4), kinds=["univariate"])
    assert model.n_leaves > 5
    data = ArrayDataModule(x, y, val_fraction=0, test_fraction=0)
    quiet_trainer(TreeDeepening(price=20), Pruning(price=20), max_epochs=30).fit(model, data)
    assert model.n_leaves == 2
    assert model.leaf_counts.sum(1).tolist() == model.leaf_of(data.train_rows.x).bincount().tolist()
    assert (model.predict(x) == (x[:, 0] > 0)).mean() > 0.97


def test_a_single_epoch_says_that_nothing_grew():
    with pytest.warns(UserWarning, match="still one leaf"):
        quiet_trainer(max_epochs=1).fit(OmnivariateDecisionTree(), IrisDataModule())


@pytest.mark.parametrize("sign", [1, -1])
def test_each_fold_of_the_stump_matches_scikit_learn(sign):
    x = torch.randn(80, 6).round(decimals=1)
    right = sign * x[:, 4] + torch.randn(80) > 0
    weights = torch.rand(4, 80) * (torch.rand(4, 80) < 0.7)
    gates = univariate(x, right, weights)
    for weight, sides in zip(weights, gates.go_right(x + 0.013), strict=True):
        stump = DecisionTreeClassifier(max_depth=1).fit(x, right, weight)
        assert sides.tolist() == ((stump.apply(x + 0.013) == 2) == (sign > 0)).tolist()


@pytest.mark.parametrize("sign", [1, -1])
def test_a_stump_parts_neighbouring_floats(sign):
    x = sign * torch.tensor([[1.0], [1.0 + 2**-23], [1.0 + 2**-22]])
    for right in torch.tensor([[False, True, True], [False, False, True]]):
        assert univariate(x, right, torch.ones(1, 3)).go_right(x)[0].equal(right)


def test_each_fold_of_the_discriminant_matches_scikit_learn():
    x = torch.randn(2000, 4) @ (torch.eye(4) + 0.3) + 5
    right = x[:, 0] - x[:, 1] + torch.randn(2000) > 0.7
    kept = torch.rand(3, 2000) < 0.7
    gates = linear(x, right, kept.float())
    for rows, weight, bias in zip(kept, gates.weight[:, 0], gates.bias[:, 0], strict=True):
        oracle = LinearDiscriminantAnalysis().fit(x[rows], right[rows])
        np.testing.assert_allclose([*weight, bias], [*oracle.coef_[0], *oracle.intercept_], atol=0.05)


@pytest.mark.parametrize(
    ("centres", "masses", "together"),
    [
        ([0, 1, 2, 20], [1, 1, 1, 1], {0, 1, 2}),
        ([0, 10, 30], [100, 100, 1], {0}),
        ([5, 5, 5, 5], [1, 1, 1, 1], {0, 1}),
    ],
)
def test_classes_are_grouped_by_place_and_mass(centres, masses, together):
    x, weight = torch.tensor(centres)[:, None].float(), torch.tensor(masses).float()
    right = group_classes(x, torch.arange(len(x)), weight)
    assert {*(right == right[0]).nonzero()[:, 0].tolist()} == together


def test_a_split_gains_its_information_less_a_charge():
    clean, useless = split_gain(torch.tensor([[[100.0, 0, 0], [0, 100, 0]], [[50, 50, 0], [50, 50, 0]]]))
    assert 200 * np.log(2) - 20 < clean < 200 * np.log(2)
    assert useless < 0


def test_the_f_statistic_follows_its_definition():
    gaps = np.random.default_rng(0).normal(0.02, 0.02, (5, 2))
    expected = (gaps**2).sum() / (2 * ((gaps - gaps.mean(1, keepdims=True)) ** 2).sum())
    statistics, p_values = combined_f([gaps, np.zeros((5, 2)), np.full((5, 2), 0.4)])
    np.testing.assert_allclose(statistics, [expected, 0, np.inf])
    np.testing.assert_allclose(p_values, [stats.f.sf(expected, 10, 5), 1, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kinds": []}, "kinds must be a list of some of"),
        ({"kinds": "linear"}, "not 'linear'"),
        ({"selection": "best"}, "'accuracy', 'test', not 'best'"),
        ({"min_rows": 1}, "at least 2, not 1"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        OmnivariateDecisionTree(**options)


def test_a_gate_that_learns_its_rows_by_heart_does_not_make_the_leaves_too_sure():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4400, 40))
    y = 2 * x[:, 0] + rng.logistic(size=len(x)) > 0
    model = fitted(x[:400], y[:400], TreeDeepening(max_depth=1), kinds=["nonlinear"])
    assert (model.predict(x[:400]) == y[:400]).mean() > 0.85
    sure, right = model.predict_proba(x[400:]).max(1).mean(), (model.predict(x[400:]) == y[400:]).mean()
    assert sure == pytest.approx(right, abs=0.07)
