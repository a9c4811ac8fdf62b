"""One class for each kind of column: what training showed of it, how its cells become values, and its features.

A cell's *value* is one float, and NaN if the cell is missing. Each class says what its values mean.
"""

import math
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, ClassVar, Literal, Self, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..reading.cells import factorize, merge_spellings, to_arrow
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
    label_key,
)
from ..report import DataReport
from ..source import is_plain_number
from .calendar import date_text
from .features import (
    CategoryCode,
    CategoryFlag,
    Feature,
    Hour,
    MissingFlag,
    Season,
    TargetStatistic,
    Value,
    WeekdayFlag,
)
from .scaling import LARGEST, Floats, Scaling
from .statistics import Statistic

DatePart = Literal["weekday", "season", "hour"]

UNSEEN = -1.0
FEW_CATEGORIES = 32  # up to this many all get a flag, however rare; with more, a target statistic is tried

_MOST_FLAGS = 200  # for one column, so that it cannot fill the model's inputs
_ROWS_PER_RARE_ROW = 2000  # among many categories, one that is rarer than this could only be memorised
_LEAST_REPEATS = 0.2  # the share of cells that must repeat another, or a statistic has nothing to learn from
_RANGE_MARGIN = 0.25  # of the training range: new rows often pass its very ends, which deserves no warning
_PARTS = {"scaling": Scaling, "spelling": Spelling}  # the fields that hold one dataclass
_UNREAD_FORMS = {
    "dates or times in an unknown format": r"(?<!:)\b\d\d?:\d\d\b(?!:\w+:)|^(\D+ )?\d\d?\W+[^\W\d]\D+(19|20)\d\d\b",
    "numbers in an unknown format": r"^\D{0,6}\d+([ ',.]\d{3})*[.,]\d+\D{0,8}$",
}


class Column(ABC):
    """A column that the model uses. Each kind is a frozen dataclass, whose fields are what a checkpoint stores.

    Attributes:
        name: As in the training table.
        kind: "number", "date" or "category".
        heading: What the summary of a fit lists such columns under.
        flag_missing: Training had missing cells, so one feature marks them.
        scaling: From value to feature, if the values lie on a scale. Otherwise they are only a few ``levels``.
        categories, statistics: Empty for a kind that has none.

    Example:
        >>> from zoo.datamodules import Encoder
        >>> (city,) = Encoder.fit([["Oslo"], ["Rome"], ["OSLO"], ["Oslo"]]).columns
        >>> city.kind, city.categories, city.cell(1.0)
        ('category', ('Oslo', 'Rome'), 'Rome')
    """

    kind: ClassVar[Kind]
    heading: ClassVar[str]

    name: str
    flag_missing: bool
    scaling: Scaling | None = None
    categories: tuple[str, ...] = ()
    statistics: tuple[Statistic, ...] = ()

    @property
    @abstractmethod
    def type(self) -> ColumnType:
        """How a file's cells are read for this column."""

    @abstractmethod
    def read(self, cells: Any, report: DataReport) -> Floats | None:
        """The values of a pandas, numpy or Arrow column. None if its text must first be parsed, as ``type`` says."""

    def features(self, at: int) -> Iterator[Feature]:
        """The model's inputs from this column, which stands ``at`` among the encoder's."""
        if self.flag_missing:
            yield MissingFlag(at, self.name)
        for index in range(len(self.statistics)):
            yield TargetStatistic(at, self.name, index, self.statistics, self.categories)

    @property
    def may_derive(self) -> bool:
        """Whether derived features are worth trying for it."""
        return False

    @abstractmethod
    def cell(self, value: float) -> float | str | None:
        """A value as the user would write it."""

    @abstractmethod
    def cells(self, values: Floats) -> NDArray[Any]:
        """Values as a column of a frame, which reads as those values again."""

    @abstractmethod
    def levels(self, most: int) -> Floats:
        """For a column with no ``scaling``, its values, the most frequent first."""

    @property
    def expected_range(self) -> tuple[float, float]:
        """A value outside it is reported as beyond the training range."""
        return -math.inf, math.inf

    @property
    def typical(self) -> float:
        return self.scaling.center if self.scaling else float(self.levels(1)[0])

    @abstractmethod
    def made_up(self, rng: np.random.Generator, count: int) -> Floats:
        """Random values like the training rows', none of them missing."""

    @staticmethod
    def from_dict(state: dict[str, Any]) -> "Column":
        """The inverse of ``as_state``."""
        kind = COLUMN_KINDS[state["kind"]]
        own = {each.name: state[each.name] for each in fields(kind)}
        own |= {name: part(**own[name]) for name, part in _PARTS.items() if own.get(name)}
        if "statistics" in own:
            own["statistics"] = tuple(Statistic(**each) for each in own["statistics"])
        return cast(Column, kind(**own))


