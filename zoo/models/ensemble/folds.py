"""Each row's fold, and what the rows show when only the member that left them out predicts them."""

from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import LinearConstraint, minimize
from torch import Tensor

from zoo.datamodules import Rows, TabularDataModule, effective_rows
from zoo.models.base import weighted_mean
from zoo.models.embeddings import looked_up
from zoo.models.ensemble.networks import Networks
from zoo.models.inputs import Inputs
from zoo.models.numerics.blocks import CACHE, GPU_MEMORY, block_size
from zoo.models.numerics.precision import TINY
from zoo.models.numerics.threads import thread_pools
from zoo.models.objectives.task import Task

_PRECISION_NATS = 0.01  # to which the blend is fitted
_LEAST_SHARE = 0.1  # of the blend, under which a kept part is not worth its time in each prediction


class Folds(NamedTuple):
    """The training rows' folds.

    Attributes:
        of_rows: Each row's, (rows,).
        n_folds: How many folds are scored. Rows with a higher fold number are only trained on.
        independent_rows: How many distinct rows of equal weight would tell as much as these rows do.
    """

    of_rows: Tensor
    n_folds: int
    independent_rows: float

    @classmethod
    def of(cls, data: TabularDataModule, n_folds: int) -> Self:
        """The DataModule's own, which keep groups and copies whole. The copies of a row count as one row."""
        folds, copies, rows = data.train_folds(n_folds), data.splitter.copies, data.indices["train"]
        weight = np.ones(len(rows)) if data.train_rows.weight is None else data.train_rows.weight.numpy()
        of_originals = weight if copies is None else np.bincount(copies[rows], weight)
        return cls(torch.from_numpy(folds), max(2, int(folds.max()) + 1), effective_rows(of_originals))

    def first(self, count: int) -> "Folds":
        """Those that so many members leave out."""
        return self._replace(n_folds=count)


