"""From gate logits to the probability of reaching each leaf, for trees of any shape.

A leaf's *path probability* is the product of the gates' probabilities along its path from the root. The index tables
that compute it are built once for each shape of the tree. Nodes come first and rows last in every tensor, so that
picking nodes copies contiguous memory.
"""

from collections.abc import Callable
from functools import reduce
from itertools import accumulate, chain, groupby, zip_longest
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, logsigmoid, pad

from zoo.callbacks.edits import EXTRA_STATE, TensorEdit
from zoo.models.numerics.precision import TINY, at_least_float32, exact_product
from zoo.models.trees.topology import Topology

T = TypeVar("T")


class Router(nn.Module):
    """Holds a `Topology` and routes through it. A row goes right with probability sigmoid(logit).

    The shape is extra state rather than a buffer, which weight averaging would blend.
    """

    def __init__(self, topology: Topology) -> None:
        super().__init__()
        self.set_extra_state(topology.to_tensor())

    def get_extra_state(self) -> Tensor:
        return self.topology.to_tensor()

    def set_extra_state(self, state: Tensor) -> None:
        self.topology = Topology.from_tensor(state)
        self._tables: dict[Any, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        # The tables may lie on a GPU that the model has left.
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_tables": {}}

    def reshape(self, topology: Topology) -> TensorEdit:
        """The part of an edit that gives this router another shape."""
        return TensorEdit(self, EXTRA_STATE, topology.to_tensor())

    def forward(self, logits: Tensor, log: bool = False) -> Tensor:
        """Path probabilities (leaves, rows), or their logs, from `logits` (gates, rows). Never half precision."""
        logits = at_least_float32(logits)
        return self.table(_PathProduct, logits)(logits, log)

    def sum_by_side(self, per_leaf: Tensor) -> Tensor:
        """Sums (leaves, rows) over the leaves to the left and to the right of each gate, (2, gates, rows)."""
        return self.table(_PathProduct, per_leaf).sum_up(per_leaf)

    def descend(self, x: Tensor, go_right: Callable[[Tensor], Tensor]) -> Tensor:
        """The one leaf of a single tree that each row of `x` reaches, (rows,).

        `go_right` takes the gate at which each row stands, and answers for each row.
        """
        n_gates, children = self.topology.n_gates, self.table(_children, x)
        node = torch.zeros(x.shape[0], dtype=torch.long, device=x.device)
        for _ in range(self.topology.depth):
            node = children.index_select(0, 2 * node + go_right(node.clamp_max(n_gates - 1)))
        return node - n_gates

    def imbalance(self, path_prob: Tensor) -> Tensor:
        """Frosst and Hinton's penalty on gates that send most of their rows one way, halved at each level."""
        sides, discount = self.table(_sides, path_prob)
        mass = exact_product(sides, path_prob.sum(-1)) + TINY
        return (discount * (mass.sum(0).log() - mass.log().mean(0))).sum()

    def blend_by_tree(self, logits: Tensor, values: Tensor) -> Tensor:
        """Each tree's leaf `values` (leaves, k), weighted by their path probabilities, (trees, k, rows)."""
        logits = at_least_float32(logits)
        paths, (leaves, used) = self.table(_PathsByTree, logits), self.table(_slots, logits)
        values = values.index_select(0, leaves).unflatten(0, used.shape[:2]) * used
        return exact_product(values.mT, paths(logits, False).unflatten(0, used.shape[:2]))

    def prepare(self, like: Tensor, by_tree: bool = False) -> None:
        """Builds the tables of `forward`, or those of `blend_by_tree`, for logits `like` these."""
        for make in (_PathsByTree, _slots) if by_tree else (_PathProduct,):
            self.table(make, like)

    def table(self, make: Callable[[Topology, Tensor], T], like: Tensor) -> T:
        """`make(topology, like)`, kept until the shape changes."""
        key = make, like.dtype, like.device
        if key not in self._tables:
            self._tables[key] = _lasting_table(make, self.topology, like)
        table: T = self._tables[key]
        return table


def both_sides(logits: Tensor, log: bool = False) -> Tensor:
    """The probabilities (2, ...) of going left and right, or their logs. 1 - sigmoid would round a small one to 0."""
    signed = torch.stack([-logits, logits])
    return logsigmoid(signed) if log else signed.sigmoid_()


class _PathProduct:
    """The product of the gates' probabilities along each path of one `Topology`, at a cost that follows its nodes."""

    def __init__(self, topology: Topology, like: Tensor) -> None:
        def indices(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=like.device)

        n_gates, depths = topology.n_gates, [len(path) for path in topology.gate_paths]
        order = sorted(range(n_gates), key=depths.__getitem__)
        # A table has a line for each edge: all left ones with the gates in this order, then all right ones.
        line = {2 * gate + side: side * n_gates + at for at, gate in enumerate(order) for side in (0, 1)}
        levels = [[*gates] for _, gates in groupby(order, depths.__getitem__)]
        self._order = indices(order)
        self._level_sizes = [*map(len, levels)]
        self._parents = [indices([line[topology.gate_edges[gate]] for gate in gates]) for gates in levels[1:]]
        paths = self._wanted(topology)
        self._paths = [[line[edge] for edge in path] for path in paths]
        self._leaves = indices([path[-1] if path else 0 for path in self._paths])
        self._lone = indices([leaf for leaf, path in enumerate(paths) if not path])

        # The leaves under each edge, in the form that `embedding_bag` sums over.
        under: list[list[int]] = [[] for _ in range(2 * n_gates)]
        for leaf, path in enumerate(paths):
            for edge in path:
                under[edge % 2 * n_gates + edge // 2].append(leaf)
        self._under, self._starts = indices([*chain(*under)]), indices([0, *accumulate(map(len, under))][:-1])

    def __call__(self, logits: Tensor, log: bool) -> Tensor:
        """With `log`, gives the logarithms, which tell apart probabilities too small for a float."""
        certain = float(not log)
        if not self._level_sizes:
            lone = logits.new_full((len(self._leaves), logits.shape[1]), certain)
            # The empty sum keeps the gates in the graph, where DDP looks for them.
            return lone if torch.compiler.is_exporting() else lone + logits.sum()
        if torch.compiler.is_exporting():
            # ONNX cannot write in place. This takes each path's first edge, then its second, and so on.
            sides = both_sides(logits, log).index_select(1, self._order)
            edges = pad(sides.flatten(0, 1), (0, 0, 0, 1), value=certain)
            turns = zip_longest(*self._paths, fillvalue=edges.shape[0] - 1)
            factors = (edges.index_select(0, torch.tensor(turn)) for turn in turns)
            return reduce(torch.add if log else torch.mul, factors)
        path_prob: Tensor = _Differentiable.apply(logits, self, log)  # type: ignore[no-untyped-call]
        return path_prob

    def multiply_down(self, sides: Tensor, log: bool) -> Tensor:
        """A level at a time, each edge's probability (2, gates, rows) is multiplied by that of reaching its gate."""
        sides, multiply = sides.index_select(1, self._order), Tensor.add_ if log else Tensor.mul_
        edges, levels = sides.flatten(0, 1), sides.split_with_sizes(self._level_sizes, 1)
        for level, parents in zip(levels[1:], self._parents, strict=True):
            multiply(level, edges.index_select(0, parents))
        path_prob = edges.index_select(0, self._leaves)
        return path_prob.index_fill_(0, self._lone, float(not log)) if len(self._lone) else path_prob

    def sum_up(self, per_leaf: Tensor) -> Tensor:
        sums = embedding_bag(self._under, per_leaf.contiguous(), self._starts, mode="sum")
        return torch.unflatten(sums, 0, (2, -1))

    def _wanted(self, topology: Topology) -> list[tuple[int, ...]]:
        return topology.leaf_paths


class _PathsByTree(_PathProduct):
    """The same for a forest, with each tree padded to equally many leaves, as `_slots` lists them."""

    def _wanted(self, topology: Topology) -> list[tuple[int, ...]]:
        return [topology.leaf_paths[leaf] for leaves in _padded_trees(topology) for leaf in leaves]


class _Differentiable(torch.autograd.Function):
    """The path product, with its gradient written out, which saves autograd a node for each level.

    With p = sigmoid(logit), a leaf's log-probability has the slope 1 - p in the logit of a gate at which its path
    goes right, and -p where it goes left.
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, paths: _PathProduct, log: bool) -> Tensor:
        sides = both_sides(logits, log)
        path_prob = paths.multiply_down(sides, log)
        context.save_for_backward(logits, sides, path_prob)
        context.paths, context.log = paths, log
        return path_prob

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        logits, sides, path_prob = context.saved_tensors
        left, right = context.paths.sum_up(gradient if context.log else path_prob * gradient)
        if context.log or torch.is_grad_enabled():  # a second derivative needs a function of the logits
            return right.lerp(-left, logits.sigmoid()), None, None
        return (right * sides[0]).addcmul_(left, sides[1], value=-1), None, None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _lasting_table(make: Callable[[Topology, Tensor], T], topology: Topology, like: Tensor) -> T:
    """Neither traced by a compiler nor tied to inference mode, since it outlives the call that needs it."""
    with torch.inference_mode(False):
        return make(topology, like)


def leaves_under_edges(topology: Topology, like: Tensor) -> Tensor:
    """(2 * gates, leaves): 1 where the leaf lies under the edge."""
    cells = [
        edge * topology.n_leaves + leaf for leaf, path in enumerate(topology.leaf_paths) for edge in path
    ]
    under = torch.zeros(2 * topology.n_gates, topology.n_leaves, dtype=like.dtype)
    under.view(-1)[cells] = 1
    return under.to(like.device)


def _children(topology: Topology, like: Tensor) -> Tensor:
    """The node under each edge, gates numbered before leaves. Both edges of a leaf lead back to it."""
    edges = topology.gate_edges + topology.leaf_edges
    under = {edge: node for node, edge in enumerate(edges)}
    return torch.tensor([under.get(edge, edge // 2) for edge in range(2 * len(edges))], device=like.device)


def _sides(topology: Topology, like: Tensor) -> tuple[Tensor, Tensor]:
    under = leaves_under_edges(topology, like)
    discount = like.new_tensor([0.5 ** len(path) for path in topology.gate_paths])
    return torch.stack([under[0::2], under[1::2]]), discount


def _slots(topology: Topology, like: Tensor) -> tuple[Tensor, Tensor]:
    """The leaf in each slot (trees * slots,), and which slots are in use (trees, slots, 1)."""
    leaves = torch.tensor(_padded_trees(topology))
    used = torch.arange(leaves.shape[1]) < torch.tensor([*map(len, topology.trees)])[:, None]
    return leaves.flatten().to(like.device), used[..., None].to(like)


def _padded_trees(topology: Topology) -> list[list[int]]:
    """Each tree's leaves, in equally many slots. A smaller tree repeats its first."""
    slots = max(map(len, topology.trees))
    return [leaves + leaves[:1] * (slots - len(leaves)) for leaves in topology.trees]
