"""Passes over the sample that measure, for every width, its readers' inputs and the gradient at their outputs.

A reader multiplies rows x by a matrix W. With g the gradient of the loss at its outputs, a change D of W moves the
loss by Σ xᵀDg at first order, and Σ (xᵀDg)² measures the second. That sum is taken to factor into the Gram matrix of
x and the covariance of g (Martens and Grosse's K-FAC). Rows are weighted by their gradient, so padding is ignored.
A convolution is such a product on patches, and a grouped one or a batched layer is a stack of them.

A Gram matrix is about as large as its reader. So a deep model is measured a few layers at a time, in several passes,
each of which takes at most the memory that the weights' gradients would. Finished sums wait in temporary files.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ...edits import Edit, Place
from ...probing.batches import tensors_within
from ...probing.lending import parameter_bytes
from ...probing.probe import Probe
from ...probing.progress import with_progress
from ..tracing.dims import Sizes
from ..tracing.operations import PRODUCTS
from ..tracing.tracer import WeightWatch
from ..tracing.widths import Slot, Width
from .rare_tokens import RareTokens

# A wider reader is measured in parts, since the time that a part takes grows with the cube of its columns.
MOST_COLUMNS = 4096
# Positions to sample, for a well-conditioned covariance of the inputs.
_ROWS_PER_COLUMN, _LEAST_ROWS = 8, 8192
_SKETCH = 128  # the columns of the random projection that stands in for the covariance of the gradient
# The ridge on the columns' correlations is _LEAST_RIDGE + _RIDGE * columns / effective rows.
_RIDGE, _LEAST_RIDGE = 0.1, 0.003
_ROUNDING = 1e-3  # a variance under this share of a column's mean square may be only rounding error
_GEOMETRY = "stride", "padding", "dilation"
LEAST_ROOM = 2**28  # bytes; saving less memory than this is not worth a second pass
TINY = 1e-30


class _OnDisk:
    """A tensor in a temporary file, which is deleted along with this object."""

    def __init__(self, tensor: Tensor) -> None:
        with NamedTemporaryFile(prefix="growzoo-", suffix=".pt", delete=False) as file:
            self._path = Path(file.name)
        weakref.finalize(self, self._path.unlink, missing_ok=True)
        torch.save(tensor, self._path)

    def load(self) -> Tensor:
        tensor: Tensor = torch.load(self._path, weights_only=True)
        return tensor


class Reading:
    """The statistics of one reader's inputs from some units of one width.

    The *stack* axis counts the reader's matrices: the groups of a convolution, the members of a batched layer, or 1.

    Attributes:
        matrix: Views a contiguous copy of the weight, or a plain clone if not `convolves`, as (stack, in, out).
        units: The units, (units,).
        columns: The inputs that each fills, (units, inputs of each).
        bias: The reader's bias, if it can take over the mean of what is removed.
        gram: Σ w x xᵀ over the rows, (stack, columns, columns), for row weights w.
        total: Σ w x, (stack, columns).
        weight, weight_squared: Σ w and Σ w², (stack,).
        sketch: A random projection R of the gradients, (stack, out, `_SKETCH`), for which R Rᵀ is about Σ g gᵀ.
        energy: Σ g², (stack,).
        rows: The number of rows.
        slopes: Σ x gᵀ on each half of the rows, (2, stack, columns, out), if asked for.
        drift: Σ g on each half, (2, stack, out), likewise.
    """

    total: Tensor
    weight: Tensor
    weight_squared: Tensor
    sketch: Tensor
    energy: Tensor
    rows: Tensor
    drift: Tensor

    def __init__(self, slot: Slot, product: "_Product", units: Tensor, columns: Tensor) -> None:
        self.slot = slot
        self.matrix = product.matrix
        self.convolves = product.convolves
        self.bias = product.bias
        self.units = units
        self.columns = columns
        self._large: dict[str, Tensor | _OnDisk] = {}

    @property
    def gram(self) -> Tensor:
        return self._fetched("gram")

    @property
    def slopes(self) -> Tensor:
        return self._fetched("slopes")

    def _fetched(self, name: str) -> Tensor:
        return kept if isinstance(kept := self._large[name], Tensor) else kept.load()

    def move_to_disk(self) -> None:
        self._large = {name: _OnDisk(self._fetched(name)) for name in self._large}

    def add(self, x: Tensor, gradient: Tensor, coverage: float, with_slopes: bool) -> None:
        """Take in inputs (stack, rows, in) and their gradients (stack, rows, out). Each stands for `coverage` rows."""
        x = x.index_select(2, self.columns.flatten())
        # The square root keeps a few badly fitted rows from dominating.
        norms = gradient.norm(dim=2, keepdim=True)
        weights = norms.sqrt() * coverage
        weighted = x * weights
        sums = {
            "gram": weighted.mT @ x,
            "total": weighted.sum(1),
            "weight": weights.sum((1, 2)),
            "weight_squared": weights.square().sum((1, 2)),
            "energy": norms.square().sum((1, 2)) * coverage,
            "rows": x.new_full((), x.shape[1] * coverage),
        }
        if with_slopes:
            middle = x.shape[1] // 2
            halves = slice(middle), slice(middle, None)
            sums["slopes"] = torch.stack([x[:, half].mT @ gradient[:, half] for half in halves]) * coverage
            sums["drift"] = torch.stack([gradient[:, half].sum(1) for half in halves]) * coverage
        else:
            signs = torch.randn(x.shape[1], _SKETCH, device=x.device).sign()
            sums["sketch"] = gradient.mT @ signs * (coverage / _SKETCH) ** 0.5
        for name, value in sums.items():
            kept: dict[str, Any] = self._large if name in ("gram", "slopes") else vars(self)
            kept[name] = kept[name].add_(value) if name in kept else value

    @property
    def mean(self) -> Tensor:
        """The mean of each column that the bias can stand in for, (stack, columns)."""
        return self.total / (self.weight[:, None] + TINY) * (self.bias is not None)

    def covariance(self) -> tuple[Tensor, Tensor]:
        """The columns' correlations, with a ridge that grows as rows get scarce, and their standard deviations."""
        moments = self.gram / (self.weight[:, None, None] + TINY)
        squares = moments.diagonal(dim1=1, dim2=2).clone()
        moments.baddbmm_(self.mean[:, :, None], self.mean[:, None], alpha=-1)
        spread = (moments.diagonal(dim1=1, dim2=2).clamp_min(0) + _ROUNDING * squares + TINY).sqrt()
        moments = moments / spread[:, :, None] / spread[:, None]
        if self.slot.traced.tied:  # a tied weight has another use, so it cannot be refitted
            moments = moments.diagonal(dim1=1, dim2=2).diag_embed()
        rows = self.weight.square() / (self.weight_squared + TINY)
        moments.diagonal(dim1=1, dim2=2).add_(_LEAST_RIDGE + _RIDGE * moments.shape[1] / (rows[:, None] + 1))
        return moments, spread

    def outgoing(self) -> Tensor:
        """The reader's weights on the columns, (stack, columns, out)."""
        return self.matrix(self.editable(self.slot.place.tensor.detach()))[:, self.columns.flatten()].float()

    def editable(self, weight: Tensor) -> Tensor:
        """A copy of the weight that `matrix` can view."""
        layout = torch.contiguous_format if self.convolves else torch.preserve_format
        return weight.clone(memory_format=layout)


