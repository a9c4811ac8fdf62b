"""Any model's answer for a row, less that for a typical row, shared out among the columns."""

from itertools import permutations

import numpy as np
import torch
from torch import Tensor

from zoo.models.base import TabularModule, schema_of
from zoo.models.blocks import block_slices

_EXACT_COLUMNS = 4
_FEWEST_PAIRS, _MOST_PAIRS = 3, 32
_TOLERANCE = 0.05  # a row's summed standard errors, over its summed contributions


def shapley_values(model: TabularModule, x: Tensor, typical: Tensor, asked: Tensor) -> Tensor:
    """(rows, columns), for the mean of each encoded row's `asked` output.

    The typical row turns into the row a column at a time, and a column gets what its step changed, averaged over
    orders. Each runs forwards and backwards, which is exact for what two columns do together, and a row takes
    further orders until its averages are steady. The steps of any order add up to the whole difference.
    """
    encoder, rng = schema_of(model).encoder, np.random.default_rng(0)
    count, owners = len(encoder.columns), encoder.owners
    if count <= _EXACT_COLUMNS:
        orders = [np.array(each) for each in permutations(range(count)) if each[0] <= each[-1]]
    else:
        orders = [rng.permutation(count) for _ in range(_MOST_PAIRS)]
    means, squares = torch.zeros(2, len(x), count, dtype=torch.float64)
    rows = torch.arange(len(x))
    for n, order in enumerate(orders, 1):
        turns = torch.from_numpy(order).argsort()
        forwards, backwards = (
            _steps(model, x[rows], typical, asked[rows], each, owners) for each in (turns, count - 1 - turns)
        )
        gap = (forwards + backwards) / 2 - means[rows]
        means[rows] += gap / n
        squares[rows] += gap**2 * (n - 1) / n
        if count > _EXACT_COLUMNS and n >= _FEWEST_PAIRS:
            errors = (squares[rows] / (n * (n - 1))).sqrt()
            if not len(rows := rows[errors.sum(1) > _TOLERANCE * means[rows].abs().sum(1)]):
                break
    differs = torch.zeros(means.shape).index_add_(1, owners, (x != typical).float()) > 0
    return torch.where(differs, means, 0)  # equal rows may differ by rounding


def _steps(
    model: TabularModule, x: Tensor, typical: Tensor, asked: Tensor, turns: Tensor, owners: Tensor
) -> Tensor:
    """What each column changes at its turn, (rows, columns)."""
    stops, cells = torch.arange(len(turns) + 1), x.shape[1] + model.n_outputs
    answers = torch.empty(len(x), len(stops), dtype=torch.float64)
    for run in block_slices(len(stops), cells):  # one very wide row may not fit a block
        taken = turns[owners] < stops[run, None]
        for rows in block_slices(len(x), len(taken) * cells):
            mixed = torch.where(taken, x[rows, None], typical)
            outputs = model.outputs_for(mixed.flatten(0, 1)).reshape(*mixed.shape[:2], -1)
            answers[rows, run] = model.task.mean(outputs[torch.arange(len(mixed)), :, asked[rows]])
    return answers.diff()[:, turns]
