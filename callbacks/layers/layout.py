"""What lies between two Linear layers of an unknown model, and whether its units can be resized: by experiment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..edits import Edit, assign, own_tensors, reslice
from ..probing.batches import tensors_in
from ..probing.probe import Probe
from ..probing.sandbox import is_hookable_leaf, own_randomness

NORMS = (nn.BatchNorm1d, nn.SyncBatchNorm)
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


class Inspection:
    """Experiments on a probe's first batch, in a sandbox. Each raises ValueError for a pair that is not safe."""

    def __init__(self, probe: Probe, writer: nn.Linear, reader: nn.Linear) -> None:
        self.probe = probe
        self.writer = writer
        self.reader = reader
        self._paths = {module: path for path, module in probe.module.named_modules()}

    def refusal(self, reason: str) -> ValueError:
        layers = self._paths[self.writer], self._paths[self.reader]
        return ValueError(f"The units of layers={layers} cannot be resized: {reason}.")

    def name(self, module: nn.Module) -> str:
        return f"{type(module).__name__} {self._paths[module]!r}"

    def step(self) -> Tensor:
        return self.probe.batch_loss(self.probe.batches[0])

    def intercept(self, look: Callable[[Tensor], None]) -> None:
        """Within a trial, show the reader's input to `look` and give the reader noise, so the step runs as usual."""
        # Zero, but it keeps the outputs in the graph of the inputs, for a step that takes gradients of its own.
        anchor: Tensor | float = 0.0

        def hold(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            nonlocal anchor
            anchor = inputs[0].flatten()[:0].sum()

        def replace(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            look(inputs[0].detach())
            return torch.rand_like(inputs[0], dtype=self.reader.weight.dtype) + anchor

        self.writer.register_forward_pre_hook(hold)
        self.reader.register_forward_pre_hook(replace)

    def check_layers(self) -> None:
        if self.writer is self.reader:
            raise self.refusal("name the Linear that makes them and another that reads them")
        for layer in (self.writer, self.reader):
            if [*layer.children()] or own_tensors(layer).keys() - {"bias"} != {"weight"}:
                raise self.refusal(
                    f"{self.name(layer)} is parametrized, or holds more than a weight and a bias"
                )
            self._check_untied(layer)
        made, read = len(self.writer.weight), self.reader.weight.shape[1]
        if made != read:
            raise self.refusal(f"the first layer makes {made} units and the second reads {read}")

    def modules_between(self) -> list[nn.Module]:
        """The innermost modules that the units pass through. The reader must be their only way to the loss."""
        self._check_called()
        # A second head may run in training mode only.
        self._follow_units(keep_modes=True)
        between = self._follow_units(keep_modes=False)
        for module in between:
            if is_per_unit(module):
                self._check_untied(module)
            elif any(tensor.numel() > 1 for tensor in own_tensors(module).values()):
                raise self.refusal(
                    f"they also pass through {self.name(module)}, whose weights would not follow"
                )
        return between

    def widened(self, between: Sequence[nn.Module]) -> Edit:
        """An edit that repeats the first unit, once the step is seen to run with it."""
        units = [*range(len(self.writer.weight)), 0]
        edit = [reslice(self.reader, "weight", keep=units, dim=1)]
        try:
            edit += keep_channels([self.writer, *filter(is_per_unit, between)], units)
            with self.probe.trial(edit, keep_modes=True):
                self.step()
        except Exception as error:
            raise self.refusal(
                f"something else depends on their number ({str(error).splitlines()[0]})"
            ) from error
        return edit

    def _check_untied(self, layer: nn.Module) -> None:
        places = {parameter.data_ptr() for parameter in layer.parameters()}
        for other in self._paths:
            if other is not layer and any(
                each.data_ptr() in places for each in other.parameters(recurse=False)
            ):
                raise self.refusal(f"{self.name(layer)} has weights tied to {self.name(other)}")

    def _check_called(self) -> None:
        called: set[nn.Module] = set()
        with self.probe.trial():
            for layer in (self.writer, self.reader):
                layer.register_forward_hook(lambda module, *_: called.add(module))
            self.step()
        for layer in (self.writer, self.reader):
            if layer not in called:
                raise self.refusal(f"training_step does not call {self.name(layer)}")

    def _follow_units(self, keep_modes: bool) -> list[nn.Module]:
        """Dye the units with NaN and stop them at the reader. Unlike a gradient, NaN passes zeros and `detach`."""
        dyed: dict[nn.Module, None] = {}
        read: list[bool] = []

        def watch(module: nn.Module, inputs: tuple[Any, ...]) -> None:
            if any(tensor.isnan().any() for tensor in tensors_in(inputs)):
                dyed[module] = None

        with self.probe.trial(keep_modes=keep_modes):
            self.intercept(lambda hidden: read.append(bool(hidden.isnan().all())))
            # Data that is itself NaN would look like the dye.
            can_tell = not self.step().isnan()
            read.clear()
            for module in self._paths:
                if module is not self.reader and is_hookable_leaf(module):
                    module.register_forward_pre_hook(watch)
            self.writer.register_forward_hook(lambda _, __, output: output + torch.nan)
            try:
                escaped = bool(self.step().isnan())
            except Exception:  # whatever objects to NaN has read it
                escaped = True
        if not read or not all(read):
            raise self.refusal("the second layer reads something other than the first one's units")
        if not can_tell:
            raise self.refusal("the loss of the batch on which they were tried is NaN")
        if escaped:
            others = [each for each in dyed if own_tensors(each) and not is_per_unit(each)]
            way = f"through {self.name(others[0])}" if others else "as through a skip connection"
            raise self.refusal(f"they also reach the loss past the second layer, {way}")
        return [*dyed]


def is_per_unit(module: nn.Module) -> bool:
    """Whether `module` treats each unit alone, with tensors that can be resized along with the layer."""
    return isinstance(module, NORMS) or (isinstance(module, nn.PReLU) and module.num_parameters > 1)


def keep_channels(modules: Sequence[nn.Module], keep: Sequence[int]) -> Edit:
    """The edit that keeps those entries of all tensors that have one for each unit."""
    return [
        reslice(module, name, keep=keep)
        for module in modules
        for name, tensor in own_tensors(module).items()
        if tensor.ndim
    ]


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
