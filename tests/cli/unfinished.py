"""Runs stopped half-way, which every later release must open and resume.

Before a release, `python -m tests.cli.unfinished` writes that version's folder. Leave earlier folders as they are.
"""

import shutil
import tomllib
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.callbacks.support import Foreign, idle_blocks, loader
from tests.cli.saved import SMALL, new_rows, predictions, training_rows, without_folder
from tests.helpers import quiet_trainer
from zoo.callbacks import BlockInsertion, ForecastPolicy, Pruning, UnitInsertion, load_resized
from zoo.checkpoints import load_model
from zoo.cli import main, presets

FOLDER = Path(__file__).parent / "unfinished"
LAYERS = ("net.0", "net.2")


class Stranger(LightningModule):
    """Someone else's module."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1))

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self.net(batch[0])[:, 0], batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


def waves():
    x = torch.cartesian_prod(torch.linspace(-2, 2, 20), torch.linspace(-2, 2, 20))
    return x, (2 * x[:, 0]).sin() + x[:, 1].abs()


def fit_stranger(max_epochs, ckpt_path=None):
    trainer = quiet_trainer(UnitInsertion(layers=LAYERS), Pruning(layers=LAYERS), max_epochs=max_epochs)
    trainer.fit(Stranger(), DataLoader(TensorDataset(*waves()), 32, shuffle=True), ckpt_path=ckpt_path)
    return trainer


def fit_deepening(*callbacks, ckpt_path=None):
    """Widens by the learning curve, while it deepens to a given size."""
    growers = BlockInsertion(4), UnitInsertion(max_hidden=12, growth_policy=ForecastPolicy())
    trainer = quiet_trainer(*growers, *callbacks, max_epochs=10, enable_checkpointing=bool(callbacks))
    trainer.fit(shallow(), loader(160), ckpt_path=ckpt_path)
    return trainer


def shallow():
    return Foreign(idle_blocks(scales=[1.0]))


def write_deepening(folder):
    with TemporaryDirectory() as scratch, chdir(scratch):
        fit_deepening(ModelCheckpoint(".", "{epoch}", save_top_k=-1))
        contents = without_folder(torch.load("epoch=3.ckpt"), scratch)
    torch.save(contents, folder / "deepening.ckpt")
    np.savetxt(folder / "deepening.csv", load_resized(shallow(), contents)(torch.eye(5)).detach())


def untidy_rows():
    """Copied rows, gaps in the target, and cells whose reading a later release may want to improve."""
    rows = training_rows().drop(columns="amount")
    rows = rows.assign(
        dose=np.arange(1, len(rows) + 1),
        share=[f"{n % 40}%" for n in range(len(rows))],
        region=np.resize(["NA", "EU", "eu", "APAC"], len(rows)),
        born=[f"{n % 12 + 1}/{n % 28 + 1}/{50 + n % 40}" for n in range(len(rows))],
        grade=rows.grade.mask(rows.index % 25 == 3, "NA"),
    )
    return pd.concat([rows, rows[:60]])


def write_run(folder, preset, table, rows):
    """Keeps `last.ckpt` as it was after two epochs, just past the first growth."""
    folder.mkdir()
    save = Trainer.save_checkpoint

    def save_and_keep(trainer, path, **options):
        save(trainer, path, **options)
        if trainer.current_epoch < 2 and Path(path).name == "last.ckpt":
            shutil.copy(path, "kept.ckpt")

    with (
        TemporaryDirectory() as scratch,
        chdir(scratch),
        patch.object(Trainer, "save_checkpoint", save_and_keep),
    ):
        shutil.copy(folder.parent / table, table)
        data = ["--data.path", table, "--data.target", "grade", *SMALL.get(preset, [])]
        data += ["--model.depth", "0"] * (preset == "soft_forest")  # so that it has cause to grow
        assert main(["fit", "--config", preset, *data]) == 0
        torch.save(without_folder(torch.load("kept.ckpt"), scratch), folder / "last.ckpt")
        (folder / "config.yaml").write_text(
            Path("runs/version_0/config.yaml").read_text().replace(scratch, ".")
        )
    predictions(load_model(folder / "last.ckpt"), rows).to_csv(folder / "predictions.csv", index=False)


def write(folder):
    folder.mkdir(parents=True)
    training_rows().drop(columns="amount").to_csv(folder / "rows.csv", index=False)
    untidy_rows().to_csv(folder / "untidy.csv", index=False)
    for preset in set(presets.names()) - {"ddp"}:
        write_run(folder / preset, preset, "rows.csv", new_rows())
    write_run(folder / "untidy", "gal", "untidy.csv", untidy_rows()[:40])
    seed_everything(0)
    trainer = fit_stranger(max_epochs=8)
    trainer.save_checkpoint(folder / "stranger.ckpt")
    np.savetxt(folder / "stranger.csv", trainer.lightning_module.net(waves()[0][::20]).detach())
    write_deepening(folder)


if __name__ == "__main__":
    project = tomllib.loads((FOLDER.parents[2] / "pyproject.toml").read_text())["project"]
    write(FOLDER.absolute() / project["version"])
