"""Growing and pruning the hidden units between two Linear layers."""

from .pair import LinearPair

__all__ = ["LinearPair"]
