"""What splitting or merging a forest's leaves would do to its trees' losses, to second order.

Both change a tree's scores by `u * step`, for some `u` over the rows and `step` over the outputs, and so its loss
by `step · (u g) + step² · (u² h) / 2`, with g and h the loss's slope and curvature.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from zoo.callbacks import Edit, Offer, Probe
from zoo.models.products import affine, product
from zoo.models.trees.routing import Router

if TYPE_CHECKING:
    from zoo.models.forest.forest import SoftForest

_ALTERNATIONS = 3
# Of what noise alone would gain. The prior and the averaging of trees take care of the rest.
_CHARGE = 0.25
# Neighbouring leaves share rows, so their Newton steps would overshoot together.
_DAMPING = 0.5
_MOST_LEAVES_A_TREE = 512
# Training holds about a dozen copies of the weights. Beyond a floor, they must stay small beside the table.
_WEIGHTS_A_TREE, _CELLS_A_WEIGHT = 2**16, 64
_LEAVES_AT_ONCE = 64
_TINY = 1e-8


class Leaves(NamedTuple):
    """Some leaves of one tree: their numbers in the forest, `arrival` (leaves, rows), and the tree's g and h."""

    numbers: list[int]
    arrival: Tensor
    slope: Tensor
    curvature: Tensor

    def sums(self, u: Tensor) -> tuple[Tensor, Tensor]:
        return u @ self.slope.T, u.square() @ self.curvature.T


