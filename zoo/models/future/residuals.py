"""What a trained model would miss on its training rows if they were in the future, as series to forecast.

After the training dates a model's date is held at the last one. So each training row is predicted with its date held
there too. The residuals then show the trend, and any season that the model has no feature for, while all that the
other columns explain is taken out. They are summed by entity and by step of time: a day, week, month, quarter or year.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from zoo.datamodules import DataReport, TabularDataModule, Target
from zoo.datamodules.encoding.columns import Column, DateColumn, NumberColumn
from zoo.datamodules.encoding.derived.date_parts import MOVES_WITH_TIME, YEAR
from zoo.datamodules.encoding.derived.evidence import evidence_needed
from zoo.datamodules.encoding.derived.out_of_fold import N_FOLDS, SlotMeans
from zoo.datamodules.encoding.features import TargetStatistic, Value
from zoo.datamodules.encoding.future import Future, Key, entities
from zoo.datamodules.encoding.scaling import Floats
from zoo.datamodules.source import Indices
from zoo.models.future.backtests import Series, bounded_level
from zoo.models.numerics.blocks import LARGE_SAMPLE

_LEAST_STEPS = 8  # fewer leave too little to backtest on
_MOST_DAILY_STEPS = 150  # a longer history goes by weeks
_STRETCHES = 12  # of time, in each of which an entity's residuals are compared with those of all
_LEAST_STRETCH = 4  # steps, so that an entity with a row a step has other rows to be predicted from
_LEAST_SIZE = 0.005  # of the mean, so that a rate can lift an entity for which the model answers 0
_FAR_DAY = 1e7  # later than any training date
# These bound the time and the memory. Of a longer history, the latest steps count.
_MOST_ROWS, _MOST_CELLS, _MOST_STEPS, _MOST_SERIES, _MOST_CLASSES = 300_000, 30_000_000, 320, 4096, 16


class Backtests(NamedTuple):
    """Forecasts of training rows from earlier cut-offs.

    Attributes:
        rows: Positions in `train_rows`.
        days, errors: How far each lay after its cut-off, and its label less its forecast.
        levels: The forecast over the model's answer for that row today, or 1 if the target can be negative.
        weights: The row's, times a discount for an early cut-off.
    """

    rows: Indices
    days: Floats
    errors: Floats
    levels: Floats
    weights: Floats


class Residuals:
    """Those of a model on a sample of the training rows of `data`.

    Args:
        means_for: The model's means (rows, outputs) for encoded rows.
        most_rows: Those that the caller has time for.
        of_mean: Whether the model predicts the mean. If it predicts a quantile, its own answers for the true dates
            stand in for the labels, so that it is the quantile that goes on.
        number_keys: Whether a column of whole numbers may name entities.

    Attributes:
        series: None if the table has no time axis, or too short a history.
    """

    series: Series | None = None

    def __init__(
        self,
        data: TabularDataModule,
        means_for: Callable[[Tensor], Tensor],
        most_rows: int,
        of_mean: bool,
        number_keys: bool,
    ) -> None:
        self._encoder, target, train = data.schema.encoder, data.schema.target, data.train_rows
        axes = [at for at, each in enumerate(self._encoder.columns) if getattr(each, "is_time", False)]
        if not (axes and len(train.y) and target.scale) or target.n_outputs > _MOST_CLASSES:
            return
        (self._time,), self._rng = axes, np.random.default_rng(0)
        axis = self._encoder.columns[self._time]
        assert isinstance(axis, DateColumn) and axis.scaling
        most_series = min(_MOST_SERIES // target.n_outputs, 2 + len(train.y) // _LEAST_STEPS)
        keys = (_key(at, each, most_series, number_keys) for at, each in enumerate(self._encoder.columns))
        tried = [*filter(None, keys)]
        self._rows = self._some(len(train.y), min(most_rows, _MOST_ROWS, _MOST_CELLS // train.x.shape[1]))
        values = self._read(data, tried)
        self._first, self._last = math.floor(axis.scaling.lower), math.floor(axis.scaling.upper)
        steps, period = self._cut_into_steps(values[:, self._time].numpy(), axis.yearly)
        used = np.flatnonzero(steps >= 0)
        self._rows, values, self._steps = self._rows[used], values[used], steps[used]
        if len(np.unique(self._steps)) < _LEAST_STEPS:
            return

        x, y = train.x[self._rows], train.y[self._rows]
        truth = torch.eye(target.n_outputs)[y] if target.classes else y[:, None] if of_mean else means_for(x)
        held = means_for(self._with_dates_held(x, values)).double().numpy().T
        self._residuals = truth.double().numpy().T - held
        self._weights = np.ones(len(y)) if train.weight is None else train.weight[self._rows].double().numpy()
        self._choose_forms(target, held)
        self._keys, shrinkage = self._choose_keys(values, tried, most_series)
        self._entities = entities(values, self._keys).numpy()
        sums, sizes, counts = map(self._totals, (self._residuals, self._units, np.ones(len(y))))
        multiplies, declared = self._zero is not None, axis.yearly and period > 1
        self.series = Series(sums, sizes, counts, multiplies, period, declared, shrinkage)

    def future(self) -> Future | None:
        if self.series is None:
            return None
        slopes, levels = self.series.forecast()
        found = np.concatenate([slopes[..., None], levels], -1).transpose(2, 3, 0, 1)
        table = np.zeros((*found.shape[:2], 2, found.shape[3]), "<f4")
        table[:, :, self._forms] = found
        dates = self._first, self._last, self._origin, self._step, self.series.n_steps
        return Future(
            self._time, self._keys, *dates, self._zero, self._least_size, table.shape, table.tobytes()
        )

    def backtests(self, most: int) -> Backtests:
        """Those of at most so many rows, for a model of a number."""
        assert self.series is not None
        judged, found = self.series.judged, []
        rows = np.flatnonzero(np.isin(self._entities, judged))
        rows = rows[self._some(len(rows), most)]
        for cut_off, forecasts in self.series.backtests():
            later = rows[self._steps[rows] >= cut_off]
            ahead, units = self._steps[later] - cut_off, self._units[:, 0, later]
            moved = (forecasts[:, 0, judged.searchsorted(self._entities[later]), ahead] * units).sum(0)
            levels = bounded_level(moved / units[-1] * self.series.multiplies)
            weights = self._weights[later] * self.series.recency(cut_off)
            errors = self._residuals[0, later] - moved
            found.append((self._rows[later], (ahead + 1) * self._step, errors, levels, weights))
        return Backtests(*map(np.concatenate, zip(*found, strict=True)))

    def _some(self, count: int, most: int) -> Indices:
        return np.sort(self._rng.permutation(count)[:most])

    def _read(self, data: TabularDataModule, keys: list[Key]) -> Tensor:
        """The rows' values, of only the dates and the `keys`. The other columns hold 0."""
        columns = self._encoder.columns
        wanted = [at for at, each in enumerate(columns) if each.kind == "date"] + [key[0] for key in keys]
        raw = data.source.table.take(data.indices["train"][self._rows])
        values = torch.zeros(len(columns), len(self._rows), dtype=torch.float64).T
        reader = replace(self._encoder, columns=tuple(columns[at] for at in wanted))
        values[:, wanted] = reader.values(raw, DataReport())
        return values

    def _cut_into_steps(self, dates: Floats, yearly: bool) -> tuple[Indices, int]:
        """Each row's step, which is negative if the row is not used, and the steps of a year."""
        days = np.floor(dates)
        usual = (days >= self._first) & (days <= self._last)
        distinct = np.unique(days[usual])
        spacing = float(np.median(np.diff(distinct))) if len(distinct) > 1 else 1.0
        longest = 7 * _LEAST_STEPS if yearly else _MOST_DAILY_STEPS * spacing
        short = spacing < 7 and self._last - self._first < longest
        # Weeks, months, quarters or years: the shortest in which nearly every step has a date.
        period = 0 if short else next((each for each in (52, 12, 4, 1) if YEAR / each > 0.9 * spacing), 0)
        self._step = YEAR / period if period else spacing
        # The last step ends halfway to the next date, so that monthly dates lie in the middles of their steps.
        end = self._last + spacing / 2
        self._origin = end - self._step / 2
        steps = np.where(usual, np.floor((days - end) / self._step), -np.inf)
        kept = steps >= -_MOST_STEPS
        return np.where(kept, steps - steps[kept].min(initial=0), -1).astype(np.intp), period or 1

    def _with_dates_held(self, x: Tensor, values: Tensor) -> Tensor:
        """Gives the features that stop at the end of the training dates the values that they stop at."""
        is_date = torch.tensor([each.kind == "date" for each in self._encoder.columns])
        far = self._encoder.expand(values[:1].masked_fill(is_date, _FAR_DAY))
        for at, feature in enumerate(self._encoder.features):
            of_day = isinstance(feature, TargetStatistic) and feature.statistic.key == "day"
            if of_day or (isinstance(feature, Value) and feature.within):
                pair = values[:, [self._time, feature.column]]
                if pair[~pair.isnan().any(1)].T.corrcoef()[0, 1] > MOVES_WITH_TIME:
                    x[:, at] = far[0, at]
        return x

    def _choose_forms(self, target: Target, held: Floats) -> None:
        """Sets each row's unit in the forms that the target allows: 0, the additive, and 1, the multiplicative."""
        units, self._zero, self._least_size = {0: np.ones_like(held)}, None, 0.0
        if target.classes:  # a shift would swamp the small probabilities
            units, self._zero = {1: held}, 0.0
        elif target.floor is not None:
            self._zero, self._least_size = (
                -target.origin / target.scale,
                _LEAST_SIZE * target.mean / target.scale,
            )
            units[1] = (held - self._zero).clip(self._least_size)
        self._forms, self._units = [*units], np.array([*units.values()])

    def _totals(self, of_rows: Floats) -> Floats:
        """From (..., rows) to the weighted sums (..., entities, steps)."""
        shape = _count(self._keys), self._steps.max() + 1
        cells, flat = self._entities * shape[1] + self._steps, of_rows.reshape(-1, len(self._rows))
        sums = [np.bincount(cells, self._weights * each, math.prod(shape)) for each in flat]
        return np.reshape(sums, (*of_rows.shape[:-1], *shape))

    def _choose_keys(self, values: Tensor, tried: list[Key], most: int) -> tuple[tuple[Key, ...], float]:
        """The columns that name entities, and the `Series.shrinkage` that suits them.

        A column is added as long as its mean residuals in each stretch of time predict held-out rows better than
        those of the columns before it do.
        """
        some = self._some(len(values), LARGE_SAMPLE)
        stretches = (
            self._steps[some]
            * min(_STRETCHES, len(np.unique(self._steps)) // _LEAST_STRETCH)
            // (self._steps.max() + 1)
        )
        values, weights, left = values[some], self._weights[some], self._residuals[:, some]
        folds, keys, shrinkage = self._rng.integers(N_FOLDS, size=len(some)), tuple[Key, ...](), 0.0

        def slots(keys: tuple[Key, ...]) -> Indices:
            return np.asarray(1 + entities(values, keys).numpy() * _STRETCHES + stretches)

        while tried := [key for key in tried if key not in keys and _count((*keys, key)) <= most]:
            own = slots(keys)
            sums = np.array([np.bincount(own, weights * each) for each in left])
            left = left - (sums / (np.bincount(own, weights) + shrinkage + 1e-9))[:, own]
            found = {
                key: SlotMeans(slots((*keys, key)), folds, weights, 0).best_smoothing([*left])
                for key in tried
            }
            tried = [key for key in tried if found[key][1] > evidence_needed(len(found))]
            if tried:
                best = max(tried, key=lambda key: found[key][1])
                keys, shrinkage = (*keys, best), found[best][0]
        return keys, shrinkage


def _key(at: int, column: Column, most: int, number_keys: bool) -> Key | None:
    """A column of categories can name entities, and so can one of whole numbers, such as a shop's or an hour."""
    if column.categories:
        return at, 0.0, min(len(column.categories), most - 1)
    if number_keys and isinstance(column, NumberColumn) and column.kind == "number" and column.whole:
        count = column.maximum - column.minimum + 1
        return (at, column.minimum, int(count)) if count < most else None
    return None


def _count(keys: tuple[Key, ...]) -> int:
    return math.prod(count + 1 for _, _, count in keys)
