"""Default fits on large tables, beside LightGBM: error, time and memory, and the error that a deadline leaves.

    python -m benchmarks.large sizes --tables entities numbers noisy --rows 300000 3000000
    python -m benchmarks.large deadlines --data-dir DIR --tables flights --plot docs/images/deadlines.png

The tables are those of `benchmarks.large_tables`, tested on 100,000 more rows, or any of the suite's, split as it is
with seed 0. Errors are the suite's. A fit has one thread, and its memory is what it adds to a fresh process's peak.
Under a deadline the time is wall time. The rivals have none, so they get ever more trees instead.
"""

import argparse
import multiprocessing
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from benchmarks import suite
from benchmarks.common import print_table
from benchmarks.large_tables import TABLES
from benchmarks.reading import memory_mb
from benchmarks.rivals import RIVALS, rival, with_dates_as_numbers

TEST_ROWS = 100_000
TREES = {"lightgbm": (30, 100, 300, 1000), "catboost": (10, 30, 100, 300)}


def split_of(name: str, n_rows: int, data_dir: Path | None) -> suite.Split:
    if name not in TABLES:
        if data_dir is None:
            raise SystemExit(f"{name} is not generated: give a --data-dir that holds {name}.csv.gz.")
        return suite.Split(*suite.read_table(data_dir / f"{name}.csv.gz"), seed=0)
    split = suite.Split(*TABLES[name](n_rows + TEST_ROWS), seed=0)
    split.train, split.test = slice(n_rows), slice(n_rows, None)
    return split


def measure(split: suite.Split, model: str, **options: Any) -> tuple[float, float, float]:
    """The error, and the fit's seconds and megabytes."""
    X = with_dates_as_numbers(split.X) if model in RIVALS else split.X
    rows, labels = X.iloc[split.train], split.y[split.train]
    if model in RIVALS:
        estimator = rival(model, rows, split.regression, seed=0)
        estimator[-1].set_params(**options)
    else:
        suite.warm_up(model)
        estimator = suite.estimator_for(model, split.regression, seed=0).set_params(**options)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of making the table
    clock = time.monotonic if options else time.process_time
    with suite.one_thread():
        memory, start = memory_mb("VmRSS"), clock()
        estimator.fit(rows, labels)
        seconds, memory = clock() - start, memory_mb("VmHWM") - memory
        return split.error_and_loss(estimator, X)[0], seconds, memory


def measure_alone(name: str, n_rows: int, data_dir: Path | None, model: str) -> tuple[float, float, float]:
    return measure(split_of(name, n_rows, data_dir), model)


def sizes(args: argparse.Namespace) -> Iterator[list[str]]:
    for name in args.tables:
        for n_rows in args.rows if name in TABLES else [0]:
            for model in args.models:
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    error, seconds, memory = pool.apply(measure_alone, (name, n_rows, args.data_dir, model))
                yield [
                    name,
                    f"{n_rows:,}" * bool(n_rows),
                    model,
                    f"{error:.4f}",
                    f"{seconds:.1f}",
                    f"{memory:.0f}",
                ]


def deadlines(args: argparse.Namespace) -> Iterator[list[str]]:
    split, points = split_of(args.tables[0], args.rows[0], args.data_dir), []
    for model in args.models:
        option, limits = ("n_estimators", TREES[model]) if model in RIVALS else ("max_time", args.seconds)
        for limit in limits:
            error, seconds, _ = measure(split, model, **{option: limit})
            points.append((suite.LABELS[model], seconds, error))
            yield [model, f"{option}={limit:g}", f"{error:.4f}", f"{seconds:.1f}"]
    if args.plot:
        error = "RMSE" if split.regression else "1 − AUC" if len(np.unique(split.y)) == 2 else "log loss"
        plot(points, f"{error} on {args.tables[0]}", args.plot)


def plot(points: list[tuple[str, float, float]], error: str, path: Path) -> None:
    axes = Figure(figsize=(6, 3.5), layout="constrained").add_subplot(xscale="log")
    for label, own in pd.DataFrame(points).groupby(0, sort=False):
        axes.plot(own[1], own[2], "o-", label=label)
    axes.set(xlabel="Seconds on one thread", ylabel=error)
    axes.xaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_locator=NullLocator()
    )
    axes.legend()
    axes.figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", choices=["sizes", "deadlines"])
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--tables", nargs="+", default=[*TABLES])
    parser.add_argument("--rows", nargs="+", type=int, default=[300_000, 3_000_000])
    parser.add_argument("--models", nargs="+", default=["lightgbm", "gal_ensemble"])
    parser.add_argument("--seconds", nargs="+", type=float, default=[3, 5, 10, 20])
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    if args.study == "sizes":
        print_table(["table", "rows", "model", "error", "CPU seconds", "MB"], sizes(args))
    else:
        print_table(["model", "limit", "error", "seconds"], deadlines(args))


if __name__ == "__main__":
    main()
