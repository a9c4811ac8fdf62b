"""What each tuned number of a model is worth: its scores with that number set to a plain value.

    python -m benchmarks.ablation --data-dir DIR --model gal --results FILE
    python -m benchmarks.ablation --data-dir DIR --model gal --results FILE --set "relevance._LARGEST_CHANGE=4"

Without `--set`, it runs the model's entries in `benchmarks.plain_values`. A setting names constants of `zoo.models`,
separated by semicolons. To judge a change of the code, give the old code's results as `--baseline`.

Each setting is fitted on the same rows as the defaults, on four collections of tables:

    suite     DIR/suite, by the protocol of `benchmarks.suite`
    six       the six built-in sets, by the same protocol
    public    DIR/bench, at most 6,000 rows of each, by the same protocol
    grid      the generated tables of `benchmarks.defaults`

A cell is the mean rise in error, in percent, with its standard error. On the grid it is the fall in skill, in points.
A number earns its place if its plain value is worse by two standard errors in some collection, fails a demand of the
grid, or takes over 5% longer.
"""

import argparse
import ast
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd

from benchmarks import defaults, suite
from benchmarks.common import REGRESSION_SETS, SIX_SETS, load, print_table
from benchmarks.default_tables import TABLES
from benchmarks.plain_values import PLAIN_VALUES

COLLECTIONS = "suite", "six", "public", "grid"
COLUMNS = [*suite.FIT, "collection", "error", "seconds", "size", "failures"]
PUBLIC_ROWS = 6000
_FEWEST_OF_A_CLASS = 4  # a stratified split needs some on each side


def tables_of(collection: str, data_dir: Path) -> list[str]:
    if collection in ("six", "grid"):
        return [*(SIX_SETS if collection == "six" else TABLES)]
    paths = (data_dir / ("suite" if collection == "suite" else "bench")).glob("*.csv.gz")
    return sorted({path.name.removesuffix(".csv.gz") for path in paths} - {*suite.LARGE_TABLES})


@cache
def real_table(collection: str, name: str, data_dir: Path) -> tuple[pd.DataFrame, Any]:
    if collection == "six":
        X, y = load(name)
        return pd.DataFrame(X), y.astype(str)
    X, y = suite.read_table(data_dir / ("suite" if collection == "suite" else "bench") / f"{name}.csv.gz")
    if collection == "public":
        rows = np.sort(np.random.default_rng(0).permutation(len(y))[:PUBLIC_ROWS])
        if name in REGRESSION_SETS:
            return X.iloc[rows], y[rows]
        rows = rows[pd.Series(rows).groupby(y[rows]).transform("size") >= _FEWEST_OF_A_CLASS]
        return X.iloc[rows], y[rows].astype(str)
    return X, y


def fit(model: str, collection: str, name: str, seed: int, data_dir: Path) -> dict[str, Any]:
    if collection == "grid":
        result = defaults.try_defaults(model, TABLES[name], seed)
        return result | {"error": 1 - result["skill"]}
    split = suite.Split(*real_table(collection, name, data_dir), seed)
    estimator = suite.estimator_for(model, split.regression, seed)
    return split.measure(estimator, split.X) | {"size": estimator.size_}


@contextmanager
def constants_set(setting: str) -> Iterator[None]:
    with ExitStack() as stack:
        for name, _, value in (each.partition("=") for each in setting.split(";") if each):
            package = "zoo" if name.strip().startswith("callbacks.") else "zoo.models"
            stack.enter_context(patch(f"{package}.{name.strip()}", ast.literal_eval(value.strip())))
        yield


def comparison(own: pd.DataFrame, baseline: pd.DataFrame, collections: list[str]) -> Iterator[str]:
    """The cells of one setting: a change for each collection, the grid's failures, and the time on real tables."""
    pairs = own.merge(baseline, on=["table", "seed", "collection"], suffixes=("", " before"))
    for collection in collections:
        fits = pairs[pairs["collection"] == collection]
        if collection == "grid":
            changes = fits["error"] - fits["error before"]
        else:
            changes = np.log((fits["error"] / fits["error before"]).clip(*suite.RATIO_LIMITS))
        yield f"{100 * changes.mean():+.2f} ± {100 * changes.sem():.2f}"
    yield str((own["failures"].fillna("") != "").sum())
    real = pairs[pairs["collection"] != "grid"]
    yield f"{np.exp(np.log(real['seconds'] / real['seconds before']).mean()):.2f}"


def arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data-dir", type=Path, required=True, help="holds the folders suite and bench")
    parser.add_argument("--model", choices=[*suite.MODELS], required=True)
    parser.add_argument("--set", nargs="*", dest="settings", help="each is tried on its own")
    parser.add_argument("--collections", nargs="+", choices=COLLECTIONS, default=[*COLLECTIONS])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument(
        "--results", type=Path, help="a CSV file that keeps the fits, so that a run continues"
    )
    parser.add_argument(
        "--baseline", type=Path, help="the results of other code, whose defaults to compare with"
    )
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = arguments(argv)
    settings = ["", *(PLAIN_VALUES[args.model] if args.settings is None else args.settings)]
    results = suite.Records(args.results, COLUMNS)
    suite.warm_up(args.model)

    def fits_of(records: suite.Records, setting: str) -> pd.DataFrame:
        frame = records.frame
        return frame[(frame["model"] == f"{args.model} {setting}".strip()) & frame["seed"].isin(args.seeds)]

    tables = [(each, name) for each in args.collections for name in tables_of(each, args.data_dir)]
    # Settings take turns on each table, so that a change in the machine's speed affects them alike.
    for seed in args.seeds:
        for collection, name in tables:
            for setting in settings:
                if not results.has(name, label := f"{args.model} {setting}".strip(), seed):
                    with constants_set(setting):
                        measured = fit(args.model, collection, name, seed, args.data_dir)
                    results.add(name, label, seed, collection=collection, **measured)
    baseline = fits_of(suite.Records(args.baseline, COLUMNS) if args.baseline else results, "")
    print_table(
        ["setting", *args.collections, "failures", "time"],
        (
            [each or "defaults", *comparison(fits_of(results, each), baseline, args.collections)]
            for each in settings
        ),
    )


if __name__ == "__main__":
    main()
