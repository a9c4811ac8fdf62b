import os
import re
import signal
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

from tests.helpers import assert_same_weights, quiet_trainer
from zoo import GALNetwork
from zoo.callbacks import UnitInsertion
from zoo.checkpoints import Checkpoint, load_model
from zoo.cli.run_folder import new_run_folder
from zoo.datamodules import IrisDataModule

IRIS = "fit --config gal --data IrisDataModule"
SHORT = f"{IRIS} --trainer.max_epochs 2"
MISHAP = "--trainer.callbacks+=tests.cli.plugins.Mishap --Mishap.kind"
RUN = Path("runs/version_0")


def screen_lines(out, width=80):
    return sum(-(-len(line) // width) for line in out.splitlines())


@pytest.mark.parametrize(
    ("line", "unit", "accuracy"),
    [("soft_tree --data DigitsDataModule", "leaves", 0.9), ("gal --data VehicleDataModule", "units", 0.75)],
)
def test_the_main_job_tells_its_story_on_one_screen(zoo, line, unit, accuracy):
    out = zoo(f"fit --config {line}")
    assert screen_lines(out) <= 24
    assert ("\nTraining: " in out) == (not line.startswith(("omnivariate", "knn")))
    assert out.startswith("Rows: ") and "\r" not in out and "\x1b" not in out
    assert re.search(rf"^epochs? \S+ +\d+ {unit} +loss \S+ +val accuracy \S+ +grew \d+", out, re.MULTILINE)
    assert float(re.search(r"^Test accuracy (\S+)", out, re.MULTILINE)[1]) > accuracy
    assert f"with {load_model(RUN / 'best.ckpt').size} {unit}\nCheckpoint: {RUN / 'best.ckpt'}\n" in out
    assert {each.name for each in RUN.iterdir()} == {
        "best.ckpt",
        "last.ckpt",
        "config.yaml",
        "hparams.yaml",
        "metrics.csv",
    }


def test_a_change_in_every_epoch_still_fits_a_screen_and_adds_up(zoo):
    policy = "{class_path: ThresholdPolicy, init_args: {max_error: -1, check_every: 1}}"
    out = zoo(
        f"fit --model GALNetwork --model.schedule constant --data IrisDataModule --data.batch_size 128 "
        f"--trainer.callbacks UnitInsertion --UnitInsertion.growth_policy '{policy}' "
        "--UnitInsertion.growth_init random --trainer.max_epochs 60"
    )
    history = Checkpoint(RUN / "best.ckpt").history
    assert len(history) > 50 and screen_lines(out) <= 20
    for verb, action in (("grew", "grow"), ("pruned", "prune")):
        told = sum(map(int, re.findall(rf"{verb} (\d+)", out)))
        assert told == sum(
            abs(each.size_after - each.size_before) for each in history if each.action == action
        )


def test_a_terminal_gets_a_bar_and_the_same_lines(zoo, monkeypatch):
    piped = zoo(SHORT).replace("version_0", "version_1")
    os.environ |= {"COLUMNS": "75", "TERM": "xterm"}
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    _, out, err = zoo.run(SHORT)
    assert re.search(r"epoch 1 .*━", err) and "━" not in piped
    assert {*piped.split()} <= {*(out + re.sub(r"\x1b\[[\d?;]*\w", " ", err)).split()}


def test_the_device_is_named_and_so_is_a_torch_without_gpu_support(zoo, monkeypatch):
    line = f"{SHORT} --trainer.accelerator cpu"
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: None)
    assert f"\nDevice: cpu (torch {torch.__version__} is built without GPU support)\n" in zoo(line)


def test_each_run_has_its_own_folder_and_its_config_reruns_from_anywhere(zoo, trained):
    zoo(f"fit --config {trained / 'config.yaml'}")
    assert_same_weights(load_model(RUN / "best.ckpt"), load_model(trained / "best.ckpt"))
    before = {each: each.read_bytes() for each in RUN.iterdir()}
    assert "runs/version_1/best.ckpt" in zoo(f"{SHORT} --trainer.logger false")
    assert "mine/version_0/best.ckpt" in zoo(f"{SHORT} --trainer.default_root_dir mine")
    assert {each: each.read_bytes() for each in RUN.iterdir()} == before


def test_a_run_takes_a_number_above_all_others_even_in_a_race(monkeypatch):
    Path("runs/version_7").mkdir(parents=True)
    with new_run_folder(Path("runs")) as folder:
        assert folder.name == "version_8"
    monkeypatch.setattr(Path, "iterdir", lambda _: [Path("version_6")])
    with new_run_folder(Path("runs")) as folder:
        assert folder.name == "version_9"


def test_overrides_reach_the_model_the_data_the_trainer_and_a_named_callback(zoo):
    config = yaml.safe_load(
        zoo(
            f"{IRIS} --model.lr 0.5 --data.fold 2 --trainer.max_epochs 7 --UnitInsertion.price 9 "
            "--trainer.callbacks.price 4 --trainer.callbacks+=EarlyStopping --EarlyStopping.monitor val_loss "
            "--UnitInsertion.max_hidden=5 --print_config"
        )
    )
    insertion, pruning, stopping = (each["init_args"] for each in config["trainer"]["callbacks"])
    assert (insertion["price"], insertion["max_hidden"], pruning["price"]) == (9, 5, 4)
    assert stopping["monitor"] == "val_loss"
    assert (config["model"]["init_args"]["lr"], config["data"]["init_args"]["fold"]) == (0.5, 2)
    assert (config["trainer"]["max_epochs"], config["trainer"]["devices"], config["seed_everything"]) == (
        7,
        1,
        0,
    )
    assert not any(Path().iterdir())


def test_a_logger_and_a_ranked_checkpoint_work_as_in_any_lightning_cli(zoo):
    zoo(
        f"{IRIS} --trainer.max_epochs 4 --trainer.logger CSVLogger --trainer.logger.save_dir logs "
        "--trainer.callbacks+=ModelCheckpoint --ModelCheckpoint.monitor val_loss"
    )
    metrics = pd.read_csv("logs/lightning_logs/version_0/metrics.csv")
    assert {"train_loss", "val_loss", "units", "test_accuracy"} <= {*metrics}
    (ranked,) = Path("logs").rglob("*.ckpt")
    assert f"log loss {metrics.val_loss.min():.3f}" in zoo(f"validate --ckpt_path {ranked}")


def test_an_optimizer_from_the_command_line_trains_the_real_parameters(zoo):
    out = zoo(
        f"{IRIS} --trainer.max_epochs 4 --optimizer AdamW --optimizer.lr 0.04 "
        "--lr_scheduler ExponentialLR --lr_scheduler.gamma 0.5"
    )
    assert float(re.search(r"Test accuracy (\S+)", out)[1]) > 0.8
    (state,) = Checkpoint(RUN / "last.ckpt").contents["optimizer_states"]
    assert state["param_groups"][0]["lr"] == pytest.approx(0.04 / 16)
    assert "optimizer AdamW" in zoo.error(f"fit --ckpt_path {RUN}/last.ckpt")


@pytest.mark.parametrize(
    ("options", "ending", "files"),
    [
        ("--data.val_fraction 0", "Test accuracy", 2),
        ("--data.test_fraction 0", "Validation accuracy", 2),
        ("--data.val_fraction 0 --data.test_fraction 0", "No rows were held out", 2),
        ("--trainer.enable_checkpointing false --trainer.enable_progress_bar false", "Test accuracy", 0),
        ("--trainer.fast_dev_run true", "Test accuracy", 0),
        ("--trainer.callbacks+=TQDMProgressBar", "Test accuracy", 2),
    ],
)
def test_runs_that_leave_something_out(zoo, options, ending, files):
    assert ending in zoo(f"{SHORT} {options}")
    assert len([*Path().rglob("*.ckpt")]) == files


def test_uneven_classes_and_numbers_get_their_own_scores(zoo, loans):
    loans().to_csv("loans.csv", index=False)
    table = "fit --config gal --data.path loans.csv --trainer.max_epochs 3 --data.target"
    out = zoo(f"{table} status")
    assert "Left out: id" in out and "balanced accuracy" in out and "AUROC" in out
    assert "AUROC" not in zoo(SHORT)
    rmse = re.search(r"Test R² \S+ on \d+ rows \(RMSE (\S+)\)", zoo(f"{table} income"))[1]
    assert 3_000 < float(rmse) < 10_000


@pytest.mark.parametrize("name", ["007", "no", "Price: USD", "[x]"])
def test_names_of_files_and_columns_are_taken_as_written(zoo, name):
    rng = np.random.default_rng(0)
    pd.DataFrame({each: rng.integers(0, 2, 40) for each in [*"abcdefg", name, "010", "off"]}).to_csv(
        name, index=False
    )
    out = zoo(
        f"fit -c gal --data.path '{name}' --data.target '{name}' --data.ignore [010,off] --trainer.max_epochs 1"
    )
    assert f"classification of {name!r}" in out and "Numbers: a, b, c, d, e, f, g\n" in out
    assert zoo(f"test --ckpt_path {RUN}/best.ckpt") in out


def test_best_is_the_lowest_validation_loss_when_early_stopping_ends_the_run(zoo):
    out = zoo(
        "fit --model GALNetwork --model.schedule constant --model.regularization 0 --model.initial_hidden 30 "
        "--data VehicleDataModule --trainer.callbacks EarlyStopping --EarlyStopping.monitor val_loss"
    )
    losses = [each["val_loss"] for each in load_model(RUN / "last.ckpt").curve]
    assert Checkpoint(RUN / "best.ckpt").contents["epoch"] == np.argmin(losses) < len(losses) - 1
    assert zoo(f"test --ckpt_path {RUN}/best.ckpt") in out


def test_a_users_own_module_grows_keeps_its_best_epoch_and_is_scored_through_its_config(zoo):
    out = zoo(
        "fit --model tests.cli.plugins.OwnNetwork --trainer.max_epochs 3 "
        "--trainer.callbacks UnitInsertion --UnitInsertion.layers [net.0,net.2]"
    )
    assert torch.load(RUN / "best.ckpt")["epoch"] == 0
    assert re.search(r"Validation loss \S+\nModel: OwnNetwork with 12 parameters", out)
    assert zoo(f"validate --config {RUN}/config.yaml --ckpt_path {RUN}/best.ckpt") in out
    assert "Add the --config that trained it" in zoo.error(f"validate --ckpt_path {RUN}/best.ckpt")
    assert "test_step" in zoo.error(f"test --config {RUN}/config.yaml --ckpt_path {RUN}/best.ckpt")


@pytest.mark.parametrize("kind", ["interrupt", "terminate"])
def test_a_stopped_run_says_how_to_resume_and_ends_as_an_unbroken_one(zoo, kind):
    handler = signal.getsignal(signal.SIGINT)
    line = "fit --config gal --data VehicleDataModule --trainer.max_epochs 5 --UnitInsertion.max_hidden 6"
    stopped = zoo.run(f"{line} {MISHAP} {kind}")
    assert stopped.code == 130 and signal.getsignal(signal.SIGINT) is handler
    assert stopped.err == f"zoo: stopped: Resume with: zoo fit --ckpt_path {RUN}/last.ckpt\n"
    assert "the callback Mishap" in zoo.error(f"fit --ckpt_path {RUN}/last.ckpt")
    zoo(f"fit --config {RUN}/config.yaml --ckpt_path {RUN}/last.ckpt --Mishap.kind none")
    zoo(line)
    assert_same_weights(load_model("runs/version_1/best.ckpt"), load_model("runs/version_2/best.ckpt"))


def test_a_checkpoint_alone_resumes_with_its_callbacks_and_limits(zoo):
    line = "fit --config soft_tree --data WineDataModule --seed_everything 4 --trainer.max_epochs 6"
    every_epoch = "--trainer.callbacks+=ModelCheckpoint --ModelCheckpoint.save_top_k -1"
    zoo(f"{line} --TreeDeepening.max_depth 2 {every_epoch} --trainer.default_root_dir first")
    early = torch.load(min(Path("first").rglob("epoch=0*")))
    early["growzoo_config"]["trainer"]["callbacks"].pop()
    torch.save(early, "first/version_0/early.ckpt")
    out = zoo("fit --ckpt_path first/version_0/early.ckpt")
    assert "epoch 0" not in out and "epoch 1" in out
    first, resumed = (Checkpoint(f"first/version_{number}/best.ckpt") for number in (0, 1))
    assert_same_weights(first.model, resumed.model)
    assert first.history == resumed.history != []


def test_resuming_a_finished_run_changes_nothing_unless_it_gets_more_epochs(zoo, trained):
    assert "had finished" in zoo(f"fit --ckpt_path {trained}/last.ckpt --trainer.default_root_dir runs")
    assert_same_weights(load_model(RUN / "best.ckpt"), load_model(trained / "best.ckpt"))
    assert (RUN / "last.ckpt").exists()
    zoo(SHORT)
    assert "epoch 2" in zoo("fit --ckpt_path runs/version_1/last.ckpt --trainer.max_epochs 3")


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--model.lr 0.5", "model.lr None, not 0.5"),
        ("--config soft_tree", "model GALNetwork, not SoftDecisionTree"),
        ("--Pruning.price 77", "Pruning.price"),
        ("--seed_everything 1", "seed_everything 0, not 1"),
        ("--data.val_fraction 0.3", "data.val_fraction 0.1, not 0.3"),
        ("--trainer.callbacks Pruning", "the callback UnitInsertion"),
        ("--data IrisDataModule", "loans.csv. For other rows, start a new run"),
        ("--data.path more.csv", "loans.csv. For other rows, start a new run"),
    ],
)
def test_resuming_refuses_what_the_checkpoint_would_overrule(zoo, trained, option, words):
    assert words in zoo.error(f"fit --ckpt_path {trained}/last.ckpt {option}")


