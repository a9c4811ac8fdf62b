"""A file of rows to predict on, read as a trained model's schema says."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa

from .encoding.schema import Schema
from .names import match_columns
from .reading.cells import as_written, to_arrow
from .reading.column_types import decide_types, read_columns, refuse_unreadable
from .reading.files import arrays_of, data_chunks, open_like, origin_of
from .reading.opened import CHUNK_CELLS, FileOptions
from .report import DataReport, reporting


class Chunk(NamedTuple):
    """Consecutive rows of a file.

    Attributes:
        rows: The columns that the model uses, for ``Encoder.transform``.
        kept: The columns asked for, as written.
    """

    rows: pd.DataFrame
    kept: pd.DataFrame


def read_rows(
    source: Any,
    schema: Schema,
    keep: Collection[str] = (),
    *,
    report: DataReport | None = None,
    **options: Any,
) -> Iterator[Chunk]:
    """Streams a file or frame to predict on, row for row, each column as the kind that it had in training.

    Args:
        source: A path or a DataFrame.
        schema: A trained model's.
        keep: Columns to carry along, such as ids.
        report: Collects what was amiss. Without one, that is a ``DataWarning`` after the last chunk.
        options: Any of ``separator``, ``decimal``, ``encoding``, ``header``, ``sheet`` and ``day_first``.
    """
    how, trained = FileOptions(**options, rules=schema.rules), schema.encoder.types
    with reporting(report) as report:
        opened = open_like(source, schema.layout, [*trained], how, report)
        with opened.explaining_errors():
            where = schema.encoder.locate(opened.names, opened.label)
            where_kept = match_columns([*keep], opened.names, opened.label)
        most = max(1, 4 * CHUNK_CELLS // schema.encoder.n_features)  # a few columns can make many features
        types = None
        for whole in data_chunks(opened, report, keep_gaps=True):
            columns = arrays_of(whole.select(where).rename_columns([*trained]))
            types = types or decide_types(columns, origin_of(opened, how), {}, trained)
            for start in range(0, len(whole), most):
                cells = {name: each.slice(start, most) for name, each in columns.items()}
                frame = pa.table(read_columns(cells, types, report)).to_pandas()
                refuse_unreadable(types, report)
                kept = {
                    name: as_written(to_arrow(whole[at].slice(start, most))).fill_null("").to_pandas()
                    for name, at in zip(keep, where_kept, strict=True)
                }
                yield Chunk(frame, pd.DataFrame(kept, index=frame.index))
        if types is None:
            raise ValueError(f"{opened.label} has no rows.")
