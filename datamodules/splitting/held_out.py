"""Making sure that no score comes from rows which the model was trained on."""

import hashlib
import zlib
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ..encoding.target import has_label
from ..source import Indices, Source
from .hashes import Hashes, cell_hashes
from .splitter import Splitter

State = Mapping[str, Any]

_SKETCH_ROWS = 64  # estimates an overlap to about a tenth


class HeldOutGuard:
    """Records which rows a run trains on, and checks a later run's splits against that record.

    The record holds no row. "val" and "test" are checksums of those rows' positions. "cells" is a digest of the cells
    that the model uses, which stays the same however the file is saved again. "sketch" is a bottom-k MinHash sketch:
    the lowest hashes of the training rows, from which their overlap with another file can be estimated.

    Args:
        columns: The names of the columns that the model uses.
    """

    def __init__(
        self, source: Source, indices: Mapping[str, Indices], splitter: Splitter, columns: list[str]
    ) -> None:
        self._source, self._indices, self._splitter, self._columns = source, indices, splitter, columns

    def state(self) -> dict[str, Any]:
        splits = {name: zlib.crc32(self._indices[name].astype("<i8").tobytes()) for name in ("val", "test")}
        return {"origin": self._source.origin, "fingerprint": self._source.fingerprint} | splits | self._cells

    def is_training_data(self, trained: State) -> bool:
        """Whether the source is the one that `trained` records, changed or not. Rows in memory always may be."""
        return (
            trained["origin"] == self._source.origin
            or self._is_unchanged(trained)
            or (bool(self._cells) and _overlap(trained.get("sketch", []), self._hashes)[0] > 0.9)
        )

    def check_drawn(self, trained: State, splits: Iterable[str]) -> None:
        """Raises ValueError if a split drawn from the training data differs from the one that `trained` held out."""
        for split in splits:
            if self._source.origin is None or split in self._source.given or not len(self._indices[split]):
                continue
            if not self._is_unchanged(trained):
                raise ValueError(
                    f"{self._source.origin} has changed since the checkpoint was trained, so its held-out rows are "
                    f"no longer known. Restore it, train again, or give new rows as {split}_path."
                )
            if trained[split] != self.state()[split]:
                raise ValueError(
                    f"These {split} rows are not those that the checkpoint held out, so it may have been trained "
                    f"on them. Use its seed ({trained['seed']}), fractions and fold."
                )

    def check_given(self, trained: State, splits: Iterable[str]) -> list[str]:
        """Raises ValueError if a file of held-out rows holds the training rows. Returns a note if it holds some."""
        notes = []
        for split in sorted(self._source.given.keys() & splits):
            hashes = self._hashes[self._indices[split]]
            of_training, of_split = _overlap(trained.get("sketch", []), hashes)
            if of_training > 0.9 or trained.get("cells") == _digest(hashes):
                raise ValueError(
                    f"The {split} file holds the rows that the model is trained on, so its score would flatter. "
                    "Give a file of other rows, or let the training file's own held-out rows be scored."
                )
            if of_training > 0.05 and of_split > 0.2:
                notes.append(
                    f"About {of_split:.0%} of the {split} rows are training rows, which flatters the score."
                )
        return notes

    @property
    def _hashes(self) -> Hashes:
        return self._splitter.identity.hashes(self._columns)

    @cached_property
    def _cells(self) -> dict[str, Any]:
        source, train = self._source, self._indices["train"]
        if not (len(train) and (source.origin or source.given)):
            return {}
        own = has_label(source.labels)
        for rows in source.given.values():
            own[rows] = False
        lowest = np.unique(self._hashes[train])
        # Where rows are often equal by chance, finding some in another file would prove nothing, so no sketch is kept.
        distinctive = len(lowest) > 0.95 * self._splitter.count_originals(train)
        return {
            "cells": _digest(self._hashes[own]),
            "first_row": f"{cell_hashes(source.table.take(np.arange(1)), self._columns)[0]:x}",
            "sketch": [f"{each:x}" for each in lowest[:_SKETCH_ROWS].tolist() if distinctive],
        }

    def _is_unchanged(self, trained: State) -> bool:
        same_cells = "cells" in trained and trained["cells"] == self._cells.get("cells")
        return bool(same_cells or trained["fingerprint"] == self._source.fingerprint)


def _digest(hashes: Hashes) -> str:
    return hashlib.blake2b(hashes.astype("<u8").tobytes(), digest_size=8).hexdigest()


def _overlap(sketch: list[str], hashes: Hashes) -> tuple[float, float]:
    """Estimates what share of the training rows is among `hashes`, and what share of `hashes` was trained on."""
    known = np.array([int(each, 16) for each in sketch], np.uint64)
    low = np.unique(hashes[hashes <= known.max(initial=0)])
    shared = int(np.isin(low, known).sum())
    return shared / max(1, len(known)), shared / max(1, len(low))
