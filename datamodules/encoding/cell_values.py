"""The parts of the encoder that need pandas and Arrow. Arrays of numbers never import this file, and start faster."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..reading.cells import dictionary_encoded, factorize, merge_spellings, to_arrow
from ..reading.column_types import Origin, decide_types, identifies_rows, read_values, refuse_unreadable
from ..reading.spelling import MISSING, ColumnType, Kind, category_key, is_short_code, label_key
from ..report import DataReport
from ..source import column_names, columns_of, is_plain_number
from .columns import COLUMN_KINDS, UNSEEN, CategoryColumn, Column
from .scaling import Floats

_MANY_NUMBERS = 20  # from so many columns on, a frame gives them up faster as one matrix than one by one


def fit_columns(
    cells: Mapping[str, Any],
    weights: Floats | None,
    kinds: Mapping[str, Kind],
    types: Mapping[str, ColumnType],
    *,
    declared: bool,
    sampled: float | None,
) -> dict[str, Column | str]:
    """Each column, or the reason to leave it out. ``kinds`` are the user's, and ``types`` were decided on reading."""
    arrays = {name: to_arrow(each) for name, each in cells.items()}
    types = {
        name: each
        for name, each in types.items()
        if (each.kind == "category") == (kinds.get(name, each.kind) == "category")
    }
    types, report = decide_types(arrays, Origin(declared=declared), kinds, types), DataReport()
    fitted: dict[str, Column | str] = {}
    for name, array in arrays.items():
        if (column := types[name]).kind == "category":
            found, codes = _find_categories(array, column)
            fitted[name] = CategoryColumn.fit(name, found, codes, forced=name in kinds, sampled=sampled)
            continue
        values = read_values(name, array, column, report)
        if column.kind == "number" and name not in kinds and identifies_rows(name, values):
            fitted[name] = "identifier"
        else:
            fitted[name] = COLUMN_KINDS[column.kind].fit(name, values, weights, column.spelling)
    refuse_unreadable(types, report)
    return fitted


def _find_categories(cells: pa.Array, column: ColumnType) -> tuple[list[str], NDArray[np.intp]]:
    """Letter case and spacing are ignored, unless nothing else tells the cells apart, as in AA, Aa and aa."""
    found, codes = factorize(cells, column.words)
    keys = [each if column.cased_codes and is_short_code(each) else category_key(each) for each in found]
    if len({keys[at] for at in np.flatnonzero(np.bincount(codes + 1)[1:])}) == 1:
        keys = [*map(label_key, found)]
    return merge_spellings(found, codes, keys)


def with_variants(columns: tuple[Column, ...], chunks: Iterable[Any]) -> tuple[Column, ...]:
    """The columns, each with the other ways in which these rows write its categories or a missing cell."""
    texts: dict[str, set[str]] = {each.name: set() for each in columns if isinstance(each, CategoryColumn)}
    for chunk in chunks:
        for name, cells in zip(column_names(chunk), columns_of(chunk), strict=True):
            if name in texts:
                texts[name].update(dictionary_encoded(to_arrow(cells)).dictionary.to_pylist())

    def completed(column: CategoryColumn) -> CategoryColumn:
        others = sorted(texts[column.name].difference(column.categories, MISSING, [None]))
        known = column.read(pa.array(others), DataReport()) != UNSEEN if others else ()
        return replace(column, variants=tuple(compress(others, known)))

    return tuple(completed(each) if isinstance(each, CategoryColumn) else each for each in columns)


def column_values(
    columns: tuple[Column, ...], rows: Any, where: list[int], report: DataReport
) -> NDArray[np.float64]:
    """The values (columns, rows) of the columns that stand ``where`` in ``rows``."""
    values, arrays = np.empty((len(columns), len(rows))), {}
    if together := _many_numbers(columns, rows, where):
        values[together] = rows.take([where[at] for at in together], axis=1).to_numpy(np.float64).T
        others = sorted({*range(len(columns))}.difference(together))
        cells = dict(zip(others, columns_of(rows.take([where[at] for at in others], axis=1)), strict=True))
    else:
        cells = dict(enumerate(map(columns_of(rows).__getitem__, where)))
    for at, each in cells.items():
        if (own := columns[at].read(each, report)) is None:
            arrays[columns[at].name] = to_arrow(each)
        else:
            values[at] = own
    if arrays:  # parsed together, since one column may show the decimal mark of all
        types = decide_types(arrays, Origin(), {}, {each.name: each.type for each in columns})
        for at, column in enumerate(columns):
            if column.name in arrays:
                values[at] = read_values(column.name, arrays[column.name], types[column.name], report)
        refuse_unreadable(types, report)
    return values


def _many_numbers(columns: tuple[Column, ...], rows: Any, where: list[int]) -> list[int]:
    """The columns that a frame holds as plain numbers, if they are many."""
    numbers = [at for at, each in enumerate(columns) if each.kind == "number"]
    if len(numbers) < _MANY_NUMBERS or not hasattr(rows, "iloc"):
        return []
    dtypes = rows.dtypes.tolist()
    return [at for at in numbers if is_plain_number(dtypes[where[at]])]
