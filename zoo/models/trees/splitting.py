"""What a split of each leaf would buy: fit a gate and two children into the frozen tree, and charge for luck."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from zoo.models.trees.frozen import OPTIMISM_SHARE, FrozenTree, Sample
from zoo.models.trees.starting_cuts import starting_stumps

_NEWTON_STEPS = 5
_LEAST_BLAME = 3.0  # nats of loss, under which a leaf is not searched
_LEAST_ROWS = 400
_LEAVES_AT_ONCE = 16
# The nats that the search finds in pure noise: in all, and for each class that lies on both sides of the cut.
_CUT_LUCK, _GROUPING_LUCK = 4.0, 2.5


class Splits(NamedTuple):
    """One split for each of n leaves: `gates` (n, features + 1), the bias last, and `children` (n, 2, n_outputs)."""

    leaves: Tensor
    gains: Tensor
    gates: Tensor
    children: Tensor

    def ranked(self) -> "Splits":
        """The largest gain first, and without those whose fit broke down."""
        order = self.gains.argsort(descending=True)
        order = order[self.gains[order].isfinite()]
        return Splits(*(each[order] for each in self))


@dataclass(frozen=True)
class Stumps:
    """Several tries at a split for each leaf. A row's answer is `rest` plus `arrival` times the stump's.

    Attributes:
        rest, arrival: (leaves, 1, rows)
        gates: (leaves, tries, dimensions + 1)
        children: The left and the right means, (2, leaves, tries, n_outputs).
    """

    sample: Sample
    rest: Tensor
    arrival: Tensor
    gates: Tensor
    children: Tensor

    def improved(self) -> "Stumps":
        """After a Newton step for the gates and an EM step for the children."""
        sample = self.sample
        _, right, contrast, answers = self._evaluate()
        gradient, curvature = sample.gate_derivatives(answers, right, contrast)
        precision = sample.precision(self.gates)
        pull = gradient @ sample.x - precision * self.gates
        step = torch.cholesky_solve(pull[..., None], sample.hessian_root(curvature, precision))[..., 0]
        sides = torch.stack([1 - right, right]) * (sample.weight * self.arrival)
        pull = (sides * sample.likelihood.slope(answers, sample.y)) @ sample.columns
        children = sample.likelihood.improve(self.children, pull, sides.sum(-1, keepdim=True))
        return replace(self, gates=self.gates + step, children=children)

    def fit_and_luck(self) -> tuple[Tensor, Tensor, Tensor]:
        """The log-likelihood, the gate's optimism and the children's, each (leaves, tries)."""
        sample = self.sample
        logits, right, contrast, answers = self._evaluate()
        return (
            sample.log_likelihood(answers),
            sample.gate_optimism(answers, logits, contrast, sample.precision(self.gates)),
            sample.leaf_optimism(answers, torch.stack([1 - right, right]) * self.arrival, self.children).sum(
                0
            ),
        )

    def _evaluate(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        logits = self.gates @ self.sample.x.mT
        right = logits.sigmoid()
        if_left, if_right = self.arrival * self.sample.answers(self.children)
        return logits, right, if_right - if_left, self.rest + if_left.lerp(if_right, right)


def best_splits(tree: FrozenTree, leaves: list[int]) -> Splits | None:
    """The best split found for each of `leaves` that has something left to explain, the largest gain first."""
    sample = tree.sample
    surprise = -sample.likelihood.log(tree.answers, sample.y)
    chosen = torch.tensor(leaves, device=surprise.device)
    chosen = chosen[(tree.arrival @ (sample.weight * surprise)[0])[chosen] > _LEAST_BLAME]
    if not len(chosen):
        return None
    # The rows that the tree gets wrong say most about where a cut belongs.
    importance = sample.weight * (0.3 + surprise).clamp_max(3)
    parts = chosen.split(_LEAVES_AT_ONCE)
    most_reaching = max(int((tree.arrival[part] > 0.01).sum(1).max()) for part in parts)
    n_rows = min(max(_LEAST_ROWS, 2 * int(tree.arrival.sum(1)[chosen].mean())), 1 + most_reaching)
    doubt = sample.doubt(sample.log_likelihood(tree.answers))
    found = [
        _search(tree, part, *draw_rows(tree.arrival[part] * importance, n_rows), doubt) for part in parts
    ]
    gains, gates, children = map(torch.cat, zip(*found, strict=True))
    splits = Splits(chosen, gains, gates, children).ranked()
    chosen, gains, gates, children = splits._replace(gains=splits.gains - _overlap(tree, splits)).ranked()
    if tree.basis is not None:
        gates = torch.cat([gates[:, :-1] @ tree.basis.T, gates[:, -1:]], 1)
    return Splits(chosen, gains, gates, sample.likelihood.leaf_values(children))


def draw_rows(importance: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Priority sampling: `count` rows for each leaf, and the factors that keep sums over them unbiased."""
    priority, rows = (importance / (1 - torch.rand_like(importance))).topk(
        min(count + 1, importance.shape[1])
    )
    first_left_out = pad(priority, (0, 1))[:, min(count, importance.shape[1]), None]
    rows = rows[:, :count]
    return rows, (first_left_out / importance.gather(1, rows)).nan_to_num(1).clamp_min(1)


