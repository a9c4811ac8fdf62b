"""Each test runs on the GPUs that torch sees, and on simulated ones through test_simulated_gpus.py."""

import pickle
from copy import deepcopy
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from torch import nn

from tests.callbacks.support import LAYERS, Foreign, idle_blocks, loader, mlp
from tests.helpers import assert_same_weights, quiet_trainer
from tests.scale.support import (
    DEVICES,
    GPUS,
    META,
    REAL,
    SIMULATED_CUDA,
    STRICTEST,
    Steps,
    device_tensors,
    on,
    table,
)
from zoo import (
    GALEnsemble,
    GALNetwork,
    HierarchicalMixtureOfExperts,
    OmnivariateDecisionTree,
    SoftDecisionTree,
    SoftForest,
    WeightedKNN,
    estimators,
)
from zoo.callbacks import BlockInsertion, ExactResume, Pruning, TreeDeepening, UnitInsertion
from zoo.callbacks.policies import ThresholdPolicy, TrialPolicy, ValidationPolicy
from zoo.checkpoints import load_model
from zoo.cli import main
from zoo.datamodules import ArrayDataModule, Batches, Rows
from zoo.decisions import choose_threshold, fit_intervals
from zoo.fitting import fit_quietly
from zoo.inspection import Overview, explain, export, feature_importances
from zoo.inspection.exports.sample import Sample
from zoo.models.training import Plan

EAGER = ThresholdPolicy(max_error=0, check_every=1)
IMPATIENT = ValidationPolicy(check_every=1, min_progress=1)
small_forest = partial(SoftForest, n_trees=2, depth=1)


def deepened(model, max_leaves=4, **pruning):
    """The limit ends growth early, so that pruning too acts within a short run."""
    return model, [TreeDeepening(max_leaves=max_leaves), Pruning(**pruning)]


def widened(model, max_hidden):
    return model, [UnitInsertion(max_hidden=max_hidden), Pruning()]


GRADIENT = {
    "tree": lambda: deepened(SoftDecisionTree(balance=0.001)),
    "sparse tree": lambda: deepened(SoftDecisionTree(), max_features=1),
    "gal": lambda: widened(GALNetwork(initial_hidden=2), 4),
    "mixture": lambda: deepened(HierarchicalMixtureOfExperts(expert_hidden=0, dropout=0.1), 3),
    "ensemble": lambda: widened(GALEnsemble(n_members=2, initial_hidden=4), 8),
    "forest": lambda: deepened(small_forest(), 8),
}
OTHERS = {
    "large tree": lambda: (SoftDecisionTree(depth=7), [Pruning()]),
    "omnivariate": lambda: deepened(OmnivariateDecisionTree(selection="test"), 2),
    "knn": lambda: (WeightedKNN(condense=True, n_stores=2), [Pruning()]),
}
MODELS = GRADIENT | OTHERS
ESTIMATORS = [each for each in estimators.__all__ if each.endswith(("Classifier", "Regressor"))]


@pytest.fixture
def deterministic():
    """`Trainer(deterministic=True)` leaves torch's switch on."""
    yield {"deterministic": True}
    torch.use_deterministic_algorithms(False)


@on([each for each in GPUS if each.simulated] or [META])
def test_a_simulated_device_refuses_what_a_gpu_would(device):
    with device.active() as ledger:
        there = torch.arange(3.0).to(device.kind, non_blocking=True)
        assert (there * torch.tensor(2.0)).device.type == device.kind
        assert not ledger.waits
        assert (float(there.sum()), there[there > 0].tolist()) == (3, [1, 2])
        assert len(ledger.waits) == 3
        everywhere = (
            lambda: there + torch.ones(3),
            lambda: torch.ones(3)[there.long()],
            lambda: there.normal_(generator=torch.Generator()),
            there.numpy,
        )
        cuda = lambda: there.long().bincount(there), lambda: there.long() @ there.long()
        mps = there.frexp, lambda: torch.linalg.eigh(there.diag())
        own = {"cuda": (), "mps": (*mps, there.double), "meta": mps}[device.kind]
        for fault in everywhere + cuda + own:
            with pytest.raises((RuntimeError, TypeError)):
                fault()
        before = torch.get_rng_state()
        assert not torch.equal(torch.rand_like(there), torch.rand_like(there))
        assert torch.equal(torch.get_rng_state(), before)
        nn.functional.linear(there, there[None])
        assert (torch.ops.aten.linear.default in ledger.operations) == (device.kind == "mps")
        assert device_tensors({"held": [there, there.cpu()]}) == [(3,)]


