"""What splitting or merging a forest's leaves would do to its trees' losses, to second order.

Both change a tree's scores by `u * step`, for some `u` over the rows and `step` over the outputs, and so its loss
by `step · (u g) + step² · (u² h) / 2`, with g and h the loss's slope and curvature.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from zoo.callbacks import Edit, Offer, Probe

if TYPE_CHECKING:
    from zoo.models.forest import SoftForest

_ALTERNATIONS = 3
# Of what noise alone would gain. The prior and the averaging of trees take care of the rest.
_CHARGE = 0.25
# Neighbouring leaves share rows, so their Newton steps would overshoot together.
_DAMPING = 0.5
_MOST_LEAVES_A_TREE = 512
_TINY = 1e-8


class Residuals:
    """A forest's state on a probe's rows. Tensors are (trees, slots, ...), a slot being a leaf of that tree."""

    def __init__(self, forest: "SoftForest", probe: Probe) -> None:
        self.forest = forest
        x, y, weight = forest.sampled_rows(probe)
        inputs = forest.bins(x)
        self.leaf_arrival = forest.arrival(inputs)
        self.inputs = inputs.to(self.leaf_arrival)
        self.arrival = forest.router.by_tree(self.leaf_arrival)
        task, outputs = forest.task, forest.blend_leaves(self.arrival)
        self.noise = float(task.dispersion(task.answer_losses(task.answers(outputs, y), y).mean())) + _TINY
        scale = (1 if weight is None else weight) / self.noise
        self.slope, self.curvature = (each * scale for each in task.score_derivatives(outputs, y))
        self.rows_a_sample = probe.n_rows / probe.n_sampled

    def splits(self, max_depth: int, jitter: float, priced: bool) -> Offer:
        forest = self.forest
        gains, weight, bias, step = map(forest.router.by_leaf, self._fit_gates())
        children = forest.leaf_values[:, None] + torch.stack([-step, step], 1) / forest.leaf_scale
        if not priced:
            gains = forest.router.by_leaf((self.arrival @ self.slope.abs().mT).sum(-1))
            weight, bias = torch.zeros_like(weight), torch.zeros_like(bias)
            children = forest.leaf_values[:, None] + jitter * torch.randn_like(children)
        paths = forest.topology.leaf_paths
        order = [leaf for leaf in gains.argsort(descending=True).tolist() if len(paths[leaf]) < max_depth]
        order = order[: max(0, _MOST_LEAVES_A_TREE * forest.n_trees - forest.n_leaves)]

        def take(count: int) -> Edit:
            best = order[:count]
            return forest.split(best, weight[best], bias[best], children[best])

        return self._offer(gains[order], take)

    def merges(self) -> Offer:
        """Offer to replace twin leaves by their mean, weighted by the rows that reach them."""
        forest, router = self.forest, self.forest.router
        twins = forest.topology.twin_leaves()
        gates = [*twins]
        left, right = ([pair[side] for pair in twins.values()] for side in (0, 1))
        mass = self.leaf_arrival.sum(1, keepdim=True) + _TINY
        left_share = mass[left] / (mass[left] + mass[right])
        gap = forest.leaf_values[right] - forest.leaf_values[left]
        u = torch.zeros_like(self.leaf_arrival)
        u[left] = (1 - left_share) * self.leaf_arrival[left] - left_share * self.leaf_arrival[right]
        slope, curvature = (router.by_leaf(each)[left] for each in self._sums(router.by_tree(u)))
        step = gap * forest.leaf_scale
        costs = (step * slope + step.square() * curvature / 2).sum(1) * self.rows_a_sample
        order = costs.argsort().tolist()

        def take(count: int) -> Edit:
            values = forest.leaf_values.detach().clone()
            values[[left[twin] for twin in order[:count]]] += ((1 - left_share) * gap)[order[:count]]
            return forest.cut([2 * gates[twin] + 1 for twin in order[:count]], values)

        return self._offer(costs[order], take)

    def _fit_gates(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For every leaf at once: the gain, the gate's weight and bias, and the step from the leaf to its right child.

        Alternates between the direction along which the slope varies most, and the Newton step for that direction.
        """
        inputs, arrival = self.inputs, self.arrival
        mass = arrival.sum(-1, keepdim=True) + _TINY
        centre = arrival @ inputs / mass
        step = torch.randn(*arrival.shape[:2], self.forest.n_outputs).to(inputs)
        for _ in range(_ALTERNATIONS):
            pull = -arrival * (step @ self.slope)
            weight = pull @ inputs - pull.sum(-1, keepdim=True) * centre
            weight = weight / (weight.norm(dim=-1, keepdim=True) + _TINY**2)
            bias = -(weight * centre).sum(-1, keepdim=True)
            logits = weight @ inputs.T + bias
            sharpen = ((arrival * logits.square()).sum(-1, keepdim=True) / mass + 0.01).rsqrt()
            u = arrival * torch.tanh(logits * sharpen)
            slope, curvature = self._sums(u)
            # A prior of sd 2 on the step keeps it where the second-order picture holds.
            curvature = curvature + 0.25
            step = -slope / curvature
        weight, bias = 2 * sharpen * weight, 2 * sharpen * bias
        # What one free weight would gain from noise alone; the gate has as many as it has inputs, or rows.
        by_chance = (u.square() @ self.slope.square().mT / curvature).mean(-1) / 2
        free = 1 / (1 / (inputs.shape[1] + step.shape[-1]) + 1 / mass.squeeze(-1))
        gains = (slope.square() / curvature).sum(-1) / 2 - _CHARGE * by_chance * free
        return gains * self.rows_a_sample, weight, bias, step * _DAMPING

    def _sums(self, u: Tensor) -> tuple[Tensor, Tensor]:
        return u @ self.slope.mT, u.square() @ self.curvature.mT

    def _offer(self, values: Tensor, take: Callable[[int], Edit]) -> Offer:
        # Values are in nats of one tree's loss, and the forest's loss is the mean of them all.
        return Offer(values.tolist(), take, self.noise / self.forest.n_trees)
