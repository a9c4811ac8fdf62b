from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers import assert_same_weights, quiet_trainer
from zoo import HierarchicalMixtureOfExperts as Mixture
from zoo.callbacks import Probe, Pruning, ThresholdPolicy, TreeDeepening, load_resized
from zoo.callbacks.edits import assign
from zoo.datamodules import ArrayDataModule, IrisDataModule, WineDataModule
from zoo.inspection import export

REFERENCE = {"depth": 2, "gate_hidden": 32, "expert_hidden": 64, "dropout": 0.3}
CONSTANT = {"schedule": "constant", "lr": 0.001, "regularization": 0}

shapes = pytest.mark.parametrize(
    "options", [{"expert_hidden": 0}, {}, REFERENCE], ids=["linear", "default", "reference"]
)
tasks = pytest.mark.parametrize("n_outputs", [1, 3], ids=["numbers", "classes"])


def rows(n_outputs, n=40):
    return torch.randn(n, 4), torch.randn(n) if n_outputs == 1 else torch.randint(n_outputs, (n,))


def edited(model, edit):
    copy = deepcopy(model)
    twins = dict(zip(model.modules(), copy.modules(), strict=True))
    for change in edit:
        assign(twins[change.module], change.name, change.value)
    return copy


def uniform(n=1000):
    return np.random.default_rng(0).uniform(-1, 1, (n, 2))


def fitted(x, y, *callbacks, weight=None, **options):
    model = Mixture(**options)
    quiet_trainer(*callbacks, max_epochs=30).fit(
        model, ArrayDataModule(x, y, weight, val_fraction=0, test_fraction=0)
    )
    return model


@shapes
@tasks
def test_the_mixture_takes_a_gradient_step(options, n_outputs):
    model, batch = Mixture(4, n_outputs, **options, **CONSTANT), rows(n_outputs)
    before = deepcopy(model)
    quiet_trainer(max_steps=1).fit(model, DataLoader(TensorDataset(*batch), batch_size=40))
    for part, old in (model.gates, before.gates), (model.experts, before.experts):
        for name, value in part.weights.items():
            assert (value != old.weights[name]).flatten(1).any(1).all(), name
    assert model.eval().score_batch(batch).loss < before.eval().score_batch(batch).loss


