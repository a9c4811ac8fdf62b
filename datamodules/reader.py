"""A stream of a file's rows with its numbers read, for training and for prediction."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from . import cells
from .columns import Kind, Spelling
from .dates import read_dates, to_dates
from .delimited import CHUNK_CELLS
from .files import FileOptions, Opened, open_table
from .kinds import refuse_unreadable
from .names import match_columns
from .schema import Schema


class Chunk(NamedTuple):
    """Consecutive rows of a file.

    Attributes:
        rows: The columns that the model uses, for ``Encoder.transform``.
        kept: The columns asked for, as written.
        unreadable: For each column, how many cells were no numbers and are taken as missing.
    """

    rows: pd.DataFrame
    kept: pd.DataFrame
    unreadable: Counter[str]


def read_rows(source: Any, schema: Schema, keep: Collection[str] = (), **options: Any) -> Iterator[Chunk]:
    """Streams a file or frame to predict on, row for row, each column as the kind that it had in training.

    Args:
        source: A path or a DataFrame.
        keep: Columns to carry along, such as ids.
        options: Any of ``separator``, ``decimal``, ``encoding``, ``header``, ``sheet`` and ``day_first``.
    """
    how, columns = FileOptions(**options), schema.encoder.columns
    used = [column.name for column in columns]
    opened = open_like(source, schema.layout, used, how)
    name_by_position(opened, schema)
    where = match_columns([*used, *keep], opened.names, opened.label)
    numbers = {column.name: column.spelling for column in columns if column.kind == "number"}
    reader = None
    most = max(1, 4 * CHUNK_CELLS // schema.encoder.n_features)  # a few columns can make many features
    chunks = data_chunks(opened, keep_gaps=True)
    for chunk in (whole.slice(at, most) for whole in chunks for at in range(0, len(whole), most)):
        rows = chunk.select(where[: len(used)]).rename_columns(used)
        reader = reader or CellReader(rows, opened, how, numbers, dates=date_columns(schema))
        before = reader.unreadable.copy()
        frame = pa.table(reader.read(rows)).to_pandas()
        kept = {
            name: cells.as_written(cells.to_arrow(chunk[at])).fill_null("").to_pandas()
            for name, at in zip(keep, where[len(used) :], strict=True)
        }
        yield Chunk(frame, pd.DataFrame(kept, index=frame.index), reader.unreadable - before)
    if reader is None:
        raise ValueError(f"{opened.label} has no rows.")


def open_like(source: Any, layout: Mapping[str, Any], expected: Collection[str], how: FileOptions) -> Opened:
    """Opens a further file. One without a header takes the names of a training file that had none."""
    opened = open_table(source, expected, how)
    if layout.get("header", True) and how.header is not False:
        return opened
    if (
        opened.has_header
        and not opened.typed
        and how.header is None
        and not set(expected) & set(opened.names)
    ):
        opened = open_table(source, expected, replace(how, header=False))
    if not opened.has_header:
        features = [name for name in layout.get("columns", ()) if name != layout.get("target")]
        for names in (layout.get("columns", ()), features):
            if len(names) == len(opened.names):
                opened.names = list(names)
                return opened
        if features:
            raise ValueError(
                f"{opened.label} has {len(opened.names)} columns, but training had {len(features)} and a target."
            )
    return opened


def name_by_position(opened: Opened, schema: Schema, besides: str | None = None) -> None:
    """A model trained on an array knows its columns only by their order."""
    encoder = schema.encoder
    if encoder.named or {column.name for column in encoder.columns} <= set(opened.names):
        return
    if (count := sum(name != besides for name in opened.names)) != len(encoder.input_names):
        raise ValueError(
            f"{opened.label} has {count} columns{f' besides {besides!r}' if besides else ''}, but the model was "
            f"trained on an array of {len(encoder.input_names)}; give just those, or name them x0, x1 and so on."
        )
    names = iter(encoder.input_names)
    opened.names = [name if name == besides else next(names) for name in opened.names]


def date_columns(schema: Schema | None) -> list[str]:
    return [column.name for column in schema.encoder.columns if column.kind == "date"] if schema else []


def data_chunks(opened: Opened, *, keep_gaps: bool) -> Iterator[pa.Table]:
    """Chunks under the file's names, less a spreadsheet's empty rows and the headers of joined files.

    With ``keep_gaps`` only the empty rows at the end go, so that the others still line up with the file's.
    """
    gap: list[pa.Table] = []
    for chunk in opened.chunks:
        chunk = chunk.rename_columns(opened.names)
        spreadsheet = not opened.typed and len(opened.names) > 1
        if spreadsheet and opened.has_header:
            repeats = pc.and_(*(pc.equal(chunk[at], opened.names[at]) for at in (-2, -1))).fill_null(False)
            chunk = chunk.filter(pc.invert(repeats)) if pc.any(repeats).as_py() else chunk
        rows, end = chunk, len(chunk)
        if spreadsheet and all(column.null_count for column in chunk.columns):
            filled = np.flatnonzero(np.any([pc.is_valid(column) for column in chunk.columns], axis=0))
            end = int(filled.max(initial=-1)) + 1
            rows = chunk.slice(0, end) if keep_gaps else chunk.take(filled)
        if end:
            yield pa.concat_tables([*gap, rows])
            gap = []
        if keep_gaps and end < len(chunk):
            gap.append(chunk.slice(end))


class CellReader:
    """Learns from a file's first chunk how its numbers are spelled, then reads them in every chunk.

    Args:
        numbers: Columns that hold numbers, each with its spelling in training, or None.
        unsure: Columns that may turn out to hold numbers.
        dates: Columns to read here if the options give their order. Otherwise the encoder reads them.
    """

    def __init__(
        self,
        first: pa.Table,
        opened: Opened,
        how: FileOptions,
        numbers: Mapping[str, Spelling | None],
        unsure: Collection[str] = (),
        dates: Collection[str] = (),
    ) -> None:
        self.unreadable: Counter[str] = Counter()
        self.examples: dict[str, str] = {}
        self._read: Counter[str] = Counter()
        self._dates = {} if how.day_first is None else dict.fromkeys(dates, how.day_first)
        samples, units = {}, {}
        for name, column in zip(first.column_names, first.columns, strict=True):
            if cells.is_text(column) and (name in numbers or name in unsure):
                sample, trained = cells.sample(cells.to_arrow(column)), numbers.get(name)
                unit = trained.unit if trained else cells.number_unit(sample)
                if unit is not None or name in numbers:
                    samples[name], units[name] = sample, unit or ""
        own = {name: cells.only(cells.decimal_marks(sample, units[name])) for name, sample in samples.items()}
        self.decimal = how.decimal or cells.only(filter(None, own.values()))
        self.spellings = {}
        for name, sample in samples.items():
            decimal = (
                how.decimal or own[name] or self.decimal or _fallback(name, sample, numbers.get(name), opened)
            )
            self.spellings[name] = Spelling(decimal, units[name], separator=opened.separator)

    def read(self, chunk: pa.Table) -> dict[str, Any]:
        columns = dict(zip(chunk.column_names, chunk.columns, strict=True))
        for name, column in columns.items():
            if spelling := self.spellings.get(name):
                columns[name] = self._tally(
                    name, "number", *cells.read_numbers(column, spelling.decimal, spelling.unit)
                )
            elif name in self._dates:
                columns[name] = to_dates(
                    self._tally(name, "date", *read_dates(name, cells.to_arrow(column), self._dates[name]))
                )
        return columns

    def _tally(
        self, name: str, kind: Kind, values: NDArray[np.float64], unreadable: list[str]
    ) -> NDArray[np.float64]:
        self._read[name] += len(values) - int(np.count_nonzero(np.isnan(values)))
        if unreadable:
            self.unreadable[name] += len(unreadable)
            example = self.examples.setdefault(name, unreadable[0])
            refuse_unreadable(name, kind, example, self.unreadable[name], self._read[name])
        return values


def _fallback(name: str, sample: pa.Array, trained: Spelling | None, opened: Opened) -> str:
    """The decimal mark of a column whose file does not show it: all its numbers are like 12 or 1,234."""
    if trained and trained.separator == opened.separator:
        return trained.decimal
    # A comma in a comma-separated file groups thousands. Semicolons hint at a country where a point does.
    doubtful = {",": None, ";": "[.,]"}.get(opened.separator or ",", ",")
    if doubtful and len(found := sample.filter(pc.match_substring_regex(sample, doubtful))):
        raise ValueError(
            f"In {opened.label}, {found[0].as_py()!r} in {name!r} may have a decimal mark or a thousands "
            "separator; set decimal to '.' or ','."
        )
    return "," if opened.separator == ";" else "."
