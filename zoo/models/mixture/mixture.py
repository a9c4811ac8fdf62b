"""The hierarchical mixture of experts of Jordan and Jacobs (1994)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zoo.callbacks import Edit, Offer, Probe
from zoo.callbacks.protocols import Ranking
from zoo.models.mixture.hard_router import HardRouter
from zoo.models.mixture.perceptrons import Perceptrons, Weights, squares
from zoo.models.mixture.search import CERTAIN, offer_cuts, offer_splits
from zoo.models.training import GradientModule, Plan
from zoo.models.trees.routing import Router
from zoo.models.trees.topology import Topology

MOST_DEPTH = 10
MOST_HIDDEN = 1024

# The precisions of the Gaussian priors on a weight.
_GATE_PRECISION = 0.2
_EXPERT_PRECISION = 0.5
_REGRESSION_EXPERT_PRECISION = 12.0


class HierarchicalMixtureOfExperts(GradientModule):
    """A soft tree whose leaves are models: the output is Σ_e P(e | x) · expert_e(x), where P(e | x) is the
    product of the gates' probabilities along the path to expert e.

    Args:
        n_features: The width of a row. By default the DataModule gives it.
        n_outputs: The number of classes, or 1 for regression. By default the DataModule gives it.
        depth: The depth of the complete tree to start with.
        expert_hidden: The ReLU units of each expert. With 0 the experts are linear.
        gate_hidden: The tanh units of each gate. With 0 the gates are linear.
        dropout: The chance that, in training, a gate drops one of its two subtrees for a row (İrsoy and
            Alpaydın 2021).
    """

    size_unit = "experts"

    def __init__(
        self,
        n_features: int = 0,
        n_outputs: int = 0,
        depth: int = 1,
        expert_hidden: int = 32,
        gate_hidden: int = 0,
        dropout: float = 0.0,
        **training: Any,
    ) -> None:
        super().__init__(**training)
        self.save_hyperparameters()
        for name, value, most in (
            ("depth", depth, MOST_DEPTH),
            ("expert_hidden", expert_hidden, MOST_HIDDEN),
            ("gate_hidden", gate_hidden, MOST_HIDDEN),
            ("dropout", dropout, 1),
        ):
            if not 0 <= value <= most:
                raise ValueError(f"{name} must be from 0 to {most}, not {value!r}.")
        self.initial_depth, self.dropout = depth, dropout
        self._hidden = gate_hidden, expert_hidden
        self.build(n_features, n_outputs)

    def build(self, n_features: int, n_outputs: int) -> None:
        topology = Topology.complete(self.initial_depth)
        gate_hidden, expert_hidden = self._hidden
        self.router = Router(topology)
        self.gates = Perceptrons(topology.n_gates, n_features, gate_hidden, 1, torch.tanh)
        self.experts = Perceptrons(topology.n_leaves, n_features, expert_hidden, n_outputs, torch.relu)

    @property
    def n_features(self) -> int:
        return self.experts.n_features

    @property
    def n_outputs(self) -> int:
        return self.experts.weight.shape[1]

    @property
    def n_experts(self) -> int:
        return len(self.experts.weight)

    @property
    def size(self) -> int:
        return self.n_experts

    @property
    def row_cells(self) -> int:
        return self.n_experts * max(self.experts.n_hidden, self.gates.n_hidden, self.n_outputs)

    @property
    def topology(self) -> Topology:
        return self.router.topology

    def gate_logits(self, x: Tensor) -> Tensor:
        """(gates, rows). A row goes right with probability sigmoid(logit)."""
        return self.gates.forward(x).squeeze(1)

    def log_arrival(self, x: Tensor) -> Tensor:
        """The log-probability that each row reaches each expert, (experts, rows)."""
        logits = self.gate_logits(x)
        if self.training and self.dropout:
            draw = torch.rand_like(logits)
            logits = torch.where(
                draw < self.dropout, torch.where(draw < self.dropout / 2, CERTAIN, -CERTAIN), logits
            )
        return self.router.forward(logits, log=True)

    def expert_outputs(self, x: Tensor, weights: Weights | None = None) -> Tensor:
        """(experts, n_outputs, rows)"""
        return self.task.link(self.experts.forward(x, weights), dim=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.task.blend(self.log_arrival(x)[:, None], self.expert_outputs(x)).T

    def row_losses(self, x: Tensor, y: Tensor) -> Tensor:
        task = self.task
        return task.answer_losses(task.blend(self.log_arrival(x), task.answers(self.expert_outputs(x), y)), y)

    def penalties(self, gates: Weights, experts: Weights) -> tuple[Tensor, Tensor]:
        """Minus the log prior of each gate and of each expert."""
        precision = _EXPERT_PRECISION if self.n_outputs > 1 else _REGRESSION_EXPERT_PRECISION
        return squares(gates) * (_GATE_PRECISION / 2), squares(experts) * (precision / 2)

    def penalty(self) -> Tensor:
        return torch.cat(self.penalties(self.gates.weights, self.experts.weights)).sum()

    def plan(self, n_rows: int) -> Plan:
        steps = max(20, round(1.2 * min(n_rows, 10**5) ** 0.5))
        return Plan(lr=0.05, batch_size=min(4096, max(256, n_rows // 64)), min_steps=steps)

    def to_hard_router(self, rows: Any = None) -> HardRouter:
        """A frozen copy that asks one expert a row, with its agreement with this model on the raw `rows`."""
        return HardRouter(self, rows)

    def split(self, leaves: Sequence[int], gates: Weights, children: Weights) -> Edit:
        """The edit that turns each of n experts into one of n `gates` over two of the 2n `children`, left first."""
        return [
            self.router.reshape(self.topology.split(leaves)),
            *self.gates.resliced(append=gates),
            *self.experts.resliced(self.topology.unsplit(leaves), children),
        ]

    def cut(self, edges: Sequence[int]) -> Edit:
        """The edit that drops the subtrees under `edges`."""
        topology, gates, leaves = self.topology.cut(edges)
        return [self.router.reshape(topology), *self.gates.resliced(gates), *self.experts.resliced(leaves)]

    def propose_splits(self, probe: Probe, *, max_depth: int, jitter: float, priced: bool) -> Offer:
        return offer_splits(self, probe, max_depth, jitter, priced)

    def propose_removals(self, probe: Probe, *, ranking: Ranking = "loss") -> Offer:
        return offer_cuts(self, probe)
