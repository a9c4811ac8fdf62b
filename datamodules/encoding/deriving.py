"""Choosing the derived features: target statistics, and the parts of a date.

Each candidate groups the training rows, by category, weekday or the like. It is kept if a group's mean target in
some folds predicts its rows in the other folds better than the overall mean does. Its *evidence* is that gain in
standard errors.

A statistic that is kept is fitted on all training rows, for prediction. The training rows themselves get it out of
fold, so no row's own label reaches its features, and a model learns to trust it only as far as it holds for new rows.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.stats import binom, norm

from ..report import DataReport
from ..source import Indices, Raw
from .calendar import day_of_year, weekday
from .columns import FEW_CATEGORIES, UNSEEN, CategoryColumn, Column, DateColumn, DatePart
from .encoder import Encoder
from .entities import n_to_embed, own_behaviour, partners_of
from .features import TargetStatistic, Value
from .out_of_fold import N_FOLDS, SlotMeans, TrainingLabels
from .scaling import CLIP, Floats
from .statistics import Key, Statistic, table_slots

_LEAST_EVIDENCE = 2.0  # the usual two standard errors; a table with several candidates needs more
_ROWS_FOR_A_FLAG = 200  # enough to show how a category interacts with another column
_RECENT_DAYS = 28  # four whole weeks give the level that goes on after the training dates
_BINS = 16  # of a number, when its effect on weekends is compared with that on other days
# These only bound the time that a wide table takes.
_MOST_RIDGE_FEATURES, _MOST_PARTNERS, _MOST_TESTED_CELLS = 256, 32, 2_000_000
_YEAR = 365.25


def derive_features(
    encoder: Encoder,
    values: dict[str, Floats],
    labels: TrainingLabels,
    sample: Raw,
    sampled: Indices,
    embed: bool,
) -> Encoder:
    """The encoder with the derived features that help.

    Args:
        values: Of all training rows, for each column that ``may_derive``.
        sample, sampled: Some training rows, and their positions among all.
        embed: Whether the model can learn embeddings.
    """
    columns = {column.name: column for column in encoder.columns}
    categories = [each for name in values if isinstance(each := columns[name], CategoryColumn)]
    dates = {name: each for name in values if isinstance(each := columns[name], DateColumn)}
    columns |= {each.name: each for each in _with_category_statistics(categories, values, labels)}
    if dates or (embed and categories):
        cells = encoder.values(sample, DataReport()).numpy().T
        encoder = replace(encoder, columns=tuple(columns.values()))
        x = encoder.transform(sample, DataReport()).numpy()
        for at, feature in out_of_fold_features(encoder, values, labels):
            x[:, at] = feature[sampled]
        ys = np.array([labels.column(output)[sampled] for output in labels.outputs])
        residuals = _ridge_residuals(x, ys, [values[name][sampled] for name in dates])
        plain = [
            at
            for at, each in enumerate(encoder.features)
            if isinstance(each, Value) and each.name not in dates
        ]
        numbers = x.T[plain[:_MOST_PARTNERS]]
        for name, column in dates.items():
            columns[name], residuals = _with_date_parts(
                column, values[name], labels, sampled, residuals, numbers, len(dates)
            )
        groups = {
            column.name: [*partners_of(column, own)]
            for column, own in zip(encoder.columns, cells, strict=True)
            if embed
        }
        for column in categories if embed else ():
            partners = [each for name, own in groups.items() if name != column.name for each in own]
            rows = labels.folds[sampled], labels.weights[sampled]
            evidence = own_behaviour(
                values[column.name][sampled],
                partners,
                residuals,
                *rows,
                _MOST_TESTED_CELLS // len(categories),
            )
            # A statistic for each of a few classes says nothing of the others.
            too_few = columns[column.name].statistics and len(labels.outputs) < labels.target.n_outputs - 1
            if too_few or evidence > _evidence_needed(max(1, len(partners)) * len(categories)):
                columns[column.name] = _embedded(column, values[column.name], labels)
    return replace(encoder, columns=tuple(columns.values()))


def _embedded(column: CategoryColumn, values: Floats, labels: TrainingLabels) -> CategoryColumn:
    """The categories that are too rare for an embedding still get a statistic, if it helps."""
    n_embedded = n_to_embed(values)
    rare = _unflagged(values, n_embedded)
    statistics, evidence = _statistics("category", rare, len(column.categories) + 1, 0, labels)
    if evidence > _LEAST_EVIDENCE:
        return replace(column, n_flags=0, n_embedded=n_embedded, statistics=statistics)
    return replace(column, categories=column.categories[:n_embedded], n_flags=0, n_embedded=n_embedded)


def out_of_fold_features(
    encoder: Encoder, values: dict[str, Floats], labels: TrainingLabels
) -> Iterator[tuple[int, Floats]]:
    """Each statistic's position among the features, and what the training rows get in its place."""
    for at, feature in enumerate(encoder.features):
        if isinstance(feature, TargetStatistic):
            column, statistic = encoder.columns[feature.column], feature.statistic
            n_flags = column.n_told_apart if isinstance(column, CategoryColumn) else 0
            slots = statistic.slots(torch.from_numpy(_unflagged(values[column.name], n_flags))).numpy()
            alike = replace(labels, quantile=statistic.quantile)
            means = alike.by_slot(slots, len(statistic.effects) - 1)
            effects = means.deviations(alike.column(statistic.output))[1] / (
                means.weight + statistic.smoothing
            )
            yield at, (effects / statistic.spread).clip(-CLIP, CLIP)


