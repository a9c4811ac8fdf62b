"""Living with EarlyStopping, whose patience is for one architecture."""

import math
from copy import deepcopy

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason

from ..growth_step import Check
from ..policies import Policy

_LONGEST_FORECAST = 1000


def stopped_early(trainer: Trainer) -> bool:
    reasons = (each.stopping_reason for each in trainer.early_stopping_callbacks)
    return any(reason != EarlyStoppingReason.NOT_STOPPED for reason in reasons)


def on_last_patience(trainer: Trainer) -> bool:
    """Whether one more score without improvement would stop the run."""
    stoppers = trainer.early_stopping_callbacks
    last = any(each.wait_count + 1 >= each.patience and math.isfinite(each.best_score) for each in stoppers)
    # Ranks count apart if the score is not synced, and must still agree on whether to look.
    return bool(stoppers) and trainer.strategy.reduce_boolean_decision(last, all=False)


def renew_patience(trainer: Trainer) -> None:
    for each in trainer.early_stopping_callbacks:
        each.wait_count = 0
        each.best_score = torch.tensor(torch.inf if each.mode == "min" else -torch.inf)


def would_change(policy: Policy, check: Check) -> bool:
    """Whether `policy` would change the model in the epochs to come, if it stayed as `check` finds it."""
    policy = deepcopy(policy)
    epoch_steps = math.ceil(check.step / (check.epoch + 1))
    for _ in range(_LONGEST_FORECAST):
        check.epoch += 1
        check.epochs_left -= 1
        check.step += epoch_steps
        if check.epochs_left <= 0:
            break
        for decision in policy.decide(check):
            if decision.action != "remember":
                return decision.action != "finish"
    return False
