"""When a callback takes its growth steps: before each epoch, or every so many optimizer steps."""

import math
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from ..options import at_least
from .round_schedule import round_schedules
from .run_length import RunLength, planned_steps, timer_of

_CHECKS_PER_RUN = 50  # the growth steps of a paced policy
_FEWEST_EPOCHS = 20  # in a run of at least so many epochs, one growth step an epoch is enough
_STEPS_TO_TIME = 10  # the steps from which the pace under `max_time` is first measured
# The least that an open-ended run is assumed to go on; staged growth then takes about 20 epochs.
_EPOCHS_AHEAD = 7
# A budget's first cut comes after this share of the run, so that it ranks trained units.
_SHARE_BEFORE_CUTS = 0.2
# The cuts are this share of the remaining run apart, so that three of them leave most of it for recovery.
_SHARE_BETWEEN_CUTS = 0.2
_SAVED = "checked_epoch", "checked_step", "peak_rate"


class Outlook(NamedTuple):
    """How far the run has come. See `Evidence` for the fields."""

    progress: float = 0.0
    steps_left: float = math.inf
    timed: bool = False


class Timing:
    """Says when a growth step is due. The arguments are the callbacks' options of the same names.

    Attributes:
        first_step: The optimizer step before which nothing is due, once `plan` has seen the Trainer.
        interval: The optimizer steps between two growth steps, or None for an epoch.
        outlook: As of the last growth step, once `pace` has been called.
    """

    def __init__(self, start: float | None = None, every_n_steps: int | None = None) -> None:
        if start is not None and not (0 <= start < 1 or (start >= 1 and isinstance(start, int))):
            raise ValueError(
                f"start takes a whole number of steps, or a share of the run under 1, not {start!r}."
            )
        self.start = start
        self.every_n_steps = at_least("every_n_steps", every_n_steps, 1)
        self.first_step: int | None = None
        self.interval: int | None = None
        self.outlook = Outlook()
        self._horizon: float | None = None
        self._clock: tuple[int, float] | None = None
        self.checked_epoch = 0
        self.checked_step: int | None = None
        self.peak_rate: float | None = None

    def plan(self, trainer: Trainer) -> None:
        """Turn the options into steps, now that the run's length is known."""
        self.interval = self.every_n_steps
        if self.start is None or not 0 < self.start < 1:
            self.first_step = self.interval if self.start is None else int(self.start)
        elif (steps := RunLength.of(trainer).steps) < math.inf:
            self.first_step = round(self.start * steps)
        else:
            raise ValueError(
                f"start={self.start} is a share of a run whose length is not known. Give a number of steps."
            )

    def pace(self, trainer: Trainer, horizon: float) -> None:
        """After `plan`, time the growth steps by the length of the run, of which growth has the share `horizon`."""
        self._horizon, self._clock = horizon, None
        length, steps = RunLength.of(trainer), planned_steps(trainer) * horizon
        if self.every_n_steps:
            return
        if timer_of(trainer):
            self.interval = math.ceil(min(_STEPS_TO_TIME, steps / _CHECKS_PER_RUN))
        elif steps < _FEWEST_EPOCHS * length.epoch_steps:
            self.interval = math.ceil(steps / _CHECKS_PER_RUN)
        if self.start is None:
            self.first_step = self.interval

    def spread_cuts(self, trainer: Trainer) -> None:
        """After `plan`, time a budget's cuts so that even a run of one epoch trains before, between and after them."""
        if (steps := planned_steps(trainer)) < math.inf:
            if self.start is None:
                self.first_step = round(_SHARE_BEFORE_CUTS * steps)
            rest = steps - (self.first_step or 0)
            self.interval = self.interval or max(1, round(_SHARE_BETWEEN_CUTS * rest))

    def is_due(self, trainer: Trainer) -> bool:
        if self.first_step is not None and self.checked_step is None:
            return trainer.global_step >= self.first_step
        if self.interval and self.checked_step is not None:
            return trainer.global_step >= self.checked_step + self.interval
        return trainer.current_epoch > self.checked_epoch

    def tick(self, trainer: Trainer) -> None:
        """Note that a growth step is being taken."""
        self.checked_epoch, self.checked_step = trainer.current_epoch, trainer.global_step
        if self._horizon:
            self.outlook = trainer.strategy.broadcast(self._look_ahead(trainer, self._horizon))
            if timer_of(trainer) and not self.every_n_steps and self.outlook.steps_left < math.inf:
                self.interval = math.ceil((trainer.global_step + self.outlook.steps_left) / _CHECKS_PER_RUN)

    def _look_ahead(self, trainer: Trainer, horizon: float) -> Outlook:
        """The outlook under whichever limit will end the run first: steps, time or early stopping."""
        length, timer = RunLength.of(trainer), timer_of(trainer)
        step = length.step
        # The epochs of a loader that has no length are taken to be like those so far.
        epoch_steps = (
            step / length.epoch if length.epoch and length.epoch_steps == math.inf else length.epoch_steps
        )
        steps = min(length.max_epochs * epoch_steps, length.max_steps) * horizon
        found = [Outlook(step / steps, steps - step)] if steps < math.inf else []
        if timer:
            now, (then_step, then) = timer.time_elapsed(), self._clock or (0, 0.0)
            seconds, self._clock = (now + (timer.time_remaining() or 0)) * horizon, (step, now)
            pace = (step - then_step) / (now - then) if step > then_step and now > then else math.inf
            found.append(Outlook(now / seconds, max(seconds - now, 1e-9) * pace, True))
        if not found or trainer.early_stopping_callbacks:
            # A run with no known end is assumed to last as many steps again as it has taken, plus some epochs.
            left = step + _EPOCHS_AHEAD * (epoch_steps if epoch_steps < math.inf else self.interval or 1)
            found.append(Outlook(step / left, left))
        first = min(found, key=lambda each: each.steps_left)
        return first._replace(progress=min(max(each.progress for each in found), 1.0))

    def periods(self, trainer: Trainer) -> tuple[int, float]:
        """How many epochs have passed and how many are left. With an `interval`, it counts those instead."""
        length = RunLength.of(trainer)
        if not self.interval:
            return length.epoch, length.epochs_left
        return length.step // self.interval, (length.steps - length.step) / self.interval

    def watch_rate(self, trainer: Trainer) -> None:
        self.peak_rate = max(self.peak_rate or 0.0, _rate(trainer))

    def warming_up(self, trainer: Trainer) -> bool:
        """Whether the learning rate is above all that `watch_rate` has seen."""
        rising = self.peak_rate is not None and _rate(trainer) > self.peak_rate
        return rising and not round_schedules(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SAVED}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update({name: state_dict[name] for name in _SAVED})


def _rate(trainer: Trainer) -> float:
    return sum(float(each.param_groups[0].get("lr") or 0) for each in trainer.optimizers)
