"""Driving a Trainer from inside someone else's program: seeded, silent, and leaving no trace."""

import logging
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

from zoo.callbacks.base import ArchitectureCallback
from zoo.callbacks.probing.randomness import seeded
from zoo.callbacks.trainer.internals import leave_signals_alone

MAX_EPOCHS = 150

# torch has one generator a process, so fits in several threads take turns.
_TURN = threading.RLock()
_CHATTY_LOGGERS = ("lightning.pytorch.utilities.rank_zero", "lightning.fabric.utilities.rank_zero")


def fit_quietly(
    module: LightningModule,
    data: LightningDataModule,
    callbacks: Sequence[Callback] = (),
    *,
    seed: int,
    max_epochs: int = MAX_EPOCHS,
    accelerator: str = "cpu",
    **trainer_options: Any,
) -> None:
    """Train `module` in place on one device, and leave it on the CPU, in eval mode and free of its Trainer.

    A module that takes its sizes from the data ends as it would after `seed_everything(seed)` and
    `Trainer.fit`, provided that `data` has the same seed.
    """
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


@contextmanager
def quiet() -> Iterator[None]:
    """Drops Lightning's tips and advice, but not a model's own warnings, and changes no logging level."""
    thread = threading.get_ident()

    def from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    for name in _CHATTY_LOGGERS:
        logging.getLogger(name).addFilter(from_elsewhere)
    try:
        with warnings.catch_warnings():
            # Lightning's advice is about a Trainer that the caller never sees.
            for category in (PossibleUserWarning, FutureWarning, DeprecationWarning):
                warnings.filterwarnings("ignore", category=category, module=r"lightning\.")
            warnings.filterwarnings("ignore", "Total length of|TPU available")
            yield
    finally:
        for name in _CHATTY_LOGGERS:
            logging.getLogger(name).removeFilter(from_elsewhere)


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
