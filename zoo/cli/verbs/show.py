"""`zoo show`"""

from zoo.cli.arguments import VerbParser
from zoo.cli.terminal import say
from zoo.output import printable_lines


def run(argv: list[str]) -> None:
    parser = VerbParser("show")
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
    options = parser.parse_with_checkpoint(argv)
    if (options.picture or options.columns) and not options.output:
        raise ValueError("A picture needs a file: add --output picture.png.")

    from zoo.inspection import Overview

    overview = Overview.load(options.checkpoint, options.data_path)
    if not options.output:
        print(printable_lines(overview))
        return
    overview.save(options.output, options.picture, options.columns)
    say(*overview.notes, f"Wrote {options.output}")
