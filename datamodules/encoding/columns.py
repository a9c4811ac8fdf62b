"""What the training rows show of one column: the range and scale of its numbers, or its categories."""

import re
import unicodedata
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..reading.spelling import (
    LARGE_DIGITS,
    MISSING,
    PLAIN,
    ColumnType,
    Kind,
    Spelling,
    category_key,
    category_keys,
    is_short_code,
)
from .derived import PART_SCALES, DatePart, Statistic, date_part, read_statistics, weekday
from .scaling import LARGEST, Floats, Scaling

UNSEEN = -1.0
FEW_CATEGORIES = 32
MAX_CATEGORIES = 200  # features for one column; its rarer categories get none
#: The reasons to leave a column out that lose nothing.
UNINFORMATIVE = ("ignored", "constant", "empty")
_UNREAD_FORMS = {
    "dates or times in an unknown format": r"(?<!:)\b\d\d?:\d\d\b(?!:\w+:)|^(\D+ )?\d\d?\W+[^\W\d]\D+(19|20)\d\d\b",
    "numbers in an unknown format": r"^\D{0,6}\d+([ ',.]\d{3})*[.,]\d+\D{0,8}$",
}
_NUMBERS = ColumnType("number")
_WEEKDAY_CODES = torch.arange(7, device="cpu")[:, None]


@dataclass(frozen=True)
class Column:
    """A column that the model uses.

    A cell's *value* is a float: the number itself, a date's days since 1970 on its local clock, or a category's
    position in ``categories`` (-1 for any other). A missing cell's value is NaN.

    Attributes:
        name: As in the training table.
        kind: "number", "date" or "category".
        flag_missing: Training had missing cells, so one feature marks them.
        scaling: Value to feature. None for categories, and where only being missing tells rows apart.
        minimum, maximum, whole: The training values' range, and whether all were whole numbers.
        categories: Those that the model tells apart, most frequent first.
        spelling: How its numbers or dates are written as text.
        n_flags: How many of the categories have a feature of their own, if not all.
        held: A date beyond the training range counts as that range's end, ``scaling.lower`` or ``scaling.upper``.
        parts: Those of a date that have features: "weekday", "season" and "hour".
        statistics: Its target statistics.
        variants: The other ways in which the table wrote these categories or a missing cell, such as "RED " or " ?".

    Example:
        >>> Column("city", "category", categories=("Oslo", "Rome")).codes(["ROME", "Bonn"])
        [1, -1.0]
    """

    name: str
    kind: Kind
    flag_missing: bool = False
    scaling: Scaling | None = None
    minimum: float = 0.0
    maximum: float = 0.0
    whole: bool = False
    categories: tuple[str, ...] = ()
    spelling: Spelling = PLAIN
    n_flags: int | None = None
    held: bool = False
    parts: tuple[DatePart, ...] = ()
    statistics: tuple[Statistic, ...] = ()
    variants: tuple[str, ...] = field(default=(), compare=False)  # changes no encoding

    @property
    def flagged(self) -> tuple[str, ...]:
        return self.categories[: self.n_flags]

    def derive(self, role: str, code: int | slice, values: Tensor) -> Tensor:
        """The number behind a derived feature, in its own units, (rows,). For a slice of codes, (codes, rows)."""
        if role in PART_SCALES:
            return date_part(role, values)[None][code]
        if role == "weekday":
            return (weekday(values) == _WEEKDAY_CODES[code]).double()
        return read_statistics(self.statistics, values)[code]

    def derived_scale(self, role: str, code: int) -> tuple[float, float]:
        """The ``origin`` and the ``unit`` in: feature = (number - origin) / unit."""
        return (
            (0.0, self.statistics[code].spread) if role == "statistic" else PART_SCALES.get(role, (0.0, 1.0))
        )

    @cached_property
    def type(self) -> ColumnType:
        words = tuple(each for each in MISSING if each in self._spelled)
        short = [category_key(each) for each in self.categories if is_short_code(each)]
        return ColumnType(self.kind, self.spelling, words, len(set(short)) < len(short))

    def codes(self, texts: list[str]) -> list[float]:
        """The values of trimmed cells that are not missing. The same spelling wins, and failing that the same key."""
        spelled = self._spelled
        return [
            spelled[text] if text in spelled else self.keys.get(category_key(text), UNSEEN) for text in texts
        ]

    def written_values(self) -> dict[str, float]:
        """The value of each category's name, variant and spelling of "missing", for an exact lookup of a cell."""
        written = [*self.categories, *self.variants, *MISSING]
        texts = [unicodedata.normalize("NFC", each.strip()) for each in written]
        gaps = set(MISSING).difference(self.type.words)
        return {
            each: np.nan if text in gaps else float(code)
            for each, text, code in zip(written, texts, self.codes(texts), strict=True)
        }

    @cached_property
    def keys(self) -> dict[str, int]:
        return category_keys(self.categories)

    @cached_property
    def _spelled(self) -> dict[str, int]:
        return {text: code for code, text in enumerate(self.categories)}


