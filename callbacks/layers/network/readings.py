"""One pass over the sample that measures, for every width, its readers' inputs and the gradient at their outputs.

A reader multiplies rows x by a matrix W. With g the gradient of the loss at its outputs, a change D of W moves the
loss by Σ xᵀDg at first order, and Σ (xᵀDg)² measures the second. That sum is taken to factor into the Gram matrix of
x and the covariance of g (Martens and Grosse's K-FAC). Rows are weighted by their gradient, so padding is ignored.
A convolution is such a product on patches, and a grouped one or a batched layer is a stack of them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ...edits import Edit, Place
from ...probing.batches import tensors_within
from ...probing.probe import Probe
from ..tracing.dims import Sizes
from ..tracing.operations import PRODUCTS
from ..tracing.tracer import WeightWatch
from ..tracing.widths import Slot, Width

# A wider reader is measured in parts, since the time that a part takes grows with the cube of its columns.
MOST_COLUMNS = 4096
# Positions to sample, for a well-conditioned covariance of the inputs.
_ROWS_PER_COLUMN, _LEAST_ROWS = 8, 8192
_SKETCH = 128  # the columns of the random projection that stands in for the covariance of the gradient
# The ridge on the columns' correlations is _LEAST_RIDGE + _RIDGE * columns / effective rows.
_RIDGE, _LEAST_RIDGE = 0.1, 0.003
_ROUNDING = 1e-3  # a variance under this share of a column's mean square may be only rounding error
_GEOMETRY = "stride", "padding", "dilation"
TINY = 1e-30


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

    gram: Tensor
    total: Tensor
    weight: Tensor
    weight_squared: Tensor
    sketch: Tensor
    energy: Tensor
    rows: Tensor
    slopes: Tensor
    drift: Tensor

    def __init__(self, slot: Slot, product: "_Product", units: Tensor, columns: Tensor) -> None:
        self.slot = slot
        self.matrix = product.matrix
        self.convolves = product.convolves
        self.bias = product.bias
        self.units = units
        self.columns = columns

    def add(self, x: Tensor, gradient: Tensor, coverage: float, with_slopes: bool) -> None:
        """Take in inputs (stack, rows, in) and their gradients (stack, rows, out). Each stands for `coverage` rows."""
        x = x.index_select(2, self.columns.flatten())
        # The square root keeps a few badly fitted rows from dominating.
        weights = gradient.norm(dim=2, keepdim=True).sqrt() * coverage
        weighted = x * weights
        sums = {
            "gram": weighted.mT @ x,
            "total": weighted.sum(1),
            "weight": weights.sum((1, 2)),
            "weight_squared": weights.square().sum((1, 2)),
            "energy": gradient.square().sum((1, 2)) * coverage,
            "rows": x.new_tensor(x.shape[1] * coverage),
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
            setattr(self, name, value.add_(getattr(self, name, 0)))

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
        return weight.clone(
            memory_format=torch.contiguous_format if self.convolves else torch.preserve_format
        )


@dataclass
class _Product:
    """One call of a reader.

    Attributes:
        key: Tells the weight's matrices apart, where a call takes just one of them.
        rows: Given the gradient at `output` and the most rows to take, gives inputs, gradients and their coverage.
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
    output: Tensor
    edge: GradientEdge | None = None


@dataclass
class _Composite:
    """One call of a reader whose product is hidden in a device's own kernel. `in_parts` repeats it in the open."""

    in_parts: Callable[[], Tensor]
    output: Tensor
    edge: GradientEdge | None = None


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
                parts = [Reading(slot, call, *part) for part in _parts(owners.to(call.output.device))]
                by_matrix[key] += parts
                found[width] += parts
        return by_matrix[key]

    with probe.noisy_trial(edit), torch.enable_grad():
        for place in readers:
            place.tensor.requires_grad_()
        for batch, size in zip(probe.batches, probe.batch_sizes, strict=True):
            with _Recorder(probe.module, set(readers)) as recorder:
                loss = probe.batch_loss(batch) * size
            with torch.no_grad():
                for call, gradient in recorder.gradients(loss):
                    wanted = max(_LEAST_ROWS, _ROWS_PER_COLUMN * min(call.n_inputs, MOST_COLUMNS))
                    x, gradient, coverage = call.rows(gradient, math.ceil(wanted * size / probe.n_sampled))
                    for reading in readings_of(call):
                        reading.add(x.float(), gradient.float(), coverage, with_slopes)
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
    count = min(math.ceil(columns.numel() / MOST_COLUMNS), len(columns))
    units = torch.arange(len(columns), device=owners.device)
    return ((units[start::count], columns[start::count]) for start in range(count))


