"""Ever smaller versions of the ensemble, each with what it costs out of fold."""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.models.ensemble.folds import OutOfFold
from zoo.models.ensemble.networks import Networks
from zoo.models.inputs import Inputs

N_VERSIONS = 6
"""With the whole model and the base rate. They run from no loss to a clear one, and the out-of-fold rows choose."""


class Thinned(NamedTuple):
    """The `parts` still have weights for all inputs, which are zero for those that are not to stay."""

    parts: Sequence[Networks]
    stays: Tensor
    cost: float


def thinned_versions(parts: Sequence[Networks], inputs: Inputs, rows: OutOfFold) -> list[Thinned]:
    """The sum of `parts`, then versions with fewer and fewer of the weak units and inputs, and last the base rate.

    The last version before the base rate lacks a tenth of `Networks.strengths`, and each earlier one ten times less.
    Each member gives up its own weakest inputs, and an input goes once no member reads it. A ranking that the members
    shared would be feature selection on all rows, and would bias their out-of-fold loss downwards.
    """
    of_inputs, of_units = _strengths(parts, inputs)
    versions, staying = [parts], [torch.ones_like(inputs.source, dtype=torch.bool)]
    for share in (0.1**power for power in range(N_VERSIONS - 2, 0, -1)):
        reads = _order(of_inputs).argsort() < _needed(of_inputs, share)
        staying.append(reads.any(0))
        versions.append(
            [
                part._replace(first=part.first * reads[:, None]).of_units(
                    _order(units)[..., : int(_needed(units, share).max())]
                )
                for part, units in zip(parts, of_units, strict=True)
            ]
        )
    staying.append(_order(of_inputs.sum(0)).argsort() < 1)
    versions.append([parts[-1].of_units(_order(of_units[-1])[..., :1]).times(0.0)])
    scores = [each.sum(0) for each in rows.scores(inputs, *chain(*versions)).split([*map(len, versions)])]
    costs = [0.0, *(rows.cost(before, after) for before, after in pairwise(scores))]
    return [*map(Thinned, versions, staying, costs)]


def _strengths(parts: Sequence[Networks], inputs: Inputs) -> tuple[Tensor, Sequence[Tensor]]:
    """Of each member's inputs over all parts, and of each part's units."""
    of_inputs, of_units = zip(*(part.strengths(inputs.spread) for part in parts), strict=True)
    return torch.stack(of_inputs).sum(0), of_units


def _order(strengths: Tensor) -> Tensor:
    return strengths.argsort(descending=True, stable=True)


def _needed(strengths: Tensor, share: float) -> Tensor:
    """How many along the last dimension must stay, so that at most `share` of their strength is lost, (..., 1)."""
    weakest = strengths.sort().values.cumsum(-1)
    return (weakest > share * weakest[..., -1:]).sum(-1, keepdim=True).clamp_min(1)
