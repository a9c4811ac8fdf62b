"""Choosing the gate of one node of an omnivariate tree, and what it is worth on held-out rows."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from zoo.models.gradient_free import sum_by
from zoo.models.omnivariate.f_test import combined_f
from zoo.models.omnivariate.splitters import SPLITTERS, Gates, Kind

Rule = Literal["accuracy", "test"]
RULES: tuple[Rule, ...] = ("accuracy", "test")

ALPHA = 0.05
LEAST_GROUP_FOR_TEST = 50
_PRIOR_ROWS = 4.0
_LEAST_SHARE_OF_GAIN = 0.1


class Choice(NamedTuple):
    """One gate, the rule that chose its kind, and the nats that it gains on the rows given.

    `held_out` (2, classes) is the weight of each class that went left and right in the folds that did not see it.
    """

    gate: Gates
    kind: Kind
    rule: Rule
    gain: float
    held_out: Tensor


def choose_gate(x: Tensor, y: Tensor, weight: Tensor, kinds: Sequence[Kind], selection: Rule) -> Choice:
    """Part the classes into two groups, and cross-validate each of `kinds`, the simplest first, on the groups."""
    # Uneven weights hold less evidence than their sum suggests: scale them to Kish's effective number of rows.
    weight = weight / weight.max()
    weight = weight * weight.sum() / weight.square().sum()
    labels = y
    present, y = y.unique(return_inverse=True)
    right = group_classes(x, y, weight)[y]
    tested = selection == "test" and min(int(right.sum()), int((~right).sum())) >= LEAST_GROUP_FOR_TEST
    repeats, n_folds = (5, 2) if tested else (1, 3)
    held_out = torch.cat([_folds(right, n_folds) for _ in range(repeats)]) * weight
    # The last fit sees every row.
    weights = torch.cat([weight - held_out, weight[None]])
    fits, errors, gains, counts, doubts = [], [], [], [], []
    for kind in kinds:
        fits.append(SPLITTERS[kind](x, right, weights))
        went_right, finally_right = fits[-1].go_right(x).split([len(held_out), 1])
        # The folds stand in for the final gate only as far as they route alike. Each row that they route otherwise
        # is a coin flip in their score, so this is about its standard error, in rows and in nats.
        doubts.append(float((held_out * (went_right != finally_right)).sum() / repeats) ** 0.5)
        errors.append((held_out * (went_right != right)).sum(1))
        reaching = (torch.stack([~went_right, went_right]) * held_out).sum(1) / repeats
        counts.append(reaching.new_zeros(2, int(present[-1]) + 1).index_add(1, labels, reaching))
        gains.append(float(split_gain(counts[-1][:, present])) - doubts[-1])
        if not errors[-1].any():
            break
    # Where one group is rare, a gate that sends every row one way is accurate, and useless.
    useful = [
        at for at, gain in enumerate(gains) if gain >= min(max(gains), _LEAST_SHARE_OF_GAIN * max(gains))
    ]
    chosen = min(useful, key=lambda at: float(errors[at].sum()) / repeats + doubts[at])
    if tested:
        gaps = (torch.stack(errors) - errors[chosen]) / held_out.sum(1)
        _, p_values = combined_f(gaps.view(-1, 5, 2).cpu().numpy())
        chosen = next(at for at in useful if p_values[at] >= ALPHA)
    gate = Gates(*(each[-1:] for each in fits[chosen]))
    return Choice(gate, kinds[chosen], "test" if tested else "accuracy", gains[chosen], counts[chosen])


def group_classes(x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    """For each class, whether it goes right: 2-means on the centroids, weighted by mass.

    It starts from a cut at half the mass along their principal axis, which stands if the centroids coincide.
    """
    mass = sum_by(y, weight, int(y.max()) + 1)
    if len(mass) == 2:
        return torch.arange(2, device=y.device) == 1
    centroids = x.new_zeros(len(mass), x.shape[1]).index_add(0, y, x * weight[:, None]) / mass[:, None]
    centroids -= mass @ centroids / mass.sum()
    axis = torch.linalg.svd((centroids * mass.sqrt()[:, None]).cpu(), full_matrices=False).Vh[0].to(x)
    order = (centroids @ axis).argsort()
    right: Tensor = order.argsort() > (mass[order].cumsum(0)[:-1] - mass.sum() / 2).abs().argmin()
    for _ in range(len(mass)):
        members = torch.stack([~right, right]) * mass
        nearer = torch.cdist(centroids, members @ centroids / members.sum(1, keepdim=True)).argmin(1) == 1
        if nearer.equal(right) or nearer.all() or not nearer.any():
            break
        right = nearer
    return right


def split_gain(counts: Tensor) -> Tensor:
    """The nats by which two leaves code the labels better than one, for class counts (..., 2, classes).

    Each leaf pays for its own class shares, through their marginal likelihood under a Dirichlet prior that
    is centred on the shares of both together.
    """
    together = counts.sum(-2, keepdim=True)
    prior = (together / together.sum(-1, keepdim=True)).clamp_min(1e-12) * _PRIOR_ROWS

    def evidence(seen: Tensor) -> Tensor:
        total = prior.sum(-1)
        return (
            ((seen + prior).lgamma() - prior.lgamma()).sum(-1)
            + total.lgamma()
            - (seen.sum(-1) + total).lgamma()
        )

    return evidence(counts).sum(-1) - evidence(together)[..., 0]


def _folds(right: Tensor, n_folds: int) -> Tensor:
    """(folds, rows): which rows each fold holds out, at random within each group."""
    order = (torch.rand(len(right)).to(right.device) + 2 * right).argsort()
    return order.argsort() % n_folds == torch.arange(n_folds, device=right.device)[:, None]
