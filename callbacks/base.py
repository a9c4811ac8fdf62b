"""The base of the callbacks that resize a model. `take_growth_steps` is the rule by which they take turns.

A *growth step* is a pause in training at which a callback measures the model on a sample of rows, shows the numbers to
its policy, and carries out what the policy decides (growth_step.py). What it remembers is in records/state.py.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import nn

from .cost import ParameterCount
from .edits import Offer, Ranking
from .growth_step import GrowthStep
from .options import at_least
from .policies import Decision, Policy
from .probing.probe import Probe
from .probing.sampling import RowSample, Sampleable
from .probing.sandbox import own_randomness
from .protocols import HasSampleSize, Part, Resizable, Resizer
from .records.state import ResizingState, one_for_each_part, resizing_callbacks
from .scheduling.round_schedule import round_schedules
from .scheduling.run_length import RunLength
from .scheduling.timing import Timing
from .trainer.applying import align_averages
from .trainer.early_stopping import on_last_patience, renew_patience
from .trainer.internals import loop_stage, validation_loaders
from .trainer.optimizer_state import guard_fresh_slices
from .trainer.unsupported import refuse_optimizers, refuse_set_up

DEFAULT_ROWS = 8192  # a mean over so many rows has a standard error of about 1% of their sd

TargetT = TypeVar("TargetT", bound=Resizable)


def architecture_callbacks(trainer: Trainer) -> "list[ArchitectureCallback[Any]]":
    """The Trainer's architecture callbacks in acting order: pruning first, so it never sees untrained parts."""
    return [each for each in resizing_callbacks(trainer) if isinstance(each, ArchitectureCallback)]


def take_growth_steps(trainer: Trainer) -> None:
    """Let each callback that is due consult its policy, before the coming batch."""
    callbacks, length = architecture_callbacks(trainer), RunLength.of(trainer)
    due = [each for each in callbacks if each.timing.is_due(trainer) and not each._waits_for_twins(length)]
    for callback in due:
        callback.timing.tick(trainer)
        callback.losses.close()
    if length.epochs_left <= 0:  # the extra epoch in which SWA only measures BatchNorm statistics
        return
    if round_schedules(trainer).out_of_time:  # which leaves the last decay for pruning
        for callback in callbacks:
            callback.finished |= callback.grows

    # Each callback first measures the gain of its last change. That step is reused unless another one acts before it.
    steps = {each: each._begin_step(trainer) for each in due}
    progress = [(len(each.history), each.finished) for each in callbacks]
    due = [each for each in due if not each.waits(trainer)]
    growing = [each for each in due if each.grows and not each.finished]
    for callback in due:
        held = callback.grows and any(each.policy.holds_growth for each in callbacks if each is not callback)
        if not callback.finished and not held:
            unchanged = progress == [(len(each.history), each.finished) for each in callbacks]
            callback._consult(trainer, callback.policy.decide, step=steps[callback] if unchanged else None)

    # Pruning waits for growth to end. If it has just ended, pruning is asked again rather than an epoch later.
    if growing and all(each.finished for each in growing):
        for callback in (each for each in due if not each.finished):
            callback._consult(trainer, callback.policy.decide)
    if all(each.finished for each in callbacks):
        for schedule in round_schedules(trainer):
            schedule.finish()


