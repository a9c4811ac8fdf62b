"""A summary of the training rows, from which similar rows can be made up as the background of explanations.

This is a Gaussian copula. Each column keeps its quantiles, and its loadings on a few principal components of the
standardised columns, which say how it moves with the other columns. No row is kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .columns import Column, NumberColumn
from .scaling import Floats, Scaling

_FEWEST_ROWS, _MOST_ROWS, _MOST_CELLS = 256, 2048, 1 << 16  # bound the sample, and so each fit's time
_QUANTILES = 128  # also the number of made-up rows, to which an explanation's time is proportional
_MOST_COMPONENTS, _ROWS_PER_COMPONENT = 32, 8  # with fewer rows, a component is mostly noise
_POWER_ITERATIONS = 2  # the leading components are needed only roughly
_UNSCALED = Scaling(-1.0, 1e9, 0.0, 1.0)  # for the codes of categories


@dataclass(frozen=True)
class Profile:
    """A summary of values, as ``Column`` defines them. Its arrays are bytes, which a checkpoint loads quickly.

    Attributes:
        n_columns: How many columns the encoder uses.
        quantiles: Float64 (quantiles, columns), evenly spaced. A category or a missing cell fills its share of them.
        loadings: Float32 (components, columns).

    Example:
        >>> from zoo.datamodules.encoding.columns import CategoryColumn
        >>> values = np.array([[0.0], [0.0], [0.0], [1.0]])
        >>> Profile.fit([CategoryColumn("city")], values).sample().mean().item()
        0.25
    """

    n_columns: int
    quantiles: bytes
    loadings: bytes

    @classmethod
    def fit(cls, columns: Sequence[Column], values: Floats) -> Self:
        """From the ``values`` (rows, columns) of a fair sample of the rows."""
        scalings = [column.scaling or _UNSCALED for column in columns]
        traits = [(each.lower, each.upper, each.center, each.spread, each.squash) for each in scalings]
        lower, upper, center, spread, squash = np.array(traits).T[:, :, None]
        cells = np.ascontiguousarray(values.T).clip(lower, upper)
        quantiles = _quantiles(columns, cells)
        scaled = ((cells - center) / spread).astype(np.float32)
        np.arcsinh(scaled, out=scaled, where=squash > 0)  # or a heavy tail would decide the correlations
        return cls(
            len(columns), quantiles.T.astype("<f8").tobytes(), _loadings(scaled).astype("<f4").tobytes()
        )

    @staticmethod
    def rows_needed(n_columns: int) -> int:
        return min(_MOST_ROWS, max(_FEWEST_ROWS, _MOST_CELLS // n_columns))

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


def _quantiles(columns: Sequence[Column], cells: Floats) -> Floats:
    """(columns, quantiles). A number's is the mean of four neighbouring cells, so that it is no row's own number."""
    ordered = np.sort(cells)  # missing cells come last
    places = ((np.arange(_QUANTILES) + 0.5) * cells.shape[1] / _QUANTILES).astype(int)
    quantiles: Floats = ordered.take(places, 1)
    means = np.mean([ordered.take(places + step, 1, mode="clip") for step in (0, -2, -1, 1)], 0)
    whole = np.array([isinstance(column, NumberColumn) and column.whole for column in columns])
    means[whole] = means[whole].round()
    gappy = np.isnan(ordered[:, -1])
    means[gappy] = np.fmax.accumulate(means[gappy], 1)  # beside a missing cell, the quantile before stands in
    is_number = np.array([column.scaling is not None for column in columns])
    np.copyto(quantiles, means, where=is_number[:, None] & ~np.isnan(quantiles))
    return quantiles


def _loadings(scaled: NDArray[np.float32]) -> NDArray[np.float32]:
    """(components, columns) of cells (columns, rows). By subspace iteration, as a full SVD of a wide table is slow."""
    if (missing := np.isnan(scaled)).any():  # as among the quantiles, they come last
        scaled = np.where(missing, np.fmax.reduce(scaled, 1, initial=0, keepdims=True) + 1, scaled)
    scores = scaled - scaled.mean(1, keepdims=True)
    scores /= np.linalg.norm(scores, axis=1, keepdims=True).clip(1e-6)
    n_columns, n_rows = scores.shape
    n_components = max(1, min(_MOST_COMPONENTS, n_columns, n_rows // _ROWS_PER_COMPONENT))
    basis = np.random.default_rng(0).standard_normal((n_rows, n_components), np.float32)
    for _ in range(_POWER_ITERATIONS):
        basis = np.linalg.qr(scores.T @ (scores @ basis))[0]
    return np.asarray(scores @ basis).T