@pytest.mark.parametrize(
    ("device", "name"),
    [(each, name) for name in MODELS for each in (STRICTEST if name == "large tree" else DEVICES)],
    ids=str,
)
def test_a_classifier_changes_size_on_the_device_and_answers_alike_on_the_cpu(device, name, deterministic):
    check_fit(device, name, table(n_rows=80 if name == "knn" else 400), deterministic)


@pytest.mark.parametrize("name", GRADIENT)
@on(STRICTEST)
def test_a_regressor_changes_size_on_the_device_and_answers_alike_on_the_cpu(device, name, deterministic):
    check_fit(device, name, table("regression"), deterministic)


def check_fit(device, name, rows, deterministic):
    (model, callbacks), data = MODELS[name](), ArrayDataModule(*rows)
    short_rounds = patch.object(GALEnsemble, "plan", lambda *_: Plan(0.1, 150, min_steps=3))
    with device.active(), short_rounds:
        trainer = device.trainer(*callbacks, max_epochs=30, **deterministic)
        trainer.fit(model, data)
        (scores,) = trainer.test(model, data, verbose=False)
        predicted = torch.cat([each.cpu() for each in trainer.predict(model, data)])
        trainer.save_checkpoint("model.ckpt")
        model.trainer = data.trainer = None
        assert not device_tensors([model, data, callbacks])
        there = model.to(device.kind).outputs_for(data.test_rows.x)
    assert any(callback.history for callback in callbacks)
    assert all(callback.finished for callback in callbacks)
    assert np.isfinite(scores["test_loss"]) and len(predicted) == len(there)
    loaded = load_model("model.ckpt")
    torch.testing.assert_close(loaded.outputs_for(data.test_rows.x), there, atol=1e-3, rtol=1e-3)
    assert quiet_trainer().test(loaded, data, verbose=False) == [pytest.approx(scores, abs=1e-3)]


@pytest.mark.parametrize(
    ("device", "name"),
    [
        (device, name)
        for device in GPUS
        for name in ESTIMATORS
        # A model's two estimators differ only in the loss, so each simulated device takes one of them.
        if not device.simulated or name.endswith("Classifier") == (device in SIMULATED_CUDA)
    ],
    ids=str,
)
def test_an_estimator_trains_on_a_gpu_and_then_needs_none(device, name):
    regresses = name.endswith("Regressor")
    X, y, weight = table("regression" if regresses else "rare class", n_rows=120)
    y, options = (np.exp(y / 2), {"loss": "tweedie"}) if regresses else (y, {"threshold": "f1"})
    options |= {"n_trees": 2} if "Forest" in name else {}
    estimator = getattr(estimators, name)(accelerator="gpu", max_epochs=2, random_state=0, **options)
    with device.active() as ledger:
        estimator.fit(X, y, sample_weight=weight)
    assert ledger is None or ledger.waits
    assert not device_tensors(estimator)
    estimator.save("model.ckpt")
    for restored in (pickle.loads(pickle.dumps(estimator)), estimators.load("model.ckpt")):
        np.testing.assert_array_equal(restored.predict(X), estimator.predict(X))


