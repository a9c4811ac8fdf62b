"""Which scores a reader is shown, and the bins and samples that stand for the rows in a picture."""

import math
from typing import NamedTuple

import numpy as np

from zoo.datamodules import Target
from zoo.datamodules.encoding.intervals import effective_rows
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
        counts: Its effective number of rows: without weights, the number itself.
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


def sampled(n_rows: int, count: int, weight: Array | None = None) -> Array:
    """The positions of `count` rows that stand for all, in no order. A heavy row may be drawn many times."""
    rng = np.random.default_rng(0)
    order = rng.permutation(n_rows)
    if weight is None:
        return order[:count]
    # Systematic sampling, which follows the weights far more closely than independent draws do.
    passed = weight[order].cumsum()
    return rng.permutation(order[passed.searchsorted((np.arange(count) + 0.5) / count * passed[-1])])


def binned(predicted: Array, observed: Array, weight: Array | None) -> Bins:
    """In each tenth of `predicted`. Equal values stay together."""
    weight = np.ones(len(predicted)) if weight is None else weight
    predicted, observed, weight = (each[weight > 0] for each in (predicted, observed, weight))
    edges = np.quantile(predicted, np.arange(1, _BINS) / _BINS, weights=weight, method="inverted_cdf")
    bins = np.unique(np.searchsorted(edges, predicted), return_inverse=True)[1]
    totals = np.bincount(bins, weight)
    return Bins(
        np.bincount(bins, weight * predicted) / totals,
        np.bincount(bins, weight * observed) / totals,
        np.array([effective_rows(weight[bins == at]) for at in range(len(totals))]),
    )
