"""How a default fit's time and memory grow with the rows of a table, and with its categories.

    python -m benchmarks.growth_with_size --data-dir DIR --table flights --factor 10

Each model fits a share of the table, then `--factor` times as many rows, then the same share with `--factor` times
as many categories. To get more rows than the table has, they are drawn again with a little noise on their numbers.
Times are CPU seconds on one thread. Memory is what a fit adds to a fresh process's peak (Linux).
"""

import argparse
import multiprocessing
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.common import cpu_seconds, print_table
from benchmarks.reading import memory_mb
from benchmarks.suite import MODELS, estimator_for, warm_up

_JITTER_SDS = 0.01


def resized(table: pd.DataFrame, share: float) -> pd.DataFrame:
    """`share` times the rows. If that is more than there are, their numbers move a little, so that none is a copy."""
    rows = table.sample(frac=share, replace=share > 1, random_state=0, ignore_index=True)
    if share > 1:
        numbers = rows.iloc[:, :-1].select_dtypes("number")
        rows[numbers.columns] = numbers + np.random.default_rng(0).normal(
            0, _JITTER_SDS * numbers.std(), numbers.shape
        )
    return rows


def with_more_categories(table: pd.DataFrame, factor: int) -> pd.DataFrame:
    """Each category is split at random into `factor`. Dates and the target stay."""
    rng, text = np.random.default_rng(0), table.iloc[:, :-1].select_dtypes(exclude="number")
    return table.assign(
        **{
            str(name): cells + "/" + rng.integers(factor, size=len(cells)).astype(str)
            for name, cells in text.items()
            if not cells.dropna().astype(str).str.match(r"\d{4}-\d\d-\d\d").all()
        }
    )


def measure(path: Path, model: str, share: float, split_into: int) -> tuple[int, float, float]:
    """The rows, the seconds and the megabytes of one fit."""
    X = resized(pd.read_csv(path, keep_default_na=False, na_values=[""]), share)
    X = with_more_categories(X, split_into) if split_into > 1 else X
    y = X.pop(X.columns[-1]).to_numpy()
    warm_up(model)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of reading the file
    before = memory_mb("VmRSS")
    seconds = cpu_seconds(partial(estimator_for(model, y.dtype.kind in "if", 0).fit, X, y))
    return len(X), seconds, memory_mb("VmHWM") - before


def fits(options: Any) -> Iterator[list[str]]:
    path, share, factor = options.data_dir / f"{options.table}.csv.gz", options.share, options.factor
    cases = {"as it is": (share, 1), "more rows": (share * factor, 1), "more categories": (share, factor)}
    for model in options.models:
        first = None
        for name, case in cases.items():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                rows, seconds, memory = pool.apply(measure, (path, model, *case))
            first = first or (seconds, memory)
            ratios = f"{seconds / first[0]:.1f}", f"{memory / first[1]:.1f}"
            yield [model, name, f"{rows:,}", f"{seconds:.1f}", f"{memory:.0f}", *ratios]


def table_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--data-dir", type=Path, required=True, help="holds TABLE.csv.gz, with the target last"
    )
    parser.add_argument("--table", default="flights")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["gal_ensemble", "soft_forest"])
    return parser


def main() -> None:
    parser = table_parser(__doc__)
    parser.add_argument("--factor", type=int, default=10)
    parser.add_argument("--share", type=float, default=1.0, help="of the table's rows, to start from")
    header = ["model", "table", "rows", "seconds", "MB", "times the seconds", "times the MB"]
    print_table(header, fits(parser.parse_args()))


if __name__ == "__main__":
    main()
