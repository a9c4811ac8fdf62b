"""Finding out what lies between two Linear layers of an unknown model, and whether it is safe to resize."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ..probe import Probe

Activation = Callable[[Tensor], Tensor]

_GRID_LIMIT = 16.0
_GRID_POINTS = 1025


@dataclass(frozen=True)
class Layout:
    """What the hidden units pass through on their way from the writer to the reader.

    Attributes:
        activation: The element-wise function, with any normalisation left out.
        norms_before: BatchNorm layers ahead of the activation.
        norms_after: BatchNorm layers behind it.
    """

    activation: Activation
    norms_before: tuple[nn.BatchNorm1d, ...] = ()
    norms_after: tuple[nn.BatchNorm1d, ...] = ()


def discover_layout(probe: Probe, writer: nn.Linear, reader: nn.Linear) -> Layout:
    """Tabulate the activation by feeding a grid of values through the module's own code."""
    between = _norms_between(probe, writer, reader)
    grid = torch.linspace(-_GRID_LIMIT, _GRID_LIMIT, _GRID_POINTS, device=writer.weight.device)
    seen: dict[nn.Module, list[tuple[Tensor, Tensor]]] = {module: [] for module in (*between, reader)}
    fed = grid[:0]

    def feed(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        nonlocal fed
        start = sum(len(values) for values, _ in seen[reader])
        fed = grid[(start + torch.arange(output.numel(), device=grid.device)) % len(grid)]
        return fed.to(output, copy=True).view(output.shape)

    def watch(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        seen[layer].append((fed, inputs[0].flatten().float().clone()))
        return output if layer is reader else inputs[0]

    with torch.no_grad(), probe.trial():
        writer.register_forward_hook(feed)
        for module in seen:
            module.register_forward_hook(watch)
        while sum(len(values) for values, _ in seen[reader]) < len(grid):
            probe.batch_loss(probe.batches[0])
    table = torch.cat([values for _, values in seen[reader]])[: len(grid)]
    before = [norm for norm in between if all(torch.allclose(*pair, rtol=0.01) for pair in seen[norm])]
    after = [norm for norm in between if norm not in before]
    return Layout(partial(_interpolate, table), tuple(before), tuple(after))


def _interpolate(table: Tensor, inputs: Tensor) -> Tensor:
    position = (inputs + _GRID_LIMIT) * ((_GRID_POINTS - 1) / (2 * _GRID_LIMIT))
    cell = position.detach().floor().clamp(0, _GRID_POINTS - 2).long()
    return torch.lerp(table[cell].to(inputs), table[cell + 1].to(inputs), position - cell)


def _norms_between(probe: Probe, writer: nn.Linear, reader: nn.Linear) -> list[nn.BatchNorm1d]:
    order: list[nn.Module] = []
    with torch.no_grad(), probe.trial():
        for module in probe.module.modules():
            module.register_forward_hook(lambda layer, *_: order.append(layer))
        probe.batch_loss(probe.batches[0])
    if writer not in order or reader not in order[order.index(writer) :]:
        raise ValueError("training_step does not call the first layer and then the second")
    start = order.index(writer)
    return [each for each in order[start : order.index(reader, start)] if isinstance(each, nn.BatchNorm1d)]
