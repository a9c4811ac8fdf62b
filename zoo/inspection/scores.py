"""How good some answers are on labelled rows."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zoo.datamodules import Target
from zoo.fitting import ignoring
from zoo.inspection import wording
from zoo.inspection.risk import risk_class
from zoo.models.metrics import Scoreboard
from zoo.models.task import Task

_BINS = 10
_OF_RANKS = {"average_precision": "average precision", "auroc": "AUC"}
_OF_PROBABILITIES = {"loss": "log loss", "calibration_error": "calibration error"}
_OF_FLAGS = {"precision": "precision", "recall": "recall"}
_OF_LABELS = {"accuracy": "accuracy", "balanced_accuracy": "balanced accuracy"}

_OF_LOSSES = {"mae": "mean absolute error", "pinball": "pinball loss", "deviance": "deviance"}
_IN_UNITS = ("RMSE", *_OF_LOSSES.values())

LOWER_IS_BETTER = (*_IN_UNITS, *_OF_PROBABILITIES.values())


class Calibration(NamedTuple):
    """Rows in up to ten groups of like size, by a probability: its mean, the share that came true, and the count."""

    predicted: NDArray[np.float64]
    observed: NDArray[np.float64]
    counts: NDArray[np.intp]


def measured(task: Task, target: Target, expected: Tensor, y: Tensor) -> dict[str, float]:
    """The scores of `zoo test`, the most telling first, for probabilities or standardised numbers (rows, outputs)."""
    board = Scoreboard(task, target, y.device, full=True)
    board.update(task.from_mean(expected.float()), y, None)
    if not target.classes:
        errors = np.abs(target.predict(expected) - target.decode(y))
        scores, names = board.compute(), _OF_LOSSES | ({"r2": "R²"} if (y != y[0]).any() else {})
        return {name: float(scores[key]) for key, name in names.items() if key in scores} | {
            "RMSE": float(np.sqrt(np.mean(errors**2))),
            "mean absolute error": float(errors.mean()),
        }
    with ignoring(UserWarning, module="torchmetrics"):  # of a class that these rows lack
        scores = board.compute()
    names = (_OF_RANKS if len(torch.unique(y)) > 1 else {}) | _OF_PROBABILITIES
    names |= {} if target.threshold is None else _OF_FLAGS
    names = _OF_LABELS | names if risk_class(target) is None else names | _OF_LABELS
    return {name: float(scores[key]) for key, name in names.items()}


def written(measure: str, value: float) -> str:
    """A score as text. Those in the target's units may be of any size."""
    return wording.rounded(value) if measure in _IN_UNITS else f"{round(value, 3) + 0.0:.3f}"


def calibration(y: NDArray[Any], chances: NDArray[Any], watched: int | None) -> Calibration:
    """Of the `watched` class's probability, or with None of the likeliest class's."""
    asked = chances.argmax(1) if watched is None else np.full(len(y), watched)
    stated = chances[np.arange(len(y)), asked]
    return Calibration(*binned_means(stated, y == asked))


def binned_means(
    x: NDArray[Any], y: NDArray[Any]
) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.intp]]:
    """The means of both in each tenth of `x`, and the counts. Equal values of `x` stay together."""
    edges = np.quantile(x, np.linspace(0, 1, _BINS + 1)[1:-1])
    bins = np.unique(np.searchsorted(edges, x), return_inverse=True)[1]
    counts = np.bincount(bins)
    return np.bincount(bins, x) / counts, np.bincount(bins, y) / counts, counts
