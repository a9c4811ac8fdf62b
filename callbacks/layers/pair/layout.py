"""The activation between two Linear layers of an unknown model, identified by feeding values through it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...edits import assign
from ...probing.probe import Probe
from ...probing.sandbox import own_randomness

NORMS = (nn.BatchNorm1d, nn.SyncBatchNorm)
Activation = Callable[[Tensor], Tensor]

# The activation is tabulated at steps of 1/32 over a range beyond which the usual ones are linear.
_GRID_LIMIT, _GRID_POINTS = 16.0, 1025
_CHECKED_POINTS = 256  # these are fed again in another order, to see that each is treated alone
# If the table matches one of these, the function itself is used, which is exact and faster.
_WELL_KNOWN: tuple[Activation, ...] = (
    torch.relu,
    torch.tanh,
    torch.sigmoid,
    functional.silu,
    functional.gelu,
    functional.elu,
    functional.leaky_relu,
)


def is_per_unit(module: nn.Module) -> bool:
    """Whether `module` treats each unit alone, with tensors that can be resized along with the layer."""
    return isinstance(module, NORMS) or (isinstance(module, nn.PReLU) and module.num_parameters > 1)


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


def discover_layout(
    probe: Probe, writer: nn.Linear, reader: nn.Linear, between: Sequence[nn.Module]
) -> Layout | None:
    """Tabulate the activation by feeding a grid of values through the modules `between` and the code round them.

    None if what lies there is not one function of each unit alone.
    """
    # A resumed run does this at another moment, so it must not use up the random numbers of the proposals.
    with torch.no_grad(), own_randomness("layout", writer.weight.device):
        grid = torch.linspace(-_GRID_LIMIT, _GRID_LIMIT, _GRID_POINTS).to(writer.weight)
        points = torch.randperm(_GRID_POINTS)[:_CHECKED_POINTS]
        try:
            table, behind = _feed(probe, writer, reader, between, grid)
            again, _ = _feed(probe, writer, reader, between, grid[points])
        except _RegroupedError:
            return None
    # An element-wise function gives the same whatever a value's neighbours are.
    if not _agree(again, table[points]):
        return None
    known = (each for each in _WELL_KNOWN if _agree(each(grid), table))
    norms = [each for each in between if isinstance(each, NORMS)]
    return Layout(
        next(known, partial(_interpolate, table.nan_to_num().float())),
        tuple(norm for norm in norms if norm not in behind),
        tuple(norm for norm in norms if norm in behind),
        tuple(each for each in between if isinstance(each, nn.PReLU) and is_per_unit(each)),
        any([*each.parameters()] for each in between if each not in norms),
    )


class _RegroupedError(Exception):
    """The reader does not get one value for each that the writer gives."""


def _feed(
    probe: Probe, writer: nn.Linear, reader: nn.Linear, between: Sequence[nn.Module], values: Tensor
) -> tuple[Tensor, set[nn.Module]]:
    """What the reader gets when the writer gives `values` and the norms do nothing.

    Also returns the norms that get something other than `values`: they lie behind the activation.
    """
    slopes = {each: each.weight.mean(0, keepdim=True) for each in between if isinstance(each, nn.PReLU)}
    answers: list[Tensor] = []
    behind: set[nn.Module] = set()
    waiting: list[Tensor] = []
    # A zero that keeps the autograd graph connected, for a step that takes gradients of its own.
    anchor: Tensor | float = 0.0

    def write(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        nonlocal anchor
        anchor = output.flatten()[:0].sum()
        start = sum(map(len, (*answers, *waiting)))
        waiting.append(values[(start + torch.arange(output.numel())) % len(values)])
        return waiting[-1].view(output.shape).clone()

    def bypass(norm: nn.Module, hidden: Tensor) -> Tensor:
        # Sorted, since a sequence is transposed for BatchNorm.
        if waiting and not torch.equal(hidden.flatten().sort().values, waiting[-1].sort().values):
            behind.add(norm)
        return hidden

    def read(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        if not waiting or inputs[0].numel() != len(waiting.pop(0)):
            raise _RegroupedError
        answers.append(inputs[0].detach().flatten().to(values, copy=True))
        # Noise, so that the rest of the step runs as usual.
        return torch.rand_like(inputs[0], dtype=reader.weight.dtype) + anchor

    with probe.trial():
        writer.register_forward_hook(write)
        reader.register_forward_pre_hook(read)
        for module in between:
            if isinstance(module, NORMS):
                vars(module)["forward"] = partial(bypass, module)
        for prelu, slope in slopes.items():
            assign(prelu, "weight", slope)
        while (count := sum(map(len, answers))) < len(values):
            waiting.clear()
            probe.batch_loss(probe.batches[0])
            if sum(map(len, answers)) == count:  # the layers' weights are used, but they are not called
                raise _RegroupedError
    return torch.cat(answers)[: len(values)], behind


def _agree(first: Tensor, second: Tensor) -> bool:
    tolerance = max(1e-5, 2 * torch.finfo(first.dtype).eps)
    return torch.allclose(first, second, rtol=tolerance, atol=tolerance, equal_nan=True)


def _interpolate(table: Tensor, inputs: Tensor) -> Tensor:
    position = (inputs + _GRID_LIMIT) * ((_GRID_POINTS - 1) / (2 * _GRID_LIMIT))
    cell = position.detach().nan_to_num().floor().clamp(0, _GRID_POINTS - 2).long()
    return torch.lerp(table[cell].to(inputs), table[cell + 1].to(inputs), position - cell)
