"""How a model does on held-out rows: its scores beside a baseline's, its calibration and its intervals' coverage."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from zoo.datamodules import DataReport, Raw, TabularDataModule, as_labels, as_raw, checked_weights
from zoo.decisions import interval_scores
from zoo.inspection import wording
from zoo.models.base import TabularModule, schema_of
from zoo.models.scoring.metrics import METRICS, Array, Metric, Predictions, main_metric, metrics_of, score
from zoo.models.scoring.scoreboard import own_weights
from zoo.models.soft_tree.hard_tree import HardTree
from zoo.output import counted

_BINS = 10  # deciles, as is usual for a calibration plot
_COVERAGES = 0.5, 0.8, 0.9, 0.95


class Labelled(NamedTuple):
    """Raw rows, with the user's own labels and weights."""

    rows: Raw
    labels: Array
    weights: Array | None

    @classmethod
    def checked(cls, X: Any, y: Any, sample_weight: Any = None) -> Self:
        rows, labels = as_raw(X), as_labels(y)
        if len(rows) != len(labels) or len(rows) < 2:
            raise ValueError(
                f"held_out needs 2 rows or more, and a label for each, not {len(rows)} and {len(labels)}."
            )
        if sample_weight is None:
            return cls(rows, labels, None)
        if not (weights := checked_weights(sample_weight, len(rows), "held_out's sample_weight")).any():
            raise ValueError("held_out's weights are all zero; some rows must count.")
        return cls(rows, labels, weights)


class Bins(NamedTuple):
    """Rows in up to ten groups of about equal weight, in the order of their predictions.

    Attributes:
        predicted, observed: Each group's weighted means.
        counts: Each group's effective sample size, which without weights is its number of rows.
    """

    predicted: Array
    observed: Array
    counts: Array


