"""A model's cost as a function of its widths, from the traced dimensions alone.

The cost is a sum of *terms*, each in proportion to a product of dimensions: a weight's for parameters, and an
operation's for FLOPs and latency. So it is a polynomial in the sizes of the widths.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from torch import nn

from ...edits import Place
from .dims import Dim
from .tracer import Traced
from .widths import Group, Width

Polynomial = dict[tuple[int, ...], float]
"""The coefficient of each product of widths, which are given by their numbers."""


class Term(NamedTuple):
    """A part of the cost, which is `rate` times the product of `dims`, and which goes when `module` does."""

    module: nn.Module
    rate: float
    dims: Sequence[Dim]

    @property
    def cost(self) -> float:
        return self.rate * math.prod(dim.size for dim in self.dims)


@dataclass
class Ledger:
    """A model's `total` cost and its `terms`, in the dimensions of the trace that has given `tensors`."""

    total: int
    terms: Sequence[Term]
    tensors: Mapping[Place, Traced]

    @classmethod
    def of_parameters(cls, total: int, tensors: Mapping[Place, Traced]) -> Self:
        counted = (item for item in tensors.items() if not (item[1].repeated or item[1].follows))
        terms = [Term(at.module, 1, each.dims) for at, each in counted if isinstance(at.tensor, nn.Parameter)]
        return cls(total, terms, tensors)

    def cost_of(self, modules: Collection[nn.Module]) -> float:
        return sum(term.cost for term in self.terms if term.module in modules)

    def atoms_of(self, width: Width) -> set[Dim]:
        """The dimensions of `width` in this ledger's trace, which may be another than the trace that found it."""
        found = set()
        for slot in width.own_slots:
            its, own = [*slot.dim.atoms()], [*self.tensors[slot.place].dims[slot.axis].atoms()]
            if [each.size for each in its] == [each.size for each in own]:
                found.add(own[its.index(width.atom)])
        return found


class Tally:
    """Follows the model's cost as groups gain and lose units.

    Args:
        sizes: Sizes to start from, in place of the traced ones. `total` does not count the difference.
        gone: Modules that are to be removed, and so cost nothing.
    """

    def __init__(
        self,
        ledger: Ledger,
        groups: Iterable[Group],
        sizes: Mapping[Dim, int] | None = None,
        gone: Collection[nn.Module] = (),
    ) -> None:
        self.total = ledger.total - ledger.cost_of(gone)
        self._terms: dict[Group, Polynomial] = {group: {} for group in groups}
        widths = [(width, group) for group in self._terms for width in group]
        self._numbers = {width: at for at, (width, _) in enumerate(widths)}
        self._sizes = [(sizes or {}).get(width.atom, width.size) for width, _ in widths]
        variables = {atom: at for width, at in self._numbers.items() for atom in ledger.atoms_of(width)}
        for term in (each for each in ledger.terms if each.module not in gone):
            for factors, count in _product(term.dims, variables).items():
                for group in {widths[at][1] for at in factors}:
                    self._terms[group][factors] = self._terms[group].get(factors, 0) + term.rate * count

    def change(self, group: Group, step: int) -> float:
        """What the cost would change by if `group` gained `step` steps, or lost them if that is negative."""
        before = self._cost_of(group)
        self._move(group, step)
        after = self._cost_of(group)
        self._move(group, -step)
        return after - before

    def apply(self, group: Group, step: int) -> int:
        self.total += self.change(group, step)
        self._move(group, step)
        return round(self.total)

    def _cost_of(self, group: Group) -> float:
        sizes = self._sizes
        return sum(
            math.prod([sizes[at] for at in factors]) * rate for factors, rate in self._terms[group].items()
        )

    def _move(self, group: Group, step: int) -> None:
        for width in group:
            self._sizes[self._numbers[width]] += step * group.stride(width)


def _product(dims: Iterable[Dim], variables: Mapping[Dim, int]) -> Mapping[tuple[int, ...], int]:
    found: Mapping[tuple[int, ...], int] = {(): 1}
    for dim in dims:
        product: Counter[tuple[int, ...]] = Counter()
        for others, times in _size(dim.resolved, variables).items():
            for factors, count in found.items():
                product[(*sorted(factors + others),)] += count * times
        found = product
    return found


def _size(dim: Dim, variables: Mapping[Dim, int]) -> Mapping[tuple[int, ...], int]:
    if not dim.parts:
        return {(variables[dim],): 1} if dim in variables else {(): dim.size}
    if dim.kind == "product":
        return _product(dim.flat_parts(), variables)
    total: Counter[tuple[int, ...]] = Counter()
    for part in dim.flat_parts():
        total.update(_size(part, variables))
    return total
