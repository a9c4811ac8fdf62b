"""A DataModule for rows that are already in memory."""

from typing import Any

from .base import TabularDataModule
from .encoding.target import as_labels, declares_classes
from .source import MemoryTable, Source, as_raw
from .weights import checked_weights


class ArrayDataModule(TabularDataModule):
    """Arrays or frames. They never enter a checkpoint.

    Args:
        X: An array or a DataFrame, (rows, columns).
        y: Labels of any type, or numbers, (rows,).
        sample_weight: A weight for each row, (rows,).
        options: Those of ``TabularDataModule``.

    Example:
        >>> data = ArrayDataModule([[n, n % 3] for n in range(50)], ["low"] * 25 + ["high"] * 25)
        >>> data.setup()
        >>> data.train_rows.x.shape, data.classes
        (torch.Size([36, 2]), ['high', 'low'])
    """

    unsaved = ("X", "y", "sample_weight")

    def __init__(self, X: Any, y: Any, sample_weight: Any = None, **options: Any) -> None:
        super().__init__(**options)
        self.X, self.y, self.sample_weight = X, y, sample_weight

    def load(self) -> Source:
        rows, labels, weights = as_raw(self.X), as_labels(self.y), self.sample_weight
        if len(rows) != len(labels):
            raise ValueError(f"X has {len(rows)} rows, but y has {len(labels)} labels.")
        if weights is not None:
            weights = checked_weights(weights, len(rows), "sample_weight")
        name = str(getattr(self.y, "name", None) or "target")
        return Source(MemoryTable(rows), labels, name, weights, categorical_labels=declares_classes(self.y))