@on(STRICTEST)
def test_an_omnivariate_tree_takes_more_features_than_rows_on_the_device(device):
    y = np.arange(40) % 2
    X = np.random.default_rng(0).normal(size=(40, 60)) + y[:, None]
    with device.active():
        device.trainer().fit(model := OmnivariateDecisionTree(kinds=["linear"]), ArrayDataModule(X, y))
    assert model.n_leaves == 2


@pytest.mark.parametrize("name", ["mixture", "ensemble", "forest"])
@on(GPUS)
def test_a_seed_fixes_a_fit_on_a_gpu_and_its_generator_is_put_back(device, name, deterministic):
    def fitted():
        model, callbacks = MODELS[name]()
        options = {"accelerator": device.kind, "max_epochs": 2, "limit_train_batches": 2, **deterministic}
        fit_quietly(model, ArrayDataModule(*table(), seed=0), callbacks, seed=0, **options)
        return model

    generator = torch.get_device_module(device.kind)
    with device.active():
        first = fitted()
        torch.rand(1, device=device.kind)
        state = generator.get_rng_state()
        second = fitted()
        assert torch.equal(generator.get_rng_state(), state)
    assert_same_weights(first, second)


@on(GPUS)
def test_a_run_that_draws_on_a_gpu_resumes_to_the_weights_of_an_unbroken_one(device, deterministic):
    def fitted(checkpoint=None):
        module, saver = Foreign(mlp(nn.Dropout())), ModelCheckpoint(".", "{epoch}", save_top_k=-1)
        trainer = device.trainer(
            ExactResume(), saver, max_epochs=2, enable_checkpointing=True, **deterministic
        )
        trainer.fit(module, loader(), ckpt_path=checkpoint)
        return module

    with device.active():
        assert_same_weights(fitted(), fitted("epoch=0.ckpt"))


@pytest.mark.parametrize(
    "make",
    [
        lambda: (SoftDecisionTree(), TreeDeepening(TrialPolicy(n_sizes=3))),
        lambda: (HierarchicalMixtureOfExperts(gate_hidden=2), TreeDeepening(EAGER)),
        lambda: (small_forest(), TreeDeepening(EAGER)),
        lambda: (GALNetwork(optimizer="sgd"), UnitInsertion(growth_policy=EAGER)),
        lambda: (GALNetwork(), UnitInsertion(growth_policy=IMPATIENT, growth_init="random")),
    ],
)
@on(STRICTEST)
def test_the_other_policies_grow_and_resume_with_averaged_weights(device, make):
    def fit(max_epochs, checkpoint=None):
        model, grower = make()
        trainer = device.trainer(grower, EMAWeightAveraging(), max_epochs=max_epochs, limit_train_batches=2)
        trainer.fit(model, ArrayDataModule(*table()), ckpt_path=checkpoint)
        trainer.save_checkpoint("model.ckpt")
        return [change.epoch for change in grower.history]

    with device.active():
        before, after = fit(3), fit(4, "model.ckpt")
    assert before and after[: len(before)] == before


@on(STRICTEST)
def test_someone_elses_network_with_batch_norm_is_resized_on_the_device(device):
    module = Foreign(mlp(nn.BatchNorm1d(4), nn.PReLU(4)))
    callbacks = UnitInsertion(layers=LAYERS, price=0), Pruning(layers=LAYERS, price=1e6)
    with device.active():
        for callback in callbacks:
            device.trainer(callback, max_epochs=3).fit(module, loader(512, batch_size=128))
    assert all(callback.history for callback in callbacks)


