"""What was understood of a table, in a few lines."""

from collections.abc import Mapping

from .encoding.columns import Column
from .encoding.schema import Schema
from .names import quote
from .report import DataReport, listed
from .source import Indices, Source


def summarise(
    schema: Schema, source: Source, indices: Mapping[str, Indices], split: list[str], report: DataReport
) -> list[str]:
    target, encoder = schema.target, schema.encoder
    train, val, test = (len(indices[split]) for split in ("train", "val", "test"))
    rows = f"Rows: {train + val + test:,} ({train:,} to train, {val:,} to validate, {test:,} to test)"
    if weightless := len(source.labels) - train - val - test - report.dropped["with no label"]:
        rows += f", and {weightless:,} of weight zero"
    task = f"Task: {target.task} of {target.name!r}, "
    if target.classes is None:
        task += f"mean {target.mean:.4g}, sd {target.scale:.4g}"
    else:
        task += f"{len(target.classes)} classes: {quote(target.classes, 8)}"
    groups = {
        "Numbers": [column.name for column in encoder.columns if column.kind == "number"],
        "Dates": [column.name for column in encoder.columns if column.kind == "date"],
        "Categories": [
            f"{each.name} ({len(each.categories)})" for each in encoder.columns if each.categories
        ],
        "Derived": [
            f"{each.name} ({', '.join(parts)})" for each in encoder.columns if (parts := _derived(each))
        ],
        "Missing cells filled and flagged": [
            column.name for column in encoder.columns if column.flag_missing
        ],
        "Not used": [
            f"{name} ({why})" for name, why in encoder.left_out.items() if name not in report.left_out
        ],
    }
    return [
        rows,
        task,
        *split,
        *(listed(title, names) for title, names in groups.items() if names),
        *report.lines(),
    ]


def _derived(column: Column) -> list[str]:
    return [*column.parts, *dict.fromkeys(f"effect of each {each.key}" for each in column.statistics)]
