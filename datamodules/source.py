"""Raw rows before encoding, whether an array, a frame or a file too large to hold."""

import math
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias, TypeGuard, cast

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from .names import quote
from .reading.cells import CATEGORIES, to_arrow, trimmed_categories
from .report import DataReport

Raw: TypeAlias = NDArray[Any] | pd.DataFrame
Indices: TypeAlias = NDArray[np.intp]


def as_raw(rows: Any) -> Raw:
    """A pandas frame as it is, dicts as a frame, and anything else as a matrix.

    A dict is one row, unless all its values are whole columns. In a list of dicts, an absent key is a missing cell.
    """
    if isinstance(rows, Mapping) and not hasattr(rows, "toarray"):
        rows = pd.DataFrame(
            dict(rows) if all(map(pd.api.types.is_list_like, rows.values())) else [dict(rows)]
        )
    elif isinstance(rows, list | tuple) and rows and all(isinstance(row, Mapping) for row in rows):
        rows = pd.DataFrame([*map(dict, rows)])
    if not isinstance(rows, np.ndarray) and not hasattr(rows, "iloc"):
        if hasattr(rows, "to_pandas"):
            rows = rows.to_pandas()
        elif (array := np.asarray(rows.toarray() if hasattr(rows, "toarray") else rows)).dtype.kind == "U":
            rows = np.array(rows, dtype=object)  # keeps the numbers and NaNs that stand beside text
        else:
            rows = array
    if isinstance(rows, np.ma.MaskedArray):
        rows = np.where(rows.mask, np.nan, rows.data)
    elif isinstance(rows, np.ndarray):
        rows = np.asarray(rows)  # a subclass, such as a matrix, would index differently
    if rows.ndim != 2:
        raise ValueError(f"The rows have shape {rows.shape}; a table of shape (rows, columns) is needed.")
    return cast(Raw, rows)


def is_numeric_array(rows: Any) -> TypeGuard[NDArray[Any]]:
    return isinstance(rows, np.ndarray) and rows.dtype.kind in "biuf"


def is_plain_number(dtype: Any) -> bool:
    """Whether it is a numeric numpy dtype. pandas' nullable dtypes do not count, since they may hold NA."""
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def column_names(rows: Any) -> list[str]:
    if isinstance(rows, np.ndarray):
        return [f"x{index}" for index in range(rows.shape[1])]
    given = rows.column_names if isinstance(rows, pa.Table) else rows.columns.tolist()
    names = [str(name).strip() for name in given]
    if len(set(names)) < len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise ValueError(f"More than one column is named {quote(repeated)}; give each its own name.")
    return names


def columns_of(rows: Any) -> list[Any]:
    if isinstance(rows, pa.Table):
        return list(rows.columns)
    return list(rows.T) if isinstance(rows, np.ndarray) else [cells for _, cells in rows.items()]


def columns_by_name(rows: Any) -> dict[str, Any]:
    return dict(zip(column_names(rows), columns_of(rows), strict=True))


def take(rows: Raw, which: Indices | slice) -> Raw:
    """Some rows of an array, a frame or an Arrow table."""
    if isinstance(rows, pa.Table) and not isinstance(which, slice):
        return cast(Raw, rows.take(which))
    return rows.iloc[which] if hasattr(rows, "iloc") else rows[which]


def whole_columns(table: "RowStore", names: list[str]) -> pd.DataFrame:
    """Some columns of all of a table's rows. A file's categories come trimmed."""
    pieces = []
    for chunk in table.chunks():
        where = [*map(column_names(chunk).index, names)]
        if isinstance(chunk, pa.Table):
            cells = [to_arrow(chunk[at]) for at in where]
            cells = [trimmed_categories(each) if each.type == CATEGORIES else each for each in cells]
            piece = pa.table(cells, names).to_pandas(use_threads=False)
        else:
            piece = pd.DataFrame(chunk[:, where]) if isinstance(chunk, np.ndarray) else chunk.iloc[:, where]
        pieces.append(piece.set_axis(names, axis=1))
    return pd.DataFrame(pd.concat(pieces))


def allocate(shape: tuple[int, int], memory_cap_mb: float) -> NDArray[np.float32]:
    """An empty matrix: in memory up to the cap, and beyond it in a memory-mapped temporary file."""
    megabytes = 4 * math.prod(shape) / 2**20
    if megabytes <= memory_cap_mb:
        return np.empty(shape, np.float32)
    folder = tempfile.gettempdir()
    if megabytes > shutil.disk_usage(folder).free / 2**20:  # writing past a full disk would end in SIGBUS
        raise ValueError(
            f"The encoded rows need {megabytes:,.0f} MB, more than is free in {folder}; set TMPDIR."
        )
    with tempfile.TemporaryFile() as file:  # has no name, so nothing is left behind even by a kill
        return np.memmap(file, np.float32, "w+", shape=shape)


class RowStore(Protocol):
    """Rows that can be gone through any number of times."""

    def chunks(self) -> Iterator[Any]:
        """Frames, arrays or Arrow tables."""

    def take(self, indices: Indices) -> Raw:
        """The rows at these ascending positions."""


@dataclass
class MemoryTable:
    """Rows that are held whole.

    Attributes:
        rows: A frame or an array.

    Example:
        >>> MemoryTable(np.eye(3)).take(np.array([2])).tolist()
        [[0.0, 0.0, 1.0]]
    """

    rows: Raw

    def chunks(self) -> Iterator[Raw]:
        yield self.rows

    def take(self, indices: Indices) -> Raw:
        return take(self.rows, indices)


@dataclass
class Source:
    """What a DataModule loads: the feature columns, and a label and perhaps a weight for each row.

    Attributes:
        table: The feature columns.
        labels: One for each row, and None or NaN where there is none.
        target_name: What the labels are called.
        weights: One for each row, if any.
        given: Positions of the rows that must form the "val" or "test" split.
        encoder_options: Passed to `Encoder.fit`.
        layout: How the file was written; see `Schema`.
        origin, fingerprint: Where the rows came from and a digest of them, if they can be loaded again.
        report: What was amiss in reading the rows.
        categorical_labels: The labels' own type says that they are classes.
        groups: A number for each row, if rows that share one must stay in the same split.

    Example:
        >>> Source(MemoryTable(np.eye(2)), np.array(["no", "yes"]), "sold").target_name
        'sold'
    """

    table: RowStore
    labels: NDArray[Any]
    target_name: str = "target"
    weights: NDArray[np.float64] | None = None
    given: dict[str, Indices] = field(default_factory=dict)
    encoder_options: dict[str, Any] = field(default_factory=dict)
    layout: dict[str, Any] = field(default_factory=dict)
    origin: str | None = None
    fingerprint: str | None = None
    report: DataReport = field(default_factory=DataReport)
    categorical_labels: bool = False
    groups: Indices | None = None

    def weights_of(self, rows: Indices) -> NDArray[np.float64] | None:
        return None if self.weights is None else self.weights[rows]
