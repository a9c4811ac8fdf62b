"""Fitting split-conformal prediction intervals, each as wide as its row needs. `Intervals` has their form.

1. The half-widths. The logarithm of how far the truth lies below the prediction, and of how far above, are each fitted
   by quantile regression on the prediction and the features. This uses the training rows' errors. A model with folds
   uses half of its out-of-fold errors, which also show where it has fitted noise.
2. The factor. Each held-out row's error is divided by its half-width, and a quantile of those ratios scales all
   half-widths. This step alone makes the coverage hold, for new rows that are like the held-out ones, however poor the
   half-widths are. Given enough rows, each band of predictions gets its own factor (Mondrian conformal prediction).
3. The drift. Later rows are not like the held-out ones. Forecasts from earlier cut-offs (`zoo.models.future`) show how
   the errors grow with the distance from the training dates, and that growth is added as an independent normal error.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zoo.datamodules import Intervals, TabularDataModule, effective_rows
from zoo.datamodules.encoding.intervals import design_matrix
from zoo.decisions.held_out import HeldOut, shared_schema
from zoo.models.base import TabularModule, schema_of
from zoo.models.scoring.metrics import Predictions
from zoo.models.training import GradientModule

Array = NDArray[Any]

_MOST_FITTED_ROWS, _MOST_FITTED_CELLS, _MOST_CALIBRATING_ROWS = 16_384, 2_000_000, 50_000  # bound the time
_MOST_BACKTESTED_ROWS = 4000  # each is forecast from about eight cut-offs
_TAIL = 0.05  # the share of errors beyond each half-width, so that a 90% interval has a factor near 1
_SMOOTHING = 0.1  # rounds the corner of the pinball loss, in log units, so that L-BFGS can minimise it
# As a share of the median error. Smaller errors, and those of the other sign, are raised to it to have a logarithm.
_LEAST_ERROR = 0.05
_ROWS_PER_KNOT, _MOST_KNOTS = 200, 12  # so that each knot has about ten errors in each tail
_KNOT_PRECISION = 4.0  # of the prior on a step between knots, which expects about half a log unit
_FEATURE_PRECISIONS = 1e4, 1e3, 1e2, 1e1  # the ridge penalties that are tried on the features' weights
_MOST_FACTORS = 1000  # bounds the size of a checkpoint
_ROWS_PER_BAND, _MOST_BANDS = 500, 10  # 500 rows give a 90% coverage to about 1.3 points
# The backtests are optimistic: the forecast was selected on them, and the model learnt its seasons from all years. On
# later dates the squared errors grew about this many times as much as in the backtests.
_OPTIMISM = 2.0
_DISTANCES = 8  # at which the backtests' errors are measured, enough for a polynomial of three terms


def fit_intervals(model: TabularModule, data: TabularDataModule) -> None:
    """Gives `predict_interval` to a regression model that was trained on `data`."""
    schema = shared_schema(model, data)
    if schema.target.classes:
        schema.require_intervals("")  # raises the error for a classifier
    held, train = HeldOut.of(model, data), data.train_rows
    most = min(_MOST_FITTED_ROWS, 1 + _MOST_FITTED_CELLS // model.n_features)
    calibrating = _shuffled(len(held.y))
    if held.split == "train":  # out of fold: some rows fit the half-widths, and the others calibrate them
        some, calibrating = calibrating.tensor_split([min(most, len(held.y) // 2)])
        intervals = _fit_half_widths(held.x[some], held.outputs[some], held.y[some])
    else:
        some = _shuffled(len(train.y))[:most]
        intervals = _fit_half_widths(train.x[some], model.outputs_for(train.x[some]), train.y[some])
    labels = data.source.labels[data.indices["train"]].astype(np.float64)
    if schema.target.scale and (labels == labels.round()).all():
        intervals = replace(intervals, rounding=0.5 / schema.target.scale)
    some = calibrating[:_MOST_CALIBRATING_ROWS]
    weight = None if held.weight is None else held.weight[some.numpy()]
    intervals = calibrated(intervals, held.x[some], held.outputs[some], held.y[some], weight)
    if schema.future and isinstance(model, GradientModule):
        intervals = replace(intervals, growth=_growth(intervals, model, data, held.days))
    model.schema = replace(schema, intervals=intervals)


def can_have_intervals(model: TabularModule, data: TabularDataModule) -> bool:
    data.setup()
    return data.classes is None and (model.has_folds or len(data.val_rows.y) > 0)


def interval_scores(
    model: TabularModule, values: Tensor, outputs: Tensor, rows: Predictions, coverages: Iterable[float]
) -> dict[float, tuple[float, float]]:
    """For each coverage that the intervals can promise, the share of `rows` that they cover, and their mean width."""
    found, intervals = {}, schema_of(model).intervals
    for coverage in coverages:
        if intervals and intervals.can_cover(coverage):
            low, high = model.interval_ends(values, coverage, outputs).numpy().T
            found[coverage] = rows.mean((low <= rows.truth) & (rows.truth <= high)), rows.mean(high - low)
    return found


def calibrated(
    intervals: Intervals, x: Tensor, outputs: Tensor, y: Tensor, weight: Array | None = None
) -> Intervals:
    """`intervals` with the factors that these held-out rows give."""
    errors = y[:, None] - outputs
    errors = errors - errors.clamp(-intervals.rounding, intervals.rounding)
    ratios = (errors / intervals.half_widths(x, outputs)).amax(1).numpy()
    weight = weight if weight is not None and weight.any() else np.ones(len(y))
    kept = weight > 0
    ratios, weight, predicted = ratios[kept], weight[kept], outputs[:, 0].double().numpy()[kept]
    n_rows, n_effective = len(weight), effective_rows(weight)
    edges = _band_edges(predicted, round(_ROWS_PER_BAND * n_rows / n_effective))
    band = np.searchsorted(edges, predicted)
    rows_by_band = [band == at for at in range(len(edges) + 1) if edges]
    bands = [(_quantiles(ratios[at], weight[at]), round(effective_rows(weight[at]))) for at in rows_by_band]
    factors = _quantiles(ratios, weight)
    return replace(
        intervals, factors=factors, n_rows=n_rows, n_effective=n_effective, edges=edges, bands=bands
    )


def _growth(
    intervals: Intervals, model: GradientModule, data: TabularDataModule, held_days: float
) -> list[float]:
    """`Intervals.growth`, for factors that were measured `held_days` after the training dates.

    A high quantile of the backtests' squared errors is fitted by a quadratic in the days ahead: a constant, the
    variance of a random walk (linear), and that of an error in the trend's slope (quadratic). The model was trained on
    the backtests' rows, so their errors are too small. Only the increase with the days is therefore used.
    """
    from scipy.optimize import nnls

    rows, days, errors, levels, weights = model.residuals_in_time(data).backtests(_MOST_BACKTESTED_ROWS)
    x, y = data.train_rows.x[rows], data.train_rows.y[rows]
    outputs = model.outputs_for(x)
    # Errors scale with the level of the series, so each width is scaled to the level at the time of its backtest.
    widths = intervals.half_widths(x, outputs).abs().mean(1).numpy() * levels

    def square(errors: Array, some: Array) -> float:
        ratios = np.square(errors[some] / widths[some])
        return float(np.quantile(ratios, 1 - 2 * _TAIL, method="inverted_cdf", weights=weights[some]))

    bands = np.array_split(days.argsort(), min(_DISTANCES, len(days)))
    powers = np.vander([days[each].mean() for each in bands], 3)
    squares = np.array([square(errors, each) for each in bands]).clip(1e-12)
    rise, _ = nnls(powers / squares[:, None], np.ones(len(bands)))  # the relative misfit counts
    fitted = square((y - outputs[:, 0]).numpy(), np.concatenate(bands))
    rise[-1] -= np.polyval(rise, held_days) if held_days else fitted
    return [*map(float, _OPTIMISM * rise / NormalDist().inv_cdf(1 - _TAIL) ** 2)]


def _shuffled(n_rows: int) -> Tensor:
    return torch.randperm(n_rows, generator=torch.Generator().manual_seed(0))


def _band_edges(predicted: Array, least_rows: int) -> list[float]:
    """Each edge is halfway between two predictions, so that equal ones stay in one band however they are rounded."""
    values, counts = np.unique(predicted, return_counts=True)
    wanted, edges, start = max(least_rows, len(predicted) // _MOST_BANDS), [], 0
    passed = counts.cumsum()
    while (at := np.searchsorted(passed, start + wanted)) < len(values) and passed[-1] - passed[at] >= wanted:
        edges.append(float(values[at : at + 2].mean()))
        start = passed[at]
    return edges


def _quantiles(ratios: Array, weight: Array) -> list[float]:
    """Evenly spaced weighted quantiles, of which the last is the largest ratio."""
    count = min(len(ratios), _MOST_FACTORS)
    levels = np.arange(1, count + 1) / count * (1 - 1e-12)
    return [*map(float, np.quantile(ratios, levels, method="inverted_cdf", weights=weight))]


def _fit_half_widths(x: Tensor, outputs: Tensor, y: Tensor) -> Intervals:
    """The rows must be shuffled. The ridge penalty is lowered while the loss falls on a held-out quarter of them."""
    predicted, errors = outputs[:, 0].double().numpy(), (y - outputs[:, 0]).double().numpy()
    n_knots = min(_MOST_KNOTS, 1 + len(y) // _ROWS_PER_KNOT)
    knots = np.unique(np.quantile(predicted, np.linspace(0.01, 0.99, n_knots)))
    least = max(_LEAST_ERROR * float(np.median(np.abs(errors))), 1e-6)
    logs = np.log(np.maximum(np.column_stack([-errors, errors]), least))
    design = design_matrix(x, outputs, knots.tolist()).numpy()
    weights = np.zeros((design.shape[1], 2))
    weights[: len(knots)] = np.quantile(logs, 1 - _TAIL, axis=0)
    cut, best, chosen = len(logs) // 4, math.inf, _FEATURE_PRECISIONS[0]
    for precision in _FEATURE_PRECISIONS:
        tried = _quantile_regression(design[cut:], logs[cut:], len(knots), precision, weights)
        if not (loss := _pinball_loss(design[:cut] @ tried, logs[:cut])[0]) < best:
            break
        best, chosen, weights = loss, precision, tried
    weights = _quantile_regression(design, logs, len(knots), chosen, weights)
    return Intervals(knots.tolist(), weights.T.tolist(), factors=[], n_rows=0)


def _quantile_regression(design: Array, logs: Array, n_knots: int, precision: float, start: Array) -> Array:
    """Weights (columns, 2), under Gaussian priors on the steps between knots and on the features' weights."""
    from scipy.optimize import minimize

    # Diagonal preconditioning: each weight is scaled by about its standard error, which saves most of the steps.
    precisions = np.where(np.arange(len(start)) < n_knots, _KNOT_PRECISION, precision)
    units = (np.einsum("ij,ij->j", design, design) * _TAIL / _SMOOTHING + precisions)[:, None] ** -0.5

    def objective(flat: Array) -> tuple[float, Array]:
        weights = flat.reshape(-1, 2) * units
        loss, slopes = _pinball_loss(design @ weights.astype(np.float32), logs)
        steps = np.diff(weights[:n_knots], axis=0, prepend=weights[:1], append=weights[n_knots - 1 : n_knots])
        of_prior = np.vstack([-_KNOT_PRECISION * np.diff(steps, axis=0), precision * weights[n_knots:]])
        gradient = design.T @ slopes.astype(np.float32) + of_prior
        return loss + float((weights * of_prior).sum()) / 2, (gradient * units).ravel()

    found = minimize(
        objective, (start / units).ravel(), jac=True, method="L-BFGS-B", options={"gtol": 0.2, "maxiter": 50}
    )
    return np.asarray(found.x.reshape(-1, 2) * units)


def _pinball_loss(fitted: Array, logs: Array) -> tuple[float, Array]:
    """The smoothed loss, summed over the rows, and its derivative in each fitted value."""
    beyond = (logs - fitted) / _SMOOTHING
    smooth = np.hypot(beyond, 1.0)
    return float((smooth + beyond * (1 - 2 * _TAIL)).sum()) * _SMOOTHING, 2 * _TAIL - 1 - beyond / smooth
