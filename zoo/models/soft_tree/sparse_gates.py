"""Taking columns out of a soft tree's gates, so that a person can read them.

With the rest of the tree held fixed, a gate is a weighted logistic regression. A row's *stake* is what it gains by
going right rather than left: its sign is the row's label, and its size the row's weight. Columns are removed by
backward elimination with the optimal brain surgeon (Hassibi and Stork 1993): each step drops the column that the others
can best make up for, and adjusts the others. All features of one column, such as its categories, go together.

A new gate reads every column, and loses a share of them each epoch. A removed weight stays exactly zero, also after a
resume or a reload.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from zoo.callbacks import CostPolicy, Decision, Edit, Evidence, Offer, Probe, TensorEdit, reslice
from zoo.callbacks.edits import NEW
from zoo.datamodules import Encoder
from zoo.models.base import schema_of
from zoo.models.numerics.blocks import MOST_DENSE
from zoo.models.numerics.precision import CERTAIN_LOGIT, NEGLIGIBLE, ROUNDING, TINY, at_least_float32
from zoo.models.objectives.task import PSEUDO_ROWS
from zoo.models.soft_tree.prior import BIAS_PRECISION
from zoo.models.trees.gated import NEW_GATE_SHARPNESS, GatedTree
from zoo.models.trees.head import rows_from_host
from zoo.models.trees.routing import both_sides

RIDGE = 0.02
"""The penalty in nats on a squared weight of a sparse gate: slight, so that the gate can grow sharp."""

_NEWTON_STEPS = 3  # the gate starts near its optimum, and trains on afterwards
_TERM_PRICE = 0.3  # nats; a category's term that is worth less only clutters the printed rule
_NARROWING = 2.5  # the most by which a step divides a gate's width, so that training can recover
_EPOCHS_PER_STEP = 8  # left in the run for each narrowing step; with fewer, the steps are larger


@dataclass
class SparsePolicy(CostPolicy):
    """Narrow the widest gates by a constant factor each epoch, down to `max_features`, and then prune by price.

    Growth waits meanwhile, so that it works on what the narrow gates get wrong. With few epochs left, the steps are
    larger and growth goes on. Whatever ends the run, no gate is left too wide.
    """

    max_features: int = 1
    holds_growth: bool = field(default=False, init=False)

    def decide(self, evidence: Evidence) -> Iterator[Decision]:
        excess = len(evidence.costs("features"))
        steps_left = min(evidence.epochs_left, 1e6) // _EPOCHS_PER_STEP
        # A new gate needs one epoch to learn, and one more after it has been narrowed.
        self.holds_growth = bool(excess and steps_left) or evidence.epochs_left < 2
        if excess:
            ratio = 1 + excess / self.max_features
            steps = max(1, min(math.ceil(math.log(ratio, _NARROWING)), steps_left))
            yield self._narrowing(excess, round(self.max_features * ratio ** (1 - 1 / steps)))
        if not excess or not steps_left:
            yield from super().decide(evidence)

    def conclude(self, evidence: Evidence) -> Iterator[Decision]:
        yield self._narrowing(len(evidence.costs("features")), self.max_features)

    def _narrowing(self, excess: int, width: int) -> Decision:
        reason = f"a gate reads at most {width} of the features"
        return Decision("prune", reason, excess + self.max_features - width, "features")


class _Rows(NamedTuple):
    """`x` (rows, features + 1) ends in a 1. `stake` (rows,) is what a row gains by going right rather than left."""

    x: Tensor
    stake: Tensor

    def refit(self, gate: Tensor) -> tuple[Tensor, Tensor]:
        """The gate after some damped Newton steps, and the last Hessian."""
        ridge = pad(torch.full_like(gate[:-1], 2 * RIDGE), (0, 1), value=BIAS_PRECISION)
        weight, lengths = self.stake.abs(), gate.new_tensor([1, 0.25, 0.05, 0])
        for _ in range(_NEWTON_STEPS):
            right = (self.x @ gate).sigmoid()
            hessian = (self.x.T * (weight * right * (1 - right))) @ self.x + ridge.diag()
            gradient = (weight * right - self.stake.relu()) @ self.x + ridge * gate
            tries = gate - lengths[:, None] * torch.linalg.solve(hessian, gradient)
            losses = tries.square() @ ridge / 2 - logsigmoid(tries @ self.x.T * self.stake.sign()) @ weight
            gate = tries[losses.argmin()]
        return gate, hessian


def gate_widths(tree: GatedTree) -> list[int]:
    """How many of the user's columns each gate reads."""
    owners = schema_of(tree).encoder.owners
    return [len(owners[weights != 0].unique()) for weights in tree.gate_tensors[0].cpu()]


