"""The encoder's way to the cells of a frame. Plain arrays do without it, and so without pandas and Arrow."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..reading.cells import factorize, merge_respellings, to_arrow
from ..reading.column_types import Origin, decide_types, identifies_rows, read_values, refuse_unreadable
from ..reading.spelling import ColumnType, Kind
from ..report import DataReport
from ..source import columns_of, is_plain_number
from .columns import UNSEEN, Column, fit_categories, fit_numbers
from .scaling import Floats

_MANY_NUMBERS = 20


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
            found, codes = merge_respellings(*factorize(array, column.words))
            fitted[name] = fit_categories(name, found, codes, forced=name in kinds, sampled=sampled)
            continue
        values = read_values(name, array, column, report)
        if column.kind == "number" and name not in kinds and identifies_rows(name, values):
            fitted[name] = "identifier"
        else:
            fitted[name] = fit_numbers(name, values, weights, column)
    refuse_unreadable(types, report)
    return fitted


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
        if (column := columns[at]).kind == "category":
            found, codes = factorize(to_arrow(each), column.type.words)
            known = column.codes(found)
            values[at] = np.array([*known, np.nan]).take(codes)
            if UNSEEN in known:
                report.count("unseen", column.name, np.count_nonzero(values[at] == UNSEEN))
        elif column.kind == "number" and is_plain_number(getattr(each, "dtype", None)):
            values[at] = getattr(each, "values", each)
        else:
            arrays[column.name] = to_arrow(each)
    if arrays:
        types = decide_types(arrays, Origin(), {}, {each.name: each.type for each in columns})
        for at, column in enumerate(columns):
            if column.name in arrays:
                values[at] = read_values(column.name, arrays[column.name], types[column.name], report)
        refuse_unreadable(types, report)
    return values


def _many_numbers(columns: tuple[Column, ...], rows: Any, where: list[int]) -> list[int]:
    """Those that a frame holds as plain numbers, if they are enough to be quicker taken out as one matrix."""
    numbers = [at for at, each in enumerate(columns) if each.kind == "number"]
    if len(numbers) < _MANY_NUMBERS or not hasattr(rows, "iloc"):
        return []
    dtypes = rows.dtypes.tolist()
    return [at for at in numbers if is_plain_number(dtypes[where[at]])]
