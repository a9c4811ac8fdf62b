"""The CPU time to predict a frame of the suite, divided by default LightGBM's.

    python -m benchmarks.predicting --data-dir DIR

A cell has the ratio for 100,000 rows, drawn again from the test rows, and that for one row. Ours read the frame as it
is. LightGBM's text is made categories, and its dates numbers, before the clock starts.
"""

import argparse
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.common import cpu_seconds, print_table
from benchmarks.rivals import rival, with_dates_as_numbers
from benchmarks.suite import MODELS, Split, estimator_for, read_table
from zoo.datamodules import DataWarning

TABLES = "births", "credit", "deliveries", "hotel_rates", "house_prices", "storms", "wages"
ROWS = 100_000


def seconds(model: Any, rows: pd.DataFrame) -> Any:
    many, one = partial(model.predict, rows), partial(model.predict, rows[:1])
    return np.array([cpu_seconds(many, repeats=2), cpu_seconds(one, repeats=30)])


def ratios(path: Path, models: list[str]) -> list[str]:
    split = Split(*read_table(path), seed=0)
    asked, y = np.random.default_rng(0).choice(split.test, ROWS), split.y[split.train]
    numbers = with_dates_as_numbers(split.X)
    lightgbm = rival("lightgbm", numbers.iloc[split.train], split.regression, 0).fit(
        numbers.iloc[split.train], y
    )
    theirs = seconds(lightgbm[-1], lightgbm[0].transform(numbers.iloc[asked]))
    fitted = (estimator_for(model, split.regression, 0).fit(split.X.iloc[split.train], y) for model in models)
    return ["{:.2f}, {:.2f}".format(*seconds(each, split.X.iloc[asked]) / theirs) for each in fitted]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data-dir", type=Path, required=True, help="holds NAME.csv.gz for each table")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--tables", nargs="+", default=TABLES)
    args = parser.parse_args()
    warnings.simplefilter("ignore", DataWarning)
    rows = ([table, *ratios(args.data_dir / f"{table}.csv.gz", args.models)] for table in args.tables)
    print_table(["table", *args.models], rows)


if __name__ == "__main__":
    main()
