"""A run's folder and the checkpoints in it."""

import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from zoo.callbacks import architecture_callbacks
from zoo.callbacks.trainer.early_stopping import stopped_early
from zoo.checkpoints.reading import CONFIG_KEY
from zoo.cli.checkpoint_config import Config
from zoo.models.base import TabularModule
from zoo.output import whole_file

RUN_NAME = re.compile(r"version_(\d+)")


@contextmanager
def new_run_folder(root: Path) -> Iterator[Path]:
    """Claims the next `version_N` under `root`. A run that fails before its first checkpoint leaves nothing."""
    made = [each for each in (root, *root.parents) if not each.exists()]
    root.mkdir(parents=True, exist_ok=True)
    taken = [int(match[1]) for each in root.iterdir() if (match := RUN_NAME.fullmatch(each.name))]
    for number in count(max(taken, default=-1) + 1):
        folder = root / f"version_{number}"
        with suppress(FileExistsError):  # another run has just taken it
            folder.mkdir()
            break
    try:
        yield folder
    except BaseException:
        if not any(folder.rglob("*.ckpt")):
            shutil.rmtree(folder)
            with suppress(OSError):
                for each in made:
                    each.rmdir()
        raise


class RunCheckpoints(Checkpoint):
    """Keeps `last.ckpt`, to resume from, and `best.ckpt`, to use.

    While the run lasts, the best is the epoch with the lowest validation loss. When one of our models trains to
    its end, the finished model takes that place: earlier epochs are not yet pruned and have a high learning
    rate, and a few validation rows would rank them mostly by chance.
    """

    def __init__(self, config: Config) -> None:
        self.folder = Path()
        self._config = config
        self._best_loss = math.inf
        self._fresh_loss: float | None = None

    @property
    def best(self) -> Path:
        return self.folder / "best.ckpt"

    @property
    def last(self) -> Path:
        return self.folder / "last.ckpt"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.folder = Path(trainer.strategy.broadcast(os.fspath(self.folder)))

    def on_save_checkpoint(self, trainer: Trainer, _: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[CONFIG_KEY] = self._config

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking and "val_loss" in trainer.callback_metrics:
            self._fresh_loss = float(trainer.callback_metrics["val_loss"])

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.save_checkpoint(self.last, weights_only=False)
        usable = all(each.within_limits for each in architecture_callbacks(trainer))
        if usable and self._fresh_loss is not None and self._fresh_loss < self._best_loss:
            self._best_loss = self._fresh_loss
            if trainer.is_global_zero:
                with self.last.open("rb") as last, whole_file(self.best) as best:
                    shutil.copyfileobj(last, best)
        self._fresh_loss = None

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.strategy.broadcast(self.last.exists()):  # a finished run was resumed
            trainer.save_checkpoint(self.last, weights_only=False)
        # Saved anew, since callbacks such as weight averaging change the model once more after its last epoch.
        if trainer.strategy.broadcast(keeps_last_epoch(trainer) or not self.best.exists()):
            trainer.save_checkpoint(self.best, weights_only=False)


def keeps_last_epoch(trainer: Trainer) -> bool:
    """Whether the model that training ended on is the one to use."""
    return isinstance(trainer.lightning_module, TabularModule) and not stopped_early(trainer)
