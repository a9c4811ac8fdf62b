"""Rows kept for a second look without being held in memory."""

import tempfile
from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa

from ..source import Indices
from .cells import CATEGORIES

IN_MEMORY_BYTES = 16 << 20


class Spool:
    """A ``RowStore`` of Arrow chunks in a nameless temporary file, which only a large table ever creates."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115 - lives as long as the table
        self._offsets = [0]
        self._starts = [0]

    def __len__(self) -> int:
        return self._starts[-1]

    def __del__(self) -> None:
        self._file.close()

    def append(self, chunk: pa.Table) -> None:
        self._file.seek(self._offsets[-1])
        with pa.ipc.new_stream(self._file, chunk.schema) as writer:
            writer.write_table(chunk)
        self._offsets.append(self._file.tell())
        self._starts.append(len(self) + len(chunk))

    def truncate(self, n_rows: int) -> None:
        """Forgets the chunks after these rows."""
        kept = self._starts.index(n_rows) + 1
        del self._starts[kept:], self._offsets[kept:]

    def chunks(self) -> Iterator[pa.Table]:
        return map(self._table, range(len(self._starts) - 1))

    def take(self, indices: Indices) -> pd.DataFrame:
        pieces = np.split(indices, np.searchsorted(indices, self._starts[1:-1]))
        tables = [
            self._table(index).take(piece - self._starts[index])
            for index, piece in enumerate(pieces)
            if len(piece) or not (index or len(indices))
        ]
        table = pa.concat_tables(tables, promote_options="permissive")
        plain = [each.cast(pa.string()) if each.type == CATEGORIES else each for each in table.columns]
        frame: pd.DataFrame = pa.table(plain, table.column_names).to_pandas(use_threads=False)
        return frame.set_axis(indices)

    def _table(self, index: int) -> pa.Table:
        self._file.seek(self._offsets[index])
        return pa.ipc.open_stream(self._file.read(self._offsets[index + 1] - self._offsets[index])).read_all()
