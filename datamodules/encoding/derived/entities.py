"""Choosing the columns whose categories get embeddings.

A target statistic gives a model each category's mean target, and nothing else about it. That is not enough for an
*entity* with behaviour of its own, such as a shop with its own sensitivity to price. A model can learn that from an
embedding, but an embedding also takes time, and fits noise more readily than a shrunk mean does.

So a column gets embeddings only where held-out rows show such behaviour. Its rows are grouped by their category and
by one more column, the *partner*: by that one's category, or by the third of its range that a number lies in. The
column passes if, for some partner, a group's mean residual in some folds predicts its rows in the other folds.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch

from ...source import Indices
from ..calendar import day_of_year, weekday
from ..columns import Column, DateColumn, n_frequent
from ..features import CategoryCode
from ..scaling import Floats
from .out_of_fold import SlotMeans, TrainingLabels, without_group_means

_BINS = 3  # for a numeric partner: the fewest that show both a slope and a bend
_LEAST_TESTED_CELLS = 1000  # for one partner: fewer could show nothing, and would take as long
_LEAST_ROWS = 3  # that a category needs for an embedding; fewer rows show nothing but their mean


def partners_of(column: Column, values: Floats) -> Iterator[Indices]:
    """Each row's group by this column, counted from 0. A date also groups them by weekday and by season."""
    yield thirds(values) if column.scaling else np.unique(values, return_inverse=True)[1]
    if isinstance(column, DateColumn):
        yield weekday(torch.from_numpy(values)).numpy() + 1
        yield thirds(day_of_year(torch.from_numpy(values)).numpy())


def main_effect(groups: Indices, ys: Floats) -> float:
    """How much the groups' means of `ys` (outputs, rows) differ, as a z-score of their chi-squared statistic.

    A wide table has no time for every partner. Those with a main effect are tried first, since they are the likeliest
    to interact too (the heredity principle).
    """
    explained = 1 - without_group_means(ys, groups).var(1).sum() / max(ys.var(1).sum(), 1e-300)
    n_groups = np.count_nonzero(np.bincount(groups))
    return float((len(groups) * explained - (n_groups - 1)) / math.sqrt(2 * n_groups))


def own_behaviour(
    values: Floats, partners: list[Indices], residuals: Floats, labels: TrainingLabels, most_cells: int
) -> tuple[float, float]:
    """The best partner's evidence, and the smoothing of its groups' means, for a column with these `values`.

    `residuals` are (outputs, rows). Where they and the partners exceed `most_cells`, only every few categories are
    tried, each with all its rows. Where that would leave too few rows, only the first partners are tried, so
    they should come in order of their `main_effect`.
    """
    partners = partners[: math.ceil(most_cells / min(residuals.size, _LEAST_TESTED_CELLS))]
    stride = max(1, math.ceil(len(partners) * residuals.size / most_cells))
    if not len(rows := np.flatnonzero((values >= 0) & (values % stride == 0))):
        return 0.0, 0.0
    entities, of_rows = values[rows].astype(np.intp), (labels.folds[rows], labels.weights[rows])
    # What the entity's mean or the partner's would explain alone is no evidence.
    alone, found = SlotMeans(entities, *of_rows, -1), [(0.0, 0.0)]
    divisor = alone.weight + alone.best_smoothing([*residuals[:, rows]])[0]
    left = np.array([own - sums / divisor for own, sums in map(alone.deviations, residuals[:, rows])])
    for groups in (each[rows] for each in partners):
        pairs = np.unique(entities * (groups.max() + 1) + groups, return_inverse=True)[1]
        unexplained = without_group_means(left, groups)
        smoothing, evidence = SlotMeans(pairs, *of_rows, -1).best_smoothing([*unexplained])
        found.append((evidence, smoothing))
    return max(found)


def n_to_embed(values: Floats, smoothing: float) -> int:
    """How many of a column's categories, which are in order of frequency, have enough training rows.

    With fewer rows than the `smoothing`, what a category shows of its own behaviour is mostly noise.
    """
    return min(n_frequent(values, max(_LEAST_ROWS, smoothing)), CategoryCode.BASE**2 - 1)


def thirds(values: Floats) -> Indices:
    """Each value's tercile. Missing values form their own group, and so do those at a cut point, which may be many."""
    known = ~np.isnan(values)
    edges = (
        np.quantile(values[known], np.arange(1, _BINS) / _BINS, method="lower") if known.any() else values[:0]
    )
    return np.where(known, 1 + edges.searchsorted(values) + edges.searchsorted(values, "right"), 0)