class OutOfFold(NamedTuple):
    """Training rows to judge the members by. Only the networks run on the model's device: all else is on the CPU.

    Attributes:
        x: The features of all training rows.
        by_fold: (folds, most rows in one) The positions in `x` of each fold's rows, padded with any others.
        places: (rows,) Each row's index in `by_fold.flatten()`.
        y, weight: Of these rows.
        prior: The scores of the base rate, to which the networks' scores are added.
        n_rows: How many independent training rows these stand for.
    """

    x: Tensor
    by_fold: Tensor
    places: Tensor
    y: Tensor
    weight: Tensor | None
    task: Task
    prior: Tensor
    n_rows: float

    @classmethod
    def draw(cls, rows: Rows, folds: Folds, most_rows: int, task: Task, prior: Tensor) -> Self:
        """The same sample at every call, in the order of the table."""
        left_out = np.flatnonzero(folds.of_rows.numpy() < folds.n_folds)
        count = min(len(left_out), most_rows)
        drawn = np.random.default_rng(0).choice(left_out, count, replace=False, shuffle=False)
        chosen = torch.from_numpy(np.sort(drawn))
        fold, order = folds.of_rows[chosen].sort(stable=True)
        in_fold = torch.arange(len(fold)) - torch.searchsorted(fold, fold)
        by_fold = chosen.new_zeros(folds.n_folds, int(in_fold.max()) + 1)
        by_fold[fold, in_fold] = chosen[order]
        places = torch.empty_like(order).index_put_((order,), fold * by_fold.shape[1] + in_fold)
        y, weight = rows.y[chosen], None if rows.weight is None else rows.weight[chosen]
        return cls(rows.x, by_fold, places, y, weight, task, prior.float().cpu(), folds.independent_rows)

    @property
    def positions(self) -> Tensor:
        """Of these rows in `x`."""
        return self.by_fold.flatten()[self.places]

    @torch.no_grad()
    def scores(self, inputs: Inputs, *parts: Networks) -> Tensor:
        """What each part's members say of the rows that they left out, (parts, rows, outputs)."""
        device = inputs.scale.device
        budget = 2 * CACHE if device.type == "cpu" else GPU_MEMORY
        block_rows = block_size(len(self.by_fold) * max(len(inputs.source), inputs.n_features), budget)
        pieces = []
        for block in self.by_fold.split(block_rows, 1):
            x = self.x.index_select(0, block.flatten()).to(device)
            read, lines = inputs(x).T.unflatten(1, block.shape).transpose(0, 1), inputs.codes(x)
            vectors = (
                None if lines is None else looked_up(each.table, lines.view(*block.shape, -1))
                for each in parts
            )
            pieces.append(torch.stack([each(read, own) for each, own in zip(parts, vectors, strict=True)]))
        return torch.cat(pieces, 3).float().cpu().mT.flatten(1, 2).index_select(1, self.places)

    def outputs(self, scores: Tensor) -> Tensor:
        return self.task.link(self.prior + scores)

    def loss(self, scores: Tensor) -> Tensor:
        return weighted_mean(self.task.losses(self.outputs(scores), self.y).double(), self.weight)

    def nats_per_loss(self, scores: Tensor) -> float:
        """What a unit of mean loss comes to over all training rows, near these scores."""
        return self.n_rows / max(float(self.task.dispersion(self.loss(scores))), TINY)

    def cost(self, before: Tensor, after: Tensor) -> float:
        """The nats by which a change of the scores raises the loss, plus a standard error, so that luck is no gain."""
        rises = self.task.losses(self.outputs(after), self.y) - self.task.losses(self.outputs(before), self.y)
        rises = rises if self.weight is None else rises * self.weight
        return float(rises.mean() + rises.std(correction=0) / len(rises) ** 0.5) * self.nats_per_loss(before)

    def cross_fitted_outputs(self, parts: Tensor) -> Tensor:
        """The outputs of a blend of `parts`, for each half of the folds in the shares that suit the other half."""
        odd = self.places // self.by_fold.shape[1] % 2 == 1
        scores = parts.mean(0)
        for scored in (odd, ~odd) if odd.any() and not odd.all() else ():
            weight = None if self.weight is None else self.weight[~scored]
            others = self._replace(y=self.y[~scored], weight=weight, n_rows=self.n_rows / 2)
            scores[scored] = torch.tensordot(others.best_blend(parts[:, ~scored]), parts[:, scored], 1)
        return self.outputs(scores)

    def best_blend(self, parts: Tensor) -> Tensor:
        """The factors, none negative, that give the sum of `parts` (parts, rows, outputs) the least loss.

        A kept part whose factor would be very small gets zero, and the others are fitted again without it.
        """
        factors, wanted = parts.new_zeros(len(parts)), torch.ones(len(parts), dtype=torch.bool)
        # scipy's solver would wake threads of its own, which then spin on the cores that torch needs.
        with torch.enable_grad(), thread_pools().limit(limits=1, user_api="blas"):
            while True:
                factors[wanted] = self._fit_factors(parts[wanted])
                slight = factors[:-1] < _LEAST_SHARE * factors.sum()
                if not factors[:-1][slight].any():
                    return factors
                wanted[:-1], factors = ~slight, factors * 0

    def _fit_factors(self, parts: Tensor) -> Tensor:
        """Minimises the loss in nats by SLSQP, starting from equal factors.

        On a table with little noise the parts are nearly collinear, and a solver would stop far from the least loss.
        So it works on whitened factors, whose curvature is about the identity by the empirical Fisher information.
        """
        nats, start = self.nats_per_loss(parts.mean(0)), np.full(len(parts), 1 / len(parts))
        parts = parts.mT.contiguous()  # with the rows last, a softmax is several times as fast

        def loss_and_slopes(factors: NDArray[np.float64]) -> tuple[float, Tensor]:
            """The slopes are each row's share of the gradient, (parts, rows)."""
            scores = torch.tensordot(torch.from_numpy(factors).to(parts), parts, 1).requires_grad_()
            outputs = self.task.link(scores + self.prior[:, None], 0)
            losses = self.task.true_class_losses(self.task.true_class(outputs[None], self.y), self.y)
            loss = weighted_mean(losses.double(), self.weight) * nats
            return loss.item(), (parts * torch.autograd.grad(loss, scores)[0]).sum(1).double()

        slopes = loss_and_slopes(start)[1]
        curvatures, directions = np.linalg.eigh((slopes @ slopes.T).numpy() * len(self.y) / self.n_rows)
        to_factors = directions / np.sqrt(curvatures.clip(0) + 1)

        def objective(whitened: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
            factors = start + to_factors @ whitened
            loss, slopes = loss_and_slopes(factors)
            # A sum of factors over 1 is penalised, or classes that never overlap would drive it to infinity.
            over = max(0.0, factors.sum() - 1)
            return loss + over**2, (slopes.sum(1).numpy() + 2 * over) @ to_factors

        positive = LinearConstraint(to_factors, lb=-start)
        found = minimize(
            objective, 0 * start, method="SLSQP", jac=True, constraints=positive, tol=_PRECISION_NATS
        )
        # Rounded, so that a factor at its bound is exactly zero.
        return torch.from_numpy(start + to_factors @ found.x).round(decimals=7).clamp(min=0).to(parts)
