"""Numbers as people write them: 1,234.5 and 1.234,5, $12, (12), 12%, 12 kg and 2.1K."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...names import quote
from ..cells import (
    MIXED,
    as_floats,
    as_text,
    as_written,
    count,
    fill_cells,
    is_number,
    is_text,
    matching,
    mostly_read,
    spread_sample,
    text_part,
)
from ..opened import Origin
from ..spelling import DAYS, LARGE_DIGITS, Spelling
from .durations import find_short_times, read_days
from .locales import is_currency

Floats = NDArray[np.float64]

_GROUP = r"[ '’_]"
_NUMBER = {
    decimal: rf"^[-+]?((\d+|[1-9]\d{{0,2}}(({other}|{_GROUP})\d{{{shortest},3}})*({other}|{_GROUP})\d{{3}})"
    rf"({mark}\d*)?|{mark}\d+)([eE][-+]?\d+)?$|^[-+]?(?i:inf|infinity)$"
    # India groups by two digits, with commas. With points, 2.10.118 is a version.
    for decimal, mark, other, shortest in ((".", r"\.", ",", 2), (",", ",", r"\.", 3))
}
_SUFFIXED = r"^[-+−]?\p{Sc}?[\d.,' ]*\d ?(?P<suffix>[^\d ]+[23]?)$"
# For Python's own engine: Arrow's takes a millisecond at each call to compile a class of all letters.
_UNIT = re.compile(r"([^\W\d_]|°)([^\W\d_]|[°/]){0,11}[23.]?")
_FACTORS = {"%": 0.01, "k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9, "bn": 1e9}
_FACTORS |= {"thousand": 1e3, "million": 1e6, "mn": 1e6, "Mio": 1e6, "billion": 1e9}
_CURRENCY_CODES = "USD|EUR|GBP|CHF|JPY|CAD|AUD"
_CURRENCY = rf"[A-Z]{{0,2}}\p{{Sc}}|{_CURRENCY_CODES}"
_SUFFIX = rf"^(?P<digits>.*\d) ?(?P<suffix>{'|'.join(_FACTORS)})$"
_PREFIXED = r"^[-+−(]?(?P<prefix>[^\d\s[:punct:]]{1,4}[./]?) ?[-−]?\d[\d.,' ]*-?\)?$"
_LETTERED = r"^\d+ ?[A-Za-z]$"
# A digit before any letter, or after a currency. Codes such as B2 have none.
_MAY_BE_NUMBER = rf"^[^A-Za-z]*\d|({_CURRENCY}).*\d"


def number_spelling(name: str, cells: pa.Array, origin: Origin, *, forced: bool) -> Spelling | None:
    """How a new column of text or of mixed cells writes its numbers, or None if it holds no numbers.

    `decide_types` adds the decimal mark. `forced` means that the user has declared the column numeric.
    """
    sample = spread_sample(cells)
    text = text_part(sample).drop_null()
    if not forced and cells.type != MIXED:
        numbers = count(text, _MAY_BE_NUMBER) or _leading_currency(text)
        if not numbers or _are_codes(sample, text, len(cells), origin):
            return None
    magnitudes = _shows_magnitudes(text) or (forced and count(text, "[MB]$") > 0)
    spelling = replace(_guess_spelling(text), magnitudes=magnitudes)
    if _are_lettered_codes(text, spelling):
        return None
    if spelling.unit == DAYS and "short_times" not in origin.options.rules.assumed_spelling:
        spelling = replace(spelling, short_times=find_short_times(name, text_part(cells).drop_null()))
    trial = replace(spelling, decimal=decimal_mark(text, spelling.unit) or ".", percent=None)
    values, unreadable = read_numbers(name, sample, trial)
    if not forced and not mostly_read(values, unreadable):
        return None
    _refuse_mixed_units(name, text, spelling.unit)
    if not spelling.percent and count(text, "%$") and np.nanmax(np.abs(values)) > 2:
        spelling = replace(spelling, percent=False)
    gaps = tuple(word for word, times in Counter(unreadable).most_common(5) if times > 1)
    return spelling if np.isnan(values).all() else replace(spelling, gaps=gaps)


def _are_codes(sample: pa.Array, text: pa.Array, n_cells: int, origin: Origin) -> bool:
    """Whether digits name things and do not measure them: they were declared as text, or are padded with zeros."""
    widths = pc.utf8_length(text).unique().to_pylist()
    padded = matching(text, r"^0\d+$")
    long_digits = len(widths) == 1 and widths[0] >= 4 and count(text, r"^\d+$") == len(text)
    fixed_width = len(widths) == 1 and len(padded.unique()) >= (1 if long_digits else 2)
    if fixed_width or len(padded) > 0.2 * len(text):
        return True
    # One "?" makes pandas keep numbers as text. If every cell is a plain number, the user must have asked for text.
    plain = count(text, r"^-?\d+(\.\d+)?$") == len(text) == count(as_written(sample), r"\S")
    n_distinct = len(text.unique())
    repeat = n_distinct <= max(32, 0.9 * len(text)) and n_distinct < len(text)
    fractions = count(text, r"\.") and n_distinct > len(text) / 2
    # A spreadsheet often stores ages as text. With so few rows for each, they could not be learned as categories.
    sparse = n_distinct > max(10, n_cells / 4)
    return origin.declared and repeat and (long_digits or (plain and not fractions and not sparse))


def _guess_spelling(text: pa.Array) -> Spelling:
    """The unit and the percent sign that a sample's numbers have."""
    if count(text, r"^-?[\d.,]+$") == len(text):  # spares a wide table the long patterns
        return Spelling()
    if 2 * count(text, r"\d:\d\d") > len(text):
        return Spelling(unit=DAYS)
    if 2 * count(text, "%$") > len(text):
        return Spelling(percent=True)
    if currency := _leading_currency(text):
        return Spelling(unit=currency)
    suffixes = Counter(pc.extract_regex(text, _SUFFIXED).drop_null().field("suffix").to_pylist())
    unit, cells = next((each for each in suffixes.most_common() if _UNIT.fullmatch(each[0])), ("", 0))
    if unit in _FACTORS:  # 2.1K beside 858 or 3M is a number of thousands; alone it may be kelvin
        return Spelling(unit=unit if cells == count(text, r"\d") else "")
    return Spelling(unit=unit if 2 * cells > len(text) else "")


