"""A bounded sample of a loader's rows, taken without disturbing the loader."""

import math
import random
from collections.abc import Iterable, Sequence, Sized
from copy import deepcopy
from itertools import islice
from typing import Any, Protocol, runtime_checkable

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from ..trainer.internals import prepare_batch
from .batches import copied, count_bytes, count_rows
from .probe import Probe, Scorable
from .randomness import own_randomness
from .sandbox import sandbox
from .step_traits import survey

MOST_BYTES = 2**28


@runtime_checkable
class Sampleable(Protocol):
    """A loader that holds its whole table, on every rank."""

    @property
    def n_rows(self) -> int: ...

    def sample(self, max_rows: int) -> Any:
        """One batch of at most `max_rows` rows: the same on every call and on every rank."""


class RowSample:
    """The batches that a callback looks at. They stay the same through a run, so their losses compare.

    A stream cannot be read twice without moving it, so its sample is kept from batches as they go by.
    """

    def __init__(self, trainer: Trainer, loader: Any, max_rows: int, seed: int) -> None:
        self.loader = loader
        self.is_stream = not isinstance(loader, Sampleable) and not _is_indexed(loader)
        self._trainer = trainer
        self._max_rows = max_rows
        self._own_rows = math.ceil(max_rows / trainer.world_size)
        self._seed = seed
        self._random = random.Random(seed)
        self._batches: list[Any] = []
        self._n_rows = 0
        self._summed = False
        self._reservoir: list[Any] = []
        self._passed_batches = self._passed_rows = self._passed_bytes = 0

    def observe(self, batch: Any) -> None:
        """Give each passing batch of a stream the same chance to be in the sample."""
        if not self.is_stream or self._batches:
            return
        self._passed_batches += 1
        self._passed_rows += count_rows(batch)
        self._passed_bytes += count_bytes(batch)
        if not self._reservoir or (self._passed_rows <= self._own_rows and self._passed_bytes <= MOST_BYTES):
            self._reservoir.append(copied(batch))
        elif (place := self._random.randrange(self._passed_batches)) < len(self._reservoir):
            self._reservoir[place] = copied(batch)

    def probe(self) -> Probe | None:
        """A probe on batches from all ranks, or None while a stream has yet to pass."""
        module = self._trainer.lightning_module
        if not self._batches:
            with own_randomness(self._seed, self._trainer.strategy.root_device):
                with sandbox(module):  # its transfer hooks run
                    self._batches, self._n_rows = self._take()
                if self._batches and not isinstance(module, Scorable):
                    self._batches, self._summed = survey(module, self._batches, self._max_rows)
        return Probe(module, self._batches, self._n_rows, self._summed) if self._batches else None

    def _take(self) -> tuple[list[Any], int]:
        """The batches, on the module's device, and the rows in the whole loader, over all ranks."""
        if isinstance(self.loader, Sampleable):
            return [prepare_batch(self._trainer, self.loader.sample(self._max_rows))], self.loader.n_rows
        if self.is_stream:
            return self._gathered(self._reservoir, self._passed_rows)
        indices, n_rows = _draw_indices(self.loader, self._own_rows, self._random)
        drawn = DataLoader(self.loader.dataset, batch_sampler=indices, collate_fn=self.loader.collate_fn)
        return self._gathered(
            [prepare_batch(self._trainer, batch) for batch in _within_memory(drawn)], n_rows
        )

    def _gathered(self, batches: list[Any], n_rows: int) -> tuple[list[Any], int]:
        shares: list[Any] = [(batches, n_rows)] * self._trainer.world_size
        if len(shares) > 1:
            torch.distributed.all_gather_object(shares, move_data_to_device(shares[0], "cpu"))
            shares = move_data_to_device(shares, self._trainer.strategy.root_device)
        # The ranks take turns, so that a sample which is cut short still has rows of each.
        longest = max(len(share) for share, _ in shares)
        turns = [share[place] for place in range(longest) for share, _ in shares if place < len(share)]
        return turns, sum(rows for _, rows in shares)


def _is_indexed(loader: Any) -> bool:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    if type(loader.batch_sampler) is BatchSampler:
        return isinstance(loader.batch_sampler.sampler, Sized)
    return isinstance(loader.batch_sampler, Sized)


def _draw_indices(loader: DataLoader[Any], max_rows: int, chance: random.Random) -> tuple[list[Any], int]:
    """The indices of random batches of a DataLoader, and its number of rows."""
    batcher: Any = loader.batch_sampler
    if type(batcher) is not BatchSampler:
        batches = _run_copy(batcher, loader)
        count = max(1, max_rows // max(map(len, batches)))
        return chance.sample(batches, min(count, len(batches))), sum(map(len, batches))
    rows = _rows_of(batcher.sampler, loader)
    chosen = chance.sample(rows, min(len(rows), max(max_rows, batcher.batch_size * batcher.drop_last)))
    return list(BatchSampler(chosen, batcher.batch_size, batcher.drop_last)), len(rows)


def _rows_of(sampler: Any, loader: DataLoader[Any]) -> Sequence[Any]:
    """This rank's rows. For torch's own samplers they do not depend on the epoch, and none counts twice."""
    if type(sampler) is DistributedSampler:
        return range(sampler.rank, len(sampler.dataset), sampler.num_replicas)  # type: ignore[arg-type]
    if type(sampler) in (SequentialSampler, RandomSampler):
        return range(len(sampler.data_source))
    return _run_copy(sampler, loader)


def _run_copy(sampler: Any, loader: DataLoader[Any]) -> list[Any]:
    # A copy, since a sampler may own a generator or a position.
    return list(islice(deepcopy(sampler, {id(loader.dataset): loader.dataset}), len(sampler)))


def _within_memory(batches: Iterable[Any]) -> Iterable[Any]:
    held = 0
    for batch in batches:
        yield batch
        if (held := held + count_bytes(batch)) >= MOST_BYTES:
            return