def whiten(covariance: Tensor, values: Tensor) -> Tensor:
    """L⁻¹ `values`, for the Cholesky factor L of `covariance`. This regresses all earlier rows out of each row."""
    whitened: Tensor = torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), values, upper=False)
    return whitened


@dataclass
class _Product:
    """One call of a reader.

    Attributes:
        key: Tells the weight's matrices apart, where a call takes just one of them.
        inputs: What it has read.
        rows: Given the gradient at its output and the most rows to take, gives inputs, gradients and their coverage.
        inputs_per_channel: The matrix's inputs for each input channel of the weight: a convolution's kernel size, or 1.
    """

    place: Place
    key: object
    matrix: Callable[[Tensor], Tensor]
    rows: Callable[[Tensor, int], tuple[Tensor, Tensor, float]]
    n_inputs: int
    inputs_per_channel: int
    convolves: bool
    bias: Place | None
    inputs: Tensor


_Composite = Callable[[], Tensor]
"""For a call whose product is hidden within a device's own kernel, a function that repeats it in basic operations."""


class _Pass:
    """Chooses the readers of one pass: the first of those `waiting` whose sums and inputs fit in `room` bytes.

    Attributes:
        is_full: Whether it has had to leave a reader for a later pass.
    """

    def __init__(self, waiting: set[Place], room: int, recomputes: bool, with_slopes: bool) -> None:
        self.waiting, self._room, self._recomputes, self._with_slopes = waiting, room, recomputes, with_slopes
        self.taken: set[Place] = set()
        self.is_full = False

    def takes(self, call: _Product) -> bool:
        if call.place in self.waiting and call.place not in self.taken and not self.is_full:
            gram, slopes = call.n_inputs * min(call.n_inputs, MOST_COLUMNS), 2 * call.place.tensor.numel()
            self._room -= torch.float32.itemsize * (gram + slopes * self._with_slopes)
            # Without activation checkpointing, autograd keeps the inputs anyway.
            self._room -= call.inputs.nbytes * self._recomputes
            self.is_full = bool(self.taken) and self._room < 0
            if not self.is_full:
                self.taken.add(call.place)
        return call.place in self.taken


