"""Rows in, tensors out."""

from typing import TYPE_CHECKING, Any

from .arrays import ArrayDataModule
from .base import TabularDataModule
from .batches import Batches, Rows
from .builtin import (
    BreastCancerDataModule,
    DigitsDataModule,
    IrisDataModule,
    SatimageDataModule,
    SegmentDataModule,
    VehicleDataModule,
    WineDataModule,
)
from .columns import UNSEEN, Column
from .encoder import Encoder, Feature
from .names import MISSING, match_columns, plain, positions, quote
from .report import DataReport, DataWarning
from .scaling import Scaling
from .schema import Schema
from .table import TableDataModule
from .tables import MemoryTable, Raw, Source, as_raw, is_numeric_array, take
from .target import Target, Task, as_labels, distinct, has_label
from .weights import ClassWeight, checked_weights

if TYPE_CHECKING:
    from .reader import read_rows

__all__ = [
    "MISSING",
    "UNSEEN",
    "ArrayDataModule",
    "Batches",
    "BreastCancerDataModule",
    "ClassWeight",
    "Column",
    "DataReport",
    "DataWarning",
    "DigitsDataModule",
    "Encoder",
    "Feature",
    "IrisDataModule",
    "MemoryTable",
    "Raw",
    "Rows",
    "SatimageDataModule",
    "Scaling",
    "Schema",
    "SegmentDataModule",
    "Source",
    "TableDataModule",
    "TabularDataModule",
    "Target",
    "Task",
    "VehicleDataModule",
    "WineDataModule",
    "as_labels",
    "as_raw",
    "checked_weights",
    "distinct",
    "has_label",
    "is_numeric_array",
    "match_columns",
    "plain",
    "positions",
    "quote",
    "read_rows",
    "take",
]


def __getattr__(name: str) -> Any:
    if name != "read_rows":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .reader import read_rows  # loads pandas and Arrow, which training on arrays does without

    return read_rows
