"""Distance-weighted nearest neighbours, with condensed stores that vote (Alpaydın 1997).

    P(c | x) ∝ Σ weight_i / distance(x, x_i) ** power       over those of the k nearest stored rows i of class c

A few neighbours often agree by chance, so the vote is shrunk towards the classes' overall shares. The amount, called
the *blend*, maximises the leave-one-out likelihood. A query that equals a stored row has a blend of its own.

By default every row is stored, in one epoch. With `condense`, each epoch sweeps the table in a random order and
stores the rows that the store's nearest neighbour or its vote gets wrong, until a sweep stores nothing. `Pruning`
then drops each stored row without which every training row that is right stays right. Where equal rows differ in
their labels, the heaviest label counts as right. A smaller store is faster and usually a little less accurate;
several stores win some of that back.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from zoo.callbacks import Edit, Offer, Probe, TensorEdit
from zoo.callbacks.edits import EXTRA_STATE
from zoo.callbacks.options import at_least, one_of
from zoo.callbacks.protocols import Ranking
from zoo.models.gradient_free import GradientFreeModule, sum_by
from zoo.models.knn.condensing import Condensing, sweep, unneeded
from zoo.models.knn.neighbours import NORMS, Metric, Store, Voting, point_ids
from zoo.models.numerics.blocks import SMALL_SAMPLE
from zoo.models.objectives.task import BASE_RATE_SHARES, PROBABILITY_FLOOR

_MOST_STORES = 100  # so that an absurd checkpoint cannot exhaust the memory
# Rows are left out to choose the blend for as long as the search is cheap, since a rare class needs many.
_LEFT_OUT_PAIRS = 2**26


class WeightedKNN(GradientFreeModule):
    """The `k` nearest stored rows vote, each with its weight over distance ** `power`; exact matches take the
    whole vote. Rows that repeat one another are stored once, with their weights added.

    Args:
        n_features: The width of a row. By default the DataModule gives it.
        n_outputs: The number of classes. By default the DataModule gives it.
        k: The number of neighbours.
        power: How fast a vote fades with distance. With 0 it does not.
        metric: "euclidean" or "manhattan".
        condense: Store only the rows that the store gets wrong, one sweep an epoch, until it gets none wrong.
        n_stores: How many stores to condense, each in its own order. Their shares of the vote are averaged.
        calibrate: Blend the vote with the classes' overall shares, as far as left-out rows call for. A condensed
            store has no such rows, and is never blended.

    Attributes:
        points, labels, weights: The stored rows, one store after another.
        class_shares: Each class's share of the training weight.
        blends: The weight of `class_shares` for a new point and for a stored one. Empty for the plain vote.

    Example:
        >>> from zoo.datamodules import ArrayDataModule
        >>> from zoo.fitting import fit_quietly
        >>> model, data = WeightedKNN(k=1), ArrayDataModule([[0.0], [1.0]], ["a", "b"], val_fraction=0, test_fraction=0)
        >>> _ = fit_quietly(model, data, [], seed=0)
        >>> model.predict([[0.2], [0.9]]).tolist()
        ['a', 'b']
    """

    size_unit = "rows"
    points: Tensor
    labels: Tensor
    weights: Tensor
    class_shares: Tensor
    blends: Tensor

    def __init__(
        self,
        n_features: int = 0,
        n_outputs: int = 0,
        k: int = 5,
        power: float = 2.0,
        metric: Metric = "euclidean",
        condense: bool = False,
        n_stores: int = 1,
        calibrate: bool = True,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.k = at_least("k", k, 1)
        self.power = at_least("power", power, 0)
        self.metric = one_of("metric", metric, NORMS)
        self.condense = condense
        if not 1 <= n_stores <= (_MOST_STORES if condense else 1):
            raise ValueError(
                f"n_stores must be 1, or up to {_MOST_STORES} with condense=True, not {n_stores!r}."
            )
        self.n_stores, self.calibrate = n_stores, calibrate
        self.build(n_features, n_outputs)

    def build(self, n_features: int, n_outputs: int) -> None:
        self.require_classes(n_outputs)
        self.register_buffer("points", torch.zeros(0, n_features))
        self.register_buffer("labels", torch.zeros(0, dtype=torch.long))
        self.register_buffer("weights", torch.zeros(0))
        self.register_buffer("class_shares", torch.ones(n_outputs) / n_outputs)
        self.register_buffer("blends", torch.zeros(0))
        self.store_sizes: list[int] = []

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.store_sizes, dtype=torch.long)

    def set_extra_state(self, state: Tensor) -> None:
        self.store_sizes = state.tolist()

    @property
    def n_features(self) -> int:
        return self.points.shape[1]

    @property
    def n_outputs(self) -> int:
        return len(self.class_shares)

    @property
    def size(self) -> int:
        return len(self.points)

    @property
    def stores(self) -> list[Store]:
        rows = Store(self.points, self.labels, self.weights)
        return [rows[start:stop] for start, stop in pairwise([0, *accumulate(self.store_sizes)])]

    @property
    def voting(self) -> Voting:
        return Voting(self.k, self.power, NORMS[self.metric], self.n_outputs)

    def forward(self, x: Tensor) -> Tensor:
        votes = [self._blended_vote(store, x) for store in self.stores]
        shares = torch.stack(votes).mean(0) if votes else self.class_shares.expand(x.shape[0], -1)
        return shares.clamp_min(PROBABILITY_FLOOR).log()

    def _blended_vote(self, store: Store, x: Tensor) -> Tensor:
        index, distances = self.voting.nearest(store, x, self.k, ordered=False)
        shares = self.voting.tally(store, index, distances)
        if not self.blends.numel():
            return shares
        blend = torch.where(distances.amin(1, keepdim=True) > 0, self.blends[0], self.blends[-1])
        return shares + (self.class_shares - shares) * blend

    def grower(self) -> Condensing | None:
        return Condensing() if self.condense else None

    def start(self) -> Edit:
        rows = self._merged_rows()
        mass = sum_by(rows.labels, rows.weights, self.n_outputs)
        stores = self._swept([rows[:0]] * self.n_stores) if self.condense else [rows]
        shares = mass / mass.sum()
        blend = self._best_blends(rows, shares) if self.calibrate and not self.condense else shares[:0]
        return [
            *self._holding(stores),
            TensorEdit(self, "class_shares", shares),
            TensorEdit(self, "blends", blend),
        ]

    def _best_blends(self, rows: Store, class_shares: Tensor) -> Tensor:
        """The blends (2,) for a new point and for a stored one, by leave-one-out likelihood.

        For the first, a point is left out with all its copies. For the second, the other copies vote on each one.
        """
        ids = point_ids(rows.points)
        if not ids.any():
            return class_shares[:0]
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
        left_out = order[: max(SMALL_SAMPLE, _LEFT_OUT_PAIRS // len(rows))].to(rows.labels.device)
        count = self.k + int(ids.bincount().max())
        index, distances = self.voting.nearest(rows, rows.points[left_out], count)
        itself = ids[index] == ids[left_out, None]
        others = itself.int().argsort(dim=1, stable=True)[:, : min(count, len(rows)) - (count - self.k)]
        votes = self.voting.tally(rows, index.gather(1, others), distances.gather(1, others))
        labels, weights = rows.labels[left_out], rows.weights[left_out]
        votes, base = votes.gather(1, labels[:, None])[:, 0], class_shares[labels]
        of_new = _likeliest_blend(votes, base, weights / weights.mean())

        repeats = weights * (self.table.weight.sum() / rows.weights.sum() / self.table.weight.min())
        at_point = sum_by(ids, rows.weights, len(ids))[ids[left_out]] * repeats / weights
        if not (known := at_point.round() > 1).any():
            return of_new.repeat(2)
        votes = ((repeats - 1) / (at_point - 1)).clamp(0, 1)
        return torch.cat([of_new, _likeliest_blend(votes[known], base[known], repeats[known])])

    def propose_sweep(self) -> Offer:
        stores = self._swept(self.stores)
        added = sum(map(len, stores)) - self.size
        return Offer([added], lambda _: self._holding(stores)) if added else Offer()

    def propose_removals(self, probe: Probe, *, ranking: Ranking = "loss") -> Offer:
        """Offers, at no cost, the stored rows without which every training row that is right stays right."""
        rows, stores = self._merged_rows().unambiguous(), self.stores
        spare = [(at, row) for at, store in enumerate(stores) for row in unneeded(store, rows, self.voting)]

        def take(count: int) -> Edit:
            kept = [torch.ones_like(store.labels, dtype=torch.bool) for store in stores]
            for at, mask in enumerate(kept):
                mask[[row for store, row in spare[:count] if store == at]] = False
            return self._holding([store[mask] for store, mask in zip(stores, kept, strict=True)])

        return Offer([0.0] * len(spare), take)

    def _merged_rows(self) -> Store:
        rows = Store(*self.table).merged()
        # Weights are rounded to 18 bits, in units of the lightest row, so that a weight of n equals n copies exactly.
        weights = rows.weights.cpu()  # MPS has no frexp
        mantissa, exponent = (weights / weights.min().maximum(weights.max() * 2**-40)).frexp()
        rounded = (mantissa * 2**18).round().ldexp(exponent - 18)
        return Store(rows.points, rows.labels, rounded.to(rows.weights))

    def _swept(self, stores: Sequence[Store]) -> list[Store]:
        rows = self._merged_rows().unambiguous()
        return [sweep(store, rows, self.voting) for store in stores]

    def _holding(self, stores: Sequence[Store]) -> Edit:
        rows = sum(stores[1:], stores[0])
        return [
            *(TensorEdit(self, name, value) for name, value in vars(rows).items()),
            TensorEdit(self, EXTRA_STATE, torch.tensor([len(store) for store in stores])),
        ]


def _likeliest_blend(votes: Tensor, base_rates: Tensor, weights: Tensor) -> Tensor:
    """The best blend (1,), from the probabilities (rows,) that the vote and the base rate give the true classes."""
    blends = BASE_RATE_SHARES[:-1].to(votes)[:, None]
    fit = votes.lerp(base_rates.to(votes), blends).clamp_min(PROBABILITY_FLOOR).log() @ weights.to(votes)
    return blends[fit.argmax()]
