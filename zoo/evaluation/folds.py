"""Seeded splits of a table's rows, stratified where the targets are classes."""

import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import KFold, StratifiedKFold

from zoo.datamodules import as_labels, distinct

SEEDS = (0, 1, 2)
N_FOLDS = 5


class Fold(NamedTuple):
    """The positions of the rows to train and to test on. `seed` shuffled them, and seeds the model too."""

    seed: int
    train: NDArray[np.intp]
    test: NDArray[np.intp]


def repeated_folds(
    y: Any, seeds: Iterable[int] = SEEDS, n_folds: int = N_FOLDS, *, stratify: bool = True
) -> list[Fold]:
    """For each seed in turn, the folds of scikit-learn's shuffled `StratifiedKFold` or `KFold`."""
    y, seeds = as_labels(y), list(seeds)
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError(f"Give one or more seeds, each once, not {seeds}.")
    splitter, groups = (StratifiedKFold, distinct(y)[1]) if stratify else (KFold, None)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class|The number of unique classes")
        return [
            Fold(seed, train, test)
            for seed in seeds
            for train, test in splitter(n_folds, shuffle=True, random_state=seed).split(y, groups)
        ]


def halvings(y: Any, seed: int = 0, *, stratify: bool = True) -> list[Fold]:
    """The ten folds of 5x2 cross-validation: five halvings, each used both ways round."""
    return repeated_folds(y, range(seed, seed + 5), 2, stratify=stratify)
