"""Layers that may start with no inputs or no outputs, until the data gives their sizes."""

import torch
from torch import nn

from zoo.callbacks.edits import assign


def uniform_linear(n_inputs: int, n_outputs: int, bound: float) -> nn.Linear:
    """A Linear with weights uniform in ±`bound` and zero biases."""
    layer = nn.Linear(1, 1, device="meta").to_empty(device=torch.get_default_device())
    assign(layer, "weight", torch.empty(n_outputs, n_inputs).uniform_(-bound, bound))
    assign(layer, "bias", torch.zeros(n_outputs))
    return layer
