"""Type inference: deciding once what each column holds, and reading all later cells as that.

A type that the source declares is kept. Text is tried as dates and then as numbers, and is otherwise a category.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..report import DataReport
from .cells import MIXED, as_categories, as_written, count, is_number, is_text, spread_sample, text_part
from .dates import (
    MAY_BE_DATE,
    declared_zone,
    find_day_first,
    find_first_year,
    is_date,
    only_resemble_dates,
    parse,
    read_dates,
    refuse_year_first,
    to_days,
    written_zone,
)
from .durations import are_lengths, find_short_times
from .numbers import (
    MAY_BE_NUMBER,
    are_lettered_codes,
    decimal_mark,
    guess_spelling,
    leading_currency,
    read_numbers,
    refuse_mixed_units,
    shows_magnitudes,
)
from .opened import FileOptions
from .spelling import DAYS, MISSING, PLAIN, ColumnType, Kind, Spelling

_KEY_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uid)\.?$|^id[\W_]|^(index|idx|row|serial|unnamed: 0)$|[\W_]key$"
    r"|^(row|record|case|serial|line|obs)[\W_]*(no|nr|number)\.?$)|[a-z]I[dD]$|(^|[\W_])[Nn][or]\.?$"
)
_PLAIN_NUMBER = r"^-?(0|[1-9]\d*)(\.\d+)?$"
_NO_OPTIONS = FileOptions()


@dataclass(frozen=True)
class Origin:
    """What is known of the place that cells come from.

    Attributes:
        declared: It tells text from numbers, as a frame, a workbook and Parquet do, and a text file does not.
        separator: A text file's.
        options: What the user has said of the file.
    """

    label: str = "the table"
    declared: bool = True
    separator: str | None = None
    options: FileOptions = _NO_OPTIONS


def decide_types(
    columns: Mapping[str, pa.Array],
    origin: Origin,
    kinds: Mapping[str, Kind],
    known: Mapping[str, ColumnType],
    label: str | None = None,
) -> dict[str, ColumnType]:
    """Each column's type. One that is ``known`` from training keeps its kind, but takes this file's decimal mark.

    A column's decimal mark is the user's; or else the one that its cells show; or else that of the other columns; or
    else the one from training, if the file has the same separator; or else the one that goes with the separator.

    Args:
        kinds: Those that the user has set.
        label: The column of labels, which is never one of dates.
    """
    types = {
        name: known.get(name) or _decide(name, cells, origin, kinds.get(name), dates=name != label)
        for name, cells in columns.items()
    }
    samples = {
        name: text_part(spread_sample(cells))
        for name, cells in columns.items()
        if types[name].kind == "number" and (is_text(cells) or cells.type == MIXED)
    }
    own = {name: decimal_mark(text, types[name].spelling.unit) for name, text in samples.items()}
    shown = set(filter(None, own.values()))
    adapted = {}
    for name, each in types.items():
        spelling = (
            each.spelling
            if name in known
            else replace(each.spelling, **origin.options.rules.assumed_spelling)
        )
        if name in samples:
            decimal = origin.options.decimal or own[name] or (min(shown) if len(shown) == 1 else None)
            if not decimal and name in known and (origin.declared or spelling.separator == origin.separator):
                decimal = spelling.decimal
            decimal = decimal or _decimal_by_separator(name, samples[name], origin)
            spelling = replace(spelling, decimal=decimal, separator=origin.separator)
        elif each.kind == "date" and origin.options.day_first is not None:
            spelling = replace(spelling, day_first=origin.options.day_first)
        adapted[name] = each._replace(spelling=spelling)
    return adapted


def read_columns(
    columns: Mapping[str, pa.Array], types: Mapping[str, ColumnType], report: DataReport
) -> dict[str, pa.Array]:
    """Cells as numbers, moments or categories, null or NaN where missing. Unreadable ones are counted.

    A column with no type is not used, and stays as it came.
    """
    typed = {}
    for name, cells in columns.items():
        if (column := types.get(name)) is None:
            typed[name] = as_written(cells) if cells.type == MIXED else cells
        elif column.kind == "category":
            typed[name] = as_categories(cells, column.words)
        elif column.kind == "number" and (
            pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)
        ):
            typed[name] = cells
        else:
            typed[name] = pa.array(_read(name, cells, column, report))
    return typed


def read_values(name: str, cells: pa.Array, column: ColumnType, report: DataReport) -> NDArray[np.float64]:
    """A column of numbers or dates as floats. Dates are days since 1970."""
    values = _read(name, cells, column, report)
    return to_days(values) if column.kind == "date" else values


def refuse_unreadable(types: Mapping[str, ColumnType], report: DataReport) -> None:
    """A few bad cells are taken as missing. When they are most, the column is not what it was taken for."""
    for name, cells in report.cells["unreadable"].items():
        if (
            name in types
            and report.n_read[name] < cells
            and report.examples[name] not in types[name].spelling.gaps
        ):
            raise ValueError(
                f"{name!r} should hold {types[name].kind}s, but {cells:,} cell(s) such as "
                f"{report.examples[name][:60]!r} do not. Correct them, or train with the column under categorical "
                "or ignore."
            )


def is_key_name(name: str) -> bool:
    return bool(_KEY_NAME.search(name))


def identifies_rows(name: str, values: NDArray[np.float64]) -> bool:
    """Whether these are whole numbers that hardly repeat, in a column that is named like a key."""
    if len(values) < 5 or not is_key_name(name):
        return False
    return bool((values == np.floor(values)).all()) and len(np.unique(values)) > 0.9 * len(values)


def real_words(cells: pa.Array, *, declared: bool) -> tuple[str, ...]:
    """The spellings of "missing" that are categories in this column.

    Declared levels all are. A word such as NA, which is also North America and Namibia, is one where it was
    declared as text, where gaps are written another way, or among other upper-case codes.
    """
    found = {each and each.strip() for each in as_written(cells).unique().to_pylist()}
    if pa.types.is_dictionary(cells.type):
        return tuple(each for each in MISSING if each and each in found)
    others = found - {*MISSING, None}
    are_truths = others & {"TRUE", "FALSE", "YES"}
    codes = not are_truths and all(re.fullmatch(r"[A-Z]{2,6}", each) for each in others)
    words = ("NA", "N/A", "n/a", "NULL", "null") if declared or found & {None, ""} else ("NA",) * codes
    return tuple(each for each in words if each in found and others)


def _read(name: str, cells: pa.Array, column: ColumnType, report: DataReport) -> NDArray[Any]:
    values, unreadable = (read_dates if column.kind == "date" else read_numbers)(name, cells, column.spelling)
    if unreadable:
        report.count("unreadable", name, len(unreadable))
        report.examples.setdefault(name, Counter(unreadable).most_common(1)[0][0])
    report.n_read[name] += len(values) - int(np.count_nonzero(np.isnan(values)))
    return values


def _decide(name: str, cells: pa.Array, origin: Origin, kind: Kind | None, *, dates: bool) -> ColumnType:
    """The type of a new column. ``kind`` is the user's, if any, and ``dates`` says whether text may be dates."""
    if kind != "category" and (kind or not pa.types.is_dictionary(cells.type)):
        if is_number(cells) or (kind and pa.types.is_boolean(cells.type)):
            return ColumnType("number")
        if pa.types.is_duration(cells.type):
            return ColumnType("number", Spelling(unit=DAYS))
        if is_date(cells):
            moments = read_dates(name, spread_sample(cells), PLAIN)[0]
            first_year = find_first_year(moments, two_digits=False)
            return ColumnType("date", Spelling(first_year=first_year, zone=declared_zone(cells)))
        # Most columns of a text file are plain numbers or plain words, which need none of the long patterns.
        sample = spread_sample(cells) if is_text(cells) else None
        if sample is not None and not origin.declared and 0 < count(sample, _PLAIN_NUMBER) == len(sample):
            return ColumnType("number")
        if kind or cells.type == MIXED or (sample is not None and count(sample, "[0-9０-９]")):
            found = _as_dates(name, cells, origin) if dates else None
            if found := found or _as_numbers(name, cells, origin, forced=bool(kind)):
                return found
    words = real_words(cells, declared=origin.declared)
    return ColumnType("category", words=words, cased_codes=pa.types.is_dictionary(cells.type))


