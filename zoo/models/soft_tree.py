"""The soft decision tree of İrsoy, Yıldız and Alpaydın (2012)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zoo.callbacks import Edit, Offer, Probe, reslice
from zoo.callbacks.options import at_least
from zoo.callbacks.protocols import Ranking
from zoo.models.base import weighted_mean
from zoo.models.gradient import GradientModule, Plan
from zoo.models.hard_tree import HardTree, schema_of
from zoo.models.routing import Router
from zoo.models.topology import Topology
from zoo.models.tree_growth import fit_splits
from zoo.models.tree_pruning import cheapest_cut


class SoftDecisionTree(GradientModule):
    """Gate g sends a row right with probability sigmoid(w_g · x + b_g), and the output is the mixture of the
    constant leaves, each weighted by the probability of the path to it.

    Args:
        n_features: The width of a row. By default the DataModule gives it.
        n_outputs: The number of classes, or 1 for regression. By default the DataModule gives it.
        depth: The depth of the complete tree to start with.
        balance: The weight of the penalty on gates that send most of their rows one way.
    """

    size_unit = "leaves"

    def __init__(
        self, n_features: int = 0, n_outputs: int = 0, depth: int = 1, balance: float = 0.0, **training: Any
    ) -> None:
        super().__init__(**training)
        self.save_hyperparameters()
        self.initial_depth = at_least("depth", depth, 0)
        self.balance = at_least("balance", balance, 0)
        self.build(n_features, n_outputs)

    def build(self, n_features: int, n_outputs: int) -> None:
        topology = Topology.complete(self.initial_depth)
        bound = math.sqrt(6 / (n_features + 1))
        self.router = Router(topology)
        self.gate_weight = nn.Parameter(torch.empty(topology.n_gates, n_features).uniform_(-bound, bound))
        self.gate_bias = nn.Parameter(torch.zeros(topology.n_gates, 1))
        self.leaf_values = nn.Parameter(torch.zeros(topology.n_leaves, n_outputs))

    @property
    def n_features(self) -> int:
        return self.gate_weight.shape[1]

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
        return torch.addmm(self.gate_bias, self.gate_weight, x.T)

    def log_arrival(self, x: Tensor) -> Tensor:
        """The log-probability that each row reaches each leaf, (leaves, rows)."""
        return self.router.forward(self.gate_logits(x))

    def forward(self, x: Tensor) -> Tensor:
        return self.task.mix(self.log_arrival(x), self.leaf_values)

    def batch_loss(self, x: Tensor, y: Tensor, weight: Tensor | None) -> Tensor:
        log_arrival = self.log_arrival(x)
        loss = weighted_mean(self.task.mixture_losses(log_arrival, self.leaf_values, y), weight)
        return loss.add(self.router.imbalance(log_arrival), alpha=self.balance) if self.balance else loss

    def penalty(self) -> Tensor:
        return self.gate_weight.square().sum() / 10

    def plan(self, n_rows: int) -> Plan:
        return Plan(lr=0.1, batch_size=min(4096, max(512, n_rows // 32)), min_steps=30)

    def to_hard_tree(self, rows: Any = None) -> HardTree:
        """The numpy tree that follows each gate's sign. Raw `rows` serve only to measure its `agreement`."""
        leaves = self.task.mean(self.task.link(self.leaf_values))
        tree = HardTree.from_gates(schema_of(self), self.topology, self.gate_weight, self.gate_bias, leaves)
        if rows is not None:
            tree.agreement = tree.agreement_of(self, rows)
        return tree

    def split(self, leaves: Sequence[int], weight: Tensor, bias: Tensor, children: Tensor) -> Edit:
        """The edit that turns each of n leaves into a gate.

        Shapes: `weight` (n, features), `bias` (n, 1), `children` (n, 2, n_outputs), the left child first.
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

    @torch.no_grad()
    def propose_splits(self, probe: Probe, *, max_depth: int, jitter: float, priced: bool) -> Offer:
        leaves = [leaf for leaf, path in enumerate(self.topology.leaf_paths) if len(path) < max_depth]
        if not leaves:
            return Offer()
        x, y, row_weight = self.sampled_rows(probe)
        log_arrival = self.log_arrival(x)
        children = self.leaf_values[leaves, None].repeat(1, 2, 1)
        children += jitter * torch.randn_like(children)
        if priced:
            shares = (log_arrival - self.task.leaf_losses(self.leaf_values, y)).softmax(0)[leaves]
            values, weight, bias, children = fit_splits(self.task, x, y, shares, children)
        else:
            errors = self.task.errors(self.task.mix(log_arrival, self.leaf_values), y)
            values = log_arrival[leaves].exp() @ (errors if row_weight is None else errors * row_weight)
            weight, bias = x.new_zeros(len(leaves), self.n_features), x.new_zeros(len(leaves), 1)
        order = values.argsort(descending=True).tolist()

        def take(count: int) -> Edit:
            best = order[:count]
            return self.split([leaves[index] for index in best], weight[best], bias[best], children[best])

        return Offer(values[order].tolist(), take)

    def propose_removals(self, probe: Probe, *, ranking: Ranking = "loss") -> Offer:
        return cheapest_cut(self, probe)
