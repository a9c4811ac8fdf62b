"""Widths, and the edits that change their number of units.

A width's *writers* are the layers whose outputs its units are, and its *readers* the layers that sum over them.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from ...edits import NEW, Edit, Place, TensorEdit, tensor_edits
from .dims import Dim, Sizes
from .tracer import Traced

Values = dict[Place, Tensor]
WidthKey = tuple[tuple[str, str, int, int], ...]


class Slot(NamedTuple):
    """An axis of a parameter or buffer that has entries for each unit of a width."""

    place: Place
    traced: Traced
    axis: int

    @property
    def dim(self) -> Dim:
        return self.traced.dims[self.axis]

    @property
    def reads(self) -> bool:
        return self.axis in self.traced.read[:1]

    @property
    def makes(self) -> bool:
        return self.axis in self.traced.made


@dataclass(eq=False)
class Width:
    """Hidden units, channels or attention heads, as they were when the step was traced.

    Attributes:
        atom: Their dimension.
        slots: Every tensor axis that has entries for them, in the order in which the step uses the tensors.
    """

    atom: Dim
    slots: list[Slot] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.atom.size

    @property
    def own_slots(self) -> list[Slot]:
        """The slots, except those of a twin."""
        return [slot for slot in self.slots if not slot.traced.follows]

    @property
    def modules(self) -> set[nn.Module]:
        """The modules that hold its tensors, except those of a twin."""
        return {slot.place.module for slot in self.own_slots}

    @property
    def writers(self) -> list[str]:
        """The layers that make the units."""
        return [*dict.fromkeys(slot.traced.layer for slot in self.own_slots if slot.makes)]

    @property
    def readers(self) -> list[str]:
        return [*dict.fromkeys(slot.traced.layer for slot in self.own_slots if slot.reads)]

    @property
    def name(self) -> str:
        return (self.writers or [self.slots[0].traced.layer])[0]

    @property
    def kind(self) -> str:
        if "heads" in self.atom.traits:
            return "heads"
        return "residual channels" if "summed" in self.atom.traits and self.writers[1:] else "units"

    @property
    def least(self) -> int:
        """The fewest units to leave. A single channel would look like a broadcast one, or normalise to zero."""
        return 1 if self.kind == "heads" else 2

    @property
    def key(self) -> WidthKey:
        """What tells this width from the others, at any size."""
        return tuple(
            (slot.traced.layer, slot.place.name, slot.axis, [*slot.dim.atoms()].index(self.atom))
            for slot in self.slots
        )

    def owners(self, slot: Slot, sizes: Sizes) -> Tensor:
        return slot.dim.owners(self.atom, sizes)


@dataclass(frozen=True, eq=False)
class Group:
    """Widths that gain and lose units in step: just one, unless they are to stay equal or in proportion.

    Attributes:
        size: The number of equal steps into which each of them divides. Usually a step is one unit.
        multiple: What a new size must be a multiple of.
        barred: Other sizes that it must not have.
    """

    widths: tuple[Width, ...]
    size: int
    multiple: int = 1
    barred: frozenset[int] = frozenset()

    def __iter__(self) -> Iterator[Width]:
        return iter(self.widths)

    def stride(self, width: Width) -> int:
        """The units of `width` in one step."""
        return width.size // self.size

    @property
    def least(self) -> int:
        least = max(math.ceil(width.least / self.stride(width)) for width in self)
        return next(filter(self.allows, range(least, self.size)), self.size)

    def allows(self, size: int) -> bool:
        return size % self.multiple == 0 and size not in self.barred

    def moves(self, limit: int, wanted: int) -> list[int]:
        """The steps from each allowed size to the next, on the way to the size `limit`.

        They end within `wanted` steps of the present size, except that the first may go further.
        """
        found: list[int] = []
        direction, last = 1 if limit > self.size else -1, self.size
        for size in filter(self.allows, range(self.size + direction, limit + direction, direction)):
            if found and abs(size - self.size) > wanted:
                break
            found.append(abs(size - last))
            last = size
        return found

    def rounded(self, round_to: int) -> Self:
        """This group, with sizes at which each layer's inputs or outputs are a multiple of `round_to`.

        It counts features and not units, so heads of 64 features need no rounding to 64.
        """
        if round_to == 1:
            return self
        slots = ((width, slot) for width in self for slot in width.own_slots if slot.reads or slot.makes)
        features = (self.stride(width) * int((width.owners(slot, {}) == 0).sum()) for width, slot in slots)
        return replace(self, multiple=round_to // math.gcd(round_to, *features))

    def size_after(self, edit: Edit) -> int:
        """The size after `edit`, read from the present tensors."""
        values = {(each.module, each.name): each.value for each in tensor_edits(edit)}
        slot, others, each_step = self.ruler()
        length: int = values.get(slot.place, slot.place.tensor).shape[slot.axis]
        return (length - others) // each_step

    def ruler(self, avoided: Collection[nn.Module] = ()) -> tuple[Slot, int, int]:
        """An axis from which to read the size, its entries that are not these units', and its entries for each step.

        It prefers an axis that holds only these units, and one outside the `avoided` modules.
        """
        doubled = {width.atom: 2 * width.size for width in self}
        slot = min(
            (slot for width in self for slot in width.own_slots),
            key=lambda each: (
                each.dim.size_with(doubled) != 2 * each.dim.size,
                each.place.module in avoided,
                each.dim.size,
            ),
        )
        own = slot.dim.size_with(doubled) - slot.dim.size
        return slot, slot.dim.size - own, own // self.size


def tensors_of(widths: Iterable[Width]) -> dict[Place, Traced]:
    return {slot.place: slot.traced for width in widths for slot in width.slots}


def values_of(widths: Iterable[Width]) -> Values:
    return {place: place.tensor.detach() for place in tensors_of(widths)}


def select(values: Values, units: Mapping[Width, Tensor], sizes: Sizes | None = None) -> Values:
    """`values`, whose widths have `sizes` where not the traced ones, with the given `units` of each width."""
    atoms = {width.atom: chosen for width, chosen in units.items()}
    values = dict(values)
    for (place, axis), dim in _axes(units).items():
        if place in values:
            positions = dim.positions(atoms, sizes or {})
            values[place] = values[place].index_select(axis, positions.to(values[place].device))
    return values


def resize(values: Values, sources: Mapping[Width, Tensor]) -> Edit:
    """The edit that gives tensors their new `values`. `sources` has each unit's old number, or `NEW`."""
    atoms = {width.atom: source.clamp_min(0) for width, source in sources.items()}
    sizes = {atom: len(source) for atom, source in atoms.items()}
    steps: dict[Place, list[tuple[int, Tensor]]] = {place: [] for place in values}
    for (place, axis), dim in _axes(sources).items():
        source = dim.positions(atoms, {})
        for width in (each for each in sources if each.atom in dim.atoms()):
            owners = dim.owners(width.atom, sizes)
            source[(owners >= 0) & (sources[width][owners] == NEW)] = NEW
        steps[place].append((axis, source))
    edit = []
    for place, value in values.items():
        old = place.tensor.detach()
        # An edit follows one axis, so a weight that changes on both sides takes two. Only the last one's value counts.
        *first, last = steps[place] or [(0, torch.arange(len(old)))]
        shape = [*old.shape]
        for axis, source in first:
            if not torch.equal(source, torch.arange(shape[axis])):
                shape[axis] = len(source)
                edit.append(TensorEdit(*place, old.new_zeros(()).expand(shape), source, axis))
        edit.append(TensorEdit(*place, value, last[1], last[0]))
    return edit


def replacing(values: Values) -> Edit:
    """An edit for a trial, in which no optimizer's state has to follow."""
    return [TensorEdit(*place, value) for place, value in values.items()]


def _axes(widths: Iterable[Width]) -> dict[tuple[Place, int], Dim]:
    return {(slot.place, slot.axis): slot.dim for width in widths for slot in width.slots}