class Residuals:
    """A forest's state on a probe's rows. It is routed a tree at a time, to bound the memory."""

    def __init__(self, forest: "SoftForest", probe: Probe) -> None:
        self.forest, task = forest, forest.task
        x, y, weight = forest.sampled_rows(probe)
        self.inputs = forest.bins(x)
        outputs = torch.cat([*map(forest.tree_outputs, self.inputs.split(forest.block_rows))], -1)
        self.noise = float(task.dispersion(task.answer_losses(task.answers(outputs, y), y).mean())) + _TINY
        scale = (1 if weight is None else weight) / self.noise
        self.slope, self.curvature = (each * scale for each in task.score_derivatives(outputs, y))
        self.rows_a_sample = probe.n_rows / probe.n_sampled
        most_weights = max(
            _WEIGHTS_A_TREE * forest.n_trees, probe.n_rows * forest.n_features // _CELLS_A_WEIGHT
        )
        self.most_leaves = min(_MOST_LEAVES_A_TREE * forest.n_trees, most_weights // self.inputs.shape[1])

    def splits(self, max_depth: int, jitter: float, priced: bool) -> Offer:
        forest, paths = self.forest, self.forest.topology.leaf_paths
        room = self.most_leaves - forest.n_leaves
        open_ = [[leaf for leaf in tree if len(paths[leaf]) < max_depth] for tree in forest.topology.trees]
        if room <= 0 or not any(open_):
            return Offer()
        found = [self._fit_gates(some) if priced else self._blank_gates(some) for some in self._pieces(open_)]
        gains, weight, bias, step = map(torch.cat, zip(*found, strict=True))
        leaves = [leaf for tree in open_ for leaf in tree]
        children = forest.leaf_values[leaves, None] + torch.stack([-step, step], 1) / forest.leaf_scale
        if not priced:
            children += jitter * torch.randn_like(children)
        order = gains.argsort(descending=True)[:room].tolist()

        def take(count: int) -> Edit:
            best = order[:count]
            return forest.split([leaves[at] for at in best], weight[best], bias[best], children[best])

        return self._offer(gains[order], take)

    def merges(self) -> Offer:
        """Offer to replace twin leaves by their mean, weighted by the rows that reach them."""
        forest, topology = self.forest, self.forest.topology
        twins = {pair[0]: pair for pair in topology.twin_leaves().values()}
        if not twins:
            return Offer()
        paired = [[twin for leaf in tree for twin in twins.get(leaf, ())] for tree in topology.trees]
        costs, means = map(torch.cat, zip(*map(self._merge, self._pieces(paired)), strict=True))
        left, order = [leaf for tree in paired for leaf in tree[::2]], costs.argsort().tolist()

        def take(count: int) -> Edit:
            kept, values = [left[at] for at in order[:count]], forest.leaf_values.detach().clone()
            values[kept] = means[order[:count]].to(values)
            return forest.cut([topology.leaf_edges[leaf] + 1 for leaf in kept], values)

        return self._offer(costs[order], take)

    def _pieces(self, chosen: list[list[int]]) -> Iterator[Leaves]:
        """The `chosen` leaves of each tree, in order, an even number at a time."""
        forest = self.forest
        for tree, leaves in enumerate(forest.topology.trees):
            topology, gates = forest.topology.part(leaves)
            arrival = Router(topology)(
                affine(forest.gate_weight[gates], forest.gate_bias[gates], self.inputs)
            )
            line = {leaf: at for at, leaf in enumerate(leaves)}
            for start in range(0, len(chosen[tree]), _LEAVES_AT_ONCE):
                some = chosen[tree][start : start + _LEAVES_AT_ONCE]
                yield Leaves(
                    some, arrival[[line[leaf] for leaf in some]], self.slope[tree], self.curvature[tree]
                )

    def _merge(self, twins: Leaves) -> tuple[Tensor, Tensor]:
        """The cost and the mean value of each pair of twins, which come left, right, left, right."""
        left, right, values = twins.arrival[0::2], twins.arrival[1::2], self.forest.leaf_values[twins.numbers]
        mass = twins.arrival.sum(1, keepdim=True) + _TINY
        right_share, gap = mass[1::2] / (mass[0::2] + mass[1::2]), values[1::2] - values[0::2]
        slope, curvature = twins.sums(right_share * left - (1 - right_share) * right)
        step = gap * self.forest.leaf_scale
        costs = (step * slope + step.square() * curvature / 2).sum(1) * self.rows_a_sample
        return costs, values[0::2] + right_share * gap

    def _blank_gates(self, leaves: Leaves) -> tuple[Tensor, ...]:
        """As `_fit_gates`, but all zero, and ranked by the error that arrives."""
        error = leaves.arrival @ leaves.slope.abs().sum(0)
        return error, *(error.new_zeros(len(error), n) for n in (self.inputs.shape[1], 1, len(leaves.slope)))

    def _fit_gates(self, leaves: Leaves) -> tuple[Tensor, ...]:
        """For each leaf: the gain, the gate's weight and bias, and the step from the leaf to its right child.

        Alternates between the direction along which the slope varies most, and the Newton step for that direction.
        """
        inputs, arrival = self.inputs.to(leaves.arrival), leaves.arrival
        mass = arrival.sum(-1, keepdim=True) + _TINY
        centre = product(arrival, inputs) / mass
        step = torch.randn(len(arrival), self.forest.n_outputs).to(inputs)
        for _ in range(_ALTERNATIONS):
            pull = -arrival * (step @ leaves.slope)
            weight = product(pull, inputs) - pull.sum(-1, keepdim=True) * centre
            weight = weight / (weight.norm(dim=-1, keepdim=True) + _TINY**2)
            bias = -(weight * centre).sum(-1, keepdim=True)
            logits = affine(weight, bias, inputs)
            sharpen = ((arrival * logits.square()).sum(-1, keepdim=True) / mass + 0.01).rsqrt()
            u = arrival * torch.tanh(logits * sharpen)
            slope, curvature = leaves.sums(u)
            # A prior of sd 2 on the step keeps it where the second-order picture holds.
            curvature = curvature + 0.25
            step = -slope / curvature
        weight, bias = 2 * sharpen * weight, 2 * sharpen * bias
        # What one free weight would gain from noise alone; the gate has as many as it has inputs, or rows.
        by_chance = (u.square() @ leaves.slope.square().T / curvature).mean(-1) / 2
        free = 1 / (1 / (inputs.shape[1] + step.shape[-1]) + 1 / mass.squeeze(-1))
        gains = (slope.square() / curvature).sum(-1) / 2 - _CHARGE * by_chance * free
        return gains * self.rows_a_sample, weight, bias, step * _DAMPING

    def _offer(self, values: Tensor, take: Callable[[int], Edit]) -> Offer:
        # Values are in nats of one tree's loss, and the forest's loss is the mean of them all.
        return Offer(values.tolist(), take, self.noise / self.forest.n_trees)
