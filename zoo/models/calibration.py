"""Where a model keeps what it has measured of how far its own probabilities can be trusted."""

from typing import Any

import torch
from torch import Tensor, nn


class Calibration(nn.Module):
    """Holds `values`, whose meaning is the model's. They are empty until measured, and in the weights of 0.1.0."""

    optional_state = True
    values: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("values", torch.zeros(0))
        self.register_load_state_dict_pre_hook(_default_to_empty)  # type: ignore[no-untyped-call]

    @property
    def measured(self) -> bool:
        return self.values.numel() > 0


def _default_to_empty(calibration: Calibration, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    if f"{prefix}values" not in state_dict:
        calibration.values = state_dict[f"{prefix}values"] = calibration.values.new_zeros(0)