def _unflagged(values: Floats, n_flags: int) -> Floats:
    """Takes the categories that have a flag or an embedding for unseen ones, so that they get no effect.

    An out-of-fold mean is a little lower in the folds whose own labels are high. A model that also knew the category
    from its flag could read the labels from that.
    """
    return np.where(values < n_flags, UNSEEN, values) if n_flags else values


def _least_kept(evidence: list[float]) -> float:
    """The least of the columns' `evidence` that earns a statistic, allowing for multiple comparisons.

    Among many columns of noise some pass any fixed threshold, and would make every score on the same rows too good.
    So the best few are kept only if chance would seldom bring that many so far (the test of Berk and Jones 1979), and
    if their false discovery rate is under a half.
    """
    ranked, count = np.sort(evidence)[::-1], len(evidence)
    ranks, chances = np.arange(1, count + 1), norm.sf(ranked)
    surprising = binom.sf(ranks - 1, count, chances) * count < norm.sf(_LEAST_EVIDENCE)
    return float(
        ranked[surprising & (ranked > _LEAST_EVIDENCE) & (2 * count * chances < ranks)].min(initial=math.inf)
    )


def _evidence_needed(n_trials: int) -> float:
    """Corrects for multiple comparisons: by chance, the best of n trials has about √(2 ln n)."""
    return math.sqrt(_LEAST_EVIDENCE**2 + 2 * math.log(n_trials))


def _with_category_statistics(
    columns: list[CategoryColumn], values: dict[str, Floats], labels: TrainingLabels
) -> Iterator[Column]:
    n_flags = [min(len(each.flagged), FEW_CATEGORIES) for each in columns]
    tried = [
        _statistics("category", _unflagged(values[each.name], flags), len(each.categories) + 1, 0, labels)
        for each, flags in zip(columns, n_flags, strict=True)
    ]
    least = _least_kept([evidence for _, evidence in tried])
    for column, flags, (statistics, evidence) in zip(columns, n_flags, tried, strict=True):
        if evidence >= least:
            yield replace(column, n_flags=flags, statistics=statistics)
        else:
            # A category that shifts no mean may still interact with another column, so the frequent ones keep flags.
            counts = np.bincount(values[column.name][values[column.name] >= 0].astype(int))
            frequent = int((counts >= _ROWS_FOR_A_FLAG).sum())
            yield replace(column, categories=column.flagged[: max(flags, frequent)], n_flags=None)


def _statistics(
    key: Key, values: Floats, size: int, first_day: int, labels: TrainingLabels
) -> tuple[tuple[Statistic, ...], float]:
    """A statistic for each of the labels' `outputs`, and their joint evidence."""
    slots = table_slots(torch.from_numpy(values), key, size, first_day).numpy()
    means, statistics = labels.by_slot(slots, size - 1), []
    smoothing, evidence = means.best_smoothing([*map(labels.column, labels.outputs)])
    for output in labels.outputs:
        sums, weight = means.totals(labels.column(output), size)
        effects = sums / (weight + smoothing)
        if key == "day":  # the two ends of the table stand for all earlier and all later days
            for end, near in ((0, slice(0, _RECENT_DAYS)), (-2, slice(-2 - _RECENT_DAYS, -1))):
                effects[end] = sums[near].sum() / (weight[near].sum() + smoothing)
        if not (spread := float(effects[slots].std())):
            continue
        # The spread is rounded to a power of √2, so that a row's own label hardly ever moves its feature's scale.
        # The effects are rounded to about three digits, so that rules can print them exactly.
        spread = 2 ** (round(2 * math.log2(spread)) / 2)
        exponent = math.floor(math.log10(spread)) - 2
        table = (effects.clip(-CLIP * spread, CLIP * spread) / 10.0**exponent).round().astype("<i2").tobytes()
        label = str(labels.target.classes[output]) if labels.target.classes else ""
        statistics.append(
            Statistic(key, output, label, smoothing, spread, exponent, table, first_day, labels.quantile)
        )
    return tuple(statistics), evidence


