"""Resuming a run so that it ends where the unbroken one would."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import Tensor

from .trainer.early_stopping import stopped_early
from .trainer.internals import EpochCallback, callbacks_of, continue_loop, epochs_started, loop_stage
from .trainer.saving import WholeFileIO

CHECKPOINT_KEY = "exact_resume"


class ExactResume(EpochCallback):
    """Makes saves atomic, and keeps in each checkpoint what Lightning leaves out.

    That is every rank's random state, the logged metrics, and the work that was still due in the step or the
    epoch. Each architecture callback is one of these; where a Trainer has several, the first acts.
    """

    _resumed: dict[str, Any] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._resumed = None
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = WholeFileIO()

    def on_save_checkpoint(self, trainer: Trainer, _: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._is_first(trainer):
            metrics = {name: torch.as_tensor(value).cpu() for name, value in trainer.callback_metrics.items()}
            checkpoint[CHECKPOINT_KEY] = {
                "stage": loop_stage(trainer),
                "epochs_started": epochs_started(trainer),
                "metrics": metrics,
                "random_states": _random_states(trainer),
            }

    def on_load_checkpoint(self, trainer: Trainer, _: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._is_first(trainer):
            self._resumed = checkpoint.get(CHECKPOINT_KEY)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        saved, self._resumed = self._resumed, None
        if saved is None or saved["epochs_started"] == 0:
            return
        trainer.callback_metrics.update(saved["metrics"])
        continue_loop(trainer, saved["stage"], saved["epochs_started"])
        if len(saved["random_states"]) == trainer.world_size:
            _set_random_state(trainer.strategy.root_device, saved["random_states"][trainer.global_rank])
        if stopped_early(trainer):
            trainer.should_stop = True

    def _is_first(self, trainer: Trainer) -> bool:
        return next(each for each in callbacks_of(trainer) if isinstance(each, ExactResume)) is self


def _random_states(trainer: Trainer) -> list[dict[str, Tensor]]:
    own = {"cpu": torch.get_rng_state()}
    if (device := trainer.strategy.root_device).type == "cuda":
        own["cuda"] = torch.cuda.get_rng_state(device)
    if trainer.world_size == 1 or not torch.distributed.is_initialized():
        return [own]
    states = [own] * trainer.world_size
    torch.distributed.all_gather_object(states, own)
    return states


def _set_random_state(device: torch.device, state: dict[str, Tensor]) -> None:
    torch.set_rng_state(state["cpu"].cpu())
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"].cpu(), device)