@pytest.mark.parametrize(
    ("device", "precision"),
    [*((each, "32-true") for each in STRICTEST), *((each, "16-mixed") for each in GPUS)],
    ids=str,
)
def test_someone_elses_convolutions_are_found_and_resized_on_the_device(device, precision):
    convolution = nn.Unflatten(1, (1, 1, 5)), nn.Conv2d(1, 4, (1, 2)), nn.ReLU(), nn.MaxPool2d((1, 2))
    module = Foreign(nn.Sequential(*convolution, nn.Flatten(), nn.Linear(8, 6), nn.SiLU(), nn.Linear(6, 3)))
    callbacks = UnitInsertion(), Pruning(amount=0.5), Pruning(price=1e6)
    with device.active():
        for callback in callbacks:
            device.trainer(callback, max_epochs=2, precision=precision).fit(
                module, loader(512, batch_size=128)
            )
    assert all(callback.history for callback in callbacks)
    assert all(len(callback.target.widths) == 2 for callback in callbacks)
    assert not device_tensors(module.net)


@pytest.mark.parametrize("max_blocks", [3, None])
@on(STRICTEST)
def test_someone_elses_blocks_are_copied_on_the_device(device, max_blocks):
    module, insertion = Foreign(idle_blocks(scales=[1.0])), BlockInsertion(max_blocks)
    with device.active():
        device.trainer(insertion, max_epochs=2).fit(module, loader(192))
    assert insertion.history and len(module.net) == insertion.history[-1].size_after + 1
    assert not device_tensors(module.net)


@pytest.mark.parametrize("name", ["tree", "gal", "mixture", "ensemble", "forest", "omnivariate", "knn"])
@on(STRICTEST)
def test_a_model_on_the_device_is_inspected_like_its_copy_on_the_cpu(device, name):
    (model, callbacks), (X, y, _) = MODELS[name](), table("rare class", n_rows=200)
    data = ArrayDataModule(X, y, seed=0)
    fit_quietly(model, data, callbacks[:1], seed=0, max_epochs=3, limit_train_batches=4)

    def findings(model):
        (why,) = explain(model, X[:1])
        numbers = [choose_threshold(model, data, "f1"), why.baseline, *feature_importances(model, X[:50])]
        return why.prediction, [*numbers, *(why.contributions.get(column, 0) for column in X)]

    on_cpu = deepcopy(model)
    prediction, numbers = findings(on_cpu)
    with device.active():
        assert findings(model.to(device.kind)) == (prediction, pytest.approx(numbers, abs=0.01))
        overview = Overview(model, data)
        assert str(overview).startswith(Overview(on_cpu).title)
        if name == "mixture":
            assert model.to_hard_router(X).agreement == on_cpu.to_hard_router(X).agreement
        if name == "tree":
            assert overview.figure("regions").axes
            assert export(model, "model.json", X).agreement == export(on_cpu, "model.py", X).agreement
    if not device.simulated:
        assert export(model, "model.onnx", X).agreement > 0.99


@pytest.mark.parametrize("name", ["gal", "ensemble"])
@on(STRICTEST)
def test_intervals_are_fitted_on_the_device_as_on_the_cpu(device, name):
    (model, callbacks), (X, y, weight) = MODELS[name](), table("regression")
    data = ArrayDataModule(X, y, weight)
    with device.active():
        device.trainer(*callbacks, max_epochs=2).fit(model, data)
        fit_intervals(model, data)
        expected = model.predict_interval(X)
        fit_intervals(model.to(device.kind), data)
        np.testing.assert_allclose(model.predict_interval(X), expected, atol=0.01)
        assert not device_tensors(model.schema)


@on([] if any(each.simulated for each in GPUS) else [META, *REAL])
def test_a_large_tree_on_the_device_is_traced_for_onnx_and_pickles_without_it(device):
    from zoo.inspection.exports import onnx_graph  # slow to import, and of no use on a claimed GPU

    X, y, _ = table()
    model = SoftDecisionTree(depth=7)
    with device.active():
        device.trainer(max_epochs=1).fit(model, ArrayDataModule(X, y))
        model.trainer = None
        expected = model.to(device.kind).predict_proba(X)
    sample = Sample.of(model.schema.encoder, X)
    answers = onnx_graph.run(onnx_graph.write(model, sample, None), model.schema, sample)
    np.testing.assert_allclose(answers.expected, expected, atol=1e-4)
    assert not device_tensors(model.cpu())


