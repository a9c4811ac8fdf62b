"""In which direction a column moves the answer: its partial dependence."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zoo.datamodules import Column
from zoo.inspection import wording
from zoo.inspection.risk import watched_class
from zoo.models.base import TabularModule, schema_of
from zoo.models.blocks import blocks

_ROWS = 256
_QUANTILES = np.linspace(0.02, 0.98, 15)
_CATEGORIES = 10
_STEADY = 0.8  # the least share of a curve's ups and downs that goes one way, for it to have a direction


@dataclass
class Effect:
    """The mean answer over some rows, with one column set to each of a few values in turn.

    Attributes:
        column: The column that is set.
        values: Those tried, as `Column` defines them: quantiles in order, or the most frequent categories.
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

    def __str__(self) -> str:
        low, high, travel = self.answers.argmin(), self.answers.argmax(), np.abs(np.diff(self.answers)).sum()
        if not travel:
            return "no effect on average over its usual values"
        if self.is_curve and abs(net := self.answers[-1] - self.answers[0]) >= _STEADY * travel:
            way = "rises" if net > 0 else "falls"
            ends = f"from {self._answer(0)} to {self._answer(-1)}"
            return f"{self.subject} {way} {ends} as it goes from {self.label(0)} to {self.label(-1)}"
        lowest, highest = (f"{self._place(int(at))} ({self._answer(int(at))})" for at in (low, high))
        among = f", of its {_CATEGORIES} most frequent values" * (len(self.column.categories) > _CATEGORIES)
        return f"{self.subject} is lowest {lowest} and highest {highest}{among}"

    def label(self, at: int) -> str:
        cell = wording.cell(self.column, float(self.values[at]))
        if isinstance(cell, int | float):
            # Years, or latitudes, differ only in their later digits.
            digits = 2 - int(np.floor(np.log10(np.ptp(self.values)))) if self.is_curve else 3
            return wording.number(round(cell, max(0, digits)))
        return "missing" if cell is None else cell

    def _answer(self, at: int) -> str:
        return (wording.percent if self.is_probability else wording.rounded)(self.answers[at])

    def _place(self, at: int) -> str:
        if np.isnan(self.values[at]):
            return "where it is missing"
        return f"for {wording.name(self.label(at))}" if self.column.categories else f"at {self.label(at)}"


def effect(model: TabularModule, values: Tensor, name: str) -> Effect:
    """That of the column `name`, over rows of `values` (rows, columns) that are in no order."""
    schema = schema_of(model)
    encoder, target = schema.encoder, schema.target
    at, column = next(each for each in enumerate(encoder.columns) if each[1].name == name)
    tried = _values_to_try(column, values[:, at].numpy())
    means = means_with(model, values[:_ROWS], [at], torch.from_numpy(tried)[:, None])
    curves = (means.numpy() if target.classes else target.decode(means)).mean(1, dtype=np.float64)
    if not target.classes:
        return Effect(column, tried, curves[:, 0], wording.name(target.name), False)
    if (shown := watched_class(target)) is None:
        shown = int(np.ptp(curves, axis=0).argmax())
    return Effect(column, tried, curves[:, shown], f"P({wording.name(target.classes[shown])})", True)


def means_with(model: TabularModule, values: Tensor, columns: list[int], settings: Tensor) -> Tensor:
    """The model's means (settings, rows, outputs) for `values`, with `columns` set to each of `settings` in turn."""
    encoder, pieces = schema_of(model).encoder, []
    for some in blocks(settings, len(values) * encoder.n_features):
        rows = values.repeat(len(some), 1, 1)
        rows[:, :, columns] = some[:, None].to(rows)
        pieces.append(model.task.mean(model.outputs_for(encoder.expand(rows.flatten(0, 1)))))
    return torch.cat(pieces).reshape(len(settings), len(values), -1)


def _values_to_try(column: Column, seen: NDArray[np.float64]) -> NDArray[np.float64]:
    if not column.scaling:
        codes = [*range(min(len(column.categories), _CATEGORIES))] or [column.minimum]
        return np.array(codes + [np.nan] * column.flag_missing, float)
    seen = seen[np.isfinite(seen)]
    usual = np.unique(np.quantile(seen, _QUANTILES, method="nearest")) if len(seen) else seen
    return usual if len(usual) > 1 else np.array([column.minimum, column.maximum])
