"""Finding the nearest stored rows, and their vote.

The search is by brute force, in blocks. Of equally near rows the one stored first wins, so an answer does not depend
on its batch. An ONNX export is not blocked: it holds a float64 for each stored row and each row of its batch.
"""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from zoo.models.gradient_free import sum_by
from zoo.models.numerics.blocks import CACHE, GPU_MEMORY, MEMORY, blocks
from zoo.models.numerics.precision import at_least_float32, without_autocast

Metric = Literal["euclidean", "manhattan"]
NORMS = {"euclidean": 2, "manhattan": 1}

_GROUPS = 500  # of stored rows, for `_lowest_columns`; the best number is about √(k × stored rows)
_LEAST_GROUP = 5  # stored rows; with smaller groups a plain `topk` is faster
_CPU_BLOCK_ROWS = 64  # queries at once, so that their scores stay in the cache


@dataclass(frozen=True)
class Store:
    """Labelled rows: `points` (rows, features), `labels` (rows,) and `weights` (rows,)."""

    points: Tensor
    labels: Tensor
    weights: Tensor

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(self.points[rows], self.labels[rows], self.weights[rows])

    def __add__(self, other: "Store") -> "Store":
        return Store(*(torch.cat([own, getattr(other, name)]) for name, own in vars(self).items()))

    def merged(self) -> "Store":
        """Each pair of point and label once, with the sum of its weights. The result does not depend on row order."""
        _, ids = (point_ids(self.points) * (self.labels.max() + 1) + self.labels).unique(return_inverse=True)
        first = _first_of_each(ids)
        return Store(self.points[first], self.labels[first], sum_by(ids, self.weights, len(first)))

    def unambiguous(self) -> "Store":
        """Each point of a merged store once, under its heaviest label; on a tie, under the lowest."""
        by_weight = self[self.weights.argsort(descending=True, stable=True)]
        return by_weight[_first_of_each(point_ids(by_weight.points))]


@dataclass(frozen=True)
class Voting:
    """The `k` nearest rows vote with their weight over distance ** `power`. Exact matches take the whole vote."""

    k: int
    power: float
    norm: int
    n_classes: int

    def nearest(self, store: Store, x: Tensor, count: int, ordered: bool = True) -> tuple[Tensor, Tensor]:
        """The positions and distances of at most `count` stored rows, (rows, count), nearest first if `ordered`."""
        x, points = at_least_float32(x), at_least_float32(store.points)
        with without_autocast(x):
            index = _search(x.detach(), points, min(count, len(points)), self.norm, ordered)
        # The search only ranks. Differences give distances that are zero exactly where the rows are equal.
        cells = count * x.shape[1]
        pieces = zip(blocks(index, cells), blocks(x, cells), strict=True)
        return index, torch.cat(
            [torch.linalg.vector_norm(points[near] - block[:, None], self.norm, -1) for near, block in pieces]
        )

    def tally(self, store: Store, index: Tensor, distances: Tensor) -> Tensor:
        """Each class's share of the vote, (rows, classes), from the neighbours that `nearest` gives."""
        # Always added in the same order, or rounding would settle a tied vote differently each time.
        index, order = index.sort(1)
        distances = distances.gather(1, order)
        # Relative to the nearest, so that no power overflows.
        closeness = torch.where(distances > 0, distances.amin(1, keepdim=True) / distances, 1.0)
        votes = closeness.pow(self.power) * (closeness > 0) * store.weights[index]
        totals = votes.new_zeros(index.shape[0], self.n_classes).scatter_add(1, store.labels[index], votes)
        return totals / totals.sum(1, keepdim=True)


def point_ids(points: Tensor) -> Tensor:
    """One number a row, the same for equal rows."""
    rows = np.ascontiguousarray((at_least_float32(points) + 0.0).cpu().numpy())  # adding 0 turns -0 into 0
    whole_rows = rows.view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]
    return torch.from_numpy(np.unique(whole_rows, return_inverse=True)[1]).to(points.device)


def _first_of_each(ids: Tensor) -> Tensor:
    positions = torch.arange(len(ids), device=ids.device)
    return ids.new_zeros(int(ids.max()) + 1).scatter_reduce(0, ids, positions, "amin", include_self=False)


def _search(x: Tensor, points: Tensor, count: int, norm: int, ordered: bool) -> Tensor:
    """The positions of the nearest `points`, as float64 ranks them.

    On a CPU, float32 is twice as fast. It goes first, and only the queries with a near tie are repeated in float64.
    A search that fits the cache costs less in float64 than that check would.
    """
    widest = torch.float32 if x.is_mps else torch.float64
    if not x.is_cpu or torch.compiler.is_exporting() or len(x) * points.numel() < CACHE:
        return _lowest_scores(x.to(widest), points.to(widest), count, norm)[1]
    scores, index = _lowest_scores(x.float(), points.float(), min(count + 1, len(points)), norm)
    rounding = 32 * torch.finfo(torch.float32).eps * (x.square().sum(1) + scores[:, -1].abs())
    unsure = ~(scores.diff()[:, 0 if ordered else count - 1 :] > rounding[:, None]).all(1)
    index = index[:, :count]
    if unsure.any():
        index[unsure] = _lowest_scores(x[unsure].to(widest), points.to(widest), count, norm)[1]
    return index


def _lowest_scores(x: Tensor, points: Tensor, count: int, norm: int) -> tuple[Tensor, Tensor]:
    """The lowest scores and their positions. A score is the L1 distance, or ‖x − point‖² − ‖x‖², which ranks alike."""
    lengths = torch.linalg.vector_norm(points, norm, -1) ** norm
    # Each position adds a little more than the rounding error, so the earlier of equally near rows always wins.
    slope = 16 * torch.finfo(torch.float64).eps * lengths.mean()
    offsets = slope * torch.arange(len(points), dtype=x.dtype, device=x.device)
    if norm == 2:
        # With one more column, a single product gives the scores.
        x, points = pad(-2 * x, (0, 1), value=1.0), torch.cat([points, (lengths + offsets)[:, None]], 1)
    lowest, places, spent = [], [], None
    budget = min(MEMORY, _CPU_BLOCK_ROWS * len(points)) if x.is_cpu else GPU_MEMORY
    for block in blocks(x, len(points), budget):
        if norm == 2:
            # Fresh memory for each block would cost about as much as the product.
            scores = spent = torch.mm(block, points.T, out=None if spent is None else spent[: len(block)])
        else:
            scores = torch.cdist(block, points, p=1) + offsets
        places.append(_lowest_columns(scores, count))
        lowest.append(scores.gather(1, places[-1]))
    return torch.cat(lowest), torch.cat(places)


def _lowest_columns(scores: Tensor, count: int) -> Tensor:
    """`topk` of the lowest, up to twice as fast: they must lie in the `count` groups with the lowest minima."""
    group = scores.shape[1] // _GROUPS
    if group < _LEAST_GROUP or count > _GROUPS // 8:
        return scores.topk(count, largest=False).indices
    columns = torch.arange(scores.shape[1], device=scores.device)
    grouped = group * _GROUPS
    minima = scores[:, :grouped].unflatten(1, (group, _GROUPS)).amin(1)
    members = minima.topk(count, largest=False, sorted=False).indices[:, :, None] + columns[:grouped:_GROUPS]
    candidates = torch.cat([members.flatten(1), columns[grouped:].expand(scores.shape[0], -1)], 1)
    return candidates.gather(1, scores.gather(1, candidates).topk(count, largest=False).indices)
