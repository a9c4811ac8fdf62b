"""Text cells as people write them: what counts as missing, and how numbers are spelled."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .names import MISSING

# These can be real categories, so they mean "missing" only among numbers and dates.
_NO_VALUE = r"(?i)^([-–—.]+|none|na|n\.a\.|nil|nat|missing|unknown|#[a-z/0]+[!?])$"
_GROUP = r"[ '’_]"
_NUMBER = {
    decimal: rf"^[-+]?((\d+|[1-9]\d{{0,2}}(({other}|{_GROUP})\d{{2,3}})*({other}|{_GROUP})\d{{3}})"
    rf"({mark}\d*)?|{mark}\d+)([eE][-+]?\d+)?$|^[-+]?(?i:inf|infinity)$"
    for decimal, mark, other in ((".", r"\.", ","), (",", ",", r"\."))
}
_UNIT = r"^[-+]?[\d.,' ]*\d ?(?P<unit>[\pL°][\pL°/]{0,11}[23]?)$"
_MOSTLY = 0.8


def to_arrow(cells: Any) -> pa.Array:
    """A pandas, numpy or Arrow column as one Arrow array. Cells of mixed types become text."""
    if not isinstance(cells, pa.Array | pa.ChunkedArray):
        try:
            cells = pa.array(cells, from_pandas=True)
        except (pa.ArrowException, OverflowError):
            import pandas as pd

            missing = pd.isna(cells)
            cells = pa.array([None if gap else str(cell) for cell, gap in zip(cells, missing, strict=True)])
    return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells


def is_text(cells: pa.Array) -> bool:
    return cells.type in (pa.string(), pa.large_string(), pa.string_view())


def is_number(cells: pa.Array) -> bool:
    return any(test(cells.type) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal))


def as_written(cells: pa.Array) -> pa.Array:
    try:
        return cells.cast(pa.string())
    except pa.ArrowException:  # lists, structs, raw bytes
        return pa.array([None if cell is None else str(cell) for cell in cells.to_pylist()], pa.string())


def as_text(cells: pa.Array) -> pa.Array:
    """Cells as trimmed text, null where missing."""
    text = pc.utf8_trim_whitespace(as_written(cells))
    return pc.if_else(pc.is_in(text, pa.array(MISSING)), None, text)


def factorize(cells: pa.Array) -> tuple[list[str], NDArray[np.intp]]:
    """The different texts, and each cell's position among them, or -1 if it is missing."""
    encoded = as_written(cells).dictionary_encode()
    found: dict[str, int] = {}
    codes = [
        -1 if text is None else found.setdefault(unicodedata.normalize("NFC", text), len(found))
        for text in as_text(encoded.dictionary).to_pylist()
    ]
    return list(found), np.array([*codes, -1])[encoded.indices.fill_null(-1).to_numpy()]


def filled(cells: pa.Array) -> pa.Array:
    """Text to read as numbers or dates, null where it is any spelling of "no value"."""
    text = pc.utf8_normalize(as_text(cells), "NFKC")
    return pc.if_else(pc.match_substring_regex(text, _NO_VALUE), None, text)


def count(text: pa.Array, pattern: str) -> int:
    return int(pc.sum(pc.match_substring_regex(text, pattern), min_count=0).as_py())


def mostly(matches: int, text: pa.Array) -> bool:
    """Whether cells that do not match are slips, and not categories as in 0, 1, 2, 3+."""
    if matches == len(text):
        return matches > 0
    return matches >= _MOSTLY * len(text) and len(text.unique()) > min(20, len(text) / 5)


def sample(cells: pa.Array, size: int = 1000) -> pa.Array:
    """Filled cells from all along a column."""
    cells = cells.drop_null()
    return filled(cells[:: max(1, len(cells) // size)]).drop_null()


def has_digits(text: pa.Array) -> bool:
    """A first test that spares plain words the long patterns."""
    return 2 * count(text, r"\d") > len(text)


def number_unit(text: pa.Array) -> str | None:
    """The unit after a sample's numbers ("" for none), or None if they are not numbers."""
    if not has_digits(text) or count(text, r"^0\d+$"):  # leading zeros mark a code
        return None
    if count(text, r"^-?\d+\.?\d*$") == len(text):  # spares a wide table the long patterns
        return ""
    units = Counter(pc.extract_regex(text, _UNIT).drop_null().field("unit").to_pylist())
    unit = next(iter(units)) if len(units) == 1 and 2 * units.total() > len(text) else ""
    return unit if mostly(count(_bare(text, unit), "|".join(_NUMBER.values())), text) else None


def decimal_marks(text: pa.Array, unit: str) -> set[str]:
    """The decimal marks under which most of a sample reads as numbers: both for 12 or 1,234."""
    if count(text, r"\.(\d\d?|\d{4,})$") > count(text, ","):
        return {"."}
    bare = _bare(text, unit)
    readable = {mark: count(bare, pattern) for mark, pattern in _NUMBER.items()}
    return {mark for mark, cells in readable.items() if cells == max(readable.values())}


def only(marks: Iterable[str]) -> str | None:
    found = set(marks)
    return found.pop() if len(found) == 1 else None


def read_numbers(cells: pa.Array, decimal: str, unit: str) -> tuple[NDArray[np.float64], list[str]]:
    """Float64 values, NaN where missing or unreadable, and the unreadable cells."""
    if is_number(cells) or pa.types.is_boolean(cells.type):
        return _floats(cells), []
    if is_text(cells) and decimal == ".":
        try:
            return _floats(cells), []
        except pa.ArrowInvalid:
            pass
    text = filled(to_arrow(cells))
    bare = _bare(text, unit)
    readable = pc.match_substring_regex(bare, _NUMBER[decimal])
    digits = pc.replace_substring_regex(bare, rf"{_GROUP}|[{'.' if decimal == ',' else ','}]", "")
    values = _floats(pc.if_else(readable, pc.replace_substring(digits, ",", "."), None))
    percent = pc.ends_with(text, "%").fill_null(False).to_numpy(zero_copy_only=False)
    return np.where(percent, values / 100, values), text.filter(pc.invert(readable)).to_pylist()


def _floats(cells: pa.Array) -> NDArray[np.float64]:
    return np.asarray(cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def _bare(text: pa.Array, unit: str) -> pa.Array:
    """Numbers without currency, percent sign or unit, and with any kind of minus in front."""
    if not count(text, r"[^-+\d.,]|-$"):
        return text
    text = pc.replace_substring_regex(text, r" ?\p{Sc} ?| ?%$" + (rf"| ?\Q{unit}\E$" if unit else ""), "")
    return pc.replace_substring_regex(text, r"^\((.+)\)$|^(.+)-$|^[−–](.+)$", r"-\1\2\3")