@dataclass(frozen=True)
class NumberColumn(Column):
    """A cell's value is the number itself.

    Attributes:
        scaling: None if training saw a single number, so that only being missing tells rows apart.
        minimum, maximum, whole: The training values' range, and whether all were whole numbers.
        spelling: How the cells are written when they come as text.
    """

    kind: ClassVar[Kind] = "number"
    heading = "Numbers"

    name: str
    flag_missing: bool = False
    scaling: Scaling | None = None
    minimum: float = 0.0
    maximum: float = 0.0
    whole: bool = False
    spelling: Spelling = PLAIN

    @classmethod
    def fit(
        cls, name: str, values: NDArray[Any], weights: Floats | None, spelling: Spelling = PLAIN
    ) -> Self | str:
        """The column that these training values make, or the reason to leave it out."""
        values = values.astype(np.float64, copy=False)
        missing = False
        if not (finite := np.isfinite(values)).all():
            missing = bool(np.isnan(values).any())
            values, weights = values[finite], None if weights is None else weights[finite]
        if not len(values):
            return "empty"
        # Most columns repeat their values, so each is kept once, with the weight of all its rows.
        ordered, counts = np.unique(values, return_counts=True)
        starts = counts.cumsum() - counts
        totals = (
            counts.astype(float) if weights is None else np.add.reduceat(weights[values.argsort()], starts)
        )
        ordered = ordered.clip(-LARGEST, LARGEST)
        low, high = float(ordered[0]), float(ordered[-1])
        # Values that differ by a few rounding errors are equal: standardising would blow up that noise.
        constant = high - low <= max(4 * np.spacing(abs(high)), 1 / LARGEST)
        if constant and not missing:
            return "constant"
        scaling = None if constant else Scaling.fit(ordered, totals)
        whole = bool((ordered == np.floor(ordered)).all())
        return cls(name, missing, scaling, low, high, whole, cls._settled(spelling, max(-low, high)))

    @staticmethod
    def _settled(spelling: Spelling, largest: float) -> Spelling:
        """The spelling, with the meaning of a later 5% or 3M decided from the size of the training values."""
        if spelling.percent is None and largest > 2:
            spelling = replace(spelling, percent=False)  # these are no shares, so 5% may not mean 0.05
        return replace(spelling, magnitudes=True) if largest >= 10 ** (LARGE_DIGITS - 1) else spelling

    @cached_property
    def type(self) -> ColumnType:
        return ColumnType(self.kind, self.spelling)

    def read(self, cells: Any, report: DataReport) -> Floats | None:
        return getattr(cells, "values", cells) if is_plain_number(getattr(cells, "dtype", None)) else None

    def value_feature(self, at: int) -> Value:
        assert self.scaling
        return Value(at, self.name, self.scaling, self.scaling.squash)

    def features(self, at: int) -> Iterator[Feature]:
        if self.scaling:
            yield self.value_feature(at)
        yield from super().features(at)

    def cell(self, value: float) -> float | str | None:
        if not math.isfinite(value):
            return None if math.isnan(value) else str(value)  # JSON has no infinity
        return int(value) if value.is_integer() and abs(value) < 1e15 else value

    def cells(self, values: Floats) -> NDArray[Any]:
        return values

    def levels(self, most: int) -> Floats:
        return np.array([self.minimum])

    @property
    def expected_range(self) -> tuple[float, float]:
        margin = _RANGE_MARGIN * (self.maximum - self.minimum)
        return self.minimum - margin, self.maximum + margin

    def made_up(self, rng: np.random.Generator, count: int) -> Floats:
        if not self.scaling:
            return np.zeros(count)
        return np.clip([*map(self.scaling.invert, rng.normal(size=count))], self.minimum, self.maximum)

    def refuse_bare_percentages(self, values: Floats) -> None:
        """Raises ValueError if a column that was trained on 12% is now given only numbers such as 12."""
        given = np.abs(values[np.abs(values) > 0])
        if self.spelling.percent and len(given) and given.min() >= max(1, 2 * self.maximum):
            raise ValueError(
                f"{self.name!r} held percentages up to {self.maximum:.0%}, so {given[0]:g} would mean "
                f"{given[0]:.0%}. Write {given[0]:g}% or {given[0] / 100:g}."
            )


