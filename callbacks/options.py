"""Checks on the callbacks' options."""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

from .policies import Policy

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


def globs(option: str, value: str | Sequence[str] | None) -> tuple[str, ...]:
    found = (value,) if isinstance(value, str) else tuple(value or ())
    if not all(isinstance(each, str) for each in found):
        raise ValueError(f"{option} takes names of layers, in which * stands for anything, not {value!r}.")
    return found


def choose(policy: str | Policy, named: Mapping[str, Policy]) -> Policy:
    return policy if isinstance(policy, Policy) else named[one_of("growth_policy", policy, named)]
