"""A forest of soft trees, trained side by side."""

import math
from typing import Any

import torch
from torch import Tensor

from zoo.callbacks import Offer, Probe
from zoo.callbacks.options import at_least
from zoo.callbacks.protocols import Ranking
from zoo.models.base import weighted_mean
from zoo.models.bins import Bins
from zoo.models.forest_search import Residuals
from zoo.models.gated import GatedModule
from zoo.models.gradient import Plan
from zoo.models.task import exact_product
from zoo.models.topology import Topology

MAX_LEAVES = 2**16

P = dict(gate=1.0, leaf=0.005, lr=0.1, steps=150, bs=256, init=1.0, rpb=30, mb=24, scale=3.0)
_BIN_SAMPLE = 32_768


class SoftForest(GatedModule):
    """Each tree blends its leaves' scores by path probability and has its own loss; the forest averages their
    predictions. The trees may differ in shape: their nodes lie in one set of tensors, and are routed at once.

    Args:
        n_features: The width of a row. By default the DataModule gives it.
        n_outputs: The number of classes, or 1 for regression. By default the DataModule gives it.
        n_trees: How many trees there are.
        depth: The depth of the complete trees to start with.
        bins: The most piecewise-linear bins for a feature, fitted on the DataModule's training rows. By default,
            more the more rows there are for each feature. 0 switches them off.
        dropout: The chance that a gate's input is left out of a row in training.
    """

    def __init__(
        self,
        n_features: int = 0,
        n_outputs: int = 0,
        n_trees: int = 8,
        depth: int = 4,
        bins: int | None = None,
        dropout: float = 0.1,
        **training: Any,
    ) -> None:
        super().__init__(**training)
        self.save_hyperparameters()
        self.initial_trees = at_least("n_trees", n_trees, 1)
        self.initial_depth = at_least("depth", depth, 0)
        self.most_bins = bins if bins is None else at_least("bins", bins, 0)
        self.dropout = at_least("dropout", dropout, 0)
        if dropout >= 1:
            raise ValueError(f"dropout must be under 1, not {dropout!r}.")
        if math.log2(n_trees) + depth > math.log2(MAX_LEAVES):
            raise ValueError(f"{n_trees} trees of depth {depth} have more than {MAX_LEAVES:,} leaves.")
        self.build(n_features, n_outputs)

    def build(self, n_features: int, n_outputs: int) -> None:
        self.bins = self._fit_bins() or Bins(n_features)
        topology = Topology.complete(self.initial_depth, self.initial_trees)
        n_inputs = sum(self.bins.slope.shape)
        self.plant(topology, n_inputs, n_outputs, P["init"] * math.sqrt(3 / max(n_features, 1)))

    @property
    def n_features(self) -> int:
        return len(self.bins.slope)

    @property
    def n_trees(self) -> int:
        return self.n_leaves - len(self.gate_weight)

    def tree_outputs(self, inputs: Tensor) -> Tensor:
        """Each tree's outputs (trees, n_outputs, rows), for rows with their bins."""
        return self.blend_leaves(self.router.by_tree(self.log_arrival(inputs).exp()))

    def blend_leaves(self, arrival: Tensor) -> Tensor:
        """Each tree's outputs from its arrival probabilities (trees, slots, rows)."""
        values = self.router.by_tree(self.leaf_values * self.leaf_scale, zero_padded=True)
        return self.task.link(exact_product(values.mT, arrival), 1)

    @property
    def leaf_scale(self) -> float:
        """Scores are this many times the stored values, so that logits move faster than gates under Adam."""
        return P["scale"] if self.n_outputs > 1 else 1.0

    def forward(self, x: Tensor) -> Tensor:
        outputs = self.tree_outputs(self.bins(x))
        return self.task.blend(outputs.new_full((), -math.log(self.n_trees)), outputs).T

    def batch_loss(self, x: Tensor, y: Tensor, weight: Tensor | None) -> Tensor:
        inputs = self.bins(x)
        if self.training and self.dropout:
            rate = torch.full((inputs.shape[1],), self.dropout)
            if P.get("only"):
                rate[: self.n_features] *= self.bins.slope.abs().sum(1).eq(0)
            inputs = inputs * (torch.rand_like(inputs) >= rate) / (1 - rate)
        answers = self.task.answers(self.tree_outputs(inputs), y)
        return weighted_mean(self.task.answer_losses(answers, y), weight)

    @property
    def precisions(self) -> tuple[float, float]:
        """Of the Gaussian priors on a gate's weight and on a leaf's score."""
        return P["gate"], P["leaf"]

    def penalty(self) -> Tensor:
        gate, leaf = self.precisions
        squares = gate * self.gate_weight.square().sum() + leaf * self.leaf_scale**2 * self.leaf_values.square().sum()
        return squares / (2 * self.n_trees)

    def plan(self, n_rows: int) -> Plan:
        return Plan(lr=P["lr"], batch_size=min(4096, max(P["bs"], n_rows // 128)), min_steps=P["steps"])

    @torch.no_grad()
    def propose_splits(self, probe: Probe, *, max_depth: int, jitter: float, priced: bool) -> Offer:
        return Residuals(self, probe).splits(max_depth, jitter, priced)

    @torch.no_grad()
    def propose_removals(self, probe: Probe, *, ranking: Ranking = "loss") -> Offer:
        return Residuals(self, probe).merges()

    def _fit_bins(self) -> Bins | None:
        if not (data := self._datamodule()):
            return None
        x = data.train_rows.x
        derived = min(P["mb"], max(P.get("lb", 0), len(x) // (P["rpb"] * x.shape[1])))
        return Bins.fit(x[:: math.ceil(len(x) / _BIN_SAMPLE)], derived if self.most_bins is None else self.most_bins)
