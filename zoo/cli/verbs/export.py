"""`zoo export`"""

from pathlib import Path

from zoo.cli.arguments import VerbParser
from zoo.output import printable_lines, spare_inputs


def run(argv: list[str]) -> None:
    parser = VerbParser("export")
    parser.add_argument(
        "--output", required=True, help="Any model as .onnx, or a soft tree's hard form as .json or .py."
    )
    parser.add_argument(
        "--interval", type=float, help="The coverage of an ONNX file's intervals. Default: 0.9."
    )
    parser.add_argument("--data.path", dest="data_path", help="The training file, if it has moved.")
    options = parser.parse_with_checkpoint(argv)

    from zoo.checkpoints import Checkpoint
    from zoo.datamodules import TableDataModule
    from zoo.inspection import Overview
    from zoo.inspection.exports.sample import Sample
    from zoo.inspection.exports.writing import export_sampled

    spare_inputs(options.output, [options.data_path, *Checkpoint(options.checkpoint).files])
    overview, sample = Overview.load(options.checkpoint, options.data_path), None
    rows, labels, weights = overview.sample("held out") or overview.sample("train") or [None] * 3
    if rows is not None:
        sample = Sample.of(overview.schema.encoder, rows)
        if isinstance(overview.data, TableDataModule):
            sample.restore_cells(overview.schema, overview.data)
    written = export_sampled(overview.model, Path(options.output), sample, labels, weights, options.interval)
    print(printable_lines(written))
