"""What monotone constraints cost: each error with them, as a ratio to the model's own without, and to LightGBM's with.

    python -m benchmarks.monotone --data-dir DIR

DIR is the suite's folder, and splits and errors are those of `benchmarks.suite`. In the generated tables the truth is
monotone. In the real ones it is what a lender or a valuer would assume.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import suite
from benchmarks.common import print_table
from benchmarks.rivals import rival

RISING_PRICE = (
    "Gr_Liv_Area Total_Bsmt_SF First_Flr_SF Lot_Area Year_Built Year_Remod_Add Garage_Area Fireplaces"
)
REAL = {
    "credit": {"Seniority": 1, "Income": 1, "Assets": 1, "Debt": -1, "Amount": -1, "Expenses": -1},
    "house_prices": dict.fromkeys(RISING_PRICE.split(), 1),
}
GENERATED = {"x0": 1, "x1": -1, "x2": 1, "x3": 1}


def generated(n_rows: int, noise: float, classes: bool) -> tuple[pd.DataFrame, Any]:
    """A step, a saturating effect, a product of two rising columns, and a slope that a free column sets."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n_rows, 8)).T
    signal = (
        (x[0] > 0.5) - np.tanh(2 * x[1]) + np.exp((x[2] + x[3]) / 3) + x[0] * (x[4] > 0) + np.sin(2 * x[5])
    )
    y = signal + noise * rng.normal(size=n_rows)
    return pd.DataFrame(x.T).add_prefix("x"), np.where(y > np.median(y), "yes", "no") if classes else y


def tables(folder: Path) -> dict[str, tuple[pd.DataFrame, Any, dict[str, int]]]:
    return {
        "numbers, little noise": (*generated(10_000, 0.3, False), GENERATED),
        "numbers, much noise": (*generated(3000, 1.0, False), GENERATED),
        "classes": (*generated(6000, 1.0, True), GENERATED),
        **{name: (*suite.read_table(folder / f"{name}.csv.gz"), signs) for name, signs in REAL.items()},
    }


def error(split: suite.Split, model: str, signs: dict[str, int] | None) -> float:
    if model != "lightgbm":
        estimator = suite.estimator_for(model, split.regression, split.seed).set_params(monotonic_cst=signs)
    else:
        estimator = rival(model, split.X.iloc[split.train], split.regression, split.seed)
        estimator[-1].set_params(monotone_constraints=[(signs or {}).get(name, 0) for name in split.X])
    return split.measure(estimator, split.X)["error"]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--models", nargs="+", default=["gal_ensemble", "gal"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args, rows = parser.parse_args(argv), []
    for name, (X, y, signs) in tables(args.data_dir).items():
        splits = [suite.Split(X, y, seed) for seed in args.seeds]
        theirs, cells = sum(error(each, "lightgbm", signs) for each in splits), []
        for model in args.models:
            own, free = (sum(error(each, model, given) for each in splits) for given in (signs, None))
            cells.append(f"{own / free:.3f}, {own / theirs:.3f}")
        rows.append([name, *cells])
    print_table(["table", *args.models], rows)


if __name__ == "__main__":
    main()
