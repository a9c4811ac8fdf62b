"""Resuming a run so that it ends where the unbroken one would."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import Tensor

from ..migrations import migrate
from ..probing.sandbox import WITH_GENERATOR
from ..trainer.early_stopping import stopped_early
from ..trainer.internals import callbacks_of, continue_loop, epochs_started, loop_stage
from ..trainer.spawning import send_results_to_parent
from .saving import WholeFileIO

CHECKPOINT_KEY = "exact_resume"


class ExactResume(Callback):
    """Makes saves atomic, and keeps in each checkpoint what Lightning leaves out.

    That is every rank's random state, the logged metrics, what `BaseFinetuning` has thawed, and the work that was
    still due in the step or the epoch. Each architecture callback is one, and our models add one. Where a
    Trainer has several, the first acts.

    Example:
        >>> trainer = Trainer(devices=1, logger=False, callbacks=[ExactResume()])
    """

    _resumed: dict[str, Any] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._resumed = None
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = WholeFileIO()
        if stage == "fit":
            send_results_to_parent(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if CHECKPOINT_KEY not in checkpoint:
            metrics = {name: torch.as_tensor(value).cpu() for name, value in trainer.callback_metrics.items()}
            checkpoint[CHECKPOINT_KEY] = {
                "stage": loop_stage(trainer),
                "epochs_started": epochs_started(trainer),
                "metrics": metrics,
                "random_states": _random_states(trainer),
                "thawed": {name: getattr(*flag) for name, flag in _finetuning_flags(trainer).items()},
            }

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        migrate(checkpoint, pl_module)
        # Taken out, so that no other `ExactResume` acts on it too.
        self._resumed = checkpoint.pop(CHECKPOINT_KEY, None)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        saved, self._resumed = self._resumed, None
        if saved is None or saved["epochs_started"] == 0:
            return
        trainer.callback_metrics.update(saved["metrics"])
        continue_loop(trainer, saved["stage"], saved["epochs_started"])
        if len(saved["random_states"]) == trainer.world_size:
            _set_random_state(trainer.strategy.root_device, saved["random_states"][trainer.global_rank])
        for name, flag in _finetuning_flags(trainer).items():
            if name in saved["thawed"]:
                setattr(*flag, saved["thawed"][name])
        if stopped_early(trainer):
            trainer.should_stop = True


def _finetuning_flags(trainer: Trainer) -> dict[str, tuple[object, str]]:
    """The owner and the name of each flag that `BaseFinetuning` sets, and on a resume would leave frozen."""
    if not any(isinstance(each, BaseFinetuning) for each in callbacks_of(trainer)):
        return {}
    root = trainer.lightning_module
    norms = {name: each for name, each in root.named_modules() if hasattr(each, "track_running_stats")}
    return {name: (each, "requires_grad") for name, each in root.named_parameters()} | {
        name: (each, "track_running_stats") for name, each in norms.items()
    }


def _random_states(trainer: Trainer) -> list[dict[str, Tensor]]:
    own = {"cpu": torch.get_rng_state()}
    if (device := trainer.strategy.root_device).type in WITH_GENERATOR:
        own[device.type] = torch.get_device_module(device).get_rng_state(device)
    if trainer.world_size == 1 or not torch.distributed.is_initialized():
        return [own]
    states = [own] * trainer.world_size
    torch.distributed.all_gather_object(states, own)
    return states


def _set_random_state(device: torch.device, state: dict[str, Tensor]) -> None:
    torch.set_rng_state(state["cpu"].cpu())
    if device.type in WITH_GENERATOR and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type].cpu(), device)
