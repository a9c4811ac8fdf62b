"""The hierarchical mixture of experts as estimators."""

from typing import Any, cast

from sklearn.utils.validation import check_is_fitted

from zoo.estimators.base import ZooClassifier, ZooRegressor, default_of, parameters
from zoo.estimators.growing import DeepeningEstimator
from zoo.models.mixture import HierarchicalMixtureOfExperts
from zoo.models.mixture.hard_router import HardRouter


@parameters
class _Mixture(DeepeningEstimator):
    depth: int = default_of(HierarchicalMixtureOfExperts, "depth")
    expert_hidden: int = default_of(HierarchicalMixtureOfExperts, "expert_hidden")
    gate_hidden: int = default_of(HierarchicalMixtureOfExperts, "gate_hidden")
    dropout: float = default_of(HierarchicalMixtureOfExperts, "dropout")

    _model = HierarchicalMixtureOfExperts

    def to_hard_router(self, X: Any = None) -> HardRouter:
        """A copy that asks one expert a row, with its `agreement` with this model on the rows `X`."""
        check_is_fitted(self)
        return cast(HierarchicalMixtureOfExperts, self.module_).to_hard_router(X)


@parameters
class MixtureOfExpertsClassifier(ZooClassifier, _Mixture):
    """A `HierarchicalMixtureOfExperts` under `TreeDeepening` and `Pruning`, whose arguments it takes."""


@parameters
class MixtureOfExpertsRegressor(ZooRegressor, _Mixture):
    """A `HierarchicalMixtureOfExperts` under `TreeDeepening` and `Pruning`, whose arguments it takes."""
