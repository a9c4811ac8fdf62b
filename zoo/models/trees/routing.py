"""From gate logits to the probability of reaching each leaf, for trees of any shape.

Nodes come first and rows last in every tensor, so that picking nodes copies whole lines of memory.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from zoo.callbacks.edits import EXTRA_STATE, TensorEdit
from zoo.models.products import exact_product
from zoo.models.task import at_least_float32
from zoo.models.trees.path_probability import Arrival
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
        """Arrival probabilities (leaves, rows), or their logs, from `logits` (gates, rows). Never half precision."""
        logits = at_least_float32(logits)
        return self.table(Arrival, logits)(logits, log)

    def descend(self, x: Tensor, go_right: Callable[[Tensor], Tensor]) -> Tensor:
        """The one leaf of a single tree that each row of `x` reaches, (rows,).

        `go_right` takes the gate at which each row stands, and answers for each row.
        """
        n_gates, children = self.topology.n_gates, self.table(_children, x)
        node = torch.zeros(x.shape[0], dtype=torch.long, device=x.device)
        for _ in range(self.topology.depth):
            node = children.index_select(0, 2 * node + go_right(node.clamp_max(n_gates - 1)))
        return node - n_gates

    def imbalance(self, arrival: Tensor) -> Tensor:
        """Frosst and Hinton's penalty on gates that send most of their rows one way, halved at each level."""
        sides, discount = self.table(_sides, arrival)
        mass = exact_product(sides, arrival.sum(-1)) + 1e-12
        return (discount * (mass.sum(0).log() - mass.log().mean(0))).sum()

    def by_tree(self, per_leaf: Tensor, zero_padded: bool = False) -> Tensor:
        """Regroup (leaves, n) as (trees, slots, n). A smaller tree's spare slots repeat a leaf, or are zero."""
        leaves, used = self.table(_slots, per_leaf)
        grouped: Tensor = per_leaf.index_select(0, leaves).unflatten(0, used.shape[:2])
        return grouped * used if zero_padded else grouped

    def table(self, make: Callable[[Topology, Tensor], T], like: Tensor) -> T:
        """`make(topology, like)`, kept until the shape changes."""
        key = make, like.dtype, like.device
        if key not in self._tables:
            self._tables[key] = _lasting_table(make, self.topology, like)
        table: T = self._tables[key]
        return table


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
    return torch.stack([under[0::2], under[1::2]]), like.new_tensor(
        [0.5 ** len(p) for p in topology.gate_paths]
    )


def _slots(topology: Topology, like: Tensor) -> tuple[Tensor, Tensor]:
    """Each slot's leaf, and which slots are in use."""
    leaves = nn.utils.rnn.pad_sequence(
        [*map(torch.tensor, topology.trees)], batch_first=True, padding_value=-1
    )
    return leaves.flatten().clamp_min(0).to(like.device), (leaves >= 0)[..., None].to(like)
