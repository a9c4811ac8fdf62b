"""Recognising a table whose rows were recorded as time passed. New rows will come later, so it is split by time."""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import spearmanr

from ..reading.cells import to_arrow
from ..reading.column_types import decide_types, read_values
from ..reading.opened import Origin
from ..report import DataReport
from ..source import Indices, Source, column_names, columns_by_name, is_numeric_array, whole_columns
from .hashes import cell_bits

Times = NDArray[np.float64]

_FEWEST_DAYS = 10  # fewer could be in order by chance, and leave little to split
_SAMPLE_ROWS = 200  # enough to tell whether a column holds dates
# Bounds the time of the rank correlation, and of the search for an order within another column.
_HEAD_ROWS = 5000
_MOST_STEPS_BACK = 0.02  # the share of rows that may be out of order, as late entries are
# Spearman's, between the dates and the rows' positions, for a table that is only roughly in order.
_LEAST_RANK_CORRELATION = 0.9


def date_columns(source: Source, rows: Indices) -> list[str]:
    """The names of the columns that a sample of `rows` shows to hold dates."""
    if len(rows) < _FEWEST_DAYS or is_numeric_array(first := source.table.take(rows[:1])):
        return []
    types = source.encoder_options.get("types", {})
    others = {name for name, each in types.items() if each.kind != "date"}
    if (others := others.union(source.encoder_options.get("ignore", ()))).issuperset(column_names(first)):
        return []
    sample, names = source.table.take(rows[:: max(1, len(rows) // _SAMPLE_ROWS)]), []
    for name, cells in columns_by_name(sample).items():
        if name not in others and cells.dtype.kind not in "biufm":
            with suppress(ValueError):  # a sample may leave the order of day and month open
                if _read(source, name, cells, numbers=False) is None:
                    continue
            names.append(name)
    return names


def read_times(source: Source, name: str, *, numbers: bool = False) -> Times | None:
    """Each row's days since 1970, or NaN. None if the column holds no dates. With `numbers`, those count too."""
    return _read(source, name, whole_columns(source.table, [name])[name], numbers)


def is_history(source: Source, rows: Indices, times: Times, strictly: bool = False) -> bool:
    """Whether `rows` are in order of `times`, oldest first or newest first.

    Unless `strictly`, it is enough that they are in order with a few exceptions, or by rank correlation, or within
    each value of some other column, as in a table that lists one shop's days after another's.
    """
    rows = rows[~np.isnan(times[rows])]
    days = np.floor(times[rows])  # within a day, rows often stand in another order
    if len(np.unique(days)) < _FEWEST_DAYS:
        return False
    steps, spaced = np.sign(np.diff(days)), days[:: 1 + len(days) // _HEAD_ROWS]
    if strictly:
        return bool((steps >= 0).all() or (steps <= 0).all())
    if _goes_one_way(steps) or abs(spearmanr(spaced, np.arange(len(spaced)))[0]) > _LEAST_RANK_CORRELATION:
        return True
    head, steps = source.table.take(rows[:_HEAD_ROWS]), steps[: _HEAD_ROWS - 1]
    columns = np.concatenate([*cell_bits(head, column_names(head))], axis=1)
    within_entities = (steps[cells[1:] == cells[:-1]] for cells in columns)
    least = max(_FEWEST_DAYS, np.count_nonzero(steps) / 2)
    return any(np.count_nonzero(each) >= least and _goes_one_way(each) for each in within_entities)


def _goes_one_way(steps: Times) -> bool:
    return bool(min((steps > 0).sum(), (steps < 0).sum()) <= _MOST_STEPS_BACK * np.count_nonzero(steps))


def _read(source: Source, name: str, cells: Any, numbers: bool) -> Times | None:
    array, types = to_arrow(cells), source.encoder_options.get("types", {})
    column = decide_types({name: array}, Origin(declared=False), {}, types)[name]
    readable = column.kind == "date" or (numbers and column.kind == "number")
    return read_values(name, array, column, DataReport()) if readable else None
