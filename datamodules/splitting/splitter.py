"""Which rows are held out: the latest, whole groups, or a stratified draw. A score is only as honest as this."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..encoding.target import as_labels, distinct, has_label
from ..names import match_columns
from ..report import DataReport
from ..source import Indices, Source, column_names, columns_of, is_numeric_array, whole_columns
from .copies import RowIdentity
from .splits import hold_out, hold_out_fold, hold_out_latest, latest_folds

_SAMPLE_ROWS = 200
_FEWEST_MOMENTS = 10
_STRETCHES_OF_TIME = 40


class Splitter:
    """Parts the rows of one source as new rows will differ from them.

    Args:
        identity: Finds the copies of a row, which then stay together.
        time: A column of dates or numbers; True to look for a column of dates that the rows are in order of.
        group: A column whose rows of one value belong together.

    Attributes:
        time, group: The columns that part the rows, by their own names, or None.
        times: Each row's moment, or NaN.
        groups: A number for each row that its group shares.
    """

    def __init__(
        self, source: Source, identity: RowIdentity | None, time: str | bool, group: str | None
    ) -> None:
        free = has_label(source.labels)
        self._given = {name: rows[free[rows]] for name, rows in source.given.items()}
        for rows in source.given.values():
            free[rows] = False
        self._source, self._identity, self._rows = source, identity, np.flatnonzero(free)
        if not free.any():  # files that are only scored need neither column
            time, group = False, None
        self._guesses_time, self._doubts = time is True, list[str]()
        self.time: str | None = None
        self.times: NDArray[np.float64] | None = None
        self.group = self._named(group) if group else None
        self.groups = group_numbers(self._cells(self.group)) if self.group else source.groups
        if isinstance(time, str):
            self.time = self._named(time)
            self.times = self._moments(self.time, self._cells(self.time), numbers=True)
            if self.times is None or np.isnan(self.times[free]).all():
                raise ValueError(f"time must name a column of dates or numbers, which {self.time!r} is not.")
        elif time and self.groups is None:
            self._find_time()

    def split(
        self,
        classes: Indices | None,
        fractions: Mapping[str, float],
        fold: int | None,
        n_folds: int,
        seed: int,
    ) -> dict[str, Indices]:
        """The "train", "val" and "test" rows. ``classes`` numbers each row of the source.

        A split that the source gives stands. A ``fold`` gives the test rows, and ``fractions`` give the rest.
        """
        rows, held = self._rows, dict(self._given)
        if fold is not None and "test" not in held:
            rows, held["test"] = self._fold(classes, fold, n_folds, seed)
        fractions = {name: share for name, share in fractions.items() if name not in held}
        strata = np.zeros(len(self._source.labels), np.intp) if classes is None else classes
        if self.times is not None:
            train, drawn = hold_out_latest(rows, self.times, fractions)
            if self._guesses_time and not np.isin(strata[rows], strata[train]).all():
                self._doubts = [
                    f"Split: at random, which may flatter: some class comes only late in {self.time!r}"
                ]
                self.time = self.times = None
        if self.times is None:
            draws = len(rows) and any(fractions.values())
            together = self._copies if draws and self.groups is None else self.groups
            train, drawn = hold_out(rows, strata, together, fractions, seed)
        if self._source.weights is not None:
            train = train[self._source.weights[train] > 0]
        held |= drawn
        return {"train": train, "val": held["val"], "test": held["test"]}

    @property
    def _copies(self) -> Indices | None:
        return self._identity.copy_groups if self._identity else None

    def inner_groups(self, rows: Indices) -> Indices | None:
        """What the folds inside a fit must keep whole among these rows: stretches of time, groups, or copies."""
        groups = None if self.groups is None else self.groups[rows]
        if self.times is not None:
            times = np.nan_to_num(self.times[rows], nan=-np.inf)
            groups = np.sort(times).searchsorted(times) * _STRETCHES_OF_TIME // len(rows)
        if groups is not None and len(np.unique(groups)) >= _FEWEST_MOMENTS:  # or some folds would be empty
            return groups
        return None if (copies := self._copies) is None else copies[rows]

    def _fold(self, classes: Indices | None, fold: int, n_folds: int, seed: int) -> tuple[Indices, Indices]:
        if self.times is not None:
            return latest_folds(self._rows, self.times, n_folds)[fold]
        return hold_out_fold(self._rows, classes, self.groups, fold, n_folds, seed)

    def describe(self) -> list[str]:
        if self.time:
            return [f"Split: the latest rows by {self.time!r} are held out; time=false draws them at random"]
        of_column = f" of {self.group!r}" if self.group else ""
        return self._doubts if self.groups is None else [f"Split: whole groups{of_column} are held out"]

    def _find_time(self) -> None:
        """A table in order of a date, either way round, is a history, and new rows will come after it."""
        source, rows = self._source, self._rows
        if len(rows) < _FEWEST_MOMENTS or is_numeric_array(first := source.table.take(rows[:1])):
            return
        types = source.encoder_options.get("types", {})
        no_dates = {name for name, each in types.items() if each.kind != "date"}
        if (no_dates := no_dates.union(source.encoder_options.get("ignore", ()))).issuperset(
            column_names(first)
        ):
            return
        sample = source.table.take(rows[:: max(1, len(rows) // _SAMPLE_ROWS)])
        for name, cells in zip(column_names(sample), columns_of(sample), strict=True):
            if name in no_dates or cells.dtype.kind in "biufm":
                continue
            with suppress(ValueError):  # a sample may leave the order of day and month open
                if not _is_history(self._moments(name, cells)):
                    continue
            times = self._moments(name, self._cells(name))
            if times is not None and _is_history(times[rows]):
                self.time, self.times = name, times
                return

    def _moments(self, name: str, cells: Any, *, numbers: bool = False) -> NDArray[np.float64] | None:
        from ..reading.cells import to_arrow
        from ..reading.column_types import Origin, decide_types, read_values

        array = to_arrow(cells)
        column = decide_types(
            {name: array}, Origin(declared=False), {}, self._source.encoder_options.get("types", {})
        )[name]
        readable = column.kind == "date" or (numbers and column.kind == "number")
        return read_values(name, array, column, DataReport()) if readable else None

    def _named(self, name: str) -> str:
        names = column_names(self._source.table.take(np.arange(1)))
        return names[match_columns([name], names)[0]]

    def _cells(self, name: str) -> Any:
        return whole_columns(self._source.table, [name])[name]


def group_numbers(groups: Any) -> Indices:
    """A row with no group is one of its own."""
    groups = as_labels(groups)
    numbers, alone = distinct(groups)[1], ~has_label(groups)
    return np.where(alone, len(groups) + np.arange(len(groups)), numbers)


def _is_history(times: NDArray[np.float64] | None) -> bool:
    if times is None or len(np.unique(np.floor(times := times[~np.isnan(times)]))) < _FEWEST_MOMENTS:
        return False
    steps = np.diff(np.floor(times))  # by days: within one, rows often stand in another order
    return bool((steps >= 0).all() or (steps <= 0).all())
