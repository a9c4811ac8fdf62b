"""Bringing a fit's results from spawned workers back to the parent, where Lightning runs no callback."""

from collections.abc import Callable
from functools import partial
from inspect import currentframe
from pathlib import Path
from tempfile import NamedTemporaryFile
from traceback import walk_stack
from typing import Any

import torch
from lightning.pytorch import Trainer

from ..protocols import Returning
from .internals import callbacks_of


def _returning(trainer: Trainer) -> dict[str, Returning]:
    everything = {"module": trainer.lightning_module} | {
        each.state_key: each for each in callbacks_of(trainer)
    }
    return {key: each for key, each in everything.items() if isinstance(each, Returning)}


def send_results_to_parent(trainer: Trainer) -> None:
    """In a spawned worker, have this Trainer's launcher add what each `Returning` object needs to its results."""
    launcher: Any = trainer.strategy.launcher
    if hasattr(launcher, "get_extra_results") and "get_extra_results" not in vars(launcher):
        launcher.get_extra_results = partial(_with_states, launcher.get_extra_results)


def _with_states(usual: Callable[[Trainer], dict[str, Any]], trainer: Trainer) -> dict[str, Any]:
    # A file, because the launcher reads its queue only once the workers have ended: a full one would hang.
    with NamedTemporaryFile(suffix=".ckpt", delete=False) as file:
        torch.save({key: each.state_for_parent(trainer) for key, each in _returning(trainer).items()}, file)
    return usual(trainer) | {"returning": _Delivery(file.name)}


class _Delivery:
    """Calls `_receive` when the parent unpickles it, which is the only code of ours that runs there."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self.path,)


def _receive(path: str) -> None:
    states = torch.load(path, map_location="cpu", weights_only=True)
    Path(path).unlink()
    # The results are read inside `launcher.launch(..., trainer=trainer)`.
    held = (frame.f_locals.get("trainer") for frame, _ in walk_stack(currentframe()))
    trainer = next(each for each in held if isinstance(each, Trainer))
    for key, each in _returning(trainer).items():
        if key in states:
            each.adopt_from_worker(trainer, states[key])
