"""Tables of entities, each with behaviour of its own: the error as a ratio to the better of CatBoost's and LightGBM's.

    python -m benchmarks.panels --data-dir DIR --models gal_ensemble gal --results FILE

DIR holds the folders files, suite and future. Splits and errors are those of `benchmarks.suite`, so the held-out rows
are drawn at random, and are of entities that training has seen.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import suite
from benchmarks.common import print_table
from benchmarks.large_tables import Table, entities
from benchmarks.rivals import RIVALS


def named(prefix: str, codes: Any) -> list[str]:
    return [f"{prefix} {code}" for code in codes]


def stores(n_rows: int = 20_000, slope_sd: float = 1.0) -> Table:
    """200 stores, each with a level and a price slope. The best R² is 0.95."""
    rng = np.random.default_rng(0)
    store, price = rng.integers(200, size=n_rows), rng.normal(size=n_rows)
    signal = rng.normal(size=200)[store] + slope_sd * rng.normal(size=200)[store] * price
    X = pd.DataFrame({"store": named("store", store), "price": price, "other": rng.normal(size=n_rows)})
    return X, signal + rng.normal(size=n_rows) * signal.std() * (0.05 / 0.95) ** 0.5


def shops_of_classes(n_rows: int = 6000) -> Table:
    """Each of 200 shops fixes one of 40 classes, but for a tenth of its rows."""
    rng = np.random.default_rng(0)
    shop = rng.integers(200, size=n_rows)
    labels = np.where(rng.random(n_rows) < 0.9, shop % 40, rng.integers(40, size=n_rows))
    return pd.DataFrame({"shop": named("shop", shop), "x": rng.normal(size=n_rows)}), np.array(
        named("c", labels)
    )


def patients(n_rows: int = 6000) -> Table:
    """1,000 patients of very uneven attendance, each with a level and a response to the dose, under heavy noise."""
    rng = np.random.default_rng(0)
    attendance = rng.lognormal(size=1000)
    patient, x = rng.choice(1000, n_rows, p=attendance / attendance.sum()), rng.normal(size=(n_rows, 4))
    signal = (
        rng.normal(size=1000)[patient]
        + (1 + 0.5 * rng.normal(size=1000)[patient]) * x[:, 0]
        + np.sin(2 * x[:, 1])
    )
    return pd.DataFrame(x).add_prefix("x").assign(patient=named("patient", patient)), signal + rng.normal(
        size=n_rows
    )


def gapminder(folder: Path, target: str) -> Table:
    X = pd.read_csv(folder / "files" / "gapminder.tsv", sep="\t")
    return X[["country", "year"]], X[target].to_numpy() if target == "lifeExp" else np.log(
        X[target].to_numpy()
    )


GENERATED: dict[str, Callable[[], Table]] = {
    "stores": stores,
    "shops_and_products": lambda: entities(60_000),
    "shops_of_classes": shops_of_classes,
    "patients": patients,
}
REAL: dict[str, Callable[[Path], Table]] = {
    "life_expectancy": lambda folder: gapminder(folder, "lifeExp"),
    "log_gdp": lambda folder: gapminder(folder, "gdpPercap"),
    "lecture_ratings": lambda folder: suite.read_table(folder / "suite" / "lecture_ratings.csv.gz"),
    **{
        name: lambda folder, name=name: suite.read_table(folder / "future" / f"{name}.csv.gz")
        for name in ("employment", "home_sales", "state_births")
    },
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--models", nargs="+", default=["gal_ensemble", "gal", "hme", "soft_forest"])
    parser.add_argument("--tables", nargs="+", choices=[*GENERATED, *REAL], default=[*GENERATED, *REAL])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument(
        "--results", type=Path, help="a CSV file that keeps the fits, so that a run continues"
    )
    args = parser.parse_args(argv)
    results = suite.Records(args.results, suite.RIVAL_COLUMNS)
    for name in args.tables:
        table = GENERATED[name]() if name in GENERATED else REAL[name](args.data_dir)
        for seed in args.seeds:
            split = suite.Split(*table, seed)
            for model in (each for each in (*RIVALS, *args.models) if not results.has(name, each, seed)):
                if model in RIVALS:
                    results.add(name, model, seed, **split.measure_rival(model))
                else:
                    estimator = suite.estimator_for(model, split.regression, seed)
                    results.add(name, model, seed, **split.measure(estimator, split.X))
    fits = results.frame[results.frame["seed"].isin(args.seeds)]
    errors = fits.pivot_table("error", "table", "model").loc[args.tables]
    better = errors[[*RIVALS]].min(axis=1)
    print_table(
        ["table", "the better rival", *args.models],
        (
            [name, f"{best:.4g}", *(f"{errors.at[name, each] / best:.2f}" for each in args.models)]
            for name, best in better.items()
        ),
    )


if __name__ == "__main__":
    main()
