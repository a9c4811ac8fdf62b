"""Files into rows: `Loader` reads labelled files into one `Source`, and `read_rows` streams a file to predict on."""

import os
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from .encoding.schema import Schema
from .encoding.target import Task, distinct, has_label, infer_task
from .names import match_columns, quote, resolve_columns
from .reading.cells import as_written, factorize, merge_spellings, to_arrow
from .reading.column_types import decide_types, is_key_name, read_columns, refuse_unreadable
from .reading.files import arrays_of, data_chunks, open_like, open_table
from .reading.formats.archives import parts_of
from .reading.opened import CHUNK_CELLS, ROW_WEIGHT, FileOptions, Opened, Origin
from .reading.parsing.numbers import read_numbers
from .reading.spelling import MISSING, ColumnType, Kind, label_key, positions
from .reading.spool import Spool
from .reading.totals import Totals
from .report import DataReport, reporting
from .source import Indices, Source
from .weights import checked_weights


class Loader:
    """Collects files of labelled rows that share their columns.

    Args:
        how: The user's options for reading the files.
        task: The user's, or None to infer it from the labels.
        schema: A trained model's schema, if any. Its columns keep their types.
    """

    def __init__(self, how: FileOptions, task: Task | None, schema: Schema | None) -> None:
        self.how, self.schema = how, schema
        self.task = schema.target.task if schema else task
        self.report, self.spool = DataReport(), Spool()
        self.labels: list[NDArray[Any]] = []
        self.weights: list[NDArray[np.float64]] = []
        self.given: dict[str, Indices] = {}
        self.weight: str | None = None
        self.roles: dict[str, list[str]] = {"ignore": [], "categorical": [], "numeric": [], "text": []}
        self.types: dict[str, ColumnType] = dict(schema.encoder.types) if schema else {}
        self.features = [*self.types]
        self.target = schema.target.name if schema else ""
        self.layout: dict[str, Any] = schema.layout if schema else {}
        self.categorical_labels = False

    def read_training(
        self, source: Any, target: str | None, weight: str | None, roles: Mapping[str, list[str]]
    ) -> None:
        """`roles` names the columns to `ignore` and those that are `categorical`, `numeric` or `text`."""
        opened = open_table(source, [target] if target else [], self.how, self.report)
        with opened.explaining_errors():
            if target is None:
                raise ValueError(
                    f"Set target to the column to predict. {opened.label} has {quote(opened.names, 30)}."
                )
            self.target = _resolve_one(target, opened)
            self.weight = _resolve_one(weight, opened) if weight else opened.weight
            if self.weight == self.target:
                raise ValueError(f"{self.target!r} cannot be both the target and the weight.")
            if self.schema:
                self._name_as_trained(opened)
            self.features = [name for name in opened.columns if name not in (self.target, self.weight)]
            for role, names in roles.items():
                self.roles[role] = [name for name in _resolve(names, opened) if name in self.features]
            self.layout = {"columns": opened.columns, "target": self.target, "header": opened.has_header}
            if not opened.has_header:
                self.report.notes.append(f"{opened.label} has no header: its columns are column1, column2...")
            self._read(opened, self.features)

    def read_held_out(self, split: str, source: Any, target: str | None) -> None:
        start = len(self.spool)
        self.target = self.target if start else target or self.target
        opened = open_like(source, self.layout, [self.target], self.how, self.report)
        with opened.explaining_errors():
            if self.schema and not start:
                self._name_as_trained(opened)
            self._read(opened, [name for name in self.features if name in self.types])
        self.given[split] = np.arange(start, len(self.spool))

    def finish(self) -> Source:
        pa.default_memory_pool().release_unused()  # before the encoded table is allocated
        alike = len({each.dtype for each in self.labels}) == 1
        labels = np.concatenate(self.labels, dtype=None if alike else object)
        weights = np.concatenate(self.weights) if self.weight else None
        if weights is not None:
            checked_weights(weights, len(labels), f"The column {self.weight!r}")
        types = {name: self.types[name] for name in self.features if name in self.types}
        if self.schema and not self.how.rules.reads_layouts:
            # Text that was left out may now read as dates, which must not become the time of a stored split.
            unread = self.schema.encoder.unusable
            types |= {name: ColumnType("category") for name in unread if not is_key_name(name)}
        return Source(
            self.spool,
            labels,
            self.target,
            weights,
            self.given,
            {**self.roles, "types": types},
            self.layout,
            report=self.report,
            categorical_labels=self.categorical_labels,
        )

    def _name_as_trained(self, opened: Opened) -> None:
        """Renames the file's columns to those of the training file that they match."""
        assert self.schema
        where = self.schema.encoder.locate(opened.names, opened.label, besides=self.target)
        trained = dict(zip(where, self.schema.encoder.types, strict=True))
        # Where columns match by position, an unused one may bear the name that a used one now gets.
        taken = {*trained.values()}
        opened.names = [
            trained.get(at, f"{name} ({at + 1})" if name in taken else name)
            for at, name in enumerate(opened.names)
        ]

    def _read(self, opened: Opened, features: list[str]) -> None:
        """Reads the file twice: for a sample of all its chunks, which decides the types, and then by those types."""
        names = [*features, self.target]
        if self.weight and (self.weight != ROW_WEIGHT or opened.weight):
            names.append(self.weight)
        where = match_columns(names, opened.names, opened.label)
        names, where = [name for _, name in sorted(zip(where, names, strict=True))], sorted(where)

        def chunks() -> Iterator[pa.Table]:
            for chunk in data_chunks(opened, self.report, keep_gaps=False):
                yield chunk.select(where).rename_columns(names)

        dropped = self.report.dropped.copy()
        # The whole first chunk, and ever fewer rows of the later ones, so that the sample stays small.
        samples = [chunk.take(np.arange(0, len(chunk), 10 * at + 1)) for at, chunk in enumerate(chunks())]
        self.report.dropped = dropped  # the second pass counts them again
        if not samples:
            raise ValueError(f"{opened.label} has no rows.")
        types = self._types(arrays_of(pa.concat_tables(samples)), opened.origin(self.how))
        labels = self._spool_rows(chunks(), types, opened.label)
        refuse_unreadable(types, self.report)
        self.labels.append(self._read_labels(labels, types[self.target], opened))
        self.types = types | self.types
        if self.task != "regression":  # whether labels are numbers is then decided for each file
            del self.types[self.target]

    def _spool_rows(self, chunks: Iterable[pa.Table], types: dict[str, ColumnType], file: str) -> pa.Array:
        """Stores the features and weights of all rows but totals, and returns the cells of their labels."""
        totals, labels = Totals(by_sums=self.how.rules.checks_labels), []
        for chunk, following in pairwise(chain(chunks, [None])):
            assert chunk is not None
            cells, problems = arrays_of(chunk), DataReport()
            typed = read_columns(cells, types, problems)
            numbers = {name: typed[name] for name, each in types.items() if each.kind == "number"}
            if found := totals.find(cells, numbers, last=following is None):
                self.report.dropped[f"of totals in {file}"] += len(found)
                cells, problems = arrays_of(chunk.take(np.delete(np.arange(len(chunk)), found))), DataReport()
                typed = read_columns(cells, types, problems)
            del problems.cells["unreadable"][self.target]  # labels are read at the end
            self.report.add(problems)
            labels.append(cells[self.target])
            if self.weight:
                self.weights.append(np.asarray(typed.get(self.weight, np.ones(len(labels[-1]))), np.float64))
            absent = pa.nulls(len(labels[-1]))
            self.spool.append(pa.table({name: typed.get(name, absent) for name in self.features}))
        return to_arrow(pa.chunked_array(labels))

    def _types(self, sample: dict[str, pa.Array], origin: Origin) -> dict[str, ColumnType]:
        """Decides the types of new columns. A known column keeps its kind, but takes this file's decimal mark."""
        numeric = self.roles["numeric"] + ([self.weight] if self.weight else [])
        kinds: dict[str, Kind] = dict.fromkeys(numeric, "number")
        kinds |= dict.fromkeys([*self.roles["categorical"], *self.roles["text"]], "category")
        kinds |= {self.target: "number"} if self.task == "regression" else {}
        unread = {*self.roles["ignore"], *(self.schema.encoder.unusable if self.schema else ())}
        used = {name: each for name, each in sample.items() if name not in unread}
        return decide_types(used, origin, kinds, self.types, label=self.target)

    def _read_labels(self, cells: pa.Array, column: ColumnType, opened: Opened) -> NDArray[Any]:
        """Numbers for regression; otherwise the labels as the user wrote them, and None where there is none."""
        if pa.types.is_dictionary(cells.type):
            self.categorical_labels |= not self.labels
            cells = cells.dictionary_decode()
        if pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type):
            return read_numbers(self.target, cells, column.spelling)[0]
        if pa.types.is_integer(cells.type) or pa.types.is_boolean(cells.type):
            boxed = cells.null_count or opened.hand_made
            return np.array(cells.to_pylist(), dtype=object) if boxed else np.asarray(cells)
        words = column.words
        if self.schema:
            words = tuple(each for each in MISSING if each in (self.schema.target.classes or ()))
        found, codes = factorize(cells, words)
        if column.kind == "category" and not self.schema:
            written = factorize(cells, [each for each in MISSING if each[:1].isalpha()])[0]
            self.report.notes += [
                f"{word!r} in {self.target!r} is taken for no label. If it is a class, give it another name."
                for word in written
                if word not in found
            ]
        if column.kind == "number":
            values, unreadable = read_numbers(self.target, cells, column.spelling)
            self.task = self.task or infer_task(values[~np.isnan(values)])
            if self.task == "regression":
                if unreadable and self.how.rules.checks_labels:
                    raise ValueError(
                        f"The target {self.target!r} holds numbers, but {len(unreadable):,} cell(s) of {opened.label} "
                        f"such as {unreadable[0][:40]!r} are not. Correct or empty them, or set task=classification."
                    )
                return values
            if self.how.rules.checks_labels:
                found, codes = merge_spellings(found, codes, _number_keys(found, codes, values))
        elif self.how.rules.checks_labels:
            found, codes = merge_spellings(found, codes, [*map(label_key, found)])
        whole = opened.hand_made and all(re.fullmatch(r"0|-?[1-9]\d{0,17}", label) for label in found)
        labels: list[Any] = [*map(int if whole else str, found)]
        if self.labels:  # another file may spell the same classes another way
            known = distinct(self.labels[0][has_label(self.labels[0])])[0]
            where = positions(labels, known)
            labels = [each if at < 0 else known[at] for each, at in zip(labels, where, strict=True)]
        return np.array([*labels, None], dtype=object)[codes]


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
        schema: The trained model's schema.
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
            types = types or decide_types(columns, opened.origin(how), {}, trained)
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