def offer_thinning(tree: GatedTree, probe: Probe, max_features: int) -> Offer:
    """Each offered change lowers the widest gate's columns by one, down to `max_features`. They have no price."""
    widest = max(gate_widths(tree), default=0)
    return Offer(
        [0.0] * (widest - max_features), lambda count: _thinning(tree, probe, widest - count, max_features)
    )


@torch.no_grad()
def _thinning(tree: GatedTree, probe: Probe, most: int, final: int) -> Edit:
    """The edit that leaves no gate more than `most` columns, on the way to `final`."""
    x, y, weight = tree.sampled_rows(probe) if probe.module is tree else rows_from_host(tree, probe)[0]
    gate_weight, gate_bias, leaves = *tree.gate_tensors, tree.leaf_tensors[0].detach().clone()
    logits = at_least_float32(tree.gate_logits(x.to(gate_weight))).clamp(-CERTAIN_LOGIT, CERTAIN_LOGIT)
    mass = tree.router.forward(logits) * (
        probe.n_rows / len(x) * (1 if weight is None else weight.to(logits))
    )
    stakes, gates = _stakes(tree, logits, mass, y), torch.cat([gate_weight, gate_bias], 1)
    x, targets, stakes, mass, gates, leaves = (
        each.cpu().double()
        for each in (pad(x, (0, 1), value=1), tree.task.targets(y), stakes, mass, gates, leaves)
    )
    encoder = schema_of(tree).encoder
    owners, source = encoder.owners, torch.arange(len(gates))
    twin_leaves = tree.topology.twin_leaves()
    for at in (at for at, width in enumerate(gate_widths(tree)) if width > most):
        source[at] = NEW  # the optimizer's momentum would move a weight off zero
        twins, stump = twin_leaves.get(at, []), None
        if final == 1 and twins:
            # One column seldom imitates an oblique cut. Above two leaves, a new cut and new leaves do better.
            stump = _purest_stump(gates[at], x, targets, mass[twins].sum(0), owners)
        if stump and most == 1:
            gates[at], leaves[twins] = stump.gate, tree.task.leaf_values(stump.means)
        else:
            affected = stakes[at].abs() > NEGLIGIBLE * stakes[at].abs().max()
            rows = _Rows(x[affected], stakes[at, affected])
            gates[at] = _thinned(gates[at], rows, owners, most, stump.column if stump else -1)
            if most == final:
                gates[at] = _tidied(gates[at], rows, encoder)
    return [
        TensorEdit(tree, "gate_weight", gates[:, :-1].to(gate_weight), source),
        TensorEdit(tree, "gate_bias", gates[:, -1:].to(gate_bias), source),
        reslice(tree, "leaf_values", value=leaves),
    ]


def _stakes(tree: GatedTree, logits: Tensor, mass: Tensor, y: Tensor) -> Tensor:
    """Each row's stake at each gate, (gates, rows): in true-class probability, or in loss relative to the mean."""
    losses = tree.task.leaf_losses(tree.leaf_tensors[0], y).to(mass)
    rewards = (
        (-losses).exp()
        if tree.n_outputs > 1
        else -losses / (4 * (mass * losses).sum() / mass.sum() + ROUNDING)
    )
    by_side = tree.router.sum_by_side(mass * rewards) / both_sides(logits)
    return by_side[1] - by_side[0]


