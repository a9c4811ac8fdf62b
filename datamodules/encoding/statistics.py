"""A fitted target statistic, also known as target encoding: a table from a category or a day to its effect."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from .calendar import day_of_year, whole_days

Key = Literal["category", "calendar day", "day"]


@dataclass(frozen=True)
class Statistic:
    """For each key, how far the target of its training rows lay above the mean of all. That is the key's *effect*.

    An effect is in the target's units, or for a class in its share of the rows. It is shrunk towards 0 where a key
    has few rows. It is 0 for a key that training did not see, and for a category that has a flag of its own.

    Attributes:
        key: What rows are grouped by: their category, their calendar day (every 1 March), or their very day.
        output: The class's position among the labels, or 0 for a numeric target.
        label: The class, or "" for a numeric target.
        smoothing: The shrinkage, as a number of rows at the mean that are added to each key's.
        spread: The standard deviation of the effects, by which the feature is divided.
        table: The effects as int16, in units of 10 to the power of ``exponent``. Each has its *slot* there, and the
            last slot is for a missing or unseen cell.
        first_day: The day of the first slot. The first and the last day also stand for all earlier and later ones.
        quantile: If the model's loss predicts a quantile, effects compare that quantile and not the mean.
    """

    key: Key
    output: int
    label: str
    smoothing: float
    spread: float
    exponent: int
    table: bytes
    first_day: int
    quantile: float | None

    @cached_property
    def effects(self) -> Tensor:
        units = np.frombuffer(self.table, "<i2").astype(np.float64)
        return torch.from_numpy(
            units * 10.0**self.exponent if self.exponent > 0 else units / 10.0**-self.exponent
        )

    def slots(self, values: Tensor) -> Tensor:
        return table_slots(values, self.key, len(self.effects), self.first_day)

    def effects_by_name(self, categories: tuple[str, ...]) -> dict[str, float]:
        """The effects by their keys' names. A day is named as in 2024-03-01, and a calendar day as in 03-01."""
        effects, names = self.effects[:-1].tolist(), [*categories]
        if self.key == "day":
            names = [str(np.datetime64(self.first_day + at, "D")) for at in range(len(effects))]
        elif self.key == "calendar day":
            names = [str(np.datetime64("2000-01-01") + at)[5:] for at in range(len(effects))]
        return dict(zip(names, effects, strict=True))


def table_slots(values: Tensor, key: Key, size: int, first_day: int) -> Tensor:
    """Where each value's effect stands in a table of ``size`` slots."""
    if key == "category":
        return torch.where(values >= 0, values, size - 1.0).long()
    if key == "calendar day":
        return torch.where(values.isnan(), size - 1, day_of_year(values) - 1)
    return torch.where(values.isnan(), size - 1, (whole_days(values) - first_day).clamp(0, size - 2))
