"""Batches that are cut from whole tensors. A DataLoader would gather and collate them row by row."""

import math
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from .source import Indices, Raw, RowStore
from .splitting.splits import draw

Batch = tuple[Tensor, ...]


class Rows(NamedTuple):
    """An encoded split.

    Attributes:
        x: Features (rows, features).
        y: Class indices or standardised numbers (rows,).
        weight: Weights of mean 1 (rows,), or None.

    Example:
        >>> Rows(torch.zeros(4, 2), torch.tensor([0, 1, 1, 0])).weight is None
        True
    """

    x: Tensor
    y: Tensor
    weight: Tensor | None = None


class Batches:
    """Yields `(x, y)`, or `(x, y, weight)` where the rows have weights.

    Args:
        rows: The split to go through.
        batch_size: The most rows in one process's batch.
        shuffle: Reorder the rows by `seed` and the epoch, which Lightning sets through `set_epoch`.
        seed: Fixes the order.
        min_steps: If given, batches are near-equal and an epoch repeats whole passes until it has this many.
        max_steps: An epoch ends after so many batches, and the next goes on in the same pass.
        numbered: End each batch with one more tensor: its rows' positions in the split.
        rank, world_size: This process takes its share of every batch, so all ranks take equally many steps.
            Unshuffled rows are never repeated to fill a share, which may therefore be empty.
        device: Where the model is. The rows move there and are shuffled there if they fit, and else stream through
            pinned memory.
        origin: The table that unshuffled rows were encoded from, and their positions in it.

    Example:
        >>> [len(y) for x, y in Batches(Rows(torch.zeros(10, 2), torch.zeros(10)), batch_size=4)]
        [4, 4, 2]
    """

    def __init__(
        self,
        rows: Rows,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        min_steps: int | None = None,
        max_steps: int | None = None,
        numbered: bool = False,
        rank: int = 0,
        world_size: int = 1,
        device: torch.device | None = None,
        origin: tuple[RowStore, Indices] | None = None,
    ) -> None:
        self.n_rows = len(rows.x)
        self.batch_size, self.shuffle, self.seed = batch_size, shuffle, seed
        self.rank, self.world_size = rank, world_size
        self.epoch, self._origin = 0, origin
        self._labels = rows.y
        self._tensors: Batch = tuple(tensor for tensor in rows if tensor is not None)
        if numbered:
            self._tensors += (torch.arange(self.n_rows),)
        self._pin = False
        if device is not None and device.type != "cpu":
            if _fits(self._tensors, device):
                self._tensors = tuple(tensor.to(device) for tensor in self._tensors)
            else:
                self._pin = True
        self._bounds = _cut(self.n_rows, batch_size * world_size, world_size, even=min_steps is not None)
        self.steps_per_pass = per_pass = len(self._bounds)
        whole_passes = per_pass * max(1, math.ceil((min_steps or 1) / per_pass))
        self._n_steps = min(whole_passes, max_steps or whole_passes)
        self._position = {"epoch": 0, "step": 0}
        self._resume_at: dict[str, int] | None = None
        self._samples: dict[int, Tensor] = {}

    def __len__(self) -> int:
        return self._n_steps

    def __iter__(self) -> Iterator[Batch]:
        # A generator, so this runs at the first `next`: Lightning calls `iter` before it sets the epoch.
        epoch, resume_at, self._resume_at = self.epoch, self._resume_at, None
        done = resume_at["step"] % len(self) if resume_at and resume_at["epoch"] == epoch else 0
        for step, rows in enumerate(self._selections(epoch), start=1):
            if step > done:
                self._position = {"epoch": epoch, "step": step}
                yield self._select(rows)

    def raw(self, batch_idx: int) -> Raw | None:
        """A batch's rows before encoding, or None if no `origin` was given."""
        if self._origin is None:
            return None
        table, positions = self._origin
        return table.take(positions[next(islice(self._selections(self.epoch), batch_idx, None))])

    def sample(self, max_rows: int) -> Batch:
        """A stratified sample of up to `max_rows` rows, as one batch. It is the same at every call and on all ranks."""
        if self.n_rows <= max_rows:
            return self._select(slice(None))
        if max_rows not in self._samples:
            groups = (
                np.zeros(self.n_rows, np.intp) if self._labels.is_floating_point() else self._labels.numpy()
            )
            chosen = draw(groups, max_rows, np.random.default_rng(self.seed), spare=False)
            self._samples[max_rows] = torch.from_numpy(chosen).to(self._tensors[0].device)
        return self._select(self._samples[max_rows])

    @property
    def sampler(self) -> Self:
        """Where Lightning looks for `set_epoch`."""
        return self

    batch_sampler = None  # Lightning reads it wherever it finds `sampler`

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def state_dict(self) -> dict[str, int]:
        """Lets a checkpoint taken within an epoch resume at the next batch."""
        return self._position

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._position = self._resume_at = state

    def _selections(self, epoch: int) -> Iterator[Tensor | slice]:
        rank, world_size = self.rank, self.world_size
        in_order = not self.shuffle or (self.steps_per_pass == 1 and world_size == 1)
        order = None
        for step in range(epoch * len(self), (epoch + 1) * len(self)):
            passes, at = divmod(step, self.steps_per_pass)
            start, stop = self._bounds[at]
            if in_order:
                yield slice(*(start + (stop - start) * each // world_size for each in (rank, rank + 1)))
                continue
            if order is None or at == 0:
                rng = np.random.default_rng([self.seed, passes])
                order = _permutation(self.n_rows, rng, self._tensors[0].device)
            # A rank with no row left repeats one: it must still take part in the gradient's reduction.
            yield order[min(start + rank, stop - 1) : stop : world_size]

    def _select(self, rows: Tensor | slice) -> Batch:
        if isinstance(rows, slice):
            batch = tuple([tensor[rows] for tensor in self._tensors])
        else:
            batch = tuple([tensor.index_select(0, rows) for tensor in self._tensors])
        return tuple(tensor.pin_memory() for tensor in batch) if self._pin else batch


def _permutation(count: int, rng: np.random.Generator, device: torch.device) -> Tensor:
    """A random order, made on `device`. Unlike that of `torch.randperm`, it is the same on every kind of GPU."""
    if device.type == "cpu":
        return torch.from_numpy(rng.permutation(count))
    keys = torch.arange(count, device=device)
    for factor in rng.integers(2**63, size=3).tolist():  # a multiply-xorshift hash of each position
        keys = (keys + 1) * (factor | 1)
        keys ^= keys >> 32
    return keys.argsort(stable=True)


def _cut(n_rows: int, size: int, world_size: int, *, even: bool) -> list[tuple[int, int]]:
    """The start and stop of each batch of one pass, all ranks' shares together."""
    count = max(1, math.ceil(n_rows / size))
    if even:
        return list(pairwise(n_rows * index // count for index in range(count + 1)))
    starts = [index * size for index in range(count)]
    if count > 1 and size > 2 * world_size:
        starts[-1] = min(starts[-1], n_rows - 2 * world_size)  # batch normalisation fails on a single row
    return list(pairwise([*starts, n_rows]))


def _fits(tensors: Batch, device: torch.device) -> bool:
    """Whether the tensors leave half of a CUDA device's free memory. Other devices share the host's memory."""
    return (
        device.type != "cuda" or 2 * sum(each.nbytes for each in tensors) < torch.cuda.mem_get_info(device)[0]
    )
