"""The learning curve as the training steps themselves give it, which costs no extra pass."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MOST_PENDING = 256  # losses wait on their device, so that the host need not wait for each


class Estimate(NamedTuple):
    mean: float
    standard_error: float


class StepLosses:
    """Averages the losses of the batches between two growth steps.

    The noise is estimated from the differences of successive losses, so that a trend does not count as noise.

    Attributes:
        last: The mean up to the last `close`, or None if there were fewer than two losses.
    """

    def __init__(self) -> None:
        self.last: Estimate | None = None
        self._pending: list[Tensor] = []
        self._count, self._sum, self._squares, self._previous = 0.0, 0.0, 0.0, 0.0

    def add(self, outputs: Any) -> None:
        """`outputs` are those that Lightning hands to `on_train_batch_end`."""
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor) and loss.numel() == 1:
            self._pending.append(loss.detach().reshape(()))
        if len(self._pending) >= _MOST_PENDING:
            self._fold()

    def close(self) -> None:
        self._fold()
        count, self.last = self._count, None
        if count > 1:
            self.last = Estimate(self._sum / count, math.sqrt(self._squares / (2 * (count - 1)) / count))
        self._count = self._sum = self._squares = 0.0

    def _fold(self) -> None:
        losses, self._pending = torch.stack(self._pending).tolist() if self._pending else [], []
        for loss in filter(math.isfinite, losses):
            self._squares += (loss - self._previous) ** 2 if self._count else 0.0
            self._count, self._sum, self._previous = self._count + 1, self._sum + loss, loss

    def state_dict(self) -> list[float]:
        self._fold()
        return [self._count, self._sum, self._squares, self._previous]

    def load_state_dict(self, state: list[float]) -> None:
        self._pending = []
        self._count, self._sum, self._squares, self._previous = state
