"""Seeing, during a trace, which modules have a skip connection round their layers.

A skip connection is a sum of two activations, of which one has passed a module's layers and the other only those that
made the module's input. As with widths the rule is optimistic, and `stacks` verifies it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn

from ...edits import Place
from ...probing.batches import tensors_within
from .operations import Operand

Skip = Literal["inside", "outside"]
"""Whether a module adds its input to its result itself, or leaves that to its caller."""


def main_tensor(values: Any) -> Tensor | None:
    """The activations among a module's arguments or results."""
    return next((each for each in tensors_within(values) if each.is_floating_point() and each.ndim > 1), None)


@dataclass
class _Visit:
    module: nn.Module
    input: Operand | None
    output: Operand | None = None
    has_skip: bool = False


class Skips:
    """Fills in `found` from the calls of modules and the sums that it is shown.

    Args:
        layers: The bit of each weight that has more than one axis (see `Traced.bit`).
    """

    def __init__(self, layers: Mapping[Place, int], found: dict[nn.Module, Skip | None]) -> None:
        self._found = found
        self._all = sum({*layers.values()})
        self._bits: dict[nn.Module, set[int]] = {}
        for place, bit in layers.items():
            self._bits.setdefault(place.module, set()).add(bit)
        self._masks: dict[nn.Module, int] = {}
        self._open: list[_Visit] = []
        self._ended: list[_Visit] = []

    def enter(self, module: nn.Module, operand: Operand | None) -> None:
        self._found.setdefault(module, None)
        self._open.append(_Visit(module, operand))

    def leave(self, operand: Operand | None) -> None:
        visit = self._open.pop()
        if visit.input and operand and _sizes(visit.input) == _sizes(operand):
            visit.output = operand
            if visit.has_skip:
                self._found[visit.module] = "inside"
            else:
                self._ended.append(visit)

    def add(self, first: Operand, second: Operand) -> None:
        for skip, branch in (first, second), (second, first):
            for visit in self._open:
                visit.has_skip = visit.has_skip or self._goes_round(visit, skip, branch)
            for visit in self._ended:
                is_whole = visit.output and not (visit.output.sources ^ branch.sources) & self._all
                if is_whole and self._goes_round(visit, skip, branch):
                    self._found[visit.module] = "outside"
        self._ended.clear()

    def _goes_round(self, visit: _Visit, skip: Operand, branch: Operand) -> bool:
        if visit.input is None or (skip.sources ^ visit.input.sources) & self._all:
            return False
        if visit.module not in self._masks:
            bits = {bit for each in visit.module.modules() for bit in self._bits.get(each, ())}
            self._masks[visit.module] = sum(bits)
        passed = branch.sources & ~skip.sources & self._masks[visit.module]
        return bool(passed) and _sizes(skip) == _sizes(branch) == _sizes(visit.input)


def _sizes(operand: Operand) -> list[int]:
    return [dim.size for dim in operand.dims]
