"""The adapter that makes any module widenable and prunable: all its widths compete, by loss for their cost."""

import math
from collections.abc import Sequence

from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from ...checkpointing.pretrained import update_configs
from ...cost import Cost, ParameterCount
from ...edits import Edit, Offer, Ranking, submodules
from ...policies import Policy
from ...policies.base import DEFAULT_PRICE
from ...policies.grow_or_stop import WideningPolicy
from ...probing.probe import Probe
from ...protocols import Deepenable, Resizer, Widening
from ...trainer.twins import Twins
from ..tracing.finding import Finder, Proof, pattern
from ..tracing.widths import Group, Tally, Width
from . import surgeon
from .candidates import offer_units
from .cuts import Cuts
from .portable import Configs
from .readings import measure
from .report import describe, warn_of_saving
from .selection import Adapters, Selection
from .teachers import find_teachers

# The second-order estimate holds only near the present weights, so one cut takes at most this share of a width.
_MOST_SHARE, _MOST_SHARE_FOR_A_BUDGET = 0.5, 0.8
# Measuring a row takes as long as training on it, so the default sample is a small share of the rows of the run.
_SAMPLED_SHARE, _LEAST_SAMPLED_ROWS = 0.03, 512
# At the default price, each new parameter must explain this share of the gradient. Tuned, not derived.
_SHARE_PER_PARAMETER = 3e-6


