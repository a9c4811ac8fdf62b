"""A model's prediction intervals, as its schema keeps them. `zoo.decisions.intervals` fits them.

interval = prediction + factor(coverage) · [-half-width below, half-width above]
log(half-width) = a piecewise-linear function of the prediction + weights · features

Outside the training dates both ends move further out, by a normal error whose variance grows with the distance.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor

from .target import Target

_FEATURE_LIMIT = 3.0  # features are standardised, and a wild one must not blow up the exponential


@dataclass(frozen=True)
class Intervals:
    """Plain numbers, in standardised units, that take a row's features and prediction to an interval.

    Attributes:
        knots: The predictions at which the piecewise-linear function bends. It is flat beyond them.
        weights: For the half-widths below and above: that function's value at each knot, then a weight a feature.
        factors: Evenly spaced quantiles of the held-out rows' errors, each divided by its row's half-width.
        n_rows, n_effective: How many rows were held out, and their effective sample size under their weights.
        rounding: For a target of whole numbers, half of one, since the ends are then rounded. An end that stopped
            just short of a value would lose all rows of that value.
        edges, bands: Predictions are cut into bands at the `edges`. Each band has its own `factors` and effective
            sample size (Mondrian conformal prediction).
        growth: The added variance outside the training dates, over the square of the row's mean half-width, as a
            polynomial of the days outside. The highest power comes first, and a negative value counts as 0.

    Example:
        >>> intervals = Intervals(knots=[0.0], weights=[[0.0, 0.0]] * 2, factors=[1.0, 2.0, 3.0], n_rows=3)
        >>> intervals.ends(Target("y"), torch.zeros(1, 1), torch.zeros(1, 1), coverage=0.5).tolist()
        [[-2.0, 2.0]]
    """

    knots: list[float]
    weights: list[list[float]]
    factors: list[float]
    n_rows: int
    rounding: float = 0.0
    edges: list[float] = field(default_factory=list)
    bands: list[tuple[list[float], int]] = field(default_factory=list)
    n_effective: float | None = None
    growth: list[float] = field(default_factory=list)

    def can_cover(self, coverage: float) -> bool:
        """Whether enough rows were held out to show this coverage."""
        return _conformal(self.factors, self.n_rows, coverage) is not None

    def factor(self, coverage: float) -> float:
        """The factor of all held-out rows together, whatever their band."""
        if not 0 < coverage < 1:
            raise ValueError(f"The coverage must lie between 0 and 1, as in 0.9, not {coverage!r}.")
        if not self.can_cover(coverage):
            raise ValueError(
                f"A coverage of {coverage} needs {math.ceil(coverage / (1 - coverage) - 1e-6):,} held-out rows, and "
                f"this model had {self.n_rows:,}. Ask for less, or fit again with a larger val_fraction."
            )
        factor = _conformal(self.factors, self.n_rows, coverage, self.n_effective)
        # A few rows hold so much of the weight that no quantile can be trusted: the largest error is the safest.
        return self.factors[-1] if factor is None else factor

    def ends(
        self, target: Target, x: Tensor, outputs: Tensor, coverage: float, days: Tensor | None = None
    ) -> Tensor:
        """Lower and upper ends (rows, 2) in the target's units, for features and a model's outputs (rows, 1).

        `days` are how far each row lies outside the training dates. It exports to ONNX.
        """
        predicted, factor = outputs.double(), self.factor(coverage)
        by_band = [_conformal(*each, coverage) for each in self.bands]
        if by_band and None not in by_band:
            factors = _exact(by_band).index_select(0, (predicted > _exact(self.edges)).sum(1))[:, None]
        else:
            factors = _exact([factor])
        widths = self.half_widths(x, outputs)
        offsets = factors * widths
        if days is not None and self.growth:
            variances = reduce(lambda total, term: total * days + term, _exact(self.growth).unbind())
            drift = (variances.clamp_min(0) * (days > 0)).sqrt()[:, None] * widths.abs().mean(1, keepdim=True)
            drift = drift * _exact([NormalDist().inv_cdf((1 + coverage) / 2)])
            offsets = torch.where(
                drift > 0, _exact([-1, 1]) * (offsets.square() + drift.square()).sqrt(), offsets
            )
        ends = target.numbers(predicted + offsets)
        if not self.rounding:
            return ends
        (low, high), middle = ends.round().unbind(1), target.numbers(predicted[:, 0])
        return torch.stack([low.minimum(middle), high.maximum(middle)], 1)

    def half_widths(self, x: Tensor, outputs: Tensor) -> Tensor:
        """(rows, 2): the one below, which is negative, and the one above."""
        design = design_matrix(x, outputs, self.knots)
        return (design.double() @ _exact(self.weights).T).exp() * _exact([-1, 1])


def _exact(numbers: Sequence[Any]) -> Tensor:
    """A float64 tensor, since an export would round plain numbers to float32."""
    return torch.tensor(numbers, dtype=torch.float64)


def _conformal(
    factors: list[float], n_rows: int, coverage: float, n_effective: float | None = None
) -> float | None:
    """The conformal quantile of the factors, or None if the rows are too few.

    A new row is as likely to take any of the n + 1 places among n held-out rows. Under weights, a new row is expected
    to weigh 1 / `n_effective` of them all (weighted conformal prediction).
    """
    rank = math.ceil((n_rows + n_rows / (n_effective or n_rows)) * coverage * (1 - 1e-12))
    return factors[math.ceil(rank * len(factors) / n_rows) - 1] if rank <= n_rows else None


def design_matrix(x: Tensor, outputs: Tensor, knots: list[float]) -> Tensor:
    """(rows, knots + features): a triangular basis function of the prediction for each knot, then the features."""
    predicted, places = outputs.double(), _exact(knots)
    passed = ((predicted - places[:-1]) / (places[1:] - places[:-1])).clamp(0, 1)
    passed = torch.cat([torch.ones_like(predicted), passed, torch.zeros_like(predicted)], 1)
    shares = passed[:, :-1] - passed[:, 1:]
    return torch.cat([shares.float(), x.float().clamp(-_FEATURE_LIMIT, _FEATURE_LIMIT)], 1)
