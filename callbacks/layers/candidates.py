"""New hidden units for the rules that put no price on them: random, or fitted to the residual."""

import torch
from torch import Tensor

from .layout import Activation

_CANDIDATES = 4
_STEPS = 40
_LEARNING_RATE = 0.05
_RANDOM_SD = 0.1


def random_units(inputs: Tensor, n_outputs: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Incoming weights (count, in), biases (count,) and outgoing weights (out, count), all small and random."""
    weight, bias, outgoing = (
        inputs.new_empty(shape).normal_(0, _RANDOM_SD)
        for shape in [(count, inputs.shape[1]), (count,), (n_outputs, count)]
    )
    return weight, bias, outgoing


@torch.enable_grad()
def residual_unit(
    inputs: Tensor, residual: Tensor, activation: Activation, biased: bool
) -> tuple[Tensor, Tensor]:
    """The best of several candidates trained side by side to correlate with the residual (Fahlman and Lebiere).

    Takes `inputs` (rows, in) and `residual` (rows, out); returns weights (1, in) and bias (1,).
    """
    residual = residual - residual.mean(0)
    weight = inputs.new_empty(_CANDIDATES, inputs.shape[1]).normal_(0, _RANDOM_SD).requires_grad_()
    bias = inputs.new_zeros(_CANDIDATES).requires_grad_(biased)

    def correlation() -> Tensor:
        values = activation(torch.addmm(bias, inputs, weight.T))
        values = values - values.mean(0)
        return (residual.T @ values).abs().sum(0) / (values.square().sum(0) + 1e-12).sqrt()

    optimizer = torch.optim.Adam([weight, bias], lr=_LEARNING_RATE, maximize=True, fused=True)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        correlation().sum().backward()
        optimizer.step()
    best = correlation().argmax(0, keepdim=True)
    return weight.detach()[best], bias.detach()[best]
