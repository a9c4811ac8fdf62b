"""Driving a Trainer from inside someone else's program: seeded, silent unless asked, and leaving no trace."""

import logging
import re
import signal
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment  # type: ignore[attr-defined]

from zoo.callbacks import Change, architecture_callbacks
from zoo.callbacks.base import ArchitectureCallback
from zoo.callbacks.probing.sandbox import seeded
from zoo.callbacks.trainer.internals import leave_signals_alone
from zoo.datamodules import TabularDataModule
from zoo.models.base import TabularModule
from zoo.output import printable

MAX_EPOCHS = 150

# torch has one generator a process, so fits in several threads take turns.
_TURN = threading.RLock()
_CHATTY_LOGGERS = ("lightning.pytorch.utilities.rank_zero", "lightning.fabric.utilities.rank_zero")
_EPOCH_SCORES = {"train_loss": "loss", "val_accuracy": "val accuracy", "val_r2": "val R²"}
_ACTIONS = {"grow": "grew", "undo": "undid", "prune": "pruned"}
_STRETCH = 1.6  # each line ends this many times further into the run than the one before


def fit_quietly(
    module: LightningModule,
    data: LightningDataModule,
    callbacks: Sequence[Callback] = (),
    *,
    seed: int,
    max_epochs: int = MAX_EPOCHS,
    accelerator: str = "cpu",
    verbose: bool = False,
    **trainer_options: Any,
) -> None:
    """Train `module` in place on one device, and leave it on the CPU, in eval mode and free of its Trainer.

    A module that takes its sizes from the data ends as it would after `seed_everything(seed)` and
    `Trainer.fit`, provided that `data` has the same seed. `verbose` prints the data summary and an `EpochLog`.
    """
    callbacks = [_SummaryAndEpochLog(), *callbacks] if verbose else callbacks
    options: dict[str, Any] = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        # Other callbacks may read logged values, which barebones drops.
        "barebones": all(isinstance(callback, ArchitectureCallback) for callback in callbacks),
    }
    with _TURN, quiet(), torch.enable_grad():
        trainer = Trainer(
            accelerator=accelerator,
            devices=1,
            max_epochs=max_epochs,
            callbacks=[*callbacks],
            plugins=LightningEnvironment(),  # whichever cluster this process is part of, the fit is not
            **options | trainer_options,
        )
        leave_signals_alone(trainer)
        with seeded(seed, trainer.strategy.root_device), _interruptible():
            trainer.fit(module, datamodule=data)
    module.trainer = None
    module.zero_grad()
    module.eval()


class EpochLog(Callback):
    """Prints a line for each of ever longer stretches of epochs, so that any run fits a screen.

    It must precede the architecture callbacks, to see a model as it was scored and not as it is next changed.
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first_epoch = self._next_epoch = trainer.current_epoch
        self._n_printed = [len(each.history) for each in architecture_callbacks(trainer)]

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch - self._first_epoch >= (self._next_epoch - self._first_epoch) * _STRETCH:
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
        print("  ".join([f"{epochs:<14}{size:>11}", *scores, _summed(changes)]).rstrip(), flush=True)


class _SummaryAndEpochLog(EpochLog):
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(data := trainer.datamodule, TabularDataModule):  # type: ignore[attr-defined]
            print(*map(printable, data.summary()), sep="\n", flush=True)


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
        singular = "leaf" if model.size_unit == "leaves" else model.size_unit.removesuffix("s")
        return f"{model.size:,} {singular if model.size == 1 else model.size_unit}"
    return f"{sum(each.numel() for each in model.parameters()):,} parameters"


@contextmanager
def quiet() -> Iterator[None]:
    """Drops Lightning's tips and advice, but not a model's own warnings, and changes no logging level."""
    thread = threading.get_ident()

    def from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    for name in _CHATTY_LOGGERS:
        logging.getLogger(name).addFilter(from_elsewhere)
    try:
        # Lightning's advice is about a Trainer that the caller never sees.
        with (
            ignoring(PossibleUserWarning, FutureWarning, DeprecationWarning, module=r"lightning\."),
            ignoring(UserWarning, message="Total length of|TPU available"),
        ):
            yield
    finally:
        for name in _CHATTY_LOGGERS:
            logging.getLogger(name).removeFilter(from_elsewhere)


@contextmanager
def ignoring(*categories: type[Warning], message: str = "", module: str = "") -> Iterator[None]:
    """Ignores some warnings, then takes out its own filters and no others.

    `warnings.catch_warnings` puts a whole list back, and so loses or revives what other threads did meanwhile.
    """
    own = [("ignore", re.compile(message), category, re.compile(module), 0) for category in categories]
    filters: Any = warnings.filters
    filters[:0] = own
    try:
        yield
    finally:
        now: Any = warnings.filters  # another list, if another thread is inside `catch_warnings`
        for each in (filters, now):
            each[:] = [entry for entry in each if not any(entry is added for added in own)]


@contextmanager
def _interruptible() -> Iterator[None]:
    """Lightning answers Ctrl-C by ignoring further ones and exiting. This gives the caller the interrupt."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as stop:
        if not isinstance(stop.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, handler)
        raise stop.__context__ from None
