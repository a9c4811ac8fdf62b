"""Any model's contributions, as Shapley values estimated from sampled orders (Štrumbelj and Kononenko 2014).

A *walk* turns a background row into the row a column at a time, and a column gets what its step changed. Each row
takes the same few walks, each from another background row and in another order, forwards and backwards. So few
starting rows represent the background poorly. As a control variate, the same walks are also taken to the other
background rows, and their mean result is subtracted.
"""

import math
from itertools import cycle, islice, permutations

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from zoo.inspection.explanations.attribution import Attribution
from zoo.models.base import TabularModule
from zoo.models.numerics.blocks import block_slices

_ORDERS = 24  # with their reverses, these hold every order of up to `_EXACT_COLUMNS` columns equally often
_EXACT_COLUMNS = 4


class SampledShapley(Attribution):
    def __init__(self, model: TabularModule, background: Tensor) -> None:
        super().__init__(model, background)
        answers = self.answers(self.background_outputs)
        # So that a small background has a start for each order.
        repeats = math.ceil(_ORDERS / len(background))
        order = _representative_first(background, answers.float()).repeat(repeats)
        groups = [order[at::_ORDERS] for at in range(_ORDERS)]
        self._starts, self._turns = order[:_ORDERS].tolist(), _turns(len(self.schema.encoder.columns))
        # A start's weight is the share of background rows in its group, so that its answer cancels in the offsets.
        self._weights = [len(group) / len(order) for group in groups]
        self._offsets = torch.zeros(model.n_outputs, self._turns.shape[1], dtype=torch.float64)
        for group, start, turns in zip(groups, self._starts, self._turns, strict=True):
            for rows, own in ((group[1::2], turns), (group[2::2], turns.max() - turns)):
                if len(rows):
                    every_output = torch.arange(model.n_outputs).expand(len(rows), -1)
                    steps = self._walk(
                        background[rows], self.background_outputs[rows], every_output, start, own
                    )
                    self._offsets += steps.sum(0).T / len(order)

    def _estimate(self, x: Tensor, outputs: Tensor, asked: Tensor) -> Tensor:
        parts = -self._offsets[asked]
        for start, turns, weight in zip(self._starts, self._turns, self._weights, strict=True):
            for own in (turns, turns.max() - turns):
                parts += weight / 2 * self._walk(x, outputs, asked[:, None], start, own)[..., 0]
        return parts

    def _walk(self, x: Tensor, outputs: Tensor, asked: Tensor, start: int, turns: Tensor) -> Tensor:
        """What each column changes at its turn, (rows, columns, asked), for the `asked` (rows, asked) outputs."""
        stops, cells = torch.arange(1, len(turns)), x.shape[1] + self.model.n_outputs
        between = torch.empty(len(x), len(stops), asked.shape[1], dtype=torch.float64)
        # The stops are taken in runs, since one very wide row may not fit a block at all of its stops.
        for run in block_slices(len(stops), cells) if len(stops) else ():
            taken = turns[self.schema.encoder.owners] < stops[run, None]
            for rows in block_slices(len(x), len(taken) * cells):
                mixed = torch.where(taken, x[rows, None], self.background[start])
                found = self.answers(self.model.outputs_for(mixed.flatten(0, 1)))
                between[rows, run] = found.unflatten(0, mixed.shape[:2]).take_along_dim(asked[rows, None], 2)
        first = self.answers(self.background_outputs[start, None])[0, asked]
        last = self.answers(outputs).gather(1, asked)
        return between.diff(dim=1, prepend=first[:, None], append=last[:, None])[:, turns]


def _representative_first(rows: Tensor, answers: Tensor) -> Tensor:
    """An order that starts with representative rows, chosen greedily to minimise their energy distance to all."""
    scaled = [normalize((each - each.mean(0)).flatten(), dim=0).view_as(each) for each in (rows, answers)]
    traits = torch.cat(scaled, 1)  # the features and the answers count alike
    distances = torch.cdist(traits, traits)
    to_all, to_first, first = distances.mean(1), torch.zeros(len(rows)), []
    for count in range(1, min(_ORDERS, len(rows)) + 1):
        first.append(at := int((to_all - to_first / count).argmin()))
        to_first += distances[at]
        to_all[at] = torch.inf
    return torch.tensor([*first, *(at for at in range(len(rows)) if at not in first)])


def _turns(n_columns: int) -> Tensor:
    """When each column changes in each order, (orders, columns)."""
    if n_columns <= _EXACT_COLUMNS:
        one_way = (each for each in permutations(range(n_columns)) if each[0] <= each[-1])
        return torch.tensor([*islice(cycle(one_way), _ORDERS)]).argsort()
    rng = np.random.default_rng(0)
    return torch.from_numpy(np.stack([rng.permutation(n_columns) for _ in range(_ORDERS)]))
