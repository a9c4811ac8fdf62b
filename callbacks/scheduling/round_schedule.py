"""A learning-rate schedule for a run whose length is not known in advance."""

import math
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .run_length import RunLength

_FALLING_SHARE = 0.4  # the rate falls over this last share of each epoch, and trains at its peak before


class RoundSchedule(LRScheduler):
    """Decays the learning rate within each epoch, so that growth always measures a model that has converged.

    The rate stays at its peak for the first part of an epoch, and then falls linearly to `floor` of it. When the
    callbacks have finished, or a limit of the Trainer nears, a last decay over `finishing_epochs` takes it to zero and
    the run stops. Step this scheduler after every optimizer step.

    A loader with no length trains at the peak through its first epoch, which shows how long an epoch is.

    Args:
        optimizer: The optimizer, whose rates are the peak.
        trainer: The Trainer, whose loader and limits give the lengths.
        finishing_epochs: The epochs of the last decay.
        floor: The share of the peak to which the rate falls in each epoch.

    Example:
        >>> def configure_optimizers(self):
        ...     optimizer = torch.optim.Adam(self.parameters())
        ...     return [optimizer], [{"scheduler": RoundSchedule(optimizer, self.trainer), "interval": "step"}]
    """

    def __init__(self, optimizer: Optimizer, trainer: Trainer, finishing_epochs: int = 2, floor: float = 0.1):
        trainer.fit_loop.setup_data()
        self.floor = floor
        self.finish_step = self.deadline_step = math.inf
        self._finishing_epochs = finishing_epochs
        self._length = RunLength.of(trainer)
        self._streaming_trainer = trainer if self._length.epoch_steps == math.inf else None
        self._plan(self._length.epoch_steps)
        super().__init__(optimizer)

    def _plan(self, epoch_steps: float) -> None:
        self.epoch_steps = epoch_steps
        length = replace(self._length, epoch_steps=epoch_steps)
        if epoch_steps == math.inf:  # the stream may never end, so only a limit in steps can be planned for
            self.finishing_steps = _FALLING_SHARE * (length.max_steps - length.step)
            self.latest_finish = (1 - _FALLING_SHARE) * (length.max_steps - length.step)
        else:
            self.finishing_steps = self._finishing_epochs * epoch_steps
            self.latest_finish = max(0.0, length.epochs_left - self._finishing_epochs) * epoch_steps

    def step(self, epoch: int | None = None) -> None:
        trainer = self._streaming_trainer
        if trainer and self.epoch_steps == math.inf and self.last_epoch >= 0 and trainer.is_last_batch:
            self._plan(self.last_epoch + 1)
        super().step(epoch)

    def finish(self) -> None:
        """Begin the last decay now, unless it has begun, or a deadline is about to begin it."""
        if not (self.out_of_time and self.finishing_steps):
            self.finish_step = min(self.finish_step, self.last_epoch)

    def end_within(self, steps: float) -> None:
        """Reach a rate of zero after so many more steps at the latest. A `Deadline` calls this after each step."""
        self.deadline_step = self.last_epoch + steps

    @property
    def out_of_time(self) -> bool:
        """Whether a deadline leaves no whole epoch before the last decay."""
        return self.deadline_step - self.last_epoch < self.finishing_steps + self.epoch_steps

    @property
    def done(self) -> bool:
        """Whether the decay that `finish` began is over, so that the run should stop."""
        return self.last_epoch >= self.finish_step + self.finishing_steps

    @property
    def in_last_epoch(self) -> bool:
        """Whether the last decay has begun, and at most an epoch of it is left."""
        into_finish = self.last_epoch - min(self.finish_step, self.latest_finish)
        ends = into_finish >= max(0.0, self.finishing_steps - self.epoch_steps)
        return ends or self.deadline_step - self.last_epoch < self.epoch_steps

    def get_lr(self) -> list[Any]:
        step = self.last_epoch
        into_finish = step - min(self.finish_step, self.latest_finish)
        left = 1 - into_finish / max(self.finishing_steps, 1) if into_finish >= 0 else math.inf
        if self.deadline_step < math.inf:
            left = min(
                left, (self.deadline_step - step) / max(min(self.finishing_steps, self.deadline_step), 1)
            )
        if left <= 1:
            factor = max(0.0, left)
        else:
            factor = min(1.0, self.floor + (1 - step % self.epoch_steps / self.epoch_steps) / _FALLING_SHARE)
        return [rate * factor for rate in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        # The limits belong to the Trainer: a run may be resumed with higher ones.
        limits = "latest_finish", "deadline_step", "_finishing_epochs", "_length", "_streaming_trainer"
        return {key: value for key, value in super().state_dict().items() if key not in limits}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The position is kept in epochs, since a resumed run may have another batch size or number of devices."""
        super().load_state_dict(state_dict)
        stored, own = self.epoch_steps, self._length.epoch_steps
        if stored != own and max(stored, own) < math.inf:
            self.last_epoch = round(self.last_epoch * own / stored)
            self.finish_step = self.finish_step * own / stored
        self._plan(own if own < math.inf else stored)
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate


class RoundSchedules(list[RoundSchedule]):
    """The round schedules of a Trainer, one for each optimizer that has one. Without any, every answer is False."""

    @property
    def finishing(self) -> bool:
        """Whether the callbacks have settled the model's size."""
        return any(each.finish_step < math.inf for each in self)

    @property
    def out_of_time(self) -> bool:
        return any(each.out_of_time for each in self)

    @property
    def in_last_epoch(self) -> bool:
        return any(each.in_last_epoch for each in self)

    @property
    def done(self) -> bool:
        return any(each.done for each in self)


def round_schedules(trainer: Trainer) -> RoundSchedules:
    schedulers = (each.scheduler for each in trainer.lr_scheduler_configs)
    return RoundSchedules(each for each in schedulers if isinstance(each, RoundSchedule))
