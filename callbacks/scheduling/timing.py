"""When a callback takes its growth steps: before each epoch, or every so many optimizer steps."""

import math
from typing import Any

from lightning.pytorch import Trainer

from ..options import at_least
from .round_schedule import round_schedules
from .run_length import RunLength


class Timing:
    """Says when a growth step is due. The arguments are the callbacks' options of the same names.

    Attributes:
        first_step: The optimizer step before which nothing is due, once `plan` has seen the Trainer.
        interval: The optimizer steps between two growth steps, or None for an epoch.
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
        self._last_epoch = 0
        self._last_step: int | None = None
        self._peak_rate: float | None = None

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

    def is_due(self, trainer: Trainer) -> bool:
        if self.first_step is not None and self._last_step is None:
            return trainer.global_step >= self.first_step
        if self.interval and self._last_step is not None:
            return trainer.global_step >= self._last_step + self.interval
        return trainer.current_epoch > self._last_epoch

    def tick(self, trainer: Trainer) -> None:
        """Note that a growth step is being taken."""
        self._last_epoch, self._last_step = trainer.current_epoch, trainer.global_step

    def periods(self, trainer: Trainer) -> tuple[int, float]:
        """How many epochs have passed and how many are left. With an `interval`, it counts those instead."""
        length = RunLength.of(trainer)
        if not self.interval:
            return length.epoch, length.epochs_left
        return length.step // self.interval, (length.steps - length.step) / self.interval

    def watch_rate(self, trainer: Trainer) -> None:
        self._peak_rate = max(self._peak_rate or 0.0, _rate(trainer))

    def warming_up(self, trainer: Trainer) -> bool:
        """Whether the learning rate is above all that `watch_rate` has seen."""
        rising = self._peak_rate is not None and _rate(trainer) > self._peak_rate
        return rising and not round_schedules(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {
            "checked_epoch": self._last_epoch,
            "checked_step": self._last_step,
            "peak_rate": self._peak_rate,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._last_epoch = state_dict["checked_epoch"]
        self._last_step = state_dict["checked_step"]
        self._peak_rate = state_dict["peak_rate"]


def _rate(trainer: Trainer) -> float:
    return sum(float(each.param_groups[0].get("lr") or 0) for each in trainer.optimizers)
