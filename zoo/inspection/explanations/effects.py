"""In which direction a column moves the answer: its partial dependence (Friedman 2001), as numbers and in words."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zoo.datamodules import Column, sampled
from zoo.datamodules.encoding.columns import NumberColumn
from zoo.datamodules.encoding.scaling import all_digits
from zoo.inspection import wording
from zoo.models.base import TabularModule, schema_of
from zoo.models.numerics.blocks import blocks

_ROWS = 256  # each is predicted once for each value that is tried
_QUANTILES = np.linspace(0.02, 0.98, 15)  # without the ends, where outliers lie
_CATEGORIES = 10  # as many as fit in a small picture
_STEADY = 0.8  # a curve "rises" or "falls" if its net change is at least this share of its total variation
_NO_EFFECT = "no effect on average over its usual values"
_SLIGHT = 0.1  # a curve is not described if its range is under this share of the effect of a missing cell


@dataclass
class Effect:
    """The mean answer over some rows, with one column set to each of a few values in turn.

    Attributes:
        column: The column that is set.
        values: Those tried, as `Column` defines them: quantiles in order, or the most frequent categories.
            If training saw missing cells, the last is NaN.
        answers: For each, the mean of what `subject` names.
        subject: The target, or the class whose probability it is: of several, the one that moves most.
        is_probability: Whether the answers are those of a class.
    """

    column: Column
    values: NDArray[np.float64]
    answers: NDArray[np.float64]
    subject: str
    is_probability: bool

    @property
    def is_curve(self) -> bool:
        return self.column.scaling is not None

    @property
    def n_present(self) -> int:
        """How many of the values are not the missing cell."""
        return len(self.values) - self.column.flag_missing

    def __str__(self) -> str:
        if not self.column.flag_missing or self.column.categories:
            return self._of_values(len(self.values))
        present = self.answers[: self.n_present]
        span, gap = np.ptp(present), abs(self.answers[-1] - present.mean())
        where = f"is {self._answer(-1)} where the cell is missing"
        if gap <= span:
            return self._of_values(self.n_present) + f"; it {where}" * bool(span)
        missing = f"{self.subject} {where}"
        if span > _SLIGHT * gap:
            return f"{missing}; elsewhere {self._of_values(self.n_present)}"
        return f"{missing}, and about {self._written(present.mean())} whatever its value"

    def _of_values(self, count: int) -> str:
        answers, last = self.answers[:count], count - 1
        low, high, travel = answers.argmin(), answers.argmax(), np.abs(np.diff(answers)).sum()
        if not travel:
            return _NO_EFFECT
        if self.is_curve and abs(net := answers[-1] - answers[0]) >= _STEADY * travel:
            way = "rises" if net > 0 else "falls"
            ends = f"from {self._answer(0)} to {self._answer(last)}"
            return f"{self.subject} {way} {ends} as it goes from {self.label(0)} to {self.label(last)}"
        lowest, highest = (f"{self._place(int(at))} ({self._answer(int(at))})" for at in (low, high))
        among = f", of its {_CATEGORIES} most frequent values" * (len(self.column.categories) > _CATEGORIES)
        return f"{self.subject} is lowest {lowest} and highest {highest}{among}"

    def label(self, at: int) -> str:
        cell = self.column.cell(float(self.values[at]))
        if isinstance(cell, int | float):
            # Years, or latitudes, differ only in their later digits.
            digits = (
                2 - int(np.floor(np.log10(np.ptp(self.values[: self.n_present])))) if self.is_curve else 3
            )
            return all_digits(round(cell, max(0, digits)))
        return "missing" if cell is None else cell

    def _answer(self, at: int) -> str:
        return self._written(self.answers[at])

    def _written(self, answer: float) -> str:
        return (wording.percent if self.is_probability else wording.rounded)(answer)

    def _place(self, at: int) -> str:
        if np.isnan(self.values[at]):
            return "where it is missing"
        return f"for {wording.name(self.label(at))}" if self.column.categories else f"at {self.label(at)}"


def effect(
    model: TabularModule, values: Tensor, name: str, weight: NDArray[np.float64] | None = None
) -> Effect:
    """The effect of the column `name`, over rows of `values` (rows, columns) that count by their `weight`."""
    schema = schema_of(model)
    encoder, target = schema.encoder, schema.target
    at, column = next(each for each in enumerate(encoder.columns) if each[1].name == name)
    tried = np.append(_values_to_try(column, values[:, at].numpy()), [np.nan] * column.flag_missing)
    sample = values[sampled(len(values), _ROWS, weight)]
    means = means_with(model, sample, [at], torch.from_numpy(tried)[:, None])
    curves = (means.numpy() if target.classes else target.decode(means)).mean(1, dtype=np.float64)
    if not target.classes:
        return Effect(column, tried, curves[:, 0], wording.name(target.name), False)
    if (shown := target.positive_class) is None:
        shown = int(np.ptp(curves, axis=0).argmax())
    return Effect(column, tried, curves[:, shown], f"P({wording.name(target.classes[shown])})", True)


def means_with(model: TabularModule, values: Tensor, columns: list[int], settings: Tensor) -> Tensor:
    """The model's means (settings, rows, outputs) for `values`, with `columns` set to each of `settings` in turn."""
    encoder, pieces = schema_of(model).encoder, []
    for some in blocks(settings, len(values) * encoder.n_features):
        rows = values.repeat(len(some), 1, 1)
        rows[:, :, columns] = some[:, None].to(rows)
        pieces.append(model.task.mean(model.outputs_for_values(rows.flatten(0, 1), encoder)))
    return torch.cat(pieces).reshape(len(settings), len(values), -1)


def _values_to_try(column: Column, seen: NDArray[np.float64]) -> NDArray[np.float64]:
    if not (isinstance(column, NumberColumn) and column.scaling):
        return column.levels(_CATEGORIES)
    seen = seen[np.isfinite(seen)]
    usual = np.unique(np.quantile(seen, _QUANTILES, method="nearest")) if len(seen) else seen
    return usual if len(usual) > 1 else np.array([column.minimum, column.maximum])
