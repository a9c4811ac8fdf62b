"""The weighted nearest neighbours."""

from zoo.models.knn.knn import WeightedKNN

__all__ = ["WeightedKNN"]
