"""Choosing the parts and statistics of each date, and the one date along which the table's time passes."""

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from ...names import quote
from ...source import Indices
from ..calendar import day_of_year, weekday
from ..columns import Column, DateColumn, DatePart
from ..encoder import Encoder
from ..scaling import Floats
from ..statistics import Key, Statistic
from .evidence import evidence_needed, fit_statistics
from .out_of_fold import N_FOLDS, SlotMeans, TrainingLabels, without_group_means

_BINS = 16  # of a number, when its effect on weekends is compared with that on other days
_MOST_RIDGE_FEATURES = 256  # bounds the time that a wide table takes
_MOST_PLACEHOLDERS = 0.01  # a date that is more often a placeholder is an end date, and no time axis
# A date this many interquartile ranges from the median is an outlier. Evenly spread dates lie within one.
_STRAY_RANGES = 5
_MOST_STRAY_DAYS = 5  # if more days are outliers, they are real dates after a gap, and no placeholders
# Dates that correlate so closely with the rows' order, or with the time axis, advance with it.
MOVES_WITH_TIME = 0.9
YEAR = 365.25


def with_time_axis(encoder: Encoder, values: dict[str, Floats], named: str | None, yearly: bool) -> Encoder:
    """Marks the date that says when a row happened, if there is one. With `yearly`, it must be there and gets a season.

    The column that is `named` is preferred, then one that the rows are sorted by, and then the one with the latest
    median, since a customer's order comes after their birth.
    """
    found = {}
    for at, column in enumerate(encoder.columns):
        if isinstance(column, DateColumn) and column.scaling and column.held:
            days = values[column.name][~np.isnan(values[column.name])]
            first, last = _usual_range(days)
            usual = days[(days >= first) & (days < last + 1)]
            if last > first and (column.name == named or len(usual) >= (1 - _MOST_PLACEHOLDERS) * len(days)):
                in_order = abs(np.corrcoef(usual, np.arange(len(usual)))[0, 1]) > MOVES_WITH_TIME
                parts = tuple(dict.fromkeys([*column.parts, "season"])) if yearly else column.parts
                axis = replace(_within(column, usual), parts=parts, is_time=True, yearly=yearly)
                found[column.name == named, in_order, np.median(usual), at] = axis
    if yearly and not found:
        raise ValueError(
            f"season='year' needs a column of dates, and {quote(encoder.types)} hold none to use."
        )
    return encoder.with_columns([found[max(found)]]) if found else encoder


