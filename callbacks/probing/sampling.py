"""A bounded sample of a loader's rows that a module's step can use, taken without disturbing the loader."""

import math
import random
from collections.abc import Iterable, Sequence, Sized
from contextlib import suppress
from copy import deepcopy
from itertools import islice
from typing import Any, Protocol, runtime_checkable

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from ..trainer.internals import prepare_batch
from .batches import copied, count_bytes, count_rows, joined, shortened, tensors_within
from .probe import NoLossError, Probe, Scorable
from .progress import with_progress
from .sandbox import is_hookable_leaf, own_randomness, sandbox

MOST_BYTES = 2**28  # the sample stays in memory for the whole run
POSITIONS_PER_ROW = 8  # each token costs as much to measure as a row of a table
_ACTIVATIONS_PER_PASS = 2**22  # batches are joined up to this size, under which a pass is mostly overhead
_LINEARITY = 0.1  # the tolerance within which a loss counts as proportional to the number of rows


@runtime_checkable
class Sampleable(Protocol):
    """A loader that holds its whole table, on every rank."""

    @property
    def n_rows(self) -> int: ...

    def sample(self, max_rows: int) -> Any:
        """One batch of at most `max_rows` rows: the same on every call and on every rank."""


class RowSample:
    """The batches that a callback looks at. They stay the same through a run, so losses are comparable.

    A stream cannot be read without advancing it, so its batches are kept as they go by (reservoir sampling).

    Args:
        exact: Whether to take `max_rows` rows however large they are. Otherwise the sample also ends at
            `MOST_BYTES`, and at `POSITIONS_PER_ROW` tokens for each of `max_rows`.
    """

    def __init__(self, trainer: Trainer, loader: Any, max_rows: int, seed: int, exact: bool = False) -> None:
        self.loader = loader
        self.is_stream = not isinstance(loader, Sampleable) and not _is_indexed(loader)
        self._trainer = trainer
        self._max_rows = max_rows
        self._most_bytes = math.inf if exact else MOST_BYTES
        self._most_positions = math.inf if exact else POSITIONS_PER_ROW * max_rows
        self._positions = 0
        self._own_rows = math.ceil(max_rows / trainer.world_size)
        self._seed = seed
        self._random = random.Random(seed)
        self._batches: list[Any] = []
        self._n_rows = 0
        self._summed = False
        self._example: Any = None
        self._reservoir: list[Any] = []
        self._passed_batches = self._passed_rows = self._passed_bytes = 0

    def __str__(self) -> str:
        rows = sum(map(count_rows, self._batches))
        return f"{rows:,} rows" + f" ({self._positions:,} tokens or positions)" * (self._positions > rows)

    @property
    def is_full(self) -> bool:
        """Whether a stream has passed more than the sample can hold."""
        return self._passed_rows >= self._own_rows or self._passed_bytes >= self._most_bytes

    def observe(self, batch: Any) -> None:
        """Give each passing batch of a stream the same chance to be in the sample."""
        if not self.is_stream or self._batches:
            return
        self._passed_batches += 1
        self._passed_rows += count_rows(batch)
        self._passed_bytes += count_bytes(batch)
        has_room = self._passed_rows <= self._own_rows and self._passed_bytes <= self._most_bytes
        if has_room or not self._reservoir:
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
                    self._fit_to_step(module)
        if not self._batches:
            return None
        return Probe(module, self._batches, self._n_rows, self._summed, self._example)

    @torch.no_grad()
    def _fit_to_step(self, module: LightningModule) -> None:
        """Keep the batches that an unknown step can use, and find out whether its loss is a sum over their rows."""
        batches, activations, self._positions = _usable(module, self._batches, self._most_positions)
        self._batches, self._example = batches, batches[0]
        short = Probe(module, batches[:1], 0).short_batch if shortened(batches[0]) else batches[0]
        self._summed = _sums_its_loss(module, short)
        # A small model's pass costs the same for many rows as for few, so join batches if that changes nothing.
        count = _ACTIVATIONS_PER_PASS * len(batches) // max(activations, 1)
        with suppress(Exception):  # batches of several shapes, or a step that takes only its own
            if count > 1 and batches[1:]:
                fewer = [joined(batches[start : start + count]) for start in range(0, len(batches), count)]
                losses = (Probe(module, each, 0, self._summed).loss() for each in (fewer, batches))
                if math.isclose(*losses, rel_tol=1e-5):
                    self._batches = fewer

    def _take(self) -> tuple[list[Any], int]:
        """The batches, on the module's device, and the rows in the whole loader, over all ranks."""
        if isinstance(self.loader, Sampleable):
            return [prepare_batch(self._trainer, self.loader.sample(self._max_rows))], self.loader.n_rows
        if self.is_stream:
            return self._gathered(self._reservoir, self._passed_rows)
        indices, n_rows = _draw_indices(self.loader, self._own_rows, self._random)
        drawn = DataLoader(self.loader.dataset, batch_sampler=indices, collate_fn=self.loader.collate_fn)
        batches = [prepare_batch(self._trainer, batch) for batch in _within_memory(drawn, self._most_bytes)]
        return self._gathered(batches, n_rows)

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


def _within_memory(batches: Iterable[Any], most_bytes: float) -> Iterable[Any]:
    held = 0
    for batch in batches:
        yield batch
        if (held := held + count_bytes(batch)) >= most_bytes:
            return


def _usable(
    module: LightningModule, batches: Sequence[Any], most_positions: float
) -> tuple[list[Any], int, int]:
    """The batches that the step does not skip, and their counts of activations and of positions.

    A layer that runs on every token of a sequence sees many positions for each row, so fewer batches may be taken.
    """
    probe = Probe(module, batches, 0)
    usable: list[Any] = []
    positions: dict[nn.Module, int] = {}
    activations = 0

    def count(layer: nn.Module, inputs: Any, output: Any) -> None:
        nonlocal activations
        activations += sum(tensor.numel() for tensor in tensors_within(output))
        if isinstance(layer, nn.Linear):
            positions[layer] = positions.get(layer, 0) + output.shape[:-1].numel()

    with probe.trial():
        for layer in filter(is_hookable_leaf, module.modules()):
            layer.register_forward_hook(count)
        for batch in with_progress(batches, "Sampling batches"):
            with suppress(NoLossError):
                probe.batch_loss(batch)
                usable.append(batch)
            if usable and max(positions.values(), default=0) >= most_positions:
                break
    if not usable:
        raise NoLossError(module)
    return usable, activations, max(positions.values(), default=0)


def _sums_its_loss(module: LightningModule, batch: Any) -> bool:
    """Whether the loss grows in step with the rows, as a sum does and a mean does not."""
    try:
        once, twice, thrice = (Probe(module, [joined([batch] * copies)], 0).loss() for copies in (1, 2, 3))
    except Exception:  # a batch that cannot be repeated, such as a graph: go by the usual, a mean
        return False
    rise = twice - once
    return abs(rise) > _LINEARITY * abs(once) and abs(thrice - twice - rise) < _LINEARITY * abs(rise)
