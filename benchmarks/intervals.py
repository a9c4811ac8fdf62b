"""90% intervals on the suite's regression tables, beside conformalised LightGBM quantiles.

    python -m benchmarks.intervals --data-dir DIR --models gal gal_ensemble

The splits are those of `benchmarks.suite`. The rival is conformalised quantile regression (Romano, Patterson and
Candès, 2019): default LightGBM for the 5% and 95% quantiles, widened or narrowed on the share of the training rows
that our estimators hold out. Its ends are held at zero where ours are. "worst tenth" is the lowest coverage among ten
equal groups of the test rows, in the order of each method's own predictions, which for the rival are the intervals'
middles. "time" is what the intervals add, as a share of the fit's CPU time.
"""

import argparse
import math
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from sklearn.model_selection import train_test_split

from benchmarks.common import print_table
from benchmarks.rivals import rival, with_dates_as_numbers
from benchmarks.suite import Split, estimator_for, read_table, warm_up
from zoo.decisions import fit_intervals
from zoo.evaluation.cross_validation import one_thread

COVERAGE = 0.9
TABLES = ("births", "deliveries", "diamonds", "hotel_rates", "house_prices", "lecture_ratings", "wages")


def judged(ends: Any, predicted: Any, truth: Any) -> tuple[float, float, float]:
    """The coverage, that of the worst tenth, and the mean width."""
    covered = (ends[:, 0] <= truth) & (truth <= ends[:, 1])
    tenths = np.array_split(covered[predicted.argsort(kind="stable")], 10)
    return covered.mean(), min(each.mean() for each in tenths), np.diff(ends).mean()


def conformalised_lightgbm(split: Split) -> tuple[float, float, float]:
    X, y, held_out = with_dates_as_numbers(split.X), split.y, estimator_for("gal", True, 0).val_fraction
    train, held = train_test_split(split.train, test_size=held_out, random_state=split.seed)
    models = [rival("lightgbm", X.iloc[train], True, split.seed) for _ in range(2)]
    for model, alpha in zip(models, ((1 - COVERAGE) / 2, (1 + COVERAGE) / 2), strict=True):
        model[-1].set_params(objective="quantile", alpha=alpha)
        model.fit(X.iloc[train], y[train])
    on_held, on_test = (
        np.column_stack([model.predict(X.iloc[rows]) for model in models]) for rows in (held, split.test)
    )
    misses = np.sort(np.maximum(on_held[:, 0] - y[held], y[held] - on_held[:, 1]))
    ends = on_test + misses[math.ceil((len(held) + 1) * COVERAGE) - 1] * np.array([-1, 1])
    ends = ends.clip(0) if y[train].min() >= 0 else ends
    return judged(ends, ends.mean(1), y[split.test])


def ours(model: str, split: Split) -> tuple[float, float, float, float]:
    """As `judged`, then the time."""
    estimator, seconds = estimator_for(model, True, split.seed).set_params(intervals=True), []

    def timed(*arguments: Any) -> None:
        seconds.append(time.process_time())
        fit_intervals(*arguments)
        seconds.append(time.process_time())

    start = time.process_time()
    with patch("zoo.decisions.steps.fit_intervals", timed):
        estimator.fit(split.X.iloc[split.train], split.y[split.train])
    rows = split.X.iloc[split.test]
    found = judged(estimator.predict_interval(rows, COVERAGE), estimator.predict(rows), split.y[split.test])
    return *found, (seconds[1] - seconds[0]) / (seconds[0] - start)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data-dir", type=Path, required=True, help="holds NAME.csv.gz for each table")
    parser.add_argument("--models", nargs="+", default=["gal"], help="presets")
    parser.add_argument("--tables", nargs="+", default=TABLES)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    rows = []
    with one_thread():
        for model in args.models:
            warm_up(model)
        for table in args.tables:
            split = Split(*read_table(args.data_dir / f"{table}.csv.gz"), args.seed)
            *shares, their_width = conformalised_lightgbm(split)
            rows.append(
                [table, "LightGBM", *(f"{each:.1%}" for each in shares), f"{their_width:.4g}", "1", ""]
            )
            for model in args.models:
                covered, worst, width, added = ours(model, split)
                widths = f"{width:.4g}", f"{width / their_width:.2f}"
                rows.append([table, model, f"{covered:.1%}", f"{worst:.1%}", *widths, f"{added:.0%}"])
    print_table(["table", "model", "coverage", "worst tenth", "width", "in LightGBM's", "time"], rows)


if __name__ == "__main__":
    main()
