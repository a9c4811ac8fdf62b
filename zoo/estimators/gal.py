"""The GAL network as estimators."""

from zoo.callbacks import UnitInsertion
from zoo.callbacks.protocols import GrowthInit
from zoo.estimators.base import ZooClassifier, ZooRegressor, default_of, parameters
from zoo.estimators.growing import GrowingEstimator
from zoo.models.gal import GALNetwork


@parameters
class _GAL(GrowingEstimator):
    initial_hidden: int = default_of(GALNetwork, "initial_hidden")
    activation: str = default_of(GALNetwork, "activation")
    growth_init: GrowthInit = default_of(UnitInsertion, "growth_init")
    max_hidden: int = default_of(UnitInsertion, "max_hidden")

    _model = GALNetwork
    _growth = UnitInsertion


@parameters
class GALClassifier(ZooClassifier, _GAL):
    """A `GALNetwork` under `UnitInsertion` and `Pruning`, whose arguments it takes."""


@parameters
class GALRegressor(ZooRegressor, _GAL):
    """A `GALNetwork` under `UnitInsertion` and `Pruning`, whose arguments it takes."""
