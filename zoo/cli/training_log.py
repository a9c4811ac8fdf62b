"""What the verbs say of a run: its device, its progress, and the model's scores and size."""

import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from rich.progress import Progress

from zoo.cli.terminal import progress_bar
from zoo.datamodules import TabularDataModule
from zoo.fitting import EpochLog, model_size
from zoo.fitting.epoch_log import time_left
from zoo.models.scoring.metrics import METRICS, is_imbalanced
from zoo.models.scoring.scoreboard import own_weights

Split = Literal["val", "test"]

_SPLIT_NAMES = {"val": "Validation", "test": "Test"}
_OF_POSITIVE_CLASS = ("base_rate", "average_precision", "precision", "recall", "calibration_error")


class TrainingLog(EpochLog):
    """An `EpochLog` that also shows a progress bar for the batches, on a terminal."""

    _bar: Progress | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if trainer.is_global_zero and sys.stdout.isatty() and sys.stderr.isatty():
            self._bar = progress_bar(disable=False)
            self._task = self._bar.add_task("")
            self._bar.start()

    def on_train_batch_start(self, trainer: Trainer, _: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._bar:
            epoch = ", ".join([f"epoch {trainer.current_epoch}", *time_left(trainer)])
            total = None if math.isinf(trainer.num_training_batches) else trainer.num_training_batches
            self._bar.update(self._task, description=epoch, completed=batch_idx, total=total)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close_bar()
        super().on_train_end(trainer, pl_module)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close_bar()

    def _close_bar(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


def device_line(trainer: Trainer) -> str:
    processes = f", in {trainer.world_size} processes" * (trainer.world_size > 1)
    cpu_only = f" (torch {torch.__version__} is built without GPU support)"
    build = cpu_only if torch.accelerator.current_accelerator() is None else ""
    return f"Device: {trainer.strategy.root_device}{processes}{build}"


def model_line(model: LightningModule) -> str:
    return f"Model: {type(model).__name__} with {model_size(model)}"


def cross_validated_lines(model: LightningModule) -> list[str]:
    """The out-of-fold scores of a model that has them, such as the ensemble."""
    if not (scores := getattr(model, "cv_scores", None)):
        return []
    headline, *others = _texts(scores, METRICS if "r2" in scores else ["accuracy", "auroc", "log_loss"])
    return [f"Cross-validated {headline} on the training rows ({', '.join(others)})"]


def _texts(scores: Mapping[str, float], names: Iterable[str]) -> list[str]:
    """Those of the named scores that the rows define. A classifier's loss is its log loss."""
    known = {**scores, "log_loss": scores.get("loss", math.nan)} if "accuracy" in scores else scores
    return [METRICS[name].format(known[name]) for name in names if not math.isnan(known.get(name, math.nan))]


def score_lines(split: Split, scores: Mapping[str, float], data: Any, model: LightningModule) -> list[str]:
    """As in "Test accuracy 0.972 on 360 rows", and the other scores below it."""
    scores = {name.removeprefix(f"{split}_"): value for name, value in scores.items()}
    if not isinstance(data, TabularDataModule) or not scores.keys() & {"accuracy", "r2"}:
        return [f"{_SPLIT_NAMES[split]} {name} {value:.4g}" for name, value in scores.items()]
    y, weights = (data.test_rows if split == "test" else data.val_rows).y, own_weights(data, split)
    target = (getattr(model, "schema", None) or data.schema).target.with_base_rate(y, weights)
    in_depth = target.classes is not None and (target.threshold is not None or is_imbalanced(y, weights))
    hidden = {*_OF_POSITIVE_CLASS, *(() if in_depth else ("balanced_accuracy", "auroc"))}
    headline, *others = _texts(scores, (name for name in METRICS if name not in hidden)) or ["undefined"]
    if split == "val" and data.class_weight is not None and "loss" in scores:
        others[-1] += " with class weights"
    rows = f"{len(y):,} {'rows' if weights is None else 'weighted rows'}"
    lines = [f"{_SPLIT_NAMES[split]} {headline} on {rows}" + f" ({', '.join(others)})" * bool(others)]
    if target.classes and in_depth and "average_precision" in scores:
        at = target.positive_class
        whose = "Over the classes" if at is None else f"For {target.classes[at]!r}"
        lines.append(f"{whose}: {', '.join(_texts(scores, _OF_POSITIVE_CLASS))}")
    return lines
