"""The GAL network."""

from zoo.models.gal.network import GALNetwork

__all__ = ["GALNetwork"]