@dataclass(frozen=True)
class DateColumn(NumberColumn):
    """A cell's value is its days since 1970 on the column's local clock, with the time of day as the fraction.

    Attributes:
        held: A date beyond the training range counts as that range's end, ``scaling.lower`` or ``scaling.upper``.
        parts: The parts of the date that have features.
        is_time: It is the table's *time axis*, along which forecasts continue a model's answers.
        yearly: The user has declared a yearly season along it.
    """

    kind = "date"
    heading = "Dates"

    held: bool = False
    parts: tuple[DatePart, ...] = ()
    statistics: tuple[Statistic, ...] = ()
    is_time: bool = False
    yearly: bool = False

    @staticmethod
    def _settled(spelling: Spelling, largest: float) -> Spelling:
        return spelling

    def read(self, cells: Any, report: DataReport) -> None:
        return None

    def value_feature(self, at: int) -> Value:
        value = super().value_feature(at)
        whole_days = float(math.floor(value.scaling.lower)), float(math.ceil(value.scaling.upper))
        return replace(value, is_date=True, within=whole_days if self.held else None)

    def features(self, at: int) -> Iterator[Feature]:
        for part in self.parts:
            if part == "weekday":
                yield from (WeekdayFlag(at, self.name, day) for day in range(7))
            else:
                yield (Season if part == "season" else Hour)(at, self.name)
        yield from super().features(at)

    @property
    def may_derive(self) -> bool:
        """A bare time of day is read as a moment on the first day of 1970, and has no calendar."""
        return self.scaling is not None and (self.minimum < 0 or self.maximum > 1)

    def cell(self, value: float) -> str | None:
        return None if math.isnan(value) else date_text(value)

    def cells(self, values: Floats) -> NDArray[Any]:
        return np.round(values * 86_400_000).astype("datetime64[ms]")


