"""Following every dimension of a module's tensors through the operations of a training step."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...edits import Place, own_tensors
from ...probing.batches import shortened, tensors_within
from ...probing.latency import signature
from ...probing.probe import Probe
from ...stacks.numbering import Numbering
from ...trainer.internals import WRAPPED, OperationWatch
from .dims import Dim, fix
from .operations import PRODUCTS, Call, Operand, follow, is_depthwise, work_of
from .skips import Skip, Skips, main_tensor


@dataclass
class Traced:
    """What a trace has learnt of one parameter or buffer.

    Attributes:
        layer: The name of its module.
        read: The axes along which it, as a layer's weight, sums its inputs. A kernel's follow the channels'.
        made: The axes along which that layer's outputs lie.
        used: The number of the first operation that used it, if any has.
        tied: Whether it is held in another place too.
        repeated: Whether it is such a second place, which adds no parameters.
        follows: Whether it belongs to a twin, and so has the dimensions of the tensor that it follows.
        learns: Whether it gets a gradient from the loss.
        bit: A power of two, which stands for it in a bit mask of tensors.
    """

    layer: str
    dims: list[Dim]
    read: tuple[int, ...] = ()
    made: set[int] = field(default_factory=set)
    used: int | None = None
    tied: bool = False
    repeated: bool = False
    follows: bool = False
    learns: bool = False
    bit: int = 0


class Operation(NamedTuple):
    """One basic operation within `module`. Its work grows with the product of `dims`, at `flops` for each entry."""

    module: nn.Module
    signature: Hashable
    flops: int
    dims: list[Dim]


@dataclass
class Trace:
    """What a step has shown.

    Attributes:
        tensors: What is known of each parameter and buffer.
        inputs: The dimensions of what each submodule was given.
        uses: For each operation that applies weights to activations, those weights and the ones that had made the
            activations. Both are bit masks.
        paths: The name of each submodule.
        skips: The submodules that were called, each with its kind of skip connection, if it has one.
        operations: In their order. Only `trace_inference` records them.
    """

    tensors: dict[Place, Traced] = field(default_factory=dict)
    paths: dict[nn.Module, str] = field(default_factory=dict)
    inputs: dict[nn.Module, list[Dim]] = field(default_factory=dict)
    uses: set[tuple[int, int]] = field(default_factory=set)
    skips: dict[nn.Module, Skip | None] = field(default_factory=dict)
    operations: list[Operation] = field(default_factory=list)

    def has_modules_of(self, root: nn.Module) -> bool:
        """Whether no block has come or gone since."""
        return [*map(id, self.paths)] == [*map(id, root.modules())]

    def ties(self, pairs: Iterable[tuple[Place, Place]]) -> bool:
        """Whether the step needs the two parameters of each pair to have the same shape."""
        return all(
            {*pair} <= self.tensors.keys()
            and all(
                a.resolved is b.resolved for a, b in zip(*(self.tensors[at].dims for at in pair), strict=True)
            )
            for pair in pairs
            if isinstance(pair[1].tensor, nn.Parameter)
        )


def hookable(root: nn.Module) -> list[nn.Module]:
    return [each for each in root.modules() if not isinstance(each, torch.jit.ScriptModule)]


class WeightWatch(OperationWatch):
    """Sees each operation, and recognises views and casts of a parameter. Make it within a trial."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # Each tensor is kept, so that its id is not used again.
        self._weights: dict[int, tuple[Place, Tensor]] = {
            id(each): (Place(module, name), each)
            for module in root.modules()
            for name, each in module.named_parameters(recurse=False, remove_duplicate=False)
        }

    def place_of(self, tensor: Tensor | None) -> Place | None:
        return self._weights.get(id(tensor), (None,))[0]

    def viewed(self, tensor: Tensor, result: Any) -> None:
        if place := self.place_of(tensor):
            self._weights |= {id(each): (place, each) for each in tensors_within(result)}

    def after(self, name: str, arguments: dict[str, Any], result: Any) -> None:
        place = self.place_of(arguments["self"]) if name == "_to_copy" else None
        if place and result.stride() == arguments["self"].stride() and result.numel() == place.tensor.numel():
            self.viewed(arguments["self"], result)

    def factors(self, name: str, arguments: dict[str, Any]) -> tuple[Place, Tensor, Tensor, bool] | None:
        """A matrix product's weight, its input (..., rows, in) and matrix (..., in, out), and whether they swapped."""
        left, right = (arguments[key] for key in PRODUCTS[name])
        on_left, on_right = self.place_of(left), self.place_of(right)
        if on_right and not on_left:
            return on_right, left, right, False
        return (on_left, right.mT, left.mT, True) if on_left and not on_right else None


