"""Each test runs on a simulated device, and on a GPU where there is one."""

import io
import pickle
from contextlib import nullcontext
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging

from tests.callbacks.support import LAYERS, Foreign, loader, mlp
from tests.helpers import quiet_trainer
from tests.scale import simulated
from zoo import (
    GALEnsemble,
    GALNetwork,
    HierarchicalMixtureOfExperts,
    OmnivariateDecisionTree,
    SoftDecisionTree,
    SoftForest,
    WeightedKNN,
)
from zoo.callbacks import Pruning, TreeDeepening, UnitInsertion
from zoo.callbacks.policies import ThresholdPolicy, TrialPolicy, ValidationPolicy
from zoo.checkpoints import load_model
from zoo.cli import main
from zoo.datamodules import ArrayDataModule, Batches, Rows
from zoo.estimators import SoftTreeClassifier
from zoo.fitting import fit_quietly
from zoo.inspection import Overview, explain, export, feature_importances
from zoo.inspection.exports import onnx_graph
from zoo.inspection.exports.sample import Sample
from zoo.models.training import Plan

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

EAGER = ThresholdPolicy(max_error=0, check_every=1)
IMPATIENT = ValidationPolicy(check_every=1, min_progress=1)
small_forest = partial(SoftForest, n_trees=2, depth=1)
GRADIENT = {
    "tree": lambda: (SoftDecisionTree(balance=0.001), [TreeDeepening(), Pruning()]),
    "sparse tree": lambda: (SoftDecisionTree(), [TreeDeepening(), Pruning(max_features=1)]),
    "gal": lambda: (GALNetwork(), [UnitInsertion(), Pruning()]),
    "mixture": lambda: (
        HierarchicalMixtureOfExperts(expert_hidden=0, dropout=0.1),
        [TreeDeepening(), Pruning()],
    ),
    "ensemble": lambda: (GALEnsemble(n_members=2, initial_hidden=4), [UnitInsertion(), Pruning()]),
    "forest": lambda: (small_forest(), [TreeDeepening(), Pruning()]),
}
OTHERS = {
    "large tree": lambda: (SoftDecisionTree(depth=7), [Pruning()]),
    "omnivariate": lambda: (OmnivariateDecisionTree(selection="test"), [TreeDeepening(), Pruning()]),
    "knn": lambda: (WeightedKNN(condense=True, n_stores=2), [Pruning()]),
}


class Device:
    def __init__(self, name):
        self.device = simulated.DEVICE if name == "simulated" else torch.device("cuda", 0)
        self.active = simulated.simulated_device if name == "simulated" else nullcontext
        self._options = simulated.trainer_options if name == "simulated" else lambda: {"accelerator": "gpu"}

    def trainer(self, *callbacks, max_epochs=6):
        return quiet_trainer(
            *callbacks, max_epochs=max_epochs, limit_train_batches=4, devices=1, **self._options()
        )


@pytest.fixture(params=["simulated", pytest.param("gpu", marks=needs_gpu)])
def device(request):
    return Device(request.param)


def table(task="classification"):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 3))
    y = np.sin(2 * X[:, 0]) + X[:, 0] * X[:, 1]
    return X, y if task == "regression" else np.digitize(y, [-0.5, 0.5]), rng.uniform(0.5, 2, len(X))


def test_the_simulated_device_refuses_what_a_gpu_would():
    with simulated.simulated_device() as ledger:
        there = torch.arange(3.0).to(simulated.DEVICE, non_blocking=True)
        assert (there * torch.tensor(2.0)).device == simulated.DEVICE
        assert not ledger.waits
        assert (float(there.sum()), there[there > 0].tolist()) == (3, [1, 2])
        assert len(ledger.waits) == 3
        for fault in (
            lambda: there + torch.ones(3),
            lambda: torch.ones(3)[there.long()],
            lambda: there.normal_(generator=torch.Generator()),
            there.numpy,
            there.frexp,
            lambda: there.long().bincount(there),
        ):
            with pytest.raises((RuntimeError, TypeError)):
                fault()


@pytest.mark.parametrize(
    ("name", "task"),
    [*((name, "classification") for name in GRADIENT | OTHERS), *((name, "regression") for name in GRADIENT)],
)
def test_a_model_changes_size_on_the_device_and_answers_alike_on_the_cpu(device, name, task, monkeypatch):
    monkeypatch.setattr(GALEnsemble, "plan", lambda *_: Plan(0.1, 150, min_steps=4))  # so that its rounds end
    model, callbacks = (GRADIENT | OTHERS)[name]()
    X, y, weight = table(task)
    data, trainer = ArrayDataModule(X, y, weight), device.trainer(*callbacks)
    with device.active():
        trainer.fit(model, data)
        (scores,) = trainer.test(model, data, verbose=False)
        predicted = torch.cat([each.cpu() for each in trainer.predict(model, data)])
        trainer.save_checkpoint("model.ckpt")
        there = model.to(device.device).outputs_for(data.test_rows.x)
    assert any(callback.history for callback in callbacks)
    assert np.isfinite(scores["test_loss"]) and len(predicted) == len(there)
    torch.testing.assert_close(
        load_model("model.ckpt").outputs_for(data.test_rows.x), there, atol=1e-3, rtol=1e-3
    )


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
def test_the_other_policies_grow_and_resume_with_averaged_weights(device, make):
    def fit(max_epochs, checkpoint=None):
        model, grower = make()
        trainer = device.trainer(grower, EMAWeightAveraging(), max_epochs=max_epochs)
        trainer.fit(model, ArrayDataModule(*table()), ckpt_path=checkpoint)
        trainer.save_checkpoint("model.ckpt")
        return [change.epoch for change in grower.history]

    with device.active():
        before, after = fit(4), fit(6, "model.ckpt")
    assert before and after[: len(before)] == before


