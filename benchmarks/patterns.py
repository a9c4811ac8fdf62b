"""Generated tables on which the first unit or split buys next to nothing, and one on which none ever does."""

import numpy as np
from numpy.typing import NDArray

Table = tuple[NDArray[np.float64], NDArray[np.int64]]


def xor(seed: int, n_rows: int = 2000) -> Table:
    return checkerboard(seed, n_rows, cells=2)


def checkerboard(seed: int, n_rows: int = 2000, cells: int = 4) -> Table:
    X = np.random.default_rng(seed).uniform(0, cells, (n_rows, 2))
    return X, X.astype(np.int64).sum(1) % 2


def spirals(seed: int, n_rows: int = 2000, turns: float = 2.0) -> Table:
    """Two arms that lie pi apart, with noise of sd 0.3."""
    rng = np.random.default_rng(seed)
    y = np.arange(n_rows) % 2
    radius = np.sqrt(rng.uniform(size=n_rows)) * turns * 2 * np.pi
    angle = radius + np.pi * y
    return radius[:, None] * np.c_[np.cos(angle), np.sin(angle)] + rng.normal(0, 0.3, (n_rows, 2)), y


def random_labels(seed: int, n_rows: int = 1000, n_features: int = 10, n_classes: int = 3) -> Table:
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n_rows, n_features)), rng.integers(n_classes, size=n_rows)
