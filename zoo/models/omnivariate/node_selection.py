"""Choosing the gate of one node of an omnivariate tree, and measuring its gain on held-out rows.

A gate has two sides, so the classes are first parted into two groups. Each kind of gate is then cross-validated on
telling the groups apart. The folds' gates only stand in for the final one, which is fitted to all rows: each row that
they route differently counts as a coin flip in their score. The standard error that follows is held against the kind,
which favours the kinds whose fits are stable.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from zoo.models.gradient_free import sum_by
from zoo.models.numerics.precision import TINY
from zoo.models.objectives.task import ALPHA
from zoo.models.omnivariate.f_test import combined_f
from zoo.models.omnivariate.splitters import SPLITTERS, Gates, Kind

Rule = Literal["accuracy", "test"]
RULES: tuple[Rule, ...] = ("accuracy", "test")

_LEAST_GROUP_FOR_TEST = 50  # rows; each of the F test's fits sees only half of them
_LEAST_SHARE_OF_GAIN = 0.1  # of the best kind's; with a rare class, a gate can be accurate and gain nothing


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
    """The best gate for these rows among `kinds`, which come simplest first."""
    # Uneven weights hold less evidence than their sum suggests: scale them to Kish's effective number of rows.
    weight = weight / weight.max()
    weight = weight * weight.sum() / weight.square().sum()
    labels = y
    present, y = y.unique(return_inverse=True)
    right = group_classes(x, y, weight)[y]
    tested = selection == "test" and min(int(right.sum()), int((~right).sum())) >= _LEAST_GROUP_FOR_TEST
    repeats, n_folds = (5, 2) if tested else (1, 3)
    held_out = torch.cat([_folds(right, n_folds) for _ in range(repeats)]) * weight
    weights = torch.cat([weight - held_out, weight[None]])
    fits, errors, gains, counts, margins = [], [], [], [], []
    for kind in kinds:
        fits.append(SPLITTERS[kind](x, right, weights))
        went_right, finally_right = fits[-1].go_right(x).split([len(held_out), 1])
        margins.append(float((held_out * (went_right != finally_right)).sum() / repeats) ** 0.5)
        errors.append((held_out * (went_right != right)).sum(1))
        reaching = (torch.stack([~went_right, went_right]) * held_out).sum(1) / repeats
        counts.append(reaching.new_zeros(2, int(present[-1]) + 1).index_add(1, labels, reaching))
        gains.append(float(split_gain(counts[-1][:, present])) - margins[-1])
        if not errors[-1].any():
            break
    least_gain = min(max(gains), _LEAST_SHARE_OF_GAIN * max(gains))
    useful = [at for at, gain in enumerate(gains) if gain >= least_gain]
    chosen = min(useful, key=lambda at: float(errors[at].sum()) / repeats + margins[at])
    if tested:
        gaps = (torch.stack(errors) - errors[chosen]) / held_out.sum(1)
        _, p_values = combined_f(gaps.view(-1, 5, 2).cpu().numpy())
        chosen = next(at for at in useful if p_values[at] >= ALPHA)
    gate = Gates(*(each[-1:] for each in fits[chosen]))
    return Choice(gate, kinds[chosen], "test" if tested else "accuracy", gains[chosen], counts[chosen])


def group_classes(x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    """For each class, whether it goes right: k-means with k = 2 on the classes' centroids, weighted by their mass.

    It starts from a cut at half the mass along their first principal axis, and keeps that if the centroids coincide.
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
    """The log Bayes factor, in nats, of two leaves against one, for class counts (..., 2, classes).

    A leaf's class shares have a Dirichlet prior of one row, with the shares of both leaves together. The marginal
    likelihood charges each leaf for its own shares, so a split of pure noise gains less than zero.
    """
    together = counts.sum(-2, keepdim=True)
    prior = (together / together.sum(-1, keepdim=True)).clamp_min(TINY)

    def log_beta(alpha: Tensor) -> Tensor:
        return alpha.lgamma().sum(-1) - alpha.sum(-1).lgamma()

    return log_beta(counts + prior).sum(-1) - (log_beta(together + prior) + log_beta(prior))[..., 0]


def _folds(right: Tensor, n_folds: int) -> Tensor:
    """(folds, rows): which rows each fold holds out. The folds are random, and stratified by group."""
    order = (torch.rand(len(right)).to(right.device) + 2 * right).argsort()
    return order.argsort() % n_folds == torch.arange(n_folds, device=right.device)[:, None]
