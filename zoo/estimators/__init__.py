"""The zoo's models as scikit-learn estimators."""

from zoo.estimators.encoding import TableEncoder
from zoo.estimators.forest import SoftForestClassifier, SoftForestRegressor
from zoo.estimators.gal import GALClassifier, GALRegressor
from zoo.estimators.knn import WeightedKNNClassifier
from zoo.estimators.mixture import MixtureOfExpertsClassifier, MixtureOfExpertsRegressor
from zoo.estimators.omnivariate import OmnivariateTreeClassifier
from zoo.estimators.soft_tree import SoftTreeClassifier, SoftTreeRegressor

__all__ = [
    "GALClassifier",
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
]
