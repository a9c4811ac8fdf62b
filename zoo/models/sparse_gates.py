"""Taking columns out of a soft tree's gates.

A gate is judged as a weighted logistic regression of the rows that care which way it sends them. Columns leave
one at a time, each the one that the others can best make up for (Hassibi and Stork's optimal brain surgeon).
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from zoo.callbacks import Edit, Offer, Probe, TensorEdit
from zoo.callbacks.edits import NEW
from zoo.models.hard_tree import schema_of
from zoo.models.routing import leaves_under_edges

if TYPE_CHECKING:
    from zoo.models.hardening import HardenableTree

P = dict(ridge=0.02, own=1, o=1.0, lr=0.0)

_MOST_FOR_NEWTON = 256  # features; a wider gate first drops its smallest weights
_CERTAIN = 15.0
_LEAST_CARE = 0.01
_LEAST_CURVATURE = 0.003  # keeps a step finite where the gate is sure of every row


class _Rows(NamedTuple):
    """`x` (rows, features + 1) ends in a 1. `care` (rows,) is what a row gains by going right rather than left."""

    x: Tensor
    care: Tensor

    def refit(self, gate: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """The gate after some damped Newton steps, and the last Hessian."""
        ridge = pad(torch.full_like(gate[:-1], 2 * P["ridge"]), (0, 1), value=1e-3)
        weight, lengths = self.care.abs(), gate.new_tensor([1, 0.25, 0.05, 0])
        for _ in range(steps):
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
    owners, widths = schema_of(tree).encoder.owners, gate_widths(tree)
    widest = max(widths, default=0)

    @torch.no_grad()
    def take(count: int) -> Edit:
        x, y, weight = tree.sampled_rows(probe)
        cares = _cares(tree, x, y) * (probe.n_rows / len(x) * (1 if weight is None else weight))
        gates = torch.cat([tree.gate_weight, tree.gate_bias], 1).cpu().double()
        x, source = pad(x.cpu().double(), (0, 1), value=1), torch.arange(len(gates))
        for at, care in enumerate(cares.cpu().double()):
            if widths[at] > widest - count:
                caring = care.abs() > _LEAST_CARE * care.abs().max()
                gates[at] = _thinned(gates[at], _Rows(x[caring], care[caring]), owners, widest - count)
                source[at] = NEW  # the optimizer's momentum would move a weight off zero
        return [
            TensorEdit(tree, "gate_weight", gates[:, :-1].to(tree.gate_weight), source),
            TensorEdit(tree, "gate_bias", gates[:, -1:].to(tree.gate_bias), source),
        ]

    return Offer([0.0] * (widest - max_features), take)


def _cares(tree: "HardenableTree", x: Tensor, y: Tensor) -> Tensor:
    """(gates, rows): in the chance of the true class, or in squared error as a share of the mean one."""
    logits = tree.gate_logits(x.to(tree.gate_weight)).float().clamp(-_CERTAIN, _CERTAIN)
    arrival, losses = tree.router.forward(logits).exp(), tree.task.leaf_losses(tree.leaf_values, y).float()
    rewards = (-losses).exp() if tree.n_outputs > 1 else -losses / (4 * (arrival * losses).sum(0).mean() + 1e-6)
    sides = torch.stack([-logits, logits], 1).sigmoid()
    return ((leaves_under_edges(tree.topology, logits) @ (arrival * rewards)).view_as(sides) / sides).diff(dim=1)[:, 0]


def _thinned(gate: Tensor, rows: _Rows, owners: Tensor, most: int) -> Tensor:
    """`gate` (features + 1,), refitted on at most `most` of its columns."""
    owners = pad(owners, (0, 1), value=int(owners.max()) + 1)  # the bias is a column that always stays
    kept = pad(gate[:-1] != 0, (0, 1), value=True)

    def excess() -> int:
        return len(owners[kept].unique()) - 1 - most

    if kept.sum() > _MOST_FOR_NEWTON:
        sizes = owners[:-1].bincount(gate[:-1].square() * (1e-9 + rows.care.abs() @ rows.x[:, :-1].square()))
        ranked = sizes.argsort(descending=True)
        fitting = int((owners[:-1].bincount()[ranked].cumsum(0) < _MOST_FOR_NEWTON).sum())
        kept[:-1] &= torch.isin(owners[:-1], ranked[: max(most, fitting)])
    gate = gate * kept
    while excess() > 0 or kept.sum() <= _MOST_FOR_NEWTON:
        gate[kept], hessian = _Rows(rows.x[:, kept], rows.care).refit(gate[kept], 2 if excess() else 4)
        if excess() <= 0:
            break
        for _ in range(min(excess(), max(1, (excess() + most) // 6))):
            staying, gate[kept] = _drop_cheapest(gate[kept], hessian, owners[kept])
            kept[kept.clone()], hessian = staying, hessian[staying][:, staying]
    return gate


def _drop_cheapest(gate: Tensor, hessian: Tensor, owners: Tensor) -> tuple[Tensor, Tensor]:
    """Which weights stay, and the gate after they have made up for the column that goes."""
    inverse = hessian.inverse()
    pulls = torch.linalg.solve(inverse * (owners == owners[:, None]), gate)
    costs = owners.bincount(gate * pulls)[owners[:-1]]
    leaving = owners == owners[costs.argmin()]
    return ~leaving, (gate - inverse[:, leaving] @ pulls[leaving]) * ~leaving
