"""The calendar of a date's value, which is its days since 1970. The tensor operations all export to ONNX."""

from functools import cache

import numpy as np
import pandas as pd
import torch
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
    days = pd.DatetimeIndex(np.arange(_CYCLE_DAYS).astype("datetime64[D]"))
    lacks_leap_day = ~days.is_leap_year & (days.month > 2)
    return torch.from_numpy(np.array(days.dayofyear + lacks_leap_day, np.int16))
