"""`zoo predict`"""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd
from lightning.pytorch.cli import LightningArgumentParser

from zoo.cli.lightning import SPLIT_OPTIONS, ZooCLI
from zoo.cli.messages import printable
from zoo.cli.predictions import PredictionWriter
from zoo.datamodules import Schema, TableDataModule, TabularDataModule, read_rows
from zoo.output import spare_inputs, whole_file

_EXAMPLES = """
zoo predict --ckpt_path runs/version_0/best.ckpt --data.path new.csv --output predictions.csv
zoo predict --ckpt_path runs/version_0/best.ckpt --data.path new.csv --keep id,name
"""
_OTHER_FORMATS = {".arff", ".ckpt", ".gz", ".json", ".parquet", ".tsv", ".xls", ".xlsx", ".yaml"}
_UNUSED_OPTIONS = (
    *SPLIT_OPTIONS,
    *(f"data.{name}" for name in ("val_path", "test_path", "weight", "class_weight")),
    *(f"trainer.{name}" for name in ("limit_predict_batches", "fast_dev_run", "callbacks")),
)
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
    if (schema := model.schema) is None or not isinstance(data, TabularDataModule):
        raise ValueError(
            f"{cli.ckpt_path} knows no columns: zoo predict needs a model fitted on zoo.datamodules."
        )
    trained = cli.checkpoint.data_options
    cli.refuse(_UNUSED_OPTIONS, "zoo predict only writes one prediction for each row")
    if cli.given.get("data.target") not in (schema.target.name, trained.get("target")):
        cli.refuse(["data.target"], f"the model predicts {schema.target.name!r}")
    if output:
        spare_inputs(output, [getattr(data, "path", None), *cli.checkpoint.files])
        _require_csv(Path(output))
    trainer = cli.make_trainer(logger=False)
    if trainer.world_size > 1:
        raise ValueError("zoo predict runs in one process. Add --trainer.devices 1 --trainer.num_nodes 1.")
    trainer.precision_plugin.convert_module(model).to(trainer.strategy.root_device)

    keep = _column_names(cli.config.keep or (), schema)
    unseen: Counter[str] = Counter()
    with _opened(output) as file, trainer.precision_plugin.forward_context():
        writer = PredictionWriter(file, model, keep)
        for rows, kept, unreadable in _chunks(data, schema, keep):
            unseen += unreadable
            x = schema.encoder.transform(rows, unseen)
            block = _BLOCK_CELLS // model.n_outputs  # the reader bounds a chunk by its features alone
            for start in range(0, len(x), block):
                writer.write(model.outputs_for(x[start : start + block]), kept.iloc[start : start + block])
    if counts := ", ".join(f"{name} ({count:,})" for name, count in (+unseen).most_common(20)):
        note = f"Cells with an unseen, rare or unreadable value: {printable(counts)}"
        print(note, file=sys.stdout if output else sys.stderr)
    if output:
        print(f"Wrote {writer.n_rows:,} prediction{'s' * (writer.n_rows != 1)} to {output}")


def _column_names(options: Iterable[str], schema: Schema) -> list[str]:
    """Commas part names, unless a training column has the whole for its name."""
    names = ([each] if each in schema.encoder.input_names else each.split(",") for each in options)
    return [*dict.fromkeys(chain.from_iterable(names))]


def _chunks(data: TabularDataModule, schema: Schema, keep: list[str]) -> Iterator[tuple[Any, Any, Any]]:
    if isinstance(data, TableDataModule) and data.path is not None:
        return read_rows(data.path, schema, keep, **data.file_options)
    return read_rows(pd.DataFrame(data.raw("all")[0]), schema, keep)


def _require_csv(output: Path) -> None:
    if output.suffix.lower() in _OTHER_FORMATS:
        raise ValueError(f"zoo predict writes CSV, not {output.suffix}. Try --output {output.stem}.csv.")


@contextmanager
def _opened(output: str | None) -> Iterator[BinaryIO]:
    if output is None:
        yield sys.stdout.buffer
        return
    with whole_file(output) as partial, partial.open("wb") as file:
        yield file
