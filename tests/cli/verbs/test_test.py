from pathlib import Path

import pytest

from tests.helpers import quiet_trainer
from zoo import SoftDecisionTree
from zoo.checkpoints import Checkpoint, load_model
from zoo.datamodules import ArrayDataModule, WineDataModule


def accuracy(model, rows, labels):
    return f"accuracy {(model.predict(rows) == labels).mean():.3f} on {len(labels)} rows"


@pytest.mark.parametrize(("verb", "split"), [("validate", "val"), ("test", "test")])
def test_a_checkpoint_knows_its_model_and_its_held_out_rows(zoo, trained, verb, split):
    checkpoint = Checkpoint(trained / "best.ckpt")
    out = zoo(f"{verb} --ckpt_path {checkpoint.path}")
    assert accuracy(checkpoint.model, *checkpoint.datamodule().raw(split)) in out
    assert zoo(f"{verb} --config {trained}/config.yaml --ckpt_path {checkpoint.path}") == out
    assert zoo(f"{verb} --config '{{ckpt_path: {checkpoint.path}}}'") == out
    assert not any(Path().iterdir())


@pytest.mark.parametrize("line", ["test --data.path", "validate --data.path", "test --data.test_path"])
def test_another_file_is_scored_whole_however_it_is_written(zoo, trained, loans, line):
    new = loans(41, seed=1)
    new.iloc[:, ::-1].to_csv("new.csv", index=False, sep=";", decimal=",")
    expected = accuracy(load_model(trained / "best.ckpt"), new, new.status.to_numpy())
    assert expected in zoo(f"{line} new.csv --ckpt_path {trained}/best.ckpt")


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_the_training_file_saved_again_is_not_scored_on_its_training_rows(zoo, trained, line_end):
    Path("moved.csv").write_bytes((trained / "../../loans.csv").read_bytes().replace(b"\n", line_end))
    line = f"test --ckpt_path {trained}/best.ckpt"
    assert zoo(f"{line} --data.path moved.csv") == zoo(line)


def test_a_changed_or_lost_training_file_stops_only_what_needs_it(zoo, loans):
    loans(100).to_csv("loans.csv", index=False)
    zoo(
        "fit --config gal --data.path loans.csv --data.target status --data.val_fraction 0 --trainer.max_epochs 1"
    )
    checkpoint = "--ckpt_path runs/version_0/best.ckpt"
    assert "No rows were held out to validate on" in zoo.error(f"validate {checkpoint}")
    loans(101).to_csv("loans.csv", index=False)
    assert "has changed" in zoo.error(f"test {checkpoint}")
    assert "has changed" in zoo.error(f"test {checkpoint} --data.path loans.csv")
    Path("loans.csv").rename("new.csv")
    assert "loans.csv" in zoo.error(f"test {checkpoint}")
    assert "on 101 rows" in zoo(f"test {checkpoint} --data.path new.csv")


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--model.activation relu", "not relu"),
        ("--model SoftDecisionTree", "GALNetwork, not SoftDecisionTree"),
        ("--seed_everything 1", "seed_everything 0, not 1"),
        ("--data.task regression", "data.task"),
        ("--data.ignore income", "data.ignore"),
        ("--data.seed 1", "may have been trained on them"),
        ("--data.path new.csv --data.test_fraction 0.5", "all rows of new.csv are scored"),
        ("--data WineDataModule", "but the classes are '007', 'paid'"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(zoo, trained, loans, option, words):
    loans(20).to_csv("new.csv", index=False)
    assert words in zoo.error(f"test --ckpt_path {trained}/best.ckpt {option}")


def test_a_logger_is_used_only_when_asked_for(zoo, trained):
    zoo(f"test --ckpt_path {trained}/best.ckpt --trainer.logger CSVLogger --trainer.logger.save_dir .")
    assert "test_accuracy" in next(Path().rglob("metrics.csv")).read_text()


def test_checkpoints_from_python_are_scored_too(zoo, loans):
    frame = loans(60)
    frame.to_csv("new.csv", index=False)
    for name, data in (
        ("wine", WineDataModule(seed=7)),
        ("frame", ArrayDataModule(frame[["income"]], frame.status)),
    ):
        trainer = quiet_trainer(max_epochs=1)
        trainer.fit(SoftDecisionTree(), data)
        trainer.save_checkpoint(f"{name}.ckpt")
    assert accuracy(load_model("wine.ckpt"), *WineDataModule(seed=7).raw("test")) in zoo(
        "test --ckpt_path wine.ckpt"
    )
    assert "--data.path" in zoo.error("test --ckpt_path frame.ckpt")
    assert "on 60 rows" in zoo("test --ckpt_path frame.ckpt --data.path new.csv")
