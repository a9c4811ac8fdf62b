"""The adapter that makes any module widenable and prunable: all its widths compete, by loss for each parameter."""

import math
from collections.abc import Callable

from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from ..edits import Offer, count_parameters
from ..probing.probe import Probe
from ..protocols import Deepenable, Ranking
from ..trainer.pretrained import describable
from . import surgeon
from .candidates import offer_units
from .cuts import Cuts
from .finding import Finder, pattern
from .readings import measure
from .report import describe
from .selection import Selection
from .widths import Group, ParameterCount, Width

# The quadratic model holds near the present weights only, so a width keeps some share of its units in each cut.
_MOST_SHARE, _MOST_SHARE_FOR_A_BUDGET = 0.5, 0.8


class Network:
    """The widths of `root` that `selection` takes, and that can be resized safely.

    Args:
        growing: Whether they are to grow. Residual channels and attention heads only shrink.

    Attributes:
        groups: The widths as last found.
    """

    size_unit = "parameters"

    def __init__(self, root: nn.Module, selection: Selection, growing: bool) -> None:
        self.root = root
        self.selection = selection
        self.growing = growing
        self.groups: list[Group] = []
        self._finder = Finder(self._objection, ends_fixed=not selection.layers)
        self._families: dict[object, object] | None = None

    @property
    def size(self) -> int:
        return count_parameters(self.root)

    @property
    def widths(self) -> list[Width]:
        return [width for group in self.groups for width in group]

    # Finding

    def find(self, probe: Probe) -> list[Group]:
        if self._finder.update(probe):
            groups: dict[object, list[Width]] = {}
            for width in self._finder.widths:
                if (family := self._family(width)) is not None:
                    groups.setdefault(family, []).append(width)
            self.groups = [*map(tuple, groups.values())]
        return self.groups

    def _objection(self, width: Width) -> str:
        if not self.selection.takes(width):
            return "not asked for"
        if self.growing and width.kind != "units":
            return f"{width.kind} are pruned, but not grown"
        trees = (each for each in self.root.modules() if isinstance(each, Deepenable))
        if {slot.place.module for slot in width.slots} & {each for tree in trees for each in tree.modules()}:
            return "a tree reads or makes them"
        if self.selection.include or self.selection.layers:
            return ""
        if not any(slot.place.tensor.requires_grad for slot in width.slots):
            return "their layers are frozen; `include` can name them"
        # Nothing outside an attention block reads its heads.
        sizes = {slot.dim.size for slot in width.slots if slot.reads and width.kind != "heads"}
        for place, traced in self._finder.trace.tensors.items():
            unused = isinstance(place.tensor, nn.Parameter) and not (traced.used or traced.tied)
            if unused and sizes & {*place.tensor.shape}:
                return f"{traced.layer}.{place.name} may read them outside the step; `include` can name them"
        return ""

    def _family(self, width: Width) -> object:
        """What the widths that must stay equal have in common. None for one that a model's config cannot describe."""
        if not self.selection.equal_widths:
            return width
        if self._families is None:
            widths = self._finder.widths
            fields = describable(self.root, {each.key: (each.size, each.shapes_at) for each in widths})
            self._families = {
                each.key: fields.get(each.key, (pattern(each.name), each.size)) for each in widths
            }
        return self._families.get(width.key)

    def report(self, caller: str, probe: Probe) -> None:
        """Say what was found and what was skipped, or raise ValueError if nothing was found."""
        self.find(probe)
        taken = self.widths
        lines = describe(self._finder, taken, self.selection)
        if taken:
            rank_zero_info("\n".join([f"{caller} found {len(taken)} width{'s' * (len(taken) > 1)}:", *lines]))
            return
        name, hint = type(self.root).__name__, ""
        if self.selection.include and not lines:
            layers = dict.fromkeys(
                pattern(each.name) for each in self._finder.skipped if each.writers and each.readers
            )
            hint = f" with include={[*self.selection.include]}. Its widths are made by {[*layers]}"
        what = "no hidden layer to widen" if self.growing else "nothing to prune"
        raise ValueError("\n".join([f"{caller} finds {what} in {name}{hint}.", *lines]))

    def fewest_parameters(self) -> int:
        count = ParameterCount(self.widths)
        narrowest = {each.atom: min(each.least, each.size) for each in self.widths}
        return count_parameters(self.root) - count({}) + count(narrowest)

    # Pruning

    def propose_removals(
        self, probe: Probe, *, ranking: Ranking = "loss", budget: int | None = None, bar: float = 0.0
    ) -> Offer:
        """Offer units of all widths.

        With a `budget` of parameters the offer ends there, and is in the order of cost for each parameter. Without,
        costs are in nats, and those under `bar` have been tried together and found to cost no more.
        """
        groups = [group for group in self.find(probe) if group[0].size > group[0].least]
        readings = measure(probe, [width for group in groups for width in group]) if groups else {}
        share = _MOST_SHARE if budget is None else _MOST_SHARE_FOR_A_BUDGET
        ranked: dict[Width, surgeon.Ranked] = {}
        costs: dict[Group, list[float]] = {}
        for group in (each for each in groups if all(width in readings for width in each)):
            limit = min(math.ceil(group[0].size * share), group[0].size - group[0].least)
            ranked |= {width: surgeon.rank(width, readings[width], limit, ranking) for width in group}
            costs[group] = [*map(sum, zip(*(ranked[width].costs for width in group), strict=True))]
        cuts = Cuts(count_parameters(self.root), costs, ranked, readings)
        if budget is not None:
            return cuts.offer(*cuts.towards(budget))
        pairs = sorted(((cost, group) for group in costs for cost in costs[group]), key=lambda each: each[0])
        order = [group for _, group in pairs]
        offer = cuts.offer(order, [cost for cost, _ in pairs])
        return cuts.in_nats(probe, offer, order, bar) if ranking == "loss" and order else offer

    # Growth

    def propose_units(
        self, probe: Probe, *, room: Callable[[Width], int], budget: float = math.inf, bar: float = 0.0
    ) -> Offer:
        """Offer units for all widths that have `room`. See `offer_units`."""
        return offer_units(probe, {group: min(map(room, group)) for group in self.find(probe)}, budget, bar)
