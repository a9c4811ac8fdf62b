"""Finding the stacks of residual blocks in any module: take them from the trace, then verify them by running.

A *block* is a child of a ModuleList or a Sequential that has a skip connection round it, or whose parts all have. It is
verified if the model without it gives the same outputs as the whole model does when the block passes its input on.
That fails if other code goes by the block's position, needs its other results, or loops over a second list beside it.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...checkpointing.pretrained import quietly, same_outputs
from ...edits import StackEdit, TensorEdit, submodules
from ...probing.probe import Probe
from ...stacks.children import CONTAINERS, children
from ...stacks.depth import describes, model_holding
from .finding import Outputs, Proof, first_line, without_side_effects
from .skips import Skip, main_tensor
from .tracer import Trace


@dataclass(frozen=True, eq=False)
class Block:
    """A residual block. `parts` are the modules that the step calls for it: itself, unless it is only a list."""

    name: str
    container: nn.Module
    module: nn.Module
    parts: Mapping[nn.Module, Skip]


def modules_of(blocks: Iterable[Block]) -> set[nn.Module]:
    return submodules(each.module for each in blocks)


def find_removable_blocks(
    probe: Probe, trace: Trace, objection: Callable[[Block], str]
) -> tuple[list[Block], dict[str, str]]:
    """The blocks that can be removed, in the model's order, and the names of the others with the reasons.

    Where stacks are nested, the innermost that can lose blocks is taken.

    Args:
        objection: Gives the caller's reason to leave a block alone, or "". It is asked before the proof.
    """
    blocks: list[Block] = []
    skipped: dict[Block, str] = {}
    holders = Counter(each for _, each in probe.module.named_modules(remove_duplicate=False))
    containers = [each for each in trace.paths if isinstance(each, CONTAINERS) and children(each)[1:]]
    for container in reversed(containers):
        inner = {each.container for each in blocks}
        reasons = [
            (block, sharing(block, trace, holders) or objection(block))
            for block in candidates(container, trace)
            if inner.isdisjoint(block.module.modules())
        ]
        tried = [block for block, reason in reasons if not reason]
        # Every other block is tried at once, and one by one only if that fails.
        halves = [half for half in (tried[::2], tried[1::2]) if half]
        alone = tried[2:] == [] or any(obstacle(probe, half) for half in halves)
        for block, reason in reversed(reasons):
            if reason := reason or (obstacle(probe, [block]) if alone else ""):
                skipped[block] = reason
            else:
                blocks.insert(0, block)
    # The parts of a block that can go as a whole are not worth a mention.
    within = modules_of(blocks)
    return blocks, {each.name: skipped[each] for each in reversed(skipped) if each.module not in within}


def candidates(container: nn.Module, trace: Trace) -> Iterator[Block]:
    def called(module: nn.Module) -> list[nn.Module]:
        if module in trace.skips:
            return [module]
        return [part for each in module.children() for part in called(each)]

    for child in dict.fromkeys(children(container)):
        skips = {part: trace.skips[part] for part in called(child)}
        parts = {part: skip for part, skip in skips.items() if skip}
        # A Sequential hands each result straight on, so no caller adds to a child's.
        chained = container in trace.skips and "outside" in parts.values()
        if parts and not chained and all(part in parts or not _has_matrix(part) for part in skips):
            yield Block(trace.paths[child], container, child, parts)


def _has_matrix(module: nn.Module) -> bool:
    return any(each.ndim > 1 for each in module.parameters())


def sharing(block: Block, trace: Trace, holders: Counter[nn.Module]) -> str:
    """The reason to leave a block that shares weights, or "". `holders` counts the places of each module."""
    own = {*block.module.modules()}
    is_tied = any(each.tied for place, each in trace.tensors.items() if place.module in own)
    if is_tied or any(holders[each] > 1 for each in own if [*each.parameters(recurse=False)]):
        return "it shares weights with another part of the model"
    return ""


def without(blocks: Iterable[Block]) -> list[StackEdit]:
    """The edit that removes `blocks`."""
    gone: dict[nn.Module, set[nn.Module]] = {}
    for block in blocks:
        gone.setdefault(block.container, set()).add(block.module)
    return [
        StackEdit(container, tuple(at for at, each in enumerate(children(container)) if each not in its))
        for container, its in gone.items()
    ]


def obstacle(probe: Probe, blocks: Sequence[Block]) -> str:
    """Why the model cannot do without all of `blocks`, or ""."""
    edit, proof, gone = without(blocks), Proof(probe), modules_of(blocks)
    if not all(change.sources for change in edit):
        return "it is the last of its stack"
    if reason := config_obstacle(probe, edit, "without it"):
        return reason
    # With weights of zero, the blocks add nothing to a penalty on the weights either.
    zeros = [
        TensorEdit(module, name, each.new_zeros(()).expand(each.shape))
        for module in gone
        for name, each in module.named_parameters(recurse=False)
    ]
    try:
        expected = proof.outputs(zeros, partial(bypass, blocks))
        found = proof.outputs(edit)
        proof.train(edit)
    except Exception as error:
        return f"something else depends on it ({first_line(error)})"
    if same_outputs(*(watched_outputs(probe, each, gone) for each in (expected, found))):
        return ""
    return "the other blocks do not work as before without it"


def config_obstacle(probe: Probe, edit: Sequence[StackEdit], condition: str) -> str:
    """Why a Hugging Face model would not stay whole under `edit`, which `condition` puts in words, or ""."""
    models = {change.module: model_holding(probe.module, change.module) for change in edit}
    for change in edit:
        if (model := models[change.module]) and not describes(model, change.module, change.sources):
            return f"the model's config cannot describe the stack {condition}"
    for model in filter(None, dict.fromkeys(models.values())):
        if not _generates(probe, model, edit) and _generates(probe, model, []):
            return f"the model could not generate with a cache {condition}"
    return ""


def _generates(probe: Probe, model: Any, edit: Sequence[StackEdit]) -> bool:
    """Whether `generate` runs. It can fail where a step does not, as when a cache is sized by the encoder's depth."""
    with suppress(Exception), quietly(), without_side_effects(probe):
        if model.can_generate():
            with probe.trial(edit):
                tokens = model.dummy_inputs["input_ids"][:1].to(model.device)
                model.generate(tokens, max_new_tokens=2, use_cache=True)
            return True
    return False


def watched_outputs(probe: Probe, outputs: Outputs, gone: Collection[nn.Module] = ()) -> list[Tensor]:
    """Those of the layers that have weights, except the ones in `gone`, and the loss."""
    layers = (
        each for each in probe.module.modules() if each not in gone and [*each.parameters(recurse=False)]
    )
    return [sample for key in (*map(id, layers), "loss") for _, sample in outputs.get(key, ())]


def bypass(blocks: Sequence[Block]) -> None:
    """Within a trial, have the blocks pass their inputs on."""
    inputs: list[Tensor] = []

    def keep(_: nn.Module, args: Any, kwargs: Any) -> None:
        given = main_tensor([args, kwargs])
        assert given is not None
        inputs.append(given.clone())

    def replace(skip: Skip, _: nn.Module, __: Any, output: Any) -> Any:
        passed = inputs.pop() if skip == "inside" else torch.zeros_like(inputs.pop())
        return passed if isinstance(output, Tensor) else type(output)([passed, *output[1:]])

    for part, skip in (each for block in blocks for each in block.parts.items()):
        part.register_forward_pre_hook(keep, with_kwargs=True)
        part.register_forward_hook(partial(replace, skip))
