"""Finding out what lies between two Linear layers of an unknown model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..edits import Edit, assign
from ..probing.probe import Probe
from ..probing.randomness import own_randomness
from .safety import NORMS, Inspection, is_per_unit

Activation = Callable[[Tensor], Tensor]

_GRID_LIMIT = 16.0
_GRID_POINTS = 1025
_CHECKED_POINTS = 256
_WELL_KNOWN: tuple[Activation, ...] = (
    torch.relu,
    torch.tanh,
    torch.sigmoid,
    functional.silu,
    functional.gelu,
    functional.elu,
    functional.leaky_relu,
)


@dataclass(frozen=True)
class Layout:
    """What the hidden units pass through on their way from the writer to the reader.

    Attributes:
        activation: The element-wise function, with any normalisation left out.
        norms_before: BatchNorm layers ahead of the activation.
        norms_after: BatchNorm layers behind it.
        slopes: PReLU layers with a slope for each unit. `activation` has their mean.
        learned: Whether `activation` changes with training, so that this layout soon goes stale.
    """

    activation: Activation
    norms_before: tuple[nn.BatchNorm1d | nn.SyncBatchNorm, ...] = ()
    norms_after: tuple[nn.BatchNorm1d | nn.SyncBatchNorm, ...] = ()
    slopes: tuple[nn.PReLU, ...] = ()
    learned: bool = False


def discover_layout(probe: Probe, writer: nn.Linear, reader: nn.Linear) -> Layout:
    """Tabulate the activation by feeding a grid of values through the module's own code.

    Raises ValueError if the units cannot be resized safely.
    """
    # A resumed run does this at another moment, so it must not draw on the numbers that proposals use.
    with torch.no_grad(), own_randomness("layout", writer.weight.device):
        return _discover(Inspection(probe, writer, reader))


def _discover(inspection: Inspection) -> Layout:
    inspection.check_layers()
    between = inspection.modules_between()
    grid = torch.linspace(-_GRID_LIMIT, _GRID_LIMIT, _GRID_POINTS).to(inspection.writer.weight)
    table, behind = _feed(inspection, between, grid)

    # An element-wise function gives the same whatever a value's neighbours are, and however many.
    points = torch.randperm(_GRID_POINTS)[:_CHECKED_POINTS]
    again, _ = _feed(inspection, between, grid[points], inspection.widened(between))
    if not _agree(again, table[points]):
        raise inspection.refusal(_not_element_wise(inspection, between))

    known = (each for each in _WELL_KNOWN if _agree(each(grid), table))
    norms = [each for each in between if isinstance(each, NORMS)]
    return Layout(
        next(known, partial(_interpolate, table.nan_to_num().float())),
        tuple(norm for norm in norms if norm not in behind),
        tuple(norm for norm in norms if norm in behind),
        tuple(each for each in between if isinstance(each, nn.PReLU) and is_per_unit(each)),
        any([*each.parameters()] for each in between if each not in norms),
    )


def _feed(
    inspection: Inspection, between: Sequence[nn.Module], values: Tensor, edit: Edit = ()
) -> tuple[Tensor, set[nn.Module]]:
    """What the reader gets when the writer gives `values` and the norms do nothing.

    Also returns the norms that get something other than `values`: they lie behind the activation.
    """
    slopes = {each: each.weight.mean(0, keepdim=True) for each in between if isinstance(each, nn.PReLU)}
    answers: list[Tensor] = []
    behind: set[nn.Module] = set()
    waiting: list[Tensor] = []

    def write(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        start = sum(map(len, (*answers, *waiting)))
        waiting.append(values[(start + torch.arange(output.numel())) % len(values)])
        return waiting[-1].view(output.shape).clone()

    def bypass(norm: nn.Module, hidden: Tensor) -> Tensor:
        # Sorted, since a sequence is transposed for BatchNorm.
        if waiting and not torch.equal(hidden.flatten().sort().values, waiting[-1].sort().values):
            behind.add(norm)
        return hidden

    def read(hidden: Tensor) -> None:
        if not waiting or hidden.numel() != len(waiting.pop(0)):
            raise inspection.refusal(_not_element_wise(inspection, between))
        answers.append(hidden.flatten().to(values, copy=True))

    with inspection.probe.trial(edit):
        inspection.writer.register_forward_hook(write)
        inspection.intercept(read)
        for module in between:
            if isinstance(module, NORMS):
                vars(module)["forward"] = partial(bypass, module)
        for prelu, slope in slopes.items():
            assign(prelu, "weight", slope)
        while sum(map(len, answers)) < len(values):
            waiting.clear()
            inspection.step()
    return torch.cat(answers)[: len(values)], behind


def _agree(first: Tensor, second: Tensor) -> bool:
    tolerance = max(1e-5, 2 * torch.finfo(first.dtype).eps)
    return torch.allclose(first, second, rtol=tolerance, atol=tolerance, equal_nan=True)


def _not_element_wise(inspection: Inspection, between: Sequence[nn.Module]) -> str:
    seen = f" ({', '.join(map(inspection.name, between))})" if between else ""
    return (
        f"what lies between the layers{seen} is not one function of each unit alone. "
        "It mixes units or rows, adds a skip connection, or is random in eval mode"
    )


def _interpolate(table: Tensor, inputs: Tensor) -> Tensor:
    position = (inputs + _GRID_LIMIT) * ((_GRID_POINTS - 1) / (2 * _GRID_LIMIT))
    cell = position.detach().nan_to_num().floor().clamp(0, _GRID_POINTS - 2).long()
    return torch.lerp(table[cell].to(inputs), table[cell + 1].to(inputs), position - cell)
