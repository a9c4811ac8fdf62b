"""The hooks that all architecture callbacks share: when to look at the model, and when to leave it alone."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.utils.hooks import RemovableHandle

from .decider import Decider, TargetT, check_team, one_for_each_part
from .probing.probe import Probe
from .round_schedule import epochs_left, round_schedules
from .trainer.applying import align_averages
from .trainer.early_stopping import on_last_patience, renew_patience, would_change
from .trainer.internals import averaged_copies, loop_stage, training_epochs
from .trainer.loading import adopt_next_shapes, resize_on_load
from .trainer.optimizer_state import guard_fresh_slices
from .trainer.unsupported import refuse_optimizers, refuse_set_up

SAMPLE_ROWS = 8192


class ArchitectureCallback(Decider[TargetT]):
    """Asks a policy before each epoch, and applies the edits that its target proposes.

    Changes come before an epoch's first batch. By then the last epoch's scores and checkpoints are written,
    so a checkpoint holds the architecture that earned its score.
    """

    _fitting = False
    _fitted_id: int | None = None
    _load_hook: RemovableHandle | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        refuse_set_up(trainer, self)
        super().setup(trainer, pl_module, stage)
        self._load_hook = resize_on_load(pl_module)
        for copy in averaged_copies(trainer):
            resize_on_load(copy)
        self._fitting = stage == "fit"
        if self._fitting:
            if trainer.current_epoch == 0 or self._fitted_id != id(pl_module):
                self._reset()
            self._fitted_id = id(pl_module)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        refuse_optimizers(trainer, self)
        self.target = self.find_target(pl_module)
        align_averages(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._verified = False
        self._logged_size: int | None = None
        self._samples = {}
        self._follow_loaders(trainer)
        self._choose_batch_hooks()
        for optimizer in trainer.optimizers:
            guard_fresh_slices(optimizer)
        if loop_stage(trainer) == "between epochs":
            _stop_if_done(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch > self._checked_epoch:
            check_team(trainer)
        self._choose_batch_hooks()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, _: int) -> None:
        if not self._verified and not any(map(nn.parameter.is_lazy, pl_module.parameters())):
            self._verified = True
            with self._own_randomness(trainer):
                self.verify(Probe(pl_module, [batch], 0))
            # Lightning skips the epoch's start hook after some resumes.
            self.on_train_epoch_start(trainer, pl_module)
        self._samples["train"].observe(batch)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._has_last_word and _is_last_batch_of_run(trainer):
            self._conclude(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fitting and not trainer.sanity_checking:
            self._hold_off_early_stopping(trainer)

    def on_validation_batch_start(
        self, trainer: Trainer, _: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if "validation" in self._samples and dataloader_idx == 0:
            self._samples["validation"].observe(batch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.barebones and self in one_for_each_part(trainer):
            self._log_size(trainer)
        self._hold_off_early_stopping(trainer)
        _stop_if_done(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A run that something else has stopped had no batch that was known to be its last.
        if self._has_last_word:
            self._conclude(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._let_go()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._let_go()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Testing an earlier checkpoint must not rewind the record of the run.
        if self._fitting or self._fitted_id is None:
            super().load_state_dict(state_dict)

    def state_for_parent(self, trainer: Trainer) -> dict[str, Any]:
        return self.state_dict()

    def adopt_from_worker(self, trainer: Trainer, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._fitted_id = id(trainer.lightning_module)
        adopt_next_shapes(trainer.lightning_module)

    def _log_size(self, trainer: Trainer) -> None:
        # Only when it has changed: the Trainer keeps the last value, and a small epoch would feel the call.
        if self.target.size != self._logged_size:
            self._logged_size = size = self.target.size
            name = self.target.size_unit + (f"/{self._part}" if self._part else "")
            trainer.lightning_module.log(name, float(size), prog_bar=True, sync_dist=trainer.world_size > 1)

    def _choose_batch_hooks(self) -> None:
        """Have Lightning skip the hooks that would do nothing in this epoch, unless a subclass extends them."""
        needed = {
            "on_train_batch_start": not self._verified or self._samples["train"].is_stream,
            "on_train_batch_end": self._has_last_word,
        }
        for hook in needed:
            vars(self).pop(hook, None)
            if not needed[hook] and getattr(type(self), hook) is getattr(ArchitectureCallback, hook):
                setattr(self, hook, None)

    def _let_go(self) -> None:
        """Leave nothing of ours on the module, so that it pickles without this package."""
        self._samples = {}
        if self._load_hook is not None:
            self._load_hook.remove()
            self._load_hook = None

    def _hold_off_early_stopping(self, trainer: Trainer) -> None:
        """A stall is what many policies wait for, so it must not end a run that they would still change."""
        if not self.finished and on_last_patience(trainer):
            with self._own_randomness(trainer), torch.enable_grad():
                check = self._new_check(trainer, epochs_left(trainer))
                if check and would_change(self.policy, check):
                    renew_patience(trainer)


def _stop_if_done(trainer: Trainer) -> None:
    if any(schedule.done for schedule in round_schedules(trainer)):
        trainer.should_stop = True


def _is_last_batch_of_run(trainer: Trainer) -> bool:
    if 0 <= trainer.max_steps <= trainer.global_step or any(each.done for each in round_schedules(trainer)):
        return True
    return trainer.is_last_batch and trainer.current_epoch + 1 == training_epochs(trainer)
