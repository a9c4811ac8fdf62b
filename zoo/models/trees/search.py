"""The one frame in which the soft tree, the forest and the mixture find what to grow and what to cut.

The model is frozen on a probe's rows. To grow, a split is fitted into each leaf that may go deeper, and the splits
are offered by their gain. To shrink, each edge is given the cost of dropping what hangs under it, and the cheapest
cuts that do not overlap are offered. A cut between two sibling leaves (twins) may merge them into their average.
Gains and costs are in nats over the training rows. A model supplies `fit_splits` and `price_cuts`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from zoo.callbacks import Edit, Offer, Probe
from zoo.models.numerics.blocks import block_slices
from zoo.models.numerics.precision import ROUNDING, TINY, at_least_float32
from zoo.models.trees.gated import GatedTree
from zoo.models.trees.head import rows_from_host
from zoo.models.trees.routing import Router, both_sides
from zoo.models.trees.topology import Topology

ModelT = TypeVar("ModelT", bound=GatedTree)


class Splits(NamedTuple):
    """One split for each of n `leaves`: its gain, and the `tensors` that `GatedTree.split` takes."""

    leaves: Tensor
    gains: Tensor
    tensors: tuple[Tensor, ...]

    def pick(self, which: Tensor | slice) -> "Splits":
        return Splits(self.leaves[which], self.gains[which], tuple(each[which] for each in self.tensors))

    def ranked(self) -> "Splits":
        """The largest gain first, and without those whose fit broke down."""
        order = self.gains.argsort(descending=True)
        return self.pick(order[self.gains[order].isfinite()])


class Cut(NamedTuple):
    """Drops what hangs under `edge`. Where that merges twins, `merged` has the leaf that stays and its new value."""

    cost: float
    edge: int
    merged: tuple[int, Tensor] | None


class Twins(NamedTuple):
    """The n `gates` over two leaves, those `leaves` (n, 2), the right one's share (n, 1), and their average."""

    gates: list[int]
    leaves: Tensor
    right_share: Tensor
    merged: Tensor

    @classmethod
    def of(cls, topology: Topology, mass: Tensor, values: Tensor) -> "Twins":
        """From the weight of the rows that reach each leaf (leaves,), and the `values` (leaves, k) to average."""
        pairs = topology.twin_leaves()
        leaves = torch.tensor([*pairs.values()], dtype=torch.long, device=mass.device).view(len(pairs), 2)
        left, right = (mass[leaves, None] + TINY).unbind(1)
        share = right / (left + right)
        both = values[leaves].to(share)
        return cls([*pairs], leaves, share, both[:, 0].lerp(both[:, 1], share))


