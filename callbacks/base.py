"""The part that all architecture callbacks share: when to look, carrying out decisions, and saved state."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict
from typing import Any, ClassVar, Generic, TypeVar

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch.optim import Optimizer

from .check import Check
from .edits import Offer
from .history import Change
from .internals import averaged_copies, callbacks_of, gradient_scale
from .moments import guard_fresh_slices
from .policies import Decision, Policy
from .probe import Probe
from .protocols import Ranking, Resizable
from .resizing import resize_on_load
from .sampling import RowSample
from .schedule import RoundSchedule, epochs_left
from .surgery import align_averages, apply_edit, restore_snapshot, take_snapshot

SAMPLE_ROWS = 8192

TargetT = TypeVar("TargetT", bound=Resizable)


class ArchitectureCallback(Callback, ABC, Generic[TargetT]):
    """Asks a policy before each epoch, and applies the edits that its target proposes.

    Changes come before an epoch's first batch. By then the last epoch's scores and checkpoints are written,
    so a checkpoint holds the architecture that earned its score.

    Attributes:
        history: The changes made so far.
        finished: Whether the policy has settled on a size.
    """

    grows: ClassVar[bool] = True
    target: TargetT

    def __init__(self, policy: Policy, part: str | None, sample_rows: int) -> None:
        if sample_rows < 2:
            raise ValueError(f"sample_rows must be at least 2, not {sample_rows}.")
        self._initial_policy = policy
        self._part = part
        self._sample_rows = sample_rows
        self._fitting = False
        self._samples: dict[str, RowSample] = {}
        self._reset()

    def _reset(self) -> None:
        self.policy = deepcopy(self._initial_policy)
        self.history: list[Change] = []
        self.finished = False
        self._seed = torch.initial_seed()
        self._checked_epoch = 0
        self._loss_before_change: float | None = None
        self._snapshot: dict[str, Any] | None = None
        self._random_state: torch.Tensor | None = None

    @abstractmethod
    def find_target(self, module: LightningModule) -> TargetT:
        """The part of `module` to resize, or an adapter round it. Raises ValueError if there is none."""

    def verify(self, probe: Probe) -> None:
        """Raise ValueError if the target cannot be resized safely. Runs once, before the first step."""

    def propose_growth(self, probe: Probe) -> Offer:
        return Offer()

    def propose_removals(self, probe: Probe, ranking: Ranking) -> Offer:
        return Offer()

    @staticmethod
    def team(trainer: Trainer) -> list["ArchitectureCallback[Any]"]:
        """The Trainer's architecture callbacks in acting order: pruning first, so it never sees untrained parts."""
        members = [each for each in callbacks_of(trainer) if isinstance(each, ArchitectureCallback)]
        return sorted(members, key=lambda each: each.grows)

    @property
    def state_key(self) -> str:
        return f"{type(self).__name__}[{self._part}]" if self._part else type(self).__name__

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if isinstance(trainer.strategy, FSDPStrategy | DeepSpeedStrategy | ModelParallelStrategy):
            raise ValueError(
                f"{type(self).__name__} cannot resize a model that {type(trainer.strategy).__name__} has "
                "sharded. Use one device, 'ddp' or 'ddp_spawn'."
            )
        for module in (pl_module, *averaged_copies(trainer)):
            resize_on_load(module)
        self._fitting = stage == "fit"
        if self._fitting and trainer.current_epoch == 0:
            self._reset()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.target = self.find_target(pl_module)
        align_averages(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._verified = False
        self._samples = {"train": RowSample(trainer, trainer.train_dataloader, self._sample_rows)}
        if self.policy.needs_validation:
            self._samples["validation"] = RowSample(
                trainer, self._validation_loader(trainer), self._sample_rows
            )
        if self._random_state is not None:
            torch.set_rng_state(self._random_state.cpu())
            self._random_state = None
        self._stop_if_done(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch > self._checked_epoch:
            _check_team(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, _: int) -> None:
        if not self._verified:
            self._verified = True
            with self._own_randomness(trainer):
                self.verify(Probe(pl_module, [batch], 0))
        # Lightning skips the epoch's start hook after some resumes.
        self.on_train_epoch_start(trainer, pl_module)
        self._samples["train"].observe(batch)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any
    ) -> None:
        if "validation" in self._samples and not trainer.sanity_checking:
            self._samples["validation"].observe(batch)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self.grows and self.history:
            guard_fresh_slices(optimizer, trainer.global_step, gradient_scale(trainer, optimizer))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._snapshot is not None and _is_last_batch_of_run(trainer):
            self._ask(trainer, self.policy.conclude, epochs_left=0)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.barebones:
            name = self.target.size_unit + (f"/{self._part}" if self._part else "")
            pl_module.log(name, float(self.target.size), prog_bar=True, sync_dist=trainer.world_size > 1)
        self._stop_if_done(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._samples = {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "policy": deepcopy(vars(self.policy)),
            "history": [asdict(change) for change in self.history],
            "finished": self.finished,
            "seed": self._seed,
            "checked_epoch": self._checked_epoch,
            "loss_before_change": self._loss_before_change,
            "snapshot": self._snapshot,
            "random_state": torch.get_rng_state(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Testing an earlier checkpoint must not rewind the record of the run.
        if not self._fitting and self._checked_epoch:
            return
        vars(self.policy).update(deepcopy(state_dict["policy"]))
        self.history = [Change(**change) for change in state_dict["history"]]
        self.finished = state_dict["finished"]
        self._seed = state_dict["seed"]
        self._checked_epoch = state_dict["checked_epoch"]
        self._loss_before_change = state_dict["loss_before_change"]
        self._snapshot = state_dict["snapshot"]
        self._random_state = state_dict["random_state"] if self._fitting else None

    def _validation_loader(self, trainer: Trainer) -> Any:
        if trainer.enable_validation:
            trainer.fit_loop.epoch_loop.val_loop.setup_data()
        loaders = trainer.val_dataloaders if trainer.enable_validation else None
        loaders = [*loaders.values()] if isinstance(loaders, dict) else loaders
        if loaders is None or loaders == []:
            raise ValueError(
                f"{type(self).__name__} with growth_policy='validation' needs validation data. "
                "Give it some, or use growth_policy='gain'."
            )
        return loaders[0] if isinstance(loaders, list | tuple) else loaders

    @contextmanager
    def _own_randomness(self, trainer: Trainer) -> Iterator[None]:
        device = trainer.strategy.root_device
        seed = zlib.crc32(f"{self._seed} {self.state_key} {trainer.current_epoch}".encode())
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                torch.cuda.manual_seed(seed)
            yield

    def _probe(self, trainer: Trainer, split: str) -> Probe:
        sample = self._samples[split]
        return Probe(trainer.lightning_module, sample.batches(), sample.n_rows)

    def _new_check(self, trainer: Trainer, epochs_left: float) -> Check | None:
        if not all(sample.batches() for sample in self._samples.values()):
            return None
        probe = self._probe(trainer, "train")
        return Check(trainer, self, probe, lambda: self._probe(trainer, "validation"), epochs_left)

    def _record_realised_gain(self, trainer: Trainer) -> None:
        if self._loss_before_change is None:
            return
        with self._own_randomness(trainer):
            if check := self._new_check(trainer, epochs_left(trainer)):
                self.history[-1].realised_gain = self._loss_before_change - check.total_loss
        self._loss_before_change = None

    def _ask(self, trainer: Trainer, rule: Callable[[Check], Iterator[Decision]], epochs_left: float) -> None:
        with self._own_randomness(trainer):
            if check := self._new_check(trainer, epochs_left):
                for decision in rule(check):
                    self._carry_out(trainer, check, decision)

    def _carry_out(self, trainer: Trainer, check: Check, decision: Decision) -> None:
        if decision.action == "finish":
            self.finished = True
            return
        if decision.action == "remember":
            self._snapshot = take_snapshot(trainer)
            return
        size_before, predicted = self.target.size, None
        if decision.action == "undo":
            assert self._snapshot is not None, "a policy must remember before it undoes"
            restore_snapshot(trainer, self._snapshot)
            self._loss_before_change = None
        else:
            if self.policy.priced:
                predicted, self._loss_before_change = check.gain_of(decision), check.total_loss
            apply_edit(trainer, check.edit_for(decision))
        check.forget()
        sizes = size_before, self.target.size
        self._record(
            trainer,
            Change(check.epoch, decision.action, *sizes, self.target.size_unit, decision.reason, predicted),
        )

    def _record(self, trainer: Trainer, change: Change) -> None:
        self.history.append(change)
        metrics = {"size": change.size_after, "size_change": change.size_after - change.size_before}
        numbers = {f"{self.state_key}/{name}": float(value) for name, value in metrics.items()}
        if change.predicted_gain is not None:
            numbers[f"{self.state_key}/predicted_gain"] = change.predicted_gain
        for logger in trainer.loggers:
            logger.log_metrics(numbers | {"epoch": change.epoch}, trainer.global_step)

    def _stop_if_done(self, trainer: Trainer) -> None:
        if any(schedule.done for schedule in _round_schedules(trainer)):
            trainer.should_stop = True


def _check_team(trainer: Trainer) -> None:
    team = ArchitectureCallback.team(trainer)
    for callback in team:
        callback._checked_epoch = trainer.current_epoch
        callback._record_realised_gain(trainer)
    for callback in team:
        if not callback.finished:
            callback._ask(trainer, callback.policy.decide, epochs_left(trainer))
    if all(callback.finished for callback in team):
        for schedule in _round_schedules(trainer):
            schedule.finish()


def _round_schedules(trainer: Trainer) -> list[RoundSchedule]:
    return [
        each.scheduler for each in trainer.lr_scheduler_configs if isinstance(each.scheduler, RoundSchedule)
    ]


def _is_last_batch_of_run(trainer: Trainer) -> bool:
    if trainer.global_step == trainer.max_steps or any(each.done for each in _round_schedules(trainer)):
        return True
    return trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
