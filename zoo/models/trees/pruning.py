"""What dropping a subtree would cost, in the nats that `tree_growth` deals in."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from zoo.callbacks import Edit, Offer, Probe
from zoo.models.products import product
from zoo.models.trees.frozen import OPTIMISM_SHARE, FrozenTree, Sample
from zoo.models.trees.routing import Router, leaves_under_edges
from zoo.models.trees.topology import Topology

if TYPE_CHECKING:
    from zoo.models.soft_tree.tree import SoftDecisionTree

_GATES_AT_ONCE, _LEAVES_AT_ONCE = 4, 64
# The far side of a gate must keep some probability, or its answer there could not be recovered.
_CERTAIN = 20.0


class Cut(NamedTuple):
    """Drops what hangs under `edge`. Where that leaves a twin leaf alone, `merged` has its number and new means."""

    cost: float
    edge: int
    merged: tuple[int, Tensor] | None


def offer_cuts(tree: "SoftDecisionTree", probe: Probe) -> Offer:
    """Cuts of subtrees that do not overlap, measured afresh for as long as some of them are free."""
    frozen = FrozenTree.of(tree, probe)
    weights = tree.gate_weight.to(frozen.logits)
    gates = pad(weights if frozen.basis is None else weights @ frozen.basis, (0, 1))
    sample, logits, means, cuts = frozen.sample, frozen.logits, frozen.means.clone(), list[Cut]()
    del frozen  # and with it the arrival probabilities: each round has its own
    logits.clamp_(-_CERTAIN, _CERTAIN)
    while True:
        topology, kept_gates, kept_leaves = tree.topology.cut([cut.edge for cut in cuts])
        left_out = probe.n_sampled / probe.n_rows
        found = _separate_cuts(
            sample, topology, gates[kept_gates], logits[kept_gates], means[kept_leaves], left_out
        )
        free = [cut for cut in found if cut.cost <= 0]
        for cost, edge, merged in free or found:
            merged = merged and (kept_leaves[merged[0]], merged[1])
            cuts.append(Cut(cost, 2 * kept_gates[edge // 2] + edge % 2, merged))
            if merged:
                means[merged[0]] = merged[1]
        if not free:
            break

    def take(count: int) -> Edit:
        values = tree.leaf_values.detach().clone()
        for leaf, mean in (cut.merged for cut in cuts[:count] if cut.merged):
            values[leaf] = sample.likelihood.leaf_values(mean)
        return tree.cut([cut.edge for cut in cuts[:count]], values)

    return Offer([cut.cost for cut in cuts], take, sample.likelihood.noise)


def _separate_cuts(
    sample: Sample, topology: Topology, gates: Tensor, logits: Tensor, means: Tensor, left_out: float
) -> list[Cut]:
    """The cheapest cuts, in order, of which none lies above another."""
    if not topology.n_gates:
        return []
    arrival = Router(topology).forward(logits)
    answers = (arrival.T @ means * sample.columns).sum(1)[None]
    under = leaves_under_edges(topology, logits)
    mass = arrival @ sample.weight.T + 1e-12
    below = under[0::2] + under[1::2]
    twins = below.sum(1) == 2
    merged = below @ (mass * means) / (below @ mass)

    def judge(some: Tensor) -> tuple[Tensor, Tensor]:
        """For some gates: the log-likelihood without each side, (gates, 2), and the gate's optimism."""
        sides = torch.stack([-logits[some], logits[some]], 1).sigmoid()
        # What each side adds to the answer now, and would add if it took all of its gate's rows: (gates, 2, rows).
        leaves = below[some].any(0).nonzero()[:, 0]
        now = torch.zeros_like(sides)
        for piece in leaves.split(_LEAVES_AT_ONCE):
            now += under.unflatten(0, (-1, 2))[some][..., piece] @ (
                arrival[piece] * sample.answers(means[piece])
            )
        alone, rest = now / sides, answers - now.sum(1)
        as_one = rest + product(below[some], arrival) * sample.answers(merged[some])
        after = torch.where(twins[some, None, None], as_one[:, None], rest[:, None] + alone.flip(1))
        contrast, precision = alone.diff(dim=1)[:, 0], sample.precision(gates[some])
        return sample.log_likelihood(after), sample.gate_optimism(
            answers, logits[some], contrast, precision, left_out
        )

    # Filled in place: small results that stayed alive would pin the holes that each piece leaves in the heap.
    without, gate_luck = logits.new_empty(len(gates), 2), logits.new_empty(len(gates))
    for some in torch.arange(len(gates), device=gates.device).split(_GATES_AT_ONCE):
        without[some], gate_luck[some] = judge(some)
    doubt = sample.doubt(sample.log_likelihood(answers) - gate_luck.sum())
    # As in growth. The root gets the benefit of the doubt, since a weak trend still beats a constant.
    gate_luck[0] *= OPTIMISM_SHARE
    gate_luck[1:] *= OPTIMISM_SHARE + doubt
    by_piece = zip(arrival.split(_LEAVES_AT_ONCE), means.split(_LEAVES_AT_ONCE), strict=True)
    leaf_luck = torch.cat([sample.leaf_optimism(answers, *piece) for piece in by_piece]) * left_out
    gates_under = (under @ below.T == below.sum(1)).to(under)
    luck = (gates_under @ gate_luck + under @ leaf_luck).view(-1, 2) + gate_luck[:, None]
    costs = sample.log_likelihood(answers) - without - luck

    cuts: list[Cut] = []
    taken, above = set[int](), set[int]()
    is_twin = twins.tolist()
    for cost, edge in sorted(
        (cost, edge) for edge, cost in enumerate(costs.nan_to_num(torch.inf).flatten().tolist())
    ):
        gate, path = edge // 2, {each // 2 for each in topology.gate_paths[edge // 2]}
        if gate not in above and taken.isdisjoint(path):
            taken.add(gate)
            above |= {gate, *path}
            twin = (topology.leaf_edges.index(edge ^ 1), merged[gate]) if is_twin[gate] else None
            cuts.append(Cut(cost, edge, twin))
    return cuts
