"""How an edit reaches a live Trainer: parameters, optimizer state, averaged weights and the DDP wrapper."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torch.optim import LBFGS

from ..checkpointing.loading import load_resized
from ..edits import (
    Edit,
    Place,
    StackEdit,
    TensorEdit,
    assign,
    for_followers,
    stack_edits,
    state_edit,
    tensor_edits,
)
from ..stacks.numbering import Numbering
from ..stacks.restacking import edits_to_fit, note_irreplaceable, restack, with_origins
from .early_stopping import renew_patience
from .internals import averaged_copies, is_compiled, reset_lbfgs, restart_averages
from .optimizer_groups import follow_modules
from .optimizer_state import carry_state, guard_fresh_slices
from .twins import Twins


@torch.no_grad()
def apply_edit(
    trainer: Trainer,
    edit: Edit,
    twins: Twins | None = None,
    numberings: Sequence[Numbering] = (),
    exact: bool = False,
) -> None:
    """Apply rank 0's edit to the Trainer's module, and keep everything that refers to its tensors in step.

    Args:
        numberings: Those that are to follow the edit.
        exact: Whether its changes of containers come with the `origins` that they are to have, as in an undo.
    """
    root = trainer.lightning_module
    paths = {module: path for path, module in root.named_modules()}
    twins = twins or Twins()
    models = root, *averaged_copies(trainer), *(twin for twin, _ in twins.pairs() if twin not in paths)
    ties = [tie for each in models for tie in _ties(each)]
    edit = _from_rank_zero(trainer, edit, paths)
    changes, edit = stack_edits(edit), twins.mirrored(tensor_edits(edit))
    averages = {
        Place(copy.get_submodule(paths[each.module]), each.name): Place(each.module, each.name)
        for copy in averaged_copies(trainer)
        for each in edit
        if each.module in paths
    }
    for change in [*for_followers(edit, averages), *edit]:
        _apply(trainer, change)
    for holders in ties:
        _tie_again(trainer, holders)
    if changes:
        for numbering in numberings:
            numbering.follow(root, changes)
        _restack(trainer, [each if exact else with_origins(root, each) for each in changes], twins)
    for optimizer in trainer.optimizers:
        if isinstance(optimizer, LBFGS):
            reset_lbfgs(optimizer)
        guard_fresh_slices(optimizer)
    if isinstance(trainer.strategy, DDPStrategy):  # its gradient buckets have the old shapes
        trainer.strategy.model = root
        trainer.strategy.configure_ddp()
    renew_patience(trainer)
    if is_compiled(root):
        # Code for the old shapes is of no more use, and torch.compile gives up once it holds eight versions.
        torch.compiler.reset()


def _restack(trainer: Trainer, changes: Sequence[StackEdit], twins: Twins) -> None:
    """Rearrange the containers of the module and of all its copies, and then the optimizers' groups."""
    root = trainer.lightning_module
    paths, before = {module: path for path, module in root.named_modules()}, [*root.parameters()]
    edits: dict[nn.Module, tuple[nn.Module, StackEdit]] = {}
    for change in changes:
        note_irreplaceable(root, change)
        for holder, container in [(root, change.module), *twins.containers_like(change.module)]:
            if holder in paths:
                for copy in averaged_copies(trainer):
                    averaged = copy.get_submodule(paths[container])
                    edits[averaged] = copy, replace(change, module=averaged)
            edits[container] = root if holder in paths else holder, replace(change, module=container)
    copies = restack([*edits.values()])
    for optimizer in trainer.optimizers:
        follow_modules(trainer, optimizer, before, [*root.parameters()], copies)


