"""Follows a JSON tree from the document alone, as the manual tells a user's program to. Exports are checked by it."""

import math
from collections.abc import Callable, Mapping
from datetime import date, timedelta
from typing import Any

from zoo.datamodules.encoding.calendar import WEEKDAYS

Json = Mapping[str, Any]


def leaf_of(document: Json, row: Json) -> Json:
    """For a row of categories as text, and of numbers and dates as floats."""
    cells = {
        name: document["spellings"][name].get(row[name], row[name])
        if kind == "category"
        else (None if math.isnan(row[name]) else float(row[name]))
        for name, kind in document["columns"].items()
    }
    node: Json = document["tree"]
    while "if" in node:
        node = node["then" if _is_true(document, node["if"], cells) else "else"]
    return node


def _is_true(document: Json, question: Json, cells: Json) -> bool:
    if "sum" in question:
        total = sum(term["weight"] * _read(document, term, cells) for term in question["sum"])
        return bool(total <= question["at_most"] + question["slack"])
    if (cell := cells[question["column"]]) is None:
        return bool(question["if_missing"])
    return bool(cell in question["in"] if "in" in question else cell <= question["at_most"])


def _read(document: Json, term: Json, cells: Json) -> Any:
    return READERS[term["read"]](document, term, cells[term["column"]])


def _value(document: Json, term: Json, cell: Any) -> Any:
    first, last = term.get("within", (-math.inf, math.inf))
    return term["center"] if cell is None else min(max(cell, first), last)


def _log(document: Json, term: Json, cell: Any) -> float:
    scaled = (_value(document, term, cell) - term["center"]) / term["spread"]
    return math.copysign(math.log1p(abs(scaled)), scaled)


READERS: dict[str, Callable[[Json, Json, Any], Any]] = {
    "value": _value,
    "log": _log,
    "category": lambda _, term, cell: cell == term["category"],
    "missing": lambda _, term, cell: cell is None,
    "weekday": lambda _, term, cell: cell is not None and WEEKDAYS[_day(cell).weekday()] == term["weekday"],
    "season": lambda _, term, cell: (
        183 if cell is None else _day(cell).replace(year=2000).timetuple().tm_yday
    ),
    "hour": lambda _, term, cell: 12 if cell is None else cell % 1 * 24,
    "statistic": lambda document, term, cell: (
        0 if cell is None else _effect(document["effects"][term["effect"]], cell)
    ),
}
"""What a term reads from its cell, for each kind of term that the format has."""


def _effect(effect: Json, cell: Any) -> Any:
    table = effect["table"]
    if effect["by"] == "category":
        return table.get(cell, 0)
    day = _day(cell).isoformat()
    if effect["by"] == "calendar day":
        return table[day[5:]]
    return table[min(max(day, next(iter(table))), next(reversed(table)))]


def _day(days: float) -> date:
    return date(1970, 1, 1) + timedelta(math.floor(days))
