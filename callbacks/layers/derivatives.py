"""The slope and curvature of a module's own loss at the output of the layer that reads the hidden units."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..probing.probe import Probe

_MAX_ROWS = 16384
_OUTLIER_CURVATURE = 0.25
_LEAST_CURVATURE = 0.3


@dataclass(frozen=True)
class Derivatives:
    """Tensors are (rows, features). Losses and their derivatives are in nats, summed over the training rows.

    Attributes:
        inputs, sums: What the writer reads and writes.
        hidden: What the reader reads.
        gradient, curvature: The first and second derivative along each of the reader's outputs.
        loss: The loss, without penalties.
        idle_loss: The loss when the reader gives every row its mean output.
        noise: How much of the module's own summed loss counts as one nat.
        coverage: How many training rows one of these rows stands for.
    """

    inputs: Tensor
    sums: Tensor
    hidden: Tensor
    gradient: Tensor
    curvature: Tensor
    loss: float
    idle_loss: float
    noise: float
    coverage: float


def differentiate(probe: Probe, writer: nn.Linear, reader: nn.Linear) -> Derivatives | None:
    """Curvature is the change of the gradient under a nudge. None where the loss has no slope or no bend."""
    written, read = probe.trace(writer, reader)
    gradient, loss = read.gradient, probe.score().loss
    if not (slope := float(gradient.abs().sum()) / probe.n_sampled) > 0:
        return None
    # The loss over its slope is about the length of a residual, in the outputs' own units.
    step = max(0.05 * abs(loss) / slope, 0.02 * float(read.outputs.std(0, correction=0).mean()))

    def bend(direction: Tensor) -> Tensor:
        with reader.register_forward_hook(_adding(direction * step)):
            return (probe.trace(reader)[0].gradient - gradient).abs() / step

    # Random signs give the Hessian's diagonal on average; the gradient's own signs catch outputs that compete.
    diagonal = bend(torch.randn_like(gradient).sign())
    noise = float(gradient.square().sum() / diagonal.sum())
    if not 0 < noise < math.inf:
        return None
    curvature = torch.maximum(diagonal, bend(gradient.sign()))
    # Without floors, a row that is badly wrong, or far on the right side, could be moved any distance for free.
    curvature = torch.maximum(curvature, gradient.square() * (_OUTLIER_CURVATURE / noise))
    curvature = curvature.clamp_min(_LEAST_CURVATURE * curvature.mean())

    mean_output = read.outputs.mean(0)
    with reader.register_forward_hook(lambda _, __, output: output * 0 + mean_output.to(output)):
        idle_loss = probe.score().loss

    # A sequence model gives a row for each token.
    rows = torch.randperm(len(gradient))[:_MAX_ROWS] if len(gradient) > _MAX_ROWS else slice(None)
    coverage = probe.n_rows / probe.n_sampled * max(1, len(gradient) / _MAX_ROWS)
    return Derivatives(
        inputs=written.inputs[rows],
        sums=written.outputs[rows],
        hidden=read.inputs[rows],
        gradient=gradient[rows] * (coverage / noise),
        curvature=curvature[rows] * (coverage / noise),
        loss=loss * probe.n_rows / noise,
        idle_loss=idle_loss * probe.n_rows / noise,
        noise=noise,
        coverage=coverage,
    )


def _adding(shift: Tensor) -> Callable[[nn.Module, object, Tensor], Tensor]:
    """A forward hook that adds the rows of `shift` to a layer's outputs, as they come over its calls."""
    used = 0

    def add(layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
        nonlocal used
        start, used = used, used + output.numel() // shift.shape[1]
        return output + shift[start:used].view(output.shape).to(output)

    return add
