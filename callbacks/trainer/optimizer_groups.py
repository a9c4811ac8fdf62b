"""Keeping an optimizer's parameter groups as `configure_optimizers` would make them, when modules come and go.

A resumed run builds its optimizer on the edited model, and then loads the state by position.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .internals import drop_group_settings


def follow_modules(
    optimizer: Optimizer,
    schedulers: Sequence[Any],
    before: Sequence[Tensor],
    after: Sequence[Tensor],
    copies: Mapping[Tensor, Tensor],
) -> None:
    """Drop the parameters that the module has lost, and add each of `copies` to the group of the one that it copies.

    Args:
        before, after: The module's parameters, in order.
    """
    order = {parameter: at for at, parameter in enumerate(after)}
    gone = {*before} - order.keys()
    for at, group in reversed([*enumerate(optimizer.param_groups)]):
        old = {*group["params"]}
        names = dict(zip(group["params"], group.get("param_names", ()), strict=False))
        added = {own: its for own, its in copies.items() if its in old and own in order}
        held = [each for each in group["params"] if each not in gone]
        for own in sorted(added, key=order.__getitem__):
            # After the nearest parameter that precedes it in the module.
            earlier = [place for place, each in enumerate(held) if order.get(each, len(order)) < order[own]]
            held.insert(1 + max(earlier, key=lambda place: order[held[place]], default=-1), own)
            if added[own] in optimizer.state:
                optimizer.state[own] = deepcopy(optimizer.state[added[own]])
        group["params"][:] = held
        if names:
            group["param_names"] = [names[added.get(each, each)] for each in held]
        if old and not held and optimizer.param_groups[1:]:  # a group for each block, as in layer-wise decay
            del optimizer.param_groups[at]
            for scheduler in (each for each in schedulers if each.optimizer is optimizer):
                drop_group_settings(scheduler, at)
    for parameter in gone:
        optimizer.state.pop(parameter, None)
