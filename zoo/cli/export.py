"""`zoo export`"""

from zoo.cli.inspecting import checkpoint_parser, parse
from zoo.cli.messages import printable
from zoo.output import spare_inputs


def run(argv: list[str]) -> None:
    parser = checkpoint_parser("export")
    parser.add_argument(
        "--output", required=True, help="Any model as .onnx, or a soft tree's hard form as .json or .py."
    )
    parser.add_argument("--data.path", dest="data_path", help="The training file, if it has moved.")
    options = parse(parser, argv)

    from zoo.checkpoints import Checkpoint
    from zoo.inspection import Overview, export

    spare_inputs(options.output, [options.data_path, *Checkpoint(options.checkpoint).files])
    overview = Overview.load(options.checkpoint, options.data_path)
    sample = overview.sample("held out") or overview.sample("train")
    print(printable(str(export(overview.model, options.output, sample and sample[0]))))