class _Recorder(WeightWatch):
    """Keeps the inputs and outputs of the products in which some weights take part."""

    def __init__(self, root: nn.Module, places: set[Place]) -> None:
        super().__init__(root)
        self._places = places
        self._calls: list[_Product | _Composite] = []

    def composite(self, whole: Callable[[], Any], in_parts: Callable[[], Any], inputs: Any) -> Any:
        # Autograd records only the whole kernel. The gradient at a product inside it is found later, by repeating it.
        self._hold_last_output()
        result = whole()
        if isinstance(result, Tensor) and self._places & {*map(self.place_of, tensors_within(inputs))}:
            self._calls.append(_Composite(in_parts, result))
        return result

    def after(self, name: str, arguments: dict[str, Any], result: Any) -> None:
        super().after(name, arguments, result)
        self._hold_last_output()
        call = None
        if name in PRODUCTS and (factors := self.factors(name, arguments)):
            call = _matrix_product(*factors, result)
            call.bias = self._bias(arguments["self"] if name == "addmm" else None, result.shape[-1:])
        elif name == "convolution" and (place := self.place_of(arguments["weight"])):
            call = _convolution(place, arguments, result)
            call.bias = None if arguments["transposed"] else self._bias(arguments["bias"], result.shape[1:2])
        if call and call.place in self._places:
            self._calls.append(call)

    def _bias(self, added: Tensor | None, shape: torch.Size) -> Place | None:
        place = self.place_of(added)
        return place if place and place.tensor.shape == shape else None

    def _hold_last_output(self) -> None:
        # Autograd attaches an output once its operation has returned, and a later one may overwrite it in place.
        for call in self._calls[-1:]:
            if call.edge is None and call.output.grad_fn is not None:
                call.edge = get_gradient_edge(call.output)

    def gradients(self, loss: Tensor) -> list[tuple[_Product, Tensor]]:
        found = [*self._backpropagate(loss, None)]
        if any(each.any() for _, each in found):
            return found
        # A student that still equals its teacher has no gradient. A random one then weighs all outputs equally.
        return [(call, torch.randn_like(each)) for call, each in found]

    def _backpropagate(self, output: Tensor, gradient: Tensor | None) -> Iterator[tuple[_Product, Tensor]]:
        """The products recorded since the last call, each with the gradient that reaches it from `output`."""
        self._hold_last_output()
        calls, self._calls = [each for each in self._calls if each.edge and each.output.numel()], []
        edges: Any = [each.edge for each in calls]
        gradients = torch.autograd.grad(output, edges, gradient, allow_unused=True) if calls else ()
        for call, found in zip(calls, gradients, strict=True):
            if found is not None and isinstance(call, _Product):
                yield call, found
            elif found is not None and isinstance(call, _Composite):
                with self, torch.enable_grad():
                    repeated = call.in_parts()
                yield from self._backpropagate(repeated, found)


def _some(count: int, most: int, device: torch.device) -> Tensor:
    """At most `most` of `count` rows, in their order."""
    rows = torch.arange(count) if count <= most else torch.randperm(count)[:most].sort().values
    return rows.to(device)


def _matrix_product(place: Place, x: Tensor, matrix: Tensor, swapped: bool, output: Tensor) -> _Product:
    stack = len(matrix) if matrix.ndim == 3 and matrix.stride(0) else 1
    layout = (stack, *matrix.shape[-2:]), (matrix.stride(0), *matrix.stride()[-2:]), matrix.storage_offset()

    def rows(gradient: Tensor, most: int) -> tuple[Tensor, Tensor, float]:
        inputs, gradient = (
            each.reshape(stack, -1, each.shape[-1])
            for each in (x.detach(), gradient.mT if swapped else gradient)
        )
        chosen = _some(inputs.shape[1], most, x.device)
        return inputs[:, chosen], gradient[:, chosen], inputs.shape[1] / len(chosen)

    view = methodcaller("as_strided", *layout)
    return _Product(place, layout, view, rows, matrix.shape[-2], 1, False, None, output)


def _convolution(place: Place, arguments: dict[str, Any], output: Tensor) -> _Product:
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
        patches = _patches(field, kernel, arguments).movedim(1, 1 + len(kernel))
        both = [
            each[chosen].reshape(len(chosen[0]), groups, -1).transpose(0, 1) for each in (patches, points)
        ]
        return both[transposed], both[not transposed], count / len(chosen[0])

    patch = 1 if transposed else kernel.numel()
    return _Product(place, None, matrix, rows, x.shape[1] // groups * patch, patch, True, None, output)


def _patches(field: Tensor, kernel: Sequence[int], arguments: dict[str, Any]) -> Tensor:
    """A view (rows, channels, *positions, *kernel) of what a convolution's kernel covers at each position."""
    strides, paddings, dilations = ((arguments[key] * len(kernel))[: len(kernel)] for key in _GEOMETRY)
    field = nn.functional.pad(field, [side for padding in reversed(paddings) for side in (padding, padding)])
    for axis, (size, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True), 2):
        field = field.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return field
