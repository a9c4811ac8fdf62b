"""The base of the soft tree and the forest, and the choice of their optimizer."""

from abc import abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zoo.models.optimizers.whitening import WhitenedAdam, spread_rows
from zoo.models.precision import exact_affine
from zoo.models.training import Plan
from zoo.models.trees.gated import GatedTree


class Whitening(NamedTuple):
    """How a model trains under `WhitenedAdam`.

    Attributes:
        weight_rate, leaf_rate: The rates of the gates' weights and of the leaves, as multiples of the biases'.
        prior_rows: The rows that hold a gate about as firmly as its prior does. Whitening is damped by their share.
    """

    weight_rate: float
    leaf_rate: float
    prior_rows: int


class LinearTrees(GatedTree):
    """Linear gates over constant leaves. Where it can see its table, it trains with `WhitenedAdam` by default.

    Attributes:
        gate_weight, gate_bias, leaf_values: (gates, inputs), (gates, 1) and (leaves, n_outputs).
    """

    gate_weight: torch.nn.Parameter
    gate_bias: torch.nn.Parameter
    leaf_values: torch.nn.Parameter

    @property
    @abstractmethod
    def whitening(self) -> Whitening: ...

    @property
    def n_outputs(self) -> int:
        return self.leaf_values.shape[1]

    @property
    def whitens(self) -> bool:
        """Whether it trains with `WhitenedAdam`, which needs far fewer steps than Adam."""
        # A subclass may have parameters that belong to no node.
        return self.chooses_optimizer and self._datamodule() is not None and len([*self.parameters()]) == 3

    def gate_logits(self, x: Tensor) -> Tensor:
        return exact_affine(self.gate_bias, self.gate_weight, self.inputs(x).T)

    def make_optimizer(self, plan: Plan) -> torch.optim.Optimizer:
        if not (self.whitens and (data := self._datamodule())):
            return super().make_optimizer(plan)
        lr, whitening = plan.lr, self.whitening
        groups: list[dict[str, Any]] = [
            {"params": [self.gate_weight], "lr": lr * whitening.weight_rate, "whitened": True},
            {"params": [self.gate_bias], "lr": lr},
            {"params": [self.leaf_values], "lr": lr * whitening.leaf_rate},
        ]
        inputs = self.inputs(spread_rows(data.train_rows.x).to(self.device))
        return WhitenedAdam(groups, inputs, whitening.prior_rows / len(data.train_rows.x))
