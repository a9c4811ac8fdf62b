"""Bringing a fit's results from spawned workers back to the parent, where Lightning runs no callback."""

from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from lightning.pytorch import Trainer

from .internals import callbacks_of, wrap_spawn_launcher


@runtime_checkable
class Returning(Protocol):
    """A callback or LightningModule whose twin in the parent process needs more than the weights."""

    def state_for_parent(self, trainer: Trainer) -> dict[str, Any]:
        """Plain values and tensors."""

    def adopt_from_worker(self, trainer: Trainer, state: dict[str, Any]) -> None:
        """Runs before the parent's module loads the weights."""


def _returning(trainer: Trainer) -> dict[str, Returning]:
    everything = {"module": trainer.lightning_module} | {
        each.state_key: each for each in callbacks_of(trainer)
    }
    return {key: each for key, each in everything.items() if isinstance(each, Returning)}


def _parcel(weights_path: str) -> Path:
    # A file, because the launcher reads its queue only once the workers have ended: a full one would hang.
    return Path(weights_path).with_suffix(".returning")


def _send(trainer: Trainer, weights_path: str) -> None:
    if states := {key: each.state_for_parent(trainer) for key, each in _returning(trainer).items()}:
        torch.save(states, _parcel(weights_path))


def _receive(trainer: Trainer, weights_path: str) -> None:
    if not _parcel(weights_path).exists():
        return
    states = torch.load(_parcel(weights_path), map_location="cpu", weights_only=True)
    _parcel(weights_path).unlink()
    for key, each in _returning(trainer).items():
        if key in states:
            each.adopt_from_worker(trainer, states[key])


wrap_spawn_launcher(_send, _receive)
