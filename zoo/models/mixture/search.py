"""What splitting an expert would buy, and what dropping a subtree of experts would cost, in nats."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from zoo.callbacks import Edit, Offer, Probe
from zoo.models.minimise import minimise
from zoo.models.mixture.perceptrons import Weights, picked, random_weights
from zoo.models.trees.routing import Router, leaves_under_edges

if TYPE_CHECKING:
    from zoo.models.mixture.mixture import HierarchicalMixtureOfExperts as Mixture

CERTAIN = 30.0
"""A gate with this logit sends a row one way."""

_LEAST_STEPS = 25
_SHARE_OF_A_ROUND = 0.7
_BATCH = 256
_LEARNING_RATE = 0.03
_SHARPNESS = 5.0
_LINEAR_TRIES = 4
_NATS_A_WEIGHT = 0.5
_MOST_CUTS = 64


class Frozen:
    """The mixture on a probe's rows, as it looks to one part that changes.

    Attributes:
        logits: (gates, rows)
        log_arrival, answers: (experts, rows), the latter as `Task.answers` gives them.
        noise: How much loss is one nat.
        rows: How many training rows each row stands for, (rows,).
    """

    def __init__(self, model: "Mixture", probe: Probe) -> None:
        task = model.task
        self.x, self.y, weight = model.sampled_rows(probe)
        self.logits = model.gate_logits(self.x)
        self.log_arrival = model.router.forward(self.logits, log=True)
        blocks = zip(self.x.split(model.block_rows), self.y.split(model.block_rows), strict=True)
        self.answers = torch.cat([task.answers(model.expert_outputs(x), y) for x, y in blocks], 1)
        self.losses = task.answer_losses(task.blend(self.log_arrival, self.answers), self.y)
        weight = torch.ones_like(self.losses) if weight is None else weight.to(self.losses) + 1e-12
        self.rows = weight * (probe.n_rows / weight.sum())
        self.mean_loss = self.rows @ self.losses / probe.n_rows
        self.noise = max(float(task.dispersion(self.mean_loss)), 1e-6)


class Splits(NamedTuple):
    """n gates, and their 2n children, each left one before its right one."""

    gates: Weights
    children: Weights

    def pick(self, splits: Tensor) -> "Splits":
        both = torch.stack([2 * splits, 2 * splits + 1], 1).flatten()
        return Splits(picked(self.gates, splits), picked(self.children, both))


@torch.no_grad()
def offer_splits(model: "Mixture", probe: Probe, max_depth: int, jitter: float, priced: bool) -> Offer:
    """A split's gain is the fall in the penalised loss after a short fit, less a charge for its new weights."""
    frozen = Frozen(model, probe)
    at_stake = frozen.log_arrival.exp() @ (frozen.rows * frozen.losses) / frozen.noise
    open_ = at_stake.new_tensor([len(path) for path in model.topology.leaf_paths]) < max_depth
    own_penalty = model.regularization * model.penalties(model.gates.weights, model.experts.weights)[1]
    charges = _charges(model, frozen)
    # Two children carry about twice their parent's penalty, so an expert with less at stake is not worth a fit.
    leaves = (open_ & (at_stake > charges + own_penalty) if priced else open_).nonzero()[:, 0]
    if not len(leaves):
        return Offer()
    # A linear expert can do little under a gate that starts badly, and is cheap to try again.
    tries = _LINEAR_TRIES if priced and not model.experts.n_hidden else 1
    tried = leaves.repeat_interleave(tries)
    splits, values = _twins(model, tried, jitter), at_stake[tried]
    if priced:
        values = (own_penalty - charges)[tried] - _fit(model, frozen, tried, splits)
    values, best = values.nan_to_num(-torch.inf).view(-1, tries).max(1)
    values, order = values.sort(descending=True)
    chosen = order * tries + best[order]

    def take(count: int) -> Edit:
        return model.split(tried[chosen[:count]].tolist(), *splits.pick(chosen[:count]))

    return Offer(values.tolist(), take, frozen.noise)


