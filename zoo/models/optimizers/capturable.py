"""The base of our optimizers, which lets a GPU record a whole step once and replay it, as a CUDA graph.

A recording keeps every Python number as it was. So on a GPU the numbers that change, such as the learning rate and the
count of steps, live in tensors there. On a CPU they stay Python numbers, which are faster.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Number = float | Tensor

MOMENTUM, SQUARE_MEMORY = 0.8, 0.99
"""Adam's β₁ and β₂. They are lower than the usual 0.9 and 0.999, since a round has only some dozens of steps."""


class Capturable(torch.optim.Optimizer, ABC):
    """A subclass says which `numbers` of a group change, and how to `update` one weight."""

    @abstractmethod
    def numbers(self, group: dict[str, Any]) -> tuple[float, ...]: ...

    @abstractmethod
    def update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any], *numbers: Number) -> None: ...

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group, numbers in zip(self.param_groups, self.send_numbers(), strict=True):
                for weight in (each for each in group["params"] if each.grad is not None):
                    self.update(weight, weight.grad, group, *numbers)
        return loss

    def send_numbers(self) -> list[Sequence[Number]]:
        """Each group's numbers. Those that have changed are written to the device, which is best done before a step."""
        sent: dict[tuple[int, int, torch.device], tuple[float | None, Tensor]] = vars(self).setdefault(
            "_sent", {}
        )

        def on_device(value: float, *key: Any) -> Tensor:
            last, tensor = sent.get(key) or (None, torch.empty((), dtype=torch.float32, device=key[-1]))
            sent[key] = value, tensor if value == last else tensor.fill_(value)
            return tensor

        found: list[Sequence[Number]] = []
        for at, group in enumerate(self.param_groups):
            values, devices = (
                self.numbers(group),
                [each.device for each in group["params"][:1] if not each.is_cpu],
            )
            found.append(
                [on_device(each, at, place, *devices) for place, each in enumerate(values)]
                if devices
                else values
            )
        return found


def count_step(state: dict[str, Any], weight: Tensor) -> Number:
    """Adds one to the state's "steps", and gives one step's share of them."""
    if not (weight.is_cpu or isinstance(state["steps"], Tensor)):
        state["steps"] = torch.full((), state["steps"], dtype=torch.float32, device=weight.device)
    state["steps"] += 1
    steps: Number = state["steps"]
    return steps.reciprocal() if isinstance(steps, Tensor) else 1 / steps


def blend_in(mean: Tensor, value: Tensor, share: Number, memory: float) -> Tensor:
    """Updates a running mean in place. Until there are enough steps to forget, it is a plain mean."""
    if isinstance(share, Tensor):
        return mean.lerp_(value, share.clamp_min(1 - memory).to(mean.dtype))
    return mean.lerp_(value, max(share, 1 - memory))


def descend(weight: Tensor, move: Tensor, rate: Number) -> None:
    if isinstance(rate, Tensor):
        weight.addcmul_(move, rate, value=-1)
    else:
        weight.sub_(move, alpha=rate)
