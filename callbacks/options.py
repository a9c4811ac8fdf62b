"""Checks on the callbacks' options."""

from collections.abc import Collection
from typing import TypeVar

T = TypeVar("T")
NumberT = TypeVar("NumberT", bound=float | None)


def one_of(option: str, value: T, allowed: Collection[object]) -> T:
    if value not in allowed:
        raise ValueError(f"{option} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")
    return value


def at_least(option: str, value: NumberT, least: float) -> NumberT:
    """None passes, for an option that may be left out."""
    if value is not None and not value >= least:
        raise ValueError(f"{option} must be at least {least}, not {value!r}.")
    return value
