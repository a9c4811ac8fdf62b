"""Matching and quoting the names of columns, categories and labels."""

import difflib
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

MISSING = ("", "?", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "<NA>", "\\N")


def plain(value: Any) -> bool | int | float | str:
    """The value as a built-in type, which a weights-only checkpoint can hold."""
    value = value.item() if isinstance(value, np.generic) and value.dtype.kind in "biufU" else value
    return value if type(value) in (bool, int, float, str) else str(value)


def _meaning(value: Any) -> float | str:
    text = unicodedata.normalize("NFKC", str(value)).strip()
    try:
        return float(text)
    except ValueError:
        return {"true": 1.0, "false": 0.0}.get(text.lower(), text)


def positions(values: Iterable[Any], known: Sequence[Any]) -> list[int]:
    """Where each value stands in ``known``, or -1.

    The same spelling wins. Failing that 7, 7.0 and "07" match, as do True and "TRUE": formats disagree on these.
    """
    spelled = {str(value): index for index, value in enumerate(known)}
    meant = {_meaning(value): index for index, value in enumerate(known)}
    return [spelled[text] if text in spelled else meant.get(_meaning(text), -1) for text in map(str, values)]


def quote(values: Iterable[Any], most: int = 12) -> str:
    """A short list for a message."""
    items = [repr(plain(value))[:60] for value in values]
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def fold(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def match_columns(wanted: Sequence[str], present: Sequence[str], where: str) -> list[int]:
    """Where each wanted column stands. Letter case and spacing may differ if just one column then fits."""
    index = {name: at for at, name in enumerate(present)}
    taken = set(wanted)
    spare = [(fold(name), at) for name, at in index.items() if name not in taken]
    for name in taken - set(index):
        if len(alike := [at for folded, at in spare if folded == fold(name)]) == 1:
            index[name] = alike[0]
    if missing := [name for name in wanted if name not in index]:
        require_columns(missing, present, where)
    return [index[name] for name in wanted]


def require_columns(wanted: Iterable[str], present: Sequence[str], where: str = "The table") -> None:
    known = set(present)
    if missing := [name for name in wanted if name not in known]:
        close = difflib.get_close_matches(missing[0], present, n=1, cutoff=0.7)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"{where} has no column {quote(missing)}.{hint} Its columns are {quote(present)}.")
