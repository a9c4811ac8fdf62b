"""Piecewise-linear bins, which let a linear gate bend along each feature."""

from typing import Self

import torch
from torch import Tensor, nn

from zoo.models.task import exact_product


class Bins(nn.Module):
    """Appends to each row one ramp a bin: it rises by 1 across the bin, is flat outside, and has mean zero."""

    slope: Tensor
    offset: Tensor
    mean: Tensor

    def __init__(self, n_features: int, n_bins: int = 0) -> None:
        super().__init__()
        self.register_buffer("slope", torch.zeros(n_features, n_bins))
        self.register_buffer("offset", torch.zeros(n_bins))
        self.register_buffer("mean", torch.zeros(n_bins))

    @classmethod
    def fit(cls, x: Tensor, most_bins: int) -> Self:
        """At most `most_bins` for each feature of `x` (rows, features) that has more than two values."""
        edges = [_edges(column, most_bins) for column in x.T]
        low, high = torch.cat([each[:-1] for each in edges]), torch.cat([each[1:] for each in edges])
        features = torch.repeat_interleave(torch.tensor([len(each[1:]) for each in edges]))
        bins = cls(x.shape[1], len(low))
        bins.slope[features, torch.arange(len(low))] = 1 / (high - low)
        bins.offset = -low / (high - low)
        bins.mean = bins.ramps(x).mean(0)
        return bins

    def ramps(self, x: Tensor) -> Tensor:
        return (exact_product(x, self.slope) + self.offset).clamp(0, 1) - self.mean

    def forward(self, x: Tensor) -> Tensor:
        """(rows, features) to (rows, features + bins)"""
        return torch.cat([x, self.ramps(x)], 1) if self.slope.shape[1] else x


def _edges(column: Tensor, most_bins: int) -> Tensor:
    values, counts = column.unique(return_counts=True)
    if len(values) <= 2 or most_bins < 2:
        return values[:0]
    # Quantiles, but with the root of each count: a column that is mostly zero still gets bins for the rest.
    reached = counts.sqrt().cumsum(0)
    wanted = torch.linspace(0, float(reached[-1]), most_bins + 1)
    edges = values[torch.searchsorted(reached, wanted).clamp(max=len(values) - 1)]
    # A very narrow bin would magnify rounding errors.
    return (edges / _NARROWEST).round().unique() * _NARROWEST


_NARROWEST = 2**-7
