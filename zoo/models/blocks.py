"""A batch's mean loss, taken a block of rows at a time, so that a step's memory does not grow with its batch."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from zoo.datamodules import Rows


def mean_over_blocks(
    mean_loss: Callable[..., Tensor], rows: Rows, most_rows: int, parameters: Sequence[Tensor]
) -> Tensor:
    """`mean_loss(*rows)`, for a loss in which the rows do not interact. Its gradient reaches `parameters` alone."""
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
                with torch.autocast(term.device.type, enabled=False):
                    gradients = torch.autograd.grad(term, parameters, materialize_grads=True)
                for total, gradient in zip(context.gradients, gradients, strict=True):
                    total += gradient
                values.append(term.detach())
        return torch.stack(values).sum()

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(each * gradient.to(each) for each in context.gradients)
