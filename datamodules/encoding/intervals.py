"""How far the truth may lie from a predicted number: conformal intervals, each as wide as its row needs.

    interval = prediction + factor(coverage) · [-reach below, reach above]
    log(reach) = a broken line in the prediction + weights · features

The reaches are quantile regressions of the training rows' errors. The factor comes from held-out rows alone, so the
coverage holds even where the reaches are poor, for new rows that are like the held-out ones. Given enough of
them, each band of predictions gets its own factor, and the coverage holds in each.
Where the target is whole numbers, the ends are rounded: one that stopped just short of a value would lose all its rows.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .target import Target

Array = NDArray[Any]

_TAIL = 0.05  # the share of errors beyond each reach
_SMOOTHING = 0.1  # of the quantile loss's corner, in log units
_LEAST_REACH = 0.05  # of the median error
_ROWS_A_KNOT, _MOST_KNOTS = 200, 12
_KNOT_PRECISION = 4.0
_FEATURE_PRECISIONS = 1e4, 1e3, 1e2, 1e1
_FEATURE_LIMIT = 3.0  # features are standardised, and a wild one must not blow up an exponent
_MOST_FACTORS = 1000
_ROWS_A_BAND, _MOST_BANDS = 500, 10


@dataclass(frozen=True)
class Intervals:
    """Plain numbers, in standardised units, that take a row's features and prediction to an interval.

    Attributes:
        knots: The predictions at which the broken line bends. It is flat beyond them.
        weights: For the reach below and the reach above: the line's height at each knot, then a weight a feature.
        factors: Evenly spaced quantiles of the held-out rows' errors, each divided by its reach.
        n_rows: How many rows were held out.
        n_effective: How many rows of equal weight would tell as much as those do.
        rounding: For a target of whole numbers, half of one. An end that falls this short is rounded to cover.
        edges, bands: The predictions that part the bands, and each band's own `factors` and effective number of rows.

    Example:
        >>> x, predicted, y = torch.zeros(400, 1), torch.zeros(400, 1), torch.linspace(-1, 1, 400)
        >>> intervals = Intervals.shaped(x, predicted, y).calibrated(x, predicted, y)
        >>> intervals.ends(Target("y"), x[:1], predicted[:1], coverage=0.5).round(decimals=1).tolist()
        [[-0.5, 0.5]]
    """

    knots: list[float]
    weights: list[list[float]]
    factors: list[float]
    n_rows: int
    rounding: float = 0.0
    edges: list[float] = field(default_factory=list)
    bands: list[tuple[list[float], int]] = field(default_factory=list)
    n_effective: float | None = None

    @classmethod
    def shaped(cls, x: Tensor, outputs: Tensor, y: Tensor) -> Self:
        """The reaches that suit training rows in random order. They still have to be `calibrated`."""
        predicted, errors = outputs[:, 0].double().numpy(), (y - outputs[:, 0]).double().numpy()
        n_knots = min(_MOST_KNOTS, 1 + len(y) // _ROWS_A_KNOT)
        knots = np.unique(np.quantile(predicted, np.linspace(0.01, 0.99, n_knots)))
        least = max(_LEAST_REACH * float(np.median(np.abs(errors))), 1e-6)
        logs = np.log(np.maximum(np.column_stack([-errors, errors]), least))
        return cls(
            knots.tolist(), _fit_reaches(_design(x, predicted, knots), logs, len(knots)).T.tolist(), [], 0
        )

    def calibrated(self, x: Tensor, outputs: Tensor, y: Tensor, weight: Array | None = None) -> Self:
        """With the factors that rows show which the model has not learnt."""
        errors = y[:, None] - outputs
        errors = errors - errors.clamp(-self.rounding, self.rounding)
        ratios = (errors / self._reaches(x, outputs)).amax(1).numpy()
        weight = weight if weight is not None and weight.any() else np.ones(len(y))
        predicted = outputs[:, 0].double().numpy()
        ratios, weight, predicted = (each[weight > 0] for each in (ratios, weight, predicted))
        edges = _band_edges(predicted, round(_ROWS_A_BAND * len(weight) / effective_rows(weight)))
        band = np.searchsorted(edges, predicted)
        rows_by_band = [band == at for at in range(len(edges) + 1) if edges]
        bands = [(_factors(ratios[at], weight[at]), round(effective_rows(weight[at]))) for at in rows_by_band]
        counts: dict[str, Any] = {"n_rows": len(weight), "n_effective": effective_rows(weight)}
        return replace(self, factors=_factors(ratios, weight), edges=edges, bands=bands, **counts)

    def can_cover(self, coverage: float) -> bool:
        """Whether enough rows were held out to show this coverage."""
        return _conformal(self.factors, self.n_rows, coverage) is not None

    def factor(self, coverage: float) -> float:
        """That of all held-out rows together."""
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

    def ends(self, target: Target, x: Tensor, outputs: Tensor, coverage: float) -> Tensor:
        """Lower and upper ends (rows, 2) in the target's units, for features and a model's outputs (rows, 1)."""
        factors: float | Tensor = self.factor(coverage)
        by_band = [_conformal(*each, coverage) for each in self.bands]
        if by_band and None not in by_band:
            factors = torch.from_numpy(
                np.array(by_band)[np.searchsorted(self.edges, outputs.double().numpy())]
            )
        ends = torch.from_numpy(target.decode(outputs + factors * self._reaches(x, outputs)))
        if not self.rounding:
            return ends
        (low, high), predicted = ends.round().T, torch.from_numpy(target.predict(outputs))
        return torch.stack([low.minimum(predicted), high.maximum(predicted)], 1)

    def _reaches(self, x: Tensor, outputs: Tensor) -> Tensor:
        """(rows, 2): the first is negative."""
        design = _design(x, outputs[:, 0].double().numpy(), np.array(self.knots))
        return torch.from_numpy(np.exp(design @ np.array(self.weights).T) * [-1, 1])


def effective_rows(weight: Array) -> float:
    """Kish's effective sample size, (Σw)² / Σw²."""
    scaled = weight / weight.max()
    return float(scaled.sum() ** 2 / np.square(scaled).sum())


