"""How releases 0.1.0 and 0.2.0 split a table. Their stored runs must find their own held-out rows and folds again."""

from functools import cached_property
from typing import Any

import numpy as np

from ..source import Indices
from .hashes import Hashes, cell_bits, has_fractions, name_factors
from .history import FEWEST_DAYS, Times
from .splitter import Splitter, group_numbers


class SecondRules(Splitter):
    """0.2.0 knew exact copies and strictly ordered dates, neither in `fold`, and parted fewer than ten groups."""

    _fewest_inner_groups = 10

    @cached_property
    def copies(self) -> Indices | None:
        identity = self.identity
        if not (names := [*identity.sample]):
            return None
        hashes = identity.hashes(names)
        _, firsts, groups = np.unique(hashes, return_index=True, return_inverse=True)
        of_cells, sampled = hashes - identity.label_hashes, hashes[identity.sampled]
        if len(firsts) == len(hashes) or _repeats(of_cells[firsts]) > 0.1 * _repeats(of_cells):
            return None
        bits = np.concatenate([*cell_bits(identity.table.take(identity.sampled), names)], axis=1)
        equal = _pairs(sampled)
        but_one_cell = (_pairs(sampled - each) - equal for each in bits * name_factors(names)[:, None])
        if len(names) > 1 and sum(but_one_cell) >= equal:
            return None
        fractions = sum(map(has_fractions, identity.sample.values()))
        levels = fractions < 2 if len(hashes) > 10 * len(firsts) else len(names) == 1 and not fractions
        return None if levels else groups

    @cached_property
    def together(self) -> Indices | None:
        return self.copies if self.groups is None else self.groups

    @property
    def _together_in_folds(self) -> Indices | None:
        return self.groups

    def _is_history(self, times: Times, in_folds: bool) -> bool:
        days = np.floor(times[self._rows][~np.isnan(times[self._rows])])
        in_order = (np.diff(days) >= 0).all() or (np.diff(days) <= 0).all()
        return bool(in_order and not in_folds and len(np.unique(days)) >= FEWEST_DAYS)

    def _group_numbers(self, cells: Any) -> Indices:
        return group_numbers(cells)


class FirstRules(SecondRules):
    """0.1.0 knew neither copies nor histories."""

    @cached_property
    def copies(self) -> Indices | None:
        return None

    def _is_history(self, times: Times, in_folds: bool) -> bool:
        return False


SPLITTERS: dict[int, type[Splitter]] = {1: FirstRules, 2: SecondRules}
"""By `Schema.row_rules`."""


def _repeats(hashes: Hashes) -> int:
    return int((np.unique(hashes, return_counts=True)[1] > 1).sum())


def _pairs(hashes: Hashes) -> int:
    counts = np.unique(hashes, return_counts=True)[1]
    return int(counts @ (counts - 1)) // 2
