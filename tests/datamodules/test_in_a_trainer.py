import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.helpers import assert_same_weights, quiet_trainer
from zoo.datamodules import ArrayDataModule, IrisDataModule, TableDataModule


class Foreign(LightningModule):
    """A model that has never heard of these DataModules."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 3)

    def forward(self, batch):
        return self.layer(batch[0])

    def training_step(self, batch, index):
        x, y = batch
        return torch.nn.functional.cross_entropy(self.layer(x), y)

    def test_step(self, batch, index):
        self.log("loss", self.training_step(batch, index), batch_size=len(batch[0]))

    validation_step = test_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


@pytest.mark.parametrize("step", [3, 7, 10])
def test_resuming_at_any_step_ends_with_the_same_weights(step):
    whole, resumed = Foreign(), Foreign()
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    quiet_trainer(saver, enable_checkpointing=True).fit(whole, IrisDataModule(batch_size=16))
    quiet_trainer().fit(resumed, IrisDataModule(batch_size=16), ckpt_path=f"step={step}.ckpt")
    assert_same_weights(whole, resumed)


@pytest.fixture
def trained():
    rows, labels = IrisDataModule().raw()
    rows.assign(kind=labels).to_csv("iris.csv", index=False)
    trainer, data = quiet_trainer(max_epochs=1), TableDataModule(Path("iris.csv"), "kind", seed=3)
    trainer.fit(Foreign(), data)
    trainer.save_checkpoint("model.ckpt")
    return data


def score(data, checkpoint="model.ckpt"):
    return quiet_trainer().test(Foreign(), data, ckpt_path=checkpoint, verbose=False)


def test_a_checkpoint_rebuilds_its_split_from_another_folder(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    checkpoint = tmp_path / "model.ckpt"
    rebuilt = TableDataModule(**torch.load(checkpoint, weights_only=True)["datamodule_hyper_parameters"])
    unseeded = TableDataModule(tmp_path / "iris.csv", "kind")
    assert score(rebuilt, checkpoint) == score(unseeded, checkpoint) == score(trained, checkpoint)


def test_arrays_with_no_seed_take_the_checkpoints():
    rows = IrisDataModule().raw()
    trainer, seeded = quiet_trainer(max_epochs=1), ArrayDataModule(*rows, seed=5)
    trainer.fit(Foreign(), seeded)
    trainer.save_checkpoint("model.ckpt")
    assert score(ArrayDataModule(*rows)) == score(seeded) != score(ArrayDataModule(*rows, seed=0))


def test_rows_that_were_trained_on_are_never_passed_off_as_held_out(trained):
    with pytest.raises(ValueError, match=r"not those that the checkpoint held out.*seed \(3\)"):
        score(TableDataModule("iris.csv", "kind", seed=4))
    pd.read_csv("iris.csv")[::-1].to_csv("iris.csv", index=False)
    with pytest.raises(ValueError, match="has changed since"):
        score(TableDataModule("iris.csv", "kind", seed=3))
    changed = TableDataModule("iris.csv", "kind")
    assert len(quiet_trainer().predict(Foreign(), changed, ckpt_path="model.ckpt")[0]) == 30
    pd.read_csv("iris.csv")[::2].to_csv("other.csv", index=False)
    assert score(TableDataModule("other.csv", "kind"))[0]["loss"] > 0


def private_megabytes():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_table_beyond_the_cap_stays_out_of_private_memory():
    cells = np.random.default_rng(0).integers(0, 99, (400_000, 100), dtype=np.int8)  # 160 MB once encoded
    frame = pd.DataFrame(cells).add_prefix("x").assign(y=cells[:, 0] % 2)
    frame[:50_000].to_parquet("small.parquet")
    frame.to_parquet("large.parquet")
    TableDataModule("small.parquet", "y", memory_cap_mb=16).setup()  # fills the libraries' caches and pools
    before = private_megabytes()
    data = TableDataModule("large.parquet", "y", memory_cap_mb=16)
    assert sum(len(y) for _, y in data.train_dataloader()) == 288_000
    assert private_megabytes() - before < 80
