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
from .reader import NumberColumns, data_chunks, open_like
from .spool import Spool
from .tables import Source
from .target import Task, infer_task
from .weights import checked_weights

_TOTAL = re.compile(r"(?i)\s*(grand )?(totals?|sum):?\s*")


def load_table(
    sources: Mapping[str, Any],
    target: str | None,
    weight: str | None,
    roles: Mapping[str, Sequence[str]],
    how: FileOptions,
    task: Task | None,
) -> Source:
    """Reads the "train" source and any "val" and "test" source, each once.

    ``roles`` names the columns to ``ignore`` and those that are ``categorical`` or ``numeric``.
    """
    opened = open_table(sources["train"], [target] if target else [], how)
    if target is None:
        raise ValueError(
            f"Set target to the column to predict. {opened.label} has {quote(opened.names, 30)}."
        )
    (target,) = _resolve([target], opened)
    weight = weight and _resolve([weight], opened)[0]
    if weight == target:
        raise ValueError(f"{target!r} cannot be both the target and the weight.")
    features = [name for name in opened.names if name not in (target, weight)]
    roles = {
        role: [name for name in _resolve(names, opened) if name in features] for role, names in roles.items()
    }
    layout = {"columns": opened.names, "target": target, "header": opened.has_header}
    notes = (
        [] if opened.has_header else [f"{opened.label} has no header: its columns are column1, column2..."]
    )
    known: dict[str, Spelling | None] = dict.fromkeys([*roles["numeric"], *filter(None, [weight])])
    spool, labels, weights, given, trained = Spool(), [], [], {}, None
    for split, source in sources.items():
        if trained:
            opened = open_like(source, layout, [target], how)
        names = [name for name in layout["columns"] if not trained or name not in roles["ignore"]]  # type: ignore[attr-defined]
        where, start = match_columns(names, opened.names, opened.label), len(spool)
        chunks = (chunk.select(where).rename_columns(names) for chunk in _training_chunks(opened, notes))
        if (first := next(chunks, None)) is None:
            raise ValueError(f"{opened.label} has no rows.")
        skip = [*roles["ignore"], *roles["categorical"]]
        numbers = NumberColumns(first, known, opened, how, discover=not trained, skip=skip)
        for chunk in chain([first], chunks):
            labels.append(cells.to_arrow(chunk[target]))
            chunk = numbers.read(chunk.drop_columns(target))
            if weight:
                weights.append(cells.read_numbers(chunk[weight], ".", "")[0])
            absent = pa.nulls(len(chunk))
            spool.append(pa.table({name: chunk[name] if name in names else absent for name in features}))
        notes += opened.notes + [
            f"{count:,} cell(s) of {name!r} in {opened.label}, such as {numbers.examples[name][:40]!r}, are not "
            "numbers and count as missing."
            for name, count in numbers.unreadable.items()
        ]
        if trained:
            given[split] = np.arange(start, len(spool))
        else:
            trained, typed = numbers, opened.typed
            known |= {
                name: replace(each, separator=opened.separator) for name, each in numbers.spellings.items()
            }
    assert trained is not None
    default = Spelling(trained.decimal or ".", day_first=how.day_first)
    spellings = {name: known.get(name) or default for name in features}
    return Source(
        spool,
        _read_labels(labels, known.get(target) or default, task, typed),
        target,
        checked_weights(np.concatenate(weights), len(spool), f"The column {weight!r}") if weight else None,
        given,
        {**roles, "spellings": spellings},
        layout,
        notes=notes,
    )


def fingerprint(path: Path) -> str:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
        return f"{file.tell()}:{checksum:08x}"


def _resolve(wanted: Sequence[str], opened: Opened) -> list[str]:
    """Column names, from names or from positions counted from 1, "first" or "last"."""
    names = opened.names
    aliases = {str(at): name for at, name in enumerate(names, start=1)}
    aliases |= {"first": names[0], "last": names[-1], "-1": names[-1]} if names else {}
    wanted = [name if name in names else aliases.get(name, name) for name in wanted]
    where = opened.label if opened.has_header else f"{opened.label}, which seems to have no header,"
    return [names[at] for at in match_columns(wanted, names, where)]


def _training_chunks(opened: Opened, notes: list[str]) -> Iterator[pa.Table]:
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
