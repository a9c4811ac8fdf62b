"""A training file, and perhaps validation and test files, read into one ``Source``."""

import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from . import cells
from .columns import Spelling
from .files import FileOptions, Opened, open_table
from .names import match_columns, quote
from .reader import CellReader, data_chunks, date_columns, name_by_position, open_like
from .schema import Schema
from .spool import Spool
from .tables import Indices, Source
from .target import Task, infer_task
from .weights import checked_weights

_TOTAL = re.compile(r"(?i)\s*(grand )?(totals?|sum):?\s*")


class Loader:
    """Collects files of labelled rows that share their columns. Each is read once."""

    def __init__(self, how: FileOptions, task: Task | None) -> None:
        self.how, self.task = how, task
        self.spool = Spool()
        self.labels: list[pa.Array] = []
        self.weights: list[NDArray[np.float64]] = []
        self.given: dict[str, Indices] = {}
        self.notes: list[str] = []
        self.typed = True
        self.weight: str | None = None
        self.roles: dict[str, list[str]] = {"ignore": [], "categorical": [], "numeric": []}
        self.schema: Schema | None = None
        self.default = Spelling(day_first=how.day_first)

    def read_training(
        self, source: Any, target: str | None, weight: str | None, roles: Mapping[str, list[str]]
    ) -> None:
        """``roles`` names the columns to ``ignore`` and those that are ``categorical`` or ``numeric``."""
        opened = open_table(source, [target] if target else [], self.how)
        if target is None:
            raise ValueError(
                f"Set target to the column to predict. {opened.label} has {quote(opened.names, 30)}."
            )
        self.target = _resolve_one(target, opened)
        self.weight = weight and _resolve_one(weight, opened)
        if self.weight == self.target:
            raise ValueError(f"{self.target!r} cannot be both the target and the weight.")
        self.features = [name for name in opened.names if name not in (self.target, self.weight)]
        for role, names in roles.items():
            self.roles[role] = [name for name in _resolve(names, opened) if name in self.features]
        self.layout = {"columns": opened.names, "target": self.target, "header": opened.has_header}
        if not opened.has_header:
            self.notes.append(f"{opened.label} has no header: its columns are column1, column2...")
        self.numbers: dict[str, Spelling | None] = dict.fromkeys(
            [*self.roles["numeric"], *filter(None, [self.weight])]
        )
        found = self._read(opened, self.features, discover=True)
        self.default = replace(self.default, decimal=found.decimal or ".")

    def follow(self, schema: Schema, target: str | None) -> None:
        """In place of a training file, take the columns from a trained model's schema."""
        self.schema, self.layout, self.task = schema, schema.layout, schema.target.task
        self.target = target or schema.target.name
        self.features = [column.name for column in schema.encoder.columns]
        self.numbers = {each.name: each.spelling for each in schema.encoder.columns if each.kind == "number"}
        if self.task == "regression":
            self.numbers[self.target] = None

    def read_held_out(self, split: str, source: Any) -> None:
        opened, start = open_like(source, self.layout, [self.target], self.how), len(self.spool)
        if self.schema:
            name_by_position(opened, self.schema, besides=self.target)
        self._read(
            opened, [name for name in self.features if name not in self.roles["ignore"]], discover=False
        )
        self.given[split] = np.arange(start, len(self.spool))

    def finish(self) -> Source:
        pa.default_memory_pool().release_unused()  # before the encoded table is allocated
        spellings = {name: self.numbers.get(name) or self.default for name in [*self.features, self.target]}
        labels = _read_labels(self.labels, spellings[self.target], self.task, self.typed)
        weights = None
        if self.weight:
            weights = checked_weights(
                np.concatenate(self.weights), len(labels), f"The column {self.weight!r}"
            )
        options = {**self.roles, "spellings": spellings}
        return Source(
            self.spool,
            labels,
            self.target,
            weights,
            self.given,
            options,
            self.layout,
            notes=self.notes,
            categorical_labels=pa.types.is_dictionary(self.labels[0].type),
        )

    def _read(self, opened: Opened, features: list[str], *, discover: bool) -> CellReader:
        names = [*features, self.target, *filter(None, [self.weight])]
        where = match_columns(names, opened.names, opened.label)
        chunks = (chunk.select(where).rename_columns(names) for chunk in _without_totals(opened, self.notes))
        if (first := next(chunks, None)) is None:
            raise ValueError(f"{opened.label} has no rows.")
        unsure = set(names) - {*self.roles["ignore"], *self.roles["categorical"]} if discover else set()
        reader = CellReader(first, opened, self.how, self.numbers, unsure, date_columns(self.schema))
        for chunk in chain([first], chunks):
            self.labels.append(cells.to_arrow(chunk[self.target]))
            columns = reader.read(chunk.drop_columns(self.target))
            if self.weight:
                self.weights.append(cells.read_numbers(cells.to_arrow(columns[self.weight]), ".", "")[0])
            absent = pa.nulls(len(chunk))
            self.spool.append(pa.table({name: columns.get(name, absent) for name in self.features}))
        self.numbers |= {name: each for name, each in reader.spellings.items() if not self.numbers.get(name)}
        self.typed &= opened.typed
        self.notes += opened.notes + [
            f"{count:,} unreadable cell(s) of {name!r} in {opened.label}, such as {reader.examples[name][:40]!r}, "
            "count as missing."
            for name, count in reader.unreadable.items()
        ]
        return reader


