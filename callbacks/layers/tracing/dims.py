"""The dimensions of tensors as symbols, so that a trace can tell which must change together.

A dimension starts as an *atom*, a symbol with no structure. An operation may show that it equals another, that it is a
product of several (a reshape into heads), or that it is a concatenation of several. This is unification, as in type
inference. The atoms that remain, unless an operation has fixed their size, are where a network can be resized.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

import torch
from torch import Tensor

Kind = Literal["atom", "same", "product", "joined"]
Trait = Literal["normalised", "summed", "heads", "dropout"]
Sizes = Mapping["Dim", int]
NO_UNIT = -1


class Dim:
    """One dimension.

    Attributes:
        fixed: Why an atom cannot change its size, or "".
        traits: What an atom's units pass through.
    """

    def __init__(self, size: int, fixed: str = "", kind: Kind = "atom", parts: Iterable["Dim"] = ()) -> None:
        self.size = size
        self.fixed = fixed
        self.kind = kind
        self.parts = tuple(parts)
        self.traits: set[Trait] = set()

    @property
    def resolved(self) -> "Dim":
        dim = self
        while dim.kind == "same":
            dim = dim.parts[0]
        return dim

    def atoms(self) -> Iterator["Dim"]:
        dim = self.resolved
        if not dim.parts:
            yield dim
        for part in dim.flat_parts():
            yield from part.atoms()

    def flat_parts(self) -> Iterator["Dim"]:
        """The parts, with nested ones of the same kind spliced in.

        A loop that slices or extends a sequence nests them once a step, which is too deep for recursion.
        """
        waiting = [*reversed(self.parts)]
        while waiting:
            if (part := waiting.pop().resolved).kind == self.kind:
                waiting += reversed(part.parts)
            else:
                yield part

    def size_with(self, sizes: Sizes) -> int:
        """The size if some atoms had the given `sizes`."""
        dim = self.resolved
        if not dim.parts:
            return sizes.get(dim, dim.size)
        parts = [part.size_with(sizes) for part in dim.flat_parts()]
        return math.prod(parts) if dim.kind == "product" else sum(parts)

    def positions(self, units: Mapping["Dim", Tensor], sizes: Sizes) -> Tensor:
        """The indices along this dimension that select the given `units` of some atoms, and all of the others."""
        dim = self.resolved
        if not dim.parts:
            return units[dim] if dim in units else torch.arange(dim.size_with(sizes))
        found, offset = torch.zeros(int(dim.kind == "product"), dtype=torch.long), 0
        for part in dim.flat_parts():
            inner, size = part.positions(units, sizes), part.size_with(sizes)
            if dim.kind == "product":
                found = (found[:, None] * size + inner).flatten()
            else:
                found, offset = torch.cat([found, inner + offset]), offset + size
        return found

    def owners(self, atom: "Dim", sizes: Sizes) -> Tensor:
        """For each index along this dimension, the unit of `atom` that it belongs to, or `NO_UNIT`."""
        dim = self.resolved
        if not dim.parts:
            size = dim.size_with(sizes)
            return torch.arange(size) if dim is atom else torch.full((size,), NO_UNIT)
        parts = [part.owners(atom, sizes) for part in dim.flat_parts()]
        return torch.cartesian_prod(*parts).amax(1) if dim.kind == "product" else torch.cat(parts)


def product(parts: Iterable[Dim]) -> Dim:
    """The dimension that flattening `parts` gives."""
    parts = [*parts]
    parts = [part for part in parts if part.size != 1] or parts[:1]
    size = math.prod(part.size for part in parts)
    return parts[0] if len(parts) == 1 else Dim(size, kind="product", parts=parts)


def joined(parts: Iterable[Dim]) -> Dim:
    """The dimension that concatenating `parts` gives."""
    parts = [part for part in parts if part.size] or [Dim(0)]
    size = sum(part.size for part in parts)
    return parts[0] if len(parts) == 1 else Dim(size, kind="joined", parts=parts)


def fix(dims: Iterable[Dim], reason: str) -> None:
    for dim in dims:
        for atom in dim.atoms():
            atom.fixed = atom.fixed or reason


def mark(dims: Iterable[Dim], trait: Trait) -> None:
    for dim in dims:
        for atom in dim.atoms():
            atom.traits.add(trait)


def unify(first: Dim, second: Dim) -> None:
    """Record that two dimensions of one size hold the same units in the same order."""
    first, second = first.resolved, second.resolved
    if first is second:
        return
    if not second.parts:
        _define(second, first)
    elif not first.parts:
        _define(first, second)
    elif first.kind == second.kind:
        _align(first.kind, [*first.parts], [*second.parts])
    else:
        fix([first, second], _REGROUPED)


_REGROUPED = "they are grouped in two ways that do not fit each other"


def _define(atom: Dim, meaning: Dim) -> None:
    """Make `atom` an alias of `meaning`, which inherits what is known of it."""
    for each in meaning.atoms():
        each.fixed = each.fixed or atom.fixed
        each.traits |= atom.traits
    atom.kind, atom.parts = "same", (meaning,)


def _align(kind: Kind, left: list[Dim], right: list[Dim]) -> None:
    """Unify two products or two concatenations from their ends, cutting a part where the other side has a border."""
    while left and right:
        if left[-1].size < right[-1].size:
            left, right = right, left
        large, small = left.pop().resolved, right[-1]
        if large.size == small.size:
            unify(large, right.pop())
        elif large.kind == kind:
            left += large.parts
        elif large.parts or (kind == "product" and large.size % small.size):
            fix([large, *left, *right], _REGROUPED)
            return
        elif any(large in part.atoms() for part in right):
            # As in x[1:] - x[:-1]. Each cut would call for another, until every unit were a part of its own.
            fix([large, *left, *right], "they are combined with a shifted copy of themselves")
            return
        else:
            rest = Dim(large.size // small.size if kind == "product" else large.size - small.size)
            _define(large, Dim(large.size, kind=kind, parts=[rest, right.pop()]))
            left.append(rest)
