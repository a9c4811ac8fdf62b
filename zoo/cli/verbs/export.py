"""`zoo export`"""

from zoo.cli.arguments import VerbParser
from zoo.cli.terminal import printable_lines
from zoo.output import spare_inputs


def run(argv: list[str]) -> None:
    parser = VerbParser("export")
    parser.add_argument(
        "--output", required=True, help="Any model as .onnx, or a soft tree's hard form as .json or .py."
    )
    parser.add_argument("--data.path", dest="data_path", help="The training file, if it has moved.")
    options = parser.parse_with_checkpoint(argv)

    from zoo.checkpoints import Checkpoint
    from zoo.inspection import Overview, export

    spare_inputs(options.output, [options.data_path, *Checkpoint(options.checkpoint).files])
    overview = Overview.load(options.checkpoint, options.data_path)
    sample = overview.sample("held out") or overview.sample("train")
    print(printable_lines(export(overview.model, options.output, *(sample or ()))))