def fingerprint(path: Path) -> str:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
        return f"{file.tell()}:{checksum:08x}"


def _resolve(wanted: Sequence[str], opened: Opened) -> list[str]:
    """Column names, from names or from positions counted from 1, "first" or "last". Commas part several."""
    names = opened.names
    aliases = {str(at): name for at, name in enumerate(names, start=1)}
    aliases |= {"first": names[0], "last": names[-1], "-1": names[-1]} if names else {}
    wanted = [part.strip() for name in wanted for part in ([name] if name in names else name.split(","))]
    wanted = [name if name in names else aliases.get(name, name) for name in wanted]
    where = opened.label if opened.has_header else f"{opened.label}, which seems to have no header,"
    return [names[at] for at in match_columns(wanted, names, where)]


def _resolve_one(name: str, opened: Opened) -> str:
    found = _resolve([name], opened)
    if len(found) > 1:
        raise ValueError(f"{name!r} names {len(found)} columns, where one is needed.")
    return found[0]


def _without_totals(opened: Opened, notes: list[str]) -> Iterator[pa.Table]:
    """Chunks less a spreadsheet's closing row of totals."""
    held = None
    for chunk in data_chunks(opened, keep_gaps=False):
        if held is not None:
            yield held
        held = chunk
    if held is None:
        return
    if not opened.typed and held.num_columns > 1 and len(held) > 1:
        at, cell = next(
            (at, column[-1].as_py()) for at, column in enumerate(held.columns) if column[-1].is_valid
        )
        if _TOTAL.fullmatch(cell) and pc.sum(pc.equal(held[at], cell)).as_py() == 1:
            notes.append(f"The last row of {opened.label} holds totals and is left out.")
            held = held.slice(0, len(held) - 1)
    yield held


def _read_labels(pieces: list[pa.Array], spelling: Spelling, task: Task | None, typed: bool) -> NDArray[Any]:
    """Numbers for regression; otherwise the labels as the user wrote them, and None where there is none."""
    declared = pa.types.is_dictionary(pieces[0].type)
    pieces = [piece.dictionary_decode() if pa.types.is_dictionary(piece.type) else piece for piece in pieces]
    if len({piece.type for piece in pieces}) > 1:
        pieces, typed = [cells.as_written(piece) for piece in pieces], False
    column = pa.concat_arrays(pieces)
    if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
        return cells.read_numbers(column, ".", "")[0]
    if pa.types.is_integer(column.type) or pa.types.is_boolean(column.type):
        return np.array(column.to_pylist(), dtype=object) if column.null_count else np.asarray(column)
    if task == "regression" or (
        task is None and not declared and cells.number_unit(cells.sample(column)) is not None
    ):
        values, unreadable = cells.read_numbers(column, spelling.decimal, spelling.unit)
        present = values[~np.isnan(values)]
        if len(unreadable) <= len(present) and (task or infer_task(present)) == "regression":
            return values
    found, codes = cells.factorize(column)
    whole = not typed and all(re.fullmatch(r"0|-?[1-9]\d{0,17}", label) for label in found)
    return np.array([*map(int if whole else str, found), None], dtype=object)[codes]
