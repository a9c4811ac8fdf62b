"""The combined 5x2cv F test of Alpaydın (1999), from its ten differences."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import fdtrc


def combined_f(differences: ArrayLike) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The statistic and its p-value under F(10, 5), for score differences (..., 5 halvings, 2 folds).

    No difference at all gives F = 0 and p = 1. Differences that never vary within a halving give F = inf and p = 0.
    """
    gaps = np.asarray(differences, np.float64)
    squares = np.square(gaps).sum((-2, -1))
    spread = np.square(gaps[..., 0] - gaps[..., 1]).sum(-1)  # twice the sum of the halvings' variances
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = np.where(squares == 0, 0.0, squares / spread)
    return statistic, np.asarray(fdtrc(10, 5, statistic))
