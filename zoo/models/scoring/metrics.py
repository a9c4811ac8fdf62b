"""The table of scores. Each counts rows by their weights, and is defined as scikit-learn defines it.

A score that the rows leave undefined is NaN: the R² of one row, or the AUROC of one class.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from zoo.datamodules import Target, as_labels
from zoo.datamodules.encoding.target import are_uneven
from zoo.models.numerics.precision import ROUNDING
from zoo.models.objectives.losses import Pinball, Tweedie
from zoo.models.objectives.task import Task

Array = NDArray[Any]

LEAST_PROBABILITY = 1e-15  # keeps the log loss finite
_CALIBRATION_BINS = 15  # the usual number for the expected calibration error


class Outcomes(NamedTuple):
    """The weighted confusion matrix at each of a series of falling thresholds.

    `found` and `missed` are the true positives and the false negatives; `false_alarms` and `passed` are the false
    positives and the true negatives.
    """

    thresholds: Array
    found: Array
    missed: Array
    false_alarms: Array
    passed: Array

    @classmethod
    def sweep(cls, risk: Array, is_positive: Array, weight: Array | None) -> Self:
        """The first threshold flags no row, and each later one also the rows of the next highest `risk`."""
        weight = np.ones(len(risk)) if weight is None else weight
        levels, level_of_row = np.unique(-risk, return_inverse=True)
        found, false_alarms = (
            np.append(0, np.bincount(level_of_row, weight * kind).cumsum())
            for kind in (is_positive, ~is_positive)
        )
        thresholds = np.append(np.inf, -levels)
        return cls(thresholds, found, found[-1] - found, false_alarms, false_alarms[-1] - false_alarms)

    @property
    def recall(self) -> Array:
        return _share(self.found, self.found + self.missed)

    @property
    def precision(self) -> Array:
        return _share(self.found, self.found + self.false_alarms)


@dataclass(frozen=True)
class Predictions:
    """What a model says of some rows, beside the truth.

    Attributes:
        truth, predicted: Class indices, or numbers in the target's units, (rows,).
        weight: The user's row weights, or None. Class weights shape a loss, and belong in no score.
        probabilities: (rows, classes), if known. For the AUROC and average precision, any margins will do.
        positive: Of two classes, the one that precision and recall are of. With None, each class counts alike.
    """

    truth: Array
    predicted: Array
    weight: Array | None = None
    probabilities: Array | None = None
    positive: int | None = None

    @classmethod
    def of(cls, target: Target, expected: Tensor, y: Tensor, weight: Array | None = None) -> Self:
        """From class probabilities or standardised numbers (rows, outputs) and encoded labels, on any device."""
        expected, y = expected.detach().cpu().double(), y.cpu()
        if target.classes is None:
            return cls(target.true_numbers(y), target.predict(expected), weight)
        positive = target.with_base_rate(y, weight).positive_class
        return cls(y.numpy(), target.choose(expected).numpy(), weight, expected.numpy(), positive)

    @classmethod
    def of_labels(cls, target: Target, truth: Any, predicted: Any, weight: Array | None = None) -> Self:
        """From the user's own labels or numbers."""
        if not len(truth):
            raise ValueError("There are no rows to measure on.")
        if target.classes is None:
            return cls(as_labels(truth).astype(np.float64), as_labels(predicted).astype(np.float64), weight)
        return cls(target.encode(truth).numpy(), target.encode(predicted).numpy(), weight)

    def mean(self, values: Array) -> float:
        """The weighted mean of one value a row."""
        if self.weight is None:
            return float(values.mean())
        total = self.weight.sum()
        return float((values * self.weight).sum() / total) if total else math.nan

    @property
    def errors(self) -> Array:
        return np.asarray(self.truth - self.predicted)

    @cached_property
    def class_totals(self) -> tuple[Array, Array, Array]:
        """For each class, the weight of its rows that are predicted right, of all its rows, and of its predictions."""
        weight = np.ones(len(self.truth)) if self.weight is None else self.weight
        n_classes = 1 + max(1, self.truth.max(), self.predicted.max())
        return (
            np.bincount(self.truth, weight * (self.truth == self.predicted), n_classes),
            np.bincount(self.truth, weight, n_classes),
            np.bincount(self.predicted, weight, n_classes),
        )

    def outcomes(self, at: int) -> Outcomes:
        """The outcomes of each threshold on the probability of the class `at`."""
        assert self.probabilities is not None
        return Outcomes.sweep(self.probabilities[:, at], self.truth == at, self.weight)

    @cached_property
    def areas(self) -> tuple[float, float]:
        """The AUROC and average precision of the positive class, or their means over classes, each against the rest."""
        assert self.probabilities is not None
        present, areas = np.flatnonzero(self.class_totals[1]), []
        if len(present) < 2:
            return math.nan, math.nan
        for at in present.tolist() if self.positive is None else [self.positive]:
            curve = self.outcomes(at)
            under_roc = np.trapezoid(curve.recall, curve.false_alarms / curve.false_alarms[-1])
            areas.append((under_roc, np.diff(curve.recall) @ curve.precision[1:]))
        auroc, average_precision = np.mean(areas, axis=0)
        return auroc, average_precision

    @property
    def confidence(self) -> tuple[Array, Array]:
        """Each row's probability of the positive class, or else of its likeliest, and whether it is of that class."""
        assert self.probabilities is not None
        asked = self.probabilities.argmax(1) if self.positive is None else self.positive
        return self.probabilities[np.arange(len(self.truth)), asked], self.truth == asked


