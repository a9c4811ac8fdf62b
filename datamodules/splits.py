"""Seeded, stratified choices of rows."""

import warnings

import numpy as np

from .tables import Indices


def draw(groups: Indices, size: int, rng: np.random.Generator, *, spare: bool) -> Indices:
    """Ascending positions of ``size`` rows, each group in proportion.

    With ``spare`` each group keeps a row back, even if fewer are then drawn. Without, each group's first row
    is drawn before any group's second.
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
    """Ascending positions of ``size`` random rows, and of all rows of small groups: a column may vary only there."""
    counts = np.bincount(groups)
    chosen = (counts <= size / 4 / len(counts))[groups]
    chosen[rng.permutation(len(groups))[:size]] = True
    return np.flatnonzero(chosen)


def hold_out(
    rows: Indices, groups: Indices, fraction: float, rng: np.random.Generator
) -> tuple[Indices, Indices]:
    """Parts ``rows`` into those kept and a ``fraction`` held out. ``groups`` covers the whole table."""
    if fraction == 0:
        return rows, rows[:0]
    held = draw(groups[rows], max(1, round(fraction * len(rows))), rng, spare=True)
    return np.delete(rows, held), rows[held]


def hold_out_fold(
    rows: Indices, classes: Indices | None, fold: int, n_folds: int, seed: int
) -> tuple[Indices, Indices]:
    """Parts ``rows`` exactly as scikit-learn's shuffled (Stratified)KFold does."""
    from sklearn.model_selection import KFold, StratifiedKFold

    folds = (KFold if classes is None else StratifiedKFold)(n_folds, shuffle=True, random_state=seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")
        kept, held = list(folds.split(rows, None if classes is None else classes[rows]))[fold]
    return rows[kept], rows[held]
