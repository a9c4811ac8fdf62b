"""Type inference: deciding once what each column holds, and reading all later cells as that.

A type that the source declares is kept. Text is tried as dates and then as numbers, and is otherwise a category.
"""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..report import DataReport
from .cells import MIXED, as_categories, as_written, count, is_number, is_text, spread_sample, text_part
from .opened import Origin
from .parsing.dates import date_spelling, declared_spelling, is_date, read_dates, to_days
from .parsing.numbers import decimal_by_separator, decimal_mark, number_spelling, read_numbers
from .spelling import DAYS, MISSING, ColumnType, Kind, Spelling

_KEY_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uid)\.?$|^id[\W_]|^(index|idx|row|serial|unnamed: 0)$|[\W_]key$"
    r"|^(row|record|case|serial|line|obs)[\W_]*(no|nr|number)\.?$)|[a-z]I[dD]$|(^|[\W_])[Nn][or]\.?$"
)
_PLAIN_NUMBER = r"^-?(0|[1-9]\d*)(\.\d+)?$"


def decide_types(
    columns: Mapping[str, pa.Array],
    origin: Origin,
    kinds: Mapping[str, Kind],
    known: Mapping[str, ColumnType],
    label: str | None = None,
) -> dict[str, ColumnType]:
    """Each column's type. One that is ``known`` from training keeps its kind, but takes this file's decimal mark.

    A column's decimal mark is the first of these that exists: the user's option, the mark that its own cells show,
    the mark of the other columns, the mark from training if the file has the same separator, and the mark that is
    usual with this separator.

    Args:
        kinds: The kinds that the user has declared, by column.
        label: The name of the target column, whose text is never read as dates.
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
    for name, each in types.items():
        spelling = each.spelling
        if name not in known:
            spelling = replace(spelling, **origin.options.rules.assumed_spelling)
        if name in samples:
            decimal = origin.options.decimal or own[name] or (min(shown) if len(shown) == 1 else None)
            if not decimal and name in known and (origin.declared or spelling.separator == origin.separator):
                decimal = spelling.decimal
            decimal = decimal or decimal_by_separator(name, samples[name], origin)
            spelling = replace(spelling, decimal=decimal, separator=origin.separator)
        elif each.kind == "date" and origin.options.day_first is not None:
            spelling = replace(spelling, day_first=origin.options.day_first)
        types[name] = each._replace(spelling=spelling)
    return types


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
        elif column.kind == "number" and is_number(cells) and not pa.types.is_decimal(cells.type):
            typed[name] = cells
        else:
            typed[name] = pa.array(_read(name, cells, column, report))
    return typed


def read_values(name: str, cells: pa.Array, column: ColumnType, report: DataReport) -> NDArray[np.float64]:
    """A column of numbers or dates as floats. Dates are days since 1970."""
    values = _read(name, cells, column, report)
    return to_days(values) if column.kind == "date" else values


def refuse_unreadable(types: Mapping[str, ColumnType], report: DataReport) -> None:
    """Raises ValueError if a column has more unreadable cells than readable ones, unless they are known gaps."""
    for name, cells in report.cells["unreadable"].items():
        is_most = name in types and cells > report.n_read[name]
        if is_most and report.examples[name] not in types[name].spelling.gaps:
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


def _real_words(cells: pa.Array, *, declared: bool) -> tuple[str, ...]:
    """The spellings of "missing" that are categories in this column.

    In a categorical dtype, every level counts. Otherwise a word such as NA, which also means North America and
    Namibia, counts if the source declares it as text, if missing cells are written another way, or if the other
    cells are upper-case codes too.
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
            return ColumnType("date", declared_spelling(name, cells))
        # Most columns of a text file are plain numbers or plain words, which need none of the long patterns.
        sample = spread_sample(cells) if is_text(cells) else None
        if sample is not None and not origin.declared and 0 < count(sample, _PLAIN_NUMBER) == len(sample):
            return ColumnType("number")
        if kind or cells.type == MIXED or (sample is not None and count(sample, "[0-9０-９]")):
            if dates and (spelling := date_spelling(name, cells, origin.options.day_first)):
                return ColumnType("date", spelling)
            if spelling := number_spelling(name, cells, origin, forced=bool(kind)):
                return ColumnType("number", spelling)
    words = _real_words(cells, declared=origin.declared)
    return ColumnType("category", words=words, cased_codes=pa.types.is_dictionary(cells.type))
