"""Carrying out a policy's decision, and recording it in the callback's history and the Trainer's logs."""

from typing import get_args

from lightning.pytorch import Trainer

from .growth_step import GrowthStep
from .history import Change
from .options import one_of
from .policies.base import Action, Decision
from .state import ResizingState, one_for_each_part
from .trainer.applying import apply_edit, restore_snapshot, take_snapshot
from .trainer.early_stopping import demote_checkpoints
from .trainer.internals import callbacks_of


def carry_out(trainer: Trainer, callback: ResizingState, step: GrowthStep, decision: Decision) -> None:
    action = one_of("A decision's action", decision.action, get_args(Action))
    if action == "finish":
        callback.finished = True
    elif action == "remember":
        callback.snapshot = take_snapshot(trainer)
    elif action == "undo":
        _undo(trainer, callback, decision)
        step.forget()
    elif step.offers(decision):
        _resize(trainer, callback, step, decision)
        step.forget()


def _resize(trainer: Trainer, callback: ResizingState, step: GrowthStep, decision: Decision) -> None:
    edit, size_before, predicted_gain = step.edit_for(decision), callback.resizer.size, None
    if not callback.resizer.accepts(step.probe, edit):
        return
    if callback.policy.priced and decision.ranking != "features":
        predicted_gain = step.gain_of(decision)
        callback.loss_before_change = step.total_loss, step.noise_of(decision)
    apply_edit(trainer, edit, callback.twins)
    if not callback.grows:  # else ckpt_path="best" would take the pruning back
        demote_checkpoints(trainer)
    callback.resizer.after_edit(undone=False)
    _record(trainer, callback, decision, size_before, predicted_gain)


def _undo(trainer: Trainer, callback: ResizingState, decision: Decision) -> None:
    """The snapshot is of the whole model, so going back to it also takes back what other callbacks have done since."""
    if callback.snapshot is None:
        raise ValueError(f"{type(callback.policy).__name__} asked to 'undo' before any 'remember'.")
    size_before = callback.resizer.size
    others = {
        each: each.resizer.size for each in one_for_each_part(trainer) if each.part_name != callback.part_name
    }
    restore_snapshot(trainer, callback.snapshot, callback.twins)
    callback.resizer.after_edit(undone=True)
    for other, its_size in others.items():
        if other.target is not callback.target and other.resizer.size != its_size:
            _record(trainer, other, Decision("undo", f"with {callback.state_key}"), its_size)
            other.finished = False
    for each in callbacks_of(trainer):
        if isinstance(each, ResizingState):
            each.loss_before_change = None
    _record(trainer, callback, decision, size_before)


def _record(
    trainer: Trainer, callback: ResizingState, decision: Decision, size_before: int, gain: float | None = None
) -> None:
    size, unit, epoch = callback.resizer.size, callback.resizer.size_unit, trainer.current_epoch
    callback.history.append(Change(epoch, decision.action, size_before, size, unit, decision.reason, gain))
    metrics = {"size": size, "size_change": size - size_before, "predicted_gain": gain}
    named = {
        f"{callback.state_key}/{name}": float(each) for name, each in metrics.items() if each is not None
    }
    for logger in trainer.loggers:
        logger.log_metrics(named | {"epoch": epoch}, trainer.global_step)
