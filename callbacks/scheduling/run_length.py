"""How long a run is, and how much of it is left."""

import math
from dataclasses import dataclass
from typing import Self

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Timer

from ..trainer.internals import callbacks_of, training_epochs

# A run that has no limit, or that may stop early, is planned as if it had at most so many epochs.
_EPOCHS_OF_AN_OPEN_RUN = 20


class StepLimit(Callback):
    """A callback that ends the run at `max_steps`, which it may change as the run goes."""

    max_steps: float = math.inf


def timer_of(trainer: Trainer) -> Timer | None:
    """The callback that holds the Trainer's `max_time`, if it has one."""
    timers = (each for each in callbacks_of(trainer) if isinstance(each, Timer))
    return next((each for each in timers if each.time_remaining() is not None), None)


@dataclass(frozen=True)
class RunLength:
    """A Trainer's limits, and its progress towards them at one moment. Steps are optimizer steps.

    A length that is unlimited or unknown, such as the epoch of a loader that has no `len`, is infinite.

    Attributes:
        epoch_steps: The steps in one epoch.
        epoch, step: The epochs and the steps that have been completed.
    """

    epoch_steps: float
    max_epochs: float
    max_steps: float
    epoch: int
    step: int

    @classmethod
    def of(cls, trainer: Trainer) -> Self:
        steps = trainer.num_training_batches / trainer.accumulate_grad_batches
        limits = (each.max_steps for each in callbacks_of(trainer) if isinstance(each, StepLimit))
        return cls(
            epoch_steps=max(1, math.ceil(steps)) if steps < math.inf else steps,
            max_epochs=_limit(training_epochs(trainer)),
            max_steps=min([_limit(trainer.max_steps), *limits]),
            epoch=trainer.current_epoch,
            step=trainer.global_step,
        )

    @property
    def steps(self) -> float:
        """The steps of the whole run."""
        return min(max(self.max_epochs, 1) * self.epoch_steps, self.max_steps)

    @property
    def epochs_left(self) -> float:
        """The epochs that are still to come, counting the current one."""
        in_steps = (
            (self.max_steps - self.step) / self.epoch_steps if self.epoch_steps < math.inf else math.inf
        )
        return min(self.max_epochs - self.epoch, in_steps)


def planned_steps(trainer: Trainer) -> float:
    """The steps to plan for. Infinite only for a loader of unknown length."""
    length = RunLength.of(trainer)
    if length.steps == math.inf or trainer.early_stopping_callbacks:
        return min(length.steps, _EPOCHS_OF_AN_OPEN_RUN * length.epoch_steps)
    return length.steps


def _limit(value: int | None) -> float:
    """Lightning writes "no limit" as None or -1."""
    return math.inf if value is None or value < 0 else value
