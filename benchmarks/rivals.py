"""Default CatBoost and LightGBM, on a table as it was read: text as categories, and a date as four numbers."""

from typing import Any

import pandas as pd
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer

from benchmarks.common import lightgbm

RIVALS = ("catboost", "lightgbm")


def rival(name: str, X: pd.DataFrame, regression: bool, seed: int) -> Pipeline:
    """An estimator of the rows that `with_dates_as_numbers` gives."""
    text = [*X.select_dtypes(exclude="number")]
    if name == "lightgbm":
        types = {column: pd.CategoricalDtype(X[column].dropna().unique()) for column in text}

        def as_categories(rows: Any) -> Any:
            known = {
                column: rows[column].where(rows[column].isin(types[column].categories)) for column in text
            }
            return rows.assign(**known).astype(types).set_axis(range(rows.shape[1]), axis=1)

        return make_pipeline(
            FunctionTransformer(as_categories), lightgbm(regression).set_params(random_state=seed)
        )

    from catboost import CatBoostClassifier, CatBoostRegressor

    model = (CatBoostRegressor if regression else CatBoostClassifier)(
        cat_features=text, random_seed=seed, thread_count=1, verbose=False, allow_writing_files=False
    )
    gaps_as_text = FunctionTransformer(
        lambda rows: rows.astype(dict.fromkeys(text, object)).fillna(dict.fromkeys(text, ""))
    )
    return Pipeline([("gaps", gaps_as_text), ("model", model)])


def with_dates_as_numbers(X: pd.DataFrame) -> pd.DataFrame:
    """Each column of ISO dates becomes its days, weekday, day of the year and hour."""
    for name in X.select_dtypes(exclude="number"):
        if X[name].dropna().drop_duplicates().astype(str).str.match(r"\d{4}-\d\d-\d\d").all():
            date = pd.to_datetime(X[name], format="ISO8601")
            parts = {
                "days": (date - date.min()) / pd.Timedelta(days=1),
                "weekday": date.dt.weekday,
                "day of year": date.dt.dayofyear,
                "hour": date.dt.hour,
            }
            X = X.drop(columns=name).assign(**{f"{name} {part}": values for part, values in parts.items()})
    return X
