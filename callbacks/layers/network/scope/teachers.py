"""Telling the model that learns from what else a module holds, such as a teacher."""

from collections.abc import Iterator

from torch import nn

from ....checkpointing.pretrained import pretrained_models
from ....edits import submodules
from ....trainer.twins import Twins, matched_places
from ...tracing.tracer import Trace
from .selection import Selection, matches


def find_teachers(root: nn.Module, trace: Trace, twins: Twins, selection: Selection) -> list[nn.Module]:
    """The submodules that are no part of the model that learns. `twins` is set to watch those that are copies of it."""
    idle = _idle_modules(root, trace)
    twins.watch(root, idle)
    for copy, originals in [*twins.copies.items()]:
        # The step itself may do the averaging, and has then tied the two together.
        twins.pair(copy, [each for each in originals if trace.ties(matched_places(copy, each))])
    # A module that the step does not use may still belong to the model, unless it is a frozen copy.
    used = {place.module for place, each in trace.tensors.items() if each.used}
    frozen = {copy for copy in twins.copies if not any(each.requires_grad for each in copy.parameters())}
    teachers = [each for each in idle if each in frozen or not used.isdisjoint(each.modules())]
    # If `include` names only layers of teachers, the user wants those resized.
    named = {
        at.module
        for at, each in trace.tensors.items()
        if each.made and matches(each.layer, selection.patterns)
    }
    if named <= submodules(teachers):
        return [each for each in teachers if named.isdisjoint(each.modules())]
    return teachers


def _idle_modules(root: nn.Module, trace: Trace) -> list[nn.Module]:
    """The largest submodules that do not learn, and whose activations pass no layer together with a learner's.

    A frozen backbone feeds its head, so it is part of the model. A teacher meets its student only in the loss.
    """
    # Sets of tensors are bit masks. `linked` gains each weight that reads from a learner or feeds one.
    learning = sum({each.bit for each in trace.tensors.values() if each.learns})
    layers = sum({each.bit for each in trace.tensors.values() if each.made})
    linked = learning
    for weights, sources in trace.uses:
        if sources & learning:
            linked |= weights
        if weights & learning or (sources & learning and weights & layers):
            linked |= sources
    holders = {place.module for place in trace.tensors}
    busy = {place.module for place, each in trace.tensors.items() if each.bit & linked}
    pretrained = {*pretrained_models(root)}

    def largest(module: nn.Module) -> Iterator[nn.Module]:
        if not busy.isdisjoint(module.modules()):
            # All that a pretrained model holds is saved with it, and so is part of it.
            for child in () if module in pretrained else module.children():
                yield from largest(child)
        elif not holders.isdisjoint(module.modules()):
            yield module

    return [*dict.fromkeys(largest(root))] if learning else []
