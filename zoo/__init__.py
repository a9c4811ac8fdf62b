"""A PyTorch Lightning zoo of tabular models that find their own size."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zoo.models.ensemble import GALEnsemble as GALEnsemble
    from zoo.models.forest import SoftForest as SoftForest
    from zoo.models.gal import GALNetwork as GALNetwork
    from zoo.models.knn import WeightedKNN as WeightedKNN
    from zoo.models.mixture import HierarchicalMixtureOfExperts as HierarchicalMixtureOfExperts
    from zoo.models.omnivariate import OmnivariateDecisionTree as OmnivariateDecisionTree
    from zoo.models.soft_tree import SoftDecisionTree as SoftDecisionTree

# Loaded on first use, so that `zoo --help` and `import zoo.callbacks` do not pay for them.
_MODEL_MODULES = {
    "SoftDecisionTree": "soft_tree",
    "GALNetwork": "gal",
    "HierarchicalMixtureOfExperts": "mixture",
    "OmnivariateDecisionTree": "omnivariate",
    "WeightedKNN": "knn",
    "SoftForest": "forest",
    "GALEnsemble": "ensemble",
}
__all__ = [*_MODEL_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODEL_MODULES:
        raise AttributeError(f"module 'zoo' has no attribute {name!r}")
    return getattr(import_module(f"zoo.models.{_MODEL_MODULES[name]}"), name)
