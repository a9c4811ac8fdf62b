"""`zoo explain`"""

import argparse
import json
import re
from collections.abc import Iterator
from typing import Any

from zoo.cli.arguments import VerbParser, column_names
from zoo.cli.terminal import complain
from zoo.output import printable_lines

_FILE_OPTIONS = ("separator", "decimal", "encoding", "sheet", "header", "day_first")


def run(argv: list[str]) -> None:
    parser = VerbParser("explain")
    parser.add_argument("--data.path", dest="path", help="The file of rows. By default, the training data.")
    parser.add_argument(
        "--rows",
        type=_spans,
        help="Row numbers from 1, as in 3,10-12. By default all of --data.path, or else five held-out rows.",
    )
    parser.add_argument(
        "--background",
        help="A file of the rows to measure against. By default, rows made up to be like the training rows.",
    )
    parser.add_argument(
        "--label", help="The class to explain in every row. By default, each row's prediction."
    )
    parser.add_argument(
        "--freeze", action="append", default=[], help="Columns not to change: one, or several with commas."
    )
    parser.add_argument(
        "--toward", help="The label that a change must reach, or the number that it must cross."
    )
    parser.add_argument("--format", choices=("text", "json"), default="text")
    for name in _FILE_OPTIONS:
        kind = _truth if name in ("header", "day_first") else str
        parser.add_argument(f"--data.{name}", dest=name, type=kind, help="As for zoo fit.")
    options = parser.parse_with_checkpoint(argv)

    from zoo.checkpoints import Checkpoint
    from zoo.cli.explained_rows import background_sample, first_held_out, numbered_blocks
    from zoo.datamodules import DataReport, read_rows
    from zoo.inspection.explanations.contributions import Explainer
    from zoo.models.base import schema_of

    checkpoint = Checkpoint(options.checkpoint)
    schema, report = schema_of(checkpoint.model), DataReport()
    how = {name: getattr(options, name) for name in _FILE_OPTIONS}

    def read(path: str) -> Iterator[Any]:
        return (chunk.rows for chunk in read_rows(path, schema, report=report, **how))

    freeze = column_names(options.freeze, schema.encoder.input_names)
    background = background_sample(read(options.background)) if options.background else None
    if background is None and schema.profile is None:
        report.notes.append(
            "The checkpoint does not record how its rows were distributed, so the average is over rows made up from "
            "each column's range. Name real ones with --background."
        )
    explainer = Explainer(checkpoint.model, background, options.label, freeze, options.toward, report=report)
    if options.path:
        chunks, spans = read(options.path), options.rows
    else:
        data = checkpoint.checked_datamodule()
        chunks, spans = data.source.table.chunks(), options.rows or first_held_out(data)
    blocks = numbered_blocks(chunks, spans)
    as_json = options.format == "json"
    before, between, after = ("[\n", ",\n", "\n]") if as_json else ("", "\n\n", "")
    # Chosen rows are all found first, so that a wrong number prints nothing but its error.
    for numbers, rows in [*blocks] if spans else blocks:
        for number, each in zip(numbers, explainer.explain(rows), strict=True):
            text = json.dumps({"row": number, **each.to_dict()}) if as_json else f"Row {number}: {each}"
            print(before + printable_lines(text), end="")
            before = between
    print(after)
    complain("note", *report.lines())


def _spans(text: str) -> list[range]:
    matches = [re.fullmatch(r"([1-9]\d*)(?:-(\d+))?", part.strip()) for part in text.split(",")]
    spans = [range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0) for match in matches]
    if not all(spans):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of rows counted from 1, such as 3,10-12")
    return spans


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() == "true"
