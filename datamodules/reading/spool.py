"""Parsed rows, kept on disk between reading and encoding so that a large table need not fit in memory."""

import mmap
import tempfile
from collections.abc import Iterator
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa

from ..source import Indices
from .cells import CATEGORIES

IN_MEMORY_BYTES = 16 << 20


class Spool:
    """A ``RowStore`` of Arrow chunks in a nameless temporary file, which only a large table ever creates."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._mapped: mmap.mmap | None = None
        # Each chunk itself while they are few, and after that its place in the file.
        self._chunks: list[pa.Table | slice] = []
        self._starts, self._n_bytes = [0], 0

    def __len__(self) -> int:
        return self._starts[-1]

    def __del__(self) -> None:
        if self._file:
            self._file.close()

    def append(self, chunk: pa.Table) -> None:
        self._n_bytes += chunk.get_total_buffer_size()
        self._chunks.append(chunk if self._n_bytes <= IN_MEMORY_BYTES else self._write(chunk))
        self._starts.append(len(self) + len(chunk))

    def chunks(self) -> Iterator[pa.Table]:
        return map(self._table, self._chunks)

    def take(self, indices: Indices) -> pd.DataFrame:
        pieces = np.split(indices, np.searchsorted(indices, self._starts[1:-1]))
        tables = [
            self._table(self._chunks[index]).take(piece - self._starts[index])
            for index, piece in enumerate(pieces)
            if len(piece) or not (index or len(indices))
        ]
        table = pa.concat_tables(tables, promote_options="permissive")
        plain = [each.cast(pa.string()) if each.type == CATEGORIES else each for each in table.columns]
        frame: pd.DataFrame = pa.table(plain, table.column_names).to_pandas(use_threads=False)
        return frame.set_axis(indices)

    def _write(self, chunk: pa.Table) -> slice:
        self._file = file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the table
        start = file.tell()
        with pa.ipc.new_stream(file, chunk.schema) as writer:
            writer.write_table(chunk)
        file.flush()
        self._mapped = None
        return slice(start, file.tell())

    def _table(self, kept: pa.Table | slice) -> pa.Table:
        """A chunk. One on disk is memory-mapped, so that a pass over a few columns or rows reads no others."""
        if not isinstance(kept, slice):
            return kept
        assert self._file
        if self._mapped is None:
            self._mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        elif hasattr(mmap, "MADV_DONTNEED"):  # or the chunks read so far would count as memory in use
            self._mapped.madvise(mmap.MADV_DONTNEED)
        return pa.ipc.open_stream(pa.py_buffer(self._mapped)[kept]).read_all()
