"""Finding columns by name, and quoting names and sizes in messages."""

import difflib
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

MAX_COLUMNS = 20_000


def plain(value: Any) -> bool | int | float | str:
    """The value as a built-in type, which a weights-only checkpoint can hold."""
    value = value.item() if isinstance(value, np.generic) and value.dtype.kind in "biufU" else value
    return value if type(value) in (bool, int, float, str) else str(value)


def quote(values: Iterable[Any], most: int = 12) -> str:
    """A short list for a message."""
    items = [repr(plain(value))[:60] for value in values]
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def check_limit(count: int, limit: int, what: str, advice: str) -> None:
    if count > limit:
        raise ValueError(f"{count:,} {what} are more than the limit of {limit:,}: {advice}.")


def check_width(n_columns: int) -> None:
    check_limit(n_columns, MAX_COLUMNS, "columns", "select fewer")


def fold(name: str) -> str:
    """Text without its letter case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_columns(wanted: Sequence[str], present: Sequence[str]) -> list[int | None]:
    """Where each wanted column stands, if anywhere. Letter case and spacing may differ if just one column then fits."""
    index = {name: at for at, name in enumerate(present)}
    if absent := set(wanted) - index.keys():
        alike: dict[str, list[int]] = {}
        for name in index.keys() - set(wanted):
            alike.setdefault(fold(name), []).append(index[name])
        for name in sorted(absent):
            if len(found := alike.pop(fold(name), [])) == 1:
                index[name] = found[0]
    return [index.get(name) for name in wanted]


def match_columns(wanted: Sequence[str], present: Sequence[str], where: str = "The table") -> list[int]:
    """Like `find_columns`, but raises ValueError with the names of the missing columns."""
    found = find_columns(wanted, present)
    if missing := [name for name, at in zip(wanted, found, strict=True) if at is None]:
        close = difflib.get_close_matches(missing[0], present, n=1, cutoff=0.7)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"{where} has no column {quote(missing)}.{hint} Its columns are {quote(present)}.")
    return [at for at in found if at is not None]


def own_names(wanted: Iterable[Any], present: Sequence[str], where: str = "The table") -> list[str]:
    """The wanted columns' names as the table spells them."""
    return [present[at] for at in match_columns([*map(str, wanted)], present, where)]


def resolve_columns(
    wanted: Sequence[str], names: Sequence[str], where: str = "The table", blank_tail: int = 0
) -> list[str]:
    """Column names, from names or from positions counted from 1, "first" or "last". Commas separate them.

    Args:
        blank_tail: How many empty columns follow the one that counts as the last.
    """
    aliases = {str(at): name for at, name in enumerate(names, start=1)}
    if names:
        aliases |= {"first": names[0]} | dict.fromkeys(["last", "-1"], names[-1 - blank_tail])
    wanted = [part.strip() for name in wanted for part in ([name] if name in names else name.split(","))]
    wanted = [name if name in names else aliases.get(name, name) for name in wanted]
    return own_names(wanted, names, where)
