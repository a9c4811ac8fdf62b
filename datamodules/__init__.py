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
from .encoding.columns import UNSEEN, Column
from .encoding.encoder import Encoder
from .encoding.features import Feature
from .encoding.intervals import Intervals
from .encoding.scaling import Scaling
from .encoding.schema import Schema
from .encoding.target import Target, Task, as_labels, distinct, has_label
from .loading import read_rows
from .names import match_columns, plain, quote
from .reading.spelling import MISSING, NO_VALUE, category_key, local_clock, positions
from .report import DataReport, DataWarning
from .source import MemoryTable, Raw, Source, as_raw, take
from .splitting.copies import copy_groups
from .table import TableDataModule
from .weights import ClassWeight, checked_weights, effective_rows, sample_weights, sampled

__all__ = [
    "MISSING",
    "NO_VALUE",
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
    "Intervals",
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
    "category_key",
    "checked_weights",
    "copy_groups",
    "distinct",
    "effective_rows",
    "has_label",
    "local_clock",
    "match_columns",
    "plain",
    "positions",
    "quote",
    "read_rows",
    "sample_weights",
    "sampled",
    "take",
]
