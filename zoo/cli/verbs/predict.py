"""`zoo predict`"""

import csv
import io
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from lightning.pytorch.cli import LightningArgumentParser
from pyarrow.csv import WriteOptions, write_csv
from torch import Tensor

from zoo.cli.arguments import column_names
from zoo.cli.lightning import OTHER_TABLE_SUFFIXES, SPLIT_OPTIONS, ZooCLI
from zoo.cli.terminal import complain, say
from zoo.datamodules import DataReport, TableDataModule, TabularDataModule, read_rows
from zoo.models.base import TabularModule
from zoo.output import counted, printable, spare_inputs, whole_file

_EXAMPLES = """
zoo predict --ckpt_path runs/version_0/best.ckpt --data.path new.csv --output predictions.csv
zoo predict --ckpt_path runs/version_0/best.ckpt --data.path new.csv --keep id,name
zoo predict --ckpt_path runs/version_0/best.ckpt --data.path new.csv --interval 0.9
"""
_UNUSED_OPTIONS = (
    *SPLIT_OPTIONS,
    *(f"data.{name}" for name in ("val_path", "test_path", "weight", "class_weight")),
    *(f"trainer.{name}" for name in ("limit_predict_batches", "fast_dev_run", "callbacks")),
)
_BLOCK_CELLS = 4_000_000  # of output at a time, which bounds the memory where there are many classes
# Cells that a spreadsheet would run as a formula, and those among them that are harmless.
_FORMULA = r"^(\s*[=+\-@＝＋－＠]|[\t\r])"
_NUMBER_OR_SIGN = r"^\s*[+\-]([\d.,]+([eE][+\-]?\d+)?%?)?\s*$"


class _PredictCLI(ZooCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--output", help="The CSV file to write. By default, standard output.")
        parser.add_argument(
            "--interval", type=float, help="Add the ends of an interval with this coverage, such as 0.9."
        )
        parser.add_argument(
            "--keep",
            action="append",
            help="Columns to carry along, such as an id: one, or several with commas.",
        )


def run(argv: list[str]) -> None:
    cli = _PredictCLI("predict", argv, _EXAMPLES)
    assert cli.checkpoint is not None
    model, data, output = cli.checkpoint.model.eval(), cli.datamodule, cli.config.output
    if (schema := model.schema) is None or not isinstance(data, TabularDataModule):
        raise ValueError(
            f"{cli.ckpt_path} knows no columns: zoo predict needs a model fitted on zoo.datamodules."
        )
    trained = cli.checkpoint.data_options
    cli.refuse(_UNUSED_OPTIONS, "zoo predict only writes one prediction for each row")
    if cli.given.get("data.target") not in (schema.target.name, trained.get("target")):
        cli.refuse(["data.target"], f"the model predicts {schema.target.name!r}")
    if (coverage := cli.config.interval) is not None:
        advice = (
            "Use the best.ckpt of a zoo fit with --data.val_fraction above 0, "
            "or save an estimator that has intervals=True."
        )
        schema.require_intervals(advice).factor(coverage)
    if output:
        spare_inputs(output, cli.inputs)
        if (path := Path(output)).suffix.lower() in (*OTHER_TABLE_SUFFIXES, ".ckpt", ".json", ".yaml"):
            raise ValueError(f"zoo predict writes CSV, not {path.suffix}. Try --output {path.stem}.csv.")
    trainer = cli.make_trainer(logger=False)
    if trainer.world_size > 1:
        raise ValueError("zoo predict runs in one process. Add --trainer.devices 1 --trainer.num_nodes 1.")
    trainer.precision_plugin.convert_module(model).to(trainer.strategy.root_device)

    keep = column_names(cli.config.keep or (), schema.encoder.input_names)
    report = DataReport()
    opened = nullcontext(sys.stdout.buffer) if output is None else whole_file(output)
    with opened as file, trainer.precision_plugin.forward_context():
        writer = PredictionWriter(file, model, keep, coverage)
        if isinstance(data, TableDataModule) and data.path is not None:
            chunks = read_rows(data.path, schema, keep, report=report, **data.file_options)
        else:
            chunks = read_rows(pd.DataFrame(data.raw("all")[0]), schema, keep, report=report)
        for rows, kept in chunks:
            values = schema.encoder.values(rows, report)
            block = _BLOCK_CELLS // model.n_outputs
            for start in range(0, len(values), block):
                writer.write(values[start : start + block], kept.iloc[start : start + block])
    if output:
        say(*report.lines(), f"Wrote {counted(writer.n_rows, 'predictions')} to {output}")
    else:
        complain("note", *report.lines())


def as_text(cells: pa.Array) -> pa.Array:
    """Puts an apostrophe before whatever a spreadsheet would run as a formula. Signed numbers stay as they are."""
    cells = cells.cast(pa.string())
    risky = pc.and_not(*(pc.match_substring_regex(cells, each) for each in (_FORMULA, _NUMBER_OR_SIGN)))
    return pc.if_else(risky, pc.binary_join_element_wise("'", cells, ""), cells)


class PredictionWriter:
    """Writes `prediction`, then each class's probability or the interval's ends, then the columns in `keep`."""

    def __init__(
        self, file: BinaryIO, model: TabularModule, keep: Sequence[str], coverage: float | None = None
    ) -> None:
        assert model.schema is not None
        self.n_rows, self._target, self._encoder = 0, model.schema.target, model.schema.encoder
        self._file, self._model, self._keep = file, model, keep
        labels = [str(label) for label in model.schema.target.classes or ()]
        self._labels = self._text(pa.array(labels, pa.string()))
        if {"prediction", *keep} & {*labels}:
            labels = [f"p({label})" for label in labels]
        self._coverage = coverage
        ends = ["lower", "upper"] if coverage else []
        carried = [f"input {name}" if name in ("prediction", *ends) else name for name in keep]
        self._header = self._text(pa.array(["prediction", *labels, *ends, *carried])).to_pylist()

    def write(self, values: Tensor, kept: pd.DataFrame) -> None:
        outputs = self._model.outputs_for_values(values, self._encoder)
        expected = self._model.task.mean(outputs).float()
        if not expected.isfinite().all():
            row = self.n_rows + int(expected.isfinite().all(1).int().argmin()) + 1
            raise FloatingPointError(f"The model's output for row {row:,} is not finite.")
        if len(self._labels):
            chosen = self._target.choose(expected).numpy()
            columns = [self._labels.take(chosen), *expected.T.contiguous().numpy()]
        else:
            columns = [self._model.decode(outputs)]
        if self._coverage:
            ends = self._model.interval_ends(values, self._coverage, outputs)
            columns += [*ends.T.contiguous().numpy()]
        columns += [self._text(pa.array(kept[name].to_numpy(), pa.string())) for name in self._keep]
        if not self.n_rows:
            line = io.StringIO()
            csv.writer(line).writerow(self._header)
            self._file.write(line.getvalue().removesuffix("\r\n").encode() + b"\n")
        write_csv(pa.table(columns, self._header), self._file, WriteOptions(include_header=False))
        self.n_rows += len(outputs)

    def _text(self, cells: pa.Array) -> pa.Array:
        """A terminal gets control characters as escapes. A file or a pipe gets them as they were."""
        if self._file.isatty():
            cells = pa.array([cell and printable(cell) for cell in cells.to_pylist()], pa.string())
        return as_text(cells)