def fingerprint(path: Path) -> str:
    """The size and the CRC-32 of a file's bytes, or of all parts in a folder."""
    size = checksum = 0
    for part in parts_of(path) if path.is_dir() else [path]:
        if part != path:  # a subfolder's name holds a column's value
            checksum = zlib.crc32(os.fsencode(part.parent.relative_to(path).as_posix()), checksum)
        with part.open("rb") as file:
            while block := file.read(1 << 20):
                size, checksum = size + len(block), zlib.crc32(block, checksum)
    return f"{size}:{checksum:08x}"


def _number_keys(found: list[str], codes: Indices, values: NDArray[np.float64]) -> list[float | str]:
    """Classes that are numbers are told apart by their value."""
    value_of = np.full(len(found) + 1, np.nan)
    value_of[codes] = values
    return [text if np.isnan(value) else value for text, value in zip(found, value_of[:-1], strict=True)]


def _resolve(wanted: Sequence[str], opened: Opened) -> list[str]:
    where = opened.label if opened.has_header else f"{opened.label}, which seems to have no header,"
    return resolve_columns(wanted, opened.columns, where, opened.blank_tail)


def _resolve_one(name: str, opened: Opened) -> str:
    found = _resolve([name], opened)
    if len(found) > 1:
        raise ValueError(f"{name!r} names {len(found)} columns, where one is needed.")
    return found[0]
