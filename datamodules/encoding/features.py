"""One class for each kind of feature. A feature is one input of the model, made from one column's value.

Behind each feature is a number in the user's own units, its *reading*: an age, the hour of a date, or 1 if a city is
Oslo. The model gets that number standardised, while a hard tree's rules and exports use the reading itself. A class
says what its feature is called, how rules write its reading, and what an export must know to compute it.

To add a kind, subclass ``DerivedFeature`` and yield it from a column's ``features``. The encoder, hard trees, rules
and ONNX then handle it. The JSON and Python exports refuse it until their tables have an entry for its ``role``.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from .calendar import WEEKDAYS, date_text, day_of_year, weekday
from .scaling import Scaling, all_digits, shortest
from .statistics import Statistic

Quote = Callable[[str], str]
"""Writes a column's name, a category or a class for the reader of a rule."""

_ROUNDING_STEPS = 500  # constants are rounded to a column's spread over this, which hardly moves an answer
_MOST_LISTED_EFFECTS = 400  # a longer table would bury the rules above it


@dataclass(frozen=True)
class Feature(ABC):
    """One input of the model.

    Attributes:
        column: The position in ``Encoder.columns`` of the column that it is made from.
        column_name: That column's name.
        role: Names the kind: "value", "category", "missing", "weekday", "season", "hour", "statistic" or "code".
        derived: Whether it is a part of a date or a target statistic, which a column gets only where they help.

    Example:
        >>> from zoo.datamodules import Encoder
        >>> [(each.name, each.role) for each in Encoder.fit([[0.5], [float("nan")], [2.0]]).features]
        [('x0', 'value'), ('x0 is missing', 'missing')]
    """

    role: ClassVar[str]
    derived: ClassVar[bool] = False

    column: int
    column_name: str

    @property
    @abstractmethod
    def name(self) -> str:
        """For people, such as "city=Oslo"."""

    @property
    def standardisation(self) -> tuple[float, float]:
        """The origin and the unit in ``feature = (reading - origin) / unit``."""
        return 0.0, 1.0

    @property
    def magnitude(self) -> float:
        """How large the numbers are from which the reading is computed. Its rounding error is relative to this."""
        origin, unit = self.standardisation
        return abs(origin) + unit

    @abstractmethod
    def formula(self, quote: Quote, brief: bool = False) -> str:
        """The reading as a rule writes it. A ``brief`` one is for a picture, and may leave out constants."""

    def legend(self, quote: Quote) -> list[list[str]]:
        """Sentences that explain the formula, each in the pieces between which a line may break."""
        return [["[...] is 1 where it is true, and 0 elsewhere."]]  # for any flag

    def parameters(self) -> dict[str, Any]:
        """What an export needs to compute the reading, in the form of a term of the JSON export."""
        return {"column": self.column_name, "read": self.role}


@dataclass(frozen=True)
class Value(Feature):
    """A number or a date, scaled. Its reading is the value itself, or ``center`` where the cell is missing.

    Attributes:
        log: The reading is instead sign(u) * ln(1 + |u|) for u = (value - center) / spread, to tame a heavy tail.
        is_date: The value counts days since 1970.
        within: The two values between which the reading is held, if any.
    """

    role = "value"

    scaling: Scaling = field(compare=False)
    log: bool = False
    is_date: bool = False
    within: tuple[float, float] | None = None

    @property
    def name(self) -> str:
        return self.column_name

    @cached_property
    def center(self) -> float:
        return shortest(self.scaling.center, self.scaling.spread / _ROUNDING_STEPS)

    @cached_property
    def spread(self) -> float:
        return shortest(self.scaling.spread, self.scaling.spread / _ROUNDING_STEPS)

    @property
    def standardisation(self) -> tuple[float, float]:
        scaling = self.scaling
        return (scaling.shift, scaling.scale) if self.log else (scaling.center, scaling.spread)

    def written(self, value: float) -> str:
        """One of the column's values, with every digit that it has."""
        return date_text(value) if self.is_date else all_digits(value)

    def formula(self, quote: Quote, brief: bool = False) -> str:
        value = f"days({quote(self.column_name)})" if self.is_date else quote(self.column_name)
        if not self.log or brief:
            return f"slog({value})" if self.log else value
        if self.center:
            value = f"({value} {'+' if self.center < 0 else '-'} {all_digits(abs(self.center))})"
        return f"slog({value} / {all_digits(self.spread)})"

    def legend(self, quote: Quote) -> list[list[str]]:
        sentences = [["slog(u) is ln(1 + |u|), with the sign of u."]] if self.log else []
        if self.is_date:
            sentences.append(["days(...) counts the days since 1970-01-01."])
        if self.within:
            first, last = map(self.written, self.within)
            sentences.append([f"days({quote(self.column_name)}) stops at {first} and at {last}."])
        return sentences

    def parameters(self) -> dict[str, Any]:
        parameters = super().parameters() | {"center": self.center}
        if self.log:
            parameters |= {"read": "log", "spread": self.spread}
        return parameters | ({"within": self.within} if self.within else {})


