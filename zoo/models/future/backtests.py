"""Forecasting many series at once, by whichever methods would have done best from earlier cut-offs.

    forecast = level + season(time of year) + slope · damped time since the cut-off

All three are exponentially weighted least-squares estimates, in closed form. Each entity's are shrunk towards those of
all entities, so one with few rows, or none, follows the others. The *candidates* are all combinations of:

- a form: the series is measured in the target's units (additive), or as a share of the model's answer (multiplicative);
- no season, or one that is smoothed more or less;
- how long the level remembers;
- no slope, or one with a long or a short memory, carried on whole or in half, or averaged with that of all entities.

Each candidate forecasts from several cut-offs, knowing only the steps before (rolling-origin evaluation). The forecast
is the candidates' average, weighted by their errors, which is steadier than taking the best. A candidate takes
part only if it beats the plain mean of all steps, so that noise is not extrapolated.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from zoo.datamodules.encoding.scaling import Floats
from zoo.datamodules.source import Indices
from zoo.models.numerics.precision import UNDERFLOW

_LADDER = 4.0 ** np.arange(3)  # each memory is tried at three lengths
_SEASON_WIDTHS = 0.0075 * _LADDER  # of the smoothing kernel, in years: from three days to six weeks
_LEVEL_HALF_LIVES = np.append(0.75 * _LADDER, np.inf)  # in steps: from nearly the last value to the mean
_SLOPE_HALF_LIVES = _LADDER / 32  # as shares of the history. The shortest can follow a trend that has turned.
_SEASON_HALF_LIFE = 3.0  # years, since seasons drift
_MOST_GROWTH = 2.0  # a level that was near 0 must not blow up what is divided by it
# How far ahead a backtest looks, as a share of the history. A longer one leaves too few that do not overlap. The latest
# cut-offs are most like the present, so a cut-off's weight also halves with each horizon that it lies back.
_HORIZON = 0.15
_SHARPNESS = 16  # a candidate with 4% more error than the best gets half of its weight
_LEAST_GAIN = 8.0  # nats over the plain mean; on noise the luckiest candidate seldom gains as much
_CUT_OFFS, _SERIES_JUDGED, _CELLS_JUDGED = 16, 64, 512  # bound the time


class Estimates(NamedTuple):
    """Each part's variants along the first axis, and then (forms, outputs, entities).

    Attributes:
        seasons: (seasons, ..., steps of a year), starting at the cut-off's last step.
        levels: (seasons, levels, ...), since each is fitted to what a season leaves.
        slopes: (seasons, slopes, ...).
    """

    seasons: Floats
    levels: Floats
    slopes: Floats

    def averaged(self, weights: Floats) -> tuple[Floats, Floats]:
        """The slopes, and the levels for each step of a year, under `weights` (seasons, levels, slopes, forms)."""
        level = np.einsum("sltf,slfoe->foe", weights, self.levels)
        seasons = np.einsum("sf,sfoep->foep", weights.sum((1, 2)), self.seasons)
        return np.einsum("sltf,stfoe->foe", weights, self.slopes), level[..., None] + seasons


@dataclass(frozen=True)
class Series:
    """The series are `sums / sizes`, and a step counts by its size. A step with no rows has a size of 0.

    Attributes:
        sums: (outputs, entities, steps), the weighted sum of the rows' residuals.
        sizes: (forms, outputs, entities, steps), that of the unit in which each form measures them.
        counts: (entities, steps), that of the rows themselves.
        multiplies: Whether the last form is the multiplicative one.
        period: The steps of a year, or 1 where there can be no season.
        declared: Whether the user has declared a season, so that it needs no proof.
        shrinkage: How many rows like those of all entities are added to each one's.
    """

    sums: Floats
    sizes: Floats
    counts: Floats
    multiplies: bool
    period: int
    declared: bool
    shrinkage: float

    @property
    def n_steps(self) -> int:
        return int(self.counts.shape[1])

    @cached_property
    def judged(self) -> Indices:
        """The entities that backtests look at: an even sample of those that have rows."""
        present = np.flatnonzero(self.counts.any(1))
        return present[:: 1 + len(present) * len(self.sums) // _SERIES_JUDGED]

    def forecast(self) -> tuple[Floats, Floats]:
        """From the last step on, as `Estimates.averaged` gives it."""
        return self._estimates(self.n_steps).averaged(self._weights)

    def backtests(self) -> list[tuple[int, Floats]]:
        """Each cut-off, and its forecasts (forms, outputs, judged entities, steps) of all steps from there on."""
        found = []
        for cut_off, estimates in self._at_cut_offs.items():
            slopes, levels = estimates.averaged(self._weights)
            ahead = 1 + np.arange(self.n_steps - cut_off)
            found.append(
                (cut_off, levels[..., ahead % self.period] + slopes[..., None] * self._damped(ahead))
            )
        return found

    def recency(self, cut_off: int) -> float:
        """How much the backtests from that cut-off count."""
        return float(0.5 ** ((1 - cut_off / self.n_steps) / _HORIZON))

    @property
    def _can_prove_season(self) -> bool:
        """A season that was learnt in the first year must be checked on some weeks of the next."""
        return self.period > 1 and self.n_steps >= (1 + _HORIZON) * self.period

    @cached_property
    def _sample(self) -> Self:
        sums, sizes, counts = (each[..., self.judged, :] for each in (self.sums, self.sizes, self.counts))
        return replace(self, sums=sums, sizes=sizes, counts=counts)

    @cached_property
    def _at_cut_offs(self) -> dict[int, Estimates]:
        """A cut-off is the first step that is not known. They are spread evenly over the steps that have rows."""
        steps = np.flatnonzero(self._sample.counts.any(0))[1:]
        steps = steps[steps >= self.period] if self._can_prove_season else steps[len(steps) // 10 :]
        chosen = steps[np.linspace(0, len(steps) - 1, min(len(steps), _CUT_OFFS)).astype(int)]
        return {cut_off: self._sample._estimates(cut_off) for cut_off in chosen.tolist()}

    @cached_property
    def _weights(self) -> Floats:
        """(seasons, levels, slopes, forms), adding up to 1."""
        found = [self._sample._errors(*each) for each in self._at_cut_offs.items()]
        errors = UNDERFLOW + np.average(found, 0, [*map(self.recency, self._at_cut_offs)])
        plain = errors[0, -1, 0].min()  # the mean of all steps
        proven = errors < plain * np.exp(-_LEAST_GAIN / np.count_nonzero(self._sample.counts))
        proven[0, -1, 0] |= errors[0, -1, 0] == plain
        weights = proven * (errors.min() / errors) ** _SHARPNESS
        return np.asarray(weights / weights.sum())

    def _errors(self, cut_off: int, estimates: Estimates) -> Floats:
        """Each candidate's root mean squared error on the next steps' means, which count by their rows."""
        end = cut_off + 1 + int(_HORIZON * self.n_steps)
        steps = cut_off + np.flatnonzero(self.counts[:, cut_off:end].any(0))
        steps = steps[:: 1 + self.sums[..., steps].size // _CELLS_JUDGED]
        ahead, roots = steps - cut_off + 1, np.sqrt(self.counts[:, steps]).clip(UNDERFLOW)
        sums, sizes = self.sums[..., steps] / roots, self.sizes[..., steps] / roots
        left = sums - sizes * (
            estimates.seasons[:, None][..., ahead % self.period] + estimates.levels[..., None]
        )
        # The square of (left - slope · carried) is expanded, so that no array has a cell for each candidate and step.
        carried, slopes = sizes * self._damped(ahead), estimates.slopes
        errors = (
            np.square(left).sum((-3, -2, -1))[:, :, None]
            - 2 * np.einsum("slfoe,stfoe->sltf", (left * carried).sum(-1), slopes)
            + (np.square(slopes) * np.square(carried).sum(-1)).sum((-2, -1))[:, None]
        )
        return np.asarray(np.sqrt(errors.clip(0) / len(steps)))

    def _damped(self, ahead: Indices) -> Floats:
        """A slope adds at most what it would have over the whole history."""
        return np.asarray(self.n_steps * -np.expm1(-ahead / self.n_steps))

    def _estimates(self, cut_off: int) -> Estimates:
        sums, sizes, ages = self.sums[..., :cut_off], self.sizes[..., :cut_off], np.arange(cut_off)[::-1]
        # What the rows that are added to each entity weigh.
        prior = (
            self.shrinkage * _ratio(sizes.sum(-1), self.counts[:, :cut_off].sum(-1))[..., None] + UNDERFLOW
        )
        seasons = self._seasons(sums, sizes, prior, ages)
        left = sums - sizes * seasons[..., -ages % self.period]

        memory = 0.5 ** (ages[:, None] / _LEVEL_HALF_LIVES)
        levels = _shrunk(left @ memory, sizes @ memory, prior)

        memory = 0.5 ** (ages[:, None] / _SLOPE_HALF_LIVES / self.n_steps)
        total, first, second = (sizes @ (memory * ages[:, None] ** power) for power in range(3))
        mean_age = _ratio(first, total)
        covariance = mean_age * (left @ memory) - left @ (memory * ages[:, None])
        variance = (second - mean_age * first).clip(0) + total / 12  # with that of the times within a step
        own = _shrunk(covariance, variance, prior * _pooled(variance, total))
        pooled = np.broadcast_to(_pooled(covariance, variance), own.shape).copy()
        if self.multiplies:  # as growth rates: each slope over the level that it was measured at
            for slope, mean in ((own, _ratio), (pooled, _pooled)):
                slope[:, -1] /= bounded_level(mean(left @ memory, total)[:, -1])
        slopes = [0 * own[..., :1], own, own / 2, (own + pooled) / 2]
        return Estimates(seasons, np.moveaxis(levels, -1, 1), np.moveaxis(np.concatenate(slopes, -1), -1, 1))

    def _seasons(self, sums: Floats, sizes: Floats, prior: Floats, ages: Indices) -> Floats:
        """By classical decomposition: the mean at each time of year of what a moving average over a year leaves."""
        period, found = self.period, [] if self.declared else [np.zeros((*sizes.shape[:-1], self.period))]
        if self.declared or self._can_prove_season:
            half = (period - 1) / 2
            middles = ages.clip(half, max(half, len(ages) - 1 - half))  # so each window is a whole year
            windows = (period / 2 + 0.5 - np.abs(ages[:, None] - middles)).clip(0, 1)
            left = sums - sizes * _ratio(sums @ windows, sizes @ windows)
            apart = np.abs(((ages[:, None] + np.arange(period)) / period + 0.5) % 1 - 0.5)
            for width in _SEASON_WIDTHS:
                # The kernel's long tails bridge the times of year that have no rows.
                kernel = 0.5 ** (ages[:, None] / period / _SEASON_HALF_LIFE) / (1 + (apart / width) ** 2) ** 2
                found.append(_shrunk(left @ kernel, sizes @ kernel, prior * kernel.sum(0).clip(max=1)))
        return np.array(found)


def bounded_level(rate: Floats) -> Floats:
    """An earlier level as a multiple of today's, from the multiplicative form's value at that time."""
    return np.asarray((1 + rate).clip(1 / _MOST_GROWTH, _MOST_GROWTH))


def _ratio(above: Floats, below: Floats) -> Floats:
    return np.asarray(above / below.clip(UNDERFLOW))


def _pooled(above: Floats, below: Floats) -> Floats:
    """The ratio for all entities together, which lie along the last axis but one."""
    return _ratio(above.sum(-2, keepdims=True), below.sum(-2, keepdims=True))


def _shrunk(above: Floats, below: Floats, prior: Floats) -> Floats:
    return np.asarray((above + prior * _pooled(above, below)) / (below + prior).clip(UNDERFLOW**2))
