"""Thresholds and intervals on the command line."""

import io
from pathlib import Path

import pandas as pd
import pytest

from zoo.checkpoints import load_model

FIT = "fit --config gal --data.path loans.csv --trainer.max_epochs 2"
BEST = "--ckpt_path runs/version_0/best.ckpt"


@pytest.fixture(autouse=True)
def table(isolated, loans):
    loans().to_csv("loans.csv", index=False)


def test_a_threshold_reaches_scores_and_predictions_and_can_be_chosen_again(zoo):
    fitted = zoo(f"{FIT} --data.target status --threshold recall=1")
    threshold = load_model("runs/version_0/best.ckpt").schema.target.threshold
    lines = [line for line in fitted.splitlines() if line.startswith(("Test ", "For '007'", "Threshold"))]
    assert len(lines) == 3 and "average precision" in lines[1] and "calibration error" in lines[1]
    assert {*lines} <= {*zoo(f"test {BEST} --config runs/version_0/config.yaml").splitlines()}
    predicted = pd.read_csv(io.StringIO(zoo(f"predict {BEST}")), dtype={"prediction": str})
    assert ((predicted["007"] >= threshold) == (predicted.prediction == "007")).all()

    assert lines[2] in zoo("fit --ckpt_path runs/version_0/last.ckpt")
    again = zoo("""fit --ckpt_path runs/version_0/last.ckpt --costs '{"007": 0.001}'""")
    assert "nothing more was trained" in again
    assert load_model("runs/version_2/best.ckpt").schema.target.threshold > threshold
    assert "'paid' is predicted from a probability of 0.3" in zoo(
        "fit --ckpt_path runs/version_2/last.ckpt --threshold 0.3 --positive paid"
    )
    assert "no effect" in zoo.error(f"predict {BEST} --threshold 0.2")
    assert "for numbers" in zoo.error(f"predict {BEST} --interval 0.9")


def test_a_threshold_that_cannot_work_is_refused_before_training(zoo):
    assert "is a number" in zoo.error(f"{FIT} --data.target income --threshold f1")
    assert "val_fraction" in zoo.error(f"{FIT} --data.target status --threshold f1 --data.val_fraction 0")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "more",
    ["", "--trainer.callbacks+=EarlyStopping --EarlyStopping.monitor val_loss --EarlyStopping.min_delta 9"],
)
def test_a_regression_run_has_intervals(zoo, more):
    stopping = "--EarlyStopping.patience 1 --trainer.max_epochs 5" if more else ""
    assert "90% intervals cover" in zoo(f"{FIT} --data.target income {more} {stopping}")
    predicted = pd.read_csv(io.StringIO(zoo(f"predict {BEST} --interval 0.8 --keep income")))
    assert [*predicted] == ["prediction", "lower", "upper", "income"]
    ends = load_model("runs/version_0/best.ckpt").predict_interval(pd.read_csv("loans.csv"), 0.8)
    assert predicted[["lower", "upper"]].to_numpy() == pytest.approx(ends)
    assert predicted.income.between(predicted.lower, predicted.upper).mean() > 0.6
    assert "held-out rows" in zoo.error(f"predict {BEST} --interval 0.999")