def with_date_parts(
    column: DateColumn,
    values: Floats,
    labels: TrainingLabels,
    sampled: Indices,
    residuals: Floats,
    numbers: list[Floats],
    n_dates: int,
) -> tuple[Column, Floats]:
    """The column with the parts and statistics that help, and the residuals that they leave.

    Each is tried in turn on the residuals of the other columns, a trend and the parts before it. The folds differ by
    part. A weekday must hold in other weeks and an hour on other days. A season must hold in other years, since one
    that was seen only once cannot be told from a trend. Standard errors are clustered by day.

    The date itself is held at the ends of its training range, since a model's slope beyond them is arbitrary.

    Args:
        values: The column's values, for all training rows.
        sampled: The positions of the rows that ``residuals`` and ``numbers`` are for.
        residuals: (outputs, rows), the part of the targets that is still unexplained.
        numbers: Other columns, whose effects may differ on weekends.
        n_dates: How many columns of dates the table has.
    """
    first, last = _usual_range(values)
    own = torch.from_numpy(values[sampled])
    days = np.nan_to_num(np.floor(values[sampled]).clip(first, last) - first).astype(int)
    weeks, years = days // 7 % N_FOLDS, (days / YEAR).astype(int) % N_FOLDS
    calendar_day, yearly = day_of_year(own).numpy(), last - first > 1.9 * YEAR
    # For each candidate: whether the dates allow it, each row's group, and each row's fold.
    trials: dict[DatePart | Key, tuple[bool, Indices, Indices]] = {
        "weekday": (last - first >= 14, weekday(own).numpy(), weeks),
        "hour": (not column.whole, np.nan_to_num(values[sampled] % 1 * 24).astype(int), days % N_FOLDS),
        "season": (yearly, calendar_day // 15, years),
        "calendar day": (yearly, calendar_day, years),
        "day": (last - first < 100 * YEAR, days, labels.folds[sampled]),
    }
    same_day = np.unique(days, return_inverse=True)[1]
    weights = labels.weights[sampled]
    parts: list[DatePart] = []
    statistics: list[Statistic] = []
    for name, (possible, slots, folds) in trials.items():
        if not possible:
            continue
        slots = np.where(own.isnan().numpy(), 0, slots + 1)
        smoothing, evidence = SlotMeans(slots, folds, weights, 0).best_smoothing([*residuals], same_day)
        if evidence <= evidence_needed(n_dates):
            if name == "weekday":  # it shifts no mean, but weekends may still change another column's effect
                partners, weekend = [*numbers, np.nan_to_num(values[sampled] % 1)], slots > 5
                found = (_interaction(x, weekend, residuals, folds, weights, same_day) for x in partners)
                if any(each > evidence_needed(n_dates * len(partners)) for each in found):
                    parts.append(name)
            continue
        residuals = without_group_means(residuals, slots, smoothing)
        if name == "weekday" or name == "hour" or name == "season":
            parts.append(name)
        else:
            size = 367 if name == "calendar day" else last - first + 4
            statistics += fit_statistics(name, values, size, first - 1, labels)[0]
    derived = replace(_within(column, values), held=True, parts=tuple(parts), statistics=tuple(statistics))
    return derived, residuals


def _within(column: DateColumn, days: Floats) -> DateColumn:
    """The column, with its values clipped to the range of `days`."""
    assert column.scaling
    lower, upper = max(column.scaling.lower, np.nanmin(days)), min(column.scaling.upper, np.nanmax(days))
    return replace(column, scaling=replace(column.scaling, lower=float(lower), upper=float(upper)))


def _interaction(
    number: Floats, flag: NDArray[np.bool_], ys: Floats, folds: Indices, weights: Floats, clusters: Indices
) -> float:
    """The evidence that a flag changes a number's effect, as when a weekend has as many trips but no rush hour."""
    edges = np.unique(np.quantile(number, np.linspace(0, 1, _BINS, endpoint=False)))
    bins = edges.searchsorted(number, side="right")
    held_out = SlotMeans(2 * bins + flag, folds, weights, 0)
    return held_out.best_smoothing([*without_group_means(ys, bins)], clusters)[1]


def _usual_range(days: Floats) -> tuple[int, int]:
    """The first and the last day, apart from placeholders such as 9999-12-31."""
    days = days[~np.isnan(days)]
    days = days[np.abs(days - np.quantile(days, 0.25, method="lower")) < 200 * YEAR]
    low, middle, high = np.quantile(np.unique(days), [0.25, 0.5, 0.75], method="lower")
    stray = np.abs(days - middle) > max(_STRAY_RANGES * (high - low), YEAR)
    if len(np.unique(days[stray])) <= _MOST_STRAY_DAYS:
        days = days[~stray]
    return math.floor(days.min()), math.floor(days.max())


def ridge_residuals(x: NDArray[np.float32], ys: Floats, dates: list[Floats]) -> Floats:
    """The residuals of ``ys`` (outputs, rows) after a ridge regression.

    Its inputs are ``x`` and, for each of the ``dates``, a piecewise-linear trend with about one piece a year.
    """
    ys = ys - ys.mean(1, keepdims=True)
    x, rounded = x - x.mean(0), ys.astype(np.float32)  # a product with float64 would copy all of x
    if x.shape[1] > _MOST_RIDGE_FEATURES:
        x = x[:, np.argsort(-np.abs(rounded @ x).sum(0) / (x.std(0) + 1e-6))[:_MOST_RIDGE_FEATURES]]
    for days in dates:
        first, last = _usual_range(days) if not np.isnan(days).all() else (0, 0)
        knots = np.linspace(first, last + 1, min(max(2, round((last - first) / YEAR) + 1), 30))
        ramps = np.nan_to_num((days - knots[:-1, None]) / np.diff(knots)[:, None]).clip(0, 1)
        x = np.hstack([x, (ramps - ramps.mean(1, keepdims=True)).T], dtype=np.float32)
    gram = (x.T @ x).astype(np.float64) + np.eye(x.shape[1]) * max(1.0, 10 * x.shape[1] ** 2 / len(x))
    return np.asarray(ys - np.linalg.solve(gram, (rounded @ x).T).T.astype(np.float32) @ x.T)