def test_a_checkpoint_from_python_resumes_once_its_callbacks_are_named(zoo):
    trainer = quiet_trainer(UnitInsertion(), max_epochs=2)
    trainer.fit(GALNetwork(), IrisDataModule())
    trainer.save_checkpoint("own.ckpt")
    assert "the callback UnitInsertion" in zoo.error("fit --ckpt_path own.ckpt")
    assert "epoch 2" in zoo("fit --ckpt_path own.ckpt --config gal --trainer.max_epochs 3")
    trainer.save_checkpoint("weights.ckpt", weights_only=True)
    assert "holds only weights" in zoo.error("fit --ckpt_path weights.ckpt --config gal")


def test_a_loss_that_stops_being_finite_names_the_last_good_checkpoint(zoo):
    message = zoo.error(f"{IRIS} {MISHAP} nan")
    assert "finite in epoch 2" in message and f"last good checkpoint is {RUN}/last.ckpt" in message
    assert load_model(RUN / "last.ckpt").curve[-1]["epoch"] == 1
    load_model(RUN / "best.ckpt")


def test_a_bug_keeps_its_traceback(zoo):
    with pytest.raises(RuntimeError, match="a bug"):
        zoo(f"{IRIS} {MISHAP} bug --Mishap.epoch 0")


def test_a_save_that_fails_leaves_the_earlier_checkpoint_whole(zoo, monkeypatch):
    save = torch.save

    def fill_the_disk(checkpoint, file):
        if checkpoint["epoch"] == 1:
            file.write(b"PK")
            raise OSError("No space left on device")
        save(checkpoint, file)

    monkeypatch.setattr(torch, "save", fill_the_disk)
    assert "No space left" in zoo.error(IRIS)
    assert len(load_model(RUN / "last.ckpt").curve) == 1
    assert not [*RUN.glob(".*")]
