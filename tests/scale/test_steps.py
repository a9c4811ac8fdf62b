"""What a training step asks of torch and of the host, counted on the simulated device."""

import numpy as np
import pytest
import torch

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
    "tree": (lambda: SoftDecisionTree(depth=3), 125),
    "deep tree": (lambda: SoftDecisionTree(depth=8), 135),
    "gal": (GALNetwork, 110),
    "mixture": (HierarchicalMixtureOfExperts, 160),
    "forest": (SoftForest, 160),
    "ensemble": (GALEnsemble, 150),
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