def _share(part: Array, whole: Array) -> Array:
    """0 where the whole is 0."""
    return np.asarray(part / np.where(whole > 0, whole, 1))


def _balanced_accuracy(rows: Predictions) -> float:
    right, true, _ = rows.class_totals
    return float(_share(right, true).sum() / max(1, np.count_nonzero(true)))


def _macro_f1(rows: Predictions) -> float:
    right, true, predicted = rows.class_totals
    return float(_share(2 * right, true + predicted).sum() / max(1, np.count_nonzero(true + predicted)))


def _precision(rows: Predictions) -> float:
    right, _, predicted = rows.class_totals
    return float(_share(right, predicted)[rows.positive])


def _recall(rows: Predictions) -> float:
    right, true, _ = rows.class_totals
    return float(_share(right, true)[rows.positive])


def _log_loss(rows: Predictions) -> float:
    assert rows.probabilities is not None
    of_truth = rows.probabilities[np.arange(len(rows.truth)), rows.truth]
    return rows.mean(-np.log(of_truth.clip(LEAST_PROBABILITY)))


def _calibration_error(rows: Predictions) -> float:
    """The expected calibration error, over bins of equal width."""
    stated, came_true = rows.confidence
    bins = np.digitize(stated, np.arange(1, _CALIBRATION_BINS) / _CALIBRATION_BINS)
    weight = np.ones(len(bins)) if rows.weight is None else rows.weight
    return float(_share(np.abs(np.bincount(bins, weight * (stated - came_true))).sum(), weight.sum()))


def _rms(rows: Predictions, values: Array) -> float:
    size = float(np.abs(values).max()) or 1.0  # squares of the values themselves may overflow
    return size * math.sqrt(rows.mean(np.square(values / size)))


def _r2(rows: Predictions) -> float:
    if len(rows.truth) < 2:
        return math.nan
    shifted = rows.truth - rows.truth[0]  # so that a constant target has exactly no spread
    error, spread = (_rms(rows, each) for each in (rows.errors, shifted - rows.mean(shifted)))
    return 1 - (error / spread) * (error / spread) if spread else float(not error)


def _pinball(rows: Predictions, quantile: float) -> float:
    return rows.mean(rows.errors * (quantile - (rows.errors < 0)))


