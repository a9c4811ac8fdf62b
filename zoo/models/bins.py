"""Piecewise-linear bins, which let a linear gate bend along each feature."""

import math
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from zoo.models.blocks import CACHE, blocks

_SAMPLE_ROWS = 32_768
ROWS_A_BIN = 30
_FEWEST_BINS, _MOST_BINS = 6, 48
_MOST_BINS_IN_ALL = 768
# A narrower bin would magnify rounding errors.
_NARROWEST = 2**-7


class FullPrecision(nn.Module):
    """A module whose tensors are never cast to half precision, which would shift steep ramps."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return converted if converted.element_size() >= 4 else tensor.to(converted.device)

        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        return self


class Bins(FullPrecision):
    """Appends to each row one ramp a bin: it rises by 1 across the bin, is flat outside, and has mean zero.

    Args:
        n_features: The width of a row.
        n_bins: The ramps of all features together. They are blank until loaded; `fit` makes real ones.

    Attributes:
        source, slope, offset, mean: A ramp is x[source] times slope plus offset, held within 0 and 1, less mean.
            All are floats, (bins,), since weight averaging would truncate integers.
        coarse: For each feature and then each ramp, 1 if it is a ramp or takes only two values, else 0.

    Example:
        >>> x = torch.linspace(-1, 1, 100)[:, None]
        >>> Bins.fit(x, most_bins=4)(x).shape
        torch.Size([100, 5])
    """

    source: Tensor
    slope: Tensor
    offset: Tensor
    mean: Tensor
    coarse: Tensor

    def __init__(self, n_features: int, n_bins: int = 0) -> None:
        super().__init__()
        for name in ("source", "slope", "offset", "mean"):
            self.register_buffer(name, torch.zeros(n_bins))
        self.register_buffer("coarse", (torch.arange(n_features + n_bins) >= n_features).float())

    @classmethod
    def fit(cls, x: Tensor, most_bins: int | None) -> Self:
        """At most `most_bins` for each feature of `x` (rows, features) that has more than two values."""
        sample, edges, two_valued = bin_edges(x, most_bins, _MOST_BINS_IN_ALL)
        low, high = torch.cat([each[:-1] for each in edges]), torch.cat([each[1:] for each in edges])
        bins = cls(len(edges), len(low))
        bins.source = torch.repeat_interleave(torch.tensor([len(each[1:]) for each in edges])).to(low)
        bins.slope, bins.offset = 1 / (high - low), -low / (high - low)
        sums = [bins.ramps(block).sum(0) for block in blocks(sample, len(low), CACHE)]
        bins.mean = torch.stack(sums).sum(0) / len(sample)
        bins.coarse[: len(edges)] = two_valued
        return bins

    @property
    def n_features(self) -> int:
        return len(self.coarse) - self.n_bins

    @property
    def n_bins(self) -> int:
        return len(self.slope)

    @property
    def most_for_a_feature(self) -> int:
        return int(self._features.cpu().bincount(minlength=1).max())

    def ramps(self, x: Tensor) -> Tensor:
        picked = x.index_select(1, self._features).to(self.slope)
        return picked.mul_(self.slope).add_(self.offset).clamp_(0, 1).sub_(self.mean).to(x)

    def by_feature(self, per_input: Tensor) -> Tensor:
        """Adds to each feature's value those of its bins: (features + bins,) to (features,)."""
        own, of_bins = per_input.split_with_sizes([self.n_features, self.n_bins])
        return own.index_add(0, self._features, of_bins)

    def forward(self, x: Tensor) -> Tensor:
        """(rows, features) to (rows, features + bins)"""
        return torch.cat([x, self.ramps(x)], 1) if self.n_bins else x

    @property
    def _features(self) -> Tensor:
        return self.source.round().long()


def bin_edges(x: Tensor, most_bins: int | None, most_in_all: int) -> tuple[Tensor, list[Tensor], Tensor]:
    """A sample of `x` (rows, features), each feature's edges, and which features take only two values.

    Without `most_bins`, a feature gets more the more rows there are for each, within `most_in_all`.
    """
    sample = x[:: math.ceil(len(x) / _SAMPLE_ROWS)].to(torch.get_default_dtype())
    columns = [column.unique(return_counts=True) for column in sample.T]
    two_valued = torch.tensor([len(values) <= 2 for values, _ in columns])
    if most_bins is None:
        n_binned = max(1, int((~two_valued).sum()))
        by_rows = max(_FEWEST_BINS, len(x) // (ROWS_A_BIN * n_binned))
        most_bins = min(by_rows, _MOST_BINS, most_in_all // n_binned)
    return sample, [_edges(values, counts, most_bins) for values, counts in columns], two_valued


def _edges(values: Tensor, counts: Tensor, most_bins: int) -> Tensor:
    if len(values) <= 2 or most_bins < 2:
        return values[:0]
    # Quantiles, but by the root of each count: a column that is mostly zero still gets bins for the rest.
    reached = counts.sqrt().cumsum(0)
    wanted = torch.linspace(0, float(reached[-1]), most_bins + 1)
    edges: Tensor = values[torch.searchsorted(reached, wanted).clamp(max=len(values) - 1)]
    edges = (edges / _NARROWEST).round().unique()
    return edges * _NARROWEST
