"""Ever smaller versions of the ensemble, each with what it costs out of fold."""

from collections.abc import Iterator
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
    """`networks` still have weights for all inputs, which are zero for those that are not to stay."""

    networks: Networks
    stays: Tensor
    cost: float


def thinned_versions(networks: Networks, inputs: Inputs, rows: OutOfFold) -> Iterator[Thinned]:
    """Without the derived features that do harm, then without ever more weak units and inputs, then the base rate."""
    stays, groups = torch.ones_like(inputs.source, dtype=torch.bool), inputs.group[inputs.source]
    of_inputs, _ = networks.strengths(inputs.spread[:, 0])
    strongest_first = _order(of_inputs.new_zeros(len(inputs.derived)).index_add_(0, groups, of_inputs))
    tried = strongest_first[inputs.derived[strongest_first]][:_MOST_GROUPS_TRIED]
    scores, *without = rows.scores(inputs, networks, *(_reading(networks, groups != each) for each in tried))
    for group in [group for group, each in zip(tried, without, strict=True) if rows.cost(scores, each) < 0]:
        fewer = stays & (groups != group)
        after = rows.scores(inputs, _reading(networks, fewer))[0]
        if fewer.any() and (cost := rows.cost(scores, after)) < 0:
            yield Thinned(_reading(networks, fewer), fewer, cost)
            stays, scores = fewer, after

    of_inputs, of_units = _reading(networks, stays).strengths(inputs.spread[:, 0])
    ranks, units = _order(of_inputs).argsort(), _order(of_units)
    sizes = [(_needed(of_inputs, share), _needed(of_units, share)) for share in _SHARES] + [(1, 1)]
    smaller = [
        _reading(networks, stays & (ranks < count)).of_units(units[..., :width]) for count, width in sizes
    ]
    smaller[-1] = smaller[-1].times(0.0)
    for version, (count, _), after in zip(smaller, sizes, rows.scores(inputs, *smaller), strict=True):
        yield Thinned(version, ranks < count, rows.cost(scores, after))
        scores = after


def _reading(networks: Networks, stays: Tensor) -> Networks:
    return networks._replace(first=networks.first * stays)


def _order(strengths: Tensor) -> Tensor:
    return strengths.argsort(descending=True, stable=True)


def _needed(strengths: Tensor, share: float) -> int:
    """How many along the last dimension must stay, so that nowhere more than `share` of the strength is lost."""
    weakest = strengths.sort().values.cumsum(-1)
    return max(1, int((weakest > share * weakest[..., -1:]).sum(-1).max()))
