"""Permutation importances, measured on real rows or, where there are none, on made-up ones."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zoo.datamodules import Encoder, sampled
from zoo.models.base import TabularModule, schema_of
from zoo.models.numerics.blocks import LARGE_SAMPLE, SMALL_SAMPLE


def shuffled_shares(model: TabularModule, sample: Tensor | None = None) -> dict[str, float]:
    """Each input column's share of the absolute change in the predictions, when one column at a time is shuffled.

    It needs no labels. `sample` holds encoded rows; without it, rows are made up.
    """
    encoder = schema_of(model).encoder
    count, owners = _sample_size(encoder), encoder.owners
    if sample is None:
        sample = encoder.expand(made_up_values(encoder, count))
    x = sample[torch.arange(count) % len(sample)]  # few rows are repeated, so that each meets several others
    shuffled = x[torch.from_numpy(np.random.default_rng(1).permutation(count))]

    varies = schema_of(model).target.scale > 0  # a constant target is predicted whatever the outputs are

    def answers(features: Tensor) -> Tensor:
        return model.task.mean(model.outputs_for(features)) * varies

    usual, changes = answers(x), dict.fromkeys(encoder.input_names, 0.0)
    for name, at in encoder.places.items():
        changes[name] = float((answers(torch.where(owners == at, shuffled, x)) - usual).abs().sum())
    total = sum(changes.values()) or 1.0
    return {name: change / total for name, change in changes.items()}


def sampled_positions(
    encoder: Encoder, n_rows: int, weight: NDArray[np.float64] | None = None
) -> NDArray[np.int64]:
    """The positions of a sample of the rows, of the size that `shuffled_shares` uses."""
    return sampled(n_rows, _sample_size(encoder), weight)


def _sample_size(encoder: Encoder) -> int:
    """Fewer rows on a wide table, where each is predicted once for each column."""
    return min(SMALL_SAMPLE, max(128, LARGE_SAMPLE // len(encoder.places)))


def made_up_values(encoder: Encoder, count: int) -> Tensor:
    """Values (count, columns), drawn independently. A column that had missing cells in training gets a tenth."""
    rng = np.random.default_rng(0)
    values = np.empty((count, len(encoder.columns)))
    for at, column in enumerate(encoder.columns):
        values[:, at] = column.made_up(rng, count)
        if column.flag_missing:
            values[rng.random(count) < 0.1, at] = np.nan
    return torch.from_numpy(values)
