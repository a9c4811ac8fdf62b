"""Lengths of time as text: 26:30:00, 59:30, 1:23.45 and 1 days 02:00:00."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..cells import count, matching
from ..spelling import ShortTimes

_DURATION = r"^-?(\d+ days?,? ?)?\+?\d+:\d+(:\d\d(\.\d+)?)?$|^\d+ days?$"
_SHORT = r"^(-?)(\d+):(\d\d)$"
_SHORT_WITH_FRACTION = r"^(-?)(\d+):(\d\d[.,]\d+)$"
_LONG = r":\d\d:"
_HAS_SECONDS = r":\d\d:([1-9]\d|\d[1-9])"


def find_short_times(name: str, text: pa.Array) -> ShortTimes:
    """Whether 59:30 is hours and minutes or minutes and seconds. It is the latter if other cells record seconds."""
    if count(text, _SHORT_WITH_FRACTION):
        return "m:ss"
    if not count(text, _LONG):
        return None
    if not count(text, _HAS_SECONDS):
        if _has_few_hours(text):
            _refuse_ambiguous(name, text, r"^(2[4-9]|[3-5]\d):\d\d$")
        return "h:mm"
    _refuse_ambiguous(name, text, r"^-?([6-9]\d|[1-9]\d\d+):\d\d$")
    return "m:ss"


def are_lengths(text: pa.Array) -> bool:
    """Whether cells that could be times of day are lengths of time: they pass 23:59, or 1:00:30 follows 12:30."""
    if count(text, r"^(2[4-9]|[3-9]\d|\d{3,}):\d\d"):
        return True
    return _has_few_hours(text) and count(text, _HAS_SECONDS) > 0 and count(text, r"^[12]\d:\d\d$") > 0


def read_days(name: str, text: pa.Array, short_times: ShortTimes) -> NDArray[np.float64]:
    """Each cell's length of time in days, or NaN if it is none."""
    if short_times is None:
        _refuse_ambiguous(name, text, f"{_HAS_SECONDS}|{_SHORT_WITH_FRACTION}")
    minutes, hours = r"\10:\2:\3", r"\1\2:\3:00"
    if short_times == "m:ss":
        text = pc.replace_substring_regex(text, _SHORT_WITH_FRACTION, minutes)
    text = pc.replace_substring_regex(text, _SHORT, minutes if short_times == "m:ss" else hours)
    text = pc.replace_substring_regex(text, r"(:\d\d),", r"\1.")
    lengths = pc.if_else(pc.match_substring_regex(text, _DURATION), text, None).to_pandas()
    return np.asarray(pd.to_timedelta(lengths, errors="coerce").to_numpy() / np.timedelta64(1, "D"))


def _has_few_hours(text: pa.Array) -> bool:
    return count(text, r"^0?[12]:\d\d:\d\d$") == count(text, _LONG)


def _refuse_ambiguous(name: str, text: pa.Array, pattern: str) -> None:
    if len(found := matching(text, pattern)):
        raise ValueError(
            f"{name!r} holds {found[0].as_py()!r}, so its lengths of time with one colon may be hours or minutes. "
            "Write them all as h:mm:ss."
        )
