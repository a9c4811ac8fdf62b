"""A soft tree's contributions, which follow its gates.

The answer is linear in each gate's probability, so the gates' Shapley values against their mean probabilities can be
computed exactly. A gate's logit is a sum over the columns, which then share the gate's value.
"""

import torch
from torch import Tensor

from zoo.inspection.explanations.attribution import (
    CentredAttribution,
    Shares,
    by_column,
    quadrature,
    through_sigmoid,
)
from zoo.inspection.fitted import frozen_copy
from zoo.models.numerics.blocks import CACHE, block_size
from zoo.models.soft_tree import SoftDecisionTree


class GateAttribution(CentredAttribution):
    """`tree` is a float64 copy of the model, on the CPU."""

    def __init__(self, model: SoftDecisionTree, background: Tensor) -> None:
        super().__init__(model, background)
        self.tree = frozen_copy(model, torch.float64)
        self._gates = self._gate_shares(background)

    def _shares(self, x: Tensor, outputs: Tensor, asked: Tensor) -> Shares:
        slopes, parts = self._answer_slopes(x, asked).float(), []
        size = block_size(self.tree.n_leaves * max(len(self.background), x.shape[1]), CACHE)
        for rows, own in zip(x.split(size), slopes.split(size, 1), strict=True):
            parts.append((through_sigmoid(self._gate_shares(rows), self._gates) * own[..., None]).sum(0))
        return Shares(self._means(outputs.float(), asked), torch.cat(parts))

    def _gate_shares(self, x: Tensor) -> Shares:
        """Each gate's logit (gates, rows), and the columns' parts of it."""
        parts = by_column(self.schema.encoder, self.tree.gate_weight.float()[:, None] * x)
        return Shares(self.tree.gate_logits(x.double()).float(), parts)

    def _means(self, outputs: Tensor, asked: Tensor) -> Tensor:
        return self.tree.task.mean(outputs).gather(1, asked[:, None])[:, 0]

    @torch.enable_grad()
    def _answer_slopes(self, x: Tensor, asked: Tensor) -> Tensor:
        """The mean slope in each gate's probability (gates, rows), on the line from the mean ones to the row's.

        Along it the answer is a polynomial of the tree's depth, which Gauss-Legendre quadrature integrates exactly.
        """
        tree, centre = self.tree, self._gates.scores.double().sigmoid().mean(1, keepdim=True)
        chances = tree.gate_logits(x.double()).sigmoid()
        slopes = torch.zeros_like(chances)
        for share, weight in quadrature(tree.topology.depth // 2 + 1):
            between = centre.lerp(chances, share).clamp(1e-9, 1 - 1e-9).requires_grad_()
            outputs = tree.task.mix(tree.router(between.logit()), tree.leaf_values)
            slopes += weight * torch.autograd.grad(self._means(outputs, asked).sum(), between)[0]
        return slopes
