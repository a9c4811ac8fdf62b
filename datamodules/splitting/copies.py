"""Recognising a row wherever it stands, so that none is both trained on and scored."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..encoding.target import as_labels, distinct
from ..reading.spelling import category_key
from ..source import (
    Indices,
    MemoryTable,
    Raw,
    RowStore,
    as_raw,
    column_names,
    columns_of,
    is_numeric_array,
    take,
)

Hashes = NDArray[np.uint64]

_SAMPLE_ROWS = 20_000
_BLOCK_CELLS = 1 << 17
_FIRST_COLUMNS = 6
_RELABELLED = 0.1
_ROWS_OF_A_LEVEL = 10


def copy_groups(rows: Any, labels: Any) -> Indices | None:
    """A number for each row that its copies share, or None if chance explains all the equal rows.

    Args:
        rows: A frame or an array. Columns that merely name the rows do not count.
        labels: One for each row. A copy has the same.
    """
    return RowIdentity(MemoryTable(as_raw(rows)), as_labels(labels)).copy_groups


class RowIdentity:
    """Hashes of a table's rows. They go by what the cells mean, so they survive a change of format."""

    def __init__(self, table: RowStore, labels: NDArray[Any], ignore: Iterable[str] = ()) -> None:
        self._table, self._labels, self._ignore = table, labels, set(ignore)
        self._hashes: dict[tuple[str, ...], Hashes] = {}

    def hashes(self, names: Sequence[str]) -> Hashes:
        """Of these columns and the label."""
        if (key := tuple(names)) not in self._hashes:
            self._hashes[key] = self._cell_hashes(names) + self._label_hashes
        return self._hashes[key]

    def _cell_hashes(self, names: Sequence[str]) -> Hashes:
        return np.concatenate([cell_hashes(chunk, names) for chunk in self._table.chunks()])

    @cached_property
    def _label_hashes(self) -> Hashes:
        return _label_bits(self._labels)

    @cached_property
    def copy_groups(self) -> Indices | None:
        """Rows that are equal by chance come with many more that differ in one cell only. Copies do not."""
        n_rows = len(self._labels)
        size = min(n_rows, _SAMPLE_ROWS, max(1000, 1_000_000 // self._table.take(np.arange(1)).shape[1]))
        chosen = np.sort(np.random.default_rng(0).choice(n_rows, size, replace=False))
        sample = self._table.take(chosen)
        if not (names := _telling_columns(sample, self._ignore)):
            return None
        # Most tables' rows are all told apart by a few columns, which spares reading the others.
        if len(names) > _FIRST_COLUMNS and _all_differ(self._cell_hashes(names[:_FIRST_COLUMNS])):
            return None
        if _all_differ(hashes := self.hashes(names)):
            return None
        _, firsts, groups = np.unique(hashes, return_index=True, return_inverse=True)
        # Equal cells that often have another label are separate observations.
        of_cells = hashes - self._label_hashes
        repeated, relabelled = (_repeats(each) for each in (of_cells, of_cells[firsts]))
        if relabelled > _RELABELLED * repeated:
            return None
        bits = np.concatenate([*_bits(sample, names)], axis=1) * _weights(names)[:, None]
        equal, nearly_equal = _pairs(hashes[chosen]), 0
        # With its only column gone, any row would be nearly equal to any other.
        for cells in bits if len(names) > 1 else ():
            if (nearly_equal := nearly_equal + _pairs(hashes[chosen] - cells) - equal) >= equal:
                return None
        # Rows that each come many times, or that are one cell, are the levels of a category and not measurements.
        fractions = _columns_with_fractions(sample)
        levels = (
            fractions < 2
            if n_rows > _ROWS_OF_A_LEVEL * (groups.max() + 1)
            else len(names) == 1 and not fractions
        )
        return None if levels else groups


def cell_hashes(rows: Raw, names: Sequence[str]) -> Hashes:
    """A hash of these columns for each row."""
    weights = _weights(names)
    return np.concatenate([np.einsum("c,cr->r", weights, bits) for bits in _bits(rows, names)])


def _telling_columns(sample: Raw, ignore: set[str]) -> list[str]:
    """A copy may have been given an identifier of its own."""
    names = [name for name in column_names(sample) if name not in ignore]
    if is_numeric_array(sample):
        return names
    from ..reading.cells import as_written, to_arrow
    from ..reading.column_types import identifies_rows

    def names_rows(name: str, cells: Any) -> bool:
        if cells.dtype.kind in "biufmM":
            return cells.dtype.kind in "iuf" and identifies_rows(name, np.asarray(cells, np.float64))
        first = as_written(to_arrow(cells.iloc[:2000] if hasattr(cells, "iloc") else cells[:2000]))
        return len(first.unique()) > 0.9 * len(first)

    cells = dict(zip(column_names(sample), columns_of(sample), strict=True))
    return [name for name in names if not names_rows(name, cells[name])]


def _columns_with_fractions(rows: Raw) -> int:
    return sum(
        each.dtype.kind == "f" and bool((np.asarray(each, float) % 1 > 0).any()) for each in columns_of(rows)
    )


def _all_differ(hashes: Hashes) -> bool:
    ordered = np.sort(hashes)
    return bool((ordered[1:] != ordered[:-1]).all())


def _repeats(hashes: Hashes) -> int:
    return int((np.unique(hashes, return_counts=True)[1] > 1).sum())


def _pairs(hashes: Hashes) -> int:
    counts = np.unique(hashes, return_counts=True)[1]
    return int(counts @ (counts - 1)) // 2


def _weights(names: Iterable[str]) -> Hashes:
    return _text_hashes(names) | np.uint64(1)


def _text_hashes(texts: Iterable[str]) -> Hashes:
    digests = (hashlib.blake2b(each.encode(errors="replace"), digest_size=8).digest() for each in texts)
    return np.frombuffer(b"".join(digests), "<u8")


def _bits(rows: Raw, names: Sequence[str]) -> Iterator[Hashes]:
    """64 bits for each cell (columns, rows), a block of rows at a time."""
    where = {name: at for at, name in enumerate(column_names(rows))}
    used = [where[name] for name in names]
    if is_numeric_array(rows):
        step = max(1, _BLOCK_CELLS // len(used))
        for start in range(0, len(rows), step):
            yield _number_bits(np.asarray(take(rows, slice(start, start + step)))[:, used]).T
    else:
        cells = columns_of(rows)
        yield np.array([_cell_bits(cells[at]) for at in used])


def _cell_bits(cells: Any) -> Hashes:
    from ..reading.cells import factorize, is_number, to_arrow

    if is_number(cells := to_arrow(cells)):
        return _number_bits(np.asarray(cells.cast("float64", safe=False).to_numpy(zero_copy_only=False)))
    found, codes = factorize(cells)
    return _text_hashes([*map(category_key, found), ""])[codes]


def _label_bits(labels: NDArray[Any]) -> Hashes:
    if labels.dtype.kind == "f" and (labels % 1 > 0).any():
        return _number_bits(labels) * _weights([""])
    found, codes = distinct(labels)
    return _text_hashes(map(category_key, found))[codes]


def _number_bits(values: NDArray[Any]) -> Hashes:
    """Rounded to about eleven digits, since a spreadsheet keeps fewer than a float has."""
    bits = np.add(values, 0.0, dtype=np.float64).view(np.uint64)  # also makes 0 of -0
    bits += np.uint64(1 << 15)
    bits >>= np.uint64(16)
    bits &= np.uint64((1 << 48) - 1)
    bits[np.isnan(values)] = 1
    return np.asarray(bits ^ (bits >> np.uint64(24)))
