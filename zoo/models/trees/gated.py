"""The base of the models whose gates send a row both ways, and the two edits that reshape them."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from zoo.callbacks import Edit, TreeDeepening, reslice
from zoo.models.inputs import InputsModule
from zoo.models.numerics.precision import at_least_float32
from zoo.models.trees.routing import Router
from zoo.models.trees.topology import Topology

NEW_GATE_SHARPNESS = 8.0
"""The standard deviation of a new gate's logit: sharp enough to keep its cut, and soft enough to turn."""


class GatedTree(InputsModule):
    """One or more binary trees. Gate g sends a row right with probability sigmoid(logit_g), and else left.

    Attributes:
        router: Holds the shape of the trees, and multiplies the gates' probabilities along each path.
    """

    size_unit = "leaves"
    router: Router
    _prepared: Topology | None = None

    @abstractmethod
    def gate_logits(self, x: Tensor) -> Tensor:
        """(rows, features) to (gates, rows)"""

    @property
    def gate_slots(self) -> list[tuple[nn.Module, str]]:
        """The owner and the name of each parameter that has a line for each gate."""
        return [(self, "gate_weight"), (self, "gate_bias")]

    @property
    def leaf_slots(self) -> list[tuple[nn.Module, str]]:
        """The same for the leaves. The last is the one that adds to a leaf's scores."""
        return [(self, "leaf_values")]

    @property
    def gate_tensors(self) -> list[Tensor]:
        return [getattr(*slot) for slot in self.gate_slots]

    @property
    def leaf_tensors(self) -> list[Tensor]:
        return [getattr(*slot) for slot in self.leaf_slots]

    @property
    def topology(self) -> Topology:
        return self.router.topology

    @property
    def n_leaves(self) -> int:
        return self.topology.n_leaves

    @property
    def size(self) -> int:
        return self.n_leaves

    def starting_topology(self, depth: int, n_trees: int = 1) -> Topology:
        """Complete trees of that `depth`, or as near to it as the limits of a `TreeDeepening` allow."""
        for max_leaves in self.limits(TreeDeepening, "max_leaves"):
            n_trees = min(n_trees, max_leaves // 2 if depth else max_leaves)
            depth = min(depth, (max_leaves // n_trees).bit_length() - 1)
        return Topology.complete(min([depth, *self.limits(TreeDeepening, "max_depth")]), n_trees)

    def path_probabilities(self, x: Tensor) -> Tensor:
        """The probability that each row reaches each leaf, (leaves, rows)."""
        return self.router.forward(self.gate_logits(x))

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        # After any growth, and outside the step, whose compiled graph a missing table would break.
        if self._prepared is not self.topology:
            self._prepared = self.topology
            self.build_tables(at_least_float32(self.gate_tensors[0]))

    def on_train_start(self) -> None:
        super().on_train_start()
        self._prepared = None  # the device may be another

    def build_tables(self, like: Tensor) -> None:
        """Those of the router's tables that a training step reads."""
        self.router.prepare(like)

    def hard_leaf_of(self, x: Tensor) -> Tensor:
        """The leaf of a single tree that each row reaches by taking each gate's likelier side, (rows,)."""
        right = self.gate_logits(x) > 0
        return self.router.descend(x, lambda gates: right.gather(0, gates[None])[0])

    def split(self, leaves: Sequence[int], *tensors: Tensor) -> Edit:
        """The edit that turns each of n leaves into a gate over two new leaves.

        `tensors` are the new lines (n, ...) for each of `gate_slots`, then (n, 2, ...) for each of `leaf_slots`,
        the left child first.
        """
        new, staying = iter(tensors), self.topology.unsplit(leaves)
        return [
            self.router.reshape(self.topology.split(leaves)),
            *(reslice(*slot, append=next(new)) for slot in self.gate_slots),
            *(reslice(*slot, keep=staying, append=next(new).flatten(0, 1)) for slot in self.leaf_slots),
        ]

    def cut(self, edges: Sequence[int], values: Tensor | None = None) -> Edit:
        """The edit that drops the subtrees under `edges`. `values` stands in for the last of `leaf_tensors`."""
        topology, gates, leaves = self.topology.cut(edges)
        *others, last = self.leaf_slots
        return [
            self.router.reshape(topology),
            *(reslice(*slot, keep=gates) for slot in self.gate_slots),
            *(reslice(*slot, keep=leaves) for slot in others),
            reslice(*last, keep=leaves, value=values),
        ]
