"""The zoo's preprocessing as a scikit-learn transformer."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from zoo.datamodules import Encoder
from zoo.estimators.inputs import prediction_rows, training_rows


class TableEncoder(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Gives any estimator the features that the zoo's models see: scaled, with no text and no missing cell.

    Args:
        encoder_options: The columns to `ignore`, or to take as `categorical` or `numeric`: a list of names each.
    """

    def __init__(self, encoder_options: dict[str, Any] | None = None) -> None:
        self.encoder_options = encoder_options

    def fit(self, X: Any, y: Any = None) -> Self:
        self.encoder_ = Encoder.fit(training_rows(self, X), **self.encoder_options or {})
        return self

    def transform(self, X: Any) -> NDArray[np.float64]:
        check_is_fitted(self)
        return self.encoder_.transform(prediction_rows(self, X)).double().numpy()

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[np.object_]:
        return np.array(self.encoder_.feature_names, dtype=object)

    def __sklearn_tags__(self) -> Tags:
        return accepting_any_table(super().__sklearn_tags__())


def accepting_any_table(tags: Tags) -> Tags:
    tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
    return tags
