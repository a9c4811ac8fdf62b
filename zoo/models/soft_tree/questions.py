"""The questions that a hard tree asks of a raw row. Their numbers are short, and are the ones that it uses."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from zoo.datamodules import Column, Encoder, Feature, Scaling

# Rounding moves a boundary by about this many standard deviations at most, and its logit by about this much.
_ROUNDING_DISTANCE = 0.005
_ROUNDING_LOGIT = 0.1

DERIVED = ("weekday", "season", "hour", "statistic")


class Reading(NamedTuple):
    """A number read from one column's cell.

    Attributes:
        role: "value" is the cell, or `center` where it is missing. "log" is sign(u) * ln(1 + |u|) for
            u = (value - center) / spread. The others are 1 or 0: whether the cell is "missing", or is the
            "category" at position `code`. A "weekday", "season", "hour" or "statistic" is what `Column.derive` gives.
    """

    column: int
    role: Literal["value", "log", "category", "missing", "weekday", "season", "hour", "statistic"]
    code: int = 0
    center: float = 0.0
    spread: float = 1.0


@dataclass(frozen=True)
class Sum:
    """Is the weighted sum of some readings at most `limit`?

    `slack` outweighs the error of binary arithmetic, so that a tie falls as it does on paper.
    """

    terms: dict[Reading, float]
    limit: float
    slack: float = 0.0

    def as_sum(self) -> Self:
        return self


@dataclass(frozen=True)
class Threshold:
    """Is a number or date at most `limit`? `missing` is the answer for a missing cell."""

    column: int
    limit: float
    missing: bool

    def as_sum(self) -> Sum:
        step = 1 + abs(self.limit)
        center = self.limit - step if self.missing else self.limit + step
        return Sum({Reading(self.column, "value", center=center): 1.0}, self.limit)


@dataclass(frozen=True)
class Membership:
    """Is the cell one of the categories `codes`? `missing` is the answer for a missing cell."""

    column: int
    codes: tuple[int, ...]
    missing: bool

    def as_sum(self) -> Sum:
        readings = [Reading(self.column, "category", code) for code in self.codes]
        readings += [Reading(self.column, "missing")] * self.missing
        return Sum(dict.fromkeys(readings, -1.0), -0.5)


Question = Sum | Threshold | Membership


def question_of(encoder: Encoder, weights: Sequence[float], bias: float) -> tuple[Question | None, bool]:
    """The question that a gate on encoded features asks, and whether "yes" means a positive logit.

    A gate that sends every row one way has no question, and its answer is always "yes".
    """
    used = {feature: weight for feature, weight in zip(encoder.features, weights, strict=True) if weight}
    if not used:
        return None, bias > 0
    tolerance = min(_ROUNDING_DISTANCE * math.hypot(*used.values()), _ROUNDING_LOGIT)
    if len({feature.column for feature in used}) > 1 or any(feature.role in DERIVED for feature in used):
        return _weighted_sum(encoder, used, bias, tolerance)
    at = next(iter(used)).column
    by_role = {feature.role: weight for feature, weight in used.items()}
    missing_right = bias + by_role.get("missing", 0.0) + _logit_at_center(encoder.columns[at], by_role) > 0
    if weight := by_role.get("value"):
        limit = _limit(encoder.columns[at], -bias / weight, tolerance / abs(weight))
        if math.isfinite(limit):
            return Threshold(at, limit, missing_right == (weight < 0)), weight < 0
        bias = -limit * weight
    # Any other category has no weight of its own, so the question names those that go the other way.
    listed_right = bias <= 0
    codes = tuple(
        feature.code
        for feature, weight in used.items()
        if feature.role == "category" and (bias + weight > 0) == listed_right
    )
    if not codes and missing_right != listed_right:
        return None, bias > 0
    return Membership(at, codes, missing_right == listed_right), listed_right


def shortest(value: float, tolerance: float) -> float:
    """The number with the fewest digits within `tolerance` of `value`."""
    if abs(value) <= tolerance:
        return 0.0
    candidates = (float(f"{value:.{digits}e}") for digits in range(16))
    return next((each for each in candidates if abs(each - value) <= tolerance), value)


def stand_in(scaling: Scaling) -> float:
    """The value that a missing cell counts as."""
    return shortest(scaling.center, scaling.spread / 500)


def held_range(column: Column) -> tuple[float, float]:
    """What a sum holds a date within, as whole days round the training range."""
    if column.held and column.scaling:
        return float(math.floor(column.scaling.lower)), float(math.ceil(column.scaling.upper))
    return -math.inf, math.inf


def _logit_at_center(column: Column, by_role: Mapping[Any, float]) -> float:
    scaling = column.scaling
    return -by_role.get("value", 0.0) * scaling.shift / scaling.scale if scaling else 0.0


def _limit(column: Column, feature: float, tolerance: float) -> float:
    """The value at which a column's feature is crossed, or an infinity if clipping keeps it out of reach."""
    assert column.scaling
    low, limit, high = (column.scaling.invert(feature + side * tolerance) for side in (-1, 0, 1))
    if not column.scaling.lower <= limit < column.scaling.upper:
        return math.copysign(math.inf, limit - column.scaling.center)
    reach = min(limit - low, high - limit)
    return shortest(float(math.floor(limit)) if column.whole else limit, reach)


def _weighted_sum(
    encoder: Encoder, used: dict[Feature, float], bias: float, tolerance: float
) -> tuple[Sum, bool]:
    """Scales the gate so that its strongest number has the weight 1."""
    strongest = sorted(used, key=lambda feature: -abs(used[feature]))
    rank = {feature.column: at for at, feature in reversed([*enumerate(strongest)])}
    ordered = sorted(strongest, key=lambda feature: (feature.role != "value", rank[feature.column]))
    readings = {feature: _reading(feature, encoder.columns[feature.column]) for feature in ordered}
    _, lead_unit, _ = readings[ordered[0]]
    scale = used[ordered[0]] / lead_unit
    allowed = tolerance / abs(scale)
    terms, limit, magnitude = {}, -bias / scale, 0.0
    for feature, (reading, unit, origin) in readings.items():
        # Rounded about the mean row, so that a column far from zero needs no more digits than another.
        if weight := shortest(used[feature] / unit / scale, allowed / math.sqrt(len(used)) / unit):
            terms[reading] = weight
            limit += weight * origin
            magnitude += abs(weight) * (abs(origin) + unit)
    slack = float(f"1e{math.ceil(math.log10(magnitude or 1)) - 13}")
    return Sum(terms, shortest(limit, allowed), slack), scale < 0


def _reading(feature: Feature, column: Column) -> tuple[Reading, float, float]:
    """The reading behind a feature, with the `unit` and `origin` in feature = (reading - origin) / unit."""
    if feature.role != "value":
        origin, unit = column.derived_scale(feature.role, feature.code)
        return Reading(feature.column, feature.role, feature.code), unit, origin
    scaling = column.scaling
    assert scaling
    center, spread = stand_in(scaling), shortest(scaling.spread, scaling.spread / 500)
    if scaling.squash:
        return Reading(feature.column, "log", 0, center, spread), scaling.scale, scaling.shift
    return Reading(feature.column, "value", 0, center), scaling.spread, scaling.center
