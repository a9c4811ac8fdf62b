"""The one rule for which rows stay together, and every split and fold that follows from it.

A score is honest only if the held-out rows differ from the training rows as new ones will. So stretches of time, groups
and the copies of a row are never parted: not by the validation and test rows, not by the folds of `fold` and
`zoo compare`, and not by the folds inside a fit, those of target statistics and of the ensemble's members.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ..encoding.target import as_labels, distinct, has_label
from ..names import own_names
from ..reading.spelling import category_key
from ..source import Indices, Source, column_names, whole_columns
from .copies import find_copies, find_exact_copies, linked_groups
from .hashes import RowIdentity
from .history import Times, date_columns, is_history, read_times
from .rules import RowRules
from .splits import deal, hold_out, hold_out_latest, latest_folds, shuffled_folds

# For the folds inside a fit: several for each fold, so that each fold spans the history.
_STRETCHES_OF_TIME = 40
_LARGEST_MERGED_SHARE = 0.25  # copies may join groups, but not into one that leaves too little to split


class Splitter:
    """Splits the rows of one source.

    Args:
        time: A column of dates or numbers; True to look for a column of dates that the rows are in order of.
        group: A column whose rows of one value belong together.
        rules: The defaults, or those of a stored run.

    Attributes:
        identity: Recognises the source's rows.
        time, group: The names of the columns that the split follows, as the table spells them, or None.
        times: Each row's moment, or NaN.
        groups: A number for each row that the rows of the user's group share.
    """

    def __init__(self, source: Source, time: str | bool, group: str | None, rules: RowRules) -> None:
        free = has_label(source.labels)
        self._given = {name: rows[free[rows]] for name, rows in source.given.items()}
        for rows in source.given.values():
            free[rows] = False
        self._source, self._rows, self.rules = source, np.flatnonzero(free), rules
        if not free.any():  # files that are only scored need neither column
            time, group = False, None
        self._notes: list[str] = []
        self.time: str | None = None
        self.times: Times | None = None
        self.group = self._named(group) if group else None
        self.identity = RowIdentity(source.table, source.labels, source.encoder_options.get("ignore", ()))
        self.groups = self._group_numbers(self.group) if self.group else source.groups
        self._guesses_time = time is True and self.groups is None and rules.history is not None
        if isinstance(time, str):
            self.time = self._named(time)
            self.times = read_times(source, self.time, numbers=True)
            if self.times is None or np.isnan(self.times[free]).all():
                raise ValueError(f"time must name a column of dates or numbers, which {self.time!r} is not.")

    @cached_property
    def copies(self) -> Indices | None:
        """A number for each row that its copies share, or None if no row has a copy."""
        find = {"near": find_copies, "exact": find_exact_copies}
        return self.rules.copies and find[self.rules.copies](self.identity)

    @cached_property
    def together(self) -> Indices | None:
        """A number for each row that it shares with its group and its copies, or None if each row stands alone."""
        if self.groups is None:
            return self.copies
        if not self.rules.whole_folds or self.copies is None:
            return self.groups
        links = [np.stack([np.arange(len(each)), _first_rows(each)]) for each in (self.groups, self.copies)]
        merged = linked_groups(np.concatenate(links, axis=1), len(self.groups))
        largest = max(_LARGEST_MERGED_SHARE * len(merged), np.bincount(_first_rows(self.groups)).max())
        return merged if np.bincount(merged).max() <= largest else self.groups

    def split(
        self,
        classes: Indices | None,
        fractions: Mapping[str, float],
        fold: int | None,
        n_folds: int,
        seed: int,
    ) -> dict[str, Indices]:
        """The "train", "val" and "test" rows. `classes` numbers each row of the source.

        A split that the source gives is used as it is. A `fold` gives the test rows, and `fractions` give the rest.
        """
        rows, held = self._rows, dict(self._given)
        in_folds = fold is not None and "test" not in held
        strata = np.zeros(len(self._source.labels), np.intp) if classes is None else classes
        if self._guesses_time and (self.rules.whole_folds or not in_folds):
            self._find_time(strata, fractions, n_folds if in_folds else None)
        if fold is not None and in_folds:
            if fold >= len(folds := self.folds(rows, classes, n_folds, seed)):
                raise ValueError(f"There is no fold {fold}: the rows make only {len(folds)} whole groups.")
            rows, held["test"] = folds[fold]
        fractions = {name: share for name, share in fractions.items() if name not in held}
        if self.times is not None:
            train, drawn = hold_out_latest(rows, self.times, fractions)
        else:
            draws = len(rows) and any(fractions.values())
            train, drawn = hold_out(rows, strata, self.together if draws else None, fractions, seed)
        if self._source.weights is not None:
            train = train[self._source.weights[train] > 0]
        held |= drawn
        return {"train": train, "val": held["val"], "test": held["test"]}

    def folds(
        self, rows: Indices, classes: Indices | None, n_folds: int, seed: int
    ) -> list[tuple[Indices, Indices]]:
        """For cross-validation, each fold's training and test rows among `rows`. Few groups make fewer folds."""
        if self.times is not None:
            return latest_folds(rows, self.times, n_folds)
        together = self.together if self.rules.whole_folds else self.groups
        return shuffled_folds(rows, classes, together, n_folds, seed)

    def inner_folds(self, rows: Indices, n_folds: int, seed: int, by: Any = None) -> Indices:
        """A fold inside a fit for each of `rows`, counted from 0. Few groups make fewer folds.

        Args:
            by: A value for each of `rows`, such as its label. Each fold gets its share of every range of them.
        """
        return deal(self._inner_groups(rows), n_folds, seed, by)

    def count_originals(self, rows: Indices) -> int:
        """The number of `rows`, with each set of copies counted once."""
        return len(rows) if self.copies is None else len(np.unique(self.copies[rows]))

    def describe(self) -> list[str]:
        if self.time:
            return [f"Split: the latest rows by {self.time!r} are held out; time=false draws them at random"]
        of_column = f" of {self.group!r}" if self.group else ""
        return self._notes if self.groups is None else [f"Split: whole groups{of_column} are held out"]

    def _group_numbers(self, name: str) -> Indices:
        """Names that differ only in case or spacing are one group, as they would be one category."""
        cells = whole_columns(self._source.table, [name])[name]
        if self.rules.whole_folds:
            cells = cells.map(lambda each: category_key(each) if isinstance(each, str) else each)
        return group_numbers(cells)

    def _inner_groups(self, rows: Indices) -> Indices:
        """What a fold inside a fit takes whole: stretches of time or groups, or else copies, or else single rows."""
        groups = None if self.groups is None or self.together is None else self.together[rows]
        if self.times is not None:
            times = np.nan_to_num(self.times[rows], nan=-np.inf)
            groups = np.sort(times).searchsorted(times) * _STRETCHES_OF_TIME // len(rows)
        if groups is not None and len(np.unique(groups)) >= (2 if self.rules.whole_folds else 10):
            return groups
        if self.copies is not None and np.ptp(self.copies[rows]):
            return self.copies[rows]
        return np.arange(len(rows))

    def _find_time(self, classes: Indices, fractions: Mapping[str, float], n_folds: int | None) -> None:
        """Takes the first column of dates that the rows are in order of, unless training would then miss a class."""
        rows = self._rows
        for name in date_columns(self._source, rows):
            times = read_times(self._source, name)
            if times is None or not is_history(self._source, rows, times, self.rules.history == "strictly"):
                continue
            drawn = {split: share for split, share in fractions.items() if split not in self._given}
            first = {"test": n_folds / (n_folds + 1), "val": drawn.get("val", 0)} if n_folds else drawn
            if np.isin(classes[rows], classes[hold_out_latest(rows, times, first)[0]]).all():
                self.time, self.times = name, times
            else:
                self._notes = [f"Split: at random, which may flatter: some class comes only late in {name!r}"]
            return

    def _named(self, name: str) -> str:
        return own_names([name], column_names(self._source.table.take(np.arange(1))))[0]


def group_numbers(groups: Any) -> Indices:
    """A number for each row that its group shares. A row whose group is missing gets a number of its own."""
    groups = as_labels(groups)
    numbers, alone = distinct(groups)[1], ~has_label(groups)
    return np.where(alone, len(groups) + np.arange(len(groups)), numbers)


def _first_rows(groups: Indices) -> Indices:
    """For each row, the position of the first in its group."""
    _, firsts, numbers = np.unique(groups, return_index=True, return_inverse=True)
    return firsts[numbers]
