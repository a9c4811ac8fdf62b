"""Numbers that are derived from a cell: a date's weekday, season and hour, and target statistics.

All are in operations that export to ONNX. A cell comes as its *value*: see ``Column``.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

DatePart = Literal["weekday", "season", "hour"]
Key = Literal["category", "calendar day", "day"]

WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
#: The mean and the sd of each part that is a number, over a year or a day.
PART_SCALES = {"season": (183.0, 105.0), "hour": (12.0, 7.0)}
_CALENDAR_CYCLE = 146_097  # days, after which the calendar repeats


@dataclass(frozen=True)
class Statistic:
    """How far above the mean the target lay in the training rows with each key: that key's *effect*.

    An effect is in the target's units, or for a class in its share of the rows. It is drawn towards 0 for a
    key with few rows, and is 0 for one that training did not have, and for a category that has a flag.

    Attributes:
        key: What rows are grouped by: a column's category, or a date's calendar day or very day.
        output: The class's position among the labels, or 0 for a number.
        label: The class, or "" for a number.
        smoothing: As many rows at the mean are added to each key's.
        spread: The effects' sd. The feature is the effect over this.
        table: The effects as int16, in units of 10 to the power of ``exponent``. The last is for no key.
        first_day: The day that the table starts at. Its two ends stand for all earlier and all later days.
        quantile: Where the model's loss predicts one, effects are those of that quantile and not of the mean.
    """

    key: Key
    output: int
    label: str
    smoothing: float
    spread: float
    exponent: int
    table: bytes
    first_day: int = 0
    quantile: float | None = None

    @cached_property
    def effects(self) -> Tensor:
        units = np.frombuffer(self.table, "<i2").astype(np.float64)
        return torch.from_numpy(
            units * 10.0**self.exponent if self.exponent > 0 else units / 10.0**-self.exponent
        )

    def slots(self, values: Tensor) -> Tensor:
        return table_slots(values, self.key, len(self.effects), self.first_day)

    def names(self, categories: tuple[str, ...]) -> list[str]:
        """What each slot but the last stands for."""
        if self.key == "category":
            return [*categories]
        first = np.datetime64(self.first_day, "D") if self.key == "day" else np.datetime64("2000-01-01")
        return [str(day)[0 if self.key == "day" else 5 :] for day in first + np.arange(len(self.effects) - 1)]


def read_statistics(statistics: Sequence[Statistic], values: Tensor) -> Tensor:
    """Each cell's effects, (statistics, rows). Those of one key have their slots in common."""
    slots = {key: each.slots(values) for key, each in {each.key: each for each in statistics}.items()}
    return torch.stack([each.effects.index_select(0, slots[each.key]) for each in statistics])


def table_slots(values: Tensor, key: Key, size: int, first_day: int) -> Tensor:
    """Where each cell's effect stands in a table of ``size`` effects."""
    if key == "category":
        return torch.where(values >= 0, values, size - 1.0).long()
    slots = (
        day_of_year(values) - 1 if key == "calendar day" else (_days(values) - first_day).clamp(0, size - 2)
    )
    return torch.where(values.isnan(), size - 1, slots)


def weekday(values: Tensor) -> Tensor:
    """0 for Monday to 6 for Sunday, and -1 for a missing date."""
    return torch.where(values.isnan(), -1, (_days(values) + 3) % 7)


def day_of_year(values: Tensor) -> Tensor:
    """From 1 to 366, counted as in a leap year, so that a holiday always has the same."""
    return _days_of_year().index_select(0, _days(values) % _CALENDAR_CYCLE).long()


def date_part(part: str, values: Tensor) -> Tensor:
    """The season, as the day of the year, or the hour. A missing date gets the mean."""
    number = day_of_year(values).double() if part == "season" else (values - values.floor()) * 24
    return torch.where(values.isnan(), PART_SCALES[part][0], number)


def _days(values: Tensor) -> Tensor:
    return torch.where(values.isnan(), 0.0, values).floor().long()


@cache
def _days_of_year() -> Tensor:
    days: NDArray[np.datetime64] = np.arange(_CALENDAR_CYCLE).astype("datetime64[D]")
    months = days.astype("datetime64[M]")
    starts = np.arange("2000-01", "2001-01", dtype="datetime64[M]") - np.datetime64("2000-01-01")
    return torch.from_numpy((starts[months.astype(int) % 12] + (days - months) + 1).astype(np.int16))
