"""Rows in, tensors out."""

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
from .tables import MemoryTable, Source
from .target import Target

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
    "TabularDataModule",
    "Target",
    "VehicleDataModule",
    "WineDataModule",
]
