"""What the soft tree and the forest share: linear gates over constant leaves, and the edits that reshape them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from zoo.callbacks import Edit, reslice
from zoo.models.products import affine
from zoo.models.training import GradientModule
from zoo.models.trees.routing import Router
from zoo.models.trees.topology import Topology


class GatedModule(GradientModule):
    """Gate g sends a row right with probability sigmoid(w_g · x + b_g)."""

    size_unit = "leaves"

    def plant(self, topology: Topology, n_inputs: int, n_outputs: int, bound: float) -> None:
        """Make fresh tensors: gate weights uniform in ±`bound`, and all else zero."""
        self.router = Router(topology)
        self.gate_weight = nn.Parameter(torch.empty(topology.n_gates, n_inputs).uniform_(-bound, bound))
        self.gate_bias = nn.Parameter(torch.zeros(topology.n_gates, 1))
        self.leaf_values = nn.Parameter(torch.zeros(topology.n_leaves, n_outputs))

    @property
    def n_outputs(self) -> int:
        return self.leaf_values.shape[1]

    @property
    def n_leaves(self) -> int:
        return len(self.leaf_values)

    @property
    def size(self) -> int:
        return self.n_leaves

    @property
    def topology(self) -> Topology:
        return self.router.topology

    def gate_logits(self, x: Tensor) -> Tensor:
        """(gates, rows)"""
        return affine(self.gate_weight, self.gate_bias, x)

    def arrival(self, x: Tensor) -> Tensor:
        """The probability that each row reaches each leaf, (leaves, rows)."""
        return self.router.forward(self.gate_logits(x))

    def split(self, leaves: Sequence[int], weight: Tensor, bias: Tensor, children: Tensor) -> Edit:
        """The edit that turns each of n leaves into a gate.

        Shapes: `weight` (n, inputs), `bias` (n, 1), `children` (n, 2, n_outputs), the left child first.
        """
        return [
            self.router.reshape(self.topology.split(leaves)),
            reslice(self, "gate_weight", append=weight),
            reslice(self, "gate_bias", append=bias),
            reslice(self, "leaf_values", keep=self.topology.unsplit(leaves), append=children.flatten(0, 1)),
        ]

    def cut(self, edges: Sequence[int], leaf_values: Tensor | None = None) -> Edit:
        """The edit that drops the subtrees under `edges`. `leaf_values`, of the old shape, updates the leaves."""
        topology, gates, leaves = self.topology.cut(edges)
        return [
            self.router.reshape(topology),
            reslice(self, "gate_weight", keep=gates),
            reslice(self, "gate_bias", keep=gates),
            reslice(self, "leaf_values", keep=leaves, value=leaf_values),
        ]
