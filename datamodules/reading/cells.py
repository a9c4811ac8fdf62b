"""A column from any source as one Arrow array of the type that it declares, and its cells as text."""

import datetime as dt
import numbers
import unicodedata
from collections.abc import Collection, Hashable, Sequence
from decimal import Decimal
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .spelling import MISSING, NO_VALUE

MOMENT = pa.timestamp("us")
#: Cells of several types, as in a spreadsheet: the value of those that have a type, and all as they were written.
MIXED = pa.struct({"number": pa.float64(), "moment": MOMENT, "written": pa.string()})
CATEGORIES = pa.dictionary(pa.int32(), pa.string())
_EPOCH = dt.datetime(1970, 1, 1)
_MISSING, _GAPS = pa.array(MISSING), frozenset(MISSING)
_TEXT = pa.string(), pa.large_string()


def to_arrow(cells: Any) -> pa.Array:
    """A pandas, numpy or Arrow column as one Arrow array. A period becomes the timestamp of its start."""
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        array = cells
        if isinstance(cells, pa.ChunkedArray):
            array = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
        if isinstance(array.type, pa.BaseExtensionType):
            return to_arrow(array.to_pandas().astype(object))
        return array.cast(pa.string()) if array.type == pa.string_view() else array
    dtype = cells.dtype
    if isinstance(dtype, pd.StringDtype):  # Arrow is slow to unwrap a Series
        return to_arrow(pa.array(cells.array))
    if isinstance(dtype, pd.CategoricalDtype):
        codes = cells.array.codes
        return pa.DictionaryArray.from_arrays(codes, to_arrow(dtype.categories), mask=codes < 0)
    holds_objects = isinstance(dtype, np.dtype) and dtype.kind in "Oc"
    if holds_objects or isinstance(dtype, pd.PeriodDtype | pd.IntervalDtype | pd.SparseDtype):
        return _from_objects(np.asarray(cells, object))
    return to_arrow(pa.array(np.asarray(cells) if isinstance(dtype, np.dtype) else cells, from_pandas=True))


def _from_objects(cells: NDArray[Any]) -> pa.Array:
    gaps = pd.isna(cells)
    types = set(map(type, cells[~gaps]))
    if types <= {str, np.str_} or types in ({bool}, {float}):
        return pa.array(cells, mask=gaps)
    cells = np.where(gaps, np.array(None), cells)
    written = pa.array([None if cell is None else cell_text(cell) for cell in cells], pa.string())
    if types == {int} and pc.max(pc.utf8_length(written)).as_py() < 19:
        return pa.array(cells, mask=gaps)
    number, moment = pa.array(map(_number, cells), pa.float64()), pa.array(map(_moment, cells), MOMENT)
    other_integers = any(issubclass(each, numbers.Integral) for each in types - {int})  # such as bool
    if number.null_count == gaps.sum() and not other_integers:
        if not any(issubclass(each, dt.timedelta) for each in types):
            return number
        return pa.array(pd.to_timedelta(number.to_pandas(), unit="D").dt.round("us"))
    if moment.null_count == gaps.sum():
        return moment
    if number.null_count == moment.null_count == len(cells):
        return written
    return pa.StructArray.from_arrays([number, moment, written], fields=list(MIXED), mask=pa.array(gaps))


def cell_text(cell: Any) -> str:
    """A sheet stores 7 as 7.0, which is written as 7."""
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def _number(cell: Any) -> float | None:
    """A cell's number, or None if it has another type. A duration counts in days."""
    if isinstance(cell, dt.timedelta):
        return cell / dt.timedelta(days=1)
    return float(cell) if isinstance(cell, numbers.Real | Decimal | np.bool_) else None


def _moment(cell: Any) -> dt.datetime | None:
    """A cell's timestamp, or None if it has another type. A time of day falls on the first day of 1970.

    A timestamp with a zone also gives None, so that it is read from its text, with its offset.
    """
    if isinstance(cell, pd.Period | np.datetime64):
        cell = cell.start_time if isinstance(cell, pd.Period) else pd.Timestamp(cell)
    if isinstance(cell, dt.time):
        cell = dt.datetime.combine(_EPOCH, cell)
    if isinstance(cell, dt.datetime):
        return None if cell.tzinfo else cell
    return dt.datetime.combine(cell, dt.time()) if isinstance(cell, dt.date) else None


def is_text(cells: pa.Array) -> bool:
    return cells.type in _TEXT


def is_number(cells: pa.Array) -> bool:
    return any(test(cells.type) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal))