def _as_dates(name: str, cells: pa.Array, origin: Origin) -> ColumnType | None:
    sample = spread_sample(cells, 300)
    text = text_part(sample).drop_null()
    if cells.type != MIXED and 2 * count(text, MAY_BE_DATE) <= len(text):
        return None
    if np.isnat(moments := parse(text, True, PLAIN.first_year)[0]).any():
        moments = np.where(np.isnat(moments), parse(text, False, PLAIN.first_year)[0], moments)
    unreadable = text.filter(np.isnat(moments)).to_pylist()
    if cells.type == MIXED:
        moments = np.append(moments, np.array(sample.field("moment").drop_null()))
        unreadable += sample.field("number").drop_null().to_pylist()
    if not _mostly_read(to_days(moments), unreadable):
        return None
    text = text_part(cells.unique() if is_text(cells) else cells).unique().drop_null()
    if are_lengths(text) or (origin.options.day_first is None and only_resemble_dates(text)):
        return None
    day_first = find_day_first(name, text, origin.options.day_first)
    if day_first and origin.options.day_first is None:
        refuse_year_first(name, text)
    if two_digits := 2 * count(text, r"\d{4}|^\d\d?:") < len(text):
        moments = np.append(moments, parse(spread_sample(text, 20_000), bool(day_first), PLAIN.first_year)[0])
    first_year = find_first_year(moments, two_digits=two_digits)
    zone = written_zone(text, bool(day_first), first_year)
    return ColumnType("date", Spelling(day_first=day_first, first_year=first_year, zone=zone))


