"""Finding the copies of a row, so that none is both trained on and scored. This is record linkage.

A copy need not be exact: an export may have added a column, and a cell or a label may have been corrected. Two rows
are copies when all of this holds.

1. They agree in more cells than chance allows (Fellegi and Sunter 1969). The frequencies of the values that they share
   give the number of other rows that would agree as well, if the columns were independent. These *chance matches*
   must be fewer than one, and few beside the matches that the table's rows do have.
2. They agree in most of what a row holds. Rows that only share a shop's address are that shop's separate sales.
3. Such pairs of rows mostly have equal labels, by Cohen's kappa. Otherwise they are repeated measurements.
4. If they differ at all, there is a gap between them and their next nearest rows. Columns are seldom independent, so a
   dense table has rows that are nearly equal by nature. But then it also has many that differ only a little more.

The last two are judged on all pairs that differ in the same number of cells. Copies of copies make one group.
"""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ..encoding.target import as_labels
from ..source import Indices, MemoryTable, as_raw
from .hashes import Hashes, RowIdentity, cell_bits, has_fractions, name_factors

Codes = NDArray[np.uint16]
Mask = NDArray[np.bool_]

_MOST_COLUMNS = 64  # a wider table's columns are merged into this many, to bound the time and the memory
_MOST_KEYS = 8  # blocking keys: the sets of columns that rows are sorted by, to bring copies side by side
_PAIRS_AT_ONCE = 1 << 15  # bounds the memory
_FALSE_DISCOVERY_RATE = 0.25  # generous, since keeping two rare rows together by mistake costs little
_LEAST_AGREEING_SHARE = 2 / 3  # of the columns' summed entropy, for the second condition
_LEAST_KAPPA = 0.5  # the labels' agreement must be nearer to perfect than to chance
# Where rows repeat more often than this, text that differs between them is a category.
_ROWS_PER_CATEGORY = 10
_PROBED_PAIRS = 9  # for the fourth condition, since each costs a pass over the table


def copy_groups(rows: Any, labels: Any) -> Indices | None:
    """A number for each row that its copies share, or None if no row has a copy.

    Args:
        rows: A frame or an array. Columns that merely name the rows do not count.
        labels: One for each row.
    """
    return find_copies(RowIdentity(MemoryTable(as_raw(rows)), as_labels(labels)))


def find_copies(identity: RowIdentity) -> Indices | None:
    """`copy_groups` for a table of any size."""
    if not identity.sample:
        return None
    table = _CodedTable(identity)
    pairs = np.concatenate([*map(table.mostly_agreeing, table.candidate_pairs())], axis=1)
    pairs = pairs[:, np.unique(pairs[0] * table.n_rows + pairs[1], return_index=True)[1]]
    chance_matches = np.concatenate([*map(table.chance_matches, _in_blocks(pairs))])
    n_matched = len(np.unique(pairs[1, chance_matches < 1]))
    pairs = pairs[:, chance_matches < min(1, _FALSE_DISCOVERY_RATE * n_matched / (table.n_rows - n_matched))]
    if not pairs.size:
        return None
    n_differing = (table.codes[:, pairs[0]] != table.codes[:, pairs[1]]).sum(0)
    _, labels, counts = np.unique(identity.label_hashes, return_inverse=True, return_counts=True)
    accepted, gap_found = [], False
    for count in np.unique(n_differing)[::-1]:
        alike = pairs[:, n_differing == count]
        if _kappa(labels[alike], counts / len(labels)) > _LEAST_KAPPA:
            # Once pairs that differ in more cells have shown a gap, closer pairs need not show one.
            gap_found = gap_found or not count or table.stand_apart(alike)
            accepted += [alike] * gap_found
    return linked_groups(np.concatenate(accepted, axis=1), table.n_rows) if accepted else None


