"""The soft decision tree, and its hard form."""

from zoo.models.soft_tree.tree import SoftDecisionTree

__all__ = ["SoftDecisionTree"]
