"""The hierarchical mixture of experts."""

from zoo.models.mixture.mixture import HierarchicalMixtureOfExperts

__all__ = ["HierarchicalMixtureOfExperts"]