def find_exact_copies(identity: RowIdentity) -> Indices | None:
    """As `find_copies`, for rows that are equal in every cell and in their label.

    Stored runs find their held-out rows by this rule, so its numbers must stay as they are.
    """
    if not (names := [*identity.sample]):
        return None
    hashes = identity.hashes(names)
    _, firsts, groups = np.unique(hashes, return_index=True, return_inverse=True)
    of_cells, sampled = hashes - identity.label_hashes, hashes[identity.sampled]
    # Rows that repeat under different labels are repeated measurements.
    if len(firsts) == len(hashes) or _repeats(of_cells[firsts]).size > 0.1 * _repeats(of_cells).size:
        return None
    # Where as many rows differ in just one cell, equal rows are chance.
    bits = np.concatenate([*cell_bits(identity.table.take(identity.sampled), names)], axis=1)
    repeats = [_repeats(sampled - each) for each in (np.uint64(0), *bits * name_factors(names)[:, None])]
    equal, *but_one_cell = (counts @ (counts - 1) for counts in repeats)
    if len(names) > 1 and sum(but_one_cell) - len(names) * equal >= equal:
        return None
    # The levels of a designed experiment repeat too. Measurements, which have fractions, seldom do.
    fractions = sum(map(has_fractions, identity.sample.values()))
    levels = fractions < 2 if len(hashes) > 10 * len(firsts) else len(names) == 1 and not fractions
    return None if levels else groups


def linked_groups(pairs: Indices, count: int) -> Indices:
    """A number for each of `count` items, which those share that `pairs` (2, pairs) link directly or through others."""
    links = coo_array((np.ones(pairs.shape[1], bool), (pairs[0], pairs[1])), shape=(count, count))
    return connected_components(links.tocsr(), directed=False)[1].astype(np.intp)


