"""The rows that an export is tried on, with their cells as the user wrote them."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from zoo.datamodules import (
    MISSING,
    UNSEEN,
    DataReport,
    Encoder,
    Raw,
    Schema,
    TableDataModule,
    as_raw,
    read_rows,
)
from zoo.datamodules.encoding.columns import CategoryColumn
from zoo.datamodules.names import fold
from zoo.datamodules.source import column_names, columns_of
from zoo.models.scoring.importances import made_up_values

_MADE_UP_ROWS = 256


class Answers(NamedTuple):
    """What a file says of some rows: probabilities or numbers (rows, outputs), and labels or numbers (rows,).

    An interval's ends are two more columns of `expected`.
    """

    expected: NDArray[np.float64]
    predictions: Any


@dataclass
class Sample:
    """Raw rows, for the model, and their cells, for the exported file.

    Attributes:
        values: How the model reads the rows, (rows, columns).
        cells: Those of each used column, by its name.
        headers: The user's own spelling of each of those names.
        converted: For each column that the file could not take as written, one such cell and what it got instead.
    """

    rows: Raw
    values: NDArray[np.float64]
    cells: dict[str, list[Any]]
    headers: dict[str, Any]
    converted: dict[str, tuple[Any, Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, encoder: Encoder, rows: Any) -> Self:
        if not len(rows := as_raw(rows)):
            raise ValueError("There are no rows to try the export on. Give some, or leave them out.")
        names, columns = column_names(rows), columns_of(rows)
        is_array = isinstance(rows, np.ndarray)
        cells, headers = {}, {}
        for name, at in zip(encoder.types, encoder.locate(len(names) if is_array else names), strict=True):
            cells[name] = pd.Series(columns[at]).tolist()
            headers[name] = columns[at].name if not is_array and fold(names[at]) == fold(name) else name
        return cls(rows, encoder.values(rows, DataReport()).numpy(), cells, headers)

    @classmethod
    def made_up(cls, encoder: Encoder) -> Self:
        """With missing cells, unseen categories, and the categories' other spellings."""
        values = made_up_values(encoder, _MADE_UP_ROWS)
        for at, column in enumerate(encoder.columns):
            if isinstance(column, CategoryColumn):
                values[(2 * at) % len(values), at] = UNSEEN
            values[(2 * at + 1) % len(values), at] = torch.nan
        rows = encoder.frame(values)
        for column in encoder.columns:
            if isinstance(column, CategoryColumn) and (variants := column.variants[: _MADE_UP_ROWS // 2]):
                rows[column.name] = [*rows[column.name][: -len(variants)], *variants]
        return cls.of(encoder, rows)

    def restore_cells(self, schema: Schema, data: TableDataModule) -> None:
        """Replaces the cells, which `data` has parsed, by their text in its files. Rows are matched by their values."""
        waiting = defaultdict(list)  # the rows that are not yet found, by the hash of their values
        for at, key in enumerate(_hashes(self.values).tolist()):
            waiting[key].append(at)
        for path in (each for each in (data.test_path, data.val_path, data.path) if isinstance(each, Path)):
            for chunk in read_rows(path, schema, [*self.cells], report=DataReport(), **data.file_options):
                keys = _hashes(schema.encoder.values(chunk.rows, DataReport()).numpy())
                wanted = np.isin(keys, np.array([*waiting], keys.dtype))
                for key, written in zip(keys[wanted].tolist(), chunk.kept[wanted].to_numpy(), strict=True):
                    if key in waiting:
                        at = waiting[key].pop()
                        for cells, cell in zip(self.cells.values(), written, strict=True):
                            cells[at] = cell
                        if not waiting[key]:
                            del waiting[key]
                if not waiting:
                    return

    def inputs(self, encoder: Encoder) -> dict[str, NDArray[Any]]:
        """For a file that takes categories as text, and numbers and dates as floats. Notes what had to be converted."""
        inputs: dict[str, NDArray[Any]] = {}
        for column, values in zip(encoder.columns, self.values.T, strict=True):
            cells = self.cells[column.name]
            if isinstance(column, CategoryColumn):
                inputs[column.name] = np.array([*map(_text, cells)], object)
                continue
            inputs[column.name] = values.copy()
            if unread := [pair for pair in zip(cells, values.tolist(), strict=True) if not _is_plain(*pair)]:
                self.converted[column.name] = unread[0]
        return inputs


def spellings(column: CategoryColumn, sample: Sample, guesses: Iterable[str] = ()) -> dict[str, float]:
    """The value of each text that stands for one of the column's categories, or for a missing cell.

    An exported file can only look a text up. It gets the spellings of training, those of the `sample`, and those of
    the `guesses` that the model recognises.
    """
    texts = sorted({*guesses, "true", "false", "True", "False"})
    table = dict(zip(texts, map(float, column.codes(texts)), strict=True)) | column.written_values()
    values = sample.values[:, [*sample.cells].index(column.name)]
    table |= dict(zip(map(_text, sample.cells[column.name]), values.tolist(), strict=True))
    return {text: value for text, value in table.items() if value != UNSEEN}


def _text(cell: Any) -> str:
    return "" if pd.isna(cell) is True else str(cell)


def _is_plain(cell: Any, value: float) -> bool:
    """Whether the cell is plainly missing, or `float` reads it as the model does."""
    if math.isnan(value):
        return _text(cell).strip() in MISSING
    try:
        return math.isclose(float(cell), value, rel_tol=1e-6)  # a float32 is written with fewer digits
    except (TypeError, ValueError):
        return False


def _hashes(values: NDArray[np.float64]) -> NDArray[Any]:
    # The hash reads the bits, so all NaNs are made the same, and -0.0 is made 0.0.
    alike = np.where(np.isnan(values), np.nan, values + 0.0)
    return pd.util.hash_pandas_object(pd.DataFrame(alike), index=False).to_numpy()
