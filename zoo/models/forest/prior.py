"""The prior on a forest's gates. No one prior suits every table, so the trees have different ones.

Some trees are held tighter than others. Every other tree is also *choosy*: it is pushed off the features that the
choosy trees hardly use, which wins on columns of noise and loses where many columns each say a little.
"""

import torch
from torch import Tensor

from zoo.models.bins import Bins
from zoo.models.products import exact_product
from zoo.models.trees.topology import Topology

_PRECISION = 2.0
_SPREAD_OVER_TREES = 6.0
_MOST_TIGHTENING = 30.0


def gate_precisions(topology: Topology, like: Tensor) -> Tensor:
    """(2, gates): each gate's precision, in the first line if its tree is choosy and else in the second."""
    roots = [path[0] // 2 if path else gate for gate, path in enumerate(topology.gate_paths)]
    trees, ranks = torch.tensor(roots, dtype=torch.long).unique(return_inverse=True)
    precisions = _PRECISION * _SPREAD_OVER_TREES ** ((2 * ranks + 1) / len(trees) - 1)
    return torch.stack([(1 - ranks % 2) * precisions, ranks % 2 * precisions]).to(like)


def gate_penalty(weight: Tensor, precisions: Tensor, bins: Bins) -> Tensor:
    """Minus the log prior of gates (gates, features + bins), summed over the trees."""
    choosy, plain = exact_product(precisions, weight.square())
    use = bins.by_feature(choosy)
    return ((use * _tightening(use.detach())).sum() + torch.sum(plain)) / 2


def _tightening(use: Tensor) -> Tensor:
    """1 for a feature that is used at least as much as those that carry the gates, and more for the others."""
    use = use + 1e-8
    carrying = use.square().sum() / use.sum()
    return (carrying / use).clamp(1.0, _MOST_TIGHTENING)