def _leading_currency(text: pa.Array) -> str:
    """A currency in letters, such as kr or SEK, that most of these amounts start with.

    R12 and PHP 7 are codes, so the amounts must have cents, or else stand apart from it and hardly repeat.
    """
    prefixes = _prefixes(text)
    if 2 * prefixes.total() <= len(text):
        return ""
    varied = len(text.unique()) > min(32, len(text) / 2)
    amounts = count(text, r"\d[.,](\d\d|-)\)?$") or (varied and count(text, r"\D\D \d"))
    prefix = prefixes.most_common(1)[0][0]
    return prefix if amounts and not re.fullmatch(_CURRENCY_CODES, prefix) and is_currency(prefix) else ""


def _shows_magnitudes(text: pa.Array) -> bool:
    """Whether 3M or 12B would be a large number among these cells, as it is beside $5, 2.1K or 850,000."""
    if not count(text, r"[^-\d.,]") or count(text, r"^\d+ ?[AC-J]$"):
        return False
    large = rf"^-?\d([, ]?\d){{{LARGE_DIGITS - 1}}}"
    both = count(text, r"\d ?M$") and count(text, r"\d ?B$")
    return bool(
        both or count(text, rf"{_CURRENCY}|\d[.,]\d+ ?[MB]$|\d ?([kK]|bn|mn|Mio|[a-z]illion)$|{large}")
    )


def _are_lettered_codes(text: pa.Array, spelling: Spelling) -> bool:
    """Whether cells such as 12B are frequent enough to make text of a column, as of house numbers or seats."""
    if spelling.magnitudes or count(text, r"^\d+ ?[MB]$") in (0, len(text)):
        return False
    return count(text, _LETTERED) > 0.02 * len(text)


def _refuse_mixed_units(name: str, text: pa.Array, unit: str) -> None:
    """Raises ValueError on several currencies, or on mixed suffixes: 5m beside 7k may be metres or millions."""
    signs = set(pc.extract_regex(text, rf"(?P<sign>{_CURRENCY})").drop_null().field("sign").to_pylist())
    signs = {{"$": "USD", "€": "EUR", "£": "GBP"}.get(each, each) for each in signs}
    if len(signs) < 2 and unit and unit not in _FACTORS:
        others = text.filter(pc.invert(pc.ends_with(text, unit)))
        suffixes = pc.extract_regex(others, _SUFFIX).drop_null().field("suffix").to_pylist()
        signs = {unit, *suffixes, *filter(is_currency, _prefixes(others))}
    if len(signs) > 1:
        raise ValueError(
            f"{name!r} holds numbers in {quote(sorted(signs))}. Write them in one unit, or ignore it."
        )


def decimal_mark(text: pa.Array, unit: str) -> str | None:
    """The mark under which most of a sample reads as numbers, or None if both do, as for 12 or 1,234."""
    if not (commas := count(text, ",")) and not count(text, r"\."):
        return None
    if count(text, r"\.(\d\d?|\d{4,})$") > commas:
        return "."
    digits = _without_signs(text, unit)[0]
    point, comma = (count(digits, pattern) for pattern in _NUMBER.values())
    return None if point == comma else "." if point > comma else ","


