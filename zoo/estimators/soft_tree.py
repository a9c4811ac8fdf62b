"""The soft decision tree as estimators."""

from zoo.estimators.base import ZooClassifier, ZooRegressor, default_of, parameters
from zoo.estimators.growing import DeepeningEstimator
from zoo.models.soft_tree import SoftDecisionTree


@parameters
class _SoftTree(DeepeningEstimator):
    depth: int = default_of(SoftDecisionTree, "depth")
    balance: float = default_of(SoftDecisionTree, "balance")

    _model = SoftDecisionTree


@parameters
class SoftTreeClassifier(ZooClassifier, _SoftTree):
    """A `SoftDecisionTree` under `TreeDeepening` and `Pruning`, whose arguments it takes."""


@parameters
class SoftTreeRegressor(ZooRegressor, _SoftTree):
    """A `SoftDecisionTree` under `TreeDeepening` and `Pruning`, whose arguments it takes."""
