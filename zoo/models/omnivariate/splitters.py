"""The three kinds of gate in an omnivariate tree, each fitted to several weightings of the same rows at once.

A splitter takes `x` (rows, features), `right` (rows,), which says where each row should go, and `weights`
(fits, rows). Each fit is one fold of a cross-validation, with zeros on its held-out rows. The last fit has all rows.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot, pad

from zoo.models.numerics.blocks import blocks
from zoo.models.numerics.precision import ROUNDING, TINY
from zoo.models.optimizers.short_fit import minimise

Kind = Literal["univariate", "linear", "nonlinear"]

UNITS = 10
"""The hidden units of a nonlinear gate. The shapes of stored trees depend on it."""

_RIDGES = np.logspace(0, 5, 21)  # in rows; a coarser grid loses accuracy on wide tables
_LEAST_RIDGE = 1e-4  # of the rows' weight, so that float32 can solve for the discriminant
_STEPS, _LEARNING_RATE = 100, 0.2  # of full-batch Adam: enough for a gate to find the parity of three columns


class Gates(NamedTuple):
    """With a = weight @ x + bias, a gate sends a row right where a[0] + output · tanh(a[1:]) > 0.

    Shapes: `weight` (gates, 1 + UNITS, features), `bias` (gates, 1 + UNITS), `output` (gates, UNITS).
    """

    weight: Tensor
    bias: Tensor
    output: Tensor

    @classmethod
    def linear(cls, weight: Tensor, bias: Tensor) -> "Gates":
        return cls(
            pad(weight[:, None], (0, 0, 0, UNITS)),
            pad(bias[:, None], (0, UNITS)),
            bias.new_zeros(len(bias), UNITS),
        )

    def pick(self, gates: Tensor) -> "Gates":
        return Gates(*(each.index_select(0, gates) for each in self))

    def go_right(self, x: Tensor) -> Tensor:
        """(gates, rows), for shared rows (rows, features) or each gate's own (gates, rows, features)."""
        sums = self.weight @ x.mT + self.bias[..., None]
        return sums[:, 0] + (self.output[..., None] * sums[:, 1:].tanh()).sum(1) > 0


def univariate(x: Tensor, right: Tensor, weights: Tensor) -> Gates:
    """The threshold on one feature that leaves the least Gini impurity."""
    excess = weights * (right.to(x) - _mean(right[:, None].to(x), weights))
    total = weights.sum(1)[:, None, None]
    best = []
    for columns in blocks(x.T, 2 * weights.numel()):
        values, order = columns.contiguous().sort()
        below, surplus = (each[:, order[:, :-1]].cumsum(2) for each in (weights, excess))
        # Proportional to the fall in impurity. The floor keeps rounding from making an empty side look good.
        merit = surplus.square() / (below * (total - below)).clamp_min(ROUNDING * total.square())
        merit, place = (merit * (values.diff() > 0)).max(2, keepdim=True)
        cut = values.expand(len(weights), -1, -1).gather(2, place)
        best.append(torch.cat([merit, cut, surplus.gather(2, place)], 2))
    table = torch.cat(best, 1)
    feature = table[..., 0].argmax(1)
    _, cut, surplus = table[torch.arange(len(table)), feature].T
    # The threshold lies halfway between the fit's own nearest rows on either side, if a float lies between them.
    values, own = x.T[feature], weights > 0
    low = values.where(own & (values <= cut[:, None]), values.amin()).amax(1)
    high = values.where(own & (values > cut[:, None]), values.amax()).amin(1)
    falling = surplus > 0
    middle = (low + high) / 2
    threshold = middle.where((low < middle) & (middle < high), high.where(falling, low))
    sign = 1 - 2 * falling.to(x)
    return Gates.linear(sign[:, None] * one_hot(feature, x.shape[1]), -sign * threshold)


