"""Taking columns out of a soft tree's gates.

A gate is judged as a weighted logistic regression of the rows that care which way it sends them. Columns leave
one at a time, each the one that the others can best make up for (Hassibi and Stork's optimal brain surgeon).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, one_hot, pad

from zoo.callbacks import CostPolicy, Decision, Edit, Evidence, Offer, Probe, TensorEdit, reslice
from zoo.callbacks.edits import NEW
from zoo.datamodules import Encoder
from zoo.models.soft_tree.hard_tree import schema_of
from zoo.models.soft_tree.stumps import purest_stump
from zoo.models.trees.routing import leaves_under_edges

if TYPE_CHECKING:
    from zoo.models.soft_tree.hardening import HardenableTree

RIDGE = 0.02
"""The penalty in nats on a squared weight of a sparse gate: slight, so that the gate can grow sharp."""

_MOST_FOR_NEWTON = 256  # features; a wider gate first drops its smallest weights
_NEWTON_STEPS = 3
_TERM_PRICE = 0.3
_CERTAIN = 15.0
_LEAST_CARE = 0.01
_LEAST_CURVATURE = 0.003  # keeps a step finite where the gate is sure of every row
_FACTOR = 2.5
_EPOCHS_A_STEP = 8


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
        time_for = min(evidence.epochs_left, 1e6) // _EPOCHS_A_STEP
        # A new gate needs one epoch to learn, and one more after it has been narrowed.
        self.holds_growth = bool(excess and time_for) or evidence.epochs_left < 2
        if excess:
            ratio = 1 + excess / self.max_features
            steps = max(1, min(math.ceil(math.log(ratio, _FACTOR)), time_for))
            yield self._narrowing(excess, round(self.max_features * ratio ** (1 - 1 / steps)))
        if not excess or not time_for:
            yield from super().decide(evidence)

    def conclude(self, evidence: Evidence) -> Iterator[Decision]:
        yield self._narrowing(len(evidence.costs("features")), self.max_features)

    def _narrowing(self, excess: int, width: int) -> Decision:
        reason = f"a gate reads at most {width} of the features"
        return Decision("prune", reason, excess + self.max_features - width, "features")


class _Rows(NamedTuple):
    """`x` (rows, features + 1) ends in a 1. `care` (rows,) is what a row gains by going right rather than left."""

    x: Tensor
    care: Tensor

    def refit(self, gate: Tensor) -> tuple[Tensor, Tensor]:
        """The gate after some damped Newton steps, and the last Hessian."""
        ridge = pad(torch.full_like(gate[:-1], 2 * RIDGE), (0, 1), value=1e-3)
        weight, lengths = self.care.abs(), gate.new_tensor([1, 0.25, 0.05, 0])
        for _ in range(_NEWTON_STEPS):
            right = (self.x @ gate).sigmoid()
            hessian = (self.x.T * (weight * (right * (1 - right) + _LEAST_CURVATURE))) @ self.x + ridge.diag()
            gradient = (weight * right - self.care.relu()) @ self.x + ridge * gate
            tries = gate - lengths[:, None] * torch.linalg.solve(hessian, gradient)
            losses = tries.square() @ ridge / 2 - logsigmoid(tries @ self.x.T * self.care.sign()) @ weight
            gate = tries[losses.argmin()]
        return gate, hessian


def gate_widths(tree: "HardenableTree") -> list[int]:
    """How many of the user's columns each gate reads."""
    owners = schema_of(tree).encoder.owners
    return [len(owners[weights != 0].unique()) for weights in tree.gate_weight.cpu()]


def offer_thinning(tree: "HardenableTree", probe: Probe, max_features: int) -> Offer:
    """Each change takes one more column off the most that a gate reads, down to `max_features`. They are unpriced."""
    widest = tree.widest_gate

    return Offer(
        [0.0] * (widest - max_features), lambda count: _thinning(tree, probe, widest - count, max_features)
    )