def _search(
    tree: FrozenTree, leaves: Tensor, rows: Tensor, boost: Tensor, doubt: float
) -> tuple[Tensor, ...]:
    """The gain, the gate and the children's means of each leaf's best stump."""
    arrival, before = tree.arrival[leaves[:, None], rows][:, None], tree.answers[0, rows][:, None]
    sample, means = tree.sample.pick(rows, boost), tree.means[leaves, None]
    mass, own = sample.weight * arrival, sample.answers(means)
    centre = pad((mass @ sample.x / mass.sum(-1, keepdim=True))[..., :-1], (0, 1))
    sample = replace(sample, x=sample.x - centre)

    starts = starting_stumps(replace(sample, weight=mass), tree.predictions[rows], means)
    stumps = Stumps(sample, before - arrival * own, arrival, *starts)
    for _ in range(_NEWTON_STEPS):
        stumps = stumps.improved()

    fit, gate_luck, children_luck = stumps.fit_and_luck()
    leaf_luck = children_luck - sample.leaf_optimism(before, arrival, means)
    # The stump was the best of many cuts and groupings of the classes. That matters where there is nothing to find.
    search_luck = doubt * (gate_luck + _CUT_LUCK) + doubt**4 * _GROUPING_LUCK * leaf_luck.clamp_min(0)
    gains = fit - sample.log_likelihood(before) - OPTIMISM_SHARE * gate_luck - leaf_luck - search_luck
    gains, best = gains.where(gains.isfinite(), -torch.inf).max(1)
    leaf = torch.arange(len(best))
    gates = stumps.gates[leaf, best]
    gates[:, -1] -= (gates * centre[:, 0]).sum(1)
    return gains, gates, stumps.children[:, leaf, best].transpose(0, 1)


def _overlap(tree: FrozenTree, splits: Splits) -> Tensor:
    """How much of each split's gain the splits before it have already taken: soft leaves share their rows."""
    sample, so_far, overlaps = tree.sample, tree.answers, []
    before = sample.log_likelihood(tree.answers)
    for leaves, _, gates, children in zip(*(each.split(_LEAVES_AT_ONCE) for each in splits), strict=True):
        if_left, if_right = sample.answers(children.transpose(0, 1) - tree.means[leaves])
        change = tree.arrival[leaves] * if_left.lerp(if_right, (gates @ sample.x.T).sigmoid())
        in_turn = torch.cat([so_far, change]).cumsum(0)
        overlaps.append(
            sample.log_likelihood(tree.answers + change) - before - sample.log_likelihood(in_turn).diff()
        )
        so_far = in_turn[-1:]
    return torch.cat(overlaps).clamp_min(0)