def _as_numbers(name: str, cells: pa.Array, origin: Origin, *, forced: bool) -> ColumnType | None:
    sample = spread_sample(cells)
    text = text_part(sample).drop_null()
    if not forced and cells.type != MIXED:
        numbers = count(text, MAY_BE_NUMBER) or leading_currency(text)
        if not numbers or _are_codes(sample, text, len(cells), origin):
            return None
    spelling = replace(guess_spelling(text), magnitudes=shows_magnitudes(text))
    if forced and count(text, "[MB]$"):
        spelling = replace(spelling, magnitudes=True)
    if are_lettered_codes(text, spelling):
        return None
    if spelling.unit == DAYS and "short_times" not in origin.options.rules.assumed_spelling:
        spelling = replace(spelling, short_times=find_short_times(name, text_part(cells).drop_null()))
    trial = replace(spelling, decimal=decimal_mark(text, spelling.unit) or ".", percent=None)
    values, unreadable = read_numbers(name, sample, trial)
    if not forced and not _mostly_read(values, unreadable):
        return None
    refuse_mixed_units(name, text, spelling.unit)
    if not spelling.percent and count(text, "%$") and np.nanmax(np.abs(values)) > 2:
        spelling = replace(spelling, percent=False)
    gaps = [
        word for word, cells in Counter(unreadable).most_common(5) if cells > 1 and not np.isnan(values).all()
    ]
    return ColumnType("number", replace(spelling, gaps=tuple(gaps)))


def _mostly_read(values: NDArray[np.float64], unreadable: Collection[Any]) -> bool:
    """Whether the cells that cannot be read are typing errors or placeholders, and not categories as in 0, 1, 2, 3+.

    They are if they are very few. If the other cells take many values, they may be more, or be only a few words.
    """
    values = values[~np.isnan(values)]
    cells = len(values) + len(unreadable)
    if len(values) >= 0.98 * cells:
        return cells > 0
    words = {each for each in unreadable if not str(each).startswith(("<", ">", "≤", "≥"))}
    varied = len(np.unique(values)) > min(20, cells / 5)
    return varied and (len(values) >= 0.8 * cells or len(words) <= 5)


def _are_codes(sample: pa.Array, text: pa.Array, n_cells: int, origin: Origin) -> bool:
    """Whether digits name things and do not measure them: they were declared as text, or are padded with zeros."""
    widths = pc.utf8_length(text).unique().to_pylist()
    padded = text.filter(pc.match_substring_regex(text, r"^0\d+$"))
    long_digits = len(widths) == 1 and widths[0] >= 4 and count(text, r"^\d+$") == len(text)
    if len(padded) > 0.2 * len(text) or (
        len(widths) == 1 and len(padded.unique()) >= (1 if long_digits else 2)
    ):
        return True
    # One "?" makes pandas keep numbers as text. If every cell is a plain number, the user must have asked for text.
    plain = count(text, r"^-?\d+(\.\d+)?$") == len(text) == count(as_written(sample), r"\S")
    repeat = len(text.unique()) <= max(32, 0.9 * len(text)) and len(text.unique()) < len(text)
    fractions = count(text, r"\.") and len(text.unique()) > len(text) / 2
    # A spreadsheet often stores ages as text. With so few rows for each, they could not be learned as categories.
    sparse = len(text.unique()) > max(10, n_cells / 4)
    return origin.declared and repeat and (long_digits or (plain and not fractions and not sparse))


def _decimal_by_separator(name: str, text: pa.Array, origin: Origin) -> str:
    """The decimal mark of a column whose numbers are all like 12 or 1,234. Raises ValueError if it stays in doubt."""
    # A comma in a comma-separated file groups thousands. Semicolons hint at a country where a point does.
    doubtful = {",": None, ";": r"\d[.,]\d"}.get(origin.separator or ",", r"\d,\d")
    # With other separators, a point is in doubt only beside whole numbers: 950 and 1.050, but not 2.500 and 1.050.
    if doubtful and count(text, r"^[^.,]*[1-9][^.,]*$") and origin.options.rules.reads_layouts:
        doubtful = r"\d[.,]\d"
    if doubtful and len(found := text.filter(pc.match_substring_regex(text, doubtful))):
        raise ValueError(
            f"In {origin.label}, {found[0].as_py()!r} in {name!r} may have a decimal mark or a thousands "
            "separator; set decimal to '.' or ','."
        )
    return "," if origin.separator == ";" else "."