def measure(
    probe: Probe,
    widths: Sequence[Width],
    edit: Edit = (),
    sizes: Sizes | None = None,
    with_slopes: bool = False,
) -> dict[Width, list[Reading]]:
    """Each width's readings, under a trial `edit` that leaves the widths at `sizes`.

    Dropout is on, since a network that trains with it needs redundant units. BatchNorm uses its running statistics.
    """
    readers: dict[Place, list[tuple[Width, Slot]]] = {}
    for width in widths:
        for slot in (each for each in width.own_slots if each.reads):
            readers.setdefault(slot.place, []).append((width, slot))
    found: dict[Width, list[Reading]] = {width: [] for width in widths}
    by_matrix: dict[object, list[Reading]] = {}

    def readings_of(call: _Product) -> list[Reading]:
        if (key := (call.place, call.key)) not in by_matrix:
            by_matrix[key] = []
            for width, slot in readers[call.place]:
                owners = width.owners(slot, sizes or {})
                owners = owners.repeat_interleave(call.inputs_per_channel)[: call.n_inputs]
                parts = [Reading(slot, call, *part) for part in _parts(owners.to(call.inputs.device))]
                by_matrix[key] += parts
                found[width] += parts
        return by_matrix[key]

    def take_in(share: float, at_random: bool, call: _Product, gradient: Tensor) -> None:
        wanted = max(_LEAST_ROWS, _ROWS_PER_COLUMN * min(call.n_inputs, MOST_COLUMNS))
        gradient = torch.randn_like(gradient) if at_random else gradient
        x, gradient, coverage = call.rows(gradient, math.ceil(wanted * share))
        for reading in readings_of(call):
            reading.add(x.float(), gradient.float(), coverage, with_slopes)

    def run(chosen: _Pass, at: int, at_random: bool) -> bool:
        recorder = _Recorder(probe.module, chosen)
        with recorder:
            loss = probe.batch_loss(probe.batches[at]) * probe.batch_sizes[at]
        take = partial(take_in, probe.batch_sizes[at] / probe.n_sampled, at_random)
        return recorder.backpropagate(loss, None, take, with_zeros=at_random)

    waiting, has_gradient, rare_tokens = {*readers}, set(), RareTokens()
    room, recomputes = max(LEAST_ROOM, parameter_bytes(probe.module)), probe.recomputes
    with probe.noisy_trial(edit), torch.enable_grad():
        for place in readers:
            place.tensor.requires_grad_()
        # Only a removal can harm tokens that the sample lacks. New units are measured on the rows as they are.
        if not with_slopes:
            rare_tokens.hook_embeddings(probe.module)
        for number in itertools.count(1):
            chosen = _Pass(waiting, room, recomputes, with_slopes)
            for at in with_progress(range(len(probe.batches)), f"Measuring batches, in pass {number}"):
                rare_tokens.turn_to(at)
                if run(chosen, at, at_random=False):
                    has_gradient.add(at)
                elif at not in has_gradient:
                    # A student that still equals its teacher has no gradient. A random one weighs all outputs equally.
                    run(chosen, at, at_random=True)
            for reading in itertools.chain(*found.values()) if chosen.is_full or number > 1 else ():
                if reading.slot.place in chosen.taken:
                    reading.move_to_disk()
            waiting -= chosen.taken
            if not chosen.is_full:
                break
            rank_zero_info(f"Measured {len(readers) - len(waiting)} of {len(readers)} layers.")
    # Leave out widths with no gradient, such as a teacher's, and those with sums that are not finite.
    return {
        width: readings
        for width, readings in found.items()
        if 0 < sum(float(each.energy.sum()) for each in readings) < math.inf
        and all(each.gram.sum().isfinite() for each in readings)
    }