@dataclass(frozen=True)
class CategoryColumn(Column):
    """A cell's value is its position in ``categories``, or ``UNSEEN`` for any other text.

    Attributes:
        categories: The texts that the model tells apart, the most frequent first.
        n_flags: How many of them have a flag of their own, if not all.
        n_embedded: How many of them the model learns an embedding for. Those with neither share the ``statistics``.
        variants: The other ways in which the table wrote these categories or a missing cell, such as "RED " or " ?".
            Only exports use them, since an exported file can look a text up but cannot normalise it.
    """

    kind = "category"
    heading = "Categories"

    name: str
    flag_missing: bool = False
    categories: tuple[str, ...] = ()
    n_flags: int | None = None
    statistics: tuple[Statistic, ...] = ()
    variants: tuple[str, ...] = field(default=(), compare=False)
    n_embedded: int = 0

    @classmethod
    def fit(
        cls, name: str, cells: pa.Array, read_as: ColumnType, *, forced: bool, sampled: float | None
    ) -> Self | str:
        """The column that these training cells make, or the reason to leave it out.

        Letter case and spacing are ignored, unless nothing else tells the cells apart, as in AA, Aa and aa.

        Args:
            forced: The user has declared it categorical.
            sampled: The share of the training rows that these are, if target statistics will follow. Then even
                the categories that are too rare for a flag are kept.
        """
        found, codes = factorize(cells, read_as.words)
        keys = [each if read_as.cased_codes and is_short_code(each) else category_key(each) for each in found]
        if len({keys[at] for at in np.unique(codes[codes >= 0])}) == 1:
            keys = [*map(label_key, found)]
        found, codes = merge_spellings(found, codes, keys)
        counts = np.bincount(codes[codes >= 0], minlength=len(found))
        found, counts = [text for text, count in zip(found, counts, strict=True) if count], counts[counts > 0]
        present = int(counts.sum())
        missing = present < len(codes)
        if not found:
            return "empty"
        if len(found) == 1 and not missing:
            return "constant"
        # Flags need two rows a category, and a statistic fewer. A sample shows fewer repeats than its table has.
        most = present / 2 if sampled is None else present * (1 - _LEAST_REPEATS * sampled)
        if not forced and (len(found) > max(FEW_CATEGORIES, most) or len(found) == present >= 5):
            return _describe_unique(found[:200])
        ranked = tuple(text for _, text in sorted(zip((-counts).tolist(), found, strict=True)))
        if len(found) <= FEW_CATEGORIES:
            return cls(name, missing, ranked)
        n_flags = min(int((counts >= max(2, present // _ROWS_PER_RARE_ROW)).sum()), _MOST_FLAGS)
        if sampled is not None:
            return cls(name, missing, ranked, max(1, n_flags))
        return cls(name, missing, ranked[:n_flags]) if n_flags else "only rare categories"

    def with_variants(self, written: set[str]) -> Self:
        """Records those of the texts that are other ways to write a category or a missing cell."""
        others = sorted(written.difference(self.categories, MISSING))
        known = self.read(pa.array(others, pa.string()), DataReport()) != UNSEEN
        return replace(self, variants=tuple(compress(others, known)))

    @property
    def flagged(self) -> tuple[str, ...]:
        return self.categories[: self.n_flags]

    @property
    def n_told_apart(self) -> int:
        """How many categories the model knows by name, through a flag or an embedding."""
        return max(len(self.flagged), self.n_embedded)

    @cached_property
    def type(self) -> ColumnType:
        words = tuple(each for each in MISSING if each in self._codes)
        short = [category_key(each) for each in self.categories if is_short_code(each)]
        return ColumnType(self.kind, PLAIN, words, len(set(short)) < len(short))

    def read(self, cells: Any, report: DataReport) -> Floats:
        found, positions = factorize(to_arrow(cells), self.type.words)
        values = np.array([*(codes := self.codes(found)), np.nan]).take(positions)
        if UNSEEN in codes:
            report.count("unseen", self.name, np.count_nonzero(values == UNSEEN))
        return values

    def features(self, at: int) -> Iterator[Feature]:
        yield from (CategoryFlag(at, self.name, *each) for each in enumerate(self.flagged))
        if self.n_embedded:
            yield from (CategoryCode(at, self.name, self.n_embedded, high) for high in (True, False))
        yield from super().features(at)

    @property
    def may_derive(self) -> bool:
        return len(self.categories) > FEW_CATEGORIES

    def cell(self, value: float) -> str | None:
        if math.isnan(value):
            return None
        return self.categories[int(value)] if value >= 0 else "(other)"

    def cells(self, values: Floats) -> NDArray[Any]:
        texts = np.array([*self.categories, None, "(other)"])
        return texts.take(np.nan_to_num(values, nan=-2).astype(np.intp))

    def levels(self, most: int) -> Floats:
        return np.arange(min(len(self.categories), most), dtype=np.float64)

    def made_up(self, rng: np.random.Generator, count: int) -> Floats:
        return rng.integers(len(self.categories), size=count).astype(np.float64)

    def codes(self, texts: list[str]) -> list[float]:
        """The values of trimmed texts. An exact match wins, and failing that one with the same ``category_key``."""
        exact = self._codes
        return [exact[text] if text in exact else self.keys.get(category_key(text), UNSEEN) for text in texts]

    def written_values(self) -> dict[str, float]:
        """The value of each category, variant and spelling of "missing", for a file that looks cells up as written."""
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
    def _codes(self) -> dict[str, int]:
        return {text: code for code, text in enumerate(self.categories)}


COLUMN_KINDS: dict[Kind, Any] = {each.kind: each for each in (NumberColumn, DateColumn, CategoryColumn)}


def as_state(item: Any) -> Any:
    """A schema or a part of one as plain Python values. `asdict` would copy each of a million categories."""
    if isinstance(item, tuple) and item and is_dataclass(item[0]):
        return tuple(map(as_state, item))
    if not is_dataclass(item):
        return deepcopy(item) if isinstance(item, dict | list) else item
    kind: dict[str, Any] = {"kind": item.kind} if isinstance(item, Column) else {}
    return kind | {each.name: as_state(getattr(item, each.name)) for each in fields(item)}


def n_frequent(values: Floats, least_rows: float) -> int:
    """How many categories have at least so many rows among a column's `values`."""
    return int((np.bincount(values[values >= 0].astype(np.intp)) >= least_rows).sum())


def _describe_unique(texts: list[str]) -> str:
    """What a column holds whose cells hardly repeat, as the reason to leave it out."""
    short = [text for text in texts if len(text) < 60]
    for description, pattern in _UNREAD_FORMS.items():
        if 2 * sum(bool(re.search(pattern, text)) for text in short) > len(texts):
            return description
    return "free text" if np.mean([len(text.split()) for text in texts]) > 3 else "identifier"