def test_someone_elses_network_with_batch_norm_is_resized_on_the_device(device):
    module = Foreign(mlp(torch.nn.BatchNorm1d(4), torch.nn.PReLU(4)))
    callbacks = UnitInsertion(layers=LAYERS, price=0), Pruning(layers=LAYERS, price=1e6)
    with device.active():
        for callback in callbacks:
            device.trainer(callback, max_epochs=4).fit(module, loader(512, batch_size=128))
    assert all(callback.history for callback in callbacks)


def test_someone_elses_convolutions_are_found_and_resized_on_the_device(device):
    layers = torch.nn.Conv1d(1, 4, 2), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(16, 3)
    module = Foreign(torch.nn.Sequential(torch.nn.Unflatten(1, (1, 5)), *layers))
    callbacks = UnitInsertion(), Pruning(amount=0.5), Pruning(price=1e6)
    with device.active():
        for callback in callbacks:
            device.trainer(callback, max_epochs=2).fit(module, loader(512, batch_size=128))
    assert all(callback.history for callback in callbacks)


@pytest.mark.parametrize("name", ["tree", "gal", "mixture", "forest", "omnivariate", "knn"])
def test_a_model_on_the_device_is_inspected_like_its_copy_on_the_cpu(device, name):
    model, callbacks = (GRADIENT | OTHERS)[name]()
    X, y, _ = table()
    fit_quietly(model, ArrayDataModule(X, y), callbacks[:1], seed=0, max_epochs=4, limit_train_batches=4)
    on_cpu = deepcopy(model)
    with device.active():
        model.to(device.device)
        assert feature_importances(model, X) == pytest.approx(feature_importances(on_cpu, X), abs=0.01)
        overview = Overview(model, ArrayDataModule(X, y))
        assert str(overview).startswith(Overview(on_cpu).title)
        if name == "mixture":
            assert model.to_hard_router(X).agreement == on_cpu.to_hard_router(X).agreement
        if name == "tree":
            assert overview.figure("regions").axes
            assert explain(model, X[:1])[0].prediction == on_cpu.predict(X[:1])[0]
            assert export(model, "model.json", X).agreement == export(on_cpu, "model.py", X).agreement
    if device.device.type == "cuda":
        assert export(model, "model.onnx", X).agreement > 0.99


def test_a_large_tree_on_the_device_is_traced_for_onnx_and_pickles_without_it(device):
    X, y, _ = table()
    model = SoftDecisionTree(depth=7)
    with device.active():
        device.trainer(max_epochs=1).fit(model, ArrayDataModule(X, y))
        model.trainer = None
        expected = model.to(device.device).predict_proba(X)
    sample = Sample.of(model.schema.encoder, X)
    answers = onnx_graph.run(onnx_graph.build(model, sample), model.schema, sample)
    np.testing.assert_allclose(answers.expected, expected, atol=1e-4)

    class OnlyForTheCpu(pickle.Pickler):
        def persistent_id(self, value):
            assert not isinstance(value, torch.Tensor) or value.is_cpu

    OnlyForTheCpu(io.BytesIO()).dump(model.cpu())


def test_rows_on_the_device_are_shuffled_there_anew_in_each_pass(device):
    rows = Rows(torch.zeros(1000, 1), torch.arange(1000))
    with device.active() as ledger:
        batches = Batches(rows, 1000 // 2, shuffle=True, min_steps=4, device=device.device)
        waits = ledger and len(ledger.waits)
        drawn = [y for _, y in batches]
        assert waits == (ledger and len(ledger.waits))
        passes, again = (torch.cat(each).cpu().view(2, -1) for each in (drawn, [y for _, y in batches]))
    assert torch.equal(passes, again) and (passes.sort().values == rows.y).all()
    neighbours = passes[0].roll(1)
    assert torch.stack([*passes, rows.y, neighbours]).corrcoef().triu(1).abs().max() < 0.12


@needs_gpu
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(
    "preset", ["soft_tree", "gal", "hme", "omnivariate", "knn", "soft_forest", "gal_ensemble"]
)
def test_a_preset_runs_on_a_gpu(preset, precision):
    options = ["--trainer.accelerator", "gpu", "--trainer.devices", "1", "--trainer.precision", precision]
    assert main(["fit", "--config", preset, "--data", "IrisDataModule", *options]) == 0


@needs_gpu
def test_an_estimator_trains_on_a_gpu_and_ends_on_the_cpu():
    X, y, _ = table()
    fitted = SoftTreeClassifier(accelerator="gpu", random_state=0).fit(X, y)
    assert fitted.module_.device.type == "cpu" and fitted.score(X, y) > 0.8


@needs_gpu
@pytest.mark.parametrize("fits", [True, False])
def test_a_table_stays_on_the_gpu_if_it_fits_and_is_pinned_if_not(fits, monkeypatch):
    if not fits:
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 0))
    x, _ = next(iter(Batches(Rows(torch.ones(9, 2), torch.ones(9)), 4, device=torch.device("cuda", 0))))
    assert (x.is_cuda, x.is_pinned()) == (fits, not fits)