def trace(probe: Probe, ends_fixed: bool, twins: Mapping[Place, Place], numbering: Numbering) -> Trace:
    """Trace the step on short rows, so that the time and the memory do not grow with their length.

    If that leaves a matrix unused, such as an expert that no token chose, the probe's first batch is traced instead.
    """
    if shortened(probe.example):
        found = _trace(probe, probe.short_batch, ends_fixed, twins, numbering)
        trained = (each for at, each in found.tensors.items() if at.tensor.requires_grad)
        if all(each.used or each.tied for each in trained if each.dims[1:]):
            return found
    return _trace(probe, probe.batches[0], ends_fixed, twins, numbering)


@torch.enable_grad()
def _trace(
    probe: Probe, batch: Any, ends_fixed: bool, twins: Mapping[Place, Place], numbering: Numbering
) -> Trace:
    """Run the batch in eval mode and as it trains, since a second head may run in one of them only."""
    root = probe.module
    found = _untraced(root, numbering)
    for own, its in twins.items():
        if own in found.tensors:
            found.tensors[own].dims, found.tensors[own].follows = found.tensors[its].dims, True
    for keep_modes in (False, True):
        with (
            probe.whole_graph(),
            probe.trial(keep_modes=keep_modes),
            probe.without_activations(),
            _Tracer(root, found, batch, twins) as tracer,
        ):
            if ends_fixed:
                model = getattr(root, WRAPPED, root)
                vars(model)["forward"] = partial(tracer.fix_ends, model.forward)
            loss = probe.batch_loss(batch)
        for place in filter(None, map(tracer.place_of, _leaves(loss))):
            found.tensors[place].learns = True
    return found


def trace_inference(probe: Probe) -> Trace:
    """The operations of the step on the probe's example, in eval mode."""
    found = _untraced(probe.module, Numbering())
    with probe.inference_trial(), _Tracer(probe.module, found, probe.example, {}, with_work=True):
        probe.infer()
    return found


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    """The tensors that would get a gradient from `loss`."""
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
            yield from tensors_within(getattr(node, "variable", None))


def _untraced(root: nn.Module, numbering: Numbering) -> Trace:
    paths = numbering.paths(root)
    found: dict[Place, Traced] = {}
    first_holder: dict[Tensor, Traced] = {}
    stored = {id(each) for each in root.state_dict(keep_vars=True).values()}
    for module, path in paths.items():
        for name, tensor in own_tensors(module).items():
            traced = Traced(path, [*map(Dim, tensor.shape)], bit=1 << len(found))
            found[Place(module, name)] = traced
            if (first := first_holder.setdefault(tensor, traced)) is not traced:
                first.tied = traced.tied = traced.repeated = True
                traced.dims, traced.bit = first.dims, first.bit
            if id(tensor) not in stored or isinstance(module, torch.jit.ScriptModule):
                fix(traced.dims, f"{traced.layer}.{name} would not follow")
    return Trace(found, paths)


