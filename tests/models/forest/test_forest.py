import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.patterns import spirals
from tests.helpers import apply, quiet_trainer
from zoo import SoftForest
from zoo.callbacks import Probe, Pruning, TreeDeepening, load_resized
from zoo.datamodules import ArrayDataModule, IrisDataModule
from zoo.estimators import SoftForestClassifier
from zoo.models.numerics import blocks


def ragged_forest(n_outputs):
    """Three trees of 3, 1 and 2 leaves."""
    forest = SoftForest(4, n_outputs, n_trees=3, depth=0)
    for leaves in ([0, 2], [1]):
        count = len(leaves)
        apply(
            forest.split(
                leaves, torch.randn(count, 4), torch.randn(count, 1), torch.randn(count, 2, n_outputs)
            )
        )
    return forest


@pytest.mark.parametrize("n_outputs", [1, 3])
def test_the_forest_averages_trees_that_each_blend_their_own_leaves(n_outputs):
    forest, x = ragged_forest(n_outputs), torch.randn(7, 4)
    right = forest.gate_logits(x).sigmoid()[..., None]
    lone, left_of_0, left_of_1, right_of_1, left_of_2, right_of_2 = forest.leaf_values[[0, 1, 2, 3, 4, 5]]
    assert forest.topology.leaf_edges == (-1, 1, 2, 3, 4, 5)
    right_of_0, under_0 = left_of_0, torch.lerp(left_of_2, right_of_2, right[2])
    scores = [
        torch.lerp(under_0, right_of_0, right[0]),
        lone.expand(7, -1),
        torch.lerp(left_of_1, right_of_1, right[1]),
    ]
    scores = torch.stack(scores) * forest.leaf_scale

    expected = (scores.softmax(-1) if n_outputs > 1 else scores).mean(0)

    assert forest.n_trees == 3
    torch.testing.assert_close(forest.task.mean(forest(x)), expected)


def test_a_tree_learns_from_its_own_loss_alone():
    forest, x, y = SoftForest(4, 3, n_trees=2, depth=1).eval(), torch.randn(9, 4), torch.randint(3, (9,))

    def first_trees_gradient():
        return torch.autograd.grad(forest.batch_loss(x, y, None), forest.leaf_values)[0][:2]

    before = first_trees_gradient()
    forest.leaf_values.data[2:] = torch.randn(2, 3)
    torch.testing.assert_close(first_trees_gradient(), before)


def test_it_grows_to_fit_two_spirals_and_reloads():
    forest, deepening = SoftForest(n_trees=2, depth=2), TreeDeepening()
    data, trainer = ArrayDataModule(*spirals(0)), quiet_trainer(deepening, Pruning(), max_epochs=30)
    trainer.fit(forest, data)
    trainer.save_checkpoint("forest.ckpt")
    rows, labels = data.raw("test")

    assert forest.n_leaves > 8
    assert trainer.current_epoch < 30
    assert deepening.history[0].realised_gain > 0
    assert (forest.predict(rows) == labels).mean() > 0.92
    reloaded = SoftForest.load_from_checkpoint("forest.ckpt", weights_only=True)
    np.testing.assert_array_equal(reloaded.predict_proba(rows), forest.predict_proba(rows))


def test_the_cost_of_a_merge_is_what_it_adds_to_its_trees_loss():
    forest = SoftForest(4, 1, n_trees=2, depth=2, regularization=0)
    forest.leaf_values.data.normal_()
    batch = torch.randn(200, 4), torch.randn(200)
    quiet_trainer().strategy.connect(forest)
    probe = Probe(forest, [batch], 200)
    before = forest.eval().batch_loss(*batch, None)

    offer = forest.propose_removals(probe)
    apply(offer.take(1))

    added = float((forest.batch_loss(*batch, None) - before).detach()) * 200
    assert (len(offer.values), forest.n_leaves) == (4, 7)
    assert added == pytest.approx(offer.values[0] * offer.noise, rel=1e-3)


