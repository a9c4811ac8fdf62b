"""The adapter that makes any module with residual blocks deeper."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from ...cost import Cost
from ...edits import Edit, Offer, StackEdit, TensorEdit, reslice, stack_edits, submodules
from ...probing.probe import Probe
from ...records.state import ResizingState
from ...stacks.children import children
from ..tracing.deepening import Stack, deepened, find_growing_stacks
from ..tracing.stacks import modules_of
from ..tracing.tally import Ledger
from .network import Network
from .report import NO_BLOCKS, counted
from .scope.selection import Selection


@dataclass
class BlockCount(Cost):
    """Counts the blocks of some stacks. `others` has the number of other children of each of their containers."""

    unit = "blocks"

    others: dict[nn.Module, int]

    def total(self, edit: Edit = ()) -> int:
        edited = {change.module: change.sources for change in stack_edits(edit)}
        return sum(len(edited.get(each) or children(each)) - others for each, others in self.others.items())


class Depth(Network):
    """A network whose stacks grow. Its size is their number of blocks.

    Attributes:
        stacks: Those that can grow, as last found.
    """

    size_unit = BlockCount.unit

    def __init__(self, root: nn.Module, selection: Selection, state: ResizingState) -> None:
        super().__init__(root, selection, state)
        self.stacks: list[Stack] = []
        self._count = BlockCount({})

    @property
    def size(self) -> int:
        return self._count.total()

    @property
    def cost(self) -> Cost:
        return self._count

    @property
    def layers(self) -> set[nn.Module]:
        return submodules(self._count.others)

    def most_sampled_rows(self, trained_rows: float) -> float:
        """Its policies go by the losses of the training steps, and a proof needs only a few rows."""
        return super().most_sampled_rows(0)

    def prepare(self, probe: Probe) -> None:
        super().prepare(probe)
        if not self._count.others:
            self._find_stacks(probe)

    def _find_stacks(self, probe: Probe) -> None:
        if self._retrace(probe):
            trace = self._finder.trace
            self.stacks, self._skipped_blocks = find_growing_stacks(probe, trace, self._objection_to_block)
            others = {stack.container: len(children(stack.container)) for stack in self.stacks}
            for stack in self.stacks:
                others[stack.container] -= stack.depth
            self._count = BlockCount(others)

    def verify(self, probe: Probe) -> None:
        self.prepare(probe)
        lines = [f"  {stack.name}: {counted(stack.depth, 'block')}" for stack in self.stacks]
        lines += [f"  skipped {name}: {reason}" for name, reason in self._skipped_blocks.items()]
        if not self.stacks:
            hint = "  include and exclude must take all layers of a stack's blocks"
            refusal = f"{self._caller} finds no stack to deepen in {type(self.root).__name__}."
            raise ValueError("\n".join([refusal, *(lines or [hint if self.selection.name else NO_BLOCKS])]))
        rank_zero_info("\n".join([f"{self._caller} found {counted(len(self.stacks), 'stack')}:", *lines]))

    def offer_blocks(self, probe: Probe, max_blocks: float, max_params: float) -> Offer:
        """Offer to double each stack, as far as the limits allow. The shallowest stack gets each next block."""
        self._find_stacks(probe)
        moves = [
            (depth, at, stack)
            for at, stack in enumerate(self.stacks)
            for depth in range(stack.depth, int(min(2 * stack.depth, max_blocks)))
        ]
        order = [stack for *_, stack in sorted(moves)]
        parameters, work = self._parameter_ledger(), self._work_ledger()
        order = order[: sum(parameters.total + each <= max_params for each in _added(parameters, order))]

        def take(count: int) -> Edit:
            edit, reason = deepened(probe, {stack: order[:count].count(stack) for stack in self.stacks})
            if reason:
                rank_zero_info(f"No blocks are added for now: {reason}.")
            return [*(each for change in edit for each in _scaled_down(change)), *edit]

        slowdowns = [1 + each / work.total for each in _added(work, order)]
        sizes = range(self.size + 1, self.size + len(order) + 1)
        return Offer([1.0] * len(order), take, model_costs=sizes, slowdowns=slowdowns)

    def accepts(self, probe: Probe, edit: Edit) -> bool:
        return bool(probe.module.trainer.strategy.broadcast(bool(edit)))


def _added(ledger: Ledger, order: Sequence[Stack]) -> Iterator[float]:
    """The cost added so far, as each stack in `order` gets a block. The largest block stands in for the one copied."""
    largest = {stack: max(ledger.cost_of(modules_of([each])) for each in stack.blocks) for stack in {*order}}
    return accumulate(largest[stack] for stack in order)


def _scaled_down(change: StackEdit) -> Iterator[TensorEdit]:
    """Divide the weight matrices of a block by sqrt(n), if the stack is to hold it n times.

    A branch of two layers then adds 1/n of what it did, so the residual stream keeps its scale. With unscaled copies
    the stream doubles, and each later block's share of it, and so its rate of learning, halves.
    """
    for at, block in enumerate(children(change.module)):
        for module in block.modules() if (times := change.sources.count(at)) > 1 else ():
            for name, each in module.named_parameters(recurse=False):
                if each.ndim > 1 and each.requires_grad:
                    yield reslice(module, name, value=each.detach() / math.sqrt(times))
