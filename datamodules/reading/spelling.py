"""The types of column, and which spellings of a cell mean the same. The Python export copies functions from here."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple

Kind = Literal["number", "date", "category", "text"]
ShortTimes = Literal["h:mm", "m:ss"] | None

MISSING = ("", "?", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "<NA>", "\\N")
#: These can be real categories, so they mean "missing" only among numbers and dates.
NO_VALUE = r"(?i)^([-–—.]+|none|na|n\.a\.|nil|nat|missing|unknown|#[a-z/0]+[!?])$"
#: The unit of a column of lengths of time.
DAYS = "days"
#: Beside numbers with this many digits, 3M is taken for three million.
LARGE_DIGITS = 5


@dataclass(frozen=True)
class Spelling:
    """How a column's numbers or dates are written when they come as text.

    Attributes:
        unit: What follows each number, or a currency such as kr that precedes it.
        day_first: How to read a date such as 01/02/2024; None if nothing showed it.
        separator: That of the file in which ``decimal`` was found.
        percent: Whether numbers must have a percent sign, or must not; None if either is plain.
        first_year: The first of the hundred years that a year of two digits can mean.
        gaps: Words such as "<LOD" that often stand in place of a number.
        magnitudes: Whether 3M and 12B are millions and billions, and not codes such as house numbers.
        short_times: What a length of time such as 59:30 means; None if nothing showed it.
        zone: The clock that dates are read on: a zone's name or an offset such as "+05:30". See ``local_clock``.
    """

    decimal: str = "."
    unit: str = ""
    day_first: bool | None = None
    separator: str | None = None
    percent: bool | None = None
    first_year: int = 1969
    gaps: tuple[str, ...] = ()
    magnitudes: bool = False
    short_times: ShortTimes = "h:mm"
    zone: str | None = None


PLAIN = Spelling()


class ColumnType(NamedTuple):
    """What a column holds.

    Attributes:
        words: Spellings of "missing", such as NA, that are real categories in it.
        cased_codes: Its declared levels of one or two letters, such as Ab and AB, are told apart by letter case.
    """

    kind: Kind
    spelling: Spelling = PLAIN
    words: tuple[str, ...] = ()
    cased_codes: bool = False


def local_clock(moment: "datetime", zone: str | None) -> "datetime":
    """What the clock of a column shows at this moment.

    A moment stands as written if it has no zone, or the column has none. It also does if the column has only an
    offset and the moment's is one hour from that, which is taken for summer time.

    Example:
        >>> from datetime import datetime
        >>> local_clock(datetime.fromisoformat("2024-07-01 12:00Z"), "America/New_York").hour
        8
    """
    from zoneinfo import ZoneInfo  # here, since the Python export copies this function

    if zone and moment.tzinfo:
        fixed = moment.strptime(zone, "%z").tzinfo if zone[0] in "+-" else None
        there = moment.astimezone(fixed or ZoneInfo(zone))
        hours = (there.replace(tzinfo=None) - moment.replace(tzinfo=None)).total_seconds() / 3600
        moment = moment if fixed and abs(hours) == 1 else there
    return moment.replace(tzinfo=None)


def category_key(cell: object) -> str:
    """A cell without what saving it again may change: letter case, spacing, 7 to 7.0, true to 1."""
    import unicodedata  # here, since the Python export copies this function

    text = " ".join(unicodedata.normalize("NFKC", str(cell)).replace("\0", " ").casefold().split())
    whole, _, fraction = text.partition(".")
    if whole.removeprefix("-").isdecimal() and not fraction.strip("0"):
        return whole
    return {"true": "1", "false": "0"}.get(text, text)


def label_key(text: str) -> str:
    """Like ``category_key`` for a class: 7 equals 7.0 and true equals TRUE, but any other letter case counts."""
    key = category_key(text)
    if text.endswith("0") and key.removeprefix("-").isdecimal():
        return key
    return text.lower() if text.lower() in ("true", "false") else text


def is_short_code(text: str) -> bool:
    return len(text) <= 2 and text.isalpha()


def category_keys(known: Sequence[Any]) -> dict[str, int]:
    """The position in ``known`` that each ``category_key`` leads to. A key that two of them share leads nowhere."""
    pairs = [
        (key, at)
        for at, each in enumerate(map(category_key, known))
        for key in {each, _without_padding(each)}
    ]
    shared = Counter(key for key, _ in pairs)
    return {key: at for key, at in pairs if shared[key] == 1}


def positions(values: Iterable[Any], known: Sequence[Any]) -> list[int]:
    """Where each value stands in ``known``, or -1. The same spelling wins, and failing that the same key."""
    spelled, texts = {str(value): at for at, value in enumerate(known)}, [*map(str, values)]
    keys = {} if spelled.keys() >= set(texts) else category_keys(known)
    return [spelled[text] if text in spelled else keys.get(category_key(text), -1) for text in texts]


def _without_padding(text: str) -> str:
    """007 and 2.50 as they come back from a format that stores numbers."""
    whole, _, fraction = text.partition(".")
    if not (whole.isdecimal() and (fraction.isdecimal() or text == whole)):
        return text
    return f"{whole.lstrip('0') or '0'}.{fraction.rstrip('0')}".removesuffix(".")