def _band_edges(predicted: Array, least_rows: int) -> list[float]:
    """Halfway between neighbours, so that equal predictions stay in one band however they are rounded."""
    values, counts = np.unique(predicted, return_counts=True)
    wanted, edges, start = max(least_rows, len(predicted) // _MOST_BANDS), [], 0
    passed = counts.cumsum()
    while (at := np.searchsorted(passed, start + wanted)) < len(values) and passed[-1] - passed[at] >= wanted:
        edges.append(float(values[at : at + 2].mean()))
        start = passed[at]
    return edges


def _factors(ratios: Array, weight: Array) -> list[float]:
    order, count = ratios.argsort(), min(len(ratios), _MOST_FACTORS)
    passed = np.cumsum(weight[order])
    at = np.searchsorted(passed, np.arange(1, count + 1) * passed[-1] / count * (1 - 1e-12))
    return [*map(float, ratios[order[at]])]


def _conformal(
    factors: list[float], n_rows: int, coverage: float, n_effective: float | None = None
) -> float | None:
    """None if the rows are too few. A new row is as likely to take any of n + 1 places among them.

    Under weights, a new row is expected to weigh 1 / `n_effective` of them all (weighted conformal prediction).
    """
    rank = math.ceil((n_rows + n_rows / (n_effective or n_rows)) * coverage * (1 - 1e-12))
    return factors[math.ceil(rank * len(factors) / n_rows) - 1] if rank <= n_rows else None


def _design(x: Tensor, predicted: Array, knots: Array) -> Array:
    shares = [np.interp(predicted, knots, own) for own in np.eye(len(knots))]
    features = x.float().clamp(-_FEATURE_LIMIT, _FEATURE_LIMIT).numpy()
    return np.column_stack([*shares, features]).astype(np.float32)


def _fit_reaches(design: Array, logs: Array, n_knots: int) -> Array:
    """Weights (columns, 2). The features get ever more freedom, while a quarter of the rows shows that to help."""
    weights = np.zeros((design.shape[1], 2))
    weights[:n_knots] = np.quantile(logs, 1 - _TAIL, axis=0)
    cut, best, chosen = len(logs) // 4, math.inf, _FEATURE_PRECISIONS[0]
    for precision in _FEATURE_PRECISIONS:
        tried = _minimised(design[cut:], logs[cut:], n_knots, precision, weights)
        if not (loss := _quantile_loss(design[:cut] @ tried, logs[:cut])[0]) < best:
            break
        best, chosen, weights = loss, precision, tried
    return _minimised(design, logs, n_knots, chosen, weights)


def _minimised(design: Array, logs: Array, n_knots: int, precision: float, start: Array) -> Array:
    from scipy.optimize import minimize

    # Each weight is searched in units of about its standard error, which takes far fewer steps.
    precisions = np.where(np.arange(len(start)) < n_knots, _KNOT_PRECISION, precision)
    units = (np.einsum("ij,ij->j", design, design) * _TAIL / _SMOOTHING + precisions)[:, None] ** -0.5

    def objective(flat: Array) -> tuple[float, Array]:
        weights = flat.reshape(-1, 2) * units
        loss, slopes = _quantile_loss(design @ weights.astype(np.float32), logs)
        steps = np.diff(weights[:n_knots], axis=0, prepend=weights[:1], append=weights[n_knots - 1 : n_knots])
        pull = np.vstack([-_KNOT_PRECISION * np.diff(steps, axis=0), precision * weights[n_knots:]])
        gradient = design.T @ slopes.astype(np.float32) + pull
        return loss + float((weights * pull).sum()) / 2, (gradient * units).ravel()

    found = minimize(
        objective, (start / units).ravel(), jac=True, method="L-BFGS-B", options={"gtol": 0.2, "maxiter": 50}
    )
    return np.asarray(found.x.reshape(-1, 2) * units)


def _quantile_loss(fitted: Array, logs: Array) -> tuple[float, Array]:
    """The smoothed pinball loss, in about nats, and its slope in each fitted value."""
    beyond = (logs - fitted) / _SMOOTHING
    smooth = np.hypot(beyond, 1.0)
    return float((smooth + beyond * (1 - 2 * _TAIL)).sum()) * _SMOOTHING, 2 * _TAIL - 1 - beyond / smooth
