"""The growing ensemble: networks that each leave out a fold, and are judged on it."""

from zoo.models.ensemble.ensemble import GALEnsemble

__all__ = ["GALEnsemble"]
