"""The zoo's models as scikit-learn estimators."""

from zoo.estimators.encoding import TableEncoder
from zoo.estimators.gal import GALClassifier, GALRegressor
from zoo.estimators.soft_tree import SoftTreeClassifier, SoftTreeRegressor

__all__ = [
    "GALClassifier",
    "GALRegressor",
    "SoftTreeClassifier",
    "SoftTreeRegressor",
    "TableEncoder",
]