def _parts(owners: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each part's units and their columns, given each column's unit. Units are dealt out to the parts in turn."""
    order = owners.argsort(stable=True)
    columns = order[owners[order] >= 0].view(int(owners.max()) + 1, -1)
    parts = min(math.ceil(columns.numel() / MOST_COLUMNS), len(columns))
    units = torch.arange(len(columns), device=owners.device)
    return ((units[start::parts], columns[start::parts]) for start in range(parts))


class _Recorder(WeightWatch):
    """Keeps the inputs of the products that a pass takes, until the gradient at their outputs arrives."""

    def __init__(self, root: nn.Module, chosen: _Pass) -> None:
        super().__init__(root)
        self._chosen = chosen
        self._calls: list[tuple[_Product | _Composite, GradientEdge]] = []
        self._last: tuple[_Product | _Composite, Tensor] | None = None

    def composite(self, whole: Callable[[], Any], in_parts: Callable[[], Any], inputs: Any) -> Any:
        # Autograd records only the whole kernel. The gradient at a product inside it is found later, by repeating it.
        self._hold_last_output()
        result = whole()
        weights = map(self.place_of, tensors_within(inputs))
        if isinstance(result, Tensor) and not self._chosen.waiting.isdisjoint(weights):
            self._last = in_parts, result
        return result

    def after(self, name: str, arguments: dict[str, Any], result: Any) -> None:
        super().after(name, arguments, result)
        self._hold_last_output()
        call = None
        if name in PRODUCTS and (factors := self.factors(name, arguments)):
            call = _matrix_product(*factors)
            call.bias = self._bias(arguments["self"] if name == "addmm" else None, result.shape[-1:])
        elif name == "convolution" and (place := self.place_of(arguments["weight"])):
            call = _convolution(place, arguments)
            call.bias = None if arguments["transposed"] else self._bias(arguments["bias"], result.shape[1:2])
        if call and result.numel() and self._chosen.takes(call):
            self._last = call, result

    def _bias(self, added: Tensor | None, shape: torch.Size) -> Place | None:
        place = self.place_of(added)
        return place if place and place.tensor.shape == shape else None

    def _hold_last_output(self) -> None:
        # Autograd attaches an output once its operation has returned, and a later one may overwrite it in place.
        if self._last and self._last[1].grad_fn is not None:
            self._calls.append((self._last[0], get_gradient_edge(self._last[1])))
            self._last = None

    def backpropagate(
        self,
        output: Tensor,
        gradient: Tensor | None,
        take: Callable[[_Product, Tensor], None],
        with_zeros: bool,
    ) -> bool:
        """Give `take` each product recorded since the last call, with the gradient that reaches it from `output`.

        That happens within the backward pass, so that no gradient has to be kept. Returns whether any was taken.
        """
        self._hold_last_output()
        calls, edges = dict(enumerate(call for call, _ in self._calls)), [edge for _, edge in self._calls]
        self._calls, self._last = [], None
        composites: list[tuple[_Composite, Tensor]] = []
        taken = False

        def arrive(at: int, gradients: Sequence[Tensor | None]) -> None:
            nonlocal taken
            call, found = calls.pop(at), gradients[edges[at].output_nr]
            if found is None:
                return
            if not isinstance(call, _Product):
                composites.append((call, found))
            elif with_zeros or found.any():
                take(call, found)
                taken = True

        with ExitStack() as hooks:
            for at, edge in enumerate(edges):
                hooks.enter_context(edge.node.register_prehook(partial(arrive, at)))
            if edges and output.requires_grad:
                torch.autograd.backward(output, gradient, inputs=edges)
        for composite, found in composites:
            with self, torch.enable_grad():
                repeated = composite()
            taken = self.backpropagate(repeated, found, take, with_zeros) or taken
        return taken


def _some(count: int, most: int, device: torch.device) -> Tensor:
    """At most `most` of `count` rows, in their order."""
    rows = torch.arange(count) if count <= most else torch.randperm(count)[:most].sort().values
    return rows.to(device)


def _matrix_product(place: Place, x: Tensor, matrix: Tensor, swapped: bool) -> _Product:
    stack = len(matrix) if matrix.ndim == 3 and matrix.stride(0) else 1
    layout = (stack, *matrix.shape[-2:]), (matrix.stride(0), *matrix.stride()[-2:]), matrix.storage_offset()

    def rows(gradient: Tensor, most: int) -> tuple[Tensor, Tensor, float]:
        inputs, gradient = x.detach(), gradient.mT if swapped else gradient
        inputs, gradient = (each.reshape(stack, -1, each.shape[-1]) for each in (inputs, gradient))
        if inputs.shape[1] <= most:
            return inputs, gradient, 1.0
        chosen = _some(inputs.shape[1], most, x.device)
        return inputs[:, chosen], gradient[:, chosen], inputs.shape[1] / len(chosen)

    view = methodcaller("as_strided", *layout)
    return _Product(place, layout, view, rows, matrix.shape[-2], 1, False, None, x)


def _convolution(place: Place, arguments: dict[str, Any]) -> _Product:
    groups, transposed, kernel = arguments["groups"], arguments["transposed"], arguments["weight"].shape[2:]
    x = arguments["input"]

    def matrix(weight: Tensor) -> Tensor:
        stacked = weight.view(groups, len(weight) // groups, -1)
        return stacked if transposed else stacked.mT

    def rows(gradient: Tensor, most: int) -> tuple[Tensor, Tensor, float]:
        # A transposed convolution reads single points, and writes to patches.
        points, field = (x.detach(), gradient) if transposed else (gradient, x.detach())
        points = points.movedim(1, -1)
        count = points.shape[:-1].numel()
        chosen = torch.unravel_index(_some(count, most, x.device), points.shape[:-1])
        patches, size = _patches(field, kernel, arguments).movedim(1, 1 + len(kernel)), len(chosen[0])
        patches, points = (
            each[chosen].reshape(size, groups, -1).transpose(0, 1) for each in (patches, points)
        )
        return (points, patches, count / size) if transposed else (patches, points, count / size)

    patch = 1 if transposed else kernel.numel()
    return _Product(place, None, matrix, rows, x.shape[1] // groups * patch, patch, True, None, x)


def _patches(field: Tensor, kernel: Sequence[int], arguments: dict[str, Any]) -> Tensor:
    """A view (rows, channels, *positions, *kernel) of what a convolution's kernel covers at each position."""
    strides, paddings, dilations = ((arguments[key] * len(kernel))[: len(kernel)] for key in _GEOMETRY)
    field = nn.functional.pad(field, [side for padding in reversed(paddings) for side in (padding, padding)])
    for axis, (size, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True), 2):
        field = field.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return field
