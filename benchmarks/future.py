"""Errors and interval coverage on the latest dates of a table, after training on the earlier ones.

    python -m benchmarks.future --data-dir DIR

Each table has the date first, then any columns that name an entity, and the target last. The model trains on the
earliest 85% of the distinct dates. Its RMSE is divided by that of repeating last season: the same entity's value at
the nearest date a whole number of periods before. "held" is the same model with no forecast, which holds its level.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

import zoo.estimators
from benchmarks.common import argument_parser, load, print_table

PERIODS = {"state_births": 364, "bank_calls": 7}  # in days, and 365 for any other table
SETS = ("employment", "home_sales", "state_births", "passengers", "bank_calls", "temperatures")
TRAINING_SHARE = 0.85


def last_season(rows: pd.DataFrame, y: NDArray, later: NDArray, period: int) -> NDArray:
    date, *entity = rows.columns
    days = (rows[date] - rows[date].min()) / pd.Timedelta(days=1)
    back = np.ceil((days - days[~later].max()) / period).clip(0) * period
    table = rows[entity].assign(day=days - back, y=y).sort_values("day")
    asked = table[later[table.index]]
    found = pd.merge_asof(
        asked.drop(columns="y"), table[~later[table.index]], on="day", by=entity or None, direction="nearest"
    )
    return found.y.fillna(y[~later].mean()).set_axis(asked.index).sort_index().to_numpy()


def measure(model: str, rows: pd.DataFrame, y: NDArray, period: int, seed: int) -> list[float]:
    """Last season's RMSE, the model's as a share of that when held and when continued, and its 90% coverage."""
    dates = rows.iloc[:, 0]
    later = (dates >= np.unique(dates)[int(TRAINING_SHARE * dates.nunique())]).to_numpy()
    fitted = getattr(zoo.estimators, model)(intervals=True, random_state=seed).fit(rows[~later], y[~later])
    answers = [last_season(rows, y, later, period), fitted.predict(rows[later])]
    low, high = fitted.predict_interval(rows[later]).T
    fitted.module_.schema = replace(fitted.module_.schema, future=None)
    answers.append(fitted.predict(rows[later]))
    naive, continued, held = (np.sqrt(np.mean((each - y[later]) ** 2)) for each in answers)
    return [naive, held / naive, continued / naive, np.mean((low <= y[later]) & (y[later] <= high))]


def main() -> None:
    parser = argument_parser(__doc__, SETS)
    parser.add_argument("--model", default="GALEnsembleRegressor", help="one of zoo.estimators")
    args, results = parser.parse_args(), {}
    for name in args.sets:
        rows, y = load(name, args.data_dir)
        rows[rows.columns[0]] = pd.to_datetime(rows.iloc[:, 0].astype(str))
        runs = [measure(args.model, rows, y, PERIODS.get(name, 365), seed) for seed in args.seeds]
        results[name] = np.mean(runs, 0)
    table = np.array([*results.values()])
    results["mean error, median coverage"] = [np.nan, *table[:, 1:3].mean(0), np.median(table[:, 3])]
    print_table(
        ["table", "last season's RMSE", "held", "continued", "90% intervals cover"],
        (
            [name, f"{naive:.4g}".replace("nan", ""), f"{held:.2f}", f"{continued:.2f}", f"{covered:.0%}"]
            for name, (naive, held, continued, covered) in results.items()
        ),
    )


if __name__ == "__main__":
    main()