class LeafSearch(ABC, Generic[ModelT]):
    """A model, frozen on a probe's rows. Use it without gradients.

    Attributes:
        x, y: The rows as the model sees them, also where it is the head of a larger module.
        weight: How many training rows each stands for, (rows,).
        task: The model's, with its `noise` once a subclass has called `measure_noise`.
    """

    def __init__(self, model: ModelT, probe: Probe) -> None:
        self.model, self.probe, self.task = model, probe, model.task
        own = probe.module is model
        rows, self.loss_scale = (model.sampled_rows(probe), 1.0) if own else rows_from_host(model, probe)
        self.x, self.y = rows.x.to(model.gate_tensors[0]), at_least_float32(rows.y)
        ones = at_least_float32(self.x.new_ones(len(self.x)))
        self.weight = (ones if rows.weight is None else rows.weight.to(ones)) * (probe.n_rows / len(ones))

    def measure_noise(self, losses: Tensor) -> None:
        """From each row's present loss, (rows,)."""
        mean_loss = (self.weight * losses).sum() / self.weight.sum()
        # As a head, the model has neither its own prior nor a standardised target.
        own = self.probe.module is self.model
        noise = self.model.noise_of(mean_loss, self.probe.n_rows) if own else self.task.dispersion(mean_loss)
        self.task = replace(self.task, noise=max(float(noise), ROUNDING))

    # Growing

    @abstractmethod
    def fit_splits(self, leaves: Tensor) -> Splits | None:
        """The best split found for each of `leaves` that is worth a search."""

    def room(self, priced: bool) -> int:
        """How many leaves may be split."""
        return self.model.n_leaves

    def blank_gates(self, count: int) -> list[Tensor]:
        """Gates that send half of every row each way."""
        return [each.new_zeros(count, *each.shape[1:]) for each in self.model.gate_tensors]

    def blank_splits(self, leaves: Tensor, jitter: float) -> tuple[Tensor, ...]:
        """Blank gates over two copies of each leaf, with noise of sd `jitter` on the last of its tensors."""
        gates = self.blank_gates(len(leaves))
        children = [torch.stack([each[leaves]] * 2, 1) for each in self.model.leaf_tensors]
        children[-1] += jitter * torch.randn_like(children[-1])
        return *gates, *children

    def offer_splits(self, max_depth: int, jitter: float, priced: bool) -> Offer:
        """See `Deepenable.propose_splits`."""
        model, room = self.model, self.room(priced)
        shallow = [leaf for leaf, path in enumerate(model.topology.leaf_paths) if len(path) < max_depth]
        if room <= 0 or not shallow:
            return Offer()
        leaves = torch.tensor(shallow, device=self.x.device)
        if priced:
            found = self.fit_splits(leaves)
        else:
            found = Splits(leaves, self._error_by_leaf()[leaves], self.blank_splits(leaves, jitter))
        if found is None:
            return Offer()
        splits = found.ranked().pick(slice(room))

        def take(count: int) -> Edit:
            best = splits.pick(slice(count))
            return model.split(best.leaves.tolist(), *best.tensors)

        return Offer(splits.gains.tolist(), take, self.task.noise * self.loss_scale)

    def _error_by_leaf(self) -> Tensor:
        model, errors = self.model, self.weight.new_zeros(self.model.n_leaves)
        for rows in block_slices(len(self.x), model.row_cells):
            x, y = self.x[rows], self.y[rows]
            errors += model.path_probabilities(x) @ (self.task.errors(model(x), y) * self.weight[rows])
        return errors

    # Shrinking

    @abstractmethod
    def price_cuts(
        self, topology: Topology, gates: list[int], leaves: list[int], leaf_values: Tensor
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """The cost of dropping each side of each gate, (gates, 2), and by gate the value of twins that merge.

        `topology` is what earlier cuts have left: the model's `gates` and `leaves`, the latter with `leaf_values`.
        """

    def cuts_before_pricing_again(self, found: list[Cut], n_taken: int) -> list[Cut]:
        """Those of `found` to count as made before the rest is priced afresh. With none, all stand as they are."""
        return []

    def offer_cuts(self) -> Offer:
        """See `Prunable.propose_removals`."""
        model, cuts = self.model, list[Cut]()

        def values_after(cuts: list[Cut]) -> Tensor:
            values = model.leaf_tensors[-1].detach().clone()
            for leaf, value in (cut.merged for cut in cuts if cut.merged):
                values[leaf] = value
            return values

        while True:
            topology, gates, leaves = model.topology.cut([cut.edge for cut in cuts])
            if not gates:
                break
            found = _separate(topology, *self.price_cuts(topology, gates, leaves, values_after(cuts)[leaves]))
            settled = self.cuts_before_pricing_again(found, len(cuts))
            for cost, edge, merged in settled or found:
                cuts.append(
                    Cut(cost, 2 * gates[edge // 2] + edge % 2, merged and (leaves[merged[0]], merged[1]))
                )
            if not settled:
                break

        def take(count: int) -> Edit:
            return model.cut([cut.edge for cut in cuts[:count]], values_after(cuts[:count]))

        return Offer([cut.cost for cut in cuts], take, self.task.noise * self.loss_scale)

    def shut_each_gate(
        self, router: Router, logits: Tensor, path_prob: Tensor, predicted: Callable[[slice], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """For leaves that mix as means, and whose true-class means (leaves, rows) on some rows are `predicted`.

        Returns:
            The nats lost if a side of a gate is dropped and the other takes all its rows, (gates, 2), and what
            going right rather than left adds to each row's true-class mean, (gates, rows).
        """
        costs, contrast = logits.new_zeros(len(logits), 2), torch.empty_like(logits)
        for rows in block_slices(len(self.y), 8 * len(logits)):
            parts = path_prob[:, rows] * predicted(rows)
            whole, by_side = parts.sum(0), router.sum_by_side(parts)
            alone = by_side / both_sides(logits[:, rows])
            after = whole - by_side.sum(0) + alone.flip(0)
            lost = self.task.log_likelihood(whole, self.y[rows]) - self.task.log_likelihood(
                after, self.y[rows]
            )
            costs += (lost @ self.weight[rows]).T
            contrast[:, rows] = alone[1] - alone[0]
        return costs, contrast


def draw_rows(importance: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Priority sampling: `count` rows for each leaf, and the factors that keep sums over them unbiased."""
    priority, rows = (importance / (1 - torch.rand_like(importance))).topk(
        min(count + 1, importance.shape[1])
    )
    first_left_out = pad(priority, (0, 1))[:, min(count, importance.shape[1]), None]
    rows = rows[:, :count]
    return rows, (first_left_out / importance.gather(1, rows)).nan_to_num(1).clamp_min(1)


def _separate(topology: Topology, costs: Tensor, merged: dict[int, Tensor]) -> list[Cut]:
    """The cheapest cuts of finite cost, in order, of which none lies above another."""
    cuts, taken, above, twins = list[Cut](), set[int](), set[int](), topology.twin_leaves()
    priced = enumerate(costs.flatten().tolist())
    for cost, edge in sorted((cost, edge) for edge, cost in priced if math.isfinite(cost)):
        gate, path = edge // 2, {each // 2 for each in topology.gate_paths[edge // 2]}
        if gate not in above and taken.isdisjoint(path):
            taken.add(gate)
            above |= {gate, *path}
            cuts.append(
                Cut(cost, edge, (twins[gate][1 - edge % 2], merged[gate]) if gate in merged else None)
            )
    return cuts
