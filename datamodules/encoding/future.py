"""How a model's answer goes on after the training dates, as its schema keeps it. `zoo.models.future` fits it.

The model itself sees any later date as the last training date, with its own weekday, hour and season. Its answer, a
number or each class's probability, is then moved by a forecast of what that leaves out:

    answer + shift + rate · (the answer's size)
    shift, rate = a level for the time of year + a slope · the damped time since the last training date

Each *entity*, such as a shop or a product in a shop, has its own levels and slopes.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

Key = tuple[int, float, int]
"""A column that names entities: its position in the encoder, its least value, and how many values are told apart."""

# The share of an answer that is kept however far a trend falls, since the losses for counts are infinite at 0.
_LEAST_SHARE = 0.01


@dataclass(frozen=True)
class Future:
    """Plain numbers that take a row's values and a model's means for it to a forecast.

    Attributes:
        time, keys: The column of dates, by its position in the encoder, and those that name a row's entity.
        first, last: The first and the last training day.
        origin, step: Time is counted in steps of so many days from that moment.
        most_steps: The damped time never exceeds this, so every trend levels off.
        zero: The mean that stands for 0, if no answer may be negative.
        least_size: Stands for any smaller size, so that a rate can move an answer of 0.
        shape, table: Float32 (entities, 1 + steps of a year, 2, outputs): the slope and then the levels, each for the
            shift and for the rate.
    """

    time: int
    keys: tuple[Key, ...]
    first: float
    last: float
    origin: float
    step: float
    most_steps: float
    zero: float | None
    least_size: float
    shape: tuple[int, ...]
    table: bytes

    def continued(self, means: Tensor, values: Tensor) -> Tensor:
        """The forecasts from `means` (rows, outputs), valid only where a row `is_later`. It exports to ONNX."""
        origin, step, _ = self._moments
        steps = torch.where(self.is_later(values), (values[:, self.time] - origin) / step, 0.0)
        start, period = entities(values, self.keys) * self.shape[1], self.shape[1] - 1
        slope, before, behind = (
            self._table.index_select(0, start + offset)
            for offset in (0, 1 + steps.long() % period, 1 + (steps.long() + 1) % period)
        )
        between, steps = (each.float()[:, None, None] for each in (steps - steps.floor(), steps))
        damped = self.most_steps * (1 - (-steps / self.most_steps).exp())
        shift, rate = (before + between * (behind - before) + slope * damped).unbind(1)
        moved = means + shift
        if self.zero is not None:
            size = (means - self.zero).clamp_min(0)
            moved = moved + rate.clamp_min(_LEAST_SHARE - 1) * size.clamp_min(self.least_size)
            moved = moved.maximum(self.zero + _LEAST_SHARE * size)
        return moved / moved.sum(1, keepdim=True) if self.shape[-1] > 1 else moved

    def is_later(self, values: Tensor) -> Tensor:
        return values[:, self.time] >= self._moments[2]

    def days_outside(self, values: Tensor) -> Tensor:
        """How far each row's date lies before or after the training dates. 0 within them, or if it is missing."""
        days = values[:, self.time].floor()
        return (days - self.last).maximum(self.first - days).nan_to_num(0.0).clamp_min(0)

    def __post_init__(self) -> None:
        # Fills the caches now, since tracing for an export would fill them with fake tensors.
        _ = self._table, self._moments

    @cached_property
    def _table(self) -> Tensor:
        return torch.from_numpy(np.frombuffer(self.table, "<f4").reshape(self.shape).copy()).flatten(0, 1)

    @cached_property
    def _moments(self) -> tuple[Tensor, ...]:
        """The origin, the step and the first later day, as tensors: an export would round plain numbers to float32."""
        return torch.from_numpy(np.array([self.origin, self.step, self.last + 1], np.float64)).unbind()


def entities(values: Tensor, keys: tuple[Key, ...]) -> Tensor:
    """Numbers each row's combination of the `keys`. Within a key, all rare, unseen and missing values count as one."""
    numbers = torch.zeros_like(values[:, 0])
    for at, least, count in keys:
        own = (values[:, at] - least).floor()
        numbers = numbers * (count + 1) + torch.where((own >= 0) & (own < count), own, float(count))
    return numbers.long()
