"""Printing a fit's progress."""

import math
import time
from collections.abc import Sequence

from lightning.pytorch import Callback, LightningModule, Trainer

from zoo.callbacks import Change, architecture_callbacks
from zoo.callbacks.scheduling.deadline import deadline_of
from zoo.models.base import TabularModule
from zoo.output import counted

_EPOCH_SCORES = {"train_loss": "loss", "val_accuracy": "val accuracy", "val_r2": "val R²"}
_ACTIONS = {"grow": "grew", "undo": "undid", "prune": "pruned"}
_STRETCH = 1.6  # each line ends this many times further into the run than the one before
_LONG_SECONDS = 10.0  # after so long a run shows its times, and no line waits longer than this and an epoch


class EpochLog(Callback):
    """Prints how the model is trained, and then one line for each stretch of epochs.

    The stretches grow geometrically, so that any run fits a screen. It must come before the callbacks that grow and
    prune, so that it prints the size that the scores belong to.
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_epoch = self._next_epoch = trainer.current_epoch
        self._n_printed = [len(each.history) for each in architecture_callbacks(trainer)]
        self._started = self._printed_at = time.monotonic()
        # The command's --optimizer replaces this method, and the model's recipe with it.
        as_planned = isinstance(pl_module, TabularModule) and "configure_optimizers" not in vars(pl_module)
        if as_planned and trainer.is_global_zero and (recipe := getattr(pl_module, "recipe", None)):
            print(f"Training: {recipe}", flush=True)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_due = (
            trainer.current_epoch - self._first_epoch >= (self._next_epoch - self._first_epoch) * _STRETCH
        )
        if is_due or time.monotonic() - self._printed_at > _LONG_SECONDS:
            self._print_stretch(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._print_stretch(trainer)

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
        self._printed_at = time.monotonic()
        elapsed = self._printed_at - self._started
        times = [f"{elapsed:.0f} s"] * (elapsed > _LONG_SECONDS) + time_left(trainer)
        print("  ".join([f"{epochs:<14}{size:>11}", *scores, *times, _summed(changes)]).rstrip(), flush=True)


def time_left(trainer: Trainer) -> list[str]:
    """Known only under `max_time`, since a model otherwise trains for as long as it gains."""
    deadline = deadline_of(trainer)
    return (
        [f"{max(0, deadline.seconds_left):.0f} s left"]
        if deadline and deadline.seconds_left < math.inf
        else []
    )


def _summed(changes: Sequence[Change]) -> str:
    """As in "grew 12, pruned 3"."""
    parts = []
    for action, verb in _ACTIONS.items():
        if steps := [abs(each.size_after - each.size_before) for each in changes if each.action == action]:
            at_same_size = "went back" if action == "undo" else "pruned inputs"
            parts.append(f"{verb} {sum(steps):,}" if sum(steps) else at_same_size)
    return ", ".join(parts)


def model_size(model: LightningModule) -> str:
    if isinstance(model, TabularModule):
        return counted(model.size, model.size_unit)
    return counted(sum(each.numel() for each in model.parameters()), "parameters")