class ArchitectureCallback(ResizingState, ABC, Generic[TargetT]):
    """Asks a policy before each epoch, and applies the edits that its target proposes.

    Changes come before an epoch's first batch. By then the last epoch's scores and checkpoints are written,
    so a checkpoint holds the architecture that earned its score.

    Args:
        policy: When to change the model, unless `choose_policy` gives another. Each run works on a copy.
        part: The name of what is resized, which tells several callbacks of one class apart.
        sample_rows: The rows on which the model is measured. By default at most 8,192: fewer if they are long, and
            more if the module's `sample_rows_for(n_rows)` asks for them.
        timing: When the policy is asked, if not before each epoch.

    Attributes:
        policy: The policy that the run follows. It is settled when the fit starts.
        history: The changes made so far.
        finished: Whether the policy has settled on a size.
        twins: The copies of the model, such as an EMA teacher, that are resized with it.
        samples: During a fit, the "train" rows on which it measures, and the "validation" rows if the policy needs any.

    Example:
        >>> from zoo.callbacks import GainPolicy
        >>> class HeadGrowth(ArchitectureCallback):
        ...     def find_target(self, module):
        ...         return module.head
        ...     def propose_growth(self, probe):
        ...         return self.target.propose_units(probe, limit=8, init="residual", priced=True)
        >>> HeadGrowth(GainPolicy(), "head", sample_rows=1000).state_key
        'HeadGrowth[head]'
    """

    target: TargetT
    max_params: int | None = None
    measures_on_sample = True

    def __init__(
        self, policy: Policy, part: str | None, sample_rows: int | None, timing: Timing | None = None
    ) -> None:
        super().__init__(policy, part, timing or Timing())
        self.sample_rows = at_least("sample_rows", sample_rows, 2)
        self.samples: dict[str, RowSample] = {}

    # What a subclass decides

    @abstractmethod
    def find_target(self, module: LightningModule) -> TargetT:
        """The part of `module` to resize, or an adapter round it. Raises ValueError if there is none."""

    def choose_policy(self) -> Policy | None:
        """A policy that depends on the target, or None to keep the constructor's. Runs once, when a fit starts."""
        return None

    def verify(self, probe: Probe) -> None:
        """Raise ValueError if the target cannot be resized safely. Runs once, before the first step."""
        self.resizer.verify(probe)

    def waits(self, trainer: Trainer) -> bool:
        """Whether to skip a growth step that is due."""
        return False

    def final_cost(self, probe: Probe) -> float:
        """The model's cost once it has grown to this callback's limits, such as `max_blocks`."""
        return math.inf

    @property
    def growth_to_come(self) -> float:
        """The factor by which it will still deepen the model. New units are copied too, so budgets allow for it."""
        return 1.0

    def propose_growth(self, probe: Probe) -> Offer:
        return Offer()

    def propose_removals(self, probe: Probe, ranking: Ranking) -> Offer:
        return Offer()

    @property
    def within_limits(self) -> bool:
        """Whether the model already meets the limits, such as a budget, that the finished one must meet."""
        return True

    # Lightning's hooks

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        refuse_set_up(trainer, self)
        super().setup(trainer, pl_module, stage)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        refuse_optimizers(trainer, self)
        self.target = target = self.find_target(pl_module)
        self.resizer = target if isinstance(target, Resizer) else Part(target, ParameterCount(pl_module))
        if policy := self.choose_policy():
            self._adopt_policy(policy)
        align_averages(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._verified = self._announced = False
        self._logged_size: int | None = None
        self.timing.plan(trainer)
        if self.policy.paced and not round_schedules(trainer):
            # Pruning to a budget takes its share of the grown model, in the second half of the run.
            is_pruned = any(each.policy.budgeted for each in architecture_callbacks(trainer))
            self.timing.pace(trainer, horizon=0.5 if is_pruned else 1.0)
        self.samples = {}
        self._follow_loaders(trainer)
        for optimizer in trainer.optimizers:
            guard_fresh_slices(optimizer)
        if loop_stage(trainer) == "between epochs" and round_schedules(trainer).done:
            trainer.should_stop = True

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch and self.timing.is_due(trainer):
            take_growth_steps(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, _: int) -> None:
        if not self._verified and not any(map(nn.parameter.is_lazy, pl_module.parameters())):
            # Every callback sees the model before any of them changes it.
            for each in architecture_callbacks(trainer):
                each._verified = True
                with each._own_randomness(trainer):
                    each.verify(Probe(pl_module, [batch], 0))
        # This serves `every_n_steps`, and also the resumed runs in which Lightning skips the epoch's start hook.
        if self._verified and self.timing.is_due(trainer):
            take_growth_steps(trainer)
        if not self.finished:
            self.timing.watch_rate(trainer)
        self.samples["train"].observe(batch)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.twins.forget_learners()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        if self.policy.paced and self.policy.reads_recent_loss and not self.finished:
            self.losses.add(outputs)
        # The module's own hook, in which it may update a twin for the first time, comes after this one.
        too_soon = self.twins.copies and trainer.global_step <= 1
        if self.policy.concludes and _is_last_batch_of_run(trainer) and not too_soon:
            self._conclude(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fitting and not trainer.sanity_checking:
            self._hold_off_early_stopping(trainer)

    def on_validation_batch_start(
        self, trainer: Trainer, _: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if dataloader_idx == 0 and "validation" in self.samples:
            self.samples["validation"].observe(batch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The Trainer keeps the last logged value, and logging it again would slow a short epoch down.
        logs_size = not trainer.barebones and self in one_for_each_part(trainer)
        if logs_size and (size := self.target.size) != self._logged_size:
            self._logged_size = size
            name = self.target.size_unit + (f"/{self.part_name}" if self.part_name else "")
            pl_module.log(name, float(size), prog_bar=True, sync_dist=trainer.world_size > 1)
        self._hold_off_early_stopping(trainer)
        if round_schedules(trainer).done:
            trainer.should_stop = True

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # If something else has stopped the run, no batch was known in advance to be its last.
        if self.policy.concludes:
            self._conclude(trainer)
        idle = not (self.has_looked or self.finished or self.history)
        if idle and self.resizer.verbose and not getattr(trainer, "fast_dev_run", False):
            rank_zero_warn(
                f"The run ended before {self.state_key} had measured the model, so it has changed nothing. "
                "Train for longer, or have it act sooner."
            )

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        left = self.twins.names(self.twins.copies)
        if left and self.history and isinstance(exception, RuntimeError):
            exception.add_note(
                f"{self.state_key} has not resized {', '.join(left)}, whose weights had never changed. If that is an "
                "average of the model, set `start` to a step after its first update."
            )
        self.teardown(trainer, pl_module, "fit")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        self.samples = {}

    # A growth step

    def _begin_step(self, trainer: Trainer) -> GrowthStep | None:
        """Record what the last change has gained, if it was priced. Gives the step that measured that."""
        self.concluded = False
        if self.loss_before_change is None:
            return None
        (before, noise), self.loss_before_change = self.loss_before_change, None
        with self._own_randomness(trainer):
            if step := self._new_step(trainer):
                self.history[-1].realised_gain = (before - step.total_loss) / noise
        return step

    def _consult(
        self,
        trainer: Trainer,
        rule: Callable[[GrowthStep], Iterator[Decision]],
        last: bool = False,
        step: GrowthStep | None = None,
    ) -> None:
        with self._own_randomness(trainer):
            if step := step or self._new_step(trainer):
                if last:
                    step.epochs_left = 0
                for decision in rule(step):
                    step.carry_out(decision)
                self.has_looked |= step.has_measured

    def _conclude(self, trainer: Trainer) -> None:
        if not self.concluded:
            self.concluded = True
            self._consult(trainer, self.policy.conclude, last=True)

    def _hold_off_early_stopping(self, trainer: Trainer) -> None:
        """Many policies act on a stalled loss, so a stall must not end a run in which they would still act."""
        if not self.finished and on_last_patience(trainer):
            with self._own_randomness(trainer), torch.enable_grad():
                step = self._new_step(trainer)
                if step and step.would_change(self.policy):
                    renew_patience(trainer)

    def _new_step(self, trainer: Trainer) -> GrowthStep | None:
        """None while a stream has not yet given a sample any rows."""
        self._follow_loaders(trainer)
        probes = {split: probe for split, sample in self.samples.items() if (probe := sample.probe())}
        if len(probes) < len(self.samples):
            return None
        if self.resizer.verbose and self.measures_on_sample and not self._announced:
            self._announced = True
            sample = self.samples["train"]
            rank_zero_info(f"Measuring on {sample} for {self.state_key}; sample_rows sets how many.")
        self.resizer.prepare(probes["train"])
        return GrowthStep(trainer, self, probes)

    def _follow_loaders(self, trainer: Trainer) -> None:
        """Sample the Trainer's present loaders, which it may reload between epochs."""
        loaders = {"train": trainer.train_dataloader}
        if self.policy.needs_validation:
            if not (validation := validation_loaders(trainer)):
                raise ValueError(
                    f"{type(self).__name__} with {type(self.policy).__name__} needs validation data. "
                    "Give it some, or use growth_policy='gain'."
                )
            loaders["validation"] = validation[0]
        exact = bool(self.sample_rows)
        for split, loader in loaders.items():
            old = self.samples.get(split)
            if old is None or (old.loader is not loader and not old.is_stream):
                rows = self.sample_rows or _default_rows(trainer, self.resizer)
                self.samples[split] = RowSample(trainer, loader, rows, self.seed, exact)

    def _waits_for_twins(self, length: RunLength) -> bool:
        """Whether it is too soon to tell if a copy of the model is a frozen teacher or a moving average of it.

        An average shows itself by its first update, which may come after a step or only after an epoch. So the wait is
        the first epoch, unless the user has timed the growth steps or the run is too short: then it is the first step.
        """
        self.twins.look()
        timed = self.timing.start is not None or self.timing.every_n_steps
        can_spare = not timed and length.epoch_steps < float("inf") and 2 * length.epoch_steps <= length.steps
        return bool(self.twins.copies) and not (length.epoch if can_spare else length.step)

    def _own_randomness(self, trainer: Trainer) -> AbstractContextManager[None]:
        """Random numbers that depend only on the moment in the run, so that a resumed run draws the same."""
        key = f"{self.seed} {self.state_key} {trainer.current_epoch}"
        if self.timing.interval:
            key += f" {trainer.global_step}"
        return own_randomness(key, trainer.strategy.root_device)


def _default_rows(trainer: Trainer, resizer: Resizer) -> int:
    module, loader, rows = trainer.lightning_module, trainer.train_dataloader, DEFAULT_ROWS
    if isinstance(module, HasSampleSize):
        rows = max(rows, module.sample_rows_for(loader.n_rows if isinstance(loader, Sampleable) else 0))
    batch_size = getattr(loader, "batch_size", None) or float("inf")
    trained_rows = RunLength.of(trainer).steps * batch_size * trainer.accumulate_grad_batches
    return int(min(rows, resizer.most_sampled_rows(trained_rows)))


def _is_last_batch_of_run(trainer: Trainer) -> bool:
    length = RunLength.of(trainer)
    ends_last_epoch = trainer.is_last_batch and length.epoch + 1 == length.max_epochs
    return ends_last_epoch or length.step >= length.max_steps or round_schedules(trainer).done
