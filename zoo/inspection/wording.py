"""How names, numbers and questions are written, so that a person or a program can read them back."""

import math
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any

import numpy as np

from zoo.datamodules import WEEKDAYS, Column, Encoder
from zoo.models.soft_tree.questions import (
    DERIVED,
    Membership,
    Question,
    Reading,
    Threshold,
    held_range,
    stand_in,
)

_RESERVED = {
    "and",
    "or",
    "not",
    "in",
    "is",
    "missing",
    "slog",
    "days",
    "weekday",
    "day_of_year",
    "hour",
    "effect",
    "True",
    "False",
}


def name(value: Any) -> str:
    """A column, category or label: bare if it is one word, else as a Python literal, which escapes controls."""
    bare = isinstance(value, str) and value.isidentifier() and value.isprintable() and value not in _RESERVED
    return value if bare else repr(value)


def one_line(text: str) -> str:
    """Text from a file, with spaces for whatever a terminal would act on."""
    return "".join(each if each.isprintable() else " " for each in text)


def number(value: float) -> str:
    """Every digit of a number, and no more."""
    return repr(float(value) + 0.0).removesuffix(".0")


def rounded(value: float) -> str:
    """A number to read and not to follow: four digits, or all those before the point."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def percent(share: float) -> str:
    """With two digits also where it is small."""
    return (
        f"{share:.0%}"
        if share >= 0.095
        else f"{100 * share:.2g}%"
        if share >= 1e-4
        else "<0.01%"
        if share
        else "0%"
    )


def counted(count: int, unit: str) -> str:
    """`unit` is in the plural."""
    singular = "leaf" if unit == "leaves" else unit.removesuffix("s")
    return f"{count:,} {singular if count == 1 else unit}"


def cell(column: Column, value: float) -> float | int | str | None:
    """A column's value as the user would write it."""
    if math.isnan(value):
        return None
    if column.kind == "category":
        return column.categories[int(value)] if value >= 0 else "(other)"
    if column.kind == "date":
        return str(np.datetime_as_string(np.datetime64(round(value * 86_400_000), "ms"), unit="auto"))
    if math.isinf(value):  # JSON has no such number
        return str(value)
    return int(value) if value.is_integer() and abs(value) < 1e15 else value


def question_parts(question: Question, encoder: Encoder, brief: bool = False) -> list[str]:
    """A question in the pieces between which a line may break.

    `brief` is for pictures: it leaves out quotes, and the constants of a logarithm.
    """
    quote = str if brief else name
    if isinstance(question, Threshold):
        column = encoder.columns[question.column]
        assert column.scaling
        parts = [quote(column.name), f"<= {_value(column, question.limit)}"]
        if column.flag_missing or question.missing != (stand_in(column.scaling) <= question.limit):
            parts.append("or missing" if question.missing else "and not missing")
        return parts
    if isinstance(question, Membership):
        column = encoder.columns[question.column]
        if not question.codes:
            return [quote(column.name), "is missing"]
        return [*_membership(column, question.codes, quote), *["or missing"] * question.missing]
    parts = []

    # Categories of one column that have the same weight share a term.
    def alike_if(term: tuple[Reading, float]) -> tuple[object, float]:
        return term[0][:2] if term[0].role == "category" else term[0], term[1]

    for (_, weight), alike in groupby(question.terms.items(), alike_if):
        factor = "" if abs(weight) == 1 else f"{number(abs(weight))} * "
        term = _readings([reading for reading, _ in alike], encoder, brief)
        parts.append(f"{'-' if weight < 0 else '+'} {factor}{term}")
    return [parts[0].removeprefix("+ "), *parts[1:], f"<= {number(question.limit)}"]