def _thinned(gate: Tensor, rows: _Rows, owners: Tensor, most: int, spared: int) -> Tensor:
    """`gate` (features + 1,), refitted on at most `most` of its columns, the `spared` one among them."""
    if gate.count_nonzero() > MOST_DENSE:  # too wide for Newton steps, so its smallest weights go first
        sizes = owners.bincount(gate[:-1].square() * (TINY + rows.stake.abs() @ rows.x[:, :-1].square()))
        ranked = sizes.masked_fill(torch.arange(len(sizes)) == spared, torch.inf).argsort(descending=True)
        fitting = int((owners.bincount()[ranked].cumsum(0) < MOST_DENSE).sum())
        gate = gate * pad(torch.isin(owners, ranked[: max(most, fitting)]), (0, 1), value=True)
        if fitting < most:
            return gate
    while (width := len(owners[gate[:-1] != 0].unique())) > most:
        gate = _dropped(gate, rows, owners, min(width - most, max(1, width // 6)), spared)
    return gate


def _tidied(gate: Tensor, rows: _Rows, encoder: Encoder) -> Tensor:
    """`gate` without the terms for categories and missing cells that hardly matter, such as "no" beside "yes"."""
    terms = torch.tensor([0 if each.role == "value" else at + 1 for at, each in enumerate(encoder.features)])
    while 1 < (count := int(gate[:-1].count_nonzero())) < MOST_DENSE:
        gate = _dropped(gate, rows, terms, max(1, count // 3), spared=0, most_cost=_TERM_PRICE)
        if gate[:-1].count_nonzero() == count:
            break
    return gate


def _dropped(
    gate: Tensor, rows: _Rows, owners: Tensor, count: int, spared: int, most_cost: float = math.inf
) -> Tensor:
    """Refits the gate, then drops the cheapest column `count` times and lets the others make up for it."""
    kept = pad(gate[:-1] != 0, (0, 1), value=True).nonzero()[:, 0]
    owners = pad(owners, (0, 1), value=int(owners.max()) + 1)  # the bias is a column that always stays
    weights, hessian = _Rows(rows.x[:, kept], rows.stake).refit(gate[kept])
    for _ in range(count):
        own, inverse = owners[kept], hessian.inverse()
        pulls = torch.linalg.solve(inverse * (own == own[:, None]), weights)
        costs = own.bincount(weights * pulls / 2)[own[:-1]].masked_fill(own[:-1] == spared, torch.inf)
        if costs.min() > most_cost:
            break
        staying = own != own[costs.argmin()]
        weights = (weights - inverse[:, ~staying] @ pulls[~staying])[staying]
        kept, hessian = kept[staying], hessian[staying][:, staying]
    return torch.zeros_like(gate).index_copy_(0, kept, weights)


class _Stump(NamedTuple):
    """`gate` (features + 1,) reads `column` alone. `means` (2, outputs) are the targets' on its left and right."""

    column: int
    gate: Tensor
    means: Tensor


def _purest_stump(gate: Tensor, x: Tensor, targets: Tensor, mass: Tensor, owners: Tensor) -> _Stump | None:
    """The cut that leaves the least variance in `targets` (rows, outputs), if any column varies.

    A column's rows are ordered by its part of the gate's logit, which also places categories and missing cells.
    `x` (rows, features + 1) ends in a 1, and `mass` (rows,) weighs the rows.
    """
    arriving = mass > NEGLIGIBLE * mass.max()
    x, targets, mass = x[arriving, :-1], targets[arriving], mass[arriving, None]
    overall = (mass * targets).sum(0) / mass.sum()
    deviations, best, stump = mass * (targets - overall), 0.0, None
    for column in owners[gate[:-1] != 0].unique().tolist():
        own = (owners == column).nonzero()[:, 0]
        parts, order = (x[:, own] @ gate[own]).sort()
        left, sums = mass[order].cumsum(0)[:-1], deviations[order].cumsum(0)[:-1]
        sides = torch.stack([left, mass.sum() - left])
        gains = sums.square().sum(1) * sides.reciprocal().sum(0)[:, 0] * (parts.diff() > 0)
        if len(gains) and (gain := float(gains[cut := int(gains.argmax())])) > best:
            alone = torch.zeros_like(gate)
            alone[own], alone[-1] = gate[own], -parts[cut : cut + 2].mean()
            means = overall + torch.stack([sums[cut], -sums[cut]]) / (sides[:, cut] + PSEUDO_ROWS)
            best, stump = gain, _Stump(column, alone * NEW_GATE_SHARPNESS / parts.std(), means)
    return stump
