"""A forest of soft trees, trained side by side."""

import math
from typing import Any

import torch
from torch import Tensor

from zoo.callbacks import Offer, Probe
from zoo.callbacks.protocols import Ranking
from zoo.models.base import weighted_mean
from zoo.models.bins import Bins
from zoo.models.forest.prior import gate_penalty, gate_precisions
from zoo.models.forest.search import Residuals
from zoo.models.products import exact_product
from zoo.models.task import at_least_float32
from zoo.models.training import Plan
from zoo.models.trees.gated import GatedModule
from zoo.models.trees.topology import Topology
from zoo.options import at_least

MAX_LEAVES = 2**16

_LR, _BINS_AT_FULL_RATE = 0.04, 12
_LEAF_PRECISION = 0.005
_LOGITS_A_VALUE = 3.0
_DROPOUT_AT_AN_INPUT_A_ROW, _MOST_DROPOUT = 2.5, 0.3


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
        dropout: The chance that training leaves a bin or a two-valued feature out of a row. By default, higher
            the fewer rows there are for each of a gate's inputs.
    """

    def __init__(
        self,
        n_features: int = 0,
        n_outputs: int = 0,
        n_trees: int = 8,
        depth: int = 5,
        bins: int | None = None,
        dropout: float | None = None,
        **training: Any,
    ) -> None:
        super().__init__(**training)
        self.save_hyperparameters()
        self.initial_trees = at_least("n_trees", n_trees, 1)
        self.initial_depth = at_least("depth", depth, 0)
        self.most_bins = bins if bins is None else at_least("bins", bins, 0)
        self.dropout = dropout
        if dropout is not None and not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and under 1, not {dropout!r}.")
        if math.log2(n_trees) + depth > math.log2(MAX_LEAVES):
            raise ValueError(f"{n_trees} trees of depth {depth} have more than {MAX_LEAVES:,} leaves.")
        self.build(n_features, n_outputs)

    def build(self, n_features: int, n_outputs: int) -> None:
        data = self._datamodule()
        self.bins = Bins.fit(data.train_rows.x, self.most_bins) if data else Bins(n_features)
        topology = Topology.complete(self.initial_depth, self.initial_trees)
        self.plant(topology, len(self.bins.coarse), n_outputs, math.sqrt(3 / max(n_features, 1)))

    @property
    def n_features(self) -> int:
        return len(self.bins.slope)

    @property
    def row_cells(self) -> int:
        return max(self.n_leaves, len(self.bins.coarse))

    @property
    def n_trees(self) -> int:
        return self.n_leaves - len(self.gate_weight)

    def tree_outputs(self, inputs: Tensor) -> Tensor:
        """Each tree's outputs (trees, n_outputs, rows), for rows with their bins."""
        arrival = self.router.by_tree(self.arrival(inputs))
        values = self.router.by_tree(at_least_float32(self.leaf_values) * self.leaf_scale, zero_padded=True)
        return self.task.link(exact_product(values.mT, arrival), 1)

    @property
    def leaf_scale(self) -> float:
        """Scores are this many times the stored values, so that logits move faster than gates under Adam."""
        return _LOGITS_A_VALUE if self.n_outputs > 1 else 1.0

    def forward(self, x: Tensor) -> Tensor:
        outputs = self.tree_outputs(self.bins(x))
        return self.task.blend(outputs.new_full((), -math.log(self.n_trees)), outputs).T

    def batch_loss(self, x: Tensor, y: Tensor, weight: Tensor | None) -> Tensor:
        inputs = self.bins(x)
        if self.training and (rate := self._dropout_rate()):
            # Other numbers are spared: small differences between them may be all that parts two classes.
            kept = 1 - rate * self.bins.coarse
            inputs = _uniform_like(inputs).lt_(kept).mul_(inputs).div_(kept)
        answers = self.task.answers(self.tree_outputs(inputs), y)
        return weighted_mean(self.task.answer_losses(answers, y), weight)

    def penalty(self) -> Tensor:
        weight = at_least_float32(self.gate_weight)
        gates = gate_penalty(weight, self.router.table(gate_precisions, weight), self.bins)
        leaves = (self.leaf_values * self.leaf_scale).square().sum() * (_LEAF_PRECISION / 2)
        return (gates + leaves) / self.n_trees

    def plan(self, n_rows: int) -> Plan:
        # A feature's bins move together, so many of them would add up to too long a step.
        lr = _LR * min(1, math.sqrt(_BINS_AT_FULL_RATE / max(1, self.bins.most_for_a_feature)))
        return Plan(lr, batch_size=min(2048, max(256, n_rows // 128)), min_steps=200)

    @torch.no_grad()
    def propose_splits(self, probe: Probe, *, max_depth: int, jitter: float, priced: bool) -> Offer:
        return Residuals(self, probe).splits(max_depth, jitter, priced)

    @torch.no_grad()
    def propose_removals(self, probe: Probe, *, ranking: Ranking = "loss") -> Offer:
        return Residuals(self, probe).merges()

    def _dropout_rate(self) -> float:
        if self.dropout is not None:
            return self.dropout
        return min(_MOST_DROPOUT, _DROPOUT_AT_AN_INPUT_A_ROW * len(self.bins.coarse) / max(1, self.n_rows))


def _uniform_like(matrix: Tensor) -> Tensor:
    """Independent within each row, which is all that dropout needs, from one draw a row and one a column."""
    return (torch.rand_like(matrix[:, :1]) + torch.rand_like(matrix[0])).frac_()
