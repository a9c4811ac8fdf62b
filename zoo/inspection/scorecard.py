"""Which scores a reader is shown, and the bins in which predictions are set against the truth."""

import math
from typing import NamedTuple

import numpy as np

from zoo.datamodules import Target
from zoo.inspection import wording
from zoo.inspection.risk import risk_class
from zoo.models.metrics import METRICS, Array, Metric, Predictions, metrics_of
from zoo.models.task import Task

_BINS = 10
_HEADINGS = {"auroc": "AUC", "mae": "mean absolute error"}


class Bins(NamedTuple):
    """Rows in up to ten groups of like weight, by what was predicted.

    Attributes:
        predicted, observed: Each group's weighted means.
        counts: How many rows of equal weight would give its observed mean as precisely. Without weights, its rows.
    """

    predicted: Array
    observed: Array
    counts: Array


def shown_metrics(task: Task, target: Target, rows: Predictions) -> dict[str, Metric]:
    """By their headings, the scores that say something of these rows, the most telling first."""
    if target.classes:
        of_labels = ["accuracy", "balanced_accuracy"]
        names = ["average_precision", "auroc", "log_loss", "calibration_error"]
        names += [] if target.threshold is None else ["precision", "recall"]
        names = of_labels + names if risk_class(target) is None else names + of_labels
        metrics = [METRICS[name] for name in names]
    else:
        hidden = {"share_below"} if np.ptp(rows.truth) else {"share_below", "r2"}
        metrics = [each for each in (*metrics_of(task), METRICS["mae"]) if each.name not in hidden]
    return {_HEADINGS.get(each.name, each.label): each for each in metrics if not math.isnan(each(rows))}


def written(metric: Metric, value: float) -> str:
    return wording.rounded(value) if metric.in_units else f"{round(value, 3) + 0.0:.3f}"


def binned(predicted: Array, observed: Array, weight: Array | None) -> Bins:
    """In each tenth of `predicted`. Equal values stay together."""
    weight = np.ones(len(predicted)) if weight is None else weight
    predicted, observed, weight = (each[weight > 0] for each in (predicted, observed, weight / weight.max()))
    edges = np.quantile(predicted, np.arange(1, _BINS) / _BINS, weights=weight, method="inverted_cdf")
    bins = np.unique(np.searchsorted(edges, predicted), return_inverse=True)[1]
    totals = np.bincount(bins, weight)
    stated, seen = (np.bincount(bins, weight * each) / totals for each in (predicted, observed))
    # The variance of one row over that of the weighted mean (Korn and Graubard), or Kish's count where both are 0.
    squares = weight * np.square(observed - seen[bins])
    spread, counts = (
        np.bincount(bins, weight * squares),
        np.square(totals) / np.bincount(bins, np.square(weight)),
    )
    np.divide(np.bincount(bins, squares) * totals, spread, out=counts, where=spread > 0)
    return Bins(stated, seen, counts)
