"""A DataModule for rows that are already in memory."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from .base import TabularDataModule
from .encoding.target import as_labels, declares_classes
from .names import match_columns
from .source import MemoryTable, Raw, Source, as_raw, column_names
from .splitting.splitter import group_numbers
from .weights import sample_weights


class ArrayDataModule(TabularDataModule):
    """Arrays or frames. They never enter a checkpoint.

    Args:
        X: An array or a DataFrame, (rows, columns).
        y: Labels of any type, or numbers, (rows,).
        sample_weight: A weight for each row, (rows,).
        groups: A value for each row, (rows,). Rows that share one stay in the same split.
        validation: `(X, y)` of other rows with the same columns, in place of `val_fraction`.
        options: Those of `TabularDataModule`.

    Example:
        >>> data = ArrayDataModule([[n, n % 3] for n in range(50)], ["low"] * 25 + ["high"] * 25)
        >>> data.setup()
        >>> data.train_rows.x.shape, data.classes
        (torch.Size([36, 2]), ['high', 'low'])
    """

    unsaved = ("X", "y", "sample_weight", "groups", "validation")

    def __init__(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        validation: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.X, self.y, self.sample_weight = X, y, sample_weight
        self.groups, self.validation = groups, validation

    def load(self) -> Source:
        rows, labels = as_raw(self.X), as_labels(self.y)
        if len(rows) != len(labels):
            raise ValueError(f"X has {len(rows)} rows, but y has {len(labels)} labels.")
        weights = sample_weights(self.sample_weight, len(rows))
        name = str(getattr(self.y, "name", None) or "target")
        groups = None if self.groups is None else group_numbers(self.groups)
        if groups is not None and len(groups) != len(rows):
            raise ValueError(f"X has {len(rows)} rows, but groups has {len(groups)} values.")
        source = Source(
            MemoryTable(rows),
            labels,
            name,
            weights,
            categorical_labels=declares_classes(self.y),
            groups=groups,
        )
        return source if self.validation is None else _with_validation(source, rows, *self.validation)


def _with_validation(source: Source, rows: Raw, X: Any, y: Any) -> Source:
    more, labels = as_raw(X), as_labels(y)
    if len(more) != len(labels):
        raise ValueError(f"The validation set has {len(more)} rows, but {len(labels)} labels.")
    if isinstance(rows, np.ndarray) or isinstance(more, np.ndarray):
        if more.shape[1] != rows.shape[1]:
            raise ValueError(f"The validation set has {more.shape[1]} columns, but X has {rows.shape[1]}.")
        where = list(range(rows.shape[1]))
    else:
        where = match_columns(column_names(rows), column_names(more), "The validation set")
    if isinstance(rows, np.ndarray):
        joined: Raw = np.concatenate([rows, np.asarray(more)])
    else:
        joined = pd.concat([rows, pd.DataFrame(more).iloc[:, where].set_axis(rows.columns, axis=1)])
        declared = [name for name, kind in rows.dtypes.items() if isinstance(kind, pd.CategoricalDtype)]
        joined = joined.astype(dict.fromkeys(declared, "category"))
    return replace(
        source,
        table=MemoryTable(joined),
        labels=np.concatenate(
            [source.labels, labels], dtype=None if source.labels.dtype.kind == labels.dtype.kind else object
        ),
        weights=None if source.weights is None else np.append(source.weights, np.ones(len(more))),
        groups=None if source.groups is None else np.append(source.groups, np.full(len(more), -1)),
        given={"val": np.arange(len(rows), len(joined))},
    )
