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
from .columns import Column
from .encoder import Encoder, Feature
from .scaling import Scaling
from .schema import Schema
from .table import TableDataModule
from .tables import MemoryTable, Source
from .target import Target

if TYPE_CHECKING:
    from .reader import read_rows

__all__ = [
    "ArrayDataModule",
    "Batches",
    "BreastCancerDataModule",
    "Column",
    "DigitsDataModule",
    "Encoder",
    "Feature",
    "IrisDataModule",
    "MemoryTable",
    "Rows",
    "SatimageDataModule",
    "Scaling",
    "Schema",
    "SegmentDataModule",
    "Source",
    "TableDataModule",
    "TabularDataModule",
    "Target",
    "VehicleDataModule",
    "WineDataModule",
    "read_rows",
]


def __getattr__(name: str) -> Any:
    if name != "read_rows":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .reader import read_rows  # loads pandas and Arrow, which training on arrays does without

    return read_rows
