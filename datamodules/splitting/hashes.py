"""Hashes of cells and rows. They hash values and not their spelling, so they survive a change of file format."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..encoding.target import distinct
from ..reading.cells import as_floats, as_written, factorize, is_number, to_arrow
from ..reading.column_types import identifies_rows
from ..reading.spelling import category_key
from ..source import Raw, RowStore, column_names, columns_by_name, columns_of, is_numeric_array

Hashes = NDArray[np.uint64]

_SAMPLE_ROWS = 20_000  # enough to tell which columns are identifiers
_BLOCK_CELLS = 1 << 17  # hashed at once, which stays in the CPU's cache
_FRAME_BLOCK_CELLS = 1 << 23  # more, since a frame's texts are hashed anew for each block


class RowIdentity:
    """Recognises a table's rows wherever they stand.

    Args:
        ignore: Columns that do not count when rows are compared.
    """

    def __init__(self, table: RowStore, labels: NDArray[Any], ignore: Iterable[str] = ()) -> None:
        self.table, self.labels, self._ignore = table, labels, set(ignore)
        self._hashes: dict[tuple[str, ...], Hashes] = {}

    def hashes(self, names: Sequence[str]) -> Hashes:
        """For each row, a hash of these columns and its label."""
        if (key := tuple(names)) not in self._hashes:
            of_cells = np.concatenate([cell_hashes(chunk, names) for chunk in self.table.chunks()])
            self._hashes[key] = of_cells + self.label_hashes
        return self._hashes[key]

    @cached_property
    def label_hashes(self) -> Hashes:
        return _label_bits(self.labels)

    @cached_property
    def sampled(self) -> NDArray[np.intp]:
        """The positions of the rows in `sample`."""
        n_rows = len(self.labels)
        size = min(n_rows, _SAMPLE_ROWS, max(1000, 1_000_000 // self.table.take(np.arange(1)).shape[1]))
        return np.sort(np.random.default_rng(0).choice(n_rows, size, replace=False))

    @cached_property
    def sample(self) -> dict[str, Any]:
        """Some rows' cells, by column. Identifiers are left out, since a copy may have been given its own."""
        rows = self.table.take(self.sampled)
        return {
            name: cells
            for name, cells in columns_by_name(rows).items()
            if name not in self._ignore and (is_numeric_array(rows) or not _is_identifier(name, cells))
        }


def cell_hashes(rows: Raw, names: Sequence[str]) -> Hashes:
    """A hash of these columns for each row."""
    weights = name_factors(names)
    return np.concatenate([np.einsum("c,cr->r", weights, bits) for bits in cell_bits(rows, names)])


def has_fractions(cells: Any) -> bool:
    return cells.dtype.kind == "f" and bool((np.asarray(cells, float) % 1 > 0).any())


def _is_identifier(name: str, cells: Any) -> bool:
    if cells.dtype.kind in "biufmM":
        return cells.dtype.kind in "iuf" and identifies_rows(name, np.asarray(cells, np.float64))
    first = as_written(to_arrow(cells.iloc[:2000] if hasattr(cells, "iloc") else cells[:2000]))
    return len(first.unique()) > 0.9 * len(first)


def name_factors(names: Iterable[str]) -> Hashes:
    """An odd number for each name, by which its column's bits are multiplied in a row's hash."""
    return _text_hashes(names) | np.uint64(1)


def _text_hashes(texts: Iterable[str]) -> Hashes:
    digests = (hashlib.blake2b(each.encode(errors="replace"), digest_size=8).digest() for each in texts)
    return np.frombuffer(b"".join(digests), "<u8")


def cell_bits(rows: Raw, names: Sequence[str]) -> Iterator[Hashes]:
    """64 bits for each cell (columns, rows), a block of rows at a time."""
    where = {name: at for at, name in enumerate(column_names(rows))}
    used = [where[name] for name in names]
    if is_numeric_array(rows):
        step = max(1, _BLOCK_CELLS // len(used))
        for start in range(0, len(rows), step):
            yield _number_bits(rows[start : start + step, used]).T
    else:
        columns, step = columns_of(rows), max(1, _FRAME_BLOCK_CELLS // max(1, len(used)))
        cells = [to_arrow(columns[at]) for at in used]
        for start in range(0, max(1, len(rows)), step):
            yield np.array([_column_bits(each[start : start + step]) for each in cells])


def _column_bits(cells: Any) -> Hashes:
    if is_number(cells):
        return _number_bits(as_floats(cells))
    found, codes = factorize(cells)
    return _text_hashes([*map(category_key, found), ""])[codes]


def _label_bits(labels: NDArray[Any]) -> Hashes:
    if labels.dtype.kind == "f" and (labels % 1 > 0).any():
        return _number_bits(labels) * name_factors([""])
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
