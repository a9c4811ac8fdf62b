"""The omnivariate decision tree."""

from zoo.models.omnivariate.tree import OmnivariateDecisionTree

__all__ = ["OmnivariateDecisionTree"]
