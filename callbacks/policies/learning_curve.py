"""Extrapolating a training loss, and measuring what a growth has gained."""

import math
from collections.abc import Sequence
from statistics import fmean

from ..scheduling.losses import Estimate

Point = tuple[float, float, float]
"""A number of steps, the mean loss around it, and that mean's standard error."""


class Curve:
    """The least-squares fit of loss = floor + scale / sqrt(steps), which is the rate at which SGD's error falls."""

    def __init__(self, points: Sequence[Point]) -> None:
        self._points = points
        self._centre = fmean(steps**-0.5 for steps, *_ in points)
        offsets = [steps**-0.5 - self._centre for steps, *_ in points]
        squares = sum(each * each for each in offsets)
        self._leverages = [each / squares if squares else 0.0 for each in offsets]
        scale = sum(each * loss for each, (_, loss, _) in zip(self._leverages, points, strict=True))
        self._scale = max(scale, 0.0)
        self._floor = fmean(loss for _, loss, _ in points) - self._scale * self._centre

    def at(self, steps: float) -> float:
        return self._floor + self._scale / math.sqrt(max(steps, 1))

    def fall(self, steps: float, later: float) -> float:
        """The loss after `steps`, less that after `later` steps."""
        return self.at(steps) - self.at(later)

    def gain(self, points: Sequence[Point]) -> Estimate:
        """How far the `points` of a larger model lie under this curve."""
        offset = fmean(steps**-0.5 for steps, *_ in points) - self._centre
        weights = [1 / len(self._points) + offset * each for each in self._leverages]
        errors = [weight * error for weight, (*_, error) in zip(weights, self._points, strict=True)]
        errors += [error / len(points) for *_, error in points]
        return Estimate(fmean(self.at(steps) - loss for steps, loss, _ in points), math.hypot(*errors))