def _deviance(rows: Predictions, power: float) -> float:
    """The Tweedie deviance. It is infinite at a prediction of 0 or less, so that counts as a little more than 0."""
    y = rows.truth
    if y.min() < 0:
        return math.nan
    mean = np.where(rows.predicted > 0, rows.predicted, ROUNDING * (rows.mean(y) or 1.0))
    # In the logarithm of the ratio, which stays exact where the target varies little beside its mean.
    ratio = y / mean
    logs = np.log(np.where(y > 0, ratio, 1.0))
    linear = np.expm1((1 - power) * logs) / (1 - power) if power != 1 else logs
    halves = (ratio * linear - (ratio - 1)) / (2 - power)
    return 2 * rows.mean(halves * mean ** (2 - power))


@dataclass(frozen=True)
class Metric:
    """One score. Calling it with `Predictions` measures it.

    Attributes:
        name: As it is logged, and as `zoo compare --metric` takes it.
        label: As it is printed.
        is_loss: Whether lower is better.
        in_units: Whether it is in the target's units, and so may be of any size.
        level: The quantile of the pinball loss, or the power of the deviance.
    """

    name: str
    label: str
    function: Callable[..., float]
    is_loss: bool = False
    in_units: bool = False
    level: float | None = None

    def __call__(self, rows: Predictions) -> float:
        return float(self.function(rows) if self.level is None else self.function(rows, self.level))

    def format(self, value: float) -> str:
        return f"{self.label} {value:{'.4g' if self.in_units else '.3f'}}"


METRICS = {
    metric.name: metric
    for metric in (
        Metric("accuracy", "accuracy", lambda rows: rows.mean(rows.truth == rows.predicted)),
        Metric("balanced_accuracy", "balanced accuracy", _balanced_accuracy),
        Metric("auroc", "AUROC", lambda rows: rows.areas[0]),
        Metric("f1", "macro F1", _macro_f1),
        Metric("log_loss", "log loss", _log_loss, is_loss=True),
        Metric("base_rate", "base rate", lambda rows: rows.mean(rows.truth == rows.positive)),
        Metric("average_precision", "average precision", lambda rows: rows.areas[1]),
        Metric("precision", "precision", _precision),
        Metric("recall", "recall", _recall),
        Metric("calibration_error", "calibration error", _calibration_error, is_loss=True),
        Metric("mae", "MAE", lambda rows: rows.mean(np.abs(rows.errors)), is_loss=True, in_units=True),
        Metric("pinball", "pinball loss", _pinball, is_loss=True, in_units=True, level=0.5),
        Metric("deviance", "deviance", _deviance, is_loss=True, in_units=True, level=1.0),
        Metric("share_below", "share below", lambda rows: rows.mean(rows.errors <= 0)),
        Metric("r2", "R²", _r2),
        Metric("rmse", "RMSE", lambda rows: _rms(rows, rows.errors), is_loss=True, in_units=True),
    )
}


def metrics_of(task: Task, full: bool = True) -> list[Metric]:
    """What a model of this task reports besides its loss. Unless `full`, only those that need no probabilities."""
    if task.n_outputs > 1:
        names = ["accuracy", "f1"]
        if full:
            names += ["balanced_accuracy", "auroc", "average_precision", "calibration_error"]
            names += ["precision", "recall", "base_rate"] * (task.n_outputs == 2)
        return [METRICS[name] for name in names]
    of_loss = []
    if isinstance(task, Tweedie):
        of_loss = [replace(METRICS["deviance"], level=task.power)]
    elif isinstance(task, Pinball):
        of_quantile = [replace(METRICS["pinball"], level=task.quantile), METRICS["share_below"]]
        of_loss = of_quantile if task.height == 1 else [METRICS["mae"]]
    return [*of_loss, METRICS["r2"], METRICS["rmse"]]


def is_imbalanced(classes: Any, weights: Array | None = None) -> bool:
    """Whether always naming the largest class would get a misleadingly high accuracy. `classes` are indices."""
    return are_uneven(np.bincount(np.asarray(classes), weights))


def main_metric(target: Target) -> Metric:
    return METRICS["accuracy" if target.classes else "r2"]


def score(target: Target, truth: Any, predicted: Any, weight: Array | None = None) -> float:
    """The accuracy or R² of the user's own labels or numbers."""
    return main_metric(target)(Predictions.of_labels(target, truth, predicted, weight))
