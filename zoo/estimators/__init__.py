"""The zoo's models as scikit-learn estimators."""

from zoo.estimators.encoding import TableEncoder
from zoo.estimators.loading import load
from zoo.estimators.models import (
    GALClassifier,
    GALEnsembleClassifier,
    GALEnsembleRegressor,
    GALRegressor,
    MixtureOfExpertsClassifier,
    MixtureOfExpertsRegressor,
    OmnivariateTreeClassifier,
    SoftForestClassifier,
    SoftForestRegressor,
    SoftTreeClassifier,
    SoftTreeRegressor,
    WeightedKNNClassifier,
)

__all__ = [
    "GALClassifier",
    "GALEnsembleClassifier",
    "GALEnsembleRegressor",
    "GALRegressor",
    "MixtureOfExpertsClassifier",
    "MixtureOfExpertsRegressor",
    "OmnivariateTreeClassifier",
    "SoftForestClassifier",
    "SoftForestRegressor",
    "SoftTreeClassifier",
    "SoftTreeRegressor",
    "TableEncoder",
    "WeightedKNNClassifier",
    "load",
]
