"""Telling a spreadsheet's rows of totals and subtotals from its data."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .cells import MIXED, as_written, is_text

_TOTAL = r"(?i)^\s*(grand |sub-? ?)?(totals?|sum):?\s*$"
_SUMMARY = r"(?i)\b((sub-?)?totals?|sum|summe|gesamt|average|avg|mean)\b"
_LAST_ROWS = 3  # a total, a mean and a count may follow one another
_MOST_SUSPECTS = 2000  # in one chunk, since each is checked in Python


class Totals:
    """Goes through a table's chunks in order, adding up its numbers.

    A row is suspect if it is among the last, lacks its first cell, or has a word such as "total". It is a total if
    most of its numbers are the sum or the mean of those above it: of all, or of those since the previous total.
    A last row that is labelled just "Total" needs no proof.

    Args:
        by_sums: Whether to look for any total but that last one.
    """

    def __init__(self, *, by_sums: bool) -> None:
        self.by_sums = by_sums
        # A `_tally` of each column of numbers.
        self._all: NDArray[np.float64] | float = 0.0
        self._group: NDArray[np.float64] | float = 0.0

    def find(
        self, cells: Mapping[str, pa.Array], numbers: Mapping[str, pa.Array], *, last: bool
    ) -> list[int]:
        """The positions of the totals in a chunk of ``cells``, some of whose columns were read as ``numbers``."""
        first = next(iter(cells.values()))
        n_rows = len(first)
        texts = [
            # A word in a column of numbers has left a gap there.
            as_written(each) if name not in numbers or _has_gaps(numbers[name]) else None
            for name, each in cells.items()
            if (is_text(each) or each.type == MIXED) and (name not in numbers or each is first)
        ][:3]
        found = (
            self._by_sums(first, [each for each in texts if each is not None], numbers, last)
            if self.by_sums and numbers
            else []
        )
        if last and n_rows > 1 and len(cells) > 1 and n_rows - 1 not in found:
            label = next((as_written(each) for each in cells.values() if each[-1].is_valid), pa.array([""]))
            if np.flatnonzero(_matching(label, _TOTAL)).tolist() == [n_rows - 1]:
                found.append(n_rows - 1)
        return found

    def _by_sums(
        self, first: pa.Array, texts: list[pa.Array], numbers: Mapping[str, pa.Array], last: bool
    ) -> list[int]:
        worded = np.zeros(len(first), bool)
        for text in texts:
            encoded = text.dictionary_encode()
            worded |= np.append(_matching(encoded.dictionary, _SUMMARY), False)[encoded.indices.fill_null(-1)]
        suspect = worded | np.array(first.is_null())
        suspect[len(first) - _LAST_ROWS * last :] = True
        suspects = np.flatnonzero(suspect)[-_MOST_SUSPECTS:]
        # Most chunks have no suspect, so columns are put side by side only from the first one on.
        skipped = suspects.min(initial=len(first))
        columns = [np.asarray(each.to_numpy(zero_copy_only=False), np.float64) for each in numbers.values()]
        values, found, start = np.array([each[skipped:] for each in columns]), [], 0
        with np.errstate(over="ignore", invalid="ignore"):
            self._add(np.array([_tally(each[:skipped]) for each in columns]).T)
            for row, at in zip(suspects.tolist(), (suspects - skipped).tolist(), strict=True):
                self._add(_tally(values[:, start:at]))
                start = at
                if any(_sums_up(values[:, at], each, worded[row]) for each in (self._group, self._all)):
                    found.append(row)
                    self._group, start = 0.0, at + 1
            self._add(_tally(values[:, start:]))
        return found

    def _add(self, tally: NDArray[np.float64]) -> None:
        self._all, self._group = self._all + tally, self._group + tally


def _tally(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Along the last axis: the sum, the count, and the count of positive values among the first hundred."""
    sums, counts = values.sum(-1), np.full(values.shape[:-1], values.shape[-1])
    if np.isnan(sums).any():
        sums, counts = np.nansum(values, -1), (~np.isnan(values)).sum(-1)
    return np.array([sums, counts, (values[..., :100] > 0).sum(-1)])


def _sums_up(row: NDArray[np.float64], above: NDArray[np.float64] | float, worded: bool) -> bool:
    if isinstance(above, float):
        return False
    sums, counts, positive = above
    filled = np.isfinite(row) & (row != 0)
    # A few small numbers may add up to the next by chance, so a row without a word like "total" needs more of them.
    is_sum = np.isclose(row, sums, rtol=1e-3, atol=0) & (positive >= (2 if worded else 5))
    is_sum &= worded | (np.abs(sums) > 10)
    is_mean = worded & np.isclose(row * counts, sums, rtol=1e-3, atol=0) & (counts >= 10)
    matches, needed = np.count_nonzero((is_sum | is_mean) & filled), np.count_nonzero(filled) / 2
    return bool(matches > needed or (matches == needed > 0 and is_sum.any()))


def _has_gaps(numbers: pa.Array) -> bool:
    return bool(numbers.is_null(nan_is_null=True).true_count)


def _matching(text: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return np.array(pc.match_substring_regex(text, pattern).fill_null(False), bool)