@pytest.mark.parametrize("n_outputs", [1, 3])
def test_offers_do_not_depend_on_the_size_of_a_block(n_outputs, monkeypatch):
    forest = ragged_forest(n_outputs)
    for _ in range(2):
        count = forest.n_leaves - 1
        gates = torch.randn(count, 4), torch.randn(count, 1)
        apply(forest.split(range(1, count + 1), *gates, torch.randn(count, 2, n_outputs)))
    y = torch.randint(3, (200,)) if n_outputs > 1 else torch.randn(200)
    probe, offers = Probe(forest, [(torch.randn(200, 4), y)], 200), []
    for at_once in (10**6, 3):
        monkeypatch.setattr(blocks, "block_size", lambda *_, size=at_once: size)
        splits = forest.propose_splits(probe, max_depth=9, jitter=0, priced=False)
        offers.append(splits.values + forest.propose_removals(probe).values)
    assert len(offers[0]) == forest.n_leaves + len(forest.topology.twin_leaves())
    assert offers[0] == pytest.approx(offers[1], rel=1e-4, abs=1e-5)


def test_it_finds_an_interaction_among_columns_of_noise():
    X = np.random.default_rng(0).normal(size=(2000, 40))
    y = X[:, 0] * X[:, 1] > 0
    forest = SoftForestClassifier(n_trees=2, depth=3, max_epochs=5, grow=False, prune=False, random_state=0)
    forest.fit(X[:1000], y[:1000])
    module = forest.module_
    use = [
        module.inputs.sum_by_value(module.gate_weight[module.topology.part(tree)[1]].detach().square().sum(0))
        for tree in module.topology.trees
    ]
    selecting, plain = (float(each[:2].sum() / each.sum()) for each in use)
    assert selecting > max(0.9, plain)
    assert forest.score(X[1000:], y[1000:]) > 0.9


def test_the_unpriced_policies_deepen_every_tree_by_a_level():
    forest = SoftForest(n_trees=3, depth=1, schedule="constant")
    deepening = TreeDeepening("validation", max_depth=2)
    quiet_trainer(deepening, max_epochs=4).fit(forest, IrisDataModule(batch_size=32))
    assert (deepening.history[0].size_before, deepening.history[0].size_after) == (6, 12)


def test_it_trains_on_a_plain_dataloader():
    x = torch.randn(256, 2)
    forest = SoftForest(2, 2, n_trees=2, depth=2)
    quiet_trainer(max_epochs=6).fit(forest, DataLoader(TensorDataset(x, (x[:, 0] > 0).long()), 32))
    assert (forest(x).argmax(1) == (x[:, 0] > 0)).float().mean() > 0.9


@pytest.mark.parametrize(
    ("options", "message"), [({"dropout": 1.0}, "under 1, not 1.0"), ({"depth": 40}, "8 trees of depth 40")]
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        SoftForest(**options)


def test_the_weights_stay_in_proportion_to_the_table():
    forest, batch = SoftForest(4000, 3, n_trees=2, depth=5), (torch.randn(20, 4000), torch.randint(3, (20,)))
    small, large = (
        len(forest.propose_splits(Probe(forest, [batch], n_rows), max_depth=9, jitter=0, priced=True).values)
        for n_rows in (20, 10**6)
    )
    assert (small, large) == (0, forest.n_leaves)


def test_the_prior_follows_the_noise_in_the_labels_and_survives_a_resume():
    X, factors = np.random.default_rng(0).normal(size=(2, 300, 20)), []

    for labels in (X[0, :, 0] > 0, X[1, :, 0] > 0):
        forest, trainer = SoftForest(depth=2), quiet_trainer(max_epochs=4)
        trainer.fit(forest, ArrayDataModule(X[0], labels))
        trainer.save_checkpoint("forest.ckpt")
        reloaded = SoftForest.load_from_checkpoint("forest.ckpt", weights_only=True)
        assert reloaded.penalty() == forest.penalty()
        factors.append(forest.penalty() / load_resized(SoftForest(), forest.state_dict()).penalty())
    clean, noisy = factors
    assert clean < noisy / 2
