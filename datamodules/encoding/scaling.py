"""The monotone map from a number in the user's units to a feature of about unit size."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# A column gets the logarithm only if it exceeds both limits. They are on its absolute deviations from the median.
_HEAVY_TAIL = 2.5  # their root mean square over their median, which is 1.5 if normal and 2.2 if exponential
_LONG_TAIL = 20.0  # their largest over their median
_FARTHEST_TRAINING_VALUE = 8.0  # standard deviations, so a nearly constant column gives no huge feature
CLIP = 12.0  # standard deviations at which new values are clipped: 1.5 times the limit above
LARGEST = 1e300  # leaves room to add and subtract in float64


@dataclass(frozen=True)
class Scaling:
    """Standardises a number, after a signed logarithm if its tails are heavy. A missing value counts as ``center``.

    ::

        u = (clip(value, lower, upper) - center) / spread
        feature = (sign(u) * log(1 + |u|) - shift) / scale   if squash, else u

    Attributes:
        lower, upper, center, spread, squash, shift, scale: As above.

    Example:
        >>> Scaling(0.0, 100.0, center=50.0, spread=10.0).invert(1.5)
        65.0
    """

    lower: float
    upper: float
    center: float
    spread: float
    squash: bool = False
    shift: float = 0.0
    scale: float = 1.0

    @classmethod
    def fit(cls, ordered: Floats, weights: Floats) -> Self:
        """Standardises values, squashing them if their tails are heavy. Two values are centred and put 1 apart.

        The values are sorted, not all equal, and within ±LARGEST. A weight of 2 acts as a repeated row.
        """
        running = weights.cumsum()
        low, high = float(ordered[0]), float(ordered[-1])
        if (second := ordered.searchsorted(low, side="right")) == ordered.searchsorted(high):
            # Like a category's flag. Standardised, a rare value would be so large that weight decay hardly held it.
            center, gap = high - (high - low) * float(running[second - 1] / running[-1]), high - low
            return cls.linear(center, gap)
        median = float(ordered[running.searchsorted(running[-1] / 2, side="right")])
        deviations = ordered - median
        # Leaving out the median's own rows keeps the unit meaningful in a column of mostly zeros.
        order = np.abs(deviations).argsort(kind="stable")[np.count_nonzero(deviations == 0) :]
        sizes, running = np.abs(deviations[order]), weights[order].cumsum()
        unit, bulk = map(float, sizes[running.searchsorted([0.5 * running[-1], 0.98 * running[-1]])])
        units = deviations.clip(-1e100 * unit, 1e100 * unit) / unit
        if sizes[-1] <= _LONG_TAIL * unit or np.square(units) @ weights <= _HEAVY_TAIL**2 * running[-1]:
            mean, sd = _moments(units, weights)
            return cls.linear(median + mean * unit, sd * unit)
        # A stray 1e30 would set the scale even after the logarithm, so cut far beyond the bulk.
        second_largest = float(sizes[sizes.searchsorted(sizes[-1]) - 1])
        limit = min(10 * min(bulk, second_largest) / unit, 1e5)
        shift, scale = _moments(np.sign(units) * np.log1p(np.abs(units).clip(max=limit)), weights)
        return cls(median - limit * unit, median + limit * unit, median, unit, True, shift, scale)

    @classmethod
    def linear(cls, center: float, spread: float) -> Self:
        """Plain standardisation, clipped at ±``CLIP``."""
        return cls(center - CLIP * spread, center + CLIP * spread, center, spread)

    def invert(self, feature: float) -> float:
        """The value, before clipping, that gives this feature."""
        if self.squash:
            squashed = feature * self.scale + self.shift
            feature = math.copysign(math.expm1(min(abs(squashed), 700)), squashed)
        return self.center + self.spread * feature


def shortest(value: float, tolerance: float) -> float:
    """The number with the fewest digits within ``tolerance`` of ``value``."""
    if abs(value) <= tolerance:
        return 0.0
    candidates = (float(f"{value:.{digits}e}") for digits in range(16))
    return next((each for each in candidates if abs(each - value) <= tolerance), value)


def all_digits(value: float) -> str:
    """The shortest text that reads as exactly this number."""
    return repr(float(value) + 0.0).removesuffix(".0")


def _moments(values: Floats, weights: Floats) -> tuple[float, float]:
    """Mean and sd of sorted values, the sd raised where a nearly constant column would give huge features."""
    total = float(weights.sum())
    mean = float((values * weights).sum()) / total
    sd = math.sqrt(float((np.square(values - mean) * weights).sum()) / total)
    return mean, max(sd, float(max(mean - values[0], values[-1] - mean)) / _FARTHEST_TRAINING_VALUE)