class Scorecard:
    """`str()` gives the scores as `zoo show` prints them.

    Args:
        tree: The model's hard form, if it has one.
        kind: What to call the rows, such as "test".
        data: The DataModule of the fit, if it is at hand. The baseline is fitted to its training rows.

    Attributes:
        answers: What the model says of the rows, beside the truth.
        rows_text: Such as "120 weighted test rows".
    """

    def __init__(
        self,
        model: TabularModule,
        tree: HardTree | None,
        held_out: Labelled,
        kind: str,
        data: TabularDataModule | None,
    ) -> None:
        self._model, self._tree, self._held_out, self._data = model, tree, held_out, data
        self._schema = schema_of(model)
        self.target = self._schema.target
        self._outputs = model.outputs_for_raw(held_out.rows, self._schema.encoder, DataReport())
        self.answers = self._beside_truth(model.task.mean(self._outputs))
        weighted = "" if held_out.weights is None else "weighted "
        self.rows_text = counted(len(held_out.labels), f"{weighted}{kind} rows")

    @cached_property
    def main_scores(self) -> dict[str, float]:
        """Accuracy or R². For a soft tree also its hard form's, and their agreement."""
        (rows, labels, weights), target, metric = self._held_out, self.target, main_metric(self.target)
        if self._tree is None:
            return {metric.label: metric(self.answers)}
        soft = target.predict(self._model.task.mean(self._outputs))
        hard = self._tree.answers[self._tree.apply(rows, DataReport())]
        return {
            f"soft tree {metric.label}": metric(self.answers),
            f"hard tree {metric.label}": score(target, labels, hard, weights),
            "agreement" if target.classes else "agreement (R²)": score(target, soft, hard, weights),
        }

    @property
    def headline(self) -> str:
        return f"On {self.rows_text}: " + ", ".join(f"{name} {x:.3f}" for name, x in self.main_scores.items())

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        """By their labels, the scores that are defined on these rows, the most informative first."""
        if self.target.classes:
            of_labels = ["accuracy", "balanced_accuracy"]
            names = ["average_precision", "auroc", "log_loss", "calibration_error"]
            names += [] if self.target.threshold is None else ["precision", "recall"]
            names = of_labels + names if wording.risk_class(self.target) is None else names + of_labels
            metrics = [METRICS[name] for name in names]
        else:
            hidden = {"share_below"} if np.ptp(self.answers.truth) else {"share_below", "r2"}
            metrics = [
                each for each in (*metrics_of(self._model.task), METRICS["mae"]) if each.name not in hidden
            ]
        return {each.label: each for each in metrics if not math.isnan(each(self.answers))}

    @cached_property
    def comparison(self) -> dict[str, tuple[float, float]]:
        """Each of the `metrics`, for the model and for the `baseline`."""
        base = self._beside_truth(self._best_constant.expand_as(self._outputs))
        return {name: (metric(self.answers), metric(base)) for name, metric in self.metrics.items()}

    def written(self, name: str) -> list[str]:
        """One pair of the `comparison` as text."""
        in_units = self.metrics[name].in_units
        return [wording.rounded(x) if in_units else f"{round(x, 3) + 0.0:.3f}" for x in self.comparison[name]]

    @property
    def baseline(self) -> str:
        """What the model is compared with, and how it decides."""
        target, rows = self.target, self.answers
        if not target.classes:
            usual = wording.rounded(target.decode(self._best_constant)[0])
            return f"The baseline predicts the training {self._model.task.statistic}, {usual}, for every row."
        text = "The baseline gives every row each class's usual share."
        if (at := wording.risk_class(target)) is None:
            return text
        name, share = wording.name(target.classes[at]), wording.percent(rows.mean(rows.truth == at))
        by_weight = "" if rows.weight is None else ", by weight,"
        threshold = wording.percent(0.5 if target.threshold is None else target.threshold)
        return f"{text} {share} of these rows{by_weight} are {name}, which is predicted from a risk of {threshold} up."

    @cached_property
    def coverage(self) -> dict[float, tuple[float, float]]:
        """For some coverages, the share of the rows that the model's intervals cover, and their mean width."""
        if self._schema.intervals is None:
            return {}
        values = self._schema.encoder.values(self._held_out.rows, DataReport())
        return interval_scores(self._model, values, self._outputs, self.answers, _COVERAGES)

    @property
    def calibration(self) -> Bins:
        """The probabilities of the positive class, or else of the likeliest, and how often they came true."""
        return binned(*self.answers.confidence, self.answers.weight)

    @property
    def confusion(self) -> Array:
        """A classifier's rows, or their summed weights, by true class and by predicted class."""
        rows, n_classes = self.answers, self.target.n_outputs
        cells = rows.truth * n_classes + rows.predicted
        return np.bincount(cells, rows.weight, n_classes**2).reshape(n_classes, n_classes)

    def __str__(self) -> str:
        lines = [self.headline, f"{'model':>32}{'baseline':>10}"]
        lines += ["  {:<20}{:>10}{:>10}".format(name, *self.written(name)) for name in self.metrics]
        lines += wording.wrap(self.baseline.split(" "), wording.WIDTH, "  ")
        lines += [
            f"  {asked:.0%} intervals cover {covered:.1%}, and are {wording.rounded(width)} wide on average"
            for asked, (covered, width) in self.coverage.items()
        ]
        return "\n".join(lines)

    @cached_property
    def _best_constant(self) -> Tensor:
        """The class shares, or the standardised number, (outputs,), with the least loss on the training rows."""
        target, (_, labels, weights) = self.target, self._held_out
        if self._data is not None and len(y := self._data.train_rows.y):
            target = replace(target, shares=None).with_base_rate(y, own_weights(self._data, "train"))
        elif target.classes:  # these rows count only if the schema has no shares of its own
            target = target.with_base_rate(target.encode(labels), weights)
        if target.classes:
            return torch.tensor(target.base_rate, dtype=torch.float64)
        return self._model.task.constant_for(target.encode(target.base_rate or []), None)[0]

    def _beside_truth(self, expected: Tensor) -> Predictions:
        (_, labels, weights), target = self._held_out, self.target
        if target.classes:
            return Predictions.of(target, expected, target.encode(labels), weights)
        return Predictions.of_labels(target, labels, target.predict(expected), weights)


def binned(predicted: Array, observed: Array, weight: Array | None) -> Bins:
    """By deciles of `predicted`. Equal predictions stay in one group."""
    weight = np.ones(len(predicted)) if weight is None else weight
    predicted, observed, weight = (each[weight > 0] for each in (predicted, observed, weight / weight.max()))
    edges = np.quantile(predicted, np.arange(1, _BINS) / _BINS, weights=weight, method="inverted_cdf")
    bins = np.unique(np.searchsorted(edges, predicted), return_inverse=True)[1]
    totals = np.bincount(bins, weight)
    stated, seen = (np.bincount(bins, weight * each) / totals for each in (predicted, observed))
    # Korn and Graubard's effective sample size: the variance of one row divided by the variance of the weighted
    # mean. In a group where both are 0, Kish's effective sample size is used.
    counts = np.square(totals) / np.bincount(bins, np.square(weight))
    squares = weight * np.square(observed - seen[bins])
    spread = np.bincount(bins, weight * squares)
    np.divide(np.bincount(bins, squares) * totals, spread, out=counts, where=spread > 0)
    return Bins(stated, seen, counts)
