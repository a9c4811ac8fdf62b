"""Carrying an optimizer's per-parameter state across an edit, and limiting the first steps of new weights."""

from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..edits import NEW, TensorEdit

GUARDED_STEPS = 20  # by then a new slice's second moment has seen typical gradients
_LONGEST_STEP = 0.99  # just under 1, so that rounding cannot carry a step past the learning rate
_SECOND_MOMENTS = ("exp_avg_sq", "square_avg")
_guarded: WeakSet[Optimizer] = WeakSet()


def carry_state(state: dict[str, Any], old_shape: torch.Size, change: TensorEdit) -> dict[str, Any]:
    """The state of a parameter after `change`. Empty means start afresh."""
    moments = {key: value for key, value in state.items() if isinstance(value, Tensor) and value.ndim}
    # Factored state, such as Adafactor's, has no slices to follow.
    if change.source is None or any(moment.shape != old_shape for moment in moments.values()):
        # Fused SGD cannot start one parameter's momentum alone, and leaves it unset if that step overflows.
        if moments.keys() - {"fresh"} == {"momentum_buffer"}:
            return {"momentum_buffer": moments["momentum_buffer"].new_zeros(change.value.shape)}
        return {}
    state = state | {key: change.carry(moment) for key, moment in moments.items()}
    if moments and (change.source == NEW).any():
        fresh = 1 - change.carry(torch.ones_like(next(iter(moments.values()))))
        state.update(fresh=fresh + state.get("fresh", 0), fresh_steps=GUARDED_STEPS)
    return state


def guard_fresh_slices(optimizer: Optimizer) -> None:
    """Keep the first steps of new slices within the learning rate, from now on.

    Adam's bias correction counts steps for a whole tensor, so a slice that joins late with no second moment
    would move several times too far, for hundreds of steps. The hooks are the optimizer's own: they see a step
    however it is taken, and after any clipping and unscaling.
    """
    if optimizer in _guarded or not any("fresh" in state for state in optimizer.state.values()):
        return
    _guarded.add(optimizer)
    before: dict[Tensor, tuple[Tensor, Tensor | None]] = {}

    def remember(optimizer: Optimizer, *_: Any) -> None:
        for parameter, state in optimizer.state.items():
            if "fresh" in state:
                second = _second_moment(state)
                before[parameter] = parameter.detach().clone(), None if second is None else second.clone()

    def restrain(optimizer: Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups if before else ():
            for parameter in group["params"]:
                if parameter in before:
                    _restrain(parameter, optimizer.state[parameter], group, *before[parameter])
        before.clear()

    optimizer.register_step_pre_hook(remember)
    optimizer.register_step_post_hook(restrain)


@torch.no_grad()
def _restrain(
    parameter: Tensor,
    state: dict[str, Any],
    group: dict[str, Any],
    start: Tensor,
    second_before: Tensor | None,
) -> None:
    fresh, limit = state["fresh"].bool(), _LONGEST_STEP * group["lr"]
    torch.where(fresh, parameter.clamp(start - limit, start + limit), parameter, out=parameter)
    decay = group["betas"][1] if "betas" in group else group.get("alpha")
    if (second := _second_moment(state)) is not None and second_before is not None and decay is not None:
        # Raise the second moment to what a long run of gradients like this step's would have left.
        squared_gradient = second_before + (second - second_before) / (1 - decay)
        long_run = 1 - decay ** state["step"] if "betas" in group else 1
        second.clamp_(min=squared_gradient * fresh * long_run)
    state["fresh_steps"] -= 1
    if not state["fresh_steps"]:
        del state["fresh"], state["fresh_steps"]


def _second_moment(state: dict[str, Any]) -> Tensor | None:
    return next((state[key] for key in _SECOND_MOMENTS if key in state), None)
