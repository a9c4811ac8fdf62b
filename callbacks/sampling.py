"""A bounded sample of a loader's rows, taken without disturbing the loader."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any, Protocol, runtime_checkable

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.data import extract_batch_size
from torch.utils.data import DataLoader, IterableDataset

from .internals import prepare_batch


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

    def __init__(self, trainer: Trainer, loader: Any, max_rows: int) -> None:
        self._trainer = trainer
        self._loader = loader
        self._max_rows = max_rows
        self._batches: list[Any] = []
        self._passing: list[Any] = []
        self._passed_rows = 0
        self.n_rows = 0
        """The rows in the whole loader, over all ranks. Known once `batches` has returned some."""
        self.is_stream = not isinstance(loader, Sampleable) and not _is_indexed(loader)

    def observe(self, batch: Any) -> None:
        if self.is_stream and not self._batches:
            if self._passed_rows < self._max_rows / self._trainer.world_size:
                self._passing.append(batch)
            self._passed_rows += extract_batch_size(batch)

    def batches(self) -> list[Any]:
        """Batches on the module's device, from all ranks. Empty while a stream has yet to pass."""
        if self._batches:
            return self._batches
        if isinstance(self._loader, Sampleable):
            self._batches = [prepare_batch(self._trainer, self._loader.sample(self._max_rows))]
            self.n_rows = self._loader.n_rows
        elif self.is_stream:
            self._gather(self._passing, self._passed_rows)
        else:
            batches, n_rows = _draw(self._loader, self._max_rows / self._trainer.world_size)
            self._gather([prepare_batch(self._trainer, batch) for batch in batches], n_rows)
        return self._batches

    def _gather(self, batches: list[Any], n_rows: int) -> None:
        shares: list[Any] = [(batches, n_rows)] * self._trainer.world_size
        if len(shares) > 1:
            torch.distributed.all_gather_object(shares, move_data_to_device(shares[0], "cpu"))
            shares = move_data_to_device(shares, self._trainer.strategy.root_device)
        self._batches = [batch for share, _ in shares for batch in share]
        self.n_rows = sum(rows for _, rows in shares)


def _is_indexed(loader: Any) -> bool:
    return (
        isinstance(loader, DataLoader)
        and not isinstance(loader.dataset, IterableDataset)
        and loader.batch_sampler is not None
    )


def _draw(loader: DataLoader[Any], max_rows: float) -> tuple[Iterable[Any], int]:
    """Random batches of a DataLoader, and its number of rows."""
    # The sampler says which rows are this loader's. Run a copy: it may own a generator or a position.
    assert loader.batch_sampler is not None
    index_batches = list(deepcopy(loader.batch_sampler, {id(loader.dataset): loader.dataset}))
    chosen: list[Any] = []
    rows = 0
    for position in torch.randperm(len(index_batches)).tolist():
        if rows >= max_rows:
            break
        chosen.append(index_batches[position])
        rows += len(chosen[-1])
    sample = DataLoader(loader.dataset, batch_sampler=chosen, collate_fn=loader.collate_fn)
    return sample, sum(map(len, index_batches))
