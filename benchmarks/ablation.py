"""What each tuned number of a model is worth: how much its error rises when that number is set to a plain value.

    python -m benchmarks.ablation --data-dir DIR --model gal --results FILE
    python -m benchmarks.ablation --data-dir DIR --model gal --results FILE --set "relevance._LARGEST_CHANGE=4"

Without `--set`, it tries the model's entries in `benchmarks.plain_values`. A setting names constants of `zoo.models`,
separated by semicolons. The tables come from four collections:

    suite     DIR/suite, by the protocol of `benchmarks.suite`
    six       the six built-in sets, by the same protocol
    public    DIR/bench, at most 6,000 rows of each, by the same protocol
    grid      the generated tables of `benchmarks.defaults`

All settings are tried at once, in a fold-over design. Each table and seed is fitted twice: with a random half of the
settings, and with the other half. Regressing the difference on the halves gives each setting's effect. That takes
several times as many pairs of fits as there are settings. One with a large effect adds noise to the others, so run
those again without it. With a single setting, this is a plain paired comparison.

A cell is an effect with its standard error: the rise in error, in time or in size, in percent, and on the grid the fall
in skill, in points. A number earns its place if its plain value is worse by two standard errors, or takes over 5%
longer. Many guard one kind of table, which a mean hides. After removing any, run `benchmarks.defaults` and the tests.
"""

import argparse
import ast
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import compress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from benchmarks import defaults, suite
from benchmarks.common import REGRESSION_SETS, SIX_SETS, load, print_table
from benchmarks.default_tables import TABLES
from benchmarks.plain_values import PLAIN_VALUES

COLLECTIONS = "suite", "six", "public", "grid"
MEASURES = ["error", "seconds", "size"]
COLUMNS = [*suite.FIT, "collection", *MEASURES, "failures"]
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


def effects(halves: NDArray[np.bool_], differences: pd.Series) -> list[str]:
    """Each setting's, by least squares. `halves` (pairs, settings) marks those that a pair's first fit had."""
    signs, (n_pairs, n_settings) = np.where(halves, 1.0, -1.0), halves.shape
    if n_pairs <= n_settings:
        return [""] * n_settings
    inverse = np.linalg.pinv(signs)
    found = inverse @ differences
    variance = np.square(differences - signs @ found).sum() / (n_pairs - n_settings)
    errors = np.sqrt(variance * np.square(inverse).sum(1))
    return [f"{100 * each:+.2f} ± {100 * error:.2f}" for each, error in zip(found, errors, strict=True)]


def print_effects(settings: Sequence[str], halves: NDArray[np.bool_], fits: pd.DataFrame) -> None:
    """`fits` has the two of each pair, one after the other."""
    first, second = (fits[start::2].reset_index() for start in (0, 1))
    real = (first["collection"] != "grid").to_numpy()
    ratios = np.log(first[MEASURES][real] / second[MEASURES][real])
    columns = {
        "real tables": effects(halves[real], ratios["error"].clip(*np.log(suite.RATIO_LIMITS))),
        "grid": effects(halves[~real], (first["error"] - second["error"])[~real]),
        "time": effects(halves[real], ratios["seconds"]),
        "size": effects(halves[real], ratios["size"]),
    }
    print_table(["setting", *columns], zip(settings, *columns.values(), strict=True))


def arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data-dir", type=Path, required=True, help="holds the folders suite and bench")
    parser.add_argument("--model", choices=[*suite.MODELS], required=True)
    parser.add_argument("--set", nargs="+", dest="settings", help="those to try")
    parser.add_argument("--collections", nargs="+", choices=COLLECTIONS, default=[*COLLECTIONS])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3, 4])
    parser.add_argument(
        "--results", type=Path, help="a CSV file that keeps the fits, so that a run continues"
    )
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = arguments(argv)
    settings, results = args.settings or PLAIN_VALUES[args.model], suite.Records(args.results, COLUMNS)
    suite.warm_up(args.model)
    tables = [(each, name) for each in args.collections for name in tables_of(each, args.data_dir)]
    halves, keys = [], []
    for seed in args.seeds:
        for collection, name in tables:
            halves.append(
                np.random.default_rng([seed, zlib.crc32(name.encode())]).random(len(settings)) < 0.5
            )
            for half in halves[-1], ~halves[-1]:
                setting = ";".join(compress(settings, half))
                keys.append((name, f"{args.model} {setting}".strip(), seed))
                if not results.has(*keys[-1]):
                    with constants_set(setting):
                        measured = fit(args.model, collection, name, seed, args.data_dir)
                    results.add(*keys[-1], collection=collection, **measured)
    print_effects(settings, np.array(halves), results.frame.set_index(suite.FIT).loc[keys])


if __name__ == "__main__":
    main()
