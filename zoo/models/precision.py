"""What must stay in full precision when the Trainer runs in half."""

import torch
from torch import Tensor


def at_least_float32(tensor: Tensor) -> Tensor:
    """Half precision is too coarse for log-probabilities."""
    return tensor.float() if tensor.element_size() < 4 else tensor


def exact_product(left: Tensor, right: Tensor) -> Tensor:
    """A matrix product that mixed precision leaves alone."""
    if left.is_meta or not torch.is_autocast_enabled(left.device.type):
        return left @ right
    with torch.autocast(left.device.type, enabled=False):
        return left @ right


def exact_affine(bias: Tensor, weight: Tensor, columns: Tensor) -> Tensor:
    """bias + weight @ columns, for matrices or batches of them, which mixed precision leaves alone.

    The models' first and last layers use it. Half precision would blur the small difference between two columns,
    and round a predicted number to two or three digits.
    """
    affine = torch.addmm if weight.ndim == 2 else torch.baddbmm
    if weight.is_meta or not torch.is_autocast_enabled(weight.device.type):
        return affine(bias, weight, columns)
    with torch.autocast(weight.device.type, enabled=False):
        return affine(bias, weight, columns.to(weight))
