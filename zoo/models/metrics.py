"""The scores of a validation or test run."""

import torch
from torch import Tensor
from torchmetrics import MeanMetric, MeanSquaredError, Metric, R2Score
from torchmetrics.classification import (
    BinaryCalibrationError,
    MulticlassAccuracy,
    MulticlassAUROC,
    MulticlassAveragePrecision,
    MulticlassCalibrationError,
    MulticlassF1Score,
    MulticlassRecall,
    MulticlassStatScores,
)

from zoo.datamodules import Target
from zoo.models.task import Task


class Scoreboard:
    """Accumulates scores over the batches of one run, on all ranks. Row weights count in the loss alone.

    Regression: loss, and the rmse and r2 of the predictions, in the target's units. The r2 of one row is NaN.
    Other losses than the squared add mae, or pinball and share_below, or deviance.
    Classification: loss (log loss), and the accuracy and macro f1 of the predictions. With `full`, also
    balanced_accuracy, auroc, average_precision and calibration_error. Of two classes, average_precision, precision,
    recall and base_rate are those of the positive class, or else of the rarer. Of more, each class counts alike.
    """

    def __init__(self, task: Task, target: Target, device: torch.device, full: bool) -> None:
        self._task, self._target = task, target
        self._loss = MeanMetric(nan_strategy="disable").to(device)
        self._of_predictions = _of_predictions(task.n_outputs, full)
        self._of_probabilities = _of_probabilities(task.n_outputs) if full and target.classes else {}
        none = torch.zeros(0, device=device)
        self._of_the_loss = {
            name: MeanMetric(nan_strategy="disable") for name in task.own_scores(none, none, 1.0)
        }
        for metric in (self._of_the_loss | self._of_predictions | self._of_probabilities).values():
            metric.to(device)

    def update(self, outputs: Tensor, y: Tensor, weight: Tensor | None) -> None:
        self._loss.update(self._task.losses(outputs, y), 1.0 if weight is None else weight)
        expected = self._task.mean(outputs)
        predicted = self._target.choose(expected)
        for metric in self._of_predictions.values():
            metric.update(predicted, y)
        for name, values in self._task.own_scores(predicted, y, self._target.scale).items():
            self._of_the_loss[name].update(values)
        for metric in self._of_probabilities.values():
            metric.update(expected[:, 1] if isinstance(metric, BinaryCalibrationError) else expected, y)

    def compute(self) -> dict[str, Tensor]:
        metrics = self._of_the_loss | self._of_predictions | self._of_probabilities
        scores = {name: metric.compute() for name, metric in metrics.items()}
        if "rmse" in scores:
            scores["rmse"] = scores["rmse"] * self._target.scale
        if "counts" in scores:
            scores |= self._of_the_classes_that_matter(scores.pop("counts"), scores["average_precision"])
        return {"loss": self._loss.compute(), **scores}

    def _of_the_classes_that_matter(self, counts: Tensor, average_precision: Tensor) -> dict[str, Tensor]:
        found, false_alarms, *_, rows = counts.T
        if len(rows) > 2:
            return {"average_precision": average_precision[rows > 0].mean()}
        at = self._target.positive_of(rows)
        return {
            "average_precision": average_precision[at].nan_to_num(0.0),
            "precision": found[at] / (found[at] + false_alarms[at]).clamp_min(1),
            "recall": found[at] / rows[at].clamp_min(1),
            "base_rate": rows[at] / rows.sum(),
        }


class _R2(R2Score):
    def compute(self) -> Tensor:
        return super().compute() if self.total > 1 else torch.full((), torch.nan, device=self.device)


def _of_predictions(n_outputs: int, full: bool) -> dict[str, Metric]:
    if n_outputs == 1:
        return {"rmse": MeanSquaredError(squared=False), "r2": _R2()}
    metrics: dict[str, Metric] = {
        "accuracy": MulticlassAccuracy(n_outputs, average="micro", validate_args=False),
        "f1": MulticlassF1Score(n_outputs, average="macro", validate_args=False),
    }
    if full:
        metrics["balanced_accuracy"] = MulticlassRecall(n_outputs, average="macro", validate_args=False)
        metrics["counts"] = MulticlassStatScores(n_outputs, average=None, validate_args=False)
    return metrics


def _of_probabilities(classes: int) -> dict[str, Metric]:
    return {
        "auroc": MulticlassAUROC(classes, average="macro", validate_args=False),
        "average_precision": MulticlassAveragePrecision(classes, average=None, validate_args=False),
        "calibration_error": BinaryCalibrationError(validate_args=False)
        if classes == 2
        else MulticlassCalibrationError(classes, validate_args=False),
    }
