"""Dates and times of day as people write them.

Each cell is split into its day and its time. Days repeat far more than whole cells do, so each is parsed only once.
"""

import datetime as dt
import re
from contextlib import suppress
from functools import lru_cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser
from numpy.typing import NDArray

from ..cells import MIXED, MOMENT, count, fill_cells, is_text, matching, mostly_read, spread_sample, text_part
from ..spelling import PLAIN, Spelling
from .durations import are_lengths
from .locales import in_english
from .zones import Moments, Offsets, find_zone, hours_ahead, offsets_in, on_clock, shifted

_CLOCK = (
    r"(?i)^(?P<day>.*?)(?:(?:^|[T ,_]+| at )(?P<hour>[01]?\d|2[0-3])[:h](?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d(?:[.,]\d+)?))? ?(?P<half>[ap]\.?m\.?)? ?(?P<zone>[-+a-z].*)?)?$"
)
_YEAR_LAST = r"(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d{4}|\d\d)\b"
_YEAR_FIRST = r"([1-9]\d{3}|0001)(?:[-/.](\d\d?)[-/.](\d\d?)|[-/](\d\d))"
_DAY_LEADS = r"^(1[3-9]|2\d|3[01])[-/.] ?(0?\d|1[0-2])[-/.]"
_MONTH_LEADS = r"^(0?\d|1[0-2])[-/.] ?(1[3-9]|2\d|3[01])[-/.]"
_WORD = r"[^\d\s[:punct:]]{3,}\.?"
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
# A quick filter: every readable date matches it, and few other texts do.
_MAY_BE_DATE = (
    r"\d[-/.] ?\d+[-/.]|\d{4}[-/]\d|\d[-/]\d{4}|\d:\d|\d{4}[- ]?[WQ]\d"
    rf"|{_MONTH}.*\d|\d.*{_MONTH}"
    rf"|{_WORD},? (del? )?\d{{4}}|{_WORD}-\d\d$|\d\.?[-/ ]{_WORD}[-/ ]\d\d|\d{{4}}(\. {_WORD}|[年년])"
    rf"|{_WORD} \d\d?, \d{{4}}|^\d\d{_WORD}\d{{4}}$"
)


def is_date(cells: pa.Array) -> bool:
    return any(test(cells.type) for test in (pa.types.is_timestamp, pa.types.is_date, pa.types.is_time))


def declared_spelling(name: str, cells: pa.Array) -> Spelling:
    """For a new column whose type is one of dates, how to read the text that a later file may hold in it."""
    first_year = _find_first_year(read_dates(name, spread_sample(cells), PLAIN)[0], two_digits=False)
    return Spelling(first_year=first_year, zone=getattr(cells.type, "tz", None))


def date_spelling(name: str, cells: pa.Array, given_day_first: bool | None) -> Spelling | None:
    """How a new column of text or of mixed cells writes its dates, or None if it holds no dates."""
    sample = spread_sample(cells, 300)
    text = text_part(sample).drop_null()
    if cells.type != MIXED and 2 * count(text, _MAY_BE_DATE) <= len(text):
        return None
    if np.isnat(moments := _parse(text, True, PLAIN.first_year)[0]).any():
        moments = np.where(np.isnat(moments), _parse(text, False, PLAIN.first_year)[0], moments)
    unreadable = text.filter(np.isnat(moments)).to_pylist()
    if cells.type == MIXED:
        moments = np.append(moments, np.array(sample.field("moment").drop_null()))
        unreadable += sample.field("number").drop_null().to_pylist()
    if not mostly_read(to_days(moments), unreadable):
        return None
    text = text_part(cells.unique() if is_text(cells) else cells).unique().drop_null()
    if are_lengths(text) or (given_day_first is None and (_are_versions(text) or _are_product_codes(text))):
        return None
    day_first = _find_day_first(name, text, given_day_first)
    if day_first and given_day_first is None:
        _refuse_year_first(name, text)
    if two_digits := 2 * count(text, r"\d{4}|^\d\d?:") < len(text):
        more, _ = _parse(spread_sample(text, 20_000), bool(day_first), PLAIN.first_year)
        moments = np.append(moments, more)
    first_year = _find_first_year(moments, two_digits=two_digits)
    zone = _written_zone(text, bool(day_first), first_year)
    return Spelling(day_first=day_first, first_year=first_year, zone=zone)