@torch.no_grad()
def _thinning(tree: "HardenableTree", probe: Probe, most: int, at_last: int) -> Edit:
    x, y, weight = tree.sampled_rows(probe)
    logits = tree.gate_logits(x.to(tree.gate_weight)).float().clamp(-_CERTAIN, _CERTAIN)
    arrival = tree.router.forward(logits)
    mass = arrival * (probe.n_rows / len(x) * (1 if weight is None else weight))
    cares = _cares(tree, logits, mass, y)
    gates, leaves = torch.cat([tree.gate_weight, tree.gate_bias], 1), tree.leaf_values.detach().clone()
    x, cares, mass, gates, leaves = (
        each.cpu().double() for each in (pad(x, (0, 1), value=1), cares, mass, gates, leaves)
    )
    targets = y.cpu()[:, None].double() if tree.n_outputs == 1 else one_hot(y.cpu(), tree.n_outputs).double()
    encoder = schema_of(tree).encoder
    owners, source = encoder.owners, torch.arange(len(gates))
    leaf_under = {edge: leaf for leaf, edge in enumerate(tree.topology.leaf_edges)}
    for at in (at for at, width in enumerate(gate_widths(tree)) if width > most):
        source[at] = NEW  # the optimizer's momentum would move a weight off zero
        twins, stump = [leaf_under[edge] for edge in (2 * at, 2 * at + 1) if edge in leaf_under], None
        if at_last == 1 and len(twins) == 2:
            # One column can seldom stand in for an oblique cut, and two leaves can follow any other.
            stump = purest_stump(gates[at], x, targets, mass[twins].sum(0), owners)
        if stump and most == 1:
            gates[at], leaves[twins] = stump.gate, tree.task.from_mean(stump.means)
        else:
            caring = cares[at].abs() > _LEAST_CARE * cares[at].abs().max()
            rows = _Rows(x[caring], cares[at, caring])
            gates[at] = _thinned(gates[at], rows, owners, most, stump.column if stump else -1)
            if most == at_last:
                gates[at] = _tidied(gates[at], rows, encoder)
    return [
        TensorEdit(tree, "gate_weight", gates[:, :-1].to(tree.gate_weight), source),
        TensorEdit(tree, "gate_bias", gates[:, -1:].to(tree.gate_bias), source),
        reslice(tree, "leaf_values", value=leaves),
    ]


def _cares(tree: "HardenableTree", logits: Tensor, mass: Tensor, y: Tensor) -> Tensor:
    """(gates, rows): in the chance of the true class, or in squared error as a share of the mean one."""
    losses = tree.task.leaf_losses(tree.leaf_values, y).float()
    rewards = (
        (-losses).exp() if tree.n_outputs > 1 else -losses / (4 * (mass * losses).sum() / mass.sum() + 1e-6)
    )
    sides = torch.stack([-logits, logits], 1).sigmoid()
    return ((leaves_under_edges(tree.topology, logits) @ (mass * rewards)).view_as(sides) / sides).diff(
        dim=1
    )[:, 0]


def _thinned(gate: Tensor, rows: _Rows, owners: Tensor, most: int, spared: int) -> Tensor:
    """`gate` (features + 1,), refitted on at most `most` of its columns, the `spared` one among them."""
    if gate.count_nonzero() > _MOST_FOR_NEWTON:
        sizes = owners.bincount(gate[:-1].square() * (1e-9 + rows.care.abs() @ rows.x[:, :-1].square()))
        ranked = sizes.masked_fill(torch.arange(len(sizes)) == spared, torch.inf).argsort(descending=True)
        fitting = int((owners.bincount()[ranked].cumsum(0) < _MOST_FOR_NEWTON).sum())
        gate = gate * pad(torch.isin(owners, ranked[: max(most, fitting)]), (0, 1), value=True)
        if fitting < most:
            return gate
    while (width := len(owners[gate[:-1] != 0].unique())) > most:
        gate = _dropped(gate, rows, owners, min(width - most, max(1, width // 6)), spared)
    return gate


def _tidied(gate: Tensor, rows: _Rows, encoder: Encoder) -> Tensor:
    """Without the terms for categories and missing cells that hardly matter, such as one of "yes" and "no"."""
    terms = torch.tensor([0 if each.role == "value" else at + 1 for at, each in enumerate(encoder.features)])
    while 1 < (count := int(gate[:-1].count_nonzero())) < _MOST_FOR_NEWTON:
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
    weights, hessian = _Rows(rows.x[:, kept], rows.care).refit(gate[kept])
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