class _CodedTable:
    """A table as a 16-bit hash of each cell. Hashes that collide count as one value, and so as chance.

    Attributes:
        codes: (columns, rows)
        entropy: Each column's entropy, in nats.
    """

    def __init__(self, identity: RowIdentity) -> None:
        names = [*identity.sample]
        self.codes = np.concatenate(
            [_codes(bits, names) for chunk in identity.table.chunks() for bits in cell_bits(chunk, names)],
            axis=1,
        )
        n_columns, self.n_rows = self.codes.shape
        self._counts = np.array([np.bincount(each, minlength=1 << 16) for each in self.codes], np.int32)
        shares = (counts[counts > 0] / self.n_rows for counts in self._counts)
        self.entropy = np.array([-each @ np.log(each) for each in shares], np.float32)
        self._exact_pairs = _equal_pairs(self._hash(np.arange(n_columns), slice(None)))
        self._distinct = np.delete(np.arange(self.n_rows), self._exact_pairs[1])
        self._powers = self._evidence_powers([*identity.sample.values()])

    def candidate_pairs(self) -> Iterator[Indices]:
        """Blocks of pairs (2, pairs), the earlier row first: rows that are equal, or equal in some key."""
        for pairs in chain([self._exact_pairs], map(self._sharing, self._keys())):
            yield from _in_blocks(pairs)

    def mostly_agreeing(self, pairs: Indices) -> Indices:
        return pairs[:, self.entropy @ self._agree(pairs) >= _LEAST_AGREEING_SHARE * self.entropy.sum()]

    def chance_matches(self, pairs: Indices) -> NDArray[np.float64]:
        """For each pair, how many rows would be expected to agree with its first as well as its second does."""
        agree = self._agree(pairs)
        log_shares = np.log(np.take_along_axis(self._counts, self.codes.take(pairs[0], 1), 1) / self.n_rows)
        # A row could have agreed in any other set of as many cells.
        sets = np.array([math.comb(len(agree), each) for each in range(len(agree) + 1)], float)
        return np.asarray(self.n_rows * sets[agree.sum(0)] * np.exp(self._powers @ (log_shares * agree)))

    def stand_apart(self, pairs: Indices) -> bool:
        """The gap test of the fourth condition, on a few of the `pairs`.

        The distance between two rows is the summed entropy of the columns in which they differ. A pair passes if
        doubling its distance less than doubles the number of rows within it. Most pairs must pass.
        """
        apart = []
        for first, second in pairs.T[:: math.ceil(pairs.shape[1] / _PROBED_PAIRS)]:
            distances = np.zeros(self.n_rows, np.float32)
            for entropy, codes in zip(self.entropy, self.codes, strict=True):
                distances += (codes != codes[first]) * entropy
            distance = distances[second]
            beyond = distance + max(distance, self.entropy.max())  # twice as far, and at least one more cell
            near, further = (np.count_nonzero(distances <= each) - 1 for each in (distance, beyond))
            apart.append(further < 2 * near)
        return bool(np.mean(apart) > 0.5)

    def _agree(self, pairs: Indices) -> Mask:
        return np.asarray(self.codes.take(pairs[0], 1) == self.codes.take(pairs[1], 1))

    def _evidence_powers(self, columns: list[Any]) -> NDArray[np.float64]:
        """The power of each column's frequency in the chance of a match. It is 1, with two exceptions.

        A lone column of measurements gets 2: its own frequencies would explain all its ties, yet measurements seldom
        tie. Text that names each of a few often repeated rows gets 0, since it is a category.
        """
        if len(columns) == 1 and has_fractions(columns[0]):
            return np.full(1, 2.0)
        is_text = np.array([each.dtype.kind not in "biufmM" for each in columns[:_MOST_COLUMNS]])
        names_each = np.count_nonzero(self._counts, axis=1) > 0.9 * len(self._distinct)
        repeat_often = self.n_rows > _ROWS_PER_CATEGORY * len(self._distinct)
        return np.where(is_text & names_each & repeat_often, 0.0, 1.0)

    def _keys(self) -> Iterator[Indices]:
        """The blocking keys: runs of columns, each just long enough that few rows agree in all of them by chance."""
        count, enough = len(self.codes), math.log(self.n_rows / _FALSE_DISCOVERY_RATE)
        for start in np.unique(np.arange(_MOST_KEYS) * count // _MOST_KEYS):
            columns = np.roll(np.arange(count), -start)
            if (length := 1 + self.entropy[columns].cumsum().searchsorted(enough)) < count:
                yield columns[:length]

    def _sharing(self, key: Indices) -> Indices:
        return self._distinct[_equal_pairs(self._hash(key, self._distinct))]

    def _hash(self, columns: Indices, rows: Indices | slice) -> Hashes:
        factors = name_factors(map(str, columns))
        return np.asarray(
            sum(self.codes[at, rows] * factor for at, factor in zip(columns, factors, strict=True))
        )


def _codes(bits: Hashes, names: list[str]) -> Codes:
    """Multiplicative hashing to 16 bits. It keeps the top ones, which depend on all bits of a product's factors."""
    mixed = bits * name_factors(names)[:, None]
    merged = mixed[:_MOST_COLUMNS]
    for start in range(_MOST_COLUMNS, len(mixed), _MOST_COLUMNS):
        merged[: len(mixed) - start] += mixed[start : start + _MOST_COLUMNS]
    return (merged >> np.uint64(48)).astype(np.uint16)


def _repeats(hashes: Hashes) -> Indices:
    """How often each hash occurs, of those that occur more than once."""
    counts = np.unique(hashes, return_counts=True)[1]
    return counts[counts > 1]


def _in_blocks(pairs: Indices) -> list[Indices]:
    return np.array_split(pairs, 1 + pairs.shape[1] // _PAIRS_AT_ONCE, axis=1)


def _equal_pairs(hashes: Hashes) -> Indices:
    """(2, pairs): each position whose hash occurs again, and the next position that has it."""
    order = hashes.argsort()  # several times as fast as a stable sort, which only the ties need
    repeats = np.diff(hashes[order]) == 0
    tied = np.append(repeats, False) | np.append(False, repeats)
    rows = np.sort(order[tied])
    order[tied] = rows[hashes[rows].argsort(kind="stable")]
    return np.stack([order[:-1][repeats], order[1:][repeats]])


def _kappa(labels: Indices, shares: NDArray[np.float64]) -> float:
    """Cohen's kappa of pairs of labels (2, pairs). One is added to its denominator, so a lone pair proves nothing."""
    by_chance = shares[labels].sum() / 2
    return float(((labels[0] == labels[1]).sum() - by_chance) / (labels.shape[1] - by_chance + 1))
