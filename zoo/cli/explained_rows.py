"""The rows that `zoo explain` reads: those to explain, and the background to measure them against."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from zoo.datamodules import TabularDataModule, take
from zoo.inspection.explanations.contributions import MOST_BACKGROUND_ROWS

_DEFAULT_ROWS = 5  # about a screenful
_BLOCK_ROWS = 2048  # explained at once, which bounds the memory


def first_held_out(data: TabularDataModule) -> list[range]:
    """The numbers, counted from 1, of the rows that are explained by default."""
    held_out = next(data.indices[split] for split in ("test", "val", "train") if len(data.indices[split]))
    return [range(at + 1, at + 2) for at in held_out[:_DEFAULT_ROWS]]


def background_sample(chunks: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """A reservoir sample of a file too long to hold: each row draws a random key, and the lowest keys stay."""
    rng = np.random.default_rng(0)
    kept: list[pd.DataFrame] = []
    for chunk in chunks:
        rows = pd.concat([*kept, chunk.set_axis(rng.random(len(chunk)))])
        kept = [rows.iloc[np.sort(rows.index.argsort()[:MOST_BACKGROUND_ROWS])]]
    return kept[0]


def numbered_blocks(chunks: Iterable[Any], spans: list[range] | None) -> Iterator[tuple[list[int], Any]]:
    """Blocks of the rows whose numbers are in `spans`, or of all rows, each with its rows' numbers."""
    seen, last = 0, max(span[-1] for span in spans) if spans else np.inf
    for chunk in chunks:
        numbers = seen + 1 + np.arange(len(chunk))
        if spans:
            numbers = numbers[np.any([(span[0] <= numbers) & (numbers <= span[-1]) for span in spans], 0)]
        for start in range(0, len(numbers), _BLOCK_ROWS):
            block = numbers[start : start + _BLOCK_ROWS]
            yield block.tolist(), take(chunk, block - seen - 1)
        if (seen := seen + len(chunk)) >= last:
            return
    if spans:
        raise ValueError(f"There is no row {last}: the data has {seen:,}.")