def _with_date_parts(
    column: DateColumn,
    values: Floats,
    labels: TrainingLabels,
    sampled: Indices,
    residuals: Floats,
    numbers: NDArray[Any],
    n_dates: int,
) -> tuple[Column, Floats]:
    """The column with the parts and statistics that help, and the residuals that they leave.

    Each is tried in turn on the residuals of the other columns, a trend and the parts before it. The folds differ by
    part. A weekday must hold in other weeks and an hour on other days. A season must hold in other years, since one
    that was seen only once cannot be told from a trend. Standard errors are clustered by day.

    The date itself is held at the ends of its training range, since a model's slope beyond them is arbitrary.

    Args:
        values: The column's, for all training rows. The others are for the ``sampled`` rows.
        residuals: (outputs, rows), the part of the targets that is still unexplained.
        numbers: Other columns (columns, rows), whose effects may differ on weekends.
        n_dates: How many columns of dates the table has.
    """
    assert column.scaling
    first, last = _usual_range(values)
    own = torch.from_numpy(values[sampled])
    days = np.nan_to_num(np.floor(values[sampled]).clip(first, last) - first).astype(int)
    weeks, years = days // 7 % N_FOLDS, (days / _YEAR).astype(int) % N_FOLDS
    calendar_day, yearly = day_of_year(own).numpy(), last - first > 1.9 * _YEAR
    # For each candidate: whether the dates allow it, each row's group, and each row's fold.
    trials: dict[DatePart | Key, tuple[bool, Indices, Indices]] = {
        "weekday": (last - first >= 14, weekday(own).numpy(), weeks),
        "hour": (not column.whole, np.nan_to_num(values[sampled] % 1 * 24).astype(int), days % N_FOLDS),
        "season": (yearly, calendar_day // 15, years),
        "calendar day": (yearly, calendar_day, years),
        "day": (last - first < 100 * _YEAR, days, labels.folds[sampled]),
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
        if evidence <= _evidence_needed(n_dates):
            if name == "weekday":
                partners, weekend = [*numbers, np.nan_to_num(values[sampled] % 1)], slots > 5
                found = (
                    _interaction(each, weekend, residuals, folds, weights, same_day) for each in partners
                )
                if any(each > _evidence_needed(n_dates * len(partners)) for each in found):
                    parts.append(name)
            continue
        sums = np.array([np.bincount(slots, each) for each in residuals])
        residuals = residuals - (sums / (np.bincount(slots) + smoothing))[:, slots]
        if name == "weekday" or name == "hour" or name == "season":
            parts.append(name)
        else:
            size = 367 if name == "calendar day" else last - first + 4
            statistics += _statistics(name, values, size, first - 1, labels)[0]
    lower, upper = max(column.scaling.lower, np.nanmin(values)), min(column.scaling.upper, np.nanmax(values))
    scaling = replace(column.scaling, lower=float(lower), upper=float(upper))
    derived = replace(column, scaling=scaling, held=True, parts=tuple(parts), statistics=tuple(statistics))
    return derived, residuals


def _interaction(
    number: Floats, flag: NDArray[np.bool_], ys: Floats, folds: Indices, weights: Floats, clusters: Indices
) -> float:
    """The evidence that a flag changes a number's effect, as when a weekend has as many trips but no rush hour."""
    edges = np.unique(np.quantile(number, np.linspace(0, 1, _BINS, endpoint=False)))
    bins = edges.searchsorted(number, side="right")
    means = np.array([np.bincount(bins, each) for each in ys]) / np.bincount(bins).clip(1)
    held_out = SlotMeans(2 * bins + flag, folds, weights, 0)
    return held_out.best_smoothing([*(ys - means[:, bins])], clusters)[1]


def _usual_range(days: Floats) -> tuple[int, int]:
    """The first and the last day, apart from placeholders such as 9999-12-31."""
    days = days[~np.isnan(days)]
    days = days[np.abs(days - np.quantile(days, 0.25, method="lower")) < 200 * _YEAR]
    return math.floor(days.min()), math.floor(days.max())


def _ridge_residuals(x: NDArray[np.float32], ys: Floats, dates: list[Floats]) -> Floats:
    """Of ``ys`` (outputs, rows), after a ridge regression on ``x`` and on a piecewise-linear trend, a piece a year."""
    ys = ys - ys.mean(1, keepdims=True)
    x, rounded = x - x.mean(0), ys.astype(np.float32)  # a product with float64 would copy all of x
    if x.shape[1] > _MOST_RIDGE_FEATURES:
        x = x[:, np.argsort(-np.abs(rounded @ x).sum(0) / (x.std(0) + 1e-6))[:_MOST_RIDGE_FEATURES]]
    for days in dates:
        first, last = _usual_range(days) if not np.isnan(days).all() else (0, 0)
        knots = np.linspace(first, last + 1, min(max(2, round((last - first) / _YEAR) + 1), 30))
        ramps = np.nan_to_num((days - knots[:-1, None]) / np.diff(knots)[:, None]).clip(0, 1)
        x = np.hstack([x, (ramps - ramps.mean(1, keepdims=True)).T], dtype=np.float32)
    gram = (x.T @ x).astype(np.float64) + np.eye(x.shape[1]) * max(1.0, 10 * x.shape[1] ** 2 / len(x))
    return np.asarray(ys - np.linalg.solve(gram, (rounded @ x).T).T.astype(np.float32) @ x.T)
