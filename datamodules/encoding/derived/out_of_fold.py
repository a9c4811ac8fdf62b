"""Target encoding out of fold: a row's effect is measured on the rows of the other folds that share its slot.

A *slot* is a group of rows, such as those of one category or one weekday.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ...source import Indices
from ..scaling import Floats
from ..target import Target

Gains = Callable[[Floats], Floats]
"""From each row's shrinkage factor, 1 / (weight + smoothing), to how much its effect then lowers its loss."""

N_FOLDS = 10  # a row's effect then rests on nearly as many rows as a new row's will
_SMOOTHINGS = (0.1, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0)  # the shrinkages that are tried, in rows
_MOST_CLASSES = 16  # that get statistics, since each adds a feature to every such column
# An outlier lies further from the median than 10 times the distance that 90% of the targets are within.
_OUTLIER_DISTANCES, _BULK_SHARE = 10.0, 0.9


@dataclass(frozen=True)
class TrainingLabels:
    """The training rows' labels.

    Attributes:
        y: The labels, as ``target`` encodes them.
        weights: The rows' weights, of mean 1.
        folds: Each row's fold, below `N_FOLDS`. The folds must not depend on the labels.
        quantile: The quantile that the model's loss predicts, or None for the mean.
    """

    target: Target
    y: NDArray[Any]
    weights: Floats
    folds: Indices
    quantile: float | None = None

    def take(self, rows: Indices) -> Self:
        return replace(self, y=self.y[rows], weights=self.weights[rows], folds=self.folds[rows])

    def outputs(self, most: int = _MOST_CLASSES) -> list[int]:
        """The outputs that get a feature: the number, the second of two classes, or the `most` frequent of more."""
        if self.target.n_outputs <= 2:
            return [self.target.n_outputs - 1]
        return sorted(np.argsort(-np.bincount(self.y), kind="stable")[:most].tolist())

    def column(self, output: int) -> Floats:
        """One output's targets, in an effect's units. A quantile loss ignores outliers, so then they are clipped."""
        if self.target.classes:
            return np.asarray(self.y == output, float)
        numbers = self.y.astype(np.float64) * self.target.scale
        if self.quantile is None or not np.ptp(numbers):
            return numbers
        median = np.median(numbers)
        farthest = _OUTLIER_DISTANCES * np.quantile(np.abs(numbers - median)[numbers != median], _BULK_SHARE)
        return np.asarray(numbers.clip(median - farthest, median + farthest))

    def by_slot(self, slots: Indices, empty: int) -> "SlotMeans":
        if self.quantile is None:
            return SlotMeans(slots, self.folds, self.weights, empty)
        return SlotQuantiles(slots, self.folds, self.weights, empty, self.quantile)


class SlotMeans:
    """A slot's *effect* is its mean target minus that of all rows, shrunk as if it had `smoothing` more rows at 0.

    Args:
        slots, folds, weights: Each row's slot, fold and weight.
        empty: The slot of the rows that get no effect.

    Attributes:
        weight: For each row, the summed weight of the other folds' rows in its slot.
    """

    def __init__(self, slots: Indices, folds: Indices, weights: Floats, empty: int) -> None:
        self._slots, self._folds, self._pairs = slots, folds, slots * N_FOLDS + folds
        self._weights, self._counted = weights, weights * (slots != empty)
        self.weight = self._others(self._counted)

    def totals(self, y: Floats, size: int) -> tuple[Floats, Floats]:
        """Over all folds, for each of `size` slots: its unshrunk effect times its weight, and that weight."""
        deviations = self._counted * (y - np.average(y, weights=self._weights))
        return _sums(self._slots, deviations, size), _sums(self._slots, self._counted, size)

    def deviations(self, y: Floats) -> tuple[Floats, Floats]:
        """For each row: its target minus the other folds' mean, and its unshrunk effect there times `weight`."""
        sums, weights = (np.bincount(self._folds, each) for each in (self._weights * y, self._weights))
        means = ((sums.sum() - sums) / (weights.sum() - weights).clip(1e-12))[self._folds]
        return y - means, self._others(self._counted * y) - self.weight * means

    def best_smoothing(self, ys: list[Floats], clusters: Indices | None = None) -> tuple[float, float]:
        """The smoothing with the least out-of-fold loss, and its gain in standard errors, clustered if asked."""
        own, sums = map(np.array, zip(*map(self.deviations, ys), strict=True))
        gain_at = self._gains(own, sums)
        best = max(_SMOOTHINGS, key=lambda each: self._weights @ gain_at(1 / (self.weight + each)))
        gains = self._weights * gain_at(1 / (self.weight + best))
        gains = gains if clusters is None else _sums(clusters, gains)
        return best, float(gains.sum() / (gains.std() * math.sqrt(len(gains)) + 1e-300))

    def _gains(self, own: Floats, sums: Floats) -> Gains:
        # A row's squared error falls by 2 * own * effect - effect**2.
        agreement, size = 2 * (own * sums).sum(0), np.square(sums).sum(0)
        return lambda share: np.asarray((agreement - size * share) * share)

    def _others(self, values: Floats) -> Floats:
        return np.asarray(_sums(self._slots, values)[self._slots] - _sums(self._pairs, values)[self._pairs])