def decimal_by_separator(name: str, text: pa.Array, origin: Origin) -> str:
    """The decimal mark of a column whose numbers are all like 12 or 1,234. Raises ValueError if it stays in doubt."""
    # A comma in a comma-separated file groups thousands. Semicolons hint at a country where a point does.
    doubtful = {",": None, ";": r"\d[.,]\d"}.get(origin.separator or ",", r"\d,\d")
    # With other separators, a point is in doubt only beside whole numbers: 950 and 1.050, but not 2.500 and 1.050.
    if doubtful and count(text, r"^[^.,]*[1-9][^.,]*$") and origin.options.rules.reads_layouts:
        doubtful = r"\d[.,]\d"
    if doubtful and len(found := matching(text, doubtful)):
        raise ValueError(
            f"In {origin.label}, {found[0].as_py()!r} in {name!r} may have a decimal mark or a thousands "
            "separator; set decimal to '.' or ','."
        )
    return "," if origin.separator == ";" else "."


def read_numbers(name: str, cells: pa.Array, spelling: Spelling) -> tuple[Floats, list[str]]:
    """Float64 values, NaN where missing or unreadable, and the unreadable cells. Lengths of time count in days."""
    if is_number(cells) or pa.types.is_boolean(cells.type):
        return as_floats(cells), []
    if pa.types.is_duration(cells.type):
        return cells.to_numpy(zero_copy_only=False) / np.timedelta64(1, "D"), []
    needs_sign = spelling.percent or spelling.unit in _FACTORS
    if is_text(cells) and spelling.decimal == "." and not needs_sign:
        with suppress(pa.ArrowInvalid):
            return as_floats(cells), []
        with suppress(pa.ArrowInvalid):
            return as_floats(as_text(cells)), []
    encoded = text_part(cells).dictionary_encode()
    values = np.append(_read_text(name, encoded.dictionary, spelling), np.nan)
    return fill_cells(cells, encoded, values, "number")


def _read_text(name: str, text: pa.Array, spelling: Spelling) -> Floats:
    digits, factor = _without_signs(text, spelling.unit)
    readable = pc.match_substring_regex(digits, _NUMBER[spelling.decimal])
    digits = pc.replace_substring_regex(digits, rf"{_GROUP}|[{'.' if spelling.decimal == ',' else ','}]", "")
    values = as_floats(pc.if_else(readable, pc.replace_substring(digits, ",", "."), None))
    values = np.where(factor < 1, values / 100, values * factor)
    if not spelling.magnitudes and (factor >= 1e6).any():
        lettered = np.array(pc.match_substring_regex(text, _LETTERED))
        values = np.where((factor >= 1e6) & lettered, np.nan, values)
    sign = "%" if spelling.percent else spelling.unit
    if sign in _FACTORS:
        _refuse(name, text, values, ~np.array(pc.ends_with(text, sign)), f"has {sign} after its numbers")
    elif spelling.percent is False:
        _refuse(name, text, values, factor < 1, "has no % after its numbers")
    if spelling.unit == DAYS:
        days = read_days(name, text, spelling.short_times)
        values = np.where(np.isnan(days), values, days)
    truths = pc.index_in(pc.utf8_lower(text), pa.array(["false", "true"]))
    return np.where(np.isnan(values), as_floats(truths), values)


def _refuse(name: str, text: pa.Array, values: Floats, unlike: NDArray[np.bool_], how: str) -> None:
    """Raises ValueError at a number that is written `unlike` the rest: among percentages, 5 may be 5% or 500%."""
    if len(found := text.filter(unlike & (np.abs(values) > 0))):
        raise ValueError(f"{name!r} {how}, but holds {found[0].as_py()!r}. Write all its cells one way.")


def _without_signs(text: pa.Array, unit: str) -> tuple[pa.Array, Floats]:
    """Numbers without currency or unit, with any minus in front, and the factor that each one's suffix means."""
    if not count(text, r"[^-+\d.,]|-$"):
        return text, np.ones(len(text))
    own_unit = rf"|^([-+−(]?)\Q{unit}\E ?| ?\Q{unit}\E$" if unit else "()"
    text = pc.replace_substring_regex(text, rf" ?(?:{_CURRENCY}) ?{own_unit}", r"\1")
    text = pc.replace_substring_regex(text, r"[.,][-–]+$", "")  # 295,- is a whole amount, not a negative one
    text = pc.replace_substring_regex(text, r"^\((.+)\)$|^(.+)-$|^[−–](.+)$", r"-\1\2\3")
    parts = pc.extract_regex(text, _SUFFIX)
    suffix = pc.index_in(parts.field("suffix"), pa.array([*_FACTORS])).fill_null(-1).to_numpy()
    return pc.if_else(suffix < 0, text, parts.field("digits")), np.array([*_FACTORS.values(), 1.0])[suffix]


def _prefixes(text: pa.Array) -> Counter[str]:
    """The letters before each number. Signs such as € are not among them."""
    found = pc.extract_regex(text, _PREFIXED).drop_null().field("prefix").to_pylist()
    return Counter(each for each in found if each.rstrip("./").isalpha())
