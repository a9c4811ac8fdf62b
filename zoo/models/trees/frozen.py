"""A frozen soft tree on a sample of rows, and how much of a part's fit to those rows is luck."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from zoo.callbacks import Probe
from zoo.models.soft_tree.prior import gate_precision
from zoo.models.task import at_least_float32
from zoo.models.trees.likelihood import Categorical, Gaussian, Likelihood

if TYPE_CHECKING:
    from zoo.models.soft_tree.tree import SoftDecisionTree

OPTIMISM_SHARE = 0.7
"""The share of a gate's optimism that is charged. A frozen tree hides what a gate gains once all parts adapt."""

# Newton steps cost the cube of the width, so wider rows are searched in their principal components.
_MOST_DIMENSIONS = 256
_BIAS_PRECISION = 1e-3
_LEAST_REGULARIZATION = 0.01  # with none, a gate that parts its rows has no optimum
_MOST_LEVERAGE = 0.999


@dataclass(frozen=True)
class Sample:
    """Weighted rows. Leading dimensions, where there are any, give each leaf rows of its own.

    Attributes:
        x: (..., rows, dimensions + 1), ending in a 1 for the bias.
        y, weight: (..., 1, rows). `weight` says how many training rows each stands for.
        columns: (..., rows, n_outputs), as `Likelihood.columns` gives them.
        n_features: The width of the tree's input, on which the prior depends.
        regularization: Scales the prior.
    """

    likelihood: Likelihood
    x: Tensor
    y: Tensor
    weight: Tensor
    columns: Tensor
    n_features: int
    regularization: float

    def pick(self, rows: Tensor, boost: Tensor) -> Self:
        """`rows` (leaves, n) for each leaf, their weights multiplied by `boost`."""
        y, weight = self.y[0, rows], self.weight[0, rows] * boost
        return replace(self, x=self.x[rows], y=y[:, None], weight=weight[:, None], columns=self.columns[rows])

    def answers(self, means: Tensor) -> Tensor:
        """(..., n, rows), of leaves with `means` (..., n, n_outputs)."""
        return means @ self.columns.mT

    def log_likelihood(self, answers: Tensor) -> Tensor:
        return (self.weight * self.likelihood.log(answers, self.y)).sum(-1)

    def doubt(self, log_likelihood: Tensor) -> float:
        """From 0 for a tree that explains these rows, to 1 for one that does no better than a single leaf."""
        sums = self.weight @ self.likelihood.vectors(self.y, self.columns)
        single = self.answers(self.likelihood.average(sums, self.weight.sum(1, keepdim=True)))
        return min(1.0, float(log_likelihood / self.log_likelihood(single)) ** 2)

    def precision(self, gates: Tensor) -> Tensor:
        """The prior's, for `gates` (..., n, dimensions + 1)."""
        precision = self.regularization * gate_precision(gates[..., :-1], self.n_features)
        return pad(precision, (0, 1), value=_BIAS_PRECISION)

    def gate_derivatives(self, answers: Tensor, right: Tensor, contrast: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's gradient and curvature in a gate's logit, (..., n, rows). The curvature is never negative.

        `right` is the gate's probability, and `contrast` what going right rather than left adds to the answer.
        """
        change = contrast * right * (1 - right)
        gradient = self.weight * self.likelihood.slope(answers, self.y) * change
        gauss_newton = self.weight * self.likelihood.curvature(answers) * change.square()
        return gradient, gauss_newton + (gradient * (2 * right - 1)).clamp_min(0)

    def hessian_root(self, curvature: Tensor, precision: Tensor) -> Tensor:
        """The Cholesky factor of each gate's penalised Hessian."""
        x = self.x.unsqueeze(-3)
        hessian = (x * curvature[..., None]).mT @ x
        diagonal = hessian.diagonal(dim1=-2, dim2=-1)
        # The relative term keeps rounding from making the matrix indefinite.
        diagonal.mul_(1 + 1e-5).add_(precision)
        root: Tensor = torch.linalg.cholesky_ex(hessian).L
        return root

    def gate_optimism(
        self, answers: Tensor, logits: Tensor, contrast: Tensor, precision: Tensor, left_out: float = 1.0
    ) -> Tensor:
        """The nats that each gate (..., n) would lose on each row, had it been fitted without that row.

        One Newton step takes the row back out, or the share `left_out` of its weight.
        """
        right = logits.sigmoid()
        gradient, curvature = self.gate_derivatives(answers, right, contrast)
        x = self.x.unsqueeze(-3)
        variance = (x @ torch.cholesky_inverse(self.hessian_root(curvature, precision))).mul_(x).sum(
            -1
        ) * left_out
        unseen = logits - gradient * variance / (1 - (curvature * variance).clamp_max(_MOST_LEVERAGE))
        held_out = answers + contrast * (unseen.sigmoid() - right)
        return self.log_likelihood(answers) - self.log_likelihood(held_out)

    def leaf_optimism(self, answers: Tensor, arrival: Tensor, means: Tensor) -> Tensor:
        """Takeuchi's charge for each leaf (..., n): about a nat for each of its means that rows bear on."""
        scatter = (self.weight * arrival * self.likelihood.slope(answers, self.y)).square() @ self.columns
        information = (self.weight * arrival.square() * self.likelihood.curvature(answers)) @ self.columns
        return (scatter / (information + self.likelihood.curvature(means))).sum(-1)


@dataclass(frozen=True)
class FrozenTree:
    """What a tree computes on a `sample`.

    Attributes:
        logits: (gates, rows)
        arrival: (leaves, rows)
        means: (leaves, n_outputs)
        predictions, answers: The whole tree's means (rows, n_outputs) and answers (1, rows).
        basis: (features, dimensions), the directions of `sample.x` where they are not the features themselves.
    """

    sample: Sample
    logits: Tensor
    arrival: Tensor
    means: Tensor
    predictions: Tensor
    answers: Tensor
    basis: Tensor | None

    @classmethod
    def of(cls, tree: "SoftDecisionTree", probe: Probe) -> Self:
        x, y, weight = tree.sampled_rows(probe)
        logits = at_least_float32(tree.gate_logits(x.to(tree.gate_weight)))
        arrival, x = tree.router.forward(logits), x.to(logits)
        weight = x.new_ones(len(x)) if weight is None else weight.to(x)
        likelihood: Likelihood = Categorical(tree.n_outputs)
        if tree.n_outputs == 1:
            y = y.to(x)
            errors = tree.task.errors(tree.task.mix(arrival, tree.leaf_values), y)
            likelihood = Gaussian(float((weight * errors).mean()))
        basis = None
        if tree.n_features > _MOST_DIMENSIONS:
            basis = torch.pca_lowrank(x, min(_MOST_DIMENSIONS, len(x)), niter=1)[2]
            x = x @ basis
        sample = Sample(
            likelihood,
            pad(x, (0, 1), value=1),
            y[None],
            weight[None] * (probe.n_rows / len(x)),
            likelihood.columns(y).to(x),
            tree.n_features,
            max(tree.regularization, _LEAST_REGULARIZATION) * tree.gate_prior_weight,
        )
        means = tree.task.mean(tree.task.link(tree.leaf_values))
        predictions = arrival.T @ means
        answers = (predictions * sample.columns).sum(1)[None]
        return cls(sample, logits, arrival, means, predictions, answers, basis)
