"""JSON Lines, or one JSON array of objects. Each object is a row, and a nested key is a column such as address.city.

Arrow's reader is not used: it refuses a word among numbers, and turns times with an offset into UTC.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ...names import check_width
from ..cells import to_arrow
from ..opened import FileOptions, Opened
from .archives import text_lines

#: How such a file starts, whatever its name. A CSV would have quotes round such a cell.
JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"[^"]*"\s*:')
_FORM = "write one object for each row, as pandas does with to_json(orient='records')"


def open_json(path: Path, options: FileOptions) -> Opened:
    records = [*_records("".join(text_lines(path, options.encoding)))]
    if not all(isinstance(each, dict) for each in records):
        raise ValueError(f"it holds values that are no objects; {_FORM}")
    if len(records) == 1 and all(isinstance(each, dict | list) for each in records[0].values()):
        raise ValueError(f"it holds one object and no rows; {_FORM}")
    rows = [dict(_flattened(each)) for each in records]
    names = [*dict.fromkeys(name for row in rows for name in row)]
    check_width(len(names))
    columns = [to_arrow(np.fromiter((row.get(name) for row in rows), object, len(rows))) for name in names]
    return Opened(path.name, names, lambda: [pa.table(columns, names)])


def _records(text: str) -> Iterator[Any]:
    decoder, blank, at = json.JSONDecoder(), re.compile(r"\s*"), 0
    while (at := blank.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"line {error.lineno} is not valid JSON, from its character {error.colno}"
            ) from None
        except RecursionError:
            raise ValueError(f"it is nested too deeply; {_FORM}") from None
        yield from value if isinstance(value, list) else [value]


def _flattened(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}".strip(), value
