"""The scores of a validation or test run."""

import torch
from torch import Tensor
from torchmetrics import MeanMetric, MeanSquaredError, Metric, R2Score
from torchmetrics.classification import (
    MulticlassAccuracy,
    MulticlassAUROC,
    MulticlassF1Score,
    MulticlassRecall,
)

from zoo.models.task import Regression, Task


class Scoreboard:
    """Accumulates scores over the batches of one run, on all ranks.

    Classification: loss (log loss), accuracy and macro f1; with `full`, also balanced accuracy and AUROC.
    Regression: loss, and rmse and r2 in the target's units, which are `target_scale` standardised ones.
    Row weights count in the loss alone.
    """

    def __init__(self, task: Task, target_scale: float, device: torch.device, full: bool) -> None:
        self._task = task
        self._target_scale = target_scale
        self._loss = MeanMetric(nan_strategy="disable").to(device)
        self._metrics = {name: metric.to(device) for name, metric in _metrics(task, full).items()}

    def update(self, outputs: Tensor, y: Tensor, weight: Tensor | None) -> None:
        self._loss.update(self._task.losses(outputs, y), 1.0 if weight is None else weight)
        predicted = self._task.mean(outputs).squeeze(-1)
        for metric in self._metrics.values():
            metric.update(predicted, y)

    def compute(self) -> dict[str, Tensor]:
        scores = {name: metric.compute() for name, metric in self._metrics.items()}
        if "rmse" in scores:
            scores["rmse"] = scores["rmse"] * self._target_scale
        return {"loss": self._loss.compute(), **scores}


def _metrics(task: Task, full: bool) -> dict[str, Metric]:
    if isinstance(task, Regression):
        return {"rmse": MeanSquaredError(squared=False), "r2": R2Score()}
    classes = task.n_outputs
    metrics: dict[str, Metric] = {
        "accuracy": MulticlassAccuracy(classes, average="micro", validate_args=False),
        "f1": MulticlassF1Score(classes, average="macro", validate_args=False),
    }
    if full:
        metrics["balanced_accuracy"] = MulticlassRecall(classes, average="macro", validate_args=False)
        metrics["auroc"] = MulticlassAUROC(classes, average="macro", validate_args=False)
    return metrics
