"""What a second thread gains a default fit, and that it costs nothing under joblib. Run it on an idle machine.

    python -m benchmarks.threads --data-dir DIR --table flights --rows 20000 100000

Times are wall time. Under joblib, two workers fit at once: as they come, and each held to one thread.
"""

import argparse
import os
import time
from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch
from joblib import Parallel, delayed

from benchmarks.common import print_table
from benchmarks.growth_with_size import table_parser
from benchmarks.suite import estimator_for, warm_up


def fit_seconds(model: str, table: pd.DataFrame, threads: int | None) -> float:
    warm_up(model)
    X, y, before = table.iloc[:, :-1], table.iloc[:, -1].to_numpy(), torch.get_num_threads()
    torch.set_num_threads(threads or before)
    start = time.perf_counter()
    estimator_for(model, y.dtype.kind in "if", 0).fit(X, y)
    seconds = time.perf_counter() - start
    torch.set_num_threads(before)
    return seconds


def timings(options: Any) -> Iterator[list[str]]:
    whole = pd.read_csv(options.data_dir / f"{options.table}.csv.gz", keep_default_na=False, na_values=[""])
    for model in options.models:
        for n_rows in options.rows:
            table = whole.sample(min(n_rows, len(whole)), random_state=0)
            one, two = (fit_seconds(model, table, threads) for threads in (1, 2))
            cells = [model, f"{len(table):,}", f"{one:.1f}", f"{two:.1f}", f"{one / two:.2f}"]
            if options.joblib:
                free, held = (
                    max(Parallel(2)([delayed(fit_seconds)(model, table, threads)] * 2))
                    for threads in (None, 1)
                )
                cells += [f"{free:.1f}", f"{held:.1f}"]
            yield cells


def main() -> None:
    parser = table_parser(__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[20_000, 100_000])
    parser.add_argument("--joblib", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    os.environ.pop("OMP_NUM_THREADS", None)  # joblib's workers would obey it
    header = ["model", "rows", "one thread", "two", "gain"]
    print_table(header + ["under joblib", "held to one thread"] * options.joblib, timings(options))


if __name__ == "__main__":
    main()
