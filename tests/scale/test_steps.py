"""What a training step asks of torch and of the host, counted on the simulated device."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.helpers import quiet_trainer
from tests.scale.simulated.machines import simulated_device, trainer_options
from tests.scale.support import Steps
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
from zoo.callbacks.policies import ThresholdPolicy
from zoo.datamodules import ArrayDataModule, IrisDataModule

# With the most operations that a step may take, views aside.
MODELS = {
    "tree": (lambda: SoftDecisionTree(depth=3), 140),
    "deep tree": (lambda: SoftDecisionTree(depth=8), 150),
    "gal": (GALNetwork, 130),
    "mixture": (HierarchicalMixtureOfExperts, 190),
    "forest": (SoftForest, 180),
    "ensemble": (GALEnsemble, 160),
}


def count(model, task, *callbacks, max_epochs):
    rng = np.random.default_rng(0)
    data = ArrayDataModule(rng.normal(size=(200, 4)), rng.integers(3, size=200), task=task, batch_size=40)
    with simulated_device("meta") as ledger:
        steps = Steps(ledger)
        quiet_trainer(*callbacks, steps, max_epochs=max_epochs, **trainer_options("meta")).fit(model, data)
    return steps.by_epoch


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("name", MODELS)
def test_a_step_takes_few_operations_and_never_waits_for_the_host(name, task):
    make, most = MODELS[name]
    grower = UnitInsertion() if name in ("gal", "ensemble") else TreeDeepening()
    operations, waits = count(make(), task, grower, Pruning(), max_epochs=1)[0]
    assert not waits
    assert 0 < len(operations) <= most


def test_the_steps_after_a_growth_do_not_wait_either():
    grower = TreeDeepening(ThresholdPolicy(max_error=0, check_every=1))
    _, waits = count(SoftDecisionTree(), "classification", grower, max_epochs=3)[1]
    assert grower.history[0].epoch == 1
    assert not waits


@pytest.mark.parametrize(
    "make",
    [
        SoftDecisionTree,
        GALNetwork,
        HierarchicalMixtureOfExperts,
        SoftForest,
        OmnivariateDecisionTree,
        WeightedKNN,
    ],
)
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_bf16_keeps_log_probabilities_in_float32(make, precision):
    model, data = make(), IrisDataModule()
    callbacks = [] if make is WeightedKNN else [UnitInsertion() if make is GALNetwork else TreeDeepening()]
    trainer = quiet_trainer(*callbacks, Pruning(), precision=precision, max_epochs=4, limit_train_batches=4)
    trainer.fit(model, data)
    probabilities = torch.cat(trainer.predict(model, data))
    assert probabilities.dtype == torch.float32
    torch.testing.assert_close(probabilities.sum(1), torch.ones(len(probabilities)))


class Recording(TorchDispatchMode):
    """All that a CUDA graph would fix: each operation, its tensors' shapes and devices, and its Python numbers."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        fixed = tree_map_only(torch.Tensor, lambda each: (each.shape, each.device.type), (args, kwargs))
        if operation.namespace == "aten":
            self.calls.append((operation, fixed))
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["ensemble", "forest"])
def test_whole_steps_are_one_graph_while_the_rate_changes(name):
    model, steps, rates = MODELS[name][0](), [], set()
    whole_step = model.optimizer_step

    def recorded(epoch, index, optimizer, closure):
        rates.add(optimizer.param_groups[0]["lr"])
        with Recording() as recording:
            whole_step(epoch, index, optimizer, closure)
        steps.append(recording.calls)

    model.optimizer_step = recorded
    X = np.random.default_rng(0).normal(size=(200, 4))
    data = ArrayDataModule(X, X[:, 0] > 0, batch_size=40, val_fraction=0, test_fraction=0)
    with simulated_device("meta"):
        quiet_trainer(max_epochs=1, **trainer_options("meta")).fit(model, data)
    later = steps[1:]  # the first makes the optimizer's state
    assert len(rates) == 5 and all(each == later[0] for each in later)
    assert torch.ops.aten.addcmul_.default in dict(later[0]) and "'cpu'" not in str(later[0])
