"""`zoo show`"""

from zoo.cli.inspecting import checkpoint_parser, parse
from zoo.cli.messages import printable
from zoo.output import spare_inputs


def run(argv: list[str]) -> None:
    parser = checkpoint_parser("show")
    parser.add_argument(
        "--output", help="Write a report (.html), one picture (.png, .svg) or the text (.txt)."
    )
    parser.add_argument(
        "--picture",
        choices=("tree", "history", "regions"),
        help="Which picture. By default a soft tree's diagram, or another model's history.",
    )
    parser.add_argument(
        "--columns",
        nargs=2,
        metavar=("X", "Y"),
        help="The axes of the regions. By default the most important.",
    )
    parser.add_argument("--data.path", dest="data_path", help="The training file, if it has moved.")
    options = parse(parser, argv)
    if (options.picture or options.columns) and not options.output:
        raise ValueError("A picture needs a file: add --output picture.png.")

    from zoo.checkpoints import Checkpoint
    from zoo.inspection import Overview

    spare_inputs(options.output, [options.data_path, *Checkpoint(options.checkpoint).files])
    overview = Overview.load(options.checkpoint, options.data_path)
    if not options.output:
        print(overview)
        return
    overview.save(options.output, options.picture, options.columns)
    print(*overview.notes, printable(f"Wrote {options.output}"), sep="\n")
