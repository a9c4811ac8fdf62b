"""What splitting an expert would buy, and what dropping a subtree of experts would cost."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from zoo.callbacks import Edit, Offer, Probe
from zoo.models.perceptrons import Weights, picked, random_weights

if TYPE_CHECKING:
    from zoo.models.mixture import HierarchicalMixtureOfExperts as Mixture

CERTAIN = 30.0
"""A gate with this logit sends a row one way."""

S = dict(steps=25, rows=256, lr=0.05, starts=1, dof=0.5, sharp=3.0, v=0, skip=1.0)


class Frozen:
    """The mixture on a probe's rows, as the rest of it looks to one part that changes.

    Attributes:
        weight: How many training rows each row stands for, (rows,).
        logits: (gates, rows)
        log_arrival, answers: (experts, rows), the latter as `Task.answers` gives them.
        noise: The unit of the losses: 1, or the mean squared residual of a regression.
    """

    def __init__(self, model: "Mixture", probe: Probe) -> None:
        self.task = model.task
        self.x, self.y, weight = model.sampled_rows(probe)
        self.logits = model.gate_logits(self.x)
        self.log_arrival = model.router.forward(self.logits)
        self.answers = self.task.answers(model.expert_outputs(self.x), self.y)
        self.losses = self.losses_under(self.log_arrival)
        weight = torch.ones_like(self.losses) if weight is None else weight
        self.noise = max(float(2 * (weight * self.losses).mean()), 1e-4) if model.n_outputs == 1 else 1.0
        self.weight = weight * (probe.n_rows / len(weight) / self.noise)

    def losses_under(self, log_arrival: Tensor) -> Tensor:
        return self.task.answer_losses(self.task.blend(log_arrival, self.answers), self.y)

    def others(self, leaf: int) -> Tensor:
        """The part of the blended answer that comes from the other experts, (rows,)."""
        log_arrival = self.log_arrival.clone()
        log_arrival[leaf] = -1e4
        return self.task.blend(log_arrival, self.answers)


class Splits(NamedTuple):
    """n gates, and their 2n children, each left one before its right one."""

    gates: Weights
    children: Weights

    def pick(self, splits: Tensor) -> "Splits":
        both = torch.stack([2 * splits, 2 * splits + 1], 1).flatten()
        return Splits(picked(self.gates, splits), picked(self.children, both))


@torch.no_grad()
def offer_splits(model: "Mixture", probe: Probe, max_depth: int, jitter: float, priced: bool) -> Offer:
    frozen = Frozen(model, probe)
    errors = frozen.log_arrival.exp() @ (frozen.weight * frozen.losses)
    leaves = torch.tensor([len(path) < max_depth for path in model.topology.leaf_paths], device=errors.device)
    if priced:
        charges = _charges(model, frozen)
        own = model.regularization * model.penalties(model.gates.weights, model.experts.weights)[1]
        if model.n_outputs > 1:
            leaves &= errors > charges + S["skip"] * own
    leaves = leaves.nonzero()[:, 0]
    if not len(leaves):
        return Offer()
    splits, values = _twins(model, leaves, jitter), errors[leaves]
    if priced:
        splits, values = _fitted(model, frozen, leaves, splits)
        if S["v"]:
            print(errors.round(), own.round(), charges.round(), (values + own[leaves]).round())
        values += own[leaves] - charges[leaves]
    values, order = values.nan_to_num(-torch.inf).sort(descending=True)

    def take(count: int) -> Edit:
        return model.split(leaves[order[:count]].tolist(), *splits.pick(order[:count]))

    return Offer(values.tolist(), take)


@torch.no_grad()
def offer_cuts(model: "Mixture", probe: Probe) -> Offer:
    """Cuts one after another, for as long as they cost nothing, and then the cheapest one that is left."""
    frozen, topology = Frozen(model, probe), model.topology
    logits, loss = frozen.logits, frozen.weight @ frozen.losses
    edges: list[int] = []
    costs: list[float] = []

    def bypassed(edge: int) -> Tensor:
        return logits.index_fill(
            0, torch.tensor(edge // 2, device=logits.device), -CERTAIN if edge % 2 else CERTAIN
        )

    while not costs or costs[-1] <= 0.5:
        options = [2 * gate + side for gate in topology.cut(edges)[1] for side in (0, 1)]
        if not options:
            break
        after = (
            torch.stack([frozen.losses_under(model.router.forward(bypassed(edge))) for edge in options])
            @ frozen.weight
        )
        best = int(after.argmin())
        edges.append(options[best])
        costs.append(float(after[best] - loss))
        logits, loss = bypassed(options[best]), after[best]
    return Offer(costs, lambda count: model.cut(edges[:count]))


def _charges(model: "Mixture", frozen: Frozen) -> Tensor:
    n_weights = sum(each[0].numel() for each in model.experts.weights.values()) + model.n_features + 1
    rows = frozen.log_arrival.exp() @ frozen.weight * frozen.noise
    base = 0.5 if model.n_outputs == 1 else torch.special.entr(frozen.y.bincount() / len(frozen.y)).sum()
    unexplained = (
        (frozen.weight @ frozen.losses / frozen.weight.sum() / base).clamp_max(1)
        if model.n_outputs > 1
        else 0.5
    )
    return S["dof"] * unexplained * n_weights * rows / (n_weights + rows)


def _twins(model: "Mixture", leaves: Tensor, jitter: float) -> Splits:
    """Gates that send half of every row each way, over two copies of the expert with noise on their biases."""
    like = model.experts.weight
    gates = random_weights(len(leaves), model.n_features, model.gates.n_hidden, 1)
    gates = {name: value.to(like) * name.startswith("hidden") for name, value in gates.items()}
    children = picked(model.experts.weights, leaves.repeat_interleave(2))
    children["bias"] += jitter * torch.randn_like(children["bias"])
    return Splits(gates, children)


def _fitted(model: "Mixture", frozen: Frozen, leaves: Tensor, splits: Splits) -> tuple[Splits, Tensor]:
    """Trains each split in its expert's place, and gives the loss that it removes less its own penalty."""
    task, log_arrival = model.task, frozen.log_arrival[leaves]
    others = torch.stack([frozen.others(leaf) for leaf in leaves.tolist()])

    def objective(
        splits: Splits, rows: Tensor, weight: Tensor, log_arrival: Tensor, others: Tensor
    ) -> Tensor:
        x, y = frozen.x[rows], frozen.y[rows]
        logits = model.gates.forward(x, splits.gates)[:, 0]
        answers = task.answers(
            model.expert_outputs(x.repeat_interleave(2, 0), splits.children), y.repeat_interleave(2, 0)
        )
        shares = torch.cat(
            [logsigmoid(torch.stack([-logits, logits])) + log_arrival, torch.zeros_like(others)[None]]
        )
        blended = task.blend(shares, torch.cat([answers.unflatten(0, (-1, 2)).transpose(0, 1), others[None]]))
        of_gates, of_children = model.penalties(*splits)
        penalty = of_gates + of_children.view(-1, 2).sum(1)
        return ((task.answer_losses(blended, y) - frozen.losses[rows]) * weight).sum(
            1
        ) + model.regularization * penalty

    chance = (log_arrival.exp() + 1e-3) * frozen.weight
    draws = chance.multinomial(S["steps"] * S["rows"], replacement=True)
    weights = chance.sum(1, keepdim=True) / S["rows"] / (log_arrival.exp() + 1e-3).gather(1, draws)
    _aim(model, splits.gates, frozen.x[draws[:, : S["rows"]]])
    parameters = [each.requires_grad_() for part in splits for each in part.values()]
    optimizer = torch.optim.Adam(parameters, S["lr"], (0.8, 0.95), fused=True)
    with torch.enable_grad():
        for step, (rows, weight) in enumerate(
            zip(draws.split(S["rows"], 1), weights.split(S["rows"], 1), strict=True)
        ):
            optimizer.param_groups[0]["lr"] = S["lr"] * min(1, (step + 1) / 3, 2 * (1 - step / S["steps"]))
            optimizer.zero_grad()
            objective(
                splits, rows, weight, log_arrival.gather(1, rows), others.gather(1, rows)
            ).sum().backward()
            optimizer.step()
    every = torch.arange(len(frozen.y), device=leaves.device)[None]
    each = torch.arange(len(leaves), device=leaves.device)[:, None]
    return splits, -torch.cat(
        [objective(splits.pick(one), every, frozen.weight, log_arrival[one], others[one]) for one in each]
    )


def _aim(model: "Mixture", gates: Weights, x: Tensor) -> None:
    """Turns each gate in a random direction, through the middle of its rows (gates, rows, features)."""
    gates["weight"].normal_()
    spread, middle = torch.std_mean(model.gates.forward(x, gates), 2, keepdim=True)
    scale = S["sharp"] / (spread + 1e-3)
    gates["weight"].mul_(scale)
    gates["bias"].copy_(-middle * scale)
