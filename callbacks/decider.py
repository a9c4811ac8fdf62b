"""Forwards to `base`."""

from .base import ArchitectureCallback as Decider

__all__ = ["Decider"]