@torch.no_grad()
def offer_cuts(model: "Mixture", probe: Probe) -> Offer:
    """A cut's cost is the rise in the loss when the other side of its gate takes all the rows, unrefitted."""
    frozen, task = Frozen(model, probe), model.task
    all_logits, means = frozen.logits.to(frozen.losses).clamp(-CERTAIN, CERTAIN), task.mean(frozen.answers)
    edges: list[int] = []
    costs: list[float] = []
    while len(edges) < _MOST_CUTS:
        topology, gates, leaves = model.topology.cut(edges)
        if not gates:
            break
        logits, under = all_logits[gates], leaves_under_edges(topology, means)
        parts = Router(topology).forward(logits) * means[leaves]
        # What each side adds to the answer once all of its gate's rows take it, (gates, 2, rows).
        alone = (under @ parts).unflatten(0, (-1, 2)) / torch.stack([-logits, logits], 1).sigmoid()
        after = ((1 - under[0::2] - under[1::2]) @ parts)[:, None] + alone.flip(1)
        losses = task.answer_losses(
            task.from_mean(torch.cat([after.flatten(0, 1), parts.sum(0)[None]])), frozen.y
        )
        cost, edge = ((losses[:-1] - losses[-1]) @ frozen.rows).min(0)
        edges.append(2 * gates[int(edge) // 2] + int(edge) % 2)
        costs.append(float(cost) / frozen.noise)
    return Offer(costs, lambda count: model.cut(edges[:count]), frozen.noise)


def _charges(model: "Mixture", frozen: Frozen) -> Tensor:
    """What each split would gain by luck: more with more weights, up to its rows, and in noisier labels."""
    # The luck is that of the sample, and is scaled up to the table together with the gain. The smaller the
    # sample, the less the parent has used of it, so the more both children count.
    scale = frozen.rows.mean()
    an_expert = sum(each[0].numel() for each in model.experts.weights.values())
    n_weights = an_expert * (2 - 1 / scale) + model.n_features + 1
    rows = frozen.log_arrival.exp() @ frozen.rows / scale
    unexplained = 1.0  # a regression's nats are measured by its noise already
    if model.n_outputs > 1:
        entropy = torch.special.entr(frozen.y.bincount(frozen.rows) / frozen.rows.sum()).sum()
        unexplained = min(1.0, float(frozen.mean_loss / entropy))
    return scale * _NATS_A_WEIGHT * unexplained * n_weights * rows / (n_weights + rows)


def _twins(model: "Mixture", leaves: Tensor, jitter: float) -> Splits:
    """Gates that send half of every row each way, over two copies of the expert with noise on their biases."""
    gates = random_weights(len(leaves), model.n_features, model.gates.n_hidden, 1)
    gates = {
        name: value.to(model.experts.weight) * name.startswith("hidden") for name, value in gates.items()
    }
    children = picked(model.experts.weights, leaves.repeat_interleave(2))
    children["bias"] += jitter * torch.randn_like(children["bias"])
    return Splits(gates, children)


def _fit(model: "Mixture", frozen: Frozen, leaves: Tensor, splits: Splits) -> Tensor:
    """Trains each split in its expert's place. Gives its penalty plus the change in the loss on all rows."""
    task, log_arrival = model.task, frozen.log_arrival[leaves]
    others = torch.stack(
        [task.blend(frozen.log_arrival.index_fill(0, leaf, -1e4), frozen.answers) for leaf in leaves]
    )

    def objective(splits: Splits, which: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
        """For the splits at `which` (n, 1), on `rows` (n, rows) of the given weight."""
        x, y, rest = frozen.x[rows], frozen.y[rows], others[which, rows][None]
        logits = model.gates.forward(x, splits.gates).squeeze(1)
        outputs = model.expert_outputs(x.repeat_interleave(2, 0), splits.children)
        answers = task.answers(outputs, y.repeat_interleave(2, 0)).unflatten(0, (-1, 2)).transpose(0, 1)
        log_shares = logsigmoid(torch.stack([-logits, logits])) + log_arrival[which, rows]
        blended = task.blend(torch.cat([log_shares, torch.zeros_like(rest)]), torch.cat([answers, rest]))
        change = ((task.answer_losses(blended, y) - frozen.losses[rows]) * weight).sum(1) / frozen.noise
        of_gates, of_children = model.penalties(*splits)
        return change + model.regularization * (of_gates + of_children.view(-1, 2).sum(1))

    steps = max(_LEAST_STEPS, round(_SHARE_OF_A_ROUND * model.plan(int(frozen.rows.sum())).min_steps))
    # Each split's batches come mostly from the rows that reach it, and are weighted to make up for that.
    reach = log_arrival.exp() + 1e-3
    draws = (reach * frozen.rows).multinomial(steps * _BATCH, replacement=True)
    weights = (reach @ frozen.rows)[:, None] / reach.gather(1, draws) / _BATCH
    batches = [*zip(draws.split(_BATCH, 1), weights.split(_BATCH, 1), strict=True)]
    every = torch.arange(len(leaves), device=leaves.device)[:, None]
    _aim(model, splits.gates, frozen.x[batches[0][0]])
    tensors = *splits.gates.values(), *splits.children.values()
    minimise(tensors, lambda step: objective(splits, every, *batches[step]).sum(), steps, _LEARNING_RATE)
    all_rows = torch.arange(len(frozen.y), device=leaves.device)[None]
    return torch.cat([objective(splits.pick(one), one[None], all_rows, frozen.rows) for one in every])


def _aim(model: "Mixture", gates: Weights, x: Tensor) -> None:
    """Turns each gate in a random direction, through a point among its rows (gates, rows, features)."""
    gates["weight"].normal_()
    logits = model.gates.forward(x, gates)
    scale = _SHARPNESS / (logits.std(2, keepdim=True) + 1e-3)
    gates["weight"].mul_(scale)
    gates["bias"].copy_(-logits[..., :2].mean(2, keepdim=True) * scale)
