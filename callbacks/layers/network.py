"""The adapter that makes any module widenable and prunable: all its widths compete, by loss for each parameter."""

import math
from collections.abc import Callable, Iterator

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn

from ..edits import NEW, Edit, Offer, count_parameters
from ..probing.probe import Probe
from ..protocols import Deepenable, Ranking
from ..trainer.pretrained import describable
from . import candidates, surgeon
from .cuts import Cuts
from .finding import Finder, pattern
from .readings import measure
from .selection import Selection
from .widths import Group, ParameterCount, Slot, Tally, Width, replacing, resize, select

# The quadratic model holds near the present weights only, so a width keeps some share of its units in each cut.
_MOST_SHARE, _MOST_SHARE_FOR_A_BUDGET = 0.5, 0.8
_LEAST_CANDIDATES = 16
_UNASKED = "not asked for"

_UNDESCRIBED = "the model's config cannot describe another number of them"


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
            return _UNASKED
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
            if (
                not (traced.used or traced.tied)
                and isinstance(place.tensor, nn.Parameter)
                and sizes & {*place.tensor.shape}
            ):
                return (
                    f"the step does not use {traced.layer}.{place.name}, which may read them; see `include`"
                )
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
        lines = [*_lines(dict.fromkeys(taken, ""), "  "), *_lines(skipped := self._skipped(), "  skipped ")]
        if taken:
            rank_zero_info("\n".join([f"{caller} found {len(taken)} width{'s' * (len(taken) > 1)}:", *lines]))
            return
        name, hint = type(self.root).__name__, ""
        if self.selection.include and not skipped:
            layers = dict.fromkeys(
                pattern(each.name) for each in self._finder.skipped if each.writers and each.readers
            )
            hint = f" with include={[*self.selection.include]}. Its widths are made by {[*layers]}"
        what = "no hidden layer to widen" if self.growing else "nothing to prune"
        raise ValueError("\n".join([f"{caller} finds {what} in {name}{hint}.", *lines]))

    def _skipped(self) -> dict[Width, str]:
        """One reason for each place between layers, though its units may be cut in several ways."""
        taken, told = self.widths, [*self._finder.widths]
        skipped = {width: _UNDESCRIBED for width in told if width not in taken}
        for width, reason in self._finder.skipped.items():
            known = any(
                width.readers == each.readers and {*width.writers} <= {*each.writers} for each in told
            )
            if width.writers and width.readers and self.selection.takes(width) and not known:
                told.append(width)
                skipped[width] = reason
        # A layer that is no matrix product, such as an LSTM, has shown no width at all.
        tensors = self._finder.trace.tensors
        seen = {slot.traced.layer for width in told for slot in width.slots}
        seen |= {each.layer for each in tensors.values() if each.made}
        for place, traced in tensors.items():
            if (
                traced.layer not in seen
                and traced.used
                and len(traced.dims) > 1
                and place.tensor.requires_grad
            ):
                seen.add(traced.layer)
                width = Width(traced.dims[0], [Slot(place, traced, 0)])
                if not self.selection.include:
                    skipped[width] = "the layer's weight is not used in a plain product or convolution"
        return skipped

    def fewest_parameters(self) -> int:
        count = ParameterCount(self.widths)
        return (
            count_parameters(self.root)
            - count({})
            + count({each.atom: min(each.least, each.size) for each in self.widths})
        )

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
        order = sorted(((cost, group) for group in costs for cost in costs[group]), key=lambda each: each[0])
        offer = cuts.offer([group for _, group in order], [cost for cost, _ in order])
        return (
            cuts.in_nats(probe, offer, [group for _, group in order], bar)
            if ranking == "loss" and order
            else offer
        )

    # Growth

    def propose_units(
        self, probe: Probe, *, room: Callable[[Width], int], budget: float = math.inf, bar: float = 0.0
    ) -> Offer:
        """Offer to double each width, as far as it has `room` and the module stays within `budget` parameters.

        The units are in the order of the share of the gradient that they explain for each parameter. Those under
        `bar` are offered at no gain.
        """
        counts = {
            group: count
            for group in self.find(probe)
            if (count := min(max(group[0].size, _LEAST_CANDIDATES), *map(room, group))) > 0
        }
        tally = Tally(count_parameters(self.root), counts)
        if not any(tally.total + tally.change(group, 1) <= budget for group in counts):
            return Offer()
        by_width = {width: count for group, count in counts.items() for width in group}
        values = candidates.widened(by_width)
        sizes = {width.atom: width.size + count for width, count in by_width.items()}
        readings = measure(probe, [*by_width], replacing(values), sizes, with_slopes=True)
        shares = {
            width: candidates.shares(width, readings.get(width, ()), count)
            for width, count in by_width.items()
        }
        chosen: list[Group] = []
        gains: list[float] = []
        parameters: list[int] = []
        for rate, share, group in _best_first(shares, counts, Tally(0, counts, sizes)):
            if tally.total + tally.change(group, 1) <= budget:
                chosen.append(group)
                # For a single output under a squared loss this is exact.
                gains.append(share * probe.n_rows / 2 if rate > bar else 0.0)
                parameters.append(tally.apply(group, 1))

        def take(count: int) -> Edit:
            taken = {width: chosen[:count].count(group) for group in counts for width in group}
            best = {width: shares[width].topk(taken[width]).indices + width.size for width in taken}
            units = {width: torch.cat([torch.arange(width.size), best[width]]) for width in taken}
            sources = {width: each.where(each < width.size, NEW) for width, each in units.items()}
            return resize(select(values, units, sizes), sources)

        return Offer(gains, take, parameters=parameters)


def _best_first(
    shares: dict[Width, Tensor], counts: dict[Group, int], widened: Tally
) -> list[tuple[float, float, Group]]:
    """For each unit that a group may get: the share that it explains for each parameter, that share, and the group."""
    prices = {group: widened.change(group, 1) for group in counts}
    explained = {group: sum(float(shares[width].sum()) for width in group) for group in counts}
    overall = sum(explained.values()) / sum(prices[group] * count for group, count in counts.items())
    found = []
    for group, count in counts.items():
        # A narrow or dead layer hides the worth of those before it, so each gets half of the network's rate.
        rate = (explained[group] / count / prices[group] + overall) / 2
        size = group[0].size
        for turn in range(count):
            # A single candidate's share is mostly noise. On the whole it falls with the width, as its price rises.
            fall = (size + count / 2) / (size + turn + 0.5)
            found.append((rate * fall**2, rate * fall * prices[group], group))
    return sorted(found, key=lambda each: -each[0])


def _lines(notes: dict[Width, str], lead: str) -> Iterator[str]:
    """A line for each width, or for the same width of all blocks."""
    alike: dict[tuple[str, str, str], list[Width]] = {}
    for width, note in notes.items():
        alike.setdefault((pattern(width.name), width.kind, pattern(note)), []).append(width)
    for (name, kind, _), widths in alike.items():
        first, names = widths[0], {width.name for width in widths}
        sizes = ", ".join(dict.fromkeys(str(width.size) for width in widths))
        label = f"{name} ({len(names)} layers)" if len(names) > 1 else first.name
        yield f"{lead}{label}: {notes[first] or f'{sizes} {kind}'}"
