"""Checking what an estimator is given, by scikit-learn's conventions."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, check_random_state, column_or_1d, validate_data

from zoo.datamodules import Raw, as_labels, as_raw, has_label, is_numeric_array


def training_rows(estimator: BaseEstimator, X: Any) -> Raw:
    """Also records the number of columns and their names on `estimator`."""
    rows = _as_rows(X)
    validate_data(estimator, rows, skip_check_array=True)
    return rows


def prediction_rows(estimator: BaseEstimator, X: Any) -> Raw:
    named = hasattr(estimator, "feature_names_in_")
    # scikit-learn's checks cost more than predicting a row does.
    if not named and is_numeric_array(X) and X.shape[1:] == (estimator.n_features_in_,) and len(X):
        return X
    rows = _as_rows(X)
    # The encoder finds named columns itself, in any order, and reports those that are missing.
    if not named or isinstance(rows, np.ndarray):
        validate_data(estimator, rows, reset=False, skip_check_array=True)
    return rows


def training_targets(y: Any, *, classes: bool) -> NDArray[Any]:
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    # A list goes its own way, since numpy would turn mixed labels into text.
    targets = as_labels(y if isinstance(y, list | tuple) and np.ndim(y) == 1 else column_or_1d(y, warn=True))
    if not has_label(targets).all():
        raise ValueError("Input y contains NaN or None. Drop the rows that have no target.")
    if targets.dtype.kind == "f":
        check_array(targets, ensure_2d=False, input_name="y")
        if classes and (targets % 1).any():
            raise ValueError(
                f"Unknown label type: y holds continuous values, such as {targets[targets % 1 != 0][0]}. "
                "Use a regressor, or give the classes as text."
            )
    return targets


def seed_from(random_state: Any) -> int:
    """None draws a fresh seed without touching numpy's global generator."""
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**32))
    generator = check_random_state(random_state)
    return int(random_state if isinstance(random_state, int | np.integer) else generator.randint(2**31))


def _as_rows(X: Any) -> Raw:
    if hasattr(X, "columns") or hasattr(X, "to_pandas"):
        return as_raw(X)
    if isinstance(X, list | tuple) and np.asarray(X).dtype.kind == "U":
        X = np.array(X, dtype=object)  # keeps the numbers and NaNs that stand beside text
    return as_raw(check_array(X, dtype=None, accept_sparse="csr", ensure_all_finite=False))
