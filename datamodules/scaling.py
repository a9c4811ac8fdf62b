"""The monotone map from a number in the user's units to a feature of about unit size."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

HEAVY_TAIL = 2.5  # root mean square over median of the deviations: 1.5 if normal, 2.2 if exponential
LONG_TAIL = 20.0  # largest over median deviation
FARTHEST_TRAINING_VALUE = 8.0
CLIP = 12.0
LARGEST = 1e300


@dataclass(frozen=True)
class Scaling:
    """With a missing value taken as ``center``::

    u = (clip(value, lower, upper) - center) / spread
    feature = (sign(u) * log(1 + |u|) - shift) / scale   if squash, else u
    """

    lower: float
    upper: float
    center: float
    spread: float
    squash: bool = False
    shift: float = 0.0
    scale: float = 1.0

    @classmethod
    def fit(cls, ordered: NDArray[np.float64]) -> Self:
        """Standardises sorted values, not all equal and within ±LARGEST, squashing them if their tails are heavy."""
        median = float(ordered[len(ordered) // 2])
        deviations = ordered - median
        # Leaving out the median's own rows keeps the unit meaningful in a column of mostly zeros.
        sizes = np.sort(np.abs(deviations[deviations != 0]))
        unit = float(sizes[(len(sizes) - 1) // 2])
        units = deviations.clip(-1e100 * unit, 1e100 * unit) / unit
        if sizes[-1] <= LONG_TAIL * unit or float(np.square(units).sum()) / len(sizes) <= HEAVY_TAIL**2:
            mean, sd = _moments(units)
            center, spread = median + mean * unit, sd * unit
            return cls(center - CLIP * spread, center + CLIP * spread, center, spread)
        # A stray 1e30 would set the scale even after the logarithm, so cut far beyond the bulk.
        reach = min(10 * float(sizes[int(0.98 * (len(sizes) - 1))]) / unit, 1e5)
        shift, scale = _moments(np.sign(units) * np.log1p(np.abs(units).clip(max=reach)))
        return cls(median - reach * unit, median + reach * unit, median, unit, True, shift, scale)

    def invert(self, feature: float) -> float:
        """The value, before clipping, that gives this feature."""
        if self.squash:
            squashed = feature * self.scale + self.shift
            feature = math.copysign(math.expm1(min(abs(squashed), 700)), squashed)
        return self.center + self.spread * feature


def _moments(values: NDArray[np.float64]) -> tuple[float, float]:
    """Mean and sd of sorted values, the sd raised where a nearly constant column would give huge features."""
    mean = float(values.sum()) / len(values)
    sd = math.sqrt(float(np.square(values - mean).sum()) / len(values))
    return mean, max(sd, float(max(mean - values[0], values[-1] - mean)) / FARTHEST_TRAINING_VALUE)