@on(DEVICES)
def test_rows_on_the_device_are_shuffled_there_anew_in_each_pass(device):
    rows = Rows(torch.zeros(1000, 1), torch.arange(1000))
    with device.active() as ledger:
        batches = Batches(rows, 1000 // 2, shuffle=True, min_steps=4, device=torch.device(device.kind))
        waits = ledger and len(ledger.waits)
        drawn = [y for _, y in batches]
        assert waits == (ledger and len(ledger.waits))
        passes, again = (torch.cat(each).cpu().view(2, -1) for each in (drawn, [y for _, y in batches]))
    assert torch.equal(passes, again) and (passes.sort().values == rows.y).all()
    neighbours = passes[0].roll(1)
    assert torch.stack([*passes, rows.y, neighbours]).corrcoef().triu(1).abs().max() < 0.12


@pytest.mark.parametrize("name", ["gal", "ensemble", "forest", "omnivariate", "knn"])
@on([each for each in GPUS if each.kind == "cuda"])
def test_a_table_too_large_for_the_gpu_is_streamed_to_it(device, name, monkeypatch):
    (model, callbacks), data = MODELS[name](), ArrayDataModule(*table(n_rows=120))
    with device.active(), monkeypatch.context() as patches:
        patches.setattr(torch.cuda, "mem_get_info", lambda _: (0, 0))
        trainer = device.trainer(*callbacks, max_epochs=2)
        trainer.fit(model, data)
        assert next(iter(trainer.train_dataloader))[0].is_cpu
    assert np.isfinite(model.curve[-1]["val_loss"])


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("name", ["tree", "gal", "mixture", "ensemble", "forest"])
@on(SIMULATED_CUDA)
def test_a_step_in_mixed_precision_waits_only_for_the_gradient_scaler(device, name, precision):
    model, callbacks = MODELS[name]()
    with device.active() as ledger:
        steps = Steps(ledger)
        trainer = device.trainer(*callbacks, steps, max_epochs=1, precision=precision)
        trainer.fit(model, ArrayDataModule(*table(), batch_size=40))
    _, waits = steps.by_epoch[0]
    # A fused optimizer skips a step that overflowed by itself. For any other, the scaler must ask the device.
    asks = precision == "16-mixed" and not trainer.optimizers[0].defaults.get("fused")
    assert len(waits) == asks


@pytest.mark.parametrize(
    "preset", ["soft_tree", "gal", "hme", "omnivariate", "knn", "soft_forest", "gal_ensemble"]
)
@on(SIMULATED_CUDA or REAL)
def test_a_preset_runs_on_a_gpu(device, preset):
    command = ["fit", "--config", preset, "--data", "IrisDataModule", "--trainer.accelerator", "gpu"]
    briefly = ["--trainer.max_epochs", "2", "--trainer.limit_train_batches", "2"] * device.simulated
    with device.active():
        for precision in ["bf16-mixed"] if device.simulated else ["bf16-mixed", "32-true"]:
            assert main([*command, "--trainer.precision", precision, *briefly]) == 0


@on(REAL)
def test_an_estimator_learns_on_a_gpu(device):
    X, y, _ = table()
    assert estimators.SoftTreeClassifier(accelerator=device.kind, random_state=0).fit(X, y).score(X, y) > 0.8


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA's pinned memory")
@pytest.mark.parametrize("fits", [True, False])
def test_a_table_stays_on_the_gpu_if_it_fits_and_is_pinned_if_not(fits, monkeypatch):
    if not fits:
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 0))
    x, _ = next(iter(Batches(Rows(torch.ones(9, 2), torch.ones(9)), 4, device=torch.device("cuda", 0))))
    assert (x.is_cuda, x.is_pinned()) == (fits, not fits)
