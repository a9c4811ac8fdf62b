"""The soft forest as estimators."""

from zoo.estimators.base import ZooClassifier, ZooRegressor, default_of, parameters
from zoo.estimators.growing import DeepeningEstimator
from zoo.models.forest import SoftForest


@parameters
class _SoftForest(DeepeningEstimator):
    n_trees: int = default_of(SoftForest, "n_trees")
    depth: int = default_of(SoftForest, "depth")
    bins: int | None = default_of(SoftForest, "bins")
    dropout: float | None = default_of(SoftForest, "dropout")

    _model = SoftForest


@parameters
class SoftForestClassifier(ZooClassifier, _SoftForest):
    """A `SoftForest` under `TreeDeepening` and `Pruning`, whose arguments it takes."""


@parameters
class SoftForestRegressor(ZooRegressor, _SoftForest):
    """A `SoftForest` under `TreeDeepening` and `Pruning`, whose arguments it takes."""
