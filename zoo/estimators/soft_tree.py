"""The soft decision tree as estimators."""

from typing import Any, cast

from sklearn.utils.validation import check_is_fitted

from zoo.callbacks import Pruning
from zoo.estimators.base import ZooClassifier, ZooRegressor, default_of, parameters
from zoo.estimators.growing import DeepeningEstimator
from zoo.models.soft_tree import SoftDecisionTree
from zoo.models.soft_tree.hard_tree import HardTree


@parameters
class _SoftTree(DeepeningEstimator):
    depth: int = default_of(SoftDecisionTree, "depth")
    balance: float = default_of(SoftDecisionTree, "balance")
    max_features: int | None = default_of(Pruning, "max_features")

    _model = SoftDecisionTree

    def to_hard_tree(self, X: Any = None) -> HardTree:
        """A numpy tree that follows one path, with its `agreement` with this model on the rows `X`."""
        check_is_fitted(self)
        return cast(SoftDecisionTree, self.module_).to_hard_tree(X)


@parameters
class SoftTreeClassifier(ZooClassifier, _SoftTree):
    """A `SoftDecisionTree` under `TreeDeepening` and `Pruning`, whose arguments it takes."""


@parameters
class SoftTreeRegressor(ZooRegressor, _SoftTree):
    """A `SoftDecisionTree` under `TreeDeepening` and `Pruning`, whose arguments it takes."""
