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
_LABEL_COLUMNS = 3  # a word such as "total" is looked for in the first few columns of text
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
        # For each column of numbers: its sum, its count of values, and its count of positive ones.
        self._all = self._group = np.zeros((3, 1))

    def find(
        self, cells: Mapping[str, pa.Array], numbers: Mapping[str, pa.Array], *, last: bool
    ) -> list[int]:
        """The positions of the totals in a chunk of ``cells``, some of whose columns were read as ``numbers``."""
        first = next(iter(cells.values()))
        n_rows = len(first)
        # The word "total" may also stand in a first column of numbers.
        texts = [
            as_written(each)
            for name, each in cells.items()
            if (is_text(each) or each.type == MIXED) and (name not in numbers or each is first)
        ]
        found = (
            self._by_sums(first, texts[:_LABEL_COLUMNS], numbers, last) if self.by_sums and numbers else []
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
        values = np.array([each.to_numpy(zero_copy_only=False) for each in numbers.values()], np.float64)
        found, start = [], 0
        with np.errstate(over="ignore", invalid="ignore"):
            for row in np.flatnonzero(suspect)[-_MOST_SUSPECTS:].tolist():
                self._add(values[:, start:row])
                start = row
                if any(_sums_up(values[:, row], each, worded[row]) for each in (self._group, self._all)):
                    found.append(row)
                    self._group, start = np.zeros_like(self._group), row + 1
            self._add(values[:, start:])
        return found

    def _add(self, values: NDArray[np.float64]) -> None:
        tally = np.array([np.nansum(values, 1), (~np.isnan(values)).sum(1), (values > 0).sum(1)])
        self._all, self._group = self._all + tally, self._group + tally


def _sums_up(row: NDArray[np.float64], above: NDArray[np.float64], worded: bool) -> bool:
    sums, counts, positive = above
    filled = np.isfinite(row) & (row != 0)
    # A few small numbers may add up to the next by chance, so a row without a word like "total" needs more of them.
    is_sum = np.isclose(row, sums, rtol=1e-3, atol=0) & (positive >= (2 if worded else 5))
    is_sum &= worded | (np.abs(sums) > 10)
    is_mean = worded & np.isclose(row * counts, sums, rtol=1e-3, atol=0) & (counts >= 10)
    matches, needed = np.count_nonzero((is_sum | is_mean) & filled), np.count_nonzero(filled) / 2
    return bool(matches > needed or (matches == needed > 0 and is_sum.any()))


def _matching(text: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return np.array(pc.match_substring_regex(text, pattern).fill_null(False), bool)
