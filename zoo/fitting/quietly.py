"""A fit inside someone else's program. It is seeded and silent, and leaves the state of the process as it was."""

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
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.plugins.environments import LightningEnvironment  # type: ignore[attr-defined]

from zoo.callbacks.base import ArchitectureCallback
from zoo.callbacks.probing.sandbox import seeded
from zoo.callbacks.scheduling.deadline import Deadline
from zoo.callbacks.trainer.internals import leave_signals_alone
from zoo.fitting.epoch_log import EpochLog

MAX_EPOCHS = 150  # only a safeguard: a fit ends by itself once the model's size is settled

# torch has one random generator for each process, so fits in several threads must take turns.
_FIT_LOCK = threading.RLock()
_CHATTY_LOGGERS = ("lightning.pytorch.utilities.rank_zero", "lightning.fabric.utilities.rank_zero")


def watches_validation(callback: Callback) -> bool:
    """Whether rows must be held out for this callback."""
    if isinstance(callback, ArchitectureCallback):
        return callback.policy.needs_validation
    return isinstance(callback, EarlyStopping) and callback.monitor.startswith("val")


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
    `Trainer.fit`, provided that `data` has the same seed. `verbose` prints an `EpochLog`.
    """
    callbacks = [EpochLog(), *callbacks] if verbose else callbacks
    options: dict[str, Any] = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        # Other callbacks may read logged values, which barebones drops.
        "barebones": all(isinstance(each, ArchitectureCallback | Deadline) for each in callbacks),
    }
    with _FIT_LOCK, quiet(), torch.enable_grad():
        trainer = Trainer(
            accelerator=accelerator,
            devices=1,
            max_epochs=max_epochs,
            callbacks=[*callbacks],
            plugins=LightningEnvironment(),  # else Lightning would join a SLURM or torchrun job round us
            **options | trainer_options,
        )
        leave_signals_alone(trainer)
        with seeded(seed, trainer.strategy.root_device), interruptible():
            trainer.fit(module, datamodule=data)
    module.trainer = None
    module.zero_grad()
    module.eval()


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

    `warnings.catch_warnings` restores the whole list of filters, which undoes what other threads did meanwhile.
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
def interruptible() -> Iterator[None]:
    """On Ctrl-C, Lightning ignores further ones and exits. This restores the handler and raises KeyboardInterrupt."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as stop:
        if not isinstance(stop.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, handler)
        raise stop.__context__ from None
