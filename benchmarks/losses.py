"""Each loss for a number, beside default LightGBM under the same loss.

    python -m benchmarks.losses --data-dir DIR --models gal gal_ensemble

The splits are those of `benchmarks.suite`. A cell is the model's loss on the test rows, and in brackets its fit's CPU
time, each divided by LightGBM's.
"""

import argparse
import time
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.metrics import mean_absolute_error, mean_pinball_loss, mean_squared_error, mean_tweedie_deviance

from benchmarks.common import print_table
from benchmarks.rivals import rival, with_dates_as_numbers
from benchmarks.suite import Split, estimator_for, read_table, warm_up
from zoo.evaluation.cross_validation import one_thread

# Our options, LightGBM's, and the measure.
LOSSES = {
    "squared": ({}, {"objective": "l2"}, mean_squared_error),
    "absolute": ({}, {"objective": "l1"}, mean_absolute_error),
    "quantile": (
        {"quantile": 0.9},
        {"objective": "quantile", "alpha": 0.9},
        partial(mean_pinball_loss, alpha=0.9),
    ),
    "poisson": ({}, {"objective": "poisson"}, partial(mean_tweedie_deviance, power=1)),
    "tweedie": ({}, {"objective": "tweedie"}, partial(mean_tweedie_deviance, power=1.5)),
}


def loss_and_seconds(estimator: Any, X: pd.DataFrame, split: Split, loss: str) -> tuple[float, float]:
    start = time.process_time()
    estimator.fit(X.iloc[split.train], split.y[split.train])
    seconds = time.process_time() - start
    return LOSSES[loss][2](split.y[split.test], estimator.predict(X.iloc[split.test])), seconds


def row(table: str, loss: str, args: argparse.Namespace) -> list[str]:
    split, (ours, theirs, _) = Split(*read_table(args.data_dir / f"{table}.csv.gz"), args.seed), LOSSES[loss]
    numbers = with_dates_as_numbers(split.X)
    lightgbm = rival("lightgbm", numbers.iloc[split.train], True, args.seed)
    lightgbm[-1].set_params(**theirs)
    their_loss, their_seconds = loss_and_seconds(lightgbm, numbers, split, loss)
    estimators = (
        estimator_for(model, True, args.seed).set_params(loss=loss, **ours) for model in args.models
    )
    found = (loss_and_seconds(each, split.X, split, loss) for each in estimators)
    cells = (f"{value / their_loss:.3f} ({seconds / their_seconds:.0f})" for value, seconds in found)
    return [table, loss, f"{their_loss:.5g}", *cells]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data-dir", type=Path, required=True, help="holds NAME.csv.gz for each table")
    parser.add_argument("--models", nargs="+", default=["gal"], help="presets")
    parser.add_argument("--tables", nargs="+", default=["wages", "diamonds", "births"])
    parser.add_argument("--losses", nargs="+", choices=LOSSES, default=[*LOSSES])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    with one_thread():
        for model in args.models:
            warm_up(model)
        rows = (row(table, loss, args) for table in args.tables for loss in args.losses)
        print_table(["table", "loss", "LightGBM", *args.models], rows)


if __name__ == "__main__":
    main()
