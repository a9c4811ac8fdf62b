"""The soft forest."""

from zoo.models.forest.forest import SoftForest

__all__ = ["SoftForest"]
