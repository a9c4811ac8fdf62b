"""Checks on the options that users give, with errors that quote the bad value."""

from collections.abc import Collection
from typing import TypeVar

T = TypeVar("T")
NumberT = TypeVar("NumberT", int, float)


def one_of(option: str, value: T, allowed: Collection[object]) -> T:
    if value not in allowed:
        raise ValueError(f"{option} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")
    return value


def at_least(option: str, value: NumberT, least: float) -> NumberT:
    if not value >= least:
        raise ValueError(f"{option} must be at least {least}, not {value!r}.")
    return value
