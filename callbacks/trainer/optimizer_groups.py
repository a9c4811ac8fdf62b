"""Keeping an optimizer's parameter groups as `configure_optimizers` would make them, when modules come and go.

A resumed run builds its optimizer on the edited model, and then loads the state by position. Whether
`configure_optimizers` would give a new block a group of its own cannot be known beforehand, so a checkpoint keeps the
groups, and `regroup` restores them.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from .internals import drop_group_settings

Groups = list[list[str]]
"""The names of the parameters in each group of an optimizer."""


def follow_modules(
    trainer: Trainer,
    optimizer: Optimizer,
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
            _drop_group(trainer, optimizer, at)
    for parameter in gone:
        optimizer.state.pop(parameter, None)


def _drop_group(trainer: Trainer, optimizer: Optimizer, at: int) -> None:
    del optimizer.param_groups[at]
    for config in trainer.lr_scheduler_configs:
        if config.scheduler.optimizer is optimizer:
            drop_group_settings(config.scheduler, at)


def named_groups(trainer: Trainer) -> list[Groups]:
    """Those of each optimizer. A parameter that is not the module's has an empty name."""
    names = {each: name for name, each in trainer.lightning_module.named_parameters()}
    return [
        [[names.get(each, "") for each in group["params"]] for group in optimizer.param_groups]
        for optimizer in trainer.optimizers
    ]


def regroup(trainer: Trainer, saved: Sequence[Groups]) -> None:
    """Give fresh optimizers the `saved` groups, where they hold the same parameters in others."""
    for optimizer, fresh, wanted in zip(trainer.optimizers, named_groups(trainer), saved, strict=False):
        places = {name: at for at, names in enumerate(fresh) for name in names}
        if "" in places or not all(wanted) or places.keys() != {name for names in wanted for name in names}:
            continue
        # A saved group goes on as the fresh one that has its first parameter, whose scheduler's settings it takes.
        kept = {places[names[0]]: names for names in wanted}
        if [*kept] == sorted(kept) and len(kept) == len(wanted):
            for at in reversed(range(len(fresh))):
                if at in kept:
                    optimizer.param_groups[at]["params"] = [
                        *map(trainer.lightning_module.get_parameter, kept[at])
                    ]
                else:
                    _drop_group(trainer, optimizer, at)
