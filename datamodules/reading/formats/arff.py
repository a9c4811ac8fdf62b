"""Weka's ARFF, dense or sparse, with its declared types, date formats and row weights."""

import datetime as dt
import re
from pathlib import Path

import pandas as pd
import pyarrow as pa

from ..cells import to_arrow
from ..opened import ROW_WEIGHT, FileOptions, Opened
from .archives import text_lines

_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|%.*|[{}]|[^\s,{}%]+""")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
# From the letters of Java's SimpleDateFormat to those of strptime.
_DATE_FIELDS = {"yy": "%y", "y": "%Y", "MMMM": "%B", "MMM": "%b", "M": "%m"}
_DATE_FIELDS |= {"d": "%d", "D": "%j", "EEEE": "%A", "E": "%a"}
_DATE_FIELDS |= {"H": "%H", "h": "%I", "m": "%M", "s": "%S", "S": "%f", "a": "%p"}
_DATE_FIELDS |= {"Z": "%z", "X": "%z", "z": "%Z"}


def open_arff(path: Path, options: FileOptions) -> Opened:
    lines = ((number, _tokens(line)) for number, line in enumerate(text_lines(path, options.encoding), 1))
    attributes: list[tuple[str, list[str]]] = []
    for _, tokens in lines:
        if (keyword := tokens[0].lower() if tokens else "") == "@data":
            break
        if keyword == "@attribute":
            attributes.append((_unquoted(tokens[1]).strip(), tokens[2:]))
    if not attributes:
        raise ValueError("it declares no @attribute")
    # What a sparse row leaves out is zero, which for a nominal attribute is its first value.
    zeros = [kind[1] if kind[0] == "{" else "0" for _, kind in attributes]
    rows = [_row(number, tokens, zeros) for number, tokens in lines if tokens]
    names = [name for name, _ in attributes]
    columns = [_column(name, kind, [row[at] for row in rows]) for at, (name, kind) in enumerate(attributes)]
    if weighted := any(row[-1] != "1" for row in rows):
        names.append(ROW_WEIGHT)
        columns.append(_column(ROW_WEIGHT, ["numeric"], [row[-1] for row in rows]))
    return Opened(
        path.name, names, lambda: [pa.table(columns, names)], weight=ROW_WEIGHT if weighted else None
    )


def _tokens(line: str) -> list[str]:
    return [token for token in _TOKEN.findall(line) if token[0] != "%"]


def _unquoted(token: str) -> str:
    if token[0] not in "'\"":
        return token
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), token[1:-1])


def _row(number: int, tokens: list[str], zeros: list[str]) -> list[str]:
    """A token for each attribute, and then the weight."""
    weight = "1"
    if len(tokens) > 3 and tokens[-3] == "{" and tokens[-1] == "}":
        tokens, weight = tokens[:-3], tokens[-2]
    if tokens[0] == "{":
        given = dict(zip(map(int, tokens[1:-1:2]), tokens[2:-1:2], strict=False))
        tokens = [given.pop(at, zero) for at, zero in enumerate(zeros)] + [*given.values()]
    if len(tokens) != len(zeros):
        raise ValueError(f"line {number} has {len(tokens)} values for {len(zeros)} attributes")
    return [*tokens, weight]


def _column(name: str, kind: list[str], tokens: list[str]) -> pa.Array:
    text = pa.array([None if token == "?" else _unquoted(token) for token in tokens], pa.string())
    match kind[0].lower():
        case "{":
            if strange := set(text.unique().to_pylist()) - {None, *map(_unquoted, kind[1:-1])}:
                raise ValueError(f"{name!r} holds {min(strange)!r}, which it does not declare")
            return text.dictionary_encode()
        case "numeric" | "real":
            return text.cast(pa.float64())
        case "integer":
            return to_arrow(pd.to_numeric(text.to_pandas()))
        case "date":
            form = _strptime_format(_unquoted(kind[1])) if kind[1:] else "ISO8601"
            moments = pd.to_datetime(text.to_pandas(), format=form, utc=True, errors="coerce")
            if len(bad := text.filter(moments.isna().to_numpy()).drop_null()):
                raise ValueError(f"{name!r} holds {bad[0].as_py()!r}, which does not fit its date format")
            if "%z" in form:  # as ISO text, so that each cell keeps its offset
                cells = [each and dt.datetime.strptime(each, form).isoformat() for each in text.to_pylist()]
                return pa.array(cells, pa.string())
            return to_arrow(moments.dt.tz_localize(None))
        case "string":
            return text
    raise ValueError(f"{name!r} has the type {kind[0]}, which is not one of a flat table")


def _strptime_format(java: str) -> str:
    def translated(match: re.Match[str]) -> str:
        if match[2] is None:
            return match[1] or "'"
        return _DATE_FIELDS.get(match[0]) or _DATE_FIELDS.get(match[2], match[0])

    return re.sub(r"'([^']*)'|([A-Za-z])\2*", translated, java.replace("%", "%%"))
