"""Adjusting EarlyStopping and ModelCheckpoint, whose best scores no longer apply once the architecture has changed."""

import math

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason


def stopped_early(trainer: Trainer) -> bool:
    reasons = (each.stopping_reason for each in trainer.early_stopping_callbacks)
    return any(reason != EarlyStoppingReason.NOT_STOPPED for reason in reasons)


def on_last_patience(trainer: Trainer) -> bool:
    """Whether one more score without improvement would stop the run."""
    stoppers = trainer.early_stopping_callbacks
    last = any(each.wait_count + 1 >= each.patience and math.isfinite(each.best_score) for each in stoppers)
    # If the score is not synced, each rank has its own count. They must still agree on whether to measure.
    return bool(stoppers) and trainer.strategy.reduce_boolean_decision(last, all=False)


def renew_patience(trainer: Trainer) -> None:
    for each in trainer.early_stopping_callbacks:
        each.wait_count = 0
        each.best_score = torch.tensor(torch.inf if each.mode == "min" else -torch.inf)


def demote_checkpoints(trainer: Trainer) -> None:
    """Rank the checkpoints saved so far below any later one. They stay until a later one takes their place."""
    for each in trainer.checkpoint_callbacks:
        if isinstance(each, ModelCheckpoint):
            worst = torch.inf if each.mode == "min" else -torch.inf
            ranked = each.best_k_models.items()
            each.best_k_models = {path: torch.full_like(score, worst) for path, score in ranked}
            each.kth_value = torch.tensor(worst)
