"""How much each of the user's columns matters to a model."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo.datamodules import DataReport, Encoder, as_raw, take
from zoo.models.base import TabularModule, schema_of

_SHUFFLED_ROWS = 1 << 16  # over all columns


def feature_importances(
    model: TabularModule, rows: Any = None, report: DataReport | None = None
) -> dict[str, float]:
    """Each input column's share of the change in the model's answers when one column at a time is shuffled.

    The shares add up to 1, unless the model ignores every column. They are in the columns' order.

    Args:
        model: Any of the zoo's models, trained.
        rows: Raw rows. Without them, rows are made up from each column's range and categories.
        report: Counts the sampled cells that are amiss. Without it, they raise one `DataWarning`.

    Example:
        >>> from zoo.estimators import GALRegressor
        >>> X = np.random.default_rng(0).normal(size=(200, 2))
        >>> feature_importances(GALRegressor(random_state=0).fit(X, X[:, 1]).module_, X)["x1"] > 0.9
        True
    """
    encoder, rng = schema_of(model).encoder, np.random.default_rng(0)
    count = min(2048, max(128, _SHUFFLED_ROWS // len(encoder.columns)))
    if rows is None:
        x = encoder.expand(made_up_values(encoder, count))
    elif len(rows := as_raw(rows)) < 2:
        raise ValueError(f"Shuffling a column takes at least 2 rows, not {len(rows)}.")
    else:
        sample = encoder.transform(take(rows, rng.permutation(len(rows))[:count]), report)
        x = sample[
            torch.arange(count) % len(sample)
        ]  # few rows are repeated, so that each meets several others
    shuffled = x[torch.from_numpy(rng.permutation(count))]
    owners = encoder.owners

    def answers(features: Tensor) -> Tensor:
        return model.task.mean(model.outputs_for(features))

    usual, changes = answers(x), dict.fromkeys(encoder.input_names, 0.0)
    for at, column in enumerate(encoder.columns):
        changes[column.name] = float((answers(torch.where(owners == at, shuffled, x)) - usual).abs().sum())
    total = sum(changes.values()) or 1.0
    return {name: change / total for name, change in changes.items()}


def made_up_values(encoder: Encoder, count: int) -> Tensor:
    """Values (count, columns), drawn for each column alone. Those that training saw missing sometimes are."""
    rng = np.random.default_rng(0)
    values = np.empty((count, len(encoder.columns)))
    for at, column in enumerate(encoder.columns):
        if column.scaling:
            values[:, at] = [column.scaling.invert(feature) for feature in rng.normal(size=count)]
            values[:, at] = values[:, at].clip(column.minimum, column.maximum)
        else:
            values[:, at] = rng.integers(len(column.categories), size=count) if column.categories else 0
        if column.flag_missing:
            values[rng.random(count) < 0.1, at] = np.nan
    return torch.from_numpy(values)


def typical_values(encoder: Encoder) -> Tensor:
    """Values (1, columns): the centre of each number, and the most frequent category."""
    centers = [column.scaling.center if column.scaling else column.minimum for column in encoder.columns]
    return torch.tensor([centers], dtype=torch.float64)
