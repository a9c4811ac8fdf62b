"""A learning-rate schedule for a run whose length is not known in advance."""

import math
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .trainer.internals import training_epochs

_FALLING_SHARE = 0.4


class RoundSchedule(LRScheduler):
    """Lowers the rate to `floor` of its peak late in each epoch, so the model is settled when growth looks at it.

    When the callbacks call `finish`, or the Trainer's limit nears, one last fall over `finishing_epochs` takes
    the rate to zero, and the run stops. Step it after every optimizer step.
    """

    def __init__(self, optimizer: Optimizer, trainer: Trainer, finishing_epochs: int = 2, floor: float = 0.1):
        trainer.fit_loop.setup_data()
        self.epoch_steps = max(1, math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches))
        self.finishing_steps = finishing_epochs * self.epoch_steps
        self.floor = floor
        self.latest_finish = max(0.0, epochs_left(trainer) - finishing_epochs) * self.epoch_steps
        self.finish_step = math.inf
        super().__init__(optimizer)

    def finish(self) -> None:
        self.finish_step = min(self.finish_step, self.last_epoch)

    @property
    def done(self) -> bool:
        return self.last_epoch >= self.finish_step + self.finishing_steps

    def get_lr(self) -> list[Any]:
        step = self.last_epoch
        into_finish = step - min(self.finish_step, self.latest_finish)
        if into_finish >= 0:
            factor = max(0.0, 1 - into_finish / self.finishing_steps)
        else:
            factor = min(1.0, self.floor + (1 - step % self.epoch_steps / self.epoch_steps) / _FALLING_SHARE)
        return [rate * factor for rate in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        # The limit belongs to the Trainer: a run may be resumed with a higher one.
        return {key: value for key, value in super().state_dict().items() if key != "latest_finish"}


def round_schedules(trainer: Trainer) -> list[RoundSchedule]:
    return [
        each.scheduler for each in trainer.lr_scheduler_configs if isinstance(each.scheduler, RoundSchedule)
    ]


def epochs_left(trainer: Trainer) -> float:
    """How many more epochs the Trainer's limits allow, counting the current one."""
    left = math.inf
    if (max_epochs := training_epochs(trainer)) is not None and max_epochs >= 0:
        left = max_epochs - trainer.current_epoch
    if trainer.max_steps >= 0 and 0 < trainer.num_training_batches < math.inf:
        epoch_steps = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        left = min(left, (trainer.max_steps - trainer.global_step) / epoch_steps)
    return left
