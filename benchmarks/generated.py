"""What the speed benchmarks share: a generated table of covertype's shape, and two sets of options."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

ROWS = 581_012
LIKE_THE_PEER: dict[str, Any] = {"balance": 0.001, "schedule": "constant", "lr": 0.01, "regularization": 0}
"""The options that give a soft tree the objective and the optimizer of the peer."""
SILENT: dict[str, Any] = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)
"""The options of a Trainer that writes and prints nothing."""

_NUMBERS, _AREAS, _SOILS, _CLASSES, _UNITS = 10, 4, 40, 7, 48
_PIECE = 4096


def covertype_like(rows: int = ROWS, seed: int = 0) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
    """10 numbers and 44 one-hot columns, and 7 uneven classes from a random network plus noise.

    The network is the same for every seed. The rows are made in pieces, so the peak memory is the table's.
    """
    rule, rng = np.random.default_rng(0), np.random.default_rng([1, seed])
    width = _NUMBERS + _AREAS + _SOILS
    hidden, bias = rule.normal(0, 0.5, (width, _UNITS)), rule.normal(size=_UNITS)
    output, prior = rule.normal(size=(_UNITS, _CLASSES)), np.linspace(3, -3, _CLASSES)
    soil_shares = 1 / np.arange(1, _SOILS + 1)
    X, y = np.zeros((rows, width), np.float32), np.empty(rows, np.intp)
    for start in range(0, rows, _PIECE):
        x = X[start : start + _PIECE]
        each = np.arange(len(x))
        x[:, :_NUMBERS] = rng.normal(size=(len(x), _NUMBERS))
        x[each, _NUMBERS + rng.integers(_AREAS, size=len(x))] = 1
        x[each, _NUMBERS + _AREAS + rng.choice(_SOILS, len(x), p=soil_shares / soil_shares.sum())] = 1
        scores = (np.tanh(x @ hidden + bias) - np.tanh(bias) / 2) @ output + prior
        y[start : start + _PIECE] = (scores + rng.gumbel(0, 0.5, scores.shape)).argmax(1)
    return X, y
