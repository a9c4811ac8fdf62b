"""Bounding work and memory: taking rows, or anything else, a block at a time, or only a sample of them.

A caller says how many cells (numbers) its widest temporary tensor holds for each item, and what a block must fit.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

CACHE = 2**18
"""About the floats that fit a core's L2 cache, for work that passes over them many times."""

MEMORY = 2**22
"""The cells that a temporary tensor may take, where the only aim is to bound the memory."""

GPU_MEMORY = 16 * MEMORY
"""The same on a GPU, where a block's arithmetic should take longer than the host's calls."""
LEAST_BATCH, MOST_CPU_BATCH, MOST_GPU_BATCH = 256, 4096, 32_768
"""The rows to take at once. With fewer, a call is mostly overhead, and with more, a row gets no cheaper."""
MOST_DENSE = 256
"""The side of the largest matrix that is cheap to invert or decompose, at a cost of its cube."""
MOST_PARTS = 2**16
"""The units or leaves that a model may start with, so that an absurd option cannot exhaust the memory."""
SMALL_SAMPLE, LARGE_SAMPLE = 2048, 65_536
"""The rows that show a mean or a covariance well enough, and the most on which anything is measured."""


def evenly_spaced(x: Tensor, most_rows: int) -> Tensor:
    """At most so many rows, from all over `x`."""
    return x[:: math.ceil(len(x) / most_rows)]


def block_size(cells_each: int, budget: int = MEMORY) -> int:
    return max(1, budget // max(1, cells_each))


def block_slices(count: int, cells_each: int) -> list[slice]:
    """Slices that cover `count` items. There is always at least one."""
    size = block_size(cells_each)
    return [slice(start, start + size) for start in range(0, max(1, count), size)]


def blocks(x: Tensor, cells_each: int, budget: int = MEMORY) -> Sequence[Tensor]:
    """`x` in pieces along its first dimension. An exported graph takes its batch whole."""
    size = block_size(cells_each, budget)
    return [x] if torch.compiler.is_exporting() or x.shape[0] <= size else x.split(size)
