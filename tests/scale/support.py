"""The devices that this process can test on, a table for them, and ways to see what a fit left or asked there."""

import io
import pickle
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback

from tests.helpers import quiet_trainer
from tests.scale.simulated.machines import (
    CAN_CLAIM_GPUS,
    obstacle_to_claiming_gpus,
    simulated_device,
    trainer_options,
)


class Device:
    def __init__(self, kind, simulated):
        self.kind, self.simulated = kind, simulated

    def __str__(self):
        return f"simulated-{self.kind}" if self.simulated else f"gpu-{self.kind}"

    def active(self):
        """A simulated device exists only within this, which gives its `Ledger`."""
        return simulated_device(self.kind) if self.simulated else nullcontext()

    def trainer(self, *callbacks, max_epochs=5, **options):
        options = {"limit_train_batches": 3} | options | trainer_options(self.kind)
        return quiet_trainer(*callbacks, max_epochs=max_epochs, **options)


META = Device("meta", simulated=True)
REAL = [Device(kind, simulated=False) for kind in ("cuda", "mps") if getattr(torch, kind).is_available()]
#: The devices that Lightning knows by name.
GPUS = [Device(kind, simulated=True) for kind in ("cuda", "mps")] if CAN_CLAIM_GPUS else REAL
#: Where no process can claim a GPU, the meta device stands in for one.
DEVICES = [*GPUS, META] if obstacle_to_claiming_gpus() else GPUS
SIMULATED_CUDA = [each for each in GPUS if each.simulated and each.kind == "cuda"]
#: For what runs the same code on every device. The simulated MPS refuses all that the simulated CUDA does.
STRICTEST = [each for each in DEVICES if each not in SIMULATED_CUDA]


def on(devices):
    """Runs a test on each of `devices`, and skips it if there is none."""
    reason = "needs a GPU; test_simulated_gpus.py runs it on simulated ones"
    nowhere = pytest.param(None, marks=pytest.mark.skip(reason=reason))
    return pytest.mark.parametrize("device", devices or [nowhere], ids=str)


def table(task="classification", n_rows=400):
    """Numbers, one of them with gaps, and categories, with a target and row weights."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(n_rows, 3)), columns=["a", "b", "c"])
    X["kind"] = rng.choice(["x", "y", "z"], n_rows)
    y = (np.sin(2 * X["a"]) + X["a"] * X["b"] + 0.3 * (X["kind"] == "x")).to_numpy()
    X.loc[::9, "c"] = np.nan
    targets = {"regression": y, "classification": np.digitize(y, [-0.5, 0.5]), "rare class": y > 1}
    return X, targets[task], rng.uniform(0.5, 2, n_rows)


def device_tensors(value):
    """The shapes of the tensors that would keep a pickle of `value` from loading without a GPU."""
    found = []

    class Finder(pickle.Pickler):
        def persistent_id(self, value):
            if isinstance(value, torch.Tensor) and not value.is_cpu:
                found.append(tuple(value.shape))

    Finder(io.BytesIO()).dump(value)
    return found


class Steps(Callback):
    """For each epoch, the operations and the waits from the start of one step to that of the next."""

    def __init__(self, ledger):
        self.ledger, self.by_epoch = ledger, {}

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 2:
            working = [
                each for each in self.ledger.operations if each.namespace == "aten" and not each.is_view
            ]
            self.by_epoch[trainer.current_epoch] = working, [*self.ledger.waits]
        self.ledger.operations.clear()
        self.ledger.waits.clear()
