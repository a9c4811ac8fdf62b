"""`zoo export`"""

from typing import Any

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

    from zoo.datamodules import TableDataModule
    from zoo.inspection import Overview, export
    from zoo.inspection.exports.sample import Sample

    overview = Overview.load(options.checkpoint, options.data_path)
    spare_inputs(options.output, overview.inputs)
    rows: Any
    rows, labels, weights = overview.sample("held out") or overview.sample("train") or [None] * 3
    if rows is not None and isinstance(overview.data, TableDataModule):
        rows = Sample.of(overview.schema.encoder, rows)
        rows.restore_cells(overview.schema, overview.data)
    written = export(overview.model, options.output, rows, labels, weights, coverage=options.interval)
    print(printable_lines(written))
