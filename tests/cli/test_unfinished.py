"""The runs that released versions left half-way."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch

from tests.cli.saved import new_rows, predictions
from tests.cli.unfinished import FOLDER, Stranger, fit_deepening, fit_stranger, shallow, untidy_rows, waves
from zoo.callbacks import load_resized
from zoo.checkpoints import Checkpoint, load_model


@pytest.fixture(params=sorted(FOLDER.glob("*/*/")), ids=lambda path: f"{path.parent.name}-{path.name}")
def run(request):
    for table in request.param.parent.glob("*.csv"):
        shutil.copy(table, ".")
    return request.param


def sizes(history):
    return [(change.epoch, change.size_before, change.size_after) for change in history]


def accuracy(path):
    checkpoint = Checkpoint(path)
    rows, labels = checkpoint.datamodule().raw("test")
    return (checkpoint.model.predict(rows) == labels).mean()


def test_it_predicts_as_it_did(run):
    rows = untidy_rows()[:40] if run.name == "untidy" else new_rows()
    got = predictions(load_model(run / "last.ckpt"), rows)
    pd.testing.assert_frame_equal(got, pd.read_csv(run / "predictions.csv"), atol=1e-4, rtol=1e-4)


def test_it_is_scored_on_the_rows_that_it_held_out(zoo, run):
    assert f"on {40 if run.name == 'untidy' else 30} rows" in zoo(f"test --ckpt_path {run}/last.ckpt")


@pytest.mark.parametrize("with_config", [False, True])
def test_it_resumes(zoo, run, with_config):
    before = Checkpoint(run / "last.ckpt")
    config = f"--config {run}/config.yaml --trainer.max_epochs 3" if with_config else ""
    zoo(f"fit {config} --ckpt_path {run}/last.ckpt --trainer.default_root_dir resumed")
    after = Checkpoint("resumed/version_0/best.ckpt")
    assert sizes(after.history)[: len(before.history)] == sizes(before.history)
    assert after.model.curve[: len(before.model.curve)] == before.model.curve
    assert after.model.schema == before.model.schema
    assert (
        after.contents["global_step"] > before.contents["global_step"] or run.name == "knn"
    )  # it needs one step
    assert accuracy(after.path) > 0.7


def test_its_config_still_runs(zoo, run):
    zoo(f"fit --config {run}/config.yaml --trainer.max_epochs 2 --trainer.limit_train_batches 2")
    assert Checkpoint("runs/version_0/best.ckpt").model_name == Checkpoint(run / "last.ckpt").model_name


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*/stranger.ckpt")), ids=lambda path: path.parent.name)
def test_a_grown_module_of_someone_else_predicts_as_it_did_and_resumes(path):
    (x, y), contents = waves(), torch.load(path)
    model = load_resized(Stranger(), contents)
    assert model.net[0].out_features > 2
    np.testing.assert_allclose(
        model.net(x[::20])[:, 0].detach(), np.loadtxt(path.with_suffix(".csv")), atol=1e-5
    )

    trainer = fit_stranger(max_epochs=20, ckpt_path=path)
    made = Checkpoint(path).history
    assert made and trainer.callbacks[0].history[:1] == made[:1]
    assert trainer.lightning_module.training_step((x, y), 0) < model.training_step((x, y), 0)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*/deepening.ckpt")), ids=lambda path: path.parent.name)
def test_a_deepened_module_of_someone_else_predicts_as_it_did_and_resumes(path):
    model = load_resized(shallow(), torch.load(path))
    assert len(model.net) == 3
    np.testing.assert_allclose(model(torch.eye(5)).detach(), np.loadtxt(path.with_suffix(".csv")), atol=1e-5)
    history = fit_deepening(ckpt_path=path).callbacks[0].history
    assert [change.size_after for change in history if change.action == "grow"][::-1][:2] == [4, 2]
