"""The soft decision tree of İrsoy, Yıldız and Alpaydın (2012)."""

import math
from typing import Any

import torch
from torch import Tensor

from zoo.callbacks import Edit, Offer, Probe
from zoo.callbacks.protocols import Ranking
from zoo.models.base import weighted_mean
from zoo.models.soft_tree.hardening import HardenableTree
from zoo.models.soft_tree.prior import gate_penalty
from zoo.models.soft_tree.sparse_gates import RIDGE, offer_thinning
from zoo.models.training import Plan
from zoo.models.trees.frozen import FrozenTree
from zoo.models.trees.pruning import offer_cuts
from zoo.models.trees.splitting import best_splits
from zoo.models.trees.topology import Topology
from zoo.options import at_least

_LEAF_RIDGE = 0.05
# With fewer, what looks like a gain on a sample of the table is mostly luck.
_SAMPLED_ROWS_A_LEAF = 16
_LEAST_BATCH = 512
_FEWEST_STEPS, _STEPS = 12, 20
_LR = 1.27
# A number is fitted by blending leaves, not by parting them: it takes softer gates, and finer steps.
_REGRESSION_PRIOR, _REGRESSION_LR, _REGRESSION_STEPS = 2.0, 0.35, 40


class SoftDecisionTree(HardenableTree):
    """Gate g sends a row right with probability sigmoid(w_g · x + b_g), and the output is the mixture of the
    constant leaves, each weighted by the probability of the path to it.

    Args:
        n_features: The width of a row. By default the DataModule gives it.
        n_outputs: The number of classes, or 1 for regression. By default the DataModule gives it.
        depth: The depth of the complete tree to start with.
        balance: The weight of the penalty on gates that send most of their rows one way.
    """

    def __init__(
        self, n_features: int = 0, n_outputs: int = 0, depth: int = 1, balance: float = 0.0, **training: Any
    ) -> None:
        super().__init__(**training)
        self.save_hyperparameters()
        self.initial_depth = at_least("depth", depth, 0)
        self.balance = at_least("balance", balance, 0)
        self.build(n_features, n_outputs)

    def build(self, n_features: int, n_outputs: int) -> None:
        bound = math.sqrt(6 / (n_features + 1))
        self.plant(Topology.complete(self.initial_depth), n_features, n_outputs, bound)

    @property
    def n_features(self) -> int:
        return self.gate_weight.shape[1]

    @property
    def gate_prior_weight(self) -> float:
        return _REGRESSION_PRIOR if self.n_outputs == 1 else 1.0

    @property
    def trains_in_blocks(self) -> bool:
        return not self.balance

    def forward(self, x: Tensor) -> Tensor:
        return self.task.mix(self.arrival(x), self.leaf_values)

    def batch_loss(self, x: Tensor, y: Tensor, weight: Tensor | None) -> Tensor:
        arrival = self.arrival(x)
        losses = self.task.mixture_losses(arrival, self.leaf_values, y)
        if self.sparse:
            # Half is the loss of following one path at random, under which blending leaves earns nothing.
            losses = (losses + (arrival * self.task.leaf_losses(self.leaf_values, y)).sum(0)) / 2
        loss = weighted_mean(losses, weight)
        return loss.add(self.router.imbalance(arrival), alpha=self.balance) if self.balance else loss

    def penalty(self) -> Tensor:
        if self.sparse:
            return self.gate_weight.square().sum() * RIDGE
        leaves = self.leaf_values.square().sum() * _LEAF_RIDGE
        return leaves.add(gate_penalty(self.gate_weight), alpha=self.gate_prior_weight)

    def plan(self, n_rows: int) -> Plan:
        lr, steps = _LR, min(_STEPS, max(_FEWEST_STEPS, math.isqrt(n_rows)))
        if self.n_outputs == 1:
            lr, steps = _REGRESSION_LR, _REGRESSION_STEPS
        # Adam moves every weight by about the rate, and so a logit by the rate times the root of the width.
        lr /= math.sqrt(self.n_features + 1)
        batch_size = n_rows if n_rows < 2 * _LEAST_BATCH else min(4096, max(_LEAST_BATCH, n_rows // 32))
        return Plan(lr, batch_size, steps)

    @torch.no_grad()
    def propose_splits(self, probe: Probe, *, max_depth: int, jitter: float, priced: bool) -> Offer:
        leaves = [leaf for leaf, path in enumerate(self.topology.leaf_paths) if len(path) < max_depth]
        if not leaves:
            return Offer()
        if not priced:
            return self._blank_splits(probe, leaves, jitter)
        room = len(leaves)
        if probe.n_sampled < probe.n_rows:
            room = probe.n_sampled // _SAMPLED_ROWS_A_LEAF - self.n_leaves
        if room <= 0 or (splits := best_splits(frozen := FrozenTree.of(self, probe), leaves)) is None:
            return Offer()

        def take(count: int) -> Edit:
            leaves, _, gates, children = (each[:count] for each in splits)
            return self.split(leaves.tolist(), gates[:, :-1], gates[:, -1:], children)

        return Offer(splits.gains[:room].tolist(), take, frozen.sample.likelihood.noise)

    def _blank_splits(self, probe: Probe, leaves: list[int], jitter: float) -> Offer:
        """Zero gates over two noisy copies of the leaf, first where most error arrives."""
        x, y, weight = self.sampled_rows(probe)
        arrival = self.arrival(x)
        children = self.leaf_values[leaves, None].repeat(1, 2, 1)
        children += jitter * torch.randn_like(children)
        errors = self.task.errors(self.task.mix(arrival, self.leaf_values), y)
        values = arrival[leaves] @ (errors if weight is None else errors * weight)
        order = values.argsort(descending=True).tolist()

        def take(count: int) -> Edit:
            best = order[:count]
            weight, bias = x.new_zeros(len(best), self.n_features), x.new_zeros(len(best), 1)
            return self.split([leaves[index] for index in best], weight, bias, children[best])

        return Offer(values[order].tolist(), take)

    @torch.no_grad()
    def propose_removals(self, probe: Probe, *, ranking: Ranking = "loss") -> Offer:
        if ranking == "features":
            return offer_thinning(self, probe, self.max_features) if self.max_features else Offer()
        return offer_cuts(self, probe)
