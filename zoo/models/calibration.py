"""Where a model keeps what it has measured of how far its own probabilities can be trusted."""

import torch
from torch import Tensor, nn


class Calibration(nn.Module):
    """Holds `values`, whose meaning is the model's. They are empty until measured."""

    values: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("values", torch.zeros(0))

    @property
    def measured(self) -> bool:
        return self.values.numel() > 0
