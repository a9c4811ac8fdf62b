"""`zoo explain`"""

import argparse
import json
import re
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from zoo.cli.arguments import VerbParser, column_names
from zoo.cli.terminal import complain, printable_lines

if TYPE_CHECKING:
    from zoo.checkpoints import Checkpoint
    from zoo.datamodules import DataReport

_FILE_OPTIONS = {
    "separator": str,
    "decimal": str,
    "encoding": str,
    "sheet": str,
    "header": bool,
    "day_first": bool,
}
_DEFAULT_ROWS = 5
_BLOCK_ROWS = 2048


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
    for name, kind in _FILE_OPTIONS.items():
        parser.add_argument(
            f"--data.{name}", dest=name, type=_truth if kind is bool else kind, help="As for zoo fit."
        )
    options = parser.parse_with_checkpoint(argv)

    from zoo.checkpoints import Checkpoint
    from zoo.datamodules import DataReport
    from zoo.inspection.explanations.contributions import Explainer
    from zoo.models.base import schema_of

    checkpoint = Checkpoint(options.checkpoint)
    schema, report = schema_of(checkpoint.model), DataReport()
    freeze = column_names(options.freeze, schema.encoder.input_names)
    background = (
        _sampled(_read(options.background, checkpoint, options, report)) if options.background else None
    )
    if background is None and schema.profile is None:
        report.notes.append(
            "The checkpoint does not record how its rows were distributed, so the average is over rows made up from "
            "each column's range. Name real ones with --background."
        )
    explainer = Explainer(checkpoint.model, background, options.label, freeze, options.toward, True, report)
    before = "[\n" if options.format == "json" else ""
    for numbers, rows in _chosen(*_source(checkpoint, options, report)):
        explanations = explainer.explain(rows)
        for number, each in zip(numbers, explanations, strict=True):
            if options.format == "json":
                sys.stdout.write(before + json.dumps({"row": number, **each.to_dict()}))
            else:
                sys.stdout.write(f"{before}Row {number}: {printable_lines(each)}")
            before = ",\n" if options.format == "json" else "\n\n"
    print("\n]" if options.format == "json" else "")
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


def _source(
    checkpoint: "Checkpoint", options: argparse.Namespace, report: "DataReport"
) -> tuple[Iterable[Any], list[range] | None]:
    """Chunks of raw rows, and the numbers of those to explain."""
    from zoo.inspection.overview import training_data

    if options.path:
        return _read(options.path, checkpoint, options, report), options.rows
    data = training_data(checkpoint)
    held_out = next(data.indices[split] for split in ("test", "val", "train") if len(data.indices[split]))
    default = [range(at + 1, at + 2) for at in held_out[:_DEFAULT_ROWS]]
    return data.source.table.chunks(), options.rows or default


def _read(
    path: str, checkpoint: "Checkpoint", options: argparse.Namespace, report: "DataReport"
) -> Iterator[Any]:
    from zoo.datamodules import read_rows
    from zoo.models.base import schema_of

    how = {name: getattr(options, name) for name in _FILE_OPTIONS}
    return (chunk.rows for chunk in read_rows(path, schema_of(checkpoint.model), report=report, **how))


def _sampled(chunks: Iterable[Any]) -> Any:
    """A fair sample of a file too long to hold: each row draws a random key, and the lowest keys stay."""
    import numpy as np
    import pandas as pd

    from zoo.inspection.explanations.contributions import MOST_BACKGROUND_ROWS

    rng = np.random.default_rng(0)
    kept: list[pd.DataFrame] = []
    for chunk in chunks:
        rows = pd.concat([*kept, chunk.set_axis(rng.random(len(chunk)))])
        kept = [rows.iloc[np.sort(rows.index.argsort()[:MOST_BACKGROUND_ROWS])]]
    return kept[0]


def _chosen(chunks: Iterable[Any], spans: list[range] | None) -> Iterable[tuple[list[int], Any]]:
    """Blocks of rows, with their numbers. Chosen rows are all found first, so a wrong number prints nothing."""
    import numpy as np

    from zoo.datamodules import take

    def blocks() -> Iterator[tuple[list[int], Any]]:
        seen, last = 0, max(span[-1] for span in spans) if spans else np.inf
        for chunk in chunks:
            numbers = seen + 1 + np.arange(len(chunk))
            if spans:
                numbers = numbers[np.any([(span[0] <= numbers) & (numbers <= span[-1]) for span in spans], 0)]
            for start in range(0, len(numbers), _BLOCK_ROWS):
                block = numbers[start : start + _BLOCK_ROWS]
                yield block.tolist(), take(chunk, block - seen - 1)
            if (seen := seen + len(chunk)) >= last:
                return
        if spans:
            raise ValueError(f"There is no row {last}: the data has {seen:,}.")

    return [*blocks()] if spans else blocks()
