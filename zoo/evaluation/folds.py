"""The folds that models are compared on."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from zoo.datamodules import as_labels, distinct, has_label
from zoo.datamodules.splitting.splits import shuffled_folds

SEEDS = (0, 1, 2)
N_FOLDS = 5


class Fold(NamedTuple):
    """One split of a table.

    Attributes:
        seed: What shuffled the rows. It seeds the model too.
        train: The positions of the rows to fit on.
        test: The positions of the rows to score.

    Example:
        >>> [len(fold.test) for fold in repeated_folds([0, 1] * 5, seeds=[0])]
        [2, 2, 2, 2, 2]
    """

    seed: int
    train: NDArray[np.intp]
    test: NDArray[np.intp]


def repeated_folds(
    y: Any, seeds: Iterable[int] = SEEDS, n_folds: int = N_FOLDS, *, stratify: bool = True, groups: Any = None
) -> list[Fold]:
    """For each seed in turn, the folds of scikit-learn's shuffled `StratifiedKFold` or `KFold`.

    Args:
        y: One label or number for each row.
        seeds: One round of folds is made for each.
        n_folds: The folds in a round, or fewer if there are fewer groups.
        stratify: Whether each fold gets its share of each class. False for numbers.
        groups: One value for each row. Rows that share it stay in one fold, and count as their first row.

    Example:
        >>> [fold.test.tolist() for fold in repeated_folds([0] * 4, [0], 2, groups=["a", "b", "a", "b"])]
        [[1, 3], [0, 2]]
    """
    y, seeds = as_labels(y), checked_seeds(seeds)
    numbers = None if groups is None else distinct(label_vector(groups, "groups"))[1]
    if numbers is not None and len(numbers) != len(y):
        raise ValueError(f"groups has {len(numbers)} values, but y has {len(y)} labels.")
    classes = distinct(y)[1] if stratify else None
    return [
        Fold(seed, *sides)
        for seed in seeds
        for sides in shuffled_folds(np.arange(len(y)), classes, numbers, n_folds, seed)
    ]


def halvings(y: Any, seed: int = 0, *, stratify: bool = True, groups: Any = None) -> list[Fold]:
    """The ten folds of 5x2 cross-validation: five halvings, each used both ways round.

    Args:
        y: One label or number for each row.
        seed: The first of five seeds in a row.
        stratify: As for `repeated_folds`.
        groups: As for `repeated_folds`.

    Example:
        >>> len(halvings([0, 1] * 5))
        10
    """
    return repeated_folds(y, range(seed, seed + 5), 2, stratify=stratify, groups=groups)


def checked_seeds(seeds: Iterable[int]) -> list[int]:
    seeds = list(seeds)
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError(f"Give one or more seeds, each once, not {seeds}.")
    return seeds


def label_vector(labels: Any, name: str) -> NDArray[Any]:
    if np.ndim(labels) != 1 or not len(labels):
        raise ValueError(f"{name} has shape {np.shape(labels)}; a vector of one label a row is needed.")
    vector = as_labels(labels)
    if not has_label(vector).all():
        raise ValueError(f"{name} has missing values. Drop the rows that have no label.")
    return vector