def as_floats(cells: pa.Array) -> NDArray[np.float64]:
    return np.asarray(cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def as_written(cells: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(cells.type):
        return as_written(to_arrow(cells.dictionary)).take(cells.indices)
    if cells.type == MIXED:
        return cells.field("written")
    try:
        return cells.cast(pa.string())
    except pa.ArrowException:  # lists, structs, raw bytes
        return pa.array([None if cell is None else str(cell) for cell in cells.to_pylist()], pa.string())


def as_text(cells: pa.Array) -> pa.Array:
    """Cells as trimmed text, null where missing."""
    text = pc.utf8_trim_whitespace(as_written(cells))
    return pc.if_else(pc.is_in(text, _MISSING), pa.NA, text)


def text_part(cells: pa.Array) -> pa.Array:
    """The cells that are text, to be read as numbers or dates. Null where there is a type, or no value."""
    text = pc.utf8_normalize(as_text(cells), "NFKC")
    if cells.type == MIXED:
        typed = pc.or_(cells.field("number").is_valid(), cells.field("moment").is_valid())
        text = pc.if_else(typed, None, text)
    return pc.if_else(pc.match_substring_regex(text, NO_VALUE), pa.NA, text)


def fill_cells(
    cells: pa.Array, text: pa.DictionaryArray, read: NDArray[Any], field: Literal["number", "moment"]
) -> tuple[NDArray[Any], list[str]]:
    """Each cell's number or moment, and the cells that hold something else.

    Args:
        text: The ``text_part`` of the cells, dictionary-encoded.
        read: The parsed value of each entry in that dictionary, followed by NaN or NaT for a missing cell.
        field: Which of a mixed column's typed values are wanted.
    """
    values = read[text.indices.fill_null(-1).to_numpy()]
    unreadable = text.filter(np.isnan(values)).dictionary_decode().drop_null().to_pylist()
    if cells.type == MIXED:
        values = np.where(np.isnan(values), cells.field(field).to_numpy(zero_copy_only=False), values)
        other = np.array(cells.field("moment" if field == "number" else "number").is_valid())
        unreadable += cells.field("written").filter(np.isnan(values) & other).to_pylist()
    return values, unreadable


def dictionary_encoded(cells: pa.Array) -> pa.DictionaryArray:
    """Cells as positions among their different texts, exactly as written."""
    if not pa.types.is_dictionary(cells.type):
        return (cells if is_text(cells) else as_written(cells)).dictionary_encode()
    if is_text(cells.dictionary):
        return cells
    return pa.DictionaryArray.from_arrays(cells.indices, as_written(to_arrow(cells.dictionary)), safe=False)


def factorize(cells: pa.Array, words: Collection[str] = ()) -> tuple[list[str], NDArray[np.intp]]:
    """The different trimmed texts, and each cell's position among them, or -1 if it is missing.

    Args:
        words: Spellings of "missing" that are real categories here.
    """
    cells = dictionary_encoded(cells)
    missing = _GAPS.difference(words) if words else _GAPS
    found: dict[str, int] = {}
    codes = [
        -1 if text in missing else found.setdefault(unicodedata.normalize("NFC", text), len(found))
        for text in [(each or "").strip() for each in cells.dictionary.to_pylist()]
    ]
    indices = cells.indices.cast(pa.int64()).fill_null(-1) if cells.null_count else cells.indices
    return list(found), np.array([*codes, -1]).take(indices.to_numpy())


def as_categories(cells: pa.Array, words: Collection[str]) -> pa.Array:
    """Dictionary-encoded cells, which are far quicker to store and to read again than their text.

    A missing cell is null, and its spelling stays in the dictionary.
    """
    cells = dictionary_encoded(cells)
    levels = cells.dictionary.cast(pa.string()).fill_null("")
    gaps = pc.is_in(pc.utf8_trim_whitespace(levels), pa.array(_GAPS.difference(words), pa.string()))
    indices = cells.indices.cast(pa.int32())
    if gaps.true_count:
        indices = pc.if_else(gaps.take(indices), None, indices)
    return pa.DictionaryArray.from_arrays(indices, levels, safe=False)


def trimmed_categories(cells: pa.Array) -> pa.Array:
    """Cells from ``as_categories``, with one level for texts that differ only in their surrounding spaces."""
    found, codes = factorize(cells, MISSING)
    return pa.DictionaryArray.from_arrays(
        codes.astype(np.int32), pa.array(found, pa.string()), mask=codes < 0, safe=False
    )


def merge_spellings(
    found: list[str], codes: NDArray[np.intp], keys: Sequence[Hashable]
) -> tuple[list[str], NDArray[np.intp]]:
    """Merges the texts from ``factorize`` that share a key, under the shortest and then most frequent of them."""
    if len(set(keys)) == len(found):
        return found, codes
    counts = np.bincount(codes[codes >= 0], minlength=len(found)).tolist()

    def rank(at: int) -> tuple[bool, bool, int, int, str]:
        # A category named NA must keep that name, or its cells would later be read as missing.
        return not counts[at], found[at] not in _GAPS, len(found[at]), -counts[at], found[at]

    named_by: dict[Hashable, int] = {}
    for at in sorted(range(len(found)), key=rank):
        named_by.setdefault(keys[at], at)
    kept, places = np.unique([named_by[key] for key in keys], return_inverse=True)
    return [found[at] for at in kept], np.append(places, -1)[codes]


def count(text: pa.Array, pattern: str) -> int:
    """How many cells match a regular expression."""
    return int(pc.match_substring_regex(text, pattern).true_count)


def matching(text: pa.Array, pattern: str) -> pa.Array:
    """The cells that match a regular expression."""
    return text.filter(pc.match_substring_regex(text, pattern))


def spread_sample(cells: pa.Array, size: int = 1000) -> pa.Array:
    """A fixed random sample of a column's cells. Every nth would not do, since tables often repeat a pattern."""
    cells = cells.drop_null() if cells.null_count else cells
    if len(cells) <= size:
        return cells
    return cells.take(np.sort(np.random.default_rng(0).choice(len(cells), size, replace=False)))


def mostly_read(values: NDArray[np.float64], unreadable: Collection[Any]) -> bool:
    """Whether the cells that cannot be read are typing errors or placeholders, and not categories as in 0, 1, 2, 3+.

    They are if they make up at most 2% of the cells. If the readable cells take many different values, 20% are
    allowed, or any share that consists of at most five different words.
    """
    values = values[~np.isnan(values)]
    cells = len(values) + len(unreadable)
    if len(values) >= 0.98 * cells:
        return cells > 0
    words = {each for each in unreadable if not str(each).startswith(("<", ">", "≤", "≥"))}
    varied = len(np.unique(values)) > min(20, cells / 5)
    return varied and (len(values) >= 0.8 * cells or len(words) <= 5)
