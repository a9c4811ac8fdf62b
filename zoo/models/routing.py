"""From gate logits to the probability of reaching each leaf, for trees of any shape.

Nodes come first and rows last in every tensor, so that picking nodes copies whole lines of memory.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from zoo.callbacks.edits import EXTRA_STATE, TensorEdit
from zoo.models.task import at_least_float32, exact_product
from zoo.models.topology import ROOT, Topology

# The product with the path matrix grows with the square of the leaves, the pass by levels in proportion.
_MOST_LEAVES_FOR_PRODUCT = 96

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

    def reshape(self, topology: Topology) -> TensorEdit:
        """The part of an edit that gives this router another shape."""
        return TensorEdit(self, EXTRA_STATE, topology.to_tensor())

    def forward(self, logits: Tensor) -> Tensor:
        """Log arrival probabilities (..., leaves, rows), from `logits` (..., gates, rows). Never half precision."""
        logits = at_least_float32(logits)
        if not self.topology.n_gates and torch.compiler.is_exporting():  # ONNX cannot reshape empty logits
            return logits.new_zeros(*logits.shape[:-2], self.topology.n_leaves, logits.shape[-1])
        right = logsigmoid(logits)
        if self.topology.n_leaves <= _MOST_LEAVES_FOR_PRODUCT:
            # log(1 - sigmoid(z)) = log sigmoid(z) - z. Edges side by side make equal subtrees round alike.
            edges = torch.stack([right - logits, right], -2).flatten(-3, -2)
            return exact_product(self._table(_path_matrix, logits), edges)
        edge_order, level_sizes, parents, leaf_order, n_roots = self._table(_levels, logits)
        edges = torch.cat([right - logits, right], -2).index_select(-2, edge_order)
        levels = [logits.new_zeros(*logits.shape[:-2], n_roots, logits.shape[-1])]
        for into_level, above in zip(edges.split(level_sizes, -2), parents, strict=True):
            levels.append(levels[-1].index_select(-2, above) + into_level)
        return torch.cat(levels, -2).index_select(-2, leaf_order)

    def descend(self, x: Tensor, go_right: Callable[[Tensor], Tensor]) -> Tensor:
        """The one leaf of a single tree that each row of `x` reaches, (rows,).

        `go_right` takes the gate at which each row stands, and answers for each row.
        """
        n_gates, children = self.topology.n_gates, self._table(_children, x)
        node = torch.zeros(x.shape[0], dtype=torch.long, device=x.device)
        for _ in range(self.topology.depth):
            node = children.index_select(0, 2 * node + go_right(node.clamp_max(n_gates - 1)))
        return node - n_gates

    def imbalance(self, log_arrival: Tensor) -> Tensor:
        """Frosst and Hinton's penalty on gates that send most of their rows one way, halved at each level."""
        sides, discount = self._table(_sides, log_arrival)
        mass = exact_product(sides, log_arrival.exp().sum(-1)) + 1e-12
        return (discount * (mass.sum(0).log() - mass.log().mean(0))).sum()

    def by_tree(self, per_leaf: Tensor, zero_padded: bool = False) -> Tensor:
        """Regroup (leaves, n) as (trees, slots, n). A smaller tree's spare slots repeat a leaf, or are zero."""
        leaves, used, _ = self._table(_slots, per_leaf)
        grouped = per_leaf.index_select(0, leaves).unflatten(0, used.shape[:2])
        return grouped * used if zero_padded else grouped

    def by_leaf(self, per_slot: Tensor) -> Tensor:
        """Undo `by_tree`."""
        return per_slot.flatten(0, 1)[self._table(_slots, per_slot)[2]]

    def _table(self, make: Callable[[Topology, Tensor], T], like: Tensor) -> T:
        key = make, like.dtype, like.device
        if key not in self._tables:
            with torch.inference_mode(False):
                self._tables[key] = make(self.topology, like)
        table: T = self._tables[key]
        return table


def leaves_under_edges(topology: Topology, like: Tensor) -> Tensor:
    """(2 * gates, leaves): 1 where the leaf lies under the edge."""
    cells = [
        edge * topology.n_leaves + leaf for leaf, path in enumerate(topology.leaf_paths) for edge in path
    ]
    under = torch.zeros(2 * topology.n_gates, topology.n_leaves, dtype=like.dtype)
    under.view(-1)[cells] = 1
    return under.to(like.device)


def _path_matrix(topology: Topology, like: Tensor) -> Tensor:
    return leaves_under_edges(topology, like).T.contiguous()


def _children(topology: Topology, like: Tensor) -> Tensor:
    """The node under each edge, gates numbered before leaves. Both edges of a leaf lead back to it."""
    edges = topology.gate_edges + topology.leaf_edges
    under = {edge: node for node, edge in enumerate(edges)}
    return torch.tensor([under.get(edge, edge // 2) for edge in range(2 * len(edges))], device=like.device)


def _sides(topology: Topology, like: Tensor) -> tuple[Tensor, Tensor]:
    under = leaves_under_edges(topology, like)
    return torch.stack([under[0::2], under[1::2]]), like.new_tensor(
        [0.5 ** len(p) for p in topology.gate_paths]
    )


def _slots(topology: Topology, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each slot's leaf, which slots are in use, and each leaf's slot."""
    trees: dict[int, list[int]] = {}
    for leaf, path in enumerate(topology.leaf_paths):
        trees.setdefault(path[0] // 2 if path else ~leaf, []).append(leaf)
    leaves = nn.utils.rnn.pad_sequence(
        [*map(torch.tensor, trees.values())], batch_first=True, padding_value=-1
    )
    slots = leaves.flatten().argsort()[-topology.n_leaves :]
    return (
        leaves.flatten().clamp_min(0).to(like.device),
        (leaves >= 0)[..., None].to(like),
        slots.to(like.device),
    )


def _levels(topology: Topology, like: Tensor) -> tuple[Tensor, list[int], list[Tensor], Tensor, int]:
    edges = topology.gate_edges + topology.leaf_edges
    levels: list[list[int]] = [[] for _ in range(topology.depth + 1)]
    for node, path in enumerate(topology.gate_paths + topology.leaf_paths):
        levels[len(path)].append(node)
    in_level = {node: place for level in levels for place, node in enumerate(level)}
    order = [node for level in levels for node in level]
    overall = {node: place for place, node in enumerate(order)}

    def index(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=like.device)

    return (
        index(
            [edges[node] // 2 + edges[node] % 2 * topology.n_gates for node in order if edges[node] != ROOT]
        ),
        [len(level) for level in levels[1:]],
        [index([in_level[edges[node] // 2] for node in level]) for level in levels[1:]],
        index([overall[topology.n_gates + leaf] for leaf in range(topology.n_leaves)]),
        len(levels[0]),
    )
