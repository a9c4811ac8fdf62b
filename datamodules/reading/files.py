"""Opening any supported format as column names and a stream of rows."""

import csv
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..names import check_width, find_columns
from ..report import DataReport
from ..source import as_raw, column_names
from .cells import MIXED, as_written, is_text, to_arrow
from .formats.archives import ARCHIVE_ERRORS, PARQUET_SUFFIXES, format_suffix, read_head
from .formats.arff import open_arff
from .formats.delimited import open_delimited
from .formats.json_records import JSON_START, open_json
from .formats.parquet import open_parquet, open_parts
from .formats.workbook import open_sheet
from .opened import CHUNK_CELLS, FileOptions, Opened


def open_table(source: Any, expected: Collection[str], options: FileOptions, report: DataReport) -> Opened:
    """Opens a path or a frame. Names that are ``expected`` help to find the sheet, the separator and the header."""
    if not isinstance(source, str | Path):
        return _open_frame(source)
    path = Path(source).expanduser()
    if not (path.is_file() or path.is_dir()):
        raise FileNotFoundError(f"There is no file {str(path)!r}.")
    with _reading(path):
        opened = _open_path(path, expected, options, report)
        check_width(len(opened.names))
    opened.chunks = partial(_guarded, path, opened.chunks)
    return opened


def _open_path(path: Path, expected: Collection[str], options: FileOptions, report: DataReport) -> Opened:
    if path.is_dir():
        return open_parts(path)
    if not path.stat().st_size:
        raise ValueError("it is empty")
    suffix = format_suffix(path)
    if suffix in PARQUET_SUFFIXES:
        return open_parquet(path)
    if suffix in (".xlsx", ".xlsm", ".xls", ".ods"):
        return open_sheet(path, expected, options, report)
    if suffix == ".arff":
        return open_arff(path, options)
    if suffix in (".json", ".jsonl", ".ndjson") or JSON_START.match(read_head(path)):
        return open_json(path, options)
    return open_delimited(path, expected, options, report)


def open_like(
    source: Any, layout: Mapping[str, Any], expected: Collection[str], how: FileOptions, report: DataReport
) -> Opened:
    """Opens a further file. One without a header takes the names of a training file that had none."""
    had_header, columns = layout.get("header", True), layout.get("columns", ())
    if not had_header and how.header is None:
        trial = open_table(source, expected, how, DataReport())
        if trial.hand_made and all(at is None for at in find_columns([*expected], trial.names)):
            how = replace(how, header=False)
    opened = open_table(source, expected, how, report)
    features = [name for name in columns if name != layout.get("target")]
    if had_header and (opened.has_header or how.header is not False):
        return opened
    # Our column2 and column3 are not those of a header, such as a spreadsheet's Column1 and Column2.
    renumbered = len(opened.names) == len(features) and None in find_columns(features, opened.names)
    if opened.has_header and not renumbered:
        return opened
    for names in (columns, features):
        if len(names) == len(opened.names):
            opened.names = list(names)
            return opened
    if features:
        raise ValueError(
            f"{opened.label} has {len(opened.names)} columns, but training had {len(features)} and a target."
        )
    return opened


def arrays_of(chunk: pa.Table) -> dict[str, pa.Array]:
    return {name: to_arrow(cells) for name, cells in zip(chunk.column_names, chunk.columns, strict=True)}


def data_chunks(opened: Opened, report: DataReport, *, keep_gaps: bool) -> Iterator[pa.Table]:
    """Chunks under the file's names, less a spreadsheet's empty rows and the headers of joined files.

    With ``keep_gaps`` only the empty rows at the end go, so that the others still line up with the file's.
    """
    gap: list[pa.Table] = []
    hand_made = opened.hand_made and len(opened.names) > 1
    for chunk in opened.chunks():
        if hand_made and opened.has_header:
            chunk = _without_headers(chunk, report)
        rows = chunk = chunk.rename_columns(opened.names)
        end = len(chunk)
        if hand_made and all(column.null_count for column in chunk.columns):
            filled = np.flatnonzero(np.any([pc.is_valid(column) for column in chunk.columns], axis=0))
            end = int(filled.max(initial=-1)) + 1
            rows = chunk.slice(0, end) if keep_gaps else chunk.take(filled)
        if end:
            yield pa.concat_tables([*gap, rows])
            gap = []
        if keep_gaps and end < len(chunk):
            gap.append(chunk.slice(end))


def _without_headers(chunk: pa.Table, report: DataReport) -> pa.Table:
    named = [name for name in chunk.column_names if not name.startswith("Unnamed: ")]
    repeats = np.full(len(chunk), bool(named))
    for name in named[-5:]:
        cells = to_arrow(chunk[name])
        if not (is_text(cells) or cells.type == MIXED):
            return chunk
        repeats &= np.array(pc.equal(pc.utf8_trim_whitespace(as_written(cells)), name).fill_null(False))
        if not repeats.any():
            return chunk
    report.dropped["repeating the header"] += int(repeats.sum())
    return chunk.filter(~repeats)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turns what the libraries raise into one line that names the file."""
    try:
        yield
    except UnicodeError:
        raise ValueError(
            f"Cannot read {path.name}: set encoding to the one it is in, such as cp1252."
        ) from None
    except (ValueError, OSError, LookupError, csv.Error, pa.ArrowException, *ARCHIVE_ERRORS) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        if cause.startswith("field larger than"):
            cause = (
                f"a cell has more than the limit of {csv.field_size_limit():,} characters; shorten it, "
                "close its quote, or save the table as Parquet"
            )
        raise ValueError(f"Cannot read {path.name}: {cause}.") from None


def _guarded(path: Path, chunks: Callable[[], Iterable[pa.Table]]) -> Iterator[pa.Table]:
    with _reading(path):
        yield from chunks()


def _open_frame(source: Any) -> Opened:
    frame: Any = as_raw(source)
    names = column_names(frame)
    table = pa.table([to_arrow(cells) for _, cells in frame.items()], names)
    step = max(1, CHUNK_CELLS // max(1, len(names)))
    return Opened(
        "The frame", names, lambda: (table.slice(start, step) for start in range(0, len(table), step))
    )
