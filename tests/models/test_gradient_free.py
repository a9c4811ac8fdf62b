"""The omnivariate tree and the kNN under a Trainer."""

import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers import assert_same_weights, quiet_trainer
from zoo import OmnivariateDecisionTree, WeightedKNN
from zoo.callbacks import Pruning
from zoo.datamodules import ArrayDataModule, IrisDataModule, VehicleDataModule

LINEAR_TREE = partial(OmnivariateDecisionTree, kinds=["univariate", "linear"])
CONDENSED = partial(WeightedKNN, condense=True)

growing = pytest.mark.parametrize("make", [LINEAR_TREE, CONDENSED], ids=["tree", "condensed"])
every = pytest.mark.parametrize(
    "make", [OmnivariateDecisionTree, WeightedKNN, CONDENSED], ids=["tree", "knn", "condensed"]
)


def accuracy(trainer, model, data):
    return trainer.test(model, data, verbose=False)[0]["test_accuracy"]


@every
def test_a_plain_trainer_fits_stops_and_saves(make):
    model, data = make(), IrisDataModule()
    trainer = Trainer(accelerator="cpu", enable_progress_bar=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(model, data)
    assert not [each for each in caught if "optimizer" in str(each.message) or "None" in str(each.message)]
    assert trainer.current_epoch < 10
    assert accuracy(trainer, model, data) >= 0.9
    loaded = type(model).load_from_checkpoint(trainer.checkpoint_callback.best_model_path, weights_only=True)
    assert_same_weights(loaded, model)
    np.testing.assert_array_equal(loaded.predict(data.raw()[0]), model.predict(data.raw()[0]))


@growing
def test_every_epoch_is_saved_and_resumes_to_the_same_end(make):
    whole, saver = make(), ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    quiet_trainer(Pruning(), saver, max_epochs=50, enable_checkpointing=True).fit(whole, VehicleDataModule())
    saved = sorted(Path("saved").iterdir())
    assert len(saved) == len(whole.curve) > 3
    for path in saved[0], saved[2], saved[-1]:
        torch.manual_seed(1)
        resumed = make()
        quiet_trainer(Pruning(), max_epochs=50).fit(resumed, VehicleDataModule(), ckpt_path=path)
        assert_same_weights(resumed, whole)


@growing
@pytest.mark.parametrize("precision", ["64-true", "bf16-mixed", "bf16-true"])
def test_other_precisions(make, precision):
    model, data, trainer = make(), IrisDataModule(), quiet_trainer(max_epochs=20, precision=precision)
    trainer.fit(model, data)
    assert accuracy(trainer, model, data) >= 0.9


@growing
def test_autocast_changes_no_answer(make):
    model, data = make(), VehicleDataModule()
    quiet_trainer(max_epochs=20).fit(model, data)
    with torch.autocast("cpu"):
        mixed = model(data.test_rows.x)
    torch.testing.assert_close(mixed, model(data.test_rows.x), rtol=0, atol=0)


@growing
def test_prediction_stays_on_the_device_and_takes_no_rows(make):
    quiet_trainer(max_epochs=20).fit(model := make(), IrisDataModule())
    assert model(torch.zeros(0, 4)).shape == (0, 3)
    outputs = model.to("meta")(torch.zeros(7, 4, device="meta"))
    assert (outputs.shape, outputs.device.type) == ((7, 3), "meta")


@every
def test_an_unfitted_model_is_undecided(make):
    torch.testing.assert_close(make(2, 4)(torch.randn(3, 2)).exp(), torch.full((3, 4), 0.25))


@every
def test_regression_is_refused(make):
    with pytest.raises(ValueError, match="predicts classes, not numbers"):
        quiet_trainer().fit(
            make(), ArrayDataModule(np.random.default_rng(0).random((50, 2)), np.linspace(0, 1, 50))
        )


@every
def test_a_loader_that_withholds_rows_is_refused(make):
    loader = DataLoader(TensorDataset(torch.randn(10, 2), torch.arange(10) % 2), batch_size=4, drop_last=True)
    with pytest.raises(ValueError, match="needs all its rows at once"):
        quiet_trainer().fit(make(2, 2), loader)