@dataclass(frozen=True)
class CategoryFlag(Feature):
    """1 if the cell is this ``category``, whose value is ``code``. A column's flags are its one-hot encoding."""

    role = "category"

    code: int
    category: str

    @property
    def name(self) -> str:
        return f"{self.column_name}={self.category}"

    def formula(self, quote: Quote, brief: bool = False) -> str:
        return f"[{quote(self.column_name)} = {quote(self.category)}]"

    def parameters(self) -> dict[str, Any]:
        return super().parameters() | {"category": self.category}


@dataclass(frozen=True)
class MissingFlag(Feature):
    """1 if the cell is missing."""

    role = "missing"

    @property
    def name(self) -> str:
        return f"{self.column_name} is missing"

    def formula(self, quote: Quote, brief: bool = False) -> str:
        return f"[{quote(self.column_name)} is missing]"


@dataclass(frozen=True)
class DerivedFeature(Feature):
    """A feature that computes its own reading. The three kinds above are computed in bulk, by ``expansion``."""

    derived = True

    @abstractmethod
    def read(self, values: Tensor) -> Tensor:
        """A column's float64 values (rows,) to readings (rows,), in operations that export to ONNX."""

    def read_all(self, values: Tensor) -> Tensor:
        """The readings (features, rows) of all the column's features of this kind, which can share their work."""
        return self.read(values)[None]

    @property
    def summary(self) -> str:
        """What the summary of a fit calls it."""
        return self.role


@dataclass(frozen=True)
class WeekdayFlag(DerivedFeature):
    """1 if the date falls on this ``day``, counted from 0 for Monday."""

    role = "weekday"
    _ALL_DAYS: ClassVar[Tensor] = torch.arange(7, device="cpu")[:, None]

    day: int

    @property
    def name(self) -> str:
        return f"{self.column_name} is a {WEEKDAYS[self.day]}"

    def read(self, values: Tensor) -> Tensor:
        return (weekday(values) == self.day).double()

    def read_all(self, values: Tensor) -> Tensor:
        return (weekday(values) == self._ALL_DAYS).double()

    def formula(self, quote: Quote, brief: bool = False) -> str:
        return f"[{quote(self.column_name)} is a {WEEKDAYS[self.day]}]"

    def parameters(self) -> dict[str, Any]:
        return super().parameters() | {"weekday": WEEKDAYS[self.day]}


@dataclass(frozen=True)
class _Cyclic(DerivedFeature):
    """How far into a year or a day a date lies. ``mean`` and ``sd`` are those over one whole cycle."""

    mean: ClassVar[float]
    sd: ClassVar[float]
    function: ClassVar[str]
    meaning: ClassVar[str]

    @property
    def name(self) -> str:
        return f"{self.role} of {self.column_name}"

    @property
    def standardisation(self) -> tuple[float, float]:
        return self.mean, self.sd

    def formula(self, quote: Quote, brief: bool = False) -> str:
        return f"{self.function}({quote(self.column_name)})"

    def legend(self, quote: Quote) -> list[list[str]]:
        return [[f"{self.function}(...) {self.meaning}. A missing date has {self.mean:g}."]]


class Season(_Cyclic):
    role, mean, sd = "season", 183.0, 105.0
    function, meaning = "day_of_year", "counts as in a leap year, from 1 to 366"

    def read(self, values: Tensor) -> Tensor:
        return torch.where(values.isnan(), self.mean, day_of_year(values).double())


