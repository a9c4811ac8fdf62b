"""Bounding work and memory: taking rows, or anything else, a block at a time, or only a sample of them.

A caller says how many cells (numbers) its widest temporary tensor holds for each item, and what a block must fit.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from zoo.datamodules import Rows
from zoo.models.precision import without_autocast

CACHE = 2**18
"""About the floats that fit a core's L2 cache, for work that passes over them many times."""

MEMORY = 2**22
"""The cells that a temporary tensor may take, where the only aim is to bound the memory."""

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


def mean_over_blocks(
    mean_loss: Callable[..., Tensor], rows: Rows, most_rows: int, parameters: Sequence[Tensor]
) -> Tensor:
    """`mean_loss(*rows)` by gradient accumulation over blocks, so that the memory does not grow with the rows.

    The rows must not interact. The gradient reaches `parameters` alone, and their hooks fire for each block too.
    """
    count = math.ceil(len(rows.x) / most_rows)
    blocks = zip(
        *([None] * count if each is None else each.tensor_split(count) for each in rows), strict=True
    )
    shares = (mean_loss(x, y, weight) * (len(x) / len(rows.x)) for x, y, weight in blocks)
    learning = [each for each in parameters if each.requires_grad]
    if not (torch.is_grad_enabled() and learning):
        return torch.stack([*shares]).sum()
    loss: Tensor = _EagerSum.apply(shares, *learning)  # type: ignore[no-untyped-call]
    return loss


class _EagerSum(torch.autograd.Function):
    """Takes each term's gradient at once, which frees its tensors before the next term is computed."""

    @staticmethod
    def forward(context: Any, terms: Iterator[Tensor], *parameters: Tensor) -> Tensor:
        values, context.gradients = [], [torch.zeros_like(each) for each in parameters]
        with torch.enable_grad():
            for term in terms:
                with without_autocast(term):
                    gradients = torch.autograd.grad(term, parameters, materialize_grads=True)
                for total, gradient in zip(context.gradients, gradients, strict=True):
                    total += gradient
                values.append(term.detach())
        return torch.stack(values).sum()

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(each * gradient.to(each) for each in context.gradients)