def linear(x: Tensor, right: Tensor, weights: Tensor) -> Gates:
    """Fisher's linear discriminant. The pooled covariance is shrunk to the identity, as by `ridge` more rows."""
    z, to_raw = _normalised(x, weights[-1])
    sides = weights * ~right, weights * right
    masses, means = [side.sum(1) + TINY for side in sides], [_mean(z, side) for side in sides]
    scatter = []
    for fit, weight in enumerate(weights):
        centred = z - torch.where(right[:, None], means[1][fit], means[0][fit])
        scatter.append((centred.T * weight) @ centred)
    total = weights.sum(1, keepdim=True)
    ridge = _best_ridge(z, right, weights[-1]) + _LEAST_RIDGE * total
    scatters = torch.stack(scatter) + ridge[..., None] * torch.eye(z.shape[1]).to(z)
    direction = (total + ridge) * torch.linalg.solve(scatters, means[1] - means[0])
    bias = (masses[1] / masses[0]).log() - (direction * (means[0] + means[1])).sum(1) / 2
    return to_raw(Gates.linear(direction, bias))


def nonlinear(x: Tensor, right: Tensor, weights: Tensor) -> Gates:
    """A perceptron with one layer of tanh units, fitted to the logistic loss under a standard normal prior."""
    z, to_raw = _normalised(x, weights[-1])
    fits, width = len(weights), z.shape[1]
    hidden = torch.randn(UNITS, width).to(z).repeat(fits, 1) / width**0.5
    bias, output = torch.randn(UNITS, 1).to(z).repeat(fits, 1) / 2, z.new_zeros(fits, 1, UNITS)
    offset = z.new_zeros(fits, 1, 1)
    target, columns = right.to(z).expand(fits, -1), z.T.contiguous()

    def loss_at(step: int) -> Tensor:
        units = torch.addmm(bias, hidden, columns).tanh().view(fits, UNITS, -1)
        logits = torch.baddbmm(offset, output, units).squeeze(1)
        return binary_cross_entropy_with_logits(logits, target, weights, reduction="sum")

    minimise((hidden, bias, output, offset), loss_at, _STEPS, _LEARNING_RATE, decay=1.0)
    weight = pad(hidden.view(fits, UNITS, width), (0, 0, 1, 0))
    return to_raw(Gates(weight, torch.cat([offset[:, 0], bias.view(fits, UNITS)], 1), output[:, 0]))


SPLITTERS: dict[Kind, Callable[[Tensor, Tensor, Tensor], Gates]] = {
    "univariate": univariate,
    "linear": linear,
    "nonlinear": nonlinear,
}
"""The simplest first."""


def _mean(x: Tensor, weights: Tensor) -> Tensor:
    return weights @ x / (weights.sum(-1, keepdim=True) + TINY)


def _best_ridge(z: Tensor, right: Tensor, weight: Tensor) -> float:
    """By generalised cross-validation of a ridge regression on `right`, which has the discriminant's direction."""
    z, side, weight = (each.cpu().double() for each in (z, right, weight))
    z, side = z * weight.sqrt()[:, None], (side - _mean(side, weight)) * weight.sqrt()
    variances, axes = torch.linalg.eigh(z.T @ z)
    inverses = 1 / (variances.clamp_min(0) + z.new_tensor(_RIDGES)[:, None])
    residuals = side - (inverses * (side @ z @ axes)) @ axes.T @ z.T
    errors = residuals.square().sum(1) / (weight.sum() - 1 - inverses @ variances).clamp_min(TINY).square()
    return float(_RIDGES[int(errors.argmin())])


def _normalised(x: Tensor, weight: Tensor) -> tuple[Tensor, Callable[[Gates], Gates]]:
    """The rows, centred and of unit scale, and a function that converts gates on them to gates on `x`.

    A table with more features than rows is also projected onto the span of its rows, which loses nothing.
    """
    centre = _mean(x, weight)
    scale = _mean((x - centre).square(), weight).mean().sqrt() + TINY
    z = (x - centre) / scale
    basis = torch.linalg.qr(z.T.cpu()).Q.to(z) if len(z) < z.shape[1] else None  # MPS may lack QR

    def to_raw(gates: Gates) -> Gates:
        raw = (gates.weight if basis is None else gates.weight @ basis.T) / scale
        return Gates(raw, gates.bias - raw @ centre, gates.output)

    return z if basis is None else z @ basis, to_raw