class Hour(_Cyclic):
    role, mean, sd = "hour", 12.0, 7.0
    function, meaning = "hour", "is on the column's own clock, with its fraction"
    magnitude = 24 * 1e5  # an hour is the last digits of a count of days since 1970

    def read(self, values: Tensor) -> Tensor:
        return torch.where(values.isnan(), self.mean, (values - values.floor()) * 24)


@dataclass(frozen=True)
class TargetStatistic(DerivedFeature):
    """The cell's effect on the target, looked up in the one at ``index`` among the column's ``statistics``."""

    role = "statistic"

    index: int
    statistics: tuple[Statistic, ...] = field(compare=False, repr=False)
    categories: tuple[str, ...] = field(compare=False, repr=False)

    @property
    def statistic(self) -> Statistic:
        return self.statistics[self.index]

    @property
    def name(self) -> str:
        key, label = self.statistic.key, self.statistic.label
        of = self.column_name if key == "category" else f"the {key} of {self.column_name}"
        return f"effect of {of} on {label}" if label else f"effect of {of}"

    @property
    def summary(self) -> str:
        return f"effect of each {self.statistic.key}"

    @property
    def standardisation(self) -> tuple[float, float]:
        return 0.0, self.statistic.spread

    @property
    def table(self) -> dict[str, float]:
        """The effect of each category, calendar day or day. Any other cell has 0."""
        return self.statistic.effects_by_name(self.categories)

    def read(self, values: Tensor) -> Tensor:
        return self.statistic.effects.index_select(0, self.statistic.slots(values))

    def read_all(self, values: Tensor) -> Tensor:
        one_of_each_key = {each.key: each for each in self.statistics}
        slots = {key: each.slots(values) for key, each in one_of_each_key.items()}
        return torch.stack([each.effects.index_select(0, slots[each.key]) for each in self.statistics])

    def formula(self, quote: Quote, brief: bool = False) -> str:
        key, label = self.statistic.key, self.statistic.label
        of = quote(self.column_name) if key == "category" else f"{key} of {quote(self.column_name)}"
        return f"effect({of} on {quote(label)})" if label else f"effect({of})"

    def legend(self, quote: Quote) -> list[list[str]]:
        meaning = "effect(...) is how far above its mean the target, or a class's share, lay for such training rows."
        head, table = f"{self.formula(quote)} is:", self.table
        if len(table) > _MOST_LISTED_EFFECTS:
            return [
                [meaning],
                [head, f"one of {len(table):,} numbers, which the JSON and Python exports list."],
            ]
        quote = quote if self.statistic.key == "category" else str
        listed = [f"{quote(key)} = {all_digits(effect)}," for key, effect in table.items()]
        if self.statistic.key == "day":
            listed.append("the first and the last also for earlier and later days,")
        return [[meaning], [head, *listed, "and otherwise 0."]]

    def parameters(self) -> dict[str, Any]:
        return super().parameters() | {"effect": self.name}


@dataclass(frozen=True)
class CategoryCode(DerivedFeature):
    """One digit of the number by which a model looks up the cell's embedding. It is no quantity to compute with.

    The first ``n_embedded`` categories are numbered from 1, and any other cell gets 0. The number is written as two
    digits, the higher first, since half precision holds whole numbers only up to their ``BASE``.
    """

    role = "code"
    BASE: ClassVar[int] = 256

    n_embedded: int
    high: bool

    @property
    def name(self) -> str:
        return f"{'first' if self.high else 'second'} digit of the code of {self.column_name}"

    @property
    def summary(self) -> str:
        return f"embeddings of {self.n_embedded:,} categories"

    def read(self, values: Tensor) -> Tensor:
        return self.read_all(values)[0 if self.high else 1]

    def read_all(self, values: Tensor) -> Tensor:
        codes = torch.where(values < self.n_embedded, values + 1, 0.0)
        high = (codes / self.BASE).floor()
        return torch.stack([high, codes - high * self.BASE])

    def formula(self, quote: Quote, brief: bool = False) -> str:
        return f"{'high' if self.high else 'low'}_digit({quote(self.column_name)})"

    def legend(self, quote: Quote) -> list[list[str]]:
        return []
