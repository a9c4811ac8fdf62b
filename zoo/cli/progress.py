"""Training progress that fits a screen, however long the run and however often the model changes."""

import shutil
import sys
import time
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar

from zoo.callbacks import ArchitectureCallback, Change
from zoo.cli.report import model_size

_REDRAW_SECONDS = 0.1
_STRETCH = 1.6  # each line ends this many times further into the run than the one before
_METRICS = {"train_loss": "loss", "val_accuracy": "val accuracy", "val_r2": "val R²"}
_VERBS = {"grow": "grew", "undo": "undid", "prune": "pruned"}


class Progress(ProgressBar):
    """Prints a line for each of ever longer stretches of epochs, and on a terminal a live line below them.

    It must precede the architecture callbacks, to see a model as it was scored and not as it is next changed.
    """

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._drawn_at = 0.0

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def print(self, *args: Any, **kwargs: Any) -> None:
        if self._enabled:
            self._draw("")
            print(*args, **kwargs)
            sys.stdout.flush()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_epoch = self._next_untold = trainer.current_epoch
        self._told_changes = [len(each.history) for each in ArchitectureCallback.team(trainer)]

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trained, told = (epoch - self._first_epoch for epoch in (trainer.current_epoch, self._next_untold))
        if trained >= told * _STRETCH:
            self._tell(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if time.monotonic() - self._drawn_at > _REDRAW_SECONDS:
            self._drawn_at = time.monotonic()
            bar = "#" * round(12 * batch_idx / self.total_train_batches)
            self._draw(f"{_status(f'epoch {trainer.current_epoch}', trainer)}  [{bar:.<12}]")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._tell(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._draw("")

    def _tell(self, trainer: Trainer) -> None:
        first, last = self._next_untold, trainer.current_epoch - 1
        if last < first:
            return
        histories = [each.history for each in ArchitectureCallback.team(trainer)]
        changes = [
            each
            for told, history in zip(self._told_changes, histories, strict=True)
            for each in history[told:]
        ]
        self._next_untold, self._told_changes = last + 1, [len(history) for history in histories]
        epochs = f"epoch {last}" if first == last else f"epochs {first}-{last}"
        self.print(f"{_status(epochs, trainer)}  {_summed(changes)}".rstrip())

    def _draw(self, line: str) -> None:
        if self._enabled and sys.stdout.isatty():
            print(f"\r{line[: shutil.get_terminal_size().columns - 1]}\x1b[K", end="", flush=True)


def _status(epochs: str, trainer: Trainer) -> str:
    logged = trainer.callback_metrics
    scores = [f"{label} {float(logged[name]):.3f}" for name, label in _METRICS.items() if name in logged]
    return "  ".join([f"{epochs:<14}{model_size(trainer.lightning_module):>11}", *scores])


def _summed(changes: Sequence[Change]) -> str:
    """As in "grew 12, pruned 3"."""
    parts = []
    for action, verb in _VERBS.items():
        if steps := [abs(each.size_after - each.size_before) for each in changes if each.action == action]:
            at_same_size = "went back" if action == "undo" else "thinned gates"
            parts.append(f"{verb} {sum(steps):,}" if sum(steps) else at_same_size)
    return ", ".join(parts)
