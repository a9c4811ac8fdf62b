"""The calendar of a date's value, which is its days since 1970. The tensor operations all export to ONNX."""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_CYCLE_DAYS = 146_097  # the Gregorian calendar repeats every 400 years


def whole_days(values: Tensor) -> Tensor:
    """As integers, with 0 for a missing date."""
    return torch.where(values.isnan(), 0.0, values).floor().long()


def weekday(values: Tensor) -> Tensor:
    """0 for Monday to 6 for Sunday, and -1 for a missing date. 1970 began on a Thursday."""
    return torch.where(values.isnan(), -1, (whole_days(values) + 3) % 7)


def day_of_year(values: Tensor) -> Tensor:
    """From 1 to 366. Every year is counted as a leap year, so that Christmas always has the same number."""
    return _days_of_year().index_select(0, whole_days(values) % _CYCLE_DAYS).long()


def date_text(value: float) -> str:
    """In ISO form, with the time only if there is one."""
    return str(np.datetime_as_string(np.datetime64(round(value * 86_400_000), "ms"), unit="auto"))


@cache
def _days_of_year() -> Tensor:
    days: NDArray[np.datetime64] = np.arange(_CYCLE_DAYS).astype("datetime64[D]")
    months = days.astype("datetime64[M]")
    starts = np.arange("2000-01", "2001-01", dtype="datetime64[M]") - np.datetime64("2000-01-01")
    return torch.from_numpy((starts[months.astype(int) % 12] + (days - months) + 1).astype(np.int16))
