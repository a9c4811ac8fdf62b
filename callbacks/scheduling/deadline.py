"""Ending a run on time, and finished: with its model pruned and its learning rate at zero."""

import math
import time
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from ..trainer.internals import callbacks_of
from .round_schedule import round_schedules
from .run_length import RunLength, StepLimit, timer_of

_PLANNED_SHARE = 0.97  # of the time that is left at the start; the rest is for what follows the last step
_DECAY = 0.9  # of the moving average of a step's time, which must soon follow a model that has grown


class Deadline(StepLimit):
    """Turns the Trainer's `max_time` into a limit in steps, which schedules and policies plan for like `max_steps`.

    After each step it works out how many more will fit, from the time that the latest steps took and that of the last
    pause between two epochs. Lightning's own `Timer` only stops a run, and does not count the set-up. The zoo's models
    add this callback by themselves.

    The clock starts when the callback is made, so make it before the data are read.

    Attributes:
        seconds_left: Those until the deadline, as of the last step.
    """

    def __init__(self) -> None:
        self._started: float | None = time.monotonic()
        self.seconds_left = self._end = math.inf

    def seconds_to_train(self, trainer: Trainer) -> float:
        """The seconds that `max_time` leaves for training, after the set-up and a resumed run's earlier part."""
        timer, now = timer_of(trainer), time.monotonic()
        allowed = math.inf if timer is None else timer.time_remaining() or 0.0
        return (allowed - (now - (self._started or now))) * _PLANNED_SHARE

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._started = self._started or time.monotonic()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._last = time.monotonic()
        self._end, self._n_steps = self._last + self.seconds_to_train(trainer), 0
        self._step_seconds = self._pause = 0.0
        if self._end <= self._last:
            rank_zero_warn("max_time is over before the first step, so the model learns next to nothing.")
        self._seen = trainer.current_epoch, trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        epoch, step = self._seen
        if self._end == math.inf or trainer.global_step == step:
            return
        now, self._seen = time.monotonic(), (trainer.current_epoch, trainer.global_step)
        seconds, self._last = (now - self._last) / (trainer.global_step - step), now
        if trainer.current_epoch > epoch:
            self._pause = max(0.0, seconds - self._step_seconds)
        elif step:  # the first step of all also pays for one-off work
            self._n_steps += 1
            self._step_seconds += (seconds - self._step_seconds) * max(1 - _DECAY, 1 / self._n_steps)
        self.seconds_left = self._end - now
        steps_left = trainer.strategy.broadcast(self._steps_left(trainer))
        self.max_steps = trainer.global_step + steps_left
        for schedule in round_schedules(trainer):
            schedule.end_within(steps_left)
        if not steps_left:
            trainer.should_stop = True

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._started, self.max_steps = None, math.inf

    def _steps_left(self, trainer: Trainer) -> float:
        """The pause between epochs is spread over the steps. The last pruning and scoring take about two more."""
        if trainer.global_step >= self.max_steps:
            return 0
        fewest = 1 if round_schedules(trainer) else 0  # in which a schedule takes the rate to zero
        seconds = self.seconds_left - 2 * self._pause
        each = self._step_seconds + self._pause / RunLength.of(trainer).epoch_steps
        if seconds <= 0:
            return fewest
        return max(fewest, int(seconds / each)) if each else math.inf


def deadline_of(trainer: Trainer) -> Deadline | None:
    return next((each for each in callbacks_of(trainer) if isinstance(each, Deadline)), None)
