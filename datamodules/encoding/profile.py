"""How the training rows are distributed, in summaries of each column from which like rows can be made up.

This is a Gaussian copula. Each column keeps its quantiles, and its loadings on a few principal components of the
columns' normal scores, which say how it moves with the other columns. No row is kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from .columns import Column
from .scaling import Floats

PROFILED_ROWS = 2048
_QUANTILES = 128
_MOST_COMPONENTS, _ROWS_PER_COMPONENT = 32, 8
_POWER_ITERATIONS = 3


@dataclass(frozen=True)
class Profile:
    """A summary of values, as ``Column`` defines them. Its arrays are bytes, which a checkpoint loads quickly.

    Attributes:
        n_columns: Those that the encoder uses.
        quantiles: Float64 (quantiles, columns), evenly spaced. A category or a missing cell fills its share of them.
        loadings: Float32 (components, columns).

    Example:
        >>> values = np.array([[0.0], [0.0], [0.0], [1.0]])
        >>> Profile.fit([Column("city", "category")], values).sample().mean().item()
        0.25
    """

    n_columns: int
    quantiles: bytes
    loadings: bytes

    @classmethod
    def fit(cls, columns: Sequence[Column], values: Floats) -> Self:
        """From the ``values`` (rows, columns) of a fair sample of the rows."""
        values = np.stack([*map(_clipped, columns, values.T)], 1)
        quantiles = np.stack([*map(_quantiles, columns, values.T)], 1)
        return cls(len(columns), quantiles.astype("<f8").tobytes(), _loadings(values).astype("<f4").tobytes())

    def sample(self) -> Tensor:
        """Made-up values (rows, columns), always the same. As in a Latin hypercube, each quantile occurs once."""
        quantiles = np.frombuffer(self.quantiles, "<f8").reshape(-1, self.n_columns)
        loadings = np.frombuffer(self.loadings, "<f4").reshape(-1, self.n_columns)
        rng, n_rows = np.random.default_rng(0), len(quantiles)
        # Orthogonal, so that the sample has no chance correlations between components.
        components = np.linalg.qr(rng.normal(size=(n_rows, len(loadings))))[0] * np.sqrt(n_rows)
        noise = rng.normal(size=quantiles.shape) * np.sqrt((1 - np.square(loadings).sum(0)).clip(0))
        ranks = (components @ loadings + noise).argsort(0).argsort(0)
        return torch.from_numpy(np.take_along_axis(quantiles, ranks, 0))


def _clipped(column: Column, values: Floats) -> Floats:
    return values.clip(column.scaling.lower, column.scaling.upper) if column.scaling else values


def _quantiles(column: Column, values: Floats) -> Floats:
    """A number's quantile is the mean of four neighbouring cells, so that it does not give one of them away."""
    ordered = np.sort(values)  # missing cells come last
    places = ((np.arange(_QUANTILES) + 0.5) * len(ordered) / _QUANTILES).astype(int)
    if not column.scaling:
        return ordered[places]
    present = np.count_nonzero(~np.isnan(ordered))
    means = ordered.take((places[:, None] + np.arange(-2, 2)).clip(0, max(0, present - 1))).mean(1)
    return np.where(places < present, means.round() if column.whole else means, np.nan)


def _loadings(values: Floats) -> Floats:
    """(components, columns), found by subspace iteration, since a full SVD of a wide table is slow."""
    scores = np.stack([*map(_normal_scores, values.T)], 1)
    n_components = max(1, min(_MOST_COMPONENTS, values.shape[1], len(values) // _ROWS_PER_COMPONENT))
    basis = np.random.default_rng(0).normal(size=(len(values), n_components))
    for _ in range(_POWER_ITERATIONS):
        basis = np.linalg.qr(scores @ (scores.T @ basis))[0]
    return basis.T @ scores


def _normal_scores(values: Floats) -> Floats:
    """The normal quantile of each cell's rank, centred and scaled to a length of 1. Ties share their middle rank."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    shares = (counts.cumsum() - counts / 2) / len(values)
    scores: Floats = torch.special.ndtri(torch.from_numpy(shares)).numpy()[places]
    scores -= scores.mean()
    return scores / (np.linalg.norm(scores) or 1.0)
