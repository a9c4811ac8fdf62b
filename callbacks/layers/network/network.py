"""The adapter that makes any module widenable and prunable: all its widths compete, by loss for their cost."""

import math
from collections.abc import Collection, Sequence
from itertools import count

from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from ...checkpointing.pretrained import update_configs
from ...cost import Cost, ParameterCount
from ...edits import Edit, Offer, Ranking, submodules
from ...policies.base import DEFAULT_PRICE
from ...probing.probe import Probe
from ...protocols import Deepenable, Resizer, Widening
from ...records.state import ResizingState
from ...records.summary import Ruler, Summary, pattern
from ...stacks.children import children
from ..tracing.finding import Finder, Proof, without_side_effects
from ..tracing.stacks import Block, find_removable_blocks, modules_of
from ..tracing.tally import Ledger, Tally
from ..tracing.tracer import Trace
from ..tracing.widths import Group, Width
from .candidates import offer_units
from .removal.aiming import aim_at
from .removal.cuts import Cuts
from .removal.dropping import offer_blocks_for_budget, offer_idle_block
from .report import counted, describe, describe_blocks, warn_of_saving
from .scope.portable import Configs
from .scope.selection import Adapters, Selection
from .scope.teachers import find_teachers
from .work import Flops, Latency, StepWork, Work

# The second-order estimate holds only near the present weights, so one cut takes at most this share of a width.
_MOST_SHARE, _MOST_SHARE_FOR_A_BUDGET = 0.5, 0.8
# Measuring a row takes as long as training on it, so the default sample is a small share of the rows of the run.
_SAMPLED_SHARE, _LEAST_SAMPLED_ROWS = 0.03, 512
# At the default price, each new parameter must explain this share of the gradient. Tuned, not derived.
_SHARE_PER_PARAMETER = 3e-6