def read_dates(name: str, cells: pa.Array, spelling: Spelling) -> tuple[Moments, list[str]]:
    """Moments on the column's clock, NaT where missing or unreadable, and the unreadable cells.

    A time of day falls on 1970-01-01.
    """
    if pa.types.is_time(cells.type):
        cells = cells.cast(pa.time64("us"), safe=False).cast(pa.int64())
        return _moments(cells), []
    if pa.types.is_duration(cells.type):
        return _moments(cells.cast(pa.duration("us"), safe=False).cast(pa.int64())), []
    if own_zone := getattr(cells.type, "tz", None):
        offsets = offsets_in(own_zone, utc := _moments(cells))
        return on_clock(shifted(utc, offsets), offsets, spelling.zone), []
    if is_date(cells):
        return _moments(cells), []
    if is_text(cells):
        with suppress(pa.ArrowInvalid):  # Arrow itself reads ISO 8601 that has no zone
            return _moments(cells), []
    encoded = text_part(cells).dictionary_encode()
    day_first = _find_day_first(name, encoded.dictionary, spelling.day_first)
    moments = on_clock(*_parse(encoded.dictionary, bool(day_first), spelling.first_year), spelling.zone)
    return fill_cells(cells, encoded, np.append(moments, np.datetime64("NaT")), "moment")


def _written_zone(text: pa.Array, day_first: bool, first_year: int) -> str | None:
    """The zone that the offsets in these texts point to."""
    zoned = spread_sample(matching(text, r":\d\d.*[-+A-Za-z]"))
    zone = find_zone(*_parse(zoned, day_first, first_year)) if len(zoned) else None
    # Z is UTC all year, but +00:00 and GMT may be London in winter.
    return "UTC" if zone == "+00:00" and not count(zoned, r"\+00|GMT") else zone


def _parse(text: pa.Array, day_first: bool, first_year: int) -> tuple[Moments, Offsets]:
    """Each text's moment as written, or NaT if it is no date, and its offset from UTC. No text may be null."""
    parts = pc.extract_regex(pc.replace_substring_regex(text, r"(/\d{4}):", r"\1 "), _CLOCK)  # as in web logs
    hour, minute, second = (
        np.array(pc.utf8_lpad(pc.replace_substring(parts.field(each), ",", "."), 1, "0").cast(pa.float64()))
        for each in ("hour", "minute", "second")
    )
    half = pc.utf8_lower(pc.utf8_slice_codeunits(parts.field("half"), 0, 1)).to_numpy(zero_copy_only=False)
    hour = np.where(half == "", hour, hour % 12 + 12 * (half == "p"))
    zones, days = (parts.field(each).dictionary_encode() for each in ("zone", "day"))
    offsets = np.array([*map(hours_ahead, zones.dictionary.to_pylist())])[zones.indices]
    midnight = np.array(
        [_day(each, day_first, first_year) for each in days.dictionary.to_pylist()], "datetime64[us]"
    )
    readable = np.array(parts.is_valid()) & ~np.isinf(offsets)
    seconds = np.where(readable, 3600 * hour + 60 * minute + second, np.nan)
    moments = midnight[days.indices] + np.round(seconds * 1e6).astype("timedelta64[us]")
    return moments, np.where(readable, offsets, np.nan)


def _are_versions(text: pa.Array) -> bool:
    """Whether cells such as 2.10.18 are version numbers.

    They are dates only if some are padded with zeros, the days cover much of a month, or all twelve months start.
    """
    parts = pc.extract_regex(text, r"^(?P<first>\d\d?)\.(?P<middle>\d+)\.\d{1,3}$").drop_null()
    if 2 * len(parts) <= len(text) or count(text, r"^0\d|\.0\d\."):
        return False
    if count(text, r"^0\.|\.0\.|\.(\d|\d{3})$") > 0.02 * len(text):
        return True
    first = np.array(parts.field("first").cast(pa.int64()))
    monthly = first.max() == 1 and len(parts.field("middle").unique()) == 12
    return bool(np.ptp(first) < 7 and first.max() < 20 and not monthly)


def _are_product_codes(text: pa.Array) -> bool:
    """PRO-10 is December 2010 in Czech. A foreign month needs a day and a full year, or other months beside it."""
    if count(text, rf"{_MONTH}|\b\d\d?\D+\d{{4}}|\d{{4}}\D+\d|\d:\d") or not count(text, _WORD):
        return False
    return len(pc.replace_substring_regex(text, r"\d", "").unique()) < 3


def _find_day_first(name: str, text: pa.Array, expected: bool | None) -> bool | None:
    """Whether dates such as 01/02/2024 put the day first. Without any such dates, the answer is ``expected``.

    Raises ValueError if the cells leave the order open, or contradict it.
    """
    text = matching(text, f"^{_YEAR_LAST}")
    proof = {True: count(text, _DAY_LEADS), False: count(text, _MONTH_LEADS)}
    if expected is None and len(text):
        if any(proof.values()):
            expected = proof[True] > proof[False]
        elif count(text, r"^\d+\.") == len(text):  # nobody writes month.day.year
            expected = True
        else:
            raise ValueError(
                f"The dates in {name!r}, such as {text[0].as_py()!r}, may put the day or the month first; "
                "set day_first to true or false."
            )
    if expected is not None and proof[not expected]:
        against = matching(text, _MONTH_LEADS if expected else _DAY_LEADS)
        raise ValueError(
            f"{name!r} is read with the {'day' if expected else 'month'} first, but holds "
            f"{against[0].as_py()!r}; spell all its dates one way, and say which with day_first."
        )
    return expected


