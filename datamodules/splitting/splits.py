"""Choices of rows: seeded and stratified, or by time."""

import warnings
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..source import Indices


def draw(groups: Indices, size: int, rng: np.random.Generator, *, spare: bool) -> Indices:
    """A stratified sample: the ascending positions of `size` rows, with each group in proportion.

    With `spare`, one row of each group is never drawn, even if the sample is then smaller than `size`. Without it,
    every group gives one row before any gives a second.
    """
    counts = np.bincount(groups)
    order = rng.permutation(len(groups))
    order = order[np.argsort(groups[order].astype(np.min_scalar_type(len(counts))), kind="stable")]
    # Each group's rows are spread evenly over [0, 1], so the lowest keys are a proportional sample.
    starts = np.cumsum(counts) - counts
    keys = np.arange(0.5, len(groups))
    keys -= np.repeat(starts, counts)
    keys /= np.repeat(counts, counts)
    present = counts > 0
    if spare:
        keys[(starts + counts - 1)[present]] = np.inf
        size = min(size, len(groups) - int(present.sum()))
    else:
        keys[starts[present]] = 0
    return np.sort(order[np.argsort(keys, kind="stable")[:size]])


def with_rare_groups(groups: Indices, size: int, rng: np.random.Generator) -> Indices:
    """Ascending positions of `size` random rows, and of all rows of small groups: a column may vary only there."""
    counts = np.bincount(groups)
    chosen = (counts <= size / 4 / len(counts))[groups]
    chosen[rng.permutation(len(groups))[:size]] = True
    return np.flatnonzero(chosen)


def hold_out(
    rows: Indices, classes: Indices, groups: Indices | None, fractions: Mapping[str, float], seed: int
) -> tuple[Indices, dict[str, Indices]]:
    """Splits `rows` into training rows and held-out splits. Each fraction is of the rows that are still left.

    `classes` and `groups` cover the whole table. No group has both training rows and held-out rows.
    """
    if groups is not None:  # the ungrouped split is kept if it happens to divide no group
        kept, held = hold_out(rows, classes, None, fractions, seed)
        if not np.isin(groups[np.concatenate([*held.values()])], groups[kept]).any():
            return kept, held
    rng, held = np.random.default_rng(seed), dict.fromkeys(fractions, rows[:0])
    for name in filter(fractions.get, fractions):
        firsts = rows if groups is None else rows[np.sort(np.unique(groups[rows], return_index=True)[1])]
        drawn = draw(classes[firsts], max(1, round(fractions[name] * len(firsts))), rng, spare=True)
        if groups is not None:
            drawn = np.flatnonzero(np.isin(groups[rows], groups[firsts[drawn]]))
        rows, held[name] = np.delete(rows, drawn), rows[drawn]
    return rows, held


def shuffled_folds(
    rows: Indices, classes: Indices | None, groups: Indices | None, n_folds: int, seed: int
) -> list[tuple[Indices, Indices]]:
    """The training and test rows of scikit-learn's shuffled (Stratified)KFold. A group counts as its first row.

    `classes` and `groups` cover the whole table. With fewer groups than folds, each group is a fold.
    """
    from sklearn.model_selection import KFold, StratifiedKFold

    numbers = rows if groups is None else groups[rows]
    firsts = np.sort(np.unique(numbers, return_index=True)[1])
    if groups is not None:
        if (n_folds := min(n_folds, len(firsts))) < 2:
            raise ValueError("All rows are of one group, so no fold can hold out a whole group.")
        if classes is not None and np.bincount(classes[rows[firsts]]).max() < n_folds:
            classes = None  # no class has a group for every fold
    folds = (KFold if classes is None else StratifiedKFold)(n_folds, shuffle=True, random_state=seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class|The number of unique classes")
        sides = folds.split(firsts, None if classes is None else classes[rows[firsts]])
        is_held = [np.isin(numbers, numbers[firsts[held]]) for _, held in sides]
    return [(rows[~each], rows[each]) for each in is_held]


def deal(groups: Indices, n_folds: int, seed: int, by: NDArray[Any] | None) -> Indices:
    """Each row's fold. The groups are shuffled, sorted `by` their first row's value, and dealt out in turn."""
    _, firsts, numbers = np.unique(groups, return_index=True, return_inverse=True)
    order = np.random.default_rng(seed).permutation(len(firsts))
    if by is not None:
        order = order[by[firsts[order]].argsort(kind="stable")]
    folds = np.empty_like(order)
    folds[order] = np.arange(len(order)) % n_folds
    return folds[numbers]


def hold_out_latest(
    rows: Indices, times: NDArray[np.float64], fractions: Mapping[str, float]
) -> tuple[Indices, dict[str, Indices]]:
    """As `hold_out`, but holds out the latest rows. Rows of one time stay together, and those with none train."""
    held = dict.fromkeys(fractions, rows[:0])
    for name in filter(fractions.get, fractions):
        (start,) = _starts(times[rows], [1 - fractions[name]])
        late = times[rows] >= start
        rows, held[name] = rows[~late], rows[late]
    return rows, held


def latest_folds(rows: Indices, times: NDArray[np.float64], n_folds: int) -> list[tuple[Indices, Indices]]:
    """Cuts time into `n_folds` + 1 stretches. Each but the first is tested on after training on those before it."""
    own = times[rows]
    starts = _starts(own, np.arange(1, n_folds + 1) / (n_folds + 1))
    if len(set(starts)) < n_folds:
        raise ValueError(f"The rows have too few different moments for {n_folds} folds in time.")
    return [
        (rows[~(own >= start)], rows[(own >= start) & (own < end)])
        for start, end in pairwise([*starts, np.inf])
    ]


def _starts(times: NDArray[np.float64], shares: Iterable[float]) -> list[float]:
    """The moments before which about these shares of the rows lie. Each leaves some rows on both sides."""
    moments, counts = np.unique(times[~np.isnan(times)], return_counts=True)
    if len(moments) < 2:
        raise ValueError("The rows have too few different moments to hold out the latest.")
    before = counts.cumsum()[:-1] / counts.sum()
    return [float(moments[1 + np.abs(before - share).argmin()]) for share in shares]
