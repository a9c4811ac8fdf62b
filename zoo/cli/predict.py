"""`zoo predict`"""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import pandas as pd
from lightning.pytorch.cli import LightningArgumentParser

from zoo.cli.lightning import ZooCLI
from zoo.cli.messages import printable
from zoo.cli.output import whole_file
from zoo.cli.predictions import PredictionWriter
from zoo.cli.recorded import FILE_OPTIONS
from zoo.datamodules import Schema, TableDataModule, TabularDataModule
from zoo.datamodules.reader import Chunk, read_rows

_EXAMPLES = """
zoo predict --ckpt_path runs/version_0/best.ckpt --data.path new.csv --output predictions.csv
zoo predict --ckpt_path runs/version_0/best.ckpt --data.path new.csv --keep id,name
"""
_OTHER_FORMATS = {".arff", ".ckpt", ".gz", ".json", ".parquet", ".tsv", ".xls", ".xlsx", ".yaml"}
_USED_OPTIONS = {
    "data.path",
    "data.target",
    "data.openml_id",
    "trainer.accelerator",
    "trainer.devices",
    "trainer.precision",
}
_BLOCK_CELLS = 4_000_000


class _PredictCLI(ZooCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--output", help="The CSV file to write. By default, standard output.")
        parser.add_argument(
            "--keep",
            action="append",
            help="Columns to carry along, such as an id: one, or several with commas.",
        )


def run(argv: list[str]) -> None:
    cli = _PredictCLI("predict", argv, _EXAMPLES)
    assert cli.checkpoint is not None
    model, data, output = cli.checkpoint.model.eval(), cli.datamodule, cli.config.output
    if model.schema is None or not isinstance(data, TabularDataModule):
        raise ValueError(
            f"{cli.ckpt_path} knows no columns: zoo predict needs a model fitted on zoo.datamodules."
        )
    used = _USED_OPTIONS | {f"data.{name}" for name in getattr(data, "file_options", ())}
    unused = (name for name in cli.given if name.startswith(("data.", "trainer.")) and name not in used)
    cli.refuse(unused, "zoo predict only writes one prediction for each row")
    if cli.given.get("data.target", model.schema.target.name) not in (
        model.schema.target.name,
        cli.checkpoint.data_options.get("target"),
    ):
        cli.refuse(["data.target"], f"the model predicts {model.schema.target.name!r}")
    if output:
        trained_on = (cli.checkpoint.data_options.get(name) for name in FILE_OPTIONS)
        _check_output(Path(output).expanduser(), [cli.ckpt_path, getattr(data, "path", None), *trained_on])
    trainer = cli.make_trainer(logger=False)
    if trainer.world_size > 1:
        raise ValueError("zoo predict runs in one process. Add --trainer.devices 1 --trainer.num_nodes 1.")
    trainer.precision_plugin.convert_module(model).to(trainer.strategy.root_device)

    known = model.schema.encoder.input_names
    keep = [
        *dict.fromkeys(
            name for each in cli.config.keep or () for name in ([each] if each in known else each.split(","))
        )
    ]
    unseen: Counter[str] = Counter()
    block = max(1, _BLOCK_CELLS // max(model.n_features, model.n_outputs))
    with _opened(output) as file, trainer.precision_plugin.forward_context():
        writer = PredictionWriter(file, model, keep)
        for rows, kept, unreadable in _chunks(data, model.schema, keep):
            unseen += unreadable
            for start in range(0, len(rows), block):  # a few categories can encode far wider than they read
                x = model.schema.encoder.transform(rows.iloc[start : start + block], unseen)
                writer.write(model.outputs_for(x), kept.iloc[start : start + block])
    notes = [f"Wrote {writer.n_rows:,} prediction{'s' * (writer.n_rows != 1)} to {output}"] if output else []
    if unseen := +unseen:
        counts = ", ".join(f"{name} ({count:,})" for name, count in unseen.most_common(20))
        notes.insert(0, f"Cells with an unseen, rare or unreadable value: {counts}")
    for note in notes:
        print(printable(note), file=sys.stdout if output else sys.stderr)


def _chunks(data: TabularDataModule, schema: Schema, keep: list[str]) -> Iterator[Chunk]:
    if isinstance(data, TableDataModule) and data.path is not None:
        return read_rows(data.path, schema, keep, **data.file_options)
    return read_rows(pd.DataFrame(data.raw("all")[0]), schema, keep)


def _check_output(output: Path, inputs: list[Path | str | None]) -> None:
    for each in filter(None, inputs):
        if output.exists() and Path(each).exists() and output.samefile(each):
            raise ValueError(f"--output {output} would replace the input {each}. Choose another name.")
    if output.suffix.lower() in _OTHER_FORMATS:
        raise ValueError(f"zoo predict writes CSV, not {output.suffix}. Try --output {output.stem}.csv.")


@contextmanager
def _opened(output: str | None) -> Iterator[BinaryIO]:
    if output is None:
        yield sys.stdout.buffer
        return
    with whole_file(output) as partial, partial.open("wb") as file:
        yield file