class Network(Resizer):
    """The widths of `root` that `selection` takes, and that can be resized safely.

    Args:
        growing: Whether they are to grow. Residual channels and attention heads only shrink.
        twins: The copies that are to be resized along with `root`.

    Attributes:
        groups: The widths as last found.
    """

    size_unit = ParameterCount.unit
    verbose = True

    def __init__(self, root: nn.Module, selection: Selection, growing: bool, twins: Twins) -> None:
        self.root = root
        self.selection = selection
        self.growing = growing
        self.groups: list[Group] = []
        self._twins = twins
        self._adapters = Adapters(root)
        self._finder = Finder(self._objection, ends_fixed=not selection.layers)
        self._teachers: list[nn.Module] | None = None
        self._configs: Configs | None = None
        self._families: dict[object, object] = {}
        self._postponed: list[Group] = []

    @property
    def size(self) -> int:
        return self.cost.total()

    @property
    def cost(self) -> Cost:
        return ParameterCount(self.root, self.teachers)

    @property
    def layers(self) -> set[nn.Module]:
        return {slot.place.module for width in self.widths for slot in width.own_slots if slot.makes}

    @property
    def teachers(self) -> list[nn.Module]:
        """The submodules that are no part of the model that learns, and whose parameters do not count."""
        return [*dict.fromkeys([*(self._teachers or ()), *(twin for twin, _ in self._twins.pairs())])]

    @property
    def widths(self) -> list[Width]:
        return [width for group in self.groups for width in group]

    def growth_policy(self, price: float) -> Policy:
        return WideningPolicy()

    def most_sampled_rows(self, trained_rows: float) -> float:
        return max(_SAMPLED_SHARE * trained_rows, _LEAST_SAMPLED_ROWS)

    def least_cost(self) -> int:
        tally = Tally(self.cost, self.groups)
        for group in self.groups:
            tally.apply(group, group.least - group.size)
        return tally.total

    # Finding

    def find(self, probe: Probe) -> list[Group]:
        """The groups that can be resized now."""
        self.prepare(probe)
        self._twins.look()
        self._finder.follow(probe, self._twins.places())
        if self._finder.judge(probe):
            self.groups, self._postponed = self._grouped(probe, self._finder.widths), []
        return [group for group in self.groups if group not in self._postponed]

    def prepare(self, probe: Probe) -> None:
        """Settle `teachers`, and start to watch the copies of the model. Only the first call does anything."""
        if self._teachers is not None:
            return
        self._twins.attach(probe.module)
        self._finder.follow(probe, self._twins.places())
        self._teachers = find_teachers(self.root, self._finder.trace, self._twins, self.selection)

    def _objection(self, width: Width) -> str:
        """Why a width is to be left alone, or ""."""
        if not self.selection.takes(width):
            return "not asked for"
        if self.growing and width.kind != "units":
            return f"{width.kind} are pruned, but not grown"
        if width.modules & submodules(each for each in self.root.modules() if isinstance(each, Deepenable)):
            return "a tree reads or makes them"
        if width.modules <= submodules(self.teachers):
            return "they are a teacher's"
        base = self._adapters.base_slots(width)
        if not base and not self._adapters.are_named(width, self.selection.patterns):
            return (
                "they lie within an adapter, whose config fixes their number; `include` can name its layers"
            )
        if self.selection.patterns:
            return ""
        if not any(slot.place.tensor.requires_grad for slot in base):
            return "their layers are frozen; `include` can name them"
        return self._unused_reader(width)

    def _unused_reader(self, width: Width) -> str:
        """Names a parameter that the step does not use and that fits this width, such as a head for validation."""
        # Nothing outside an attention block reads its heads.
        sizes = {slot.dim.size for slot in width.slots if slot.reads and width.kind != "heads"}
        # A copy of all this width's layers, such as an EMA teacher, reads its own units and not these.
        copies = self._twins.copies
        is_copied = width.modules <= submodules(each for originals in copies.values() for each in originals)
        apart = submodules([*self.teachers, *(copies if is_copied else ())])
        for place, traced in self._finder.trace.tensors.items():
            unused = isinstance(place.tensor, nn.Parameter) and not (traced.used or traced.tied)
            if unused and place.module not in apart and sizes & {*place.tensor.shape}:
                return f"{traced.layer}.{place.name} may read them outside the step; `include` can name them"
        return ""

    def _grouped(self, probe: Probe, widths: Sequence[Width]) -> list[Group]:
        """Under `equal_widths`, widths are grouped by their config field, or else by their name and first size."""
        if not self.selection.equal_widths:
            return [Group((width,), width.size) for width in widths]
        if self._configs is None or any(width.key not in self._families for width in widths):
            self._configs = Configs(
                self.root, [*filter(self._adapters.base_slots, widths)], Proof(probe), self.growing
            )
            self._families = {width.key: (pattern(width.name), width.size) for width in widths}
        groups = self._configs.groups(widths)
        configured = {width for group in groups for width in group}
        alike: dict[object, list[Width]] = {}
        for width in widths:
            if width not in configured and width.key not in self._configs.refused:
                alike.setdefault(self._families[width.key], []).append(width)
        groups += [Group(tuple(each), each[0].size) for each in alike.values()]
        return sorted(groups, key=lambda group: widths.index(group.widths[0]))

    def verify(self, caller: str, probe: Probe) -> None:
        self.report(caller, probe)
        warn_of_saving(caller, self.root, self.widths, self._adapters, self.selection)

    def report(self, caller: str, probe: Probe) -> None:
        """Say what was found and what was skipped, or raise ValueError if nothing was found."""
        self.find(probe)
        taken = self.widths
        lines = describe(self._finder, taken, self._configs.refused if self._configs else {}, self.selection)
        lines += [f"  not counted, as a teacher: {name}" for name in self._twins.names(self.teachers)]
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

    # Keeping a Hugging Face config true

    def accepts(self, probe: Probe, edit: Edit) -> bool:
        """False if a config cannot describe some group's new size. It is then left out of offers until an edit."""
        if self._configs is None:
            return True
        failed = self._configs.failures(
            Proof(probe), {group: group.size_after(edit) for group in self.groups}
        )
        if places := probe.module.trainer.strategy.broadcast([*map(self.groups.index, failed)]):
            self._postponed += [self.groups[at] for at in places]
            names = ", ".join(pattern(self.groups[at].widths[0].name) for at in places)
            rank_zero_info(f"Left for now, since the model's config cannot describe their next size: {names}")
        return not places

    def after_edit(self, undone: bool) -> None:
        if self._configs is not None and not undone:
            self._configs.write({group: group.size_after(()) for group in self.groups})
        if self.selection.equal_widths:
            followers = {place.module for place in self._twins.places()}
            update_configs(self.root, {*self.root.modules()} if undone else followers)

    # Offers

    def offer_removals(
        self, probe: Probe, ranking: Ranking, goal: int | None = None, bar: float = 0
    ) -> Offer:
        """Offer units of all widths.

        With a `goal` the offer ends there, and is in the order of loss added for each unit of cost saved. Without,
        its values are in nats, and the removals under `bar` have been tried together and found to add no more.
        """
        groups = [group for group in self.find(probe) if group.size > group.least]
        readings = measure(probe, [width for group in groups for width in group]) if groups else {}
        share = _MOST_SHARE if goal is None else _MOST_SHARE_FOR_A_BUDGET
        ranked: dict[Width, surgeon.Ranked] = {}
        costs: dict[Group, list[float]] = {}
        for group in (each for each in groups if all(width in readings for width in each)):
            limit = min(math.ceil(group.size * share), group.size - group.least)
            costs[group] = [0.0] * limit
            for width in group:
                stride = group.stride(width)
                ranked[width] = surgeon.rank(width, readings[width], limit * stride, ranking)
                for turn, cost in enumerate(ranked[width].costs):
                    costs[group][turn // stride] += cost
        cuts = Cuts(self.cost, costs, ranked, readings)
        if goal is not None:
            return cuts.offer(*cuts.towards(goal))
        pairs = sorted(((cost, group) for group in costs for cost in costs[group]), key=lambda each: each[0])
        order = [group for _, group in pairs]
        offer = cuts.offer(order, [cost for cost, _ in pairs])
        return cuts.in_nats(probe, offer, order, bar) if ranking == "loss" and order else offer

    def offer_units(self, probe: Probe, widening: Widening) -> Offer:
        rooms = {
            group: min(widening.room(each.name, each.size) // group.stride(each) for each in group)
            for group in self.find(probe)
        }
        # A budget says what size the user can afford, so any real gain is then worth its cost.
        bar = 0.0 if widening.budget < math.inf else widening.price / DEFAULT_PRICE * _SHARE_PER_PARAMETER
        return offer_units(probe, self.cost, rooms, widening.budget, bar)
