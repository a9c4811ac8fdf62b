"""Each row's fold, and what the rows show when only the member that left them out predicts them."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from torch import Tensor

from zoo.datamodules import Rows
from zoo.models.base import weighted_mean
from zoo.models.blocks import CACHE, blocks
from zoo.models.ensemble.inputs import Inputs
from zoo.models.ensemble.networks import Networks
from zoo.models.task import Task

_OVERSHOOT_NATS = 4.0


class Folds(NamedTuple):
    """The training rows' folds.

    Attributes:
        of_rows: Each row's, (rows,).
        n_folds: How many there are.
        independent_rows: How many distinct rows of equal weight would tell as much as these rows do.
    """

    of_rows: Tensor
    n_folds: int
    independent_rows: float

    @classmethod
    def assign(
        cls, rows: Rows, groups: NDArray[np.intp] | None, n_folds: int, seed: int, *, copies: bool
    ) -> Self:
        """Each fold gets its share of every class, or of every range of the target.

        The rows of a group share a fold: a member that had learnt one copy of a row would only seem to predict another.
        If the groups are `copies`, each counts as one row.
        """
        groups = np.arange(len(rows.y)) if groups is None else groups
        _, firsts, group = np.unique(groups, return_index=True, return_inverse=True)
        shuffled = torch.randperm(len(firsts), generator=torch.Generator().manual_seed(seed))
        by_target = shuffled[rows.y[firsts][shuffled].argsort(stable=True)]
        weights = np.bincount(
            group if copies else np.arange(len(group)), None if rows.weight is None else rows.weight.numpy()
        )
        return cls(
            by_target.argsort()[group] % n_folds, n_folds, float(weights.sum() ** 2 / (weights @ weights))
        )


class OutOfFold(NamedTuple):
    """Training rows in the order of their folds, to judge the members by.

    Attributes:
        x: Each fold's features.
        y, weight: Of all these rows.
        prior: The scores of the base rate, to which the networks' scores are added.
        n_rows: How many independent training rows these stand for.
    """

    x: Sequence[Tensor]
    y: Tensor
    weight: Tensor | None
    task: Task
    prior: Tensor
    n_rows: float

    @classmethod
    def draw(cls, rows: Rows, folds: Folds, most_rows: int, task: Task, prior: Tensor) -> Self:
        shuffled = torch.randperm(len(rows.y), generator=torch.Generator().manual_seed(0))
        chosen = shuffled[:most_rows].sort().values
        fold, order = folds.of_rows[chosen].sort(stable=True)
        chosen = chosen[order]
        x = rows.x[chosen].split(fold.bincount(minlength=folds.n_folds).tolist())
        weight = None if rows.weight is None else rows.weight[chosen].to(prior.device)
        return cls(x, rows.y[chosen].to(prior.device), weight, task, prior.float(), folds.independent_rows)

    @torch.no_grad()
    def scores(self, inputs: Inputs, *parts: Networks) -> Tensor:
        """What each part's members say of the rows that they left out, (parts, rows, outputs)."""
        pieces = []
        for fold, x in enumerate(self.x):
            members = [each.member(fold) for each in parts]
            for block in blocks(x, len(inputs.source), 4 * CACHE):
                read = inputs(block.to(self.y.device))
                pieces.append(torch.cat([each(read) for each in members]))
        return torch.cat(pieces, 2).mT.float()

    def outputs(self, scores: Tensor) -> Tensor:
        return self.task.link(self.prior + scores)

    def loss(self, scores: Tensor) -> Tensor:
        return weighted_mean(self.task.losses(self.outputs(scores), self.y).double(), self.weight)

    def nats_per_loss(self, scores: Tensor) -> float:
        """What a unit of mean loss comes to over all training rows, near these scores."""
        return self.n_rows / max(float(self.task.dispersion(self.loss(scores))), 1e-12)

    def cost(self, before: Tensor, after: Tensor) -> float:
        """The nats by which a change of the scores raises the loss, plus a standard error, so that luck is no gain."""
        rises = self.task.losses(self.outputs(after), self.y) - self.task.losses(self.outputs(before), self.y)
        rises = rises if self.weight is None else rises * self.weight
        return float(rises.mean() + rises.std(correction=0) / len(rises) ** 0.5) * self.nats_per_loss(before)

    def best_blend(self, parts: Tensor) -> Tensor:
        """The factors, none negative, that give the sum of `parts` (parts, rows, outputs) the least loss."""
        nats = self.nats_per_loss(parts.mean(0))

        def objective(values: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
            factors = torch.tensor(values, device=parts.device, requires_grad=True)
            # Without a price on a sum over 1, classes that never overlap would drive it to infinity.
            overshoot = (factors.sum() - 1).relu().square() * _OVERSHOOT_NATS
            total = self.loss((factors.float()[:, None, None] * parts).sum(0)) * nats + overshoot
            return total.item(), torch.autograd.grad(total, factors)[0].cpu().numpy()

        with torch.enable_grad():
            start = np.full(len(parts), 1 / len(parts))
            best = minimize(objective, start, jac=True, bounds=[(0, None)] * len(parts), tol=1e-7)
        return torch.from_numpy(best.x).to(parts)
