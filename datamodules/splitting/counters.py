"""Columns that count the rows. In a table that was sorted by class they give the class away, and new rows will not."""

from typing import Any

import numpy as np

from ..encoding.columns import NumberColumn
from ..encoding.encoder import Encoder
from ..report import DataReport
from ..source import Indices

COUNTER = "counts the rows"

_FEWEST_ROWS = 30  # in a smaller table, a real measurement could pass for a counter
_LEAST_DENSITY = 0.5  # the share of the numbers in its range that occur, since rows may have been deleted
_MOST_CHANGES = 0.1  # the classes are sorted if they change this much less often than in a random order


def row_counters(encoder: Encoder, sample: Any, classes: Indices, n_rows: int) -> list[str]:
    """The columns that give each row its own whole number, with few gaps, and by which the classes are sorted.

    Args:
        sample, classes: Training rows and their classes, in any order.
        n_rows: The rows of the whole table.
    """
    dense = tuple(
        each
        for each in encoder.columns
        if type(each) is NumberColumn
        and each.whole
        and not each.flag_missing
        and max(_FEWEST_ROWS, len(classes)) <= each.maximum - each.minimum + 1 <= n_rows / _LEAST_DENSITY
    )
    if not dense:
        return []
    values = Encoder(encoder.input_names, dense, {}).values(sample, DataReport()).numpy()
    counts = np.bincount(classes)
    by_chance = len(classes) - counts @ counts / len(classes)
    most = max(_MOST_CHANGES * by_chance, np.count_nonzero(counts) - 1)
    return [
        column.name
        for column, own in zip(dense, values.T, strict=True)
        if len(np.unique(own)) == len(own) and np.count_nonzero(np.diff(classes[own.argsort()])) <= most
    ]
