"""A short run of Adam on a few tensors, with which a search tries out a candidate part."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from zoo.models.optimizers.capturable import MOMENTUM, SQUARE_MEMORY

_WARM_UP_STEPS = 3  # Adam's first steps are all of full length, however small the gradient


@torch.enable_grad()
def minimise(
    tensors: Iterable[Tensor], loss_at: Callable[[int], Tensor], steps: int, lr: float, decay: float = 0.0
) -> None:
    """A short run of Adam on a candidate part's `tensors`, in place. The rate falls to zero over the second half."""
    parameters = [each.requires_grad_() for each in tensors]
    optimizer = torch.optim.Adam(parameters, lr, (MOMENTUM, SQUARE_MEMORY), weight_decay=decay, fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = lr * min(1, (step + 1) / _WARM_UP_STEPS, 2 * (1 - step / steps))
        gradients = torch.autograd.grad(loss_at(step), parameters)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.contiguous()
        optimizer.step()
    for parameter in parameters:
        parameter.requires_grad_(False).grad = None
