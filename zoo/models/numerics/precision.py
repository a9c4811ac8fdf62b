"""The limits of floating point, and what must stay in full precision when the Trainer runs in half."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

NEGLIGIBLE = 0.01
"""A share that hardly moves a fit, such as that of a row which barely reaches a gate."""
ROUNDING = 1e-6
"""The least share of a number that float32 still tells from its rounding errors."""
TINY = 1e-12
"""Keeps a quotient or a logarithm finite, and is too small to change any other."""

UNDERFLOW = 1e-30
"""The same where any scale is possible, as for a squared gradient. It is near the least that float32 holds."""
CERTAIN_LOGIT = 20.0
"""Sends a row one way at a gate, while float32 still holds the probability of the other."""


def at_least_float32(tensor: Tensor) -> Tensor:
    """Half precision is too coarse for log-probabilities."""
    return tensor.float() if tensor.element_size() < 4 else tensor


def without_autocast(like: Tensor) -> AbstractContextManager[object]:
    """Within `with`, mixed precision is off on the device of `like`."""
    is_on = not like.is_meta and torch.is_autocast_enabled(like.device.type)
    return torch.autocast(like.device.type, enabled=False) if is_on else nullcontext()


def exact_product(left: Tensor, right: Tensor) -> Tensor:
    """A matrix product that mixed precision leaves alone."""
    with without_autocast(left):
        return left @ right


def exact_affine(bias: Tensor, weight: Tensor, columns: Tensor) -> Tensor:
    """bias + weight @ columns, for matrices or batches of them, which mixed precision leaves alone.

    The models' first and last layers use it. Half precision would blur the small difference between two columns,
    and round a predicted number to two or three digits.
    """
    with without_autocast(weight):
        return (torch.addmm if weight.ndim == 2 else torch.baddbmm)(bias, weight, columns.to(weight))
