"""What earlier releases stored, on the routes that do not pass through `Checkpoint`."""

import shutil

import pandas as pd
import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn

from tests.cli.saved import FOLDER, new_rows, predictions
from tests.cli.unfinished import FOLDER as UNFINISHED
from tests.helpers import assert_same_weights, quiet_trainer
from zoo.callbacks import Decision, Policy, TreeDeepening, UnitInsertion, load_resized
from zoo.checkpoints import Checkpoint, load_model
from zoo.datamodules import TableDataModule


def named(path):
    return "-".join(path.parts[-2:])


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*/*.ckpt")), ids=named)
def test_lightnings_loader_and_a_bare_state_dict_give_the_same_model(path):
    model, weights = load_model(path), torch.load(path)["state_dict"]
    kind, options, expected = (
        type(model),
        Checkpoint(path).model_options,
        pd.read_csv(path.with_suffix(".csv")),
    )
    got = predictions(kind.load_from_checkpoint(path), new_rows())
    pd.testing.assert_frame_equal(got, expected, atol=1e-4, rtol=1e-4)

    bare, hosted = kind(**options), nn.ModuleDict({"part": kind(**options)})
    bare.load_state_dict(weights)
    load_resized(hosted, {f"part.{key}": value for key, value in weights.items()})
    assert_same_weights(bare, hosted.part)
    assert all(map(torch.equal, bare.parameters(), model.parameters()))


def test_a_finished_run_stays_finished(zoo):
    path = FOLDER / "0.2.0" / "gal.ckpt"
    shutil.copy(UNFINISHED / "0.2.0" / "rows.csv", ".")
    assert "nothing more was trained" in zoo(f"fit --ckpt_path {path}")
    assert_same_weights(load_model("runs/version_0/best.ckpt"), load_model(path))


class Undoing(Policy):
    def decide(self, evidence):
        yield from (Decision("undo"), Decision("finish"))


@pytest.mark.parametrize(
    "run", sorted(UNFINISHED.glob("*/gal")) + sorted(UNFINISHED.glob("*/soft_*")), ids=named
)
def test_a_resumed_run_can_undo_a_change_that_it_made_before(run):
    shutil.copy(run.parent / "rows.csv", ".")
    checkpoint = Checkpoint(run / "last.ckpt")
    model = type(checkpoint.model)(**checkpoint.model_options)
    growth = (UnitInsertion if run.name == "gal" else TreeDeepening)(growth_policy=Undoing())
    quiet_trainer(growth, max_epochs=4).fit(
        model, TableDataModule("rows.csv", "grade"), ckpt_path=checkpoint.path
    )
    grown, undone = growth.history
    assert (undone.action, model.size) == ("undo", grown.size_before)


class Idle(LightningModule):
    strict_loading = False

    def test_step(self, batch, batch_idx):
        pass


@pytest.mark.parametrize("run", sorted(UNFINISHED.glob("*/untidy")), ids=named)
def test_a_module_of_someone_else_is_tested_on_the_rows_that_its_run_held_out(run):
    """Such a checkpoint has no schema, so the DataModule's own state must be enough."""
    shutil.copy(run.parent / "untidy.csv", ".")
    contents, held_out = (
        torch.load(run / "last.ckpt"),
        Checkpoint(run / "last.ckpt").datamodule().positions("test"),
    )
    del contents["growzoo"]
    torch.save(contents, "theirs.ckpt")
    data = TableDataModule("untidy.csv", "grade")
    quiet_trainer().test(Idle(), data, ckpt_path="theirs.ckpt", verbose=False)
    assert data.positions("test").tolist() == held_out.tolist()