class SlotQuantiles(SlotMeans):
    """`SlotMeans` with a quantile in place of the mean, and the pinball loss in place of the squared error."""

    def __init__(self, slots: Indices, folds: Indices, weights: Floats, empty: int, quantile: float) -> None:
        super().__init__(slots, folds, weights, empty)
        self._quantile = quantile

    def totals(self, y: Floats, size: int) -> tuple[Floats, Floats]:
        ((overall, by_slot),) = self._quantiles(y, size, [-1])
        weight = _sums(self._slots, self._counted, size)
        return (by_slot - overall) * weight, weight

    def deviations(self, y: Floats) -> tuple[Floats, Floats]:
        by_fold = self._quantiles(y, self._slots.max() + 1, range(N_FOLDS))
        overall, by_slot = map(np.array, zip(*by_fold, strict=True))
        effects = by_slot[self._folds, self._slots] - overall[self._folds]
        return y - overall[self._folds], effects * self.weight

    def _gains(self, own: Floats, sums: Floats) -> Gains:
        def pinball(misses: Floats) -> Floats:
            return np.asarray((misses * (self._quantile - (misses < 0))).sum(0))

        return lambda share: pinball(own) - pinball(own - sums * share)

    def _quantiles(self, y: Floats, size: int, left_out: Iterable[int]) -> Iterator[tuple[float, Floats]]:
        """Without each fold in turn, the quantile of all rows and of each slot. One with no rows gets any value."""
        by_value = y.argsort()
        by_slot = by_value[self._slots[by_value].argsort(kind="stable")]
        for fold in left_out:
            weights = self._weights * (self._folds != fold)
            of_slots = _sums(self._slots, weights, size)
            overall = self._between(y[by_value], weights[by_value], of_slots.sum(keepdims=True))
            yield float(overall[0]), self._between(y[by_slot], weights[by_slot], of_slots)

    def _between(self, values: Floats, weights: Floats, totals: Floats) -> Floats:
        """The quantile of each run of sorted `values`, whose `weights` add up to `totals`. Halfway at a tie."""
        passed, wanted = weights.cumsum(), totals.cumsum() - (1 - self._quantile) * totals
        lower, upper = (
            passed.searchsorted(wanted + each * totals).clip(max=len(values) - 1) for each in (-1e-6, 1e-6)
        )
        return np.asarray((values[lower] + values[upper]) / 2)


def without_group_means(ys: Floats, groups: Indices, smoothing: float = 0.0) -> Floats:
    """`ys` (outputs, rows) minus the mean of each row's group, shrunk as if it had `smoothing` more rows at 0."""
    means = np.array([np.bincount(groups, each) for each in ys]) / (np.bincount(groups) + smoothing).clip(1)
    return np.asarray(ys - means[:, groups])


def _sums(groups: Indices, values: Floats, size: int = 0) -> Floats:
    return np.asarray(np.bincount(groups, values, size), np.float64)
