"""Which of a forest's leaves to split and to merge, and when to stop."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from zoo.callbacks import Evidence, GainPolicy, Probe
from zoo.models.blocks import blocks
from zoo.models.trees.routing import Router
from zoo.models.trees.search import LeafSearch, Splits, Twins
from zoo.models.trees.topology import Topology

if TYPE_CHECKING:
    from zoo.models.forest.forest import SoftForest

_STANDARD_ERRORS = 4.0
_ALTERNATIONS = 2
# Neighbouring leaves share rows, so their Newton steps would overshoot together.
_DAMPING = 0.5
_MOST_LEAVES_A_TREE = 512
# Training holds about a dozen copies of the weights. Beyond a floor, they must stay small beside the table.
_WEIGHTS_A_TREE, _CELLS_A_WEIGHT = 2**16, 64
_TINY = 1e-8


@dataclass
class ForestPolicy(GainPolicy):
    """The gain rule, under which a round must lower the loss by several standard errors.

    A forest has the weights to go on lowering it by one a round long after it has stopped learning anything new.
    """

    state_keys = GainPolicy.state_keys

    def _made_progress(self, evidence: Evidence) -> bool:
        best = self.best_loss
        return super()._made_progress(evidence) and (
            not evidence.in_rounds or evidence.total_loss <= best - _STANDARD_ERRORS * evidence.standard_error
        )


class ForestSearch(LeafSearch["SoftForest"]):
    """What splitting a leaf or merging twins would do to its tree's loss, to second order, in that tree's nats.

    Both change the tree's scores by `u * step`, for some `u` over the rows and `step` over the outputs, and so its
    loss by `step · (u g) + step² · (u² h) / 2`, with g and h the loss's slope and curvature.
    """

    def __init__(self, forest: "SoftForest", probe: Probe) -> None:
        super().__init__(forest, probe)
        self.inputs = forest.bins(self.x)
        outputs = torch.cat([*map(forest.tree_outputs, self.inputs.split(forest.block_rows))], -1)
        self.measure_noise(self.task.true_class_losses(self.task.true_class(outputs, self.y), self.y).mean(0))
        self.loss_scale /= forest.n_trees  # the forest's loss is the mean of its trees'
        self.rows_a_sample = probe.n_rows / len(self.y)
        scale = self.weight / self.rows_a_sample / self.task.noise
        derivatives = self.task.score_derivatives(outputs, self.y)
        self.slope, self.curvature = ((each * scale).to(outputs) for each in derivatives)

    def room(self, priced: bool) -> int:
        forest = self.model
        cells = self.probe.n_rows * forest.n_features
        most_weights = max(_WEIGHTS_A_TREE * forest.n_trees, cells // _CELLS_A_WEIGHT)
        return (
            min(_MOST_LEAVES_A_TREE * forest.n_trees, most_weights // self.inputs.shape[1]) - forest.n_leaves
        )

    def fit_splits(self, leaves: Tensor) -> Splits:
        wanted, found = set(leaves.tolist()), []
        for tree, own, _, _, path_prob in self._trees():
            if lines := [line for line, leaf in enumerate(own) if leaf in wanted]:
                numbers = leaves.new_tensor(own)
                for some in blocks(leaves.new_tensor(lines), 8 * len(self.y)):
                    found.append((numbers[some], *self._fit_gates(tree, path_prob[some])))
        leaves, gains, weight, bias, step = map(torch.cat, zip(*found, strict=True))
        children = (
            self.model.leaf_values[leaves, None] + torch.stack([-step, step], 1) / self.model.leaf_scale
        )
        return Splits(leaves, gains, (weight, bias, children))

    def price_cuts(
        self, topology: Topology, gates: list[int], leaves: list[int], leaf_values: Tensor
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Only twins are cut, and all are priced at once, so `topology` is always the whole forest's."""
        costs, merged = self.slope.new_full((len(gates), 2), torch.inf), dict[int, Tensor]()
        for tree, own, own_gates, shape, path_prob in self._trees():
            values = leaf_values[own]
            twins = Twins.of(shape, path_prob @ self.weight, values)
            left, right = twins.leaves.unbind(1)
            u = twins.right_share * path_prob[left] - (1 - twins.right_share) * path_prob[right]
            slope, curvature = self._sums(tree, u)
            step = (values[right] - values[left]) * self.model.leaf_scale
            above = [own_gates[gate] for gate in twins.gates]
            costs[above, 1] = (step * slope + step.square() * curvature / 2).sum(1) * self.rows_a_sample
            merged.update(zip(above, twins.merged, strict=True))
        return costs, merged

    def _trees(self) -> Iterator[tuple[int, list[int], list[int], Topology, Tensor]]:
        """Each tree's number, leaves, gates, shape and path probabilities. One at a time bounds the memory."""
        forest = self.model
        for tree, leaves in enumerate(forest.topology.trees):
            shape, gates = forest.topology.part(leaves)
            logits = forest.gate_bias[gates].addmm(forest.gate_weight[gates], self.inputs.T)
            yield tree, leaves, gates, shape, Router(shape)(logits)

    def _sums(self, tree: int, u: Tensor) -> tuple[Tensor, Tensor]:
        return u @ self.slope[tree].T, u.square() @ self.curvature[tree].T

    def _fit_gates(self, tree: int, path_prob: Tensor) -> tuple[Tensor, ...]:
        """For each leaf: the gain, the gate's weight and bias, and the step from the leaf to its right child.

        Alternates between the direction along which the slope varies most, and the Newton step for that direction.
        """
        inputs, mass = self.inputs.to(path_prob), path_prob.sum(-1, keepdim=True) + _TINY
        shares = path_prob / mass
        step = torch.randn(len(path_prob), self.model.n_outputs).to(inputs)
        # With one number or two classes, a step has only one direction to take.
        for _ in range(_ALTERNATIONS if self.model.n_outputs > 2 else 1):
            pull = -step @ self.slope[tree]
            weight = pull.sub_(_row_sums(shares, pull)).mul_(shares) @ inputs
            weight = weight / (weight.norm(dim=-1, keepdim=True) + _TINY**2)
            logits = weight @ inputs.T
            bias = -_row_sums(shares, logits)
            sharpen = 2 * (_row_sums(shares, logits.add_(bias).square()) + 0.01).rsqrt()
            u = logits.mul_(sharpen).sigmoid_().mul_(2).sub_(1).mul_(path_prob)
            slope, curvature = self._sums(tree, u)
            # A prior of sd 2 on the step keeps it where the second-order picture holds.
            curvature = curvature + 0.25
            step = -slope / curvature
        weight, bias = sharpen * weight, sharpen * bias
        # What one free weight would gain from noise alone; the gate has as many as it has inputs, or rows.
        by_chance = (u.square() @ self.slope[tree].square().T / curvature).mean(-1) / 2
        free = 1 / (1 / (inputs.shape[1] + step.shape[-1]) + 1 / mass.squeeze(-1))
        gains = (slope.square() / curvature).sum(-1) / 2 - by_chance * free
        return gains * self.rows_a_sample, weight, bias, step * _DAMPING


def _row_sums(shares: Tensor, values: Tensor) -> Tensor:
    return (shares * values).sum(-1, keepdim=True)
