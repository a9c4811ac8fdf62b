"""An optimizer's per-parameter state across an edit."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .edits import NEW, TensorEdit

GUARDED_STEPS = 20
_SECOND_MOMENTS = ("exp_avg_sq", "square_avg")


def carry_state(state: dict[str, Any], old_shape: torch.Size, change: TensorEdit) -> dict[str, Any]:
    """The state of a parameter after `change`. Empty means start afresh."""
    moments = {key: value for key, value in state.items() if isinstance(value, Tensor) and value.ndim}
    # Factored state, such as Adafactor's, has no slices to follow.
    if change.source is None or any(moment.shape != old_shape for moment in moments.values()):
        return {}
    state = state | {key: change.carry(moment) for key, moment in moments.items()}
    new_slices = bool((change.source == NEW).any())
    if new_slices and "step" in state and (key := _second_moment_key(state)):
        fresh = 1 - change.carry(torch.ones_like(moments[key]))
        state["fresh"] = fresh + state.get("fresh", 0)
        state["fresh_until"] = int(state["step"]) + GUARDED_STEPS
    return state


@torch.no_grad()
def guard_fresh_slices(optimizer: Optimizer, gradient_scale: Tensor | float) -> None:
    """Keep the first steps of new slices within the learning rate. Call it just before the optimizer steps.

    Bias correction counts steps for a whole tensor, so a slice that joins late with no second moment would
    move several times too far. Its second moment is held at the largest squared gradient seen instead.
    """
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            if "fresh" not in state or parameter.grad is None:
                continue
            if state["step"] >= state["fresh_until"]:
                del state["fresh"], state["fresh_until"]
                continue
            gradient = parameter.grad / gradient_scale
            if group.get("weight_decay") and not group.get("decoupled_weight_decay"):
                gradient.abs_().add_(parameter.abs(), alpha=group["weight_decay"])
            floor = gradient.mul_(state["fresh"]).square_().nan_to_num_(posinf=0.0)
            if "betas" in group:
                floor *= 1 - group["betas"][1] ** state["step"]
            state[_second_moment_key(state)].clamp_(min=floor)


def has_fresh_slices(optimizer: Optimizer) -> bool:
    return any("fresh" in state for state in optimizer.state.values())


def _second_moment_key(state: dict[str, Any]) -> str | None:
    return next((key for key in _SECOND_MOMENTS if key in state), None)
