"""A Parquet file, or a folder of its parts as Spark and pandas write them."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet

from ..cells import to_arrow
from ..opened import CHUNK_CELLS, Opened
from .archives import is_packed, open_bytes, parts_of

# Without these options a whole row group is held at once, however large.
_STREAMING = {"pre_buffer": False, "buffer_size": 1 << 16}


def open_parquet(path: Path) -> Opened:
    if is_packed(path):
        with open_bytes(path) as packed:
            file = pyarrow.parquet.ParquetFile(pa.BufferReader(packed.read()))
    else:
        file = pyarrow.parquet.ParquetFile(path, **_STREAMING)
    return _opened(
        path, file.schema_arrow, lambda size, names: file.iter_batches(size, columns=names, use_threads=False)
    )


def open_parts(folder: Path) -> Opened:
    """Subfolders named as in year=2024 give a column each."""
    if (folder / "_delta_log").exists():
        raise ValueError("it is a Delta table, whose folder also holds deleted rows; export it as Parquet")
    files = [*map(str, parts_of(folder))]
    if not files:
        raise ValueError("it is a folder with no Parquet files; give one file, or a folder of Parquet parts")
    options = {"format": "parquet", "partitioning": "hive", "partition_base_dir": str(folder)}
    first = ds.dataset(files, **options)
    # A column that is empty in one part has no type there.
    schemas = [first.schema, *(part.physical_schema for part in first.get_fragments())]
    parts = ds.dataset(files, pa.unify_schemas(schemas, promote_options="permissive"), **options)
    scan = ds.ParquetFragmentScanOptions(use_buffered_stream=True, **_STREAMING)

    def batches(size: int, names: list[str]) -> Iterator[pa.RecordBatch]:
        for part in parts.get_fragments():
            yield from part.to_batches(
                parts.schema, names, batch_size=size, fragment_scan_options=scan, use_threads=False
            )

    return _opened(folder, parts.schema, batches)


def _opened(
    path: Path, schema: pa.Schema, batches: Callable[[int, list[str]], Iterable[pa.RecordBatch]]
) -> Opened:
    names = [name for name in schema.names if not name.startswith(("__index_level_", "__null_dask_index__"))]

    def chunks() -> Iterator[pa.Table]:
        for batch in batches(max(1, CHUNK_CELLS // max(1, len(names))), names):
            yield pa.table([*map(to_arrow, batch.columns)], names)

    return Opened(path.name, [name.strip() for name in names], chunks)


# Makes pandas register its extension types with Arrow. Without them, periods would be read as bare numbers.
pa.array(pd.period_range("2000", periods=1))