class Network(Resizer):
    """The widths of `root` that `selection` takes, and that can be resized safely.

    Args:
        state: The callback. If it grows, residual channels and attention heads are left out, since they only shrink.

    Attributes:
        groups: The widths as last found.
    """

    size_unit = ParameterCount.unit
    verbose = paced = True

    def __init__(self, root: nn.Module, selection: Selection, state: ResizingState) -> None:
        self.root = root
        self.selection = selection
        self.growing = state.grows
        self.groups: list[Group] = []
        self._caller = type(state).__name__
        self._twins, self._numbering, self._totals = state.twins, state.numbering, state.totals
        self._adapters = Adapters(root, state.numbering)
        self._finder = Finder(self._objection, state.numbering, ends_fixed=not selection.layers)
        self._work: Work | None = None
        self._blocks: list[Block] | None = None
        self._skipped_blocks: dict[str, str] = {}
        self._last_trace = Trace()
        self._teachers: list[nn.Module] | None = None
        self._configs: Configs | None = None
        self._families: dict[object, object] = {}
        self._postponed: list[Group] = []

    @property
    def size(self) -> int:
        return self._parameters.total()

    @property
    def cost(self) -> Cost:
        """Growth has its budget in parameters, whatever cost its units compete by."""
        return self._parameters if self.growing or self._work is None else self._work

    @property
    def _parameters(self) -> ParameterCount:
        return ParameterCount(self.root, self.teachers)

    def _ledger(self) -> Ledger:
        """The terms of the cost by which units compete."""
        return self._parameter_ledger() if self.selection.cost == "parameters" else self._work_ledger()

    def _parameter_ledger(self) -> Ledger:
        return Ledger.of_parameters(self._parameters.total(), self._finder.trace.tensors)

    def _work_ledger(self) -> Ledger:
        assert self._work is not None
        return self._work.ledger()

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

    def most_sampled_rows(self, trained_rows: float) -> float:
        return max(_SAMPLED_SHARE * trained_rows, _LEAST_SAMPLED_ROWS)

    def least_cost(self) -> int:
        removable = {block.module for block in self._blocks or ()}
        for container in {block.container for block in self._blocks or ()}:
            if removable.issuperset(held := children(container)):
                removable.remove(held[0])  # a container keeps at least one child
        return round(self._narrowest(submodules(removable)))

    def _narrowest(self, gone: Collection[nn.Module]) -> float:
        """The cost with every width at its least, and without the modules `gone`."""
        tally = Tally(self._ledger(), self.groups, gone=gone)
        for group in self.groups:
            tally.apply(group, group.least - group.size)
        return tally.total

    def summary(self, probe: Probe, earlier: Summary | None = None) -> Summary:
        self.prepare(probe)
        paths = self._numbering.paths(self.root)
        modules = {path: each for each, path in paths.items()}
        if earlier:
            rulers, stacks = earlier.rulers, [modules[each] for each in earlier.blocks if each in modules]
        else:
            self.find(probe)
            found = self.find_blocks(probe)
            rulers, stacks = _rulers(self.widths, modules_of(found)), [each.container for each in found]
        # From the tensors, since a trace would no longer show a width of one head.
        widths = {
            name: (getattr(modules[layer], tensor).shape[axis] - others) // each_unit
            for name, (layer, tensor, axis, others, each_unit) in rulers.items()
            if layer in modules
        }
        blocks = {
            paths[stack]: [paths[each].rpartition(".")[2] for each in children(stack)] for stack in stacks
        }
        with without_side_effects(probe):
            flops, loss = Flops(probe, self._parameters, {}).total(), probe.loss()
        latency = self._work.total() / 1e9 if self._work and self.selection.cost == "latency" else None
        return Summary(widths, blocks, self._parameters.total(), flops, loss, latency, rulers)

    # Finding

    def find(self, probe: Probe) -> list[Group]:
        """The groups that can be resized now."""
        self.prepare(probe)
        if self._retrace(probe):
            self._blocks = self._configs = None
        if self._finder.judge(probe):
            groups = self._grouped(probe, self._finder.widths)
            self.groups, self._postponed = [each.rounded(self.selection.round_to) for each in groups], []
        return [group for group in self.groups if group not in self._postponed]

    def find_blocks(self, probe: Probe) -> list[Block]:
        """The residual blocks that can be removed now, if `blocks` was asked for. Call `find` first."""
        if self.selection.blocks and self._blocks is None:
            trace = self._finder.trace
            self._blocks, self._skipped_blocks = find_removable_blocks(probe, trace, self._objection_to_block)
        return self._blocks or []

    def _retrace(self, probe: Probe) -> bool:
        """Bring the finder's trace up to date. True on the first call, and if blocks have come or gone since."""
        self._twins.look()
        self._finder.follow(probe, self._twins.places())
        last, self._last_trace = self._last_trace, self._finder.trace
        return not last.has_modules_of(self.root)

    def prepare(self, probe: Probe) -> None:
        """The first call settles `teachers`, and starts to watch the copies of the model."""
        if self._teachers is None:
            self._twins.attach(probe.module)
            self._finder.follow(probe, self._twins.places())
            self._teachers = find_teachers(self.root, self._finder.trace, self._twins, self.selection)
        if self._work:
            self._work.probe, self._work.parameters = probe, self._parameters
        elif self.growing or self.selection.cost != "parameters":
            kind = Latency if self.selection.cost == "latency" else StepWork if self.growing else Flops
            self._work = kind(probe, self._parameters, self._totals)

    def _objection_to_block(self, block: Block) -> str:
        """Why a block is to be neither removed nor copied, or ""."""
        own, tensors = {*block.module.modules()}, self._finder.trace.tensors
        layers = {at: each.layer for at, each in tensors.items() if at.module in own and each.made}
        if not self.selection.takes_layers([*layers.values()], all):
            return "not asked for"
        if own <= submodules(self.teachers):
            return "it is a teacher's"
        if not self._twins.can_follow(block.container, block.module):
            return "a copy of the model could not follow"
        if not own.isdisjoint(self.spared) or any(isinstance(each, Deepenable) for each in own):
            return "another callback resizes a part of it"
        base = (at.tensor for at, layer in layers.items() if layer not in self._adapters.hosts)
        if not self.selection.patterns and not any(each.requires_grad for each in base):
            return "its layers are frozen; `include` can name them"
        return ""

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

    def verify(self, probe: Probe) -> None:
        self.report(probe)
        warn_of_saving(self._caller, self.root, self.widths, self._adapters, self.selection)

    def report(self, probe: Probe) -> None:
        """Say what was found and what was skipped, or raise ValueError if nothing was found."""
        self.find(probe)
        taken = self.widths
        lines = describe(self._finder, taken, self._configs.refused if self._configs else {}, self.selection)
        lines += [f"  not counted, as a teacher: {name}" for name in self._twins.names(self.teachers)]
        blocks = self.find_blocks(probe)
        lines += describe_blocks(blocks, self._skipped_blocks) if self.selection.blocks else []
        if taken or blocks:
            rank_zero_info("\n".join([f"{self._caller} found {counted(len(taken), 'width')}:", *lines]))
            return
        name, hint = type(self.root).__name__, ""
        if self.selection.include and not lines:
            layers = dict.fromkeys(
                pattern(each.name) for each in self._finder.skipped if each.writers and each.readers
            )
            hint = f" with include={[*self.selection.include]}. Its widths are made by {[*layers]}"
        what = "no hidden layer to widen" if self.growing else "nothing to prune"
        raise ValueError("\n".join([f"{self._caller} finds {what} in {name}{hint}.", *lines]))

    # Keeping a Hugging Face config true

    def accepts(self, probe: Probe, edit: Edit) -> bool:
        """False if a config cannot describe some group's new size. It is then left out of offers until an edit."""
        if self.cost.tolerance:
            self.cost.total(edit)  # now, while both models can be timed side by side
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
        if self._configs is not None and not undone and self._last_trace.has_modules_of(self.root):
            self._configs.write({group: group.size_after(()) for group in self.groups})
        if self.selection.equal_widths:
            followers = {place.module for place in self._twins.places()}
            update_configs(self.root, {*self.root.modules()} if undone else followers)

    # Offers

    def offer_removals(
        self, probe: Probe, ranking: Ranking, goal: int | None = None, bar: float = 0
    ) -> Offer:
        """Offer units of all widths, or else whole blocks.

        With a `goal` the offer ends there, and is in the order of loss added for each unit of cost saved. Without,
        its values are in nats, and the removals under `bar` have been tried together and found to add no more.
        """
        groups = self.find(probe)
        share = _MOST_SHARE if goal is None else _MOST_SHARE_FOR_A_BUDGET
        cuts = Cuts(probe, groups, self._ledger(), ranking, share)
        blocks, whole = self.find_blocks(probe), Offer()
        if goal is not None:
            aim = aim_at(goal, cuts, self.cost)
            if blocks:
                whole = offer_blocks_for_budget(probe, blocks, aim, goal, self.cost, self._narrowest)
            return whole if whole.values else aim.offer()
        order = cuts.by_loss()
        offer = cuts.in_nats(probe, order, bar) if ranking == "loss" and order else cuts.offer(order)
        if blocks and bar:
            whole = offer_idle_block(probe, blocks, cuts.ledger, offer.noise, bar)
        return whole if whole.values else offer

    def most_cost(self, probe: Probe, widening: Widening) -> float:
        rooms = self._rooms(probe, widening)
        tally = Tally(self._parameter_ledger(), rooms)
        for group, room in rooms.items():
            tally.apply(group, room)
        return min(round(tally.total), widening.budget)

    def _rooms(self, probe: Probe, widening: Widening) -> dict[Group, int]:
        return {
            group: max(0, min(widening.room(each.name, each.size) // group.stride(each) for each in group))
            for group in self.find(probe)
        }

    def offer_units(self, probe: Probe, widening: Widening) -> Offer:
        rooms = self._rooms(probe, widening)
        # A budget says what size the user can afford, so any real gain is then worth its cost.
        bar = 0.0 if widening.budget < math.inf else widening.price / DEFAULT_PRICE * _SHARE_PER_PARAMETER
        ledgers = self._parameter_ledger(), self._ledger(), self._work_ledger()
        return offer_units(probe, *ledgers, rooms, widening.budget, bar)


def _rulers(widths: Sequence[Width], avoided: Collection[nn.Module]) -> dict[str, Ruler]:
    """Each width's `Ruler`, by its name. Where a fused layer makes several widths, the later ones get a number."""
    found: dict[str, Ruler] = {}
    for width in widths:
        names = (width.name + f" ({number})" * (number > 1) for number in count(1))
        name = next(each for each in names if each not in found)
        slot, others, each_unit = Group((width,), width.size).ruler(avoided)
        found[name] = slot.traced.layer, slot.place.name, slot.axis, others, each_unit
    return found