class _Tracer(WeightWatch):
    """Gives each tensor of a forward pass symbolic dimensions, and fills in `trace`."""

    def __init__(
        self, root: nn.Module, trace: Trace, batch: Any, twins: Mapping[Place, Place], with_work: bool = False
    ) -> None:
        super().__init__(root)
        self._found = found = trace.tensors
        self._inputs, self._uses = trace.inputs, trace.uses
        self._count = 0
        self._held = {id(place.tensor): traced for place, traced in found.items()}
        self._operations = trace.operations if with_work else None
        self._viewed = False
        self._skips = Skips({at: each.bit for at, each in found.items() if each.dims[1:]}, trace.skips)
        # The references are weak, so that activations are freed. They tell whether an id has been used again.
        self._known = {
            id(at.tensor): (weakref.ref(at.tensor), Operand(each.dims, sources=each.bit))
            for at, each in found.items()
        }
        for own in twins.keys() - found.keys():  # of a twin that is no submodule
            self._known[id(own.tensor)] = weakref.ref(own.tensor), Operand(found[twins[own]].dims)
            self._weights[id(own.tensor)] = twins[own], own.tensor
        for tensor in tensors_within(batch):
            operand = self._operand(tensor)
            operand.varies = True
            fix(operand.dims, "they are the module's input, or meet its batch")
        self._places: list[tuple[nn.Module, str]] = [(root, type(root).__name__)]
        # By id, since the hash of a torchmetrics Metric changes with its state.
        paths = {id(module): path for module, path in trace.paths.items()}
        for module in hookable(root)[1:]:
            name = f"{type(module).__name__} {paths.get(id(module))!r}"
            module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True)
            module.register_forward_hook(self._leave, always_call=True)

    def fix_ends(self, forward: Callable[..., Any], /, *inputs: Any, **named: Any) -> Any:
        output = forward(*inputs, **named)
        for tensor in tensors_within([inputs, named, output]):
            fix(self._operand(tensor).dims, "they are the module's input or output")
        return output

    def _enter(self, place: str, module: nn.Module, inputs: Any, named: Any) -> None:
        self._places.append((module, place))
        self._skips.enter(module, self._main_operand([inputs, named]))
        for tensor in tensors_within(inputs):
            self._inputs.setdefault(module, []).extend(self._operand(tensor).dims)

    def _leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if self._places[-1][0] is module:  # else an earlier hook has failed
            self._places.pop()
            self._skips.leave(self._main_operand(output))

    def _main_operand(self, values: Any) -> Operand | None:
        return None if (tensor := main_tensor(values)) is None else self._operand(tensor)

    def _operand(self, tensor: Tensor) -> Operand:
        if id(tensor) not in self._known or self._known[id(tensor)][0]() is not tensor:
            self._remember(tensor, [*map(Dim, tensor.shape)], varies=False)
        return self._known[id(tensor)][1]

    def _remember(self, tensor: Tensor, dims: list[Dim], varies: bool, sources: int = 0) -> None:
        integral = tensor.dtype in (torch.int32, torch.int64)
        self._known[id(tensor)] = weakref.ref(tensor), Operand(dims, varies, integral, sources)

    def _symbolic(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [*map(self._symbolic, value)]
        return self._operand(value) if isinstance(value, Tensor) else value

    def viewed(self, tensor: Tensor, result: Any) -> None:
        super().viewed(tensor, result)
        self._viewed = True

    def after(self, name: str, arguments: dict[str, Any], result: Any) -> None:
        super().after(name, arguments, result)
        inputs, outputs = [*tensors_within(arguments)], [*tensors_within(result)]
        self._count += 1
        for traced in filter(None, (self._held.get(id(each)) for each in inputs)):
            traced.used = traced.used or self._count
        symbols = {key: self._symbolic(value) for key, value in arguments.items()}
        operands = [*map(self._operand, inputs)]
        call = Call(name, symbols, operands, [each.shape for each in outputs], self._places[-1][1])
        try:
            shapes = follow(call)
            self._note_layer(call, arguments)
            if self._operations is not None:
                flops, dims = (0, []) if self._viewed else work_of(call, shapes)
                kind = signature(name, arguments, result)
                self._operations.append(Operation(self._places[-1][0], kind, flops, dims))
        except (LookupError, TypeError, ValueError):
            # A custom operation that shares the name of one of torch's.
            fix([dim for each in operands for dim in each.dims], call.obstacle)
            shapes = [*map(call.fixed, call.sizes)]
        self._viewed = False
        if name.strip("_") == "add" and len(operands) == 2 and all(each.varies for each in operands):
            self._skips.add(*operands)
        weights, sources = (
            reduce(or_, (each.sources for each in operands if each.varies == varies), 0)
            for varies in (False, True)
        )
        self._uses.add((weights, sources))
        varies = any(each.varies for each in operands)
        for tensor, dims in zip(outputs, shapes, strict=True):
            # A weight that is updated in place, as a twin's is, remains just that weight.
            held = self._held.get(id(tensor))
            self._remember(tensor, dims, varies, held.bit if held else weights | sources)

    def _note_layer(self, call: Call, arguments: dict[str, Any]) -> None:
        """Record along which axes a weight reads and makes units. Any other sum over units fixes them."""
        computed = f"{call.place} multiplies them by something other than a plain weight"
        if call.name in PRODUCTS:
            left, right = (call.arguments[key].dims for key in PRODUCTS[call.name])
            if factors := self.factors(call.name, arguments):
                place, _, matrix, swapped = factors
                traced, dims = self._found[place], left[::-1][:2] if swapped else right[-2:]
                read, made = (_axes(place.tensor, traced, matrix, at, dims[at]) for at in (-2, -1))
                traced.made.update(made)
                if read and traced.read in ((), read):
                    traced.read = read
                    return
            fix(left[-1:], computed)
        elif call.name == "convolution" and not is_depthwise(arguments["groups"], call.first[1].size):
            weight, transposed = arguments["weight"], arguments["transposed"]
            if (holder := self.place_of(weight)) and holder.tensor.shape == weight.shape:
                self._found[holder].read = int(not transposed), *range(2, weight.ndim)
                self._found[holder].made.add(int(transposed))
            else:
                fix(call.first[1:2], computed)
        elif call.name == "embedding" and (holder := self.place_of(arguments["weight"])):
            self._found[holder].made.add(holder.tensor.ndim - 1)


def _axes(weight: Tensor, traced: Traced, view: Tensor, axis: int, dim: Dim) -> tuple[int, ...]:
    """The axis of `weight` along which `axis` of its `view` runs, if there is one."""
    size = view.shape[axis]
    alike = [at for at in range(weight.ndim) if weight.shape[at] == size]
    if size == 1:  # its stride says nothing
        return tuple(at for at in alike if traced.dims[at].resolved is dim.resolved)[:1]
    return tuple(at for at in alike if weight.stride(at) == view.stride(axis))[:1]
