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
