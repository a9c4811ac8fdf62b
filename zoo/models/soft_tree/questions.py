"""The yes-or-no questions that a hard tree asks of a raw row, made from the gates of a soft tree.

A gate is a linear function of standardised features. Its question is the same function written in the features'
readings (see `zoo.datamodules.encoding.features`), with every number rounded to a few digits. The hard tree computes
with those rounded numbers, so the printed rules are exactly the model.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from zoo.datamodules import Column, Encoder, Feature
from zoo.datamodules.encoding.columns import NumberColumn
from zoo.datamodules.encoding.features import CategoryFlag, MissingFlag, Value
from zoo.datamodules.encoding.scaling import shortest

# Rounding moves a boundary by about this many standard deviations at most, and its logit by about this much.
_ROUNDING_DISTANCE = 0.005
_ROUNDING_LOGIT = 0.1
_EXACT_DIGITS = 13  # a sum in float64 is right to this many digits of its largest terms


@dataclass(frozen=True)
class Sum:
    """Is the weighted sum of some features' readings at most `limit`?

    `slack` is added to the limit. It outweighs floating-point error, so that a tie falls as it does on paper.
    """

    terms: dict[Feature, float]
    limit: float
    slack: float = 0.0

    def as_sum(self) -> Self:
        return self


@dataclass(frozen=True)
class Threshold:
    """Is a number or date at most `limit`? `missing` is the answer for a missing cell."""

    column: NumberColumn
    value: Value
    limit: float
    missing: bool

    def as_sum(self) -> Sum:
        # A missing cell reads as the centre, and its flag then carries it well past the limit, one way or the other.
        push = 1 + 2 * (abs(self.limit) + abs(self.value.center))
        gap = MissingFlag(self.value.column, self.column.name)
        return Sum({self.value: 1.0, gap: -push if self.missing else push}, self.limit)


@dataclass(frozen=True)
class Membership:
    """Is the cell one of the categories that have these `flags`? `missing` is the answer for a missing cell."""

    column: Column
    flags: tuple[CategoryFlag, ...]
    gap: MissingFlag
    missing: bool

    @property
    def categories(self) -> list[str]:
        return [flag.category for flag in self.flags]

    def as_sum(self) -> Sum:
        return Sum(dict.fromkeys([*self.flags, *[self.gap] * self.missing], -1.0), -0.5)


Question = Sum | Threshold | Membership


def question_of(encoder: Encoder, weights: Sequence[float], bias: float) -> tuple[Question | None, bool]:
    """The question that a gate on encoded features asks, and whether "yes" means a positive logit.

    A gate that sends every row one way has no question, and its answer is always "yes".
    """
    used = {feature: weight for feature, weight in zip(encoder.features, weights, strict=True) if weight}
    if not used:
        return None, bias > 0
    tolerance = min(_ROUNDING_DISTANCE * math.hypot(*used.values()), _ROUNDING_LOGIT)
    if len({feature.column for feature in used}) > 1 or any(feature.derived for feature in used):
        return _weighted_sum(used, bias, tolerance)
    at = next(iter(used)).column
    column = encoder.columns[at]
    gap = MissingFlag(at, column.name)
    missing_logit = bias + used.get(gap, 0.0)
    if isinstance(value := next(iter(used)), Value):
        assert isinstance(column, NumberColumn)
        weight = used[value]
        missing_logit -= weight * value.scaling.shift / value.scaling.scale
        limit = _limit(column, -bias / weight, tolerance / abs(weight))
        if math.isfinite(limit):
            plain = replace(value, log=False, within=None)
            return Threshold(column, plain, limit, (missing_logit > 0) == (weight < 0)), weight < 0
        bias = -limit * weight  # all cells that are not missing go one way
    # An unseen category has no weight of its own, so the question lists those that go the other way.
    listed_right = bias <= 0
    flags = tuple(
        feature
        for feature, weight in used.items()
        if isinstance(feature, CategoryFlag) and (bias + weight > 0) == listed_right
    )
    missing = (missing_logit > 0) == listed_right
    if not flags and not missing:
        return None, bias > 0
    return Membership(column, flags, gap, missing), listed_right


def _limit(column: NumberColumn, feature: float, tolerance: float) -> float:
    """The value at which a column's feature is crossed, or an infinity if clipping keeps it out of reach."""
    assert column.scaling
    low, limit, high = (column.scaling.invert(feature + side * tolerance) for side in (-1, 0, 1))
    if not column.scaling.lower <= limit < column.scaling.upper:
        return math.copysign(math.inf, limit - column.scaling.center)
    reach = min(limit - low, high - limit)
    return shortest(float(math.floor(limit)) if column.whole else limit, reach)


def _weighted_sum(used: dict[Feature, float], bias: float, tolerance: float) -> tuple[Sum, bool]:
    """Puts the numbers first, the strongest leading, and scales the gate so that the first term has the weight 1."""
    strongest = sorted(used, key=lambda feature: -abs(used[feature]))
    rank = {feature.column: at for at, feature in reversed([*enumerate(strongest)])}
    ordered = sorted(strongest, key=lambda feature: (not isinstance(feature, Value), rank[feature.column]))
    scale = used[ordered[0]] / ordered[0].standardisation[1]
    allowed = tolerance / abs(scale)
    terms, limit, magnitude = {}, -bias / scale, 0.0
    for feature in ordered:
        origin, unit = feature.standardisation
        # The limit follows the rounded weights, so that a column far from zero needs no more digits than another.
        if weight := shortest(used[feature] / unit / scale, allowed / math.sqrt(len(used)) / unit):
            terms[feature] = weight
            limit += weight * origin
            magnitude += abs(weight) * feature.magnitude
    slack = float(f"1e{math.ceil(math.log10(magnitude or 1)) - _EXACT_DIGITS}")
    return Sum(terms, shortest(limit, allowed), slack), scale < 0
