"""The adapter that makes a pair of Linear layers widenable and prunable."""

from typing import Self

from torch import Tensor, nn

from ..edits import Edit, Offer
from ..probe import Probe
from ..protocols import GrowthInit, Ranking
from .candidates import random_unit, residual_unit
from .layout import Layout, discover_layout
from .removal import fold_away
from .surgery import insert_units, keep_units


class LinearPair:
    """The hidden units that `writer` makes and `reader` reads.

    Without a `layout`, it is found by running the model.
    """

    size_unit = "units"

    def __init__(self, writer: nn.Linear, reader: nn.Linear, layout: Layout | None = None) -> None:
        self.writer = writer
        self.reader = reader
        self._layout = layout

    @classmethod
    def named(cls, root: nn.Module, names: tuple[str, str]) -> Self:
        linears = {name: module for name, module in root.named_modules() if isinstance(module, nn.Linear)}
        for name in names:
            if name not in linears:
                raise ValueError(f"{type(root).__name__} has no Linear layer {name!r}. It has {[*linears]}.")
        return cls(*(linears[name] for name in names))

    @property
    def size(self) -> int:
        return len(self.writer.weight)

    def layout(self, probe: Probe) -> Layout:
        if self._layout is None:
            self._layout = discover_layout(probe, self.writer, self.reader)
        return self._layout

    def propose_units(self, probe: Probe, *, limit: int, init: GrowthInit, priced: bool) -> Offer:
        layout = self.layout(probe)
        written, read = probe.trace(self.writer, self.reader)
        unit: tuple[Tensor, ...]
        if init == "random":
            unit = random_unit(written.inputs, self.reader.out_features)
        else:
            unit = residual_unit(
                written.inputs, read.gradient, layout.activation, self.writer.bias is not None
            )
        gain = 0.0
        if priced:
            values = layout.activation(written.inputs @ unit[0].T + unit[1])
            values = values - values.mean(0)
            curvature = values.square().T @ read.gradient.abs() + 1
            gain = float(((values.T @ read.gradient).square() / curvature).sum() / 2)
        return Offer([gain], lambda _: insert_units(self.writer, self.reader, layout, written.inputs, *unit))

    def propose_removals(self, probe: Probe, *, ranking: Ranking = "loss") -> Offer:
        hidden = probe.trace(self.reader)[0].inputs
        if ranking == "variance":
            values = hidden.var(0)
        else:
            values = hidden.std(0) * self.reader.weight.detach().abs().sum(0)
        order = values.argsort()[:-1].tolist()

        def take(count: int) -> Edit:
            folded = fold_away(hidden, self.reader.weight, order[:count], self.reader.bias is not None)
            return keep_units(
                self.writer,
                self.reader,
                self.layout(probe),
                sorted({*range(self.size)} - {*order[:count]}),
                *folded,
            )

        if ranking == "loss" and order:
            return Offer([(probe.loss(take(1)) - probe.loss()) * probe.n_rows], take)
        return Offer(values[order].tolist(), take)
