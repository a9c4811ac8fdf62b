"""What was understood of a table, in a few lines."""

from collections.abc import Iterable, Mapping

from .names import quote
from .schema import Schema
from .tables import Indices, Source


def summarise(
    schema: Schema, source: Source, indices: Mapping[str, Indices], unseen: Mapping[str, int]
) -> list[str]:
    target, encoder = schema.target, schema.encoder
    train, val, test = (len(indices[split]) for split in ("train", "val", "test"))
    rows = f"Rows: {train + val + test:,} ({train:,} to train, {val:,} to validate, {test:,} to test)"
    if dropped := len(source.labels) - train - val - test:
        rows += f"; {dropped:,} more dropped for having no label{'' if source.weights is None else ' or no weight'}"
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
        "Missing cells filled and flagged": [
            column.name for column in encoder.columns if column.flag_missing
        ],
        "Left out": [f"{name} ({reason})" for name, reason in encoder.left_out.items()],
        "Cells with a rare, unseen or unreadable value": [
            f"{name} ({count:,})" for name, count in unseen.items()
        ],
    }
    return [
        rows,
        task,
        *(f"{title}: {_listed(names)}" for title, names in groups.items() if names),
        *source.notes,
    ]


def _listed(names: Iterable[str], width: int = 300) -> str:
    names, shown = list(names), 1
    while shown < len(names) and len(", ".join(names[: shown + 1])) <= width:
        shown += 1
    return ", ".join(names[:shown]) + (f" and {len(names) - shown:,} more" if shown < len(names) else "")
