"""Checkpoint files. `zoo.callbacks.migrations` brings those of earlier releases up to date."""

from zoo.checkpoints.reading import Checkpoint, load_model

__all__ = ["Checkpoint", "load_model"]
