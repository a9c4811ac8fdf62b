"""How an estimator takes X and y, and the zoo's preprocessing as a transformer.

scikit-learn's `check_array` swaps the process's warning filters, which is not safe under threads, and turns nullable
labels into floats. It is called only on bad input, for the error that scikit-learn's users expect.
"""

from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from zoo.datamodules import Encoder, Raw, as_labels, as_raw, has_label
from zoo.datamodules.encoding.target import declares_classes


class TableEstimator(BaseEstimator):  # type: ignore[misc]
    """The base of the estimators that take any table: sparse, with text, or with missing cells."""

    #: The attribute that only a finished fit sets.
    _fitted_attribute: ClassVar[str]

    def _training_rows(self, X: Any) -> Raw:
        """Starts a fit. It records the number of columns, and their names if all are text."""
        # A failed fit must not leave the last model with new column names.
        for name in (self._fitted_attribute, "feature_names_in_"):
            self.__dict__.pop(name, None)
        rows = _checked_rows(X)
        self.n_features_in_ = rows.shape[1]
        if not isinstance(rows, np.ndarray) and all(isinstance(name, str) for name in rows.columns):
            self.feature_names_in_ = np.array(rows.columns, object)
        return rows

    def _prediction_rows(self, X: Any) -> Raw:
        """A frame passes unchecked: the encoder finds its columns, in any order, and names those that are missing."""
        if not self.__sklearn_is_fitted__():  # `check_is_fitted` alone would slow down a single row
            check_is_fitted(self)
        rows = _checked_rows(X)
        if isinstance(rows, np.ndarray) and (
            rows.shape[1] != self.n_features_in_ or hasattr(self, "feature_names_in_")
        ):
            validate_data(self, rows, reset=False, skip_check_array=True)
        return rows

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, self._fitted_attribute)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        return tags


class TableEncoder(TransformerMixin, TableEstimator):  # type: ignore[misc]
    """Gives any estimator the zoo's features: scaled, with no text and no missing cell.

    It does not read `y`, so it derives no target statistics and no parts of dates.

    Args:
        encoder_options: The columns to `ignore`, or to take as `categorical` or `numeric`: a list of names each.

    Example:
        >>> import pandas as pd
        >>> table = pd.DataFrame({"age": [31, 45, 27, 52] * 5, "colour": ["red", "blue"] * 10})
        >>> encoder = TableEncoder().fit(table)
        >>> sorted(encoder.get_feature_names_out())
        ['age', 'colour=blue', 'colour=red']
        >>> encoder.transform(table).shape
        (20, 3)
    """

    _fitted_attribute = "encoder_"

    def __init__(self, encoder_options: dict[str, Any] | None = None) -> None:
        self.encoder_options = encoder_options

    def fit(self, X: Any, y: Any = None) -> Self:
        self.encoder_ = Encoder.fit(self._training_rows(X), **self.encoder_options or {})
        return self

    def transform(self, X: Any) -> NDArray[np.float64]:
        rows = self._prediction_rows(X)
        return self.encoder_.transform(rows).double().numpy()

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[np.object_]:
        """The features' names. `input_features` names the columns of an array, and must equal those of a frame."""
        check_is_fitted(self)
        encoder, given = self.encoder_, self.encoder_.input_names
        if input_features is not None:
            given = OneToOneFeatureMixin.get_feature_names_out(self, input_features)  # checks them
        renamed = dict(zip(encoder.input_names, given, strict=True))
        features = (replace(each, column_name=str(renamed[each.column_name])) for each in encoder.features)
        return np.array([each.name for each in features], object)


def training_targets(y: Any, *, classes: bool) -> NDArray[Any]:
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    if np.asarray(y).ndim != 1:
        column_or_1d(y, warn=True)
    targets = as_labels(y)
    if not has_label(targets).all():
        raise ValueError("Input y contains NaN or None. Drop the rows that have no target.")
    if targets.dtype.kind in "fc" and not (np.isrealobj(targets) and np.isfinite(targets).all()):
        check_array(targets, ensure_2d=False, input_name="y")
    if classes and targets.dtype.kind == "f" and not declares_classes(y) and (targets % 1).any():
        raise ValueError(
            f"Unknown label type: y holds continuous values, such as {targets[targets % 1 != 0][0]}. "
            "Use a regressor, or give the classes as text."
        )
    return targets


def _checked_rows(X: Any) -> Raw:
    """`as_raw`, with scikit-learn's own errors."""
    try:
        rows = as_raw(X)
    except ValueError:
        check_array(X, dtype=None, ensure_all_finite=False)
        raise
    if isinstance(rows, np.ndarray) and (not rows.size or rows.dtype.kind == "c"):
        check_array(rows, dtype=None, ensure_all_finite=False)
    return rows