def fit_numbers(
    name: str, values: NDArray[Any], weights: Floats | None, column: ColumnType = _NUMBERS
) -> Column | str:
    """The column that these values make, or the reason to leave it out."""
    values = values.astype(np.float64, copy=False)
    missing = False
    if not (finite := np.isfinite(values)).all():
        missing = bool(np.isnan(values).any())
        values, weights = values[finite], None if weights is None else weights[finite]
    if not len(values):
        return "empty"
    ordered = np.sort(values)
    # Most columns repeat their values, so each is kept once, with the weight of all its rows.
    ends = np.concatenate([[0], np.flatnonzero(ordered[1:] != ordered[:-1]) + 1, [len(ordered)]])
    weights = (
        ends[1:] - ends[:-1] if weights is None else np.add.reduceat(weights[values.argsort()], ends[:-1])
    )
    ordered = ordered[ends[:-1]].clip(-LARGEST, LARGEST)
    low, high = float(ordered[0]), float(ordered[-1])
    # A spread of a few roundings is noise, and standardising would blow it up.
    constant = high - low <= max(4 * np.spacing(abs(high)), 1 / LARGEST)
    if constant and not missing:
        return "constant"
    spelling = column.spelling
    if column.kind == "number" and spelling.percent is None and max(-low, high) > 2:
        spelling = replace(spelling, percent=False)  # these are no shares, so a later 5% may not mean 0.05
    if column.kind == "number" and max(-low, high) >= 10 ** (LARGE_DIGITS - 1):
        spelling = replace(spelling, magnitudes=True)
    scaling = None if constant else Scaling.fit(ordered, weights)
    whole = bool((ordered == np.floor(ordered)).all())
    return Column(name, column.kind, missing, scaling, low, high, whole, (), spelling)


def fit_categories(
    name: str, found: list[str], codes: NDArray[np.intp], *, forced: bool, sampled: float | None
) -> Column | str:
    """The same for a column's different texts, and each cell's position among them, or -1 if it is missing.

    Args:
        sampled: The share of the training rows that these are, if statistics will follow. Then all categories stay.
    """
    counts = np.bincount(codes[codes >= 0], minlength=len(found))
    found, counts = [text for text, count in zip(found, counts, strict=True) if count], counts[counts > 0]
    present = int(counts.sum())
    missing = present < len(codes)
    if not found:
        return "empty"
    if len(found) == 1 and not missing:
        return "constant"
    # Flags need more rows for each category than a statistic does. A sample shows fewer repeats than its table has.
    most = present / 2 if sampled is None else present * (1 - 0.2 * sampled)
    mostly_unique = len(found) > max(FEW_CATEGORIES, most) or len(found) == present >= 5
    if mostly_unique and not forced:
        return _describe_unique(found[:200])
    # Among many categories, one that training barely saw could only be memorised.
    fewest = 1 if len(found) <= FEW_CATEGORIES else max(2, present // 2000)
    ranked = tuple(text for _, text in sorted(zip((-counts).tolist(), found, strict=True)))
    n_flags = min(int((counts >= fewest).sum()), MAX_CATEGORIES)
    if sampled is not None and len(found) > FEW_CATEGORIES:
        return Column(name, "category", missing, categories=ranked, n_flags=max(1, n_flags))
    return (
        Column(name, "category", missing, categories=ranked[:n_flags]) if n_flags else "only rare categories"
    )


def _describe_unique(texts: list[str]) -> str:
    """What a column holds whose cells hardly repeat."""
    short = [text for text in texts if len(text) < 60]
    for description, pattern in _UNREAD_FORMS.items():
        if 2 * sum(bool(re.search(pattern, text)) for text in short) > len(texts):
            return description
    return "free text" if np.mean([len(text.split()) for text in texts]) > 3 else "identifier"
