"""What splitting a soft tree's leaves would buy, and what cutting its subtrees would cost.

For each leaf that has loss left, rows are drawn by importance sampling, which favours those that the tree gets wrong.
Many hard cuts through them are screened. The best two are refined, by Newton steps for the gate and EM steps for its
children (`newton`). The gain of a split is then an estimate of its rise in log-likelihood on new rows:

    gain = rise on the training rows − s O − C − D (O + a) − overlap − sampling optimism

- O is the gate's optimism: how much better it fits the training rows than it would new ones. C is that of the two
  children, less the parent's. The share s is under 1, because a split gains more once the gates above it can adapt.
- Picking the best of many cuts adds more optimism, which is taken to be O + a. That matters most on noise, so it is
  weighted by D = (the tree's loss / a single leaf's loss)², which is near 1 on random labels.
- The overlap is the part of the rise that better splits, which share rows with this one, have already taken.
- The sampling optimism is how much more the drawn rows gain than all rows do.

A cut costs the log-likelihood that it loses, less the optimism of the gates and leaves that go. Cuts are priced again
after each set of free ones, so two parts that do the same job are not both dropped.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from zoo.callbacks import Probe
from zoo.models.numerics.blocks import block_slices, blocks
from zoo.models.numerics.precision import CERTAIN_LOGIT, NEGLIGIBLE, at_least_float32
from zoo.models.soft_tree.curvature import Coordinates
from zoo.models.soft_tree.newton import Sample, Stumps, starting_stumps
from zoo.models.trees.gated import GatedTree
from zoo.models.trees.routing import Router
from zoo.models.trees.search import Cut, LeafSearch, Splits, Twins, draw_rows
from zoo.models.trees.topology import ROOT, Topology

_OPTIMISM_SHARE, _CUT_OPTIMISM = 0.7, 4.0  # s and a
_NEWTON_STEPS = 5  # training refines the gate further
_CUTS = 512  # screened for each leaf, and so the fewest rows that are drawn for it
# With fewer, what looks like a gain on a sample of the table is mostly chance.
_SAMPLED_ROWS_PER_LEAF = 16


class TreeSearch(LeafSearch[GatedTree]):
    """A frozen soft tree, whose gates' prior counts `prior_weight` times.

    Attributes:
        logits, path_prob, means: (gates, rows), (leaves, rows) and (leaves, n_outputs).
        predictions, predicted: The whole tree's means (rows, n_outputs), and those of the true class (1, rows).
    """

    def __init__(self, tree: GatedTree, probe: Probe, prior_weight: float) -> None:
        super().__init__(tree, probe)
        self.logits = at_least_float32(tree.gate_logits(self.x))
        self.path_prob = tree.router.forward(self.logits)
        self.means = self.task.leaf_means(tree.leaf_tensors[0])
        self.predictions = self.path_prob.T @ self.means
        x, regression = self.x.to(self.logits), tree.n_outputs == 1
        self.y = self.y.to(x) if regression else self.y
        self.measure_noise(self.task.losses(self.task.from_mean(self.predictions), self.y))
        columns = x.new_ones(len(x), 1) if regression else self.task.targets(self.y).to(x)
        # With no prior at all, a gate that parts its rows would have no optimum.
        prior = max(tree.prior_strength, NEGLIGIBLE) * prior_weight
        coordinates = Coordinates(x)
        x, squares = pad(x, (0, 1), value=1), coordinates.turn(x).square_()
        rows = x, squares, self.y[None], self.weight[None], columns
        self.sample = Sample(self.task, coordinates, *rows, prior, probe.n_sampled / probe.n_rows)
        self.predicted = (self.predictions * columns).sum(1)[None]

    def room(self, priced: bool) -> int:
        if priced and self.probe.n_sampled < self.probe.n_rows:
            return self.probe.n_sampled // _SAMPLED_ROWS_PER_LEAF - self.model.n_leaves
        return self.model.n_leaves

    def fit_splits(self, leaves: Tensor) -> Splits | None:
        sample, path_prob = self.sample, self.path_prob
        losses = -self.task.log_likelihood(self.predicted, sample.y)
        leaves = leaves[(path_prob @ (sample.weight * losses)[0])[leaves] > 1]  # a split costs about a nat
        if not len(leaves):
            return None
        # The rows that the tree gets wrong say most about where a cut belongs.
        importance = sample.weight * (losses + losses.mean())
        most_reaching = max(
            int((path_prob[some] > NEGLIGIBLE).sum(1).max()) for some in blocks(leaves, len(self.y))
        )
        n_rows = min(max(_CUTS, 2 * int(path_prob.sum(1)[leaves].mean())), 1 + most_reaching)
        unexplained = sample.unexplained_share(sample.log_likelihood(self.predicted))
        found = [
            self._best_stumps(some, *draw_rows(path_prob[some] * importance, n_rows), unexplained)
            for some in blocks(leaves, max(n_rows * _CUTS, n_rows * sample.squares.shape[1], len(self.y)))
        ]
        gains, *stumps = map(torch.cat, zip(*found, strict=True))
        leaves, gains, (rises, gates, children) = Splits(leaves, gains, tuple(stumps)).ranked()
        if not len(leaves):
            return None
        alone, in_turn = self._rises(leaves, gates, children)
        # Where training sees more rows than the search, it mends a split that suits only the drawn ones.
        of_sampling = (rises - alone).clamp_min(0) * sample.coverage
        gains = gains - of_sampling - (alone - in_turn).clamp_min(0)
        return Splits(leaves, gains, (gates[:, :-1], gates[:, -1:], self.task.leaf_values(children)))

    def _best_stumps(
        self, leaves: Tensor, rows: Tensor, boost: Tensor, unexplained: float
    ) -> tuple[Tensor, ...]:
        """The gain, the rise in log-likelihood, the gate and the children's means of each leaf's best stump."""
        path_prob, before = self.path_prob[leaves[:, None], rows][:, None], self.predicted[0, rows][:, None]
        sample, means = self.sample.pick(rows, boost), self.means[leaves, None]
        mass, own = sample.weight * path_prob, sample.predict(means)

        gates, children = starting_stumps(replace(sample, weight=mass), self.predictions[rows], means, _CUTS)
        shift = pad(torch.ones_like(gates[..., :1]), (gates.shape[-1] - 1, 0))
        stumps = Stumps(sample, before - path_prob * own, path_prob, gates, children, last_step=shift)
        for _ in range(_NEWTON_STEPS):
            stumps = stumps.improved()

        fit, of_gate, of_children = stumps.fit_and_optimism()
        of_leaves = of_children - sample.leaf_optimism(before, path_prob, means)
        of_search = unexplained * (of_gate + _CUT_OPTIMISM)
        rises = fit - sample.log_likelihood(before)
        gains = rises - _OPTIMISM_SHARE * of_gate - of_leaves - of_search
        gains, best = gains.where(gains.isfinite(), -torch.inf).max(1)
        leaf = torch.arange(len(best))
        return (
            gains,
            rises[leaf, best],
            stumps.gates[leaf, best],
            stumps.children[:, leaf, best].transpose(0, 1),
        )

    def _rises(self, leaves: Tensor, gates: Tensor, children: Tensor) -> Tensor:
        """What each split adds to the log-likelihood of all rows: alone, and after those before it, (2, splits)."""
        sample, so_far, rises = self.sample, self.predicted, []
        before = sample.log_likelihood(self.predicted)
        for some in block_slices(len(leaves), 8 * len(self.y)):
            if_left, if_right = sample.predict(children[some].transpose(0, 1) - self.means[leaves[some]])
            change = self.path_prob[leaves[some]] * if_left.lerp(
                if_right, (gates[some] @ sample.x.T).sigmoid()
            )
            alone = sample.log_likelihood(self.predicted + change) - before
            in_turn = torch.cat([so_far, change]).cumsum(0)
            rises.append(torch.stack([alone, sample.log_likelihood(in_turn).diff()]))
            so_far = in_turn[-1:]
        return torch.cat(rises, 1)

    def cuts_before_pricing_again(self, found: list[Cut], n_taken: int) -> list[Cut]:
        return [cut for cut in found if cut.cost <= 0]

    def price_cuts(
        self, topology: Topology, gates: list[int], leaves: list[int], leaf_values: Tensor
    ) -> tuple[Tensor, dict[int, Tensor]]:
        sample, router, means = self.sample, Router(topology), self.task.leaf_means(leaf_values)
        logits = self.logits[gates].clamp_(-CERTAIN_LOGIT, CERTAIN_LOGIT)
        self.path_prob = path_prob = router.forward(logits)  # in place of the last, to bound the memory
        predicted = (path_prob.T @ means * sample.columns).sum(1)[None]
        fit = sample.log_likelihood(predicted)
        costs, contrast = self.shut_each_gate(
            router, logits, path_prob, lambda rows: means @ sample.columns[rows].T
        )

        twins = Twins.of(topology, path_prob @ self.weight, means)
        for some in block_slices(len(twins.gates), 8 * len(self.y)):
            pairs = twins.leaves[some]
            change = path_prob[pairs] * sample.predict(twins.merged[some, None] - means[pairs])
            costs[twins.gates[some]] = (fit - sample.log_likelihood(predicted + change.sum(1)))[:, None]

        left_out, weight = sample.coverage, self.model.gate_tensors[0][gates].to(logits)
        precision = sample.precision(pad(weight, (0, 1)))
        # Filled in place: small results that stayed alive would pin the holes that each block leaves in the heap.
        of_gates, of_leaves = logits.new_empty(len(gates)), logits.new_empty(len(leaves))
        for some in block_slices(len(gates), 8 * len(self.y)):
            of_gates[some] = sample.gate_optimism(
                predicted, logits[some], contrast[some], precision[some], left_out
            )
        for some in block_slices(len(leaves), 8 * len(self.y)):
            of_leaves[some] = sample.leaf_optimism(predicted, path_prob[some], means[some]) * left_out
        unexplained = sample.unexplained_share(fit - of_gates.sum())
        # As in growth. The root gets the benefit of the doubt, since a weak trend still beats a constant.
        of_gates[0] *= _OPTIMISM_SHARE
        of_gates[1:] *= _OPTIMISM_SHARE + unexplained
        costs -= _sum_under_edges(topology, of_gates, of_leaves) + of_gates[:, None]
        return costs, dict(zip(twins.gates, self.task.leaf_values(twins.merged), strict=True))


def _sum_under_edges(topology: Topology, of_gates: Tensor, of_leaves: Tensor) -> Tensor:
    """For each side of each gate, the sum over all the nodes that hang there, (gates, 2)."""
    under = dict(zip(topology.leaf_edges, of_leaves.tolist(), strict=True))
    for gate, own in reversed([*enumerate(of_gates.tolist())]):
        under[topology.gate_edges[gate]] = own + under[2 * gate] + under[2 * gate + 1]
    del under[ROOT]
    return of_gates.new_tensor([under[edge] for edge in sorted(under)]).view(-1, 2)
