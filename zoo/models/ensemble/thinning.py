"""Ever smaller versions of the ensemble, each with what it costs out of fold."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.models.ensemble.folds import OutOfFold
from zoo.models.ensemble.inputs import Inputs
from zoo.models.ensemble.networks import Networks

# The shares of the summed strength that the weakest units and inputs may take with them.
_SHARES = 1e-4, 1e-3, 1e-2, 0.1
_MOST_GROUPS_TRIED = 8


class Thinned(NamedTuple):
    """The `parts` still have weights for all inputs, which are zero for those that are not to stay."""

    parts: Sequence[Networks]
    stays: Tensor
    cost: float


def thinned_versions(parts: Sequence[Networks], inputs: Inputs, rows: OutOfFold) -> Iterator[Thinned]:
    """The sum of `parts`, then without the derived features that do harm, then without ever more weak units and inputs.

    The first version costs nothing, and the last is the base rate.
    """

    def scores_of(*versions: Sequence[Networks]) -> list[Tensor]:
        scores = rows.scores(inputs, *chain(*versions))
        return [each.sum(0) for each in scores.split([*map(len, versions)])]

    stays, groups = torch.ones_like(inputs.source, dtype=torch.bool), inputs.group[inputs.source]
    yield Thinned(parts, stays, 0.0)
    of_inputs, _ = _strengths(parts, inputs)
    strongest_first = _order(of_inputs.new_zeros(len(inputs.derived)).index_add_(0, groups, of_inputs))
    tried = strongest_first[inputs.derived[strongest_first]][:_MOST_GROUPS_TRIED]
    scores, *without = scores_of(parts, *(_reading(parts, groups != each) for each in tried))
    for group in [group for group, each in zip(tried, without, strict=True) if rows.cost(scores, each) < 0]:
        fewer = stays & (groups != group)
        (after,) = scores_of(_reading(parts, fewer))
        if fewer.any() and (cost := rows.cost(scores, after)) < 0:
            yield Thinned(_reading(parts, fewer), fewer, cost)
            stays, scores = fewer, after

    of_inputs, of_units = _strengths(_reading(parts, stays), inputs)
    ranks = _order(of_inputs).argsort()
    staying = [ranks < _needed(of_inputs, share) for share in _SHARES]
    smaller = [
        [
            part.of_units(_order(units)[..., : _needed(units, share)])
            for part, units in zip(_reading(parts, stays & fewer), of_units, strict=True)
        ]
        for share, fewer in zip(_SHARES, staying, strict=True)
    ]
    staying.append(ranks < 1)
    smaller.append([parts[-1].of_units(_order(of_units[-1])[..., :1]).times(0.0)])
    for version, fewer, after in zip(smaller, staying, scores_of(*smaller), strict=True):
        yield Thinned(version, fewer, rows.cost(scores, after))
        scores = after


def _strengths(parts: Sequence[Networks], inputs: Inputs) -> tuple[Tensor, Sequence[Tensor]]:
    """Of the inputs over all parts, and of each part's units."""
    of_inputs, of_units = zip(*(part.strengths(inputs.spread[:, 0]) for part in parts), strict=True)
    return torch.stack(of_inputs).sum(0), of_units


def _reading(parts: Sequence[Networks], stays: Tensor) -> list[Networks]:
    return [part._replace(first=part.first * stays) for part in parts]


def _order(strengths: Tensor) -> Tensor:
    return strengths.argsort(descending=True, stable=True)


def _needed(strengths: Tensor, share: float) -> int:
    """How many along the last dimension must stay, so that nowhere more than `share` of the strength is lost."""
    weakest = strengths.sort().values.cumsum(-1)
    return max(1, int((weakest > share * weakest[..., -1:]).sum(-1).max()))