def conventions(questions: Iterable[Question], encoder: Encoder) -> list[list[str]]:
    """What else a reader needs in order to follow these questions: sentences, each in pieces."""
    filled, notes, tables = {}, set[str](), {}
    held: dict[int, list[str]] = {}
    for question in questions:
        for reading in question.as_sum().terms:
            column = encoder.columns[reading.column]
            if not isinstance(question, Threshold | Membership):
                notes.add(reading.role)
                if reading.role in ("value", "log"):
                    notes.add(column.kind)
                    held |= {reading.column: _held(column)} if column.held else {}
                elif reading.role in ("category", "missing", "weekday"):
                    notes.add("test")
                elif reading.role == "statistic":
                    tables[reading] = _effects(reading, encoder)
            if column.scaling and reading.role not in ("missing", *DERIVED):
                filled[reading.column] = f"{name(column.name)} = {_value(column, stand_in(column.scaling))},"
    sentences = [[text] for key, text in _NOTES.items() if key in notes]
    sentences += [*held.values(), *tables.values()]
    if filled:
        *others, last = (filled[at] for at in sorted(filled))
        sentences.append(["Where a rule does not say, a missing cell counts as:", *others, last[:-1]])
    return sentences


_NOTES = {
    "test": "[...] is 1 where it is true, and 0 elsewhere.",
    "log": "slog(u) is ln(1 + |u|), with the sign of u.",
    "date": "days(...) counts the days since 1970-01-01.",
    "season": "day_of_year(...) counts as in a leap year, from 1 to 366. A missing date has 183.",
    "hour": "hour(...) is in UTC, with its fraction. A missing date has 12.",
    "statistic": "effect(...) is how far above its mean the target, or a class's share, lay for such training rows.",
}
_MOST_EFFECTS = 400


def _held(column: Column) -> list[str]:
    first, last = (_value(column, each) for each in held_range(column))
    return [f"days({name(column.name)}) stops at {first} and at {last}."]


def _effects(reading: Reading, encoder: Encoder) -> list[str]:
    column = encoder.columns[reading.column]
    statistic = column.statistics[reading.code]
    keys, effects = statistic.names(column.categories), statistic.effects.tolist()
    head = f"{_readings([reading], encoder, brief=False)} is:"
    if len(keys) > _MOST_EFFECTS:
        return [head, f"one of {len(keys):,} numbers, which the JSON and Python exports list."]
    quote = name if statistic.key == "category" else str
    ends = ["the first and the last also for earlier and later days,"] * (statistic.key == "day")
    listed = (f"{quote(key)} = {number(effect)}," for key, effect in zip(keys, effects, strict=False))
    return [head, *listed, *ends, "and otherwise 0."]


def wrap(parts: Iterable[str], width: int, indent: str = "", hanging: str = "") -> list[str]:
    """Joins pieces with spaces, and breaks lines only between them."""
    lines: list[str] = []
    for part in parts:
        if lines and len(lines[-1]) + 1 + len(part) <= width:
            lines[-1] += f" {part}"
        else:
            lines.append(indent + (hanging if lines else "") + part)
    return lines


def _value(column: Column, value: float) -> str:
    return str(cell(column, value)) if column.kind == "date" else number(value)


def _membership(column: Column, codes: Iterable[int], quote: Callable[[str], str]) -> list[str]:
    first, *others = (quote(column.categories[code]) for code in codes)
    if not others:
        return [quote(column.name), f"= {first}"]
    return [quote(column.name), f"in {{{first},", *(f"{each}," for each in others[:-1]), f"{others[-1]}}}"]


def _readings(readings: list[Reading], encoder: Encoder, brief: bool) -> str:
    quote = str if brief else name
    reading, column = readings[0], encoder.columns[readings[0].column]
    if reading.role == "category":
        return f"[{' '.join(_membership(column, [each.code for each in readings], quote))}]"
    if reading.role == "missing":
        return f"[{quote(column.name)} is missing]"
    if reading.role == "weekday":
        return f"[{quote(column.name)} is a {WEEKDAYS[reading.code]}]"
    if reading.role in ("season", "hour"):
        return f"{'hour' if reading.role == 'hour' else 'day_of_year'}({quote(column.name)})"
    if reading.role == "statistic":
        statistic = column.statistics[reading.code]
        key = "" if statistic.key == "category" else f"{statistic.key} of "
        return f"effect({key}{quote(column.name)}{statistic.label and f' on {quote(statistic.label)}'})"
    value = f"days({quote(column.name)})" if column.kind == "date" else quote(column.name)
    if reading.role == "value":
        return value
    if brief:
        return f"slog({value})"
    if reading.center:
        value = f"({value} {'+' if reading.center < 0 else '-'} {number(abs(reading.center))})"
    return f"slog({value} / {number(reading.spread)})"
