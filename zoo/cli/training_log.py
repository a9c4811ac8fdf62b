"""What the verbs say of a run: its device, its progress, and the model's scores and size."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from rich.progress import Progress

from zoo.callbacks import Change, architecture_callbacks
from zoo.cli.terminal import progress_bar
from zoo.datamodules import TabularDataModule
from zoo.evaluation.ranking import is_imbalanced
from zoo.models.base import TabularModule

Split = Literal["val", "test"]

_SPLIT_NAMES = {"val": "Validation", "test": "Test"}
_SCORE_NAMES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "auroc": "AUROC",
    "f1": "macro F1",
    "r2": "R²",
    "rmse": "RMSE",
    "loss": "log loss",
}
_EPOCH_SCORES = {"train_loss": "loss", "val_accuracy": "val accuracy", "val_r2": "val R²"}
_ACTIONS = {"grow": "grew", "undo": "undid", "prune": "pruned"}
_STRETCH = 1.6  # each line ends this many times further into the run than the one before


class TrainingLog(Callback):
    """Prints a line for each of ever longer stretches of epochs, so that any run fits a screen.

    A terminal also gets a bar for the batches. It must precede the architecture callbacks, to see a model as
    it was scored and not as it is next changed.
    """

    _bar: Progress | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_epoch = self._next_epoch = trainer.current_epoch
        self._n_printed = [len(each.history) for each in architecture_callbacks(trainer)]
        if trainer.is_global_zero and sys.stdout.isatty() and sys.stderr.isatty():
            self._bar = progress_bar(disable=False)
            self._task = self._bar.add_task("")
            self._bar.start()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch - self._first_epoch >= (self._next_epoch - self._first_epoch) * _STRETCH:
            self._print_stretch(trainer)

    def on_train_batch_start(self, trainer: Trainer, _: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._bar:
            epoch = f"epoch {trainer.current_epoch}"
            total = None if math.isinf(trainer.num_training_batches) else trainer.num_training_batches
            self._bar.update(self._task, description=epoch, completed=batch_idx, total=total)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close_bar()
        self._print_stretch(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close_bar()

    def _close_bar(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _print_stretch(self, trainer: Trainer) -> None:
        first, last = self._next_epoch, trainer.current_epoch - 1
        if last < first or not trainer.is_global_zero:
            return
        histories = [each.history for each in architecture_callbacks(trainer)]
        changes = [
            each for n, history in zip(self._n_printed, histories, strict=True) for each in history[n:]
        ]
        self._next_epoch, self._n_printed = last + 1, [len(history) for history in histories]
        epochs = f"epoch {last}" if first == last else f"epochs {first}-{last}"
        logged = trainer.callback_metrics
        scores = [
            f"{label} {float(logged[name]):.3f}" for name, label in _EPOCH_SCORES.items() if name in logged
        ]
        size = model_size(trainer.lightning_module)
        print("  ".join([f"{epochs:<14}{size:>11}", *scores, _summed(changes)]).rstrip(), flush=True)


def _summed(changes: Sequence[Change]) -> str:
    """As in "grew 12, pruned 3"."""
    parts = []
    for action, verb in _ACTIONS.items():
        if steps := [abs(each.size_after - each.size_before) for each in changes if each.action == action]:
            at_same_size = "went back" if action == "undo" else "thinned gates"
            parts.append(f"{verb} {sum(steps):,}" if sum(steps) else at_same_size)
    return ", ".join(parts)


def device_line(trainer: Trainer) -> str:
    processes = f", in {trainer.world_size} processes" * (trainer.world_size > 1)
    cpu_only = f" (torch {torch.__version__} is built without GPU support)"
    build = cpu_only if torch.accelerator.current_accelerator() is None else ""
    return f"Device: {trainer.strategy.root_device}{processes}{build}"


def model_size(model: LightningModule) -> str:
    if isinstance(model, TabularModule):
        singular = "leaf" if model.size_unit == "leaves" else model.size_unit.removesuffix("s")
        return f"{model.size:,} {singular if model.size == 1 else model.size_unit}"
    return f"{sum(each.numel() for each in model.parameters()):,} parameters"


def model_line(model: LightningModule) -> str:
    return f"Model: {type(model).__name__} with {model_size(model)}"


def score_lines(split: Split, scores: Mapping[str, float], data: Any) -> list[str]:
    """As in "Test accuracy 0.972 on 360 rows", and the other scores below it."""
    scores = {name.removeprefix(f"{split}_"): value for name, value in scores.items()}
    if not isinstance(data, TabularDataModule) or not scores.keys() & {"accuracy", "r2"}:
        return [f"{_SPLIT_NAMES[split]} {name} {value:.4g}" for name, value in scores.items()]
    y = (data.test_rows if split == "test" else data.val_rows).y
    hidden = (
        {"loss"}
        if data.classes is None
        else set()
        if is_imbalanced(y.cpu())
        else {"balanced_accuracy", "auroc"}
    )
    headline, *others = (
        f"{label} {scores[name]:{'.4g' if name == 'rmse' else '.3f'}}"
        for name, label in _SCORE_NAMES.items()
        if name in scores.keys() - hidden
    )
    return [f"{_SPLIT_NAMES[split]} {headline} on {len(y):,} rows ({', '.join(others)})"]
