"""Fitting one gate and its two children into a frozen soft tree, and how much of the fit is optimism.

Row i reaches leaf l with probability π_il, and its log-likelihood ℓ depends on u_i = Σ_l π_il v_il, where v_il is the
leaf's mean for the row's true class. A gate p_i = sigmoid(w · x_i) over children a and b, in place of leaf l, gives

    u'_i = u_i + π_il ((1 − p_i) a_i + p_i b_i − v_il)
    J_i  = π_il (b_i − a_i) p_i (1 − p_i)               the derivative of u'_i in the logit
    g_i  = ℓ'(u'_i) J_i                                 the gradient
    h_i  = −ℓ''(u'_i) J_i² + max(0, g_i (2 p_i − 1))    the curvature, kept positive
    H    = Σ_i h_i x_i x_iᵀ + the prior's precision

H⁻¹ is approximated (`curvature`), so it only gives a heading. A step is Newton's within the space of that heading, the
gate itself, along which it sharpens, and the last step.

One Newton step takes row i back out of the fit: with q_i = x_iᵀ H⁻¹ x_i, its logit falls by g_i q_i / (1 − h_i q_i).
The log-likelihood that all rows lose in this way is the gate's optimism.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from zoo.models.numerics.precision import ROUNDING, TINY
from zoo.models.objectives.task import Task
from zoo.models.soft_tree.curvature import Coordinates, InverseHessians
from zoo.models.soft_tree.prior import BIAS_PRECISION, gate_precision
from zoo.models.trees.gated import NEW_GATE_SHARPNESS

_MOST_LEVERAGE = 0.5  # an approximate one may pass 1, and is too large well before that
_DIRECTIONS = 12  # of each kind, along which cuts are screened; the time is in proportion
_RIDGE_PER_FEATURE = 0.25  # of a discriminant, which in a leaf of few rows would else fit noise


@dataclass(frozen=True)
class Sample:
    """Weighted rows. Leading dimensions, where there are any, give each leaf rows of its own.

    Attributes:
        x: (..., rows, features + 1), ending in a 1 for the bias.
        squares: The squares of the rows' `coordinates`, (..., rows, coordinates).
        y, weight: (..., 1, rows). `weight` says how many training rows each stands for.
        columns: (..., rows, n_outputs), 1 at the row's true class.
        regularization: Scales the prior.
        coverage: The share of the training rows that the search has.
    """

    task: Task
    coordinates: Coordinates
    x: Tensor
    squares: Tensor
    y: Tensor
    weight: Tensor
    columns: Tensor
    regularization: float
    coverage: float

    def pick(self, rows: Tensor, boost: Tensor) -> Self:
        """`rows` (leaves, n) for each leaf, their weights multiplied by `boost`."""
        x, squares, y, weight, columns = (
            each.index_select(0, rows.flatten()).unflatten(0, rows.shape)
            for each in (self.x, self.squares, self.y[0], self.weight[0], self.columns)
        )
        return replace(
            self, x=x, squares=squares, y=y[:, None], weight=(weight * boost)[:, None], columns=columns
        )

    @property
    def targets(self) -> Tensor:
        return self.y.mT if self.task.n_outputs == 1 else self.columns

    def predict(self, means: Tensor) -> Tensor:
        """The true-class means (..., n, rows) of leaves with `means` (..., n, n_outputs)."""
        return means @ self.columns.mT

    def log_likelihood(self, predicted: Tensor) -> Tensor:
        return (self.weight * self.task.log_likelihood(predicted, self.y)).sum(-1)

    def unexplained_share(self, log_likelihood: Tensor) -> float:
        """From 0 for a tree that explains these rows, to 1 for one that does no better than a single leaf."""
        single = self.predict(self.task.mean(self.task.constant_for(self.y[0], self.weight[0])))
        return min(1.0, float(log_likelihood / self.log_likelihood(single)) ** 2)

    def precision(self, gates: Tensor) -> Tensor:
        """The prior's, for `gates` (..., n, features + 1)."""
        precision = self.regularization * gate_precision(gates[..., :-1])
        return pad(precision, (0, 1), value=BIAS_PRECISION)

    def gate_derivatives(self, predicted: Tensor, right: Tensor, contrast: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's gradient and curvature in a gate's logit, (..., n, rows). The curvature is never negative.

        `right` is the gate's probability, and `contrast` what going right rather than left adds to `predicted`.
        """
        change = contrast * right * (1 - right)
        gradient = self.weight * self.task.slope(predicted, self.y) * change
        gauss_newton = self.weight * self.task.curvature(predicted) * change.square()
        return gradient, gauss_newton + (gradient * (2 * right - 1)).clamp_min(0)

    def inverse_hessians(self, curvature: Tensor, precision: Tensor) -> InverseHessians:
        return InverseHessians(self.coordinates, self.x, self.squares, curvature, precision)

    def gate_optimism(
        self, predicted: Tensor, logits: Tensor, contrast: Tensor, precision: Tensor, left_out: float = 1.0
    ) -> Tensor:
        """The nats that each gate (..., n) would lose on each row, had it been fitted without that row.

        One Newton step takes the row back out, or the share `left_out` of its weight.
        """
        right = logits.sigmoid()
        gradient, curvature = self.gate_derivatives(predicted, right, contrast)
        variance = self.inverse_hessians(curvature, precision).variances()
        leverage = (curvature * variance * self.coverage).clamp_max_(_MOST_LEVERAGE)
        unseen = logits - gradient * variance * left_out / (1 - leverage)
        held_out = predicted + contrast * (unseen.sigmoid() - right)
        return self.log_likelihood(predicted) - self.log_likelihood(held_out)

    def leaf_optimism(self, predicted: Tensor, path_prob: Tensor, means: Tensor) -> Tensor:
        """Takeuchi's penalty for each leaf (..., n): about a nat for each of its means that rows bear on."""
        scatter = (self.weight * path_prob * self.task.slope(predicted, self.y)).square() @ self.columns
        information = (self.weight * path_prob.square() * self.task.curvature(predicted)) @ self.columns
        return (scatter / (information + self.task.curvature(means))).sum(-1)


@dataclass(frozen=True)
class Stumps:
    """Several tries at a split for each leaf. A row's prediction is `rest` plus `path_prob` times the stump's.

    Attributes:
        rest, path_prob: (leaves, 1, rows)
        gates, last_step: (leaves, tries, features + 1)
        children: The left and the right means, (2, leaves, tries, n_outputs).
    """

    sample: Sample
    rest: Tensor
    path_prob: Tensor
    gates: Tensor
    children: Tensor
    last_step: Tensor

    def improved(self) -> "Stumps":
        """After a Newton step for the gates and an EM step for the children."""
        sample = self.sample
        _, right, contrast, predicted = self._evaluate()
        gradient, curvature = sample.gate_derivatives(predicted, right, contrast)
        precision = sample.precision(self.gates)
        pull = gradient @ sample.x - precision * self.gates
        heading = sample.inverse_hessians(curvature, precision).times(pull)
        space = torch.stack([heading, self.gates, self.last_step], -2)
        step = _newton_step(space, sample.x, pull, curvature, precision)
        sides = torch.stack([1 - right, right]) * (sample.weight * self.path_prob)
        pull = (sides * sample.task.slope(predicted, sample.y)) @ sample.columns
        children = sample.task.em_step(self.children, pull, sides.sum(-1, keepdim=True))
        return replace(self, gates=self.gates + step, children=children, last_step=step)

    def fit_and_optimism(self) -> tuple[Tensor, Tensor, Tensor]:
        """The log-likelihood, the gate's optimism and the children's, each (leaves, tries)."""
        sample = self.sample
        logits, right, contrast, predicted = self._evaluate()
        of_gate = sample.gate_optimism(predicted, logits, contrast, sample.precision(self.gates))
        of_children = sample.leaf_optimism(
            predicted, torch.stack([1 - right, right]) * self.path_prob, self.children
        )
        return sample.log_likelihood(predicted), of_gate, of_children.sum(0)

    def _evaluate(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        logits = self.gates @ self.sample.x.mT
        right = logits.sigmoid()
        if_left, if_right = self.path_prob * self.sample.predict(self.children)
        return logits, right, if_right - if_left, self.rest + if_left.lerp(if_right, right)


def _newton_step(space: Tensor, x: Tensor, pull: Tensor, curvature: Tensor, precision: Tensor) -> Tensor:
    """For each gate, within its few directions `space` (leaves, tries, directions, features + 1)."""
    along = (space.flatten(1, 2) @ x.mT).unflatten(1, space.shape[1:3])
    hessian = (along * curvature[:, :, None]) @ along.mT + (space * precision[:, :, None]) @ space.mT
    # The directions may coincide, or be zero.
    hessian.diagonal(dim1=-2, dim2=-1).mul_(1 + 1e-4).add_(TINY)
    lengths: Tensor = torch.linalg.solve_ex(hessian, space @ pull[..., None]).result
    return (lengths * space).sum(-2)


def starting_stumps(sample: Sample, predictions: Tensor, means: Tensor, cuts: int) -> tuple[Tensor, Tensor]:
    """The best cut along a discriminant, and the best along an axis or a random direction.

    Args:
        sample: Each leaf's rows, weighted by path probability, in random order. Cuts pass through the first.
        predictions: The whole tree's means on those rows, (leaves, rows, n_outputs).
        means: The leaves' own, (leaves, 1, n_outputs).
        cuts: How many to screen for each leaf, shared between its directions.

    Returns:
        Gates (leaves, starts, features + 1), and the means (2, leaves, starts, n_outputs) on their two sides.
    """
    task = sample.task
    targets, sizes = task.working_targets(predictions, sample.targets), [means.shape[-1]] * 2 + [1]
    # Side by side, so that one product sums what is observed, what is expected, and the weight.
    terms = pad(torch.cat([targets, predictions], -1), (0, 1), value=1) * sample.weight.mT
    total = terms.sum(1, keepdim=True)
    shares, misses = sample.weight / total[..., -1:], (targets - predictions).mT
    covariance = ((misses - misses @ shares.mT) * sample.weight) @ sample.x
    fitted = _discriminants(sample, covariance, total[:, 0].split(sizes, -1)[0])
    directions = pad(torch.cat([fitted, _blind_directions(covariance)], 1)[..., :-1], (0, 1))
    positions = directions @ sample.x.mT
    spread = ((positions - positions @ shares.mT).square_() @ shares.mT).sqrt().clamp_min(ROUNDING)

    thresholds = positions[..., : cuts // directions.shape[1]]
    beyond = positions.new_empty(*thresholds.shape, positions.shape[-1])
    torch.ge(positions[:, :, None], thresholds[..., None], out=beyond)
    # With few terms, this product is several times as fast transposed.
    right = (terms.mT.contiguous() @ beyond.flatten(1, 2).mT).mT
    sides = torch.stack([total - right, right]).unflatten(2, thresholds.shape[1:])
    misfit, threshold = task.misfit(*sides.split(sizes, -1)).sum(0).max(-1)

    n_fitted = fitted.shape[1]
    best_fitted = misfit[:, :n_fitted].argmax(1, keepdim=True)
    best = torch.cat([best_fitted, n_fitted + misfit[:, n_fitted:].argmax(1, keepdim=True)], 1)
    leaf = torch.arange(len(best))[:, None]
    threshold = threshold[leaf, best]
    gates = directions[leaf, best]
    gates[..., -1] = -thresholds[leaf, best, threshold]
    gates *= NEW_GATE_SHARPNESS / spread[leaf, best]
    observed, expected, mass = sides[:, leaf, best, threshold].split(sizes, -1)
    return gates, task.average(means * mass + observed - expected, mass)


def _discriminants(sample: Sample, covariance: Tensor, class_mass: Tensor) -> Tensor:
    """Ridge regressions on the target: on each large class against the rest, and on random halves of the classes."""
    ridge = torch.full_like(sample.x[:, :1], _RIDGE_PER_FEATURE * sample.x.shape[-1])
    ridge[..., -1] = BIAS_PRECISION
    by_class = sample.inverse_hessians(sample.weight, ridge).times(covariance)
    n_leaves, n_outputs = class_mass.shape
    if n_outputs <= 2:
        return by_class[:, :1]
    largest = one_hot(class_mass.topk(min(n_outputs, _DIRECTIONS)).indices, n_outputs)
    halves = torch.randint(2, (n_leaves, _DIRECTIONS, n_outputs), device=largest.device)
    return torch.cat([largest, halves], 1).to(by_class) @ by_class


def _blind_directions(covariance: Tensor) -> Tensor:
    """Axes and random directions, which find what no discriminant sees: a corner of a checkerboard."""
    n_leaves, _, width = covariance.shape
    axes = covariance[..., :-1].square().sum(1).topk(min(width - 1, _DIRECTIONS)).indices
    random = covariance.new_empty(n_leaves, _DIRECTIONS, width).normal_()
    return torch.cat([one_hot(axes, width).to(covariance), random], 1)
