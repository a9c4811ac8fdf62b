"""The one width that `layers=(writer, reader)` names. It goes to the pair engine if it is a dense pair."""

import math

from torch import nn

from ...edits import Offer, Ranking, submodules
from ...probing.probe import Probe
from ...probing.sandbox import is_hookable_leaf
from ...protocols import Part, Widening
from ...records.state import ResizingState
from ...trainer.internals import uncompiled_path
from ..pair.layout import Layout, discover_layout, is_per_unit
from ..pair.pair import LinearPair
from ..tracing.widths import Slot, Width
from .network import Network
from .scope.selection import Selection


class NamedWidth(Network):
    """A network of which one width is resized. Its size is in units, and no layer but the named one may read them."""

    size_unit = "units"
    paced = False

    def __init__(self, root: nn.Module, selection: Selection, state: ResizingState) -> None:
        super().__init__(root, selection, state)
        layers = {
            name: each
            for each, name in state.numbering.paths(root).items()
            if isinstance(each, nn.Linear) or [*each.parameters(recurse=False)]
        }
        self._names = writer, reader = [*map(uncompiled_path, selection.layers or ())]
        for name in self._names:
            if name not in layers:
                raise ValueError(f"{type(root).__name__} has no layer {name!r}. It has {[*layers]}.")
        if writer == reader:
            raise self._refusal("name the layer that makes them and another that reads them")
        self.writer, self.reader = layers[writer], layers[reader]
        self.held = self.writer, self.reader
        self._layout: Layout | None = None
        self._is_dense = selection.is_plain
        self._between: list[nn.Module] = []
        self._has_dropout = False

    @property
    def size(self) -> int:
        if not self.widths:  # before the first trace
            return len(next(self.writer.parameters()))
        return self.groups[0].size_after(())

    def most_sampled_rows(self, trained_rows: float) -> float:
        return math.inf

    def _objection(self, width: Width) -> str:
        if reason := super()._objection(width):
            return reason
        if self._names[1] not in width.readers:
            return f"{self._names[1]!r} does not read them, but {width.readers[0]!r} does"
        if others := [each for each in width.readers if each != self._names[1]]:
            return f"{others[0]!r} reads them too; without `layers`, all that read them follow"
        tied = (slot.traced.layer for slot in width.slots if slot.traced.tied)
        return next((f"{layer!r} has weights that are tied to another layer's" for layer in tied), "")

    def report(self, probe: Probe) -> None:
        if self._layout is None and not self.find(probe):
            reasons = [
                (self._names[1] not in each.readers, why)
                for each, why in self._finder.skipped.items()
                if self.selection.takes(each)
            ]
            unused = f"the step does not call {self._names[0]!r}, or its weight is parametrized"
            raise self._refusal(min(reasons, key=lambda each: each[0])[1] if reasons else unused)

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"The units of layers={tuple(self._names)} cannot be resized: {reason}.")

    def dense_pair(self, probe: Probe) -> LinearPair | None:
        """The width as a pair of Linear layers with an element-wise function between them, if it is one."""
        writer, reader = self.writer, self.reader
        if not (self._is_dense and isinstance(writer, nn.Linear) and isinstance(reader, nn.Linear)):
            return None
        if self._layout is None:
            self.report(probe)
            width = self.widths[0]
            self._between, self._has_dropout = self._modules_given(width), "dropout" in width.atom.traits
            is_plain = all(map(self._is_plain, width.own_slots))
            self._is_dense = is_plain and "normalised" not in width.atom.traits
        if self._is_dense and (self._layout is None or self._layout.learned):
            self._layout = discover_layout(probe, writer, reader, self._between)
            self._is_dense = self._layout is not None
        return LinearPair(writer, reader, self._layout) if self._layout else None

    def _is_plain(self, slot: Slot) -> bool:
        """Whether the slot has just one entry for each unit, in a tensor that a `LinearPair` resizes."""
        module, name = slot.place
        own = module in (self.writer, self.reader) and name in ("weight", "bias")
        return not slot.dim.resolved.parts and (own or is_per_unit(module))

    def _modules_given(self, width: Width) -> list[nn.Module]:
        """The innermost modules that the units pass through on their way to the reader."""
        apart = submodules(self.teachers)
        return [
            module
            for module, dims in self._finder.trace.inputs.items()
            if module is not self.reader
            and module not in apart
            and is_hookable_leaf(module)
            and any(width.atom in dim.atoms() for dim in dims)
        ]

    def offer_units(self, probe: Probe, widening: Widening) -> Offer:
        if pair := self.dense_pair(probe):
            return Part(pair, self.cost).offer_units(probe, widening)
        return super().offer_units(probe, widening)

    def offer_removals(
        self, probe: Probe, ranking: Ranking, goal: int | None = None, bar: float = 0
    ) -> Offer:
        pair = self.dense_pair(probe)
        # The pair engine measures without dropout, where the redundant units that dropout needs would look useless.
        if pair and goal is None and not (bar and self._has_dropout):
            return pair.propose_removals(probe, ranking=ranking)
        return super().offer_removals(probe, ranking, goal, bar)