def _refuse_year_first(name: str, text: pa.Array) -> None:
    """Raises ValueError if the last part of dates such as 24-01-31 varies so much more that it may be the day."""
    parts = pc.extract_regex(text, r"^(?P<first>\d\d)[-/.]\d\d[-/.](?P<last>\d\d)\b").drop_null()
    first, last = (np.unique(parts.field(each).cast(pa.int64())) for each in ("first", "last"))
    if len(last) > max(12, 2 * len(first)) and last[0] >= 1 and last[-1] <= 31:
        raise ValueError(
            f"The dates in {name!r}, such as {text[0].as_py()!r}, may put the year first. Write it with four digits, "
            "or set day_first."
        )


def _find_first_year(moments: Moments, *, two_digits: bool) -> int:
    """The first of the hundred years that a year of two digits can mean in this column.

    Years of two digits are put as close together as they can be, in the latest century that starts about now or
    earlier: 59 to 72 become 1959 to 1972, as for births, and 24 to 54 become 2024 to 2054, as for loans that fall due.
    """
    years = moments[~np.isnat(moments)].astype("datetime64[Y]").astype(int) + 1970
    if not two_digits:
        return int(np.median(years[years < 9000])) - 50 if (years < 9000).any() else Spelling.first_year
    years = np.unique(years % 100)
    gaps = np.diff(years, prepend=years[-1] - 100)
    span, now = 100 - int(gaps.max()), dt.date.today().year
    latest_start = min(now + 10, now + 40 - span)
    start = latest_start - (latest_start - int(years[gaps.argmax()])) % 100
    return start - (99 - span) // 2


def to_days(moments: Moments) -> NDArray[np.float64]:
    return np.asarray((moments - np.datetime64(0, "us")) / np.timedelta64(1, "D"))


def _moments(cells: pa.Array) -> Moments:
    return np.asarray(cells.cast(MOMENT, safe=False).to_numpy(zero_copy_only=False))


@lru_cache(maxsize=1 << 16)
def _day(text: str, day_first: bool, first_year: int) -> dt.date | None:
    """dateutil reads the names of months. Digits are read here, since it swaps day and month to make a date valid."""
    text = text.strip(" ,")
    try:
        if not text:
            return dt.date(1970, 1, 1)
        if digits := re.fullmatch(_YEAR_FIRST, text):
            return dt.date(int(digits[1]), int(digits[2] or digits[4]), int(digits[3] or 1))
        if digits := re.fullmatch(_YEAR_LAST, text):
            month, day, year = map(int, digits.group(2, 1, 3) if day_first else digits.groups())
        elif digits := re.fullmatch(r"(\d\d?)[-/]((?:19|20)\d\d)", text):
            return dt.date(int(digits[2]), int(digits[1]), 1)
        elif re.fullmatch(r"\d{4}-W\d\d(-\d)?", text):
            return dt.date.fromisoformat(text)
        elif digits := re.fullmatch(r"(\d{4})[年년] ?(\d\d?)[月월] ?(?:(\d\d?)[日일])?", text):
            return dt.date(int(digits[1]), int(digits[2]), int(digits[3] or 1))
        elif re.fullmatch(r"[^\W\d]{3,5}\.?-\d\d", text):  # how a spreadsheet writes a month
            year, month, day = _named_day(f"1-{text}")
        elif re.fullmatch(r"\d{4}[- ]?Q[1-4]", text):
            return pd.Period(text.replace(" ", ""), "Q").start_time.date()
        else:
            year, month, day = _named_day(text)
        if not re.search(r"\d{4}", text):
            year = first_year + (year - first_year) % 100
        return dt.date(year, month, day)
    except (ValueError, OverflowError):
        return None


def _named_day(text: str) -> tuple[int, int, int]:
    if not re.search(r"\d{4}|\d\D+\d\d$", text):
        raise ValueError(text)
    with suppress(ValueError):
        if any(map(parser.parserinfo().month, re.findall(r"[A-Za-z]{3,}", text))):
            return _english_day(text)
    return _english_day(in_english(text))


def _english_day(text: str) -> tuple[int, int, int]:
    found = parser.parse(text, default=dt.datetime(1, 1, 1), ignoretz=True)
    return found.year, found.month, found.day
