"""Running a Trainer on a user's behalf, as the estimators and the `zoo` command do."""

from zoo.fitting.epoch_log import EpochLog, model_size
from zoo.fitting.quietly import MAX_EPOCHS, fit_quietly, ignoring, interruptible, quiet, watches_validation

__all__ = [
    "MAX_EPOCHS",
    "EpochLog",
    "fit_quietly",
    "ignoring",
    "interruptible",
    "model_size",
    "quiet",
    "watches_validation",
]
