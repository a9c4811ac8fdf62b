"""Follows a JSON tree from the document alone, as the manual tells a user's program to. Exports are checked by it."""

import math
from collections.abc import Mapping
from datetime import date, timedelta
from typing import Any

from zoo.datamodules import WEEKDAYS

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
        total = sum(term["weight"] * _read(document, term, cells[term["column"]]) for term in question["sum"])
        return bool(total <= question["at_most"] + question["slack"])
    if (cell := cells[question["column"]]) is None:
        return bool(question["if_missing"])
    return bool(cell in question["in"] if "in" in question else cell <= question["at_most"])


def _read(document: Json, term: Json, cell: Any) -> Any:
    match term["read"]:
        case "value" | "log":
            first, last = term.get("within", (-math.inf, math.inf))
            value = term["center"] if cell is None else min(max(cell, first), last)
            if term["read"] == "value":
                return value
            scaled = (value - term["center"]) / term["spread"]
            return math.copysign(math.log1p(abs(scaled)), scaled)
        case "category":
            return cell == term["category"]
        case "missing":
            return cell is None
        case "weekday":
            return cell is not None and WEEKDAYS[_day(cell).weekday()] == term["weekday"]
        case "season":
            return 183 if cell is None else _day(cell).replace(year=2000).timetuple().tm_yday
        case "hour":
            return 12 if cell is None else cell % 1 * 24
    return 0 if cell is None else _effect(document["effects"][term["effect"]], cell)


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
