"""What each of torch's basic operations does to the dimensions of its tensors.

The rules are optimistic: an operation that has none is taken to keep the dimensions whose sizes it keeps. A mistake
does no harm, since `finding` then verifies each width by running the model.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .dims import Dim, fix, joined, mark, product, unify

Shape = list[Dim]


@dataclass
class Operand:
    """A tensor as the trace knows it.

    Attributes:
        varies: Whether it depends on the batch.
        integral: Whether it holds whole numbers, as indices do.
        sources: The parameters and buffers that it was computed from, as a bit mask (see `Traced.bit`).
    """

    dims: Shape
    varies: bool = False
    integral: bool = False
    sources: int = 0


@dataclass
class Call:
    """One operation. `arguments` are by name, in order, with an `Operand` for each tensor."""

    name: str
    arguments: dict[str, Any]
    operands: list[Operand]
    sizes: list[Sequence[int]]
    place: str

    @property
    def first(self) -> Shape:
        return self.operands[0].dims

    @property
    def obstacle(self) -> str:
        return f"they pass through {self.name.strip('_')} in {self.place}"

    def axis(self, name: str = "dim") -> int:
        return int(self.arguments[name]) % max(len(self.first), 1)

    def fixed(self, sizes: Sequence[int]) -> Shape:
        return [Dim(size, self.obstacle) for size in sizes]


Rule = Callable[[Call], list[Shape]]
_RULES: dict[str, Rule] = {}
PRODUCTS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}
_STATISTICS = frozenset({"mean", "var", "std", "var_mean", "std_mean"})


def follow(call: Call) -> list[Shape]:
    """The dimensions of the call's results. What it shows of its operands' dimensions is recorded on them."""
    name = call.name.strip("_")
    if not call.operands or name.startswith("new_"):
        # Its sizes may have been read from other tensors.
        return [[Dim(size) for size in sizes] for sizes in call.sizes]
    rule = _RULES.get(name, _alike)
    if "batch_norm" in name:
        rule = _batch_norm
    elif name.startswith("scaled_dot_product") and "backward" not in name:
        rule = _attention
    shapes = rule(call) if all(0 not in sizes for sizes in call.sizes[:1]) else []
    return shapes + [call.fixed(sizes) for sizes in call.sizes[len(shapes) :]]


def work_of(call: Call, shapes: Sequence[Shape]) -> tuple[int, Shape]:
    """The dimensions with whose product the call's work grows, and its FLOPs for each entry of that product.

    Only multiplications by a matrix count as FLOPs. Any other operation takes as long as its largest tensor.
    """
    name = call.name.strip("_")
    if name in PRODUCTS:
        left, right = (call.arguments[key].dims for key in PRODUCTS[name])
        return 2, [*left, right[-1]]
    if name == "convolution":
        points = call.first if call.arguments["transposed"] else shapes[0]
        return 2, [*points, *call.arguments["weight"].dims[1:]]
    if name.startswith("scaled_dot_product"):  # the queries meet the keys, and the weights the values
        query, key, value = (each.dims for each in call.operands[:3])
        return 2, [*query[:-1], key[-2], joined([query[-1], value[-1]])]
    tensors = [*shapes, *(each.dims for each in call.operands if each.varies)]
    return 0, max(tensors, key=lambda shape: math.prod(dim.size for dim in shape), default=[])


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _broadcast(call: Call, shapes: Sequence[Shape], sizes: Sequence[int]) -> Shape:
    """Line `shapes` up from their ends with a result of `sizes`, and unify the dimensions that it keeps."""
    result: Shape = []
    for place, size in enumerate(sizes, -len(sizes)):
        met = [shape[place] for shape in shapes if len(shape) >= -place]
        kept = [dim for dim in met if dim.size == size]
        changed = [dim for dim in met if dim.size != size]
        fix(changed, call.obstacle)
        result.append(kept[0] if kept else Dim(size, call.obstacle * any(dim.size > 1 for dim in changed)))
        for dim in kept[1:]:
            unify(kept[0], dim)
    return result


def _alike(call: Call) -> list[Shape]:
    """Element-wise operations, pooling, padding, and all that work along the axes that they name."""
    if not call.sizes:
        return []
    name, rank, sizes = call.name.strip("_"), len(call.first), call.sizes[0]
    named = call.arguments.get("dim", call.arguments.get("dims"))
    axes = {axis % max(rank, 1) for axis in ([named] if isinstance(named, int) else named or ())}
    shapes = [each.dims for each in call.operands if not axes or len(each.dims) == rank]
    if axes and rank:
        worked_on = [shape[axis] for shape in shapes for axis in axes]
        if name in _STATISTICS and len(sizes) == rank:
            mark(worked_on, "normalised")
        elif sizes or any(each.varies for each in call.operands):
            fix(worked_on, call.obstacle)
        if len(sizes) == rank:
            stand_ins = call.fixed(sizes)
            shapes = [
                [stand_ins[at] if at in axes else dim for at, dim in enumerate(each)] for each in shapes
            ]
        else:
            shapes = [[dim for at, dim in enumerate(each) if at not in axes] for each in shapes]
    if max(map(len, shapes)) > len(sizes):
        # A weight that is reduced to one number is a penalty term, which works at any size.
        if sizes or any(each.varies for each in call.operands):
            fix([dim for shape in shapes for dim in shape], call.obstacle)
        return []
    result = _broadcast(call, shapes, sizes)
    if name in ("add", "sub") and len(call.operands) == 2 and all(each.varies for each in call.operands):
        # Only where both terms come from layers of their own, unlike in an activation such as x + tanh(x).
        mark([a for a, b in zip(*map(reversed, shapes), strict=False) if a is not b], "summed")
    elif name in ("bernoulli", "native_dropout"):
        mark(result, "dropout")
    return [result if each == sizes else call.fixed(each) for each in call.sizes]


@_rule("view", "unsafe_view", "reshape", "reshape_alias", "squeeze", "unsqueeze")
def _reshape(call: Call) -> list[Shape]:
    result = [Dim(size) for size in call.sizes[0]]
    old, new = [*call.first], [*result]
    while old and new:
        if (old[-1].size == 1) != (new[-1].size == 1):
            fix([(old if old[-1].size == 1 else new).pop()], call.obstacle)
            continue
        before, after = [old.pop()], [new.pop()]
        while (gap := product(before).size - product(after).size) and (new if gap > 0 else old):
            (after if gap > 0 else before).insert(0, (new if gap > 0 else old).pop())
        if gap:  # a view as another dtype
            fix([*before, *after], call.obstacle)
        else:
            unify(product(before), product(after))
    fix([*old, *new], call.obstacle)
    return [[dim.resolved for dim in result]]


@_rule("t", "transpose", "permute")
def _permute(call: Call) -> list[Shape]:
    order = [*range(len(call.first))]
    if "dim0" in call.arguments and order:
        one, other = call.axis("dim0"), call.axis("dim1")
        order[one], order[other] = other, one
    else:
        order = call.arguments.get("dims", order[::-1])
    return [[call.first[axis] for axis in order]]


@_rule("repeat")
def _repeat(call: Call) -> list[Shape]:
    times = call.arguments["repeats"]
    dims = [*call.fixed([1] * (len(times) - len(call.first))), *call.first]
    return [
        [product([Dim(count), dim]) if count > 1 else dim for count, dim in zip(times, dims, strict=True)]
    ]


def _with(shape: Shape, axis: int, dim: Dim) -> Shape:
    return [*shape[:axis], dim, *shape[axis + 1 :]]


@_rule("cat")
def _concatenate(call: Call) -> list[Shape]:
    sizes = call.sizes[0]
    axis = call.arguments["dim"] % len(sizes)
    shapes = [each.dims for each in call.operands if len(each.dims) == len(sizes)]
    whole = joined(shape[axis] for shape in shapes)
    return [_broadcast(call, [_with(shape, axis, whole) for shape in shapes], sizes)]


@_rule("stack")
def _stack(call: Call) -> list[Shape]:
    shape = _broadcast(call, [each.dims for each in call.operands], [dim.size for dim in call.first])
    shape.insert(call.arguments["dim"] % (len(shape) + 1), Dim(len(call.operands), call.obstacle))
    return [shape]


@_rule("split", "split_with_sizes", "unsafe_split", "glu")
def _split(call: Call) -> list[Shape]:
    axis = call.axis()
    whole, parts = call.first[axis], [Dim(sizes[axis]) for sizes in call.sizes]
    if "split_sizes" not in call.arguments and whole.size % parts[0].size == 0:
        # Equal chunks must stay equal.
        parts = parts[:1] * len(parts)
        unify(whole, product([Dim(whole.size // parts[0].size, call.obstacle), parts[0]]))
    else:
        unify(whole, joined(parts))
    return [_with(call.first, axis, part) for part in parts]


@_rule("slice")
def _slice(call: Call) -> list[Shape]:
    axis = call.axis()
    whole, part = call.first[axis], Dim(call.sizes[0][axis])
    start, _, step = slice(*(call.arguments[key] for key in ("start", "end", "step"))).indices(whole.size)
    if step == 1:
        unify(whole, joined([Dim(start), part, Dim(whole.size - start - part.size)]))
    elif part.size * step == whole.size:
        unify(whole, product([part, Dim(step, call.obstacle)]))
    else:
        fix([whole, part], call.obstacle)
    return [_with(call.first, axis, part.resolved)]


@_rule("index", "index_put")
def _index(call: Call) -> list[Shape]:
    indices = call.arguments["indices"]
    # A mask takes up as many axes as it has.
    taken = sum(1 if each is None or each.integral else len(each.dims) for each in indices)
    leading = next(at for at, each in enumerate(indices) if each is not None)
    before, after = call.first[:leading], call.first[taken:]
    fix(call.first[leading:taken], call.obstacle)
    if values := call.arguments.get("values"):
        _broadcast(call, [after, values.dims], [dim.size for dim in after])
        return [call.first]
    sizes = call.sizes[0]
    shape = [*before, *call.fixed(sizes[leading : len(sizes) - len(after)]), *after]
    return [_broadcast(call, [shape], sizes)]


@_rule("embedding")
def _embedding(call: Call) -> list[Shape]:
    rows, columns = call.first
    fix([rows], "they are the rows of an embedding")
    return [[*call.operands[1].dims, columns]]


@_rule(*PRODUCTS)
def _multiply(call: Call) -> list[Shape]:
    left, right = (call.arguments[key] for key in PRODUCTS[call.name.strip("_")])
    unify(left.dims[-1], right.dims[-2])
    shape = [*left.dims[:-1], right.dims[-1]]
    if len(shape) == 3:
        unify(left.dims[0], right.dims[0])
        if left.varies and right.varies:
            mark(shape[:1], "heads")
    added = [call.first] if len(call.operands) == 3 else []
    return [_broadcast(call, [shape, *added], call.sizes[0])]


def is_depthwise(groups: int, in_channels: int) -> bool:
    return 1 < groups == in_channels


@_rule("convolution")
def _convolve(call: Call) -> list[Shape]:
    (rows, channels, *space), (outer, inner, *kernel) = call.first, call.arguments["weight"].dims
    fix([*space, *kernel], call.obstacle)
    count = call.arguments["groups"]
    depthwise = is_depthwise(count, channels.size)
    groups, share = Dim(count, "" if depthwise else call.obstacle), Dim(outer.size // count)
    grouped = [groups] * (count > 1)
    unify(outer, product([*grouped, share]))
    read, made = outer, product([*grouped, inner])
    if not call.arguments["transposed"]:
        read, made = made, read
    unify(channels, read)
    if depthwise:
        fix([share, inner], call.obstacle)
    if bias := call.arguments["bias"]:
        unify(made, bias.dims[0])
    return [[rows, made, *call.fixed(call.sizes[0][2:])]]


def _batch_norm(call: Call) -> list[Shape]:
    if len(call.first) < 2 or [dim.size for dim in call.first] != [*call.sizes[0]]:
        return _alike(call)
    for each in call.operands[1:]:
        if [dim.size for dim in each.dims] == [call.first[1].size]:
            unify(call.first[1], each.dims[0])
    return [call.first]


@_rule("native_group_norm")
def _group_norm(call: Call) -> list[Shape]:
    channels, count = call.first[1], call.arguments["group"]
    if 1 < count < channels.size:
        unify(channels, product([Dim(count, call.obstacle), Dim(channels.size // count)]))
    mark([channels], "normalised")
    return _batch_norm(call)


@_rule("native_layer_norm", "fused_rms_norm")
def _layer_norm(call: Call) -> list[Shape]:
    mark(call.first[-len(call.arguments["normalized_shape"]) :], "normalised")
    return [_broadcast(call, [each.dims for each in call.operands], call.sizes[0])]


def _attention(call: Call) -> list[Shape]:
    query, key, value, *masks = (each.dims for each in call.operands)
    fix([query[-1], key[-1], value[-1]], "they lie within an attention head")
    heads = key[-3]
    unify(heads, value[-3])
    if query[-3].size > heads.size:  # several queries share each key
        heads = product([heads, Dim(query[-3].size // heads.size, "they share an attention head's keys")])
    unify(query[-3], heads)
    mark([heads], "heads")
    _broadcast(call, [query[:-2], *(mask[:-2] for mask in masks)], call.sizes[0][:-2])
    return [[*query[:-1], value[-1]]]
