"""Keeping a small model on one thread."""

from itertools import chain

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

# Rows in a batch times weights: about the multiplications of a forward pass.
_WORK_WORTH_SHARING = 2**24


class ThreadLimit(Callback):
    """Trains on one thread until a step is large enough to share, and gives torch its threads back afterwards.

    In a small step the threads mostly wait for each other, and on a busy machine for one that is not running.
    """

    _allowed: int | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._allowed = torch.get_num_threads()
        self.on_train_epoch_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._allowed is not None and self._allowed > 1:
            rows = getattr(trainer.train_dataloader, "batch_size", None) or 1
            weights = sum(each.numel() for each in chain(pl_module.parameters(), pl_module.buffers()))
            torch.set_num_threads(self._allowed if rows * weights >= _WORK_WORTH_SHARING else 1)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._allowed is not None:
            torch.set_num_threads(self._allowed)
            self._allowed = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_fit_end(trainer, pl_module)
