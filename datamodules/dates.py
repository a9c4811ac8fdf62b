"""Dates in any common spelling, as days since 1970."""

import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .cells import count, filled, has_digits, mostly

_TIME = r"([ T,]+\d{1,2}:\d\d.*)?$"
_YEAR_LAST = rf"^(\d{{1,2}})[-/.](\d{{1,2}})[-/.](\d{{4}}|\d\d){_TIME}"
_YEAR_FIRST = rf"^[12]\d{{3}}([-/.]\d{{1,2}}[-/.]\d{{1,2}}{_TIME}|-(0\d|1[0-2])$)"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = r"\d{1,2}(st|nd|rd|th|\.)?"
_DAY_AND_MONTH = rf"([a-z]{{3,9}},? )?({_DAY}[- /]?{_MONTH}|{_MONTH} {_DAY})"
_NAMED = rf"(?i:^({_DAY_AND_MONTH},?[- /]?\d\d(\d\d)?|{_MONTH}[- ]\d{{4}}){_TIME})"
_CLOCK = r"^([01]?\d|2[0-3]):[0-5]\d(:[0-5]\d)?( ?[aApP][mM])?$"
_DATE = f"{_YEAR_LAST}|{_YEAR_FIRST}|{_NAMED}|{_CLOCK}"
_DAY_LEADS = r"^(1[3-9]|2\d|3[01])[-/.](0?\d|1[0-2])[-/.]"
_MONTH_LEADS = r"^(0?\d|1[0-2])[-/.](1[3-9]|2\d|3[01])[-/.]"


def is_date(cells: pa.Array) -> bool:
    return bool(pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type))


def look_like_dates(sample: pa.Array) -> bool:
    return has_digits(sample) and mostly(count(sample, _DATE), sample)


def find_day_first(name: str, cells: pa.Array, expected: bool | None) -> bool | None:
    """Whether dates such as 01/02/2024 put the day first. ``expected`` stands if there are none."""
    text = filled(cells.unique())
    text = text.filter(pc.match_substring_regex(text, _YEAR_LAST))
    proof = {
        order: text.filter(pc.match_substring_regex(text, pattern))
        for order, pattern in ((True, _DAY_LEADS), (False, _MONTH_LEADS))
    }
    if expected is None and len(text):
        if len(proof[True]) or len(proof[False]):
            expected = len(proof[True]) > len(proof[False])
        elif count(text, r"^\d+\.") == len(text):  # nobody writes month.day.year
            expected = True
        else:
            raise ValueError(
                f"The dates in {name!r}, such as {text[0].as_py()!r}, may put the day or the month first; "
                "set day_first to true or false."
            )
    if expected is not None and len(against := proof[not expected]):
        raise ValueError(
            f"{name!r} is read with the {'day' if expected else 'month'} first, but holds "
            f"{against[0].as_py()!r}; spell all its dates one way, and say which with day_first."
        )
    return expected


def read_dates(name: str, cells: pa.Array, day_first: bool | None) -> tuple[NDArray[np.float64], list[str]]:
    """Days since 1970 in UTC, NaN where missing or unreadable, and the unreadable cells."""
    if is_date(cells):
        return _days(pd.to_datetime(cells.to_pandas(date_as_object=False), utc=True)), []
    encoded = filled(cells).dictionary_encode()
    text = encoded.dictionary
    order = r"\2-\1" if find_day_first(name, text, day_first) else r"\1-\2"
    iso = pc.replace_substring_regex(text, _YEAR_LAST, rf"\3-{order}\4")
    for year, century in (("69|[7-9]\\d", 19), ("\\d\\d", 20)):
        iso = pc.replace_substring_regex(iso, rf"^({year})-(\d)", rf"{century}\1-\2")
    iso = pc.replace_substring_regex(iso, _CLOCK, r"1970-01-01 \0")
    dates = pc.if_else(pc.match_substring_regex(text, _DATE), iso, None).to_pandas()
    days = np.full(len(text) + 1, np.nan)
    for spelling in ("ISO8601", "mixed"):  # the second reads anything, but a cell at a time
        unread = np.flatnonzero(np.isnan(days[:-1]))
        with warnings.catch_warnings(action="ignore"):
            days[unread] = _days(
                pd.to_datetime(dates.iloc[unread], format=spelling, utc=True, errors="coerce")
            )
    values = days[encoded.indices.fill_null(-1).to_numpy()]
    return values, encoded.filter(np.isnan(values)).drop_null().to_pylist()


def to_dates(days: NDArray[np.float64]) -> NDArray[np.datetime64]:
    return np.round(days * 86_400_000).astype("datetime64[ms]")


def _days(moments: "pd.Series[pd.Timestamp]") -> NDArray[np.float64]:
    since_1970 = moments.dt.tz_localize(None).to_numpy().astype("datetime64[us]") - np.datetime64(0, "us")
    return np.asarray(since_1970 / np.timedelta64(1, "D"))
