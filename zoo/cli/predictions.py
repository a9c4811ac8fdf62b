"""Predictions as CSV in which the user's text stays text."""

import csv
import io
from collections.abc import Sequence
from typing import BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import WriteOptions, write_csv
from torch import Tensor

from zoo.models.base import TabularModule

_FORMULA = r"^(\s*[=+\-@＝＋－＠]|[\t\r])"
_NUMBER_OR_SIGN = r"^\s*[+\-]([\d.,]+([eE][+\-]?\d+)?%?)?\s*$"


def as_text(cells: pa.Array) -> pa.Array:
    """Puts an apostrophe before whatever a spreadsheet would run as a formula. Signed numbers stay as they are."""
    cells = cells.cast(pa.string())
    risky = pc.and_not(*(pc.match_substring_regex(cells, each) for each in (_FORMULA, _NUMBER_OR_SIGN)))
    return pc.if_else(risky, pc.binary_join_element_wise("'", cells, ""), cells)


class PredictionWriter:
    """Writes `prediction`, then each class's probability under its label, then the columns in `keep`."""

    def __init__(self, file: BinaryIO, model: TabularModule, keep: Sequence[str]) -> None:
        assert model.schema is not None
        self.n_rows = 0
        self._file, self._model, self._keep = file, model, keep
        labels = [str(label) for label in model.schema.target.classes or ()]
        self._labels = as_text(pa.array(labels, pa.string()))
        if {"prediction", *keep} & {*labels}:
            labels = [f"p({label})" for label in labels]
        carried = ["input prediction" if name == "prediction" else name for name in keep]
        self._header = as_text(pa.array(["prediction", *labels, *carried])).to_pylist()

    def write(self, outputs: Tensor, kept: pd.DataFrame) -> None:
        expected = self._model.task.mean(outputs).float()
        if not expected.isfinite().all():
            row = self.n_rows + int(expected.isfinite().all(1).int().argmin()) + 1
            raise FloatingPointError(f"The model's output for row {row:,} is not finite.")
        if len(self._labels):
            columns = [self._labels.take(outputs.argmax(1).numpy()), *expected.T.contiguous().numpy()]
        else:
            columns = [self._model.decode(outputs)]
        columns += [as_text(pa.array(kept[name].to_numpy(), pa.string())) for name in self._keep]
        if not self.n_rows:
            line = io.StringIO()
            csv.writer(line).writerow(self._header)
            self._file.write(line.getvalue().removesuffix("\r\n").encode() + b"\n")
        write_csv(pa.table(columns, self._header), self._file, WriteOptions(include_header=False))
        self.n_rows += len(outputs)
