"""`zoo export`"""

from zoo.cli.inspecting import checkpoint_parser, parse
from zoo.cli.messages import printable


def run(argv: list[str]) -> None:
    parser = checkpoint_parser("export")
    parser.add_argument(
        "--output", required=True, help="Any model as .onnx, or a soft tree's hard form as .json or .py."
    )
    parser.add_argument("--data.path", dest="data_path", help="The training file, if it has moved.")
    options = parse(parser, argv)

    from zoo.inspection import Overview, export

    overview = Overview.load(options.checkpoint, options.data_path)
    sample = overview.sample("held out") or overview.sample("train")
    print(printable(str(export(overview.model, options.output, sample and sample[0]))))
