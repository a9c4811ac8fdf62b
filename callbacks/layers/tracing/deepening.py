"""Finding the stacks that can get more blocks: take them from the trace, then verify them by running.

A *stack* is a run of residual blocks (see `stacks`) that follow each other in one container. It is verified if the
model calls every copy, and gives the same outputs as before when the copies pass their inputs on.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, groupby, islice

from torch import nn

from ...checkpointing.pretrained import same_outputs
from ...edits import StackEdit
from ...probing.probe import Probe
from ...stacks.children import CONTAINERS, children
from .finding import Proof, first_line
from .stacks import Block, bypass, candidates, config_obstacle, modules_of, sharing, watched_outputs
from .tracer import Trace


@dataclass(frozen=True, eq=False)
class Stack:
    """Consecutive `blocks`.

    Attributes:
        has_lead: Whether a block of their class comes before them and changes the shape, as the first of a ResNet's
            stage does. It counts towards the depth, but is never copied.
    """

    blocks: tuple[Block, ...]
    has_lead: bool

    @property
    def container(self) -> nn.Module:
        return self.blocks[0].container

    @property
    def depth(self) -> int:
        return len(self.blocks) + self.has_lead

    @property
    def name(self) -> str:
        first, last = self.blocks[0].name, self.blocks[-1].name
        return first if first == last else f"{first} to {last}"

    @property
    def likeness(self) -> int:
        """How many of its blocks have the same parameter names as another of them, or 1 for a lone block."""
        counts = Counter(map(_structure, self.blocks))
        return sum(count for count in counts.values() if count > 1) or int(len(self.blocks) == 1)


def _structure(block: Block) -> tuple[str, ...]:
    return tuple(name for name, _ in block.module.named_parameters())


def _last_blocks(blocks: Sequence[Block], count: int) -> list[Block]:
    return [*islice(cycle(blocks[::-1]), count)][::-1]


def _first_blocks(blocks: Sequence[Block], count: int) -> list[Block]:
    """Continues a pattern that goes by position, such as experts in every other block."""
    return [*islice(cycle(blocks), count)]


def _blocks_like_the_last(blocks: Sequence[Block], count: int) -> list[Block]:
    """Leaves out a first block that has more than the others, such as T5's."""
    return _last_blocks([each for each in blocks if _structure(each) == _structure(blocks[-1])], count)


def find_growing_stacks(
    probe: Probe, trace: Trace, objection: Callable[[Block], str]
) -> tuple[list[Stack], dict[str, str]]:
    """The stacks that can be deepened, and the names of the others with the reasons.

    Args:
        objection: Gives the caller's reason to leave a block alone, or "". It is asked before the proof.
    """
    holders = Counter(each for _, each in probe.module.named_modules(remove_duplicate=False))
    skipped: dict[Stack, str] = {}
    waiting: list[Stack] = []
    # Where stacks are nested, the one with most like blocks is tried first, and of two equals the inner.
    inner_first = [*_stacks(trace)][::-1]
    for stack in sorted(inner_first, key=lambda each: -each.likeness):
        reasons = (sharing(block, trace, holders) or objection(block) for block in stack.blocks)
        if reason := next(filter(None, reasons), ""):
            skipped[stack] = reason
        else:
            waiting.append(stack)
    found: list[Stack] = []
    while waiting := [each for each in waiting if not _is_nested(each, found)]:
        tried: list[Stack] = []
        for stack in waiting:
            tried += [stack] * (not _is_nested(stack, tried))
        # All at once first, since a decoder may be unable to grow deeper than its encoder.
        if deepened(probe, {each: len(each.blocks) for each in tried})[1]:
            skipped |= {each: why for each in tried if (why := deepened(probe, {each: len(each.blocks)})[1])}
        found += [each for each in tried if each not in skipped]
        waiting = [each for each in waiting if each not in tried]
    order = {module: at for at, module in enumerate(trace.paths)}

    def place(stack: Stack) -> int:
        return order[stack.blocks[0].module]

    told = [each for each in skipped if skipped[each] != "not asked for" and not _is_nested(each, found)]
    return sorted(found, key=place), {each.name: skipped[each] for each in sorted(told, key=place)}


def _stacks(trace: Trace) -> Iterator[Stack]:
    for container in (each for each in trace.paths if isinstance(each, CONTAINERS)):
        blocks = {each.module: each for each in candidates(container, trace)}
        before: type | None = None
        for are_blocks, group in groupby(children(container), blocks.__contains__):
            run = [*group]
            if are_blocks:
                # torch's own containers also hold stems and heads.
                has_lead = before is type(run[0]) and before not in CONTAINERS
                yield Stack(tuple(blocks[each] for each in run), has_lead)
            before = type(run[-1])


def _is_nested(stack: Stack, others: Sequence[Stack]) -> bool:
    return not modules_of(stack.blocks).isdisjoint(modules_of(each for its in others for each in its.blocks))


def deepened(probe: Probe, counts: Mapping[Stack, int]) -> tuple[list[StackEdit], str]:
    """The edit that adds so many copies to the end of each stack, or else no edit and the reason.

    Doubling a stack repeats it, which is known as stacking (Gong et al. 2019, Du et al. 2024).
    """
    reasons: dict[tuple[Block, ...], str] = {}
    for choose in (_last_blocks, _first_blocks, _blocks_like_the_last):
        chosen = {stack: choose(stack.blocks, count) for stack, count in counts.items() if count}
        originals = tuple(block for its in chosen.values() for block in its)
        if originals not in reasons:
            edit = _with_copies(chosen)
            reasons[originals] = _obstacle(probe, edit, originals)
            if not reasons[originals]:
                return edit, ""
    return [], next(iter(reasons.values()))


def _with_copies(chosen: Mapping[Stack, Sequence[Block]]) -> list[StackEdit]:
    after = {stack.blocks[-1].module: [each.module for each in its] for stack, its in chosen.items()}
    edit = []
    for container in dict.fromkeys(stack.container for stack in chosen):
        held = children(container)
        sources = (
            source for at, child in enumerate(held) for source in (at, *map(held.index, after.get(child, ())))
        )
        edit.append(StackEdit(container, tuple(sources)))
    return edit


def _obstacle(probe: Probe, edit: Sequence[StackEdit], originals: Sequence[Block]) -> str:
    """Why the model cannot take the copies of `originals` that `edit` makes, or ""."""
    if reason := config_obstacle(probe, edit, "with more blocks"):
        return reason
    proof, by_module = Proof(probe), {each.module: each for each in originals}
    old = {change.module: children(change.module) for change in edit}
    uncalled: set[nn.Module] = set()

    def bypass_copies() -> None:
        for change in edit:
            for source, child in zip(change.sources, children(change.module), strict=True):
                if child is not (original := old[change.module][source]):
                    own = dict(zip(original.modules(), child.modules(), strict=True))
                    parts = {own[part]: skip for part, skip in by_module[original].parts.items()}
                    bypass([replace(by_module[original], module=child, parts=parts)])
                    for part in parts:
                        uncalled.add(part)
                        part.register_forward_hook(lambda module, *_: uncalled.discard(module))
                    # With weights of zero, the copies add nothing to a penalty on the weights either.
                    for each in child.parameters():
                        each.detach().zero_()

    try:
        expected, found = proof.outputs(()), proof.outputs(edit, bypass_copies)
        proof.train(edit)
    except Exception as error:
        return f"something else depends on their number ({first_line(error)})"
    if uncalled:
        return "the step would not call the new blocks"
    if same_outputs(*(watched_outputs(probe, each) for each in (expected, found))):
        return ""
    return "the outputs depend on their number or their positions"