def take_snapshot(trainer: Trainer) -> dict[str, Any]:
    """A copy of the module's weights and of its optimizers' state, in a form that a checkpoint can hold."""
    root = trainer.lightning_module
    names: dict[Tensor, str] = {parameter: name for name, parameter in root.named_parameters()}
    # The state of LBFGS is not per parameter, and restarts after every edit.
    states = ({} if isinstance(each, LBFGS) else each.state for each in trainer.optimizers)
    moments = [{names[each]: _copied(state[each]) for each in state if each in names} for state in states]
    return {"weights": _copied(root.state_dict()), "moments": moments}


def restore_snapshot(
    trainer: Trainer, snapshot: dict[str, Any], twins: Twins, numberings: Sequence[Numbering]
) -> None:
    root = trainer.lightning_module
    for change in edits_to_fit(root, snapshot["weights"]):
        apply_edit(trainer, [change], twins, numberings, exact=True)
    apply_edit(trainer, state_edit(root, snapshot["weights"]), twins)
    for optimizer, moments in zip(trainer.optimizers, snapshot["moments"], strict=True):
        optimizer.state.update({root.get_parameter(name): _copied(state) for name, state in moments.items()})
        if root.device.type != "cpu":
            # Loading puts each entry on the device where this optimizer wants it.
            optimizer.load_state_dict(optimizer.state_dict())
        guard_fresh_slices(optimizer)
    # The averages include weights that the undo has discarded.
    restart_averages(trainer)


def align_averages(trainer: Trainer) -> None:
    """Resize averaged copies that were taken before the module had its present shapes."""
    state = trainer.lightning_module.state_dict() if (copies := averaged_copies(trainer)) else {}
    for copy in copies:
        if _shapes(copy.state_dict()) != _shapes(state):
            load_resized(copy, state)


def _shapes(state: dict[str, Any]) -> list[torch.Size]:
    return [value.shape for value in state.values() if isinstance(value, Tensor)]


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    """On the CPU, so that a snapshot takes no memory of a GPU, and a callback that holds one pickles without it."""
    return {
        key: value.to("cpu", copy=True) if isinstance(value, Tensor) else deepcopy(value)
        for key, value in state.items()
    }


def _from_rank_zero(trainer: Trainer, edit: Edit, paths: dict[nn.Module, str]) -> Edit:
    if trainer.world_size == 1:
        return edit
    portable = [(type(each), vars(each) | {"module": paths[each.module]}) for each in edit]
    portable = trainer.strategy.broadcast(move_data_to_device(portable, "cpu"))
    root = trainer.lightning_module
    return [kind(**fields | {"module": root.get_submodule(fields["module"])}) for kind, fields in portable]


def _apply(trainer: Trainer, change: TensorEdit) -> None:
    old = getattr(change.module, change.name, None)
    if isinstance(old, Tensor) and old.shape == change.value.shape:
        # In place, so that tied weights stay tied.
        old.copy_(change.value)
    else:
        assign(change.module, change.name, change.value)
    if not isinstance(old, nn.Parameter):
        return
    new = getattr(change.module, change.name)
    new.grad = None
    for optimizer in trainer.optimizers:
        # The same slot of the same group: schedulers and saved state both go by position.
        for group in optimizer.param_groups:
            group["params"][:] = [new if held is old else held for held in group["params"]]
        state = optimizer.state.pop(old, {})
        if state := carry_state(state, old.shape, change):
            optimizer.state[new] = state


def _ties(root: nn.Module) -> list[list[Place]]:
    """The places of each parameter that has several."""
    holders: dict[Tensor, list[Place]] = {}
    for module in root.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            holders.setdefault(parameter, []).append(Place(module, name))
    return [each for each in holders.values() if len(each) > 1]


def _tie_again(trainer: Trainer, holders: list[Place]) -> None:
    """Restore a tie that an edit has broken, by giving every place the parameter that the optimizer now holds."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    held = {each for group in groups for each in group["params"]}
    kept = next((each.tensor for each in holders if each.tensor in held), holders[0].tensor)
    for holder in holders:
        if holder.tensor.shape == kept.shape:
            setattr(*holder, kept)
