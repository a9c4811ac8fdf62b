"""Keeping a small model on one thread."""

import os
from itertools import chain
from multiprocessing import current_process

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

# Rows in a batch times unfrozen weights, about a forward pass's multiplications. Below this, threads do not help.
_WORK_WORTH_SHARING = 2**24


class ThreadLimit(Callback):
    """Trains on one thread until a step is large enough to share, and gives torch its threads back afterwards.

    In a small step the threads mostly wait for each other, and on a busy machine for one that is not running.
    For the same reason a worker of a `multiprocessing` pool stays on one thread, unless `OMP_NUM_THREADS` gives it
    more. joblib's own workers are told their share of the cores in that way.
    """

    _allowed: int | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._allowed = torch.get_num_threads()
        self.on_train_epoch_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._allowed is not None and self._allowed > 1:
            rows = getattr(trainer.train_dataloader, "batch_size", None) or 1
            learning = (each for each in pl_module.parameters() if each.requires_grad)
            work = rows * sum(each.numel() for each in chain(learning, pl_module.buffers()))
            in_a_pool = current_process().daemon and "OMP_NUM_THREADS" not in os.environ
            torch.set_num_threads(self._allowed if work >= _WORK_WORTH_SHARING and not in_a_pool else 1)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._allowed is not None:
            torch.set_num_threads(self._allowed)
            self._allowed = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_fit_end(trainer, pl_module)
