"""What was understood of a table, in a few lines."""

from collections.abc import Mapping

from .encoding.columns import COLUMN_KINDS
from .encoding.features import DerivedFeature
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
    groups: dict[str, list[str]] = {kind.heading: [] for kind in COLUMN_KINDS.values()}
    for column in encoder.columns:
        groups[column.heading].append(
            f"{column.name} ({len(column.categories)})" if column.categories else column.name
        )
    derived: dict[str, dict[str, None]] = {}
    for feature in encoder.features:
        if isinstance(feature, DerivedFeature):
            derived.setdefault(feature.column_name, {})[feature.summary] = None
    groups |= {
        "Derived": [f"{name} ({', '.join(parts)})" for name, parts in derived.items()],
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