@shapes
@tasks
def test_the_output_is_the_sum_over_paths(options, n_outputs):
    model, (x, y) = Mixture(4, n_outputs, **options | {"depth": 2}).eval(), rows(n_outputs)
    model = edited(model, model.cut([2]))

    def network(part, index, activation):
        weights, inputs = {name: value[index] for name, value in part.weights.items()}, x.T
        if part.n_hidden:
            inputs = activation(weights["hidden_weight"] @ inputs + weights["hidden_bias"])
        return (weights["weight"] @ inputs + weights["bias"]).T

    expected = 0
    for leaf, path in enumerate(model.topology.leaf_paths):
        share = network(model.experts, leaf, torch.relu)
        share = share.softmax(1) if n_outputs > 1 else share
        for edge in path:
            right = network(model.gates, edge // 2, torch.tanh).sigmoid()
            share = share * (right if edge % 2 else 1 - right)
        expected = expected + share
    torch.testing.assert_close(model.task.mean(model(x)), expected)
    torch.testing.assert_close(model.row_losses(x, y), model.task.losses(model(x), y))


def test_dropout_drops_either_subtree_for_some_rows_and_only_in_training():
    model, x = Mixture(4, 3, depth=2, dropout=0.3), torch.randn(20_000, 4)
    path_prob = model.log_path_probabilities(x).exp().detach()
    torch.testing.assert_close(path_prob.sum(0), torch.ones(len(x)))
    dropped = (path_prob.view(2, 2, -1).sum(1) < 1e-8).float().mean(1)
    torch.testing.assert_close(dropped, torch.tensor([0.15, 0.15]), rtol=0, atol=0.01)
    assert model.eval().log_path_probabilities(x).exp().min() > 1e-6


def test_the_reference_settings_learn():
    model, data = Mixture(**REFERENCE, **CONSTANT), WineDataModule(batch_size=64, val_fraction=0)
    quiet_trainer(max_epochs=50).fit(model, data)
    x, y = data.raw("test")
    assert model.n_experts == 4
    assert (model.predict(x) == y).mean() > 0.9


@pytest.mark.parametrize("gate_hidden", [0, 4])
def test_linear_experts_grow_to_solve_xor(gate_hidden):
    x, deepening = uniform(), TreeDeepening()
    y = x[:, 0] * x[:, 1] > 0
    model = fitted(x[:700], y[:700], deepening, Pruning(), depth=0, expert_hidden=0, gate_hidden=gate_hidden)
    assert 2 <= model.n_experts <= 8
    # A gate with hidden units may need more than one round to make good its start.
    assert getattr(deepening.history[0], "predicted_gain" if gate_hidden else "realised_gain") > 50
    assert (model.predict(x[700:]) == y[700:]).mean() > 0.95


def test_a_regression_grows_to_fit_a_broken_line():
    x = uniform()
    y = 500 + 100 * np.abs(np.abs(x[:, 0]) - 0.5) + np.random.default_rng(1).normal(size=len(x))
    model = fitted(x[:700], y[:700], TreeDeepening(), Pruning(), expert_hidden=0)
    assert 4 <= model.n_experts <= 16
    assert np.sqrt(np.mean((model.predict(x[700:]) - y[700:]) ** 2)) < 2.5


@pytest.mark.parametrize("expert_hidden", [0, 32])
@pytest.mark.parametrize("numbers", [False, True])
def test_noise_does_not_make_it_grow(expert_hidden, numbers):
    rng = np.random.default_rng(0)
    y = rng.normal(size=600) if numbers else rng.integers(3, size=600)
    assert (
        fitted(
            rng.normal(size=(600, 8)), y, TreeDeepening(), Pruning(), expert_hidden=expert_hidden
        ).n_experts
        <= 2
    )


def test_the_optimism_of_a_small_sample_is_not_taken_for_the_tables():
    model, batch = Mixture(4, 3), rows(3, 1000)
    quiet_trainer().fit(model, ArrayDataModule(*(each.numpy() for each in rows(3, 3000))))
    assert (
        max(model.propose_splits(Probe(model, [batch], 10**6), max_depth=9, jitter=0.2, priced=True).values)
        < 0
    )


def test_it_grows_as_the_head_of_another_module():
    class Holder(LightningModule):
        def __init__(self):
            super().__init__()
            self.body, self.head = torch.nn.Linear(2, 3), Mixture(3, 2, depth=0, expert_hidden=0)

        def training_step(self, batch, batch_idx):
            return torch.nn.functional.nll_loss(self.head(self.body(batch[0])), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05)

    x, holder = torch.randn(600, 2), Holder()
    y = (x[:, 0] * x[:, 1] > 0).long()
    quiet_trainer(TreeDeepening(), max_epochs=12).fit(holder, DataLoader(TensorDataset(x, y), batch_size=50))
    assert holder.head.score_batch((holder.body(x), y)).error < 0.1


def test_weights_decide_between_rows_that_disagree():
    x = np.tile(uniform(150), (2, 1))
    y = np.r_[x[:150, 0] > 0, x[:150, 1] > 0]
    model = fitted(x, y, TreeDeepening(), weight=np.repeat([1.0, 20.0], 150), expert_hidden=0)
    assert (model.predict(x) == (x[:, 1] > 0)).mean() > 0.93


@shapes
@tasks
def test_a_blank_split_keeps_the_function(options, n_outputs):
    model, batch = Mixture(4, n_outputs, **options).eval(), rows(n_outputs)
    offer = model.propose_splits(Probe(model, [batch], 40), max_depth=3, jitter=0, priced=False)
    grown = edited(model, offer.take(2))
    assert grown.n_experts == model.n_experts + 2
    torch.testing.assert_close(grown(batch[0]), model(batch[0]))


def test_the_threshold_rule_deepens_by_levels_to_the_limit():
    policy = ThresholdPolicy(max_error=0, check_every=1, all_at_once=True)
    model = Mixture(expert_hidden=0, **CONSTANT)
    quiet_trainer(TreeDeepening(policy, max_depth=3), max_epochs=4).fit(model, IrisDataModule())
    assert [record["size"] for record in model.curve] == [2, 4, 8, 8]


@tasks
def test_each_cut_costs_what_it_says(n_outputs):
    model, batch = Mixture(4, n_outputs, depth=3).eval(), (*rows(n_outputs), torch.linspace(0.5, 1.5, 40))
    offer = model.propose_removals(Probe(model, [batch], 400))
    cut = [edited(model, offer.take(count)) for count in range(len(offer.values) + 1)]
    assert cut[-1].n_experts == 1
    rises = 400 * np.diff([each.score_batch(batch).loss for each in cut]) / offer.noise
    np.testing.assert_allclose(offer.values, rises, atol=0.01)


def test_pruning_alone_shrinks_a_deep_mixture():
    model, data = Mixture(depth=3, expert_hidden=0), IrisDataModule()
    quiet_trainer(Pruning(), max_epochs=10).fit(model, data)
    x, y = data.raw("test")
    assert model.n_experts <= 3
    assert (model.predict(x) == y).mean() >= 0.9


def test_a_growing_run_resumes_to_the_same_end():
    x = uniform(300)

    def run(*callbacks, ckpt_path=None, **options):
        model, data = (
            Mixture(depth=0, expert_hidden=0, dropout=0.05),
            ArrayDataModule(x, x[:, 0] * x[:, 1] > 0),
        )
        quiet_trainer(TreeDeepening(), Pruning(), *callbacks, max_epochs=6, **options).fit(
            model, data, ckpt_path=ckpt_path
        )
        return model

    whole = run(ModelCheckpoint("saved", "{epoch}", save_top_k=-1), enable_checkpointing=True)
    saved = sorted(Path("saved").iterdir())
    assert whole.n_experts > 1
    assert_same_weights(run(ckpt_path=saved[1]), whole)
    assert_same_weights(Mixture.load_from_checkpoint(saved[-1], weights_only=True), whole)


@shapes
def test_a_state_dict_alone_rebuilds_the_mixture(options):
    model, x = Mixture(4, 3, **options).eval(), torch.randn(5, 4)
    rebuilt = load_resized(Mixture(), model.state_dict())
    torch.testing.assert_close(rebuilt(x), model(x))
    assert [each.requires_grad for each in rebuilt.parameters()] == [
        each.numel() > 0 for each in model.parameters()
    ]
    assert model.to("meta")(x.to("meta")).shape == (5, 3)


@pytest.mark.parametrize("precision", ["64-true", "bf16-mixed", "bf16-true"])
def test_growth_in_other_precisions(precision):
    x, model = uniform(300), Mixture(depth=0, expert_hidden=0)
    y = x[:, 0] * x[:, 1] > 0
    quiet_trainer(TreeDeepening(), Pruning(), max_epochs=5, precision=precision).fit(
        model, ArrayDataModule(x, y)
    )
    assert (model.predict(x) == y).mean() > 0.9


@tasks
def test_the_hard_router_asks_one_expert_and_reports_its_agreement(n_outputs):
    model, x = Mixture(4, n_outputs, **REFERENCE).eval().requires_grad_(False), torch.randn(500, 4)
    router = model.to_hard_router(x.numpy())
    reached = model.router.forward(1e9 * model.gate_logits(x).sign().double()).argmax(0)
    hard, soft = model.expert_outputs(x)[reached, :, torch.arange(500)], model(x)
    assert len(reached.unique()) > 1
    np.testing.assert_array_equal(router.apply(x.numpy()), reached)
    if n_outputs > 1:
        np.testing.assert_allclose(router.predict_proba(x.numpy()), hard.exp(), atol=1e-6)
        expected = (hard.argmax(1) == soft.argmax(1)).float().mean()
    else:
        np.testing.assert_allclose(router.predict(x.numpy()), hard[:, 0], atol=1e-6)
        expected = 1 - (hard - soft).square().mean() / soft.var(correction=0)
        with pytest.raises(ValueError, match="no class probabilities"):
            router.predict_proba(x.numpy())
    assert expected < 0.99
    assert router.agreement == pytest.approx(float(expected), rel=1e-4)


def test_the_hard_router_takes_raw_rows_and_outlives_changes_to_the_mixture():
    data = WineDataModule()
    quiet_trainer().fit(model := Mixture(), data)
    x, y = data.raw("test")
    router, state = model.to_hard_router(), torch.get_rng_state()
    model.to_hard_router()
    assert torch.get_rng_state().equal(state)
    model.experts.weight.data.zero_()
    assert router.agreement is None
    assert router.agreement_on(x) > 0.9
    assert (router.predict(x) == y).mean() > 0.9


@pytest.mark.parametrize(
    "options", [{"depth": 99}, {"expert_hidden": -1}, {"gate_hidden": 10**9}, {"dropout": 1.5}]
)
def test_bad_options_are_refused(options):
    ((name, value),) = options.items()
    with pytest.raises(ValueError, match=f"{name} must be from 0 to .*, not {value}"):
        Mixture(**options)


def test_a_lone_expert_exports(tmp_path):
    quiet_trainer(max_epochs=1).fit(model := Mixture(depth=0), IrisDataModule())
    assert "agreement with the model is 1.000" in str(export(model, tmp_path / "model.onnx"))
