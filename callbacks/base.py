"""The base of the callbacks that resize a model: it asks a policy, and applies what the model proposes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import asdict
from inspect import signature
from typing import Any, ClassVar, Generic, TypeVar

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import nn
from torch.utils.hooks import RemovableHandle

from .checkpointing.exact_resume import ExactResume
from .checkpointing.loading import adopt_next_shapes, resize_on_load
from .edits import Offer
from .growth_step import GrowthStep
from .history import Change, log_change
from .layers.network.network import Network
from .options import at_least, one_of
from .policies import Decision, Policy
from .probing.probe import Probe
from .probing.sampling import RowSample
from .probing.sandbox import own_randomness
from .protocols import Ranking, Resizable
from .scheduling.round_schedule import round_schedules
from .scheduling.run_length import RunLength
from .scheduling.timing import Timing
from .trainer.applying import align_averages, apply_edit, restore_snapshot, take_snapshot
from .trainer.early_stopping import demote_checkpoints, on_last_patience, renew_patience
from .trainer.internals import averaged_copies, callbacks_of, loop_stage, validation_loaders
from .trainer.optimizer_state import guard_fresh_slices
from .trainer.twins import Twins
from .trainer.unsupported import refuse_optimizers, refuse_set_up

SAMPLE_ROWS = 8192
# A whole network is measured on a small share of the rows that its run trains on, since a pass costs as much as they.
_NETWORK_SHARE, _NETWORK_LEAST_ROWS = 0.03, 512

TargetT = TypeVar("TargetT", bound=Resizable)


class ArchitectureCallback(Callback, ABC, Generic[TargetT]):
    """Asks a policy before each epoch, and applies the edits that its target proposes.

    Changes come before an epoch's first batch. By then the last epoch's scores and checkpoints are written,
    so a checkpoint holds the architecture that earned its score.

    Args:
        policy: When to change the model. Each run works on a copy.
        part: The name of what is resized, which tells several callbacks of one class apart.
        sample_rows: The rows on which the model is measured. By default at most `SAMPLE_ROWS`: fewer if they are
            long, and more if the module's `sample_rows_for(n_rows)` asks for them.
        timing: When the policy is asked, if not before each epoch.

    Attributes:
        history: The changes made so far.
        finished: Whether the policy has settled on a size.
        timing: When the policy is asked.
        twins: The copies of the model, such as an EMA teacher, that are resized with it.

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

    grows: ClassVar[bool] = True
    target: TargetT

    def __init__(
        self, policy: Policy, part: str | None, sample_rows: int | None, timing: Timing | None = None
    ) -> None:
        self._initial_policy = policy
        self._initial_timing = timing or Timing()
        self._part = part
        self.sample_rows = sample_rows if sample_rows is None else at_least("sample_rows", sample_rows, 2)
        self._samples: dict[str, RowSample] = {}
        self._resuming = ExactResume()
        self._fitting = False
        self._fitted_id: int | None = None
        self._load_hook: RemovableHandle | None = None
        self._reset()

    def _reset(self) -> None:
        self.policy = deepcopy(self._initial_policy)
        self._loaded_policy_state: dict[str, Any] = {}
        self.history: list[Change] = []
        self.finished = False
        self.twins = Twins()
        self._seed = torch.initial_seed()
        self.timing = deepcopy(self._initial_timing)
        self._has_looked = False
        self._loss_before_change: tuple[float, float] | None = None  # and how much of it is a nat
        self._snapshot: dict[str, Any] | None = None
        self._concluded = False

    @abstractmethod
    def find_target(self, module: LightningModule) -> TargetT:
        """The part of `module` to resize, or an adapter round it. Raises ValueError if there is none."""

    def verify(self, probe: Probe) -> None:
        """Raise ValueError if the target cannot be resized safely. Runs once, before the first step."""
        if isinstance(self.target, Network):
            self.target.report(type(self).__name__, probe)
            self.target.warn_of_saving(type(self).__name__)

    def waits(self, trainer: Trainer) -> bool:
        """Whether to let a growth step that is due go by."""
        return False

    def propose_growth(self, probe: Probe) -> Offer:
        return Offer()

    def propose_removals(self, probe: Probe, ranking: Ranking) -> Offer:
        return Offer()

    @property
    def teachers(self) -> list[nn.Module]:
        """The submodules whose parameters do not count."""
        return self.target.teachers if isinstance(self.target, Network) else []

    @property
    def within_limits(self) -> bool:
        """Whether the model, as it now is, keeps to what this callback promises of the finished one."""
        return True

    # Lightning's hooks

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        refuse_set_up(trainer, self)
        self._resuming.setup(trainer, pl_module, stage)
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
        self._resuming.on_train_start(trainer, pl_module)
        self._verified = self._has_sampled = False
        self._logged_size: int | None = None
        self.timing.plan(trainer)
        self._samples = {}
        self._follow_loaders(trainer)
        for optimizer in trainer.optimizers:
            guard_fresh_slices(optimizer)
        if loop_stage(trainer) == "between epochs":
            _stop_if_done(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch and self.timing.is_due(trainer):
            _take_growth_steps(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, _: int) -> None:
        if not self._verified and not any(map(nn.parameter.is_lazy, pl_module.parameters())):
            # All see the model before any changes it.
            for each in architecture_callbacks(trainer):
                each._verified = True
                with each._own_randomness(trainer):
                    each.verify(Probe(pl_module, [batch], 0))
        # Not only for `every_n_steps`: Lightning skips the epoch's start hook after some resumes.
        if self._verified and self.timing.is_due(trainer):
            _take_growth_steps(trainer)
        if not self.finished:
            self.timing.watch_rate(trainer)
        self._samples["train"].observe(batch)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.twins.forget_learners()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        # The module's own hook, in which it may update a twin for the first time, comes after this one.
        too_soon = self.twins.copies and trainer.global_step <= 1
        if self._has_final_decision and _is_last_batch_of_run(trainer) and not too_soon:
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
        if not trainer.barebones and self in _one_for_each_part(trainer):
            self._log_size(trainer)
        self._hold_off_early_stopping(trainer)
        _stop_if_done(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A run that something else has stopped had no batch that was known to be its last.
        if self._has_final_decision:
            self._conclude(trainer)
        idle = not (
            self._has_looked or self.finished or self.history or getattr(trainer, "fast_dev_run", False)
        )
        # Our own models end a run in which they have had no time to change as a matter of course.
        if idle and isinstance(self.target, Network):
            rank_zero_warn(
                f"The run ended before {self.state_key} had measured the model, so it has changed nothing. "
                "Train for longer, or have it act sooner."
            )

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if (
            self.history
            and isinstance(exception, RuntimeError)
            and (left := self.twins.names(self.twins.copies))
        ):
            exception.add_note(
                f"{self.state_key} has not resized {', '.join(left)}, whose weights had never changed. If that is an "
                "average of the model, set `start` to a step after its first update."
            )
        self.teardown(trainer, pl_module, "fit")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Nothing of ours stays on the module, so that it pickles without this package.
        self._samples = {}
        self.twins.release()
        if self._load_hook is not None:
            self._load_hook.remove()
            self._load_hook = None

    # Stored state

    @property
    def state_key(self) -> str:
        return f"{type(self).__name__}[{self._part}]" if self._part else type(self).__name__

    def state_dict(self) -> dict[str, Any]:
        self.twins.look()
        return {
            "policy": self.policy.state_dict(),
            "history": [asdict(change) for change in self.history],
            "finished": self.finished,
            "seed": self._seed,
            **self.timing.state_dict(),
            "has_looked": self._has_looked,
            "loss_before_change": self._loss_before_change,
            "snapshot": self._snapshot,
            "concluded": self._concluded,
            "twins": dict(self.twins.originals),
            "options": self._plain_options(),
        }

    def _plain_options(self) -> dict[str, Any]:
        """The arguments that are kept under their own names and that a checkpoint can hold, for those who read it."""
        given = {name: vars(self)[name] for name in signature(type(self)).parameters if name in vars(self)}
        return {
            name: each
            for name, each in given.items()
            if each is None or type(each) in (str, int, float, bool)
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Testing an earlier checkpoint must not rewind the record of the run.
        if self._fitting or self._fitted_id is None:
            self._restore(state_dict)

    def _restore(self, state_dict: dict[str, Any]) -> None:
        self._loaded_policy_state = state_dict["policy"]
        self.policy.load_state_dict(state_dict["policy"])
        self.history = [Change(**change) for change in state_dict["history"]]
        self.finished = state_dict["finished"]
        self._seed = state_dict["seed"]
        self.timing.load_state_dict(state_dict)
        self._has_looked = state_dict.get("has_looked", True)
        self._loss_before_change = state_dict["loss_before_change"]
        self._snapshot = state_dict["snapshot"]
        self._concluded = state_dict["concluded"]
        self.twins.originals = dict(state_dict.get("twins", {}))

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._resuming.on_save_checkpoint(trainer, pl_module, checkpoint)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._resuming.on_load_checkpoint(trainer, pl_module, checkpoint)

    def state_for_parent(self, trainer: Trainer) -> dict[str, Any]:
        return self.state_dict()

    def adopt_from_worker(self, trainer: Trainer, state: dict[str, Any]) -> None:
        self._restore(state)
        self._fitted_id = id(trainer.lightning_module)
        adopt_next_shapes(trainer.lightning_module)

    def _use_policy(self, policy: Policy) -> None:
        """Change to a policy that only the target could give, by when a resumed run's state has been loaded."""
        # A second fit goes on with the state that the first has left.
        again = type(policy) is type(self.policy)
        policy.load_state_dict(self.policy.state_dict() if again else self._loaded_policy_state)
        self.policy = policy

    # A growth step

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
        for split, loader in loaders.items():
            known = self._samples.get(split)
            if known is None or (known.loader is not loader and not known.is_stream):
                rows = self.sample_rows or self._default_rows(trainer)
                self._samples[split] = RowSample(
                    trainer, loader, rows, self._seed, exact=bool(self.sample_rows)
                )

    def _default_rows(self, trainer: Trainer) -> int:
        batch_size = getattr(trainer.train_dataloader, "batch_size", None)
        wanted = getattr(trainer.lightning_module, "sample_rows_for", lambda n_rows: 0)
        most = max(SAMPLE_ROWS, wanted(getattr(trainer.train_dataloader, "n_rows", 0)))
        if not (batch_size and isinstance(self.target, Network) and self.target.size_unit == "parameters"):
            return most
        trained = RunLength.of(trainer).steps * batch_size * trainer.accumulate_grad_batches
        return int(min(most, max(_NETWORK_SHARE * trained, _NETWORK_LEAST_ROWS)))

    def _waits_for_twins(self, trainer: Trainer) -> bool:
        """Whether a copy of the model has yet to get its chance to show that it is a twin.

        That is one step. Since some are updated only once an epoch, it is an epoch if the run can spare it.
        """
        self.twins.look()
        if not self.twins.copies:
            return False
        timed = self.timing.start is not None or self.timing.every_n_steps
        length = RunLength.of(trainer)
        can_spare = not timed and length.epoch_steps < math.inf and 2 * length.epoch_steps <= length.steps
        return not (trainer.current_epoch if can_spare else trainer.global_step)

    def _own_randomness(self, trainer: Trainer) -> AbstractContextManager[None]:
        key = f"{self._seed} {self.state_key} {trainer.current_epoch}"
        if self.timing.interval:
            key += f" {trainer.global_step}"
        return own_randomness(key, trainer.strategy.root_device)

    def _new_step(self, trainer: Trainer, last: bool = False) -> GrowthStep | None:
        self._follow_loaders(trainer)
        probes = {split: probe for split, sample in self._samples.items() if (probe := sample.probe())}
        if len(probes) < len(self._samples):
            return None
        if isinstance(self.target, Network) and not self._has_sampled:
            self._has_sampled = True
            self.target.find_teachers(probes["train"])  # a resumed run comes here before `verify`
            rank_zero_info(
                f"Measuring on {self._samples['train']} for {self.state_key}; sample_rows sets how many."
            )
        others = (
            each for each in architecture_callbacks(trainer) if each is not self and self._overlaps(each)
        )
        passed, left = self.timing.periods(trainer)
        growing = any(each.grows and not each.finished for each in others)
        return GrowthStep(trainer, self, probes, passed, 0 if last else left, growing)

    def _overlaps(self, other: "ArchitectureCallback[Any]") -> bool:
        """Whether two callbacks may resize the same part. Of an unknown adapter that cannot be told."""
        ours, theirs = (_resized_layers(each.target) for each in (self, other))
        return not ours or not theirs or bool(ours & theirs)

    @property
    def _has_final_decision(self) -> bool:
        return type(self.policy).conclude is not Policy.conclude

    def _conclude(self, trainer: Trainer) -> None:
        if not self._concluded:
            self._concluded = True
            self._ask(trainer, self.policy.conclude, last=True)

    def _record_realised_gain(self, trainer: Trainer) -> GrowthStep | None:
        """Gives the step that measured it, which holds for as long as the model stays as it is."""
        if self._loss_before_change is None:
            return None
        with self._own_randomness(trainer):
            if step := self._new_step(trainer):
                before, noise = self._loss_before_change
                self.history[-1].realised_gain = (before - step.total_loss) / noise
        self._loss_before_change = None
        return step

    def _ask(
        self,
        trainer: Trainer,
        rule: Callable[[GrowthStep], Iterator[Decision]],
        last: bool = False,
        step: GrowthStep | None = None,
    ) -> None:
        with self._own_randomness(trainer):
            if step := step or self._new_step(trainer, last):
                for decision in rule(step):
                    self._carry_out(trainer, step, decision)
                self._has_looked |= step.has_measured

    def _carry_out(self, trainer: Trainer, step: GrowthStep, decision: Decision) -> None:
        one_of("A decision's action", decision.action, ("grow", "prune", "remember", "undo", "finish"))
        if decision.action == "finish":
            self.finished = True
            return
        if decision.action == "remember":
            self._snapshot = take_snapshot(trainer)
            return
        size_before, predicted = self.target.size, None
        network = self.target if isinstance(self.target, Network) else None
        if decision.action == "undo":
            if self._snapshot is None:
                raise ValueError(f"{type(self.policy).__name__} asked to 'undo' before any 'remember'.")
            self._undo(trainer, self._snapshot)
        elif not step.offers(decision):
            return
        else:
            edit = step.edit_for(decision)
            if network and (unportable := trainer.strategy.broadcast(network.unportable(step.probe, edit))):
                network.postpone(unportable)
                step.forget()
                return
            if self.policy.priced and decision.ranking != "features":
                predicted = step.gain_of(decision)
                self._loss_before_change = step.total_loss, step.noise_of(decision)
            apply_edit(trainer, edit, self.twins)
            if not self.grows:  # else ckpt_path="best" would take the pruning back
                demote_checkpoints(trainer)
        if network:
            network.write_configs(undone=decision.action == "undo")
        step.forget()
        sizes = size_before, self.target.size
        self._record(
            trainer,
            Change(
                trainer.current_epoch,
                decision.action,
                *sizes,
                self.target.size_unit,
                decision.reason,
                predicted,
            ),
        )

    def _undo(self, trainer: Trainer, snapshot: dict[str, Any]) -> None:
        """Go back to a snapshot. It is of the whole model, so it also takes back what the others have done since."""
        others = {each: each.target.size for each in _one_for_each_part(trainer) if each._part != self._part}
        restore_snapshot(trainer, snapshot, self.twins)
        for other, size_before in others.items():
            if other.target is not self.target and other.target.size != size_before:
                sizes = size_before, other.target.size, other.target.size_unit
                other._record(
                    trainer, Change(trainer.current_epoch, "undo", *sizes, f"with {self.state_key}")
                )
                other.finished = False
        for each in architecture_callbacks(trainer):
            each._loss_before_change = None

    def _record(self, trainer: Trainer, change: Change) -> None:
        self.history.append(change)
        log_change(trainer, self.state_key, change)

    def _log_size(self, trainer: Trainer) -> None:
        # Only when it has changed: the Trainer keeps the last value, and a small epoch would feel the call.
        if self.target.size != self._logged_size:
            self._logged_size = size = self.target.size
            name = self.target.size_unit + (f"/{self._part}" if self._part else "")
            trainer.lightning_module.log(name, float(size), prog_bar=True, sync_dist=trainer.world_size > 1)

    def _hold_off_early_stopping(self, trainer: Trainer) -> None:
        """A stall is what many policies wait for, so it must not end a run that they would still change."""
        if not self.finished and on_last_patience(trainer):
            with self._own_randomness(trainer), torch.enable_grad():
                step = self._new_step(trainer)
                if step and step.would_change(self.policy):
                    renew_patience(trainer)


def architecture_callbacks(trainer: Trainer) -> list[ArchitectureCallback[Any]]:
    """The Trainer's architecture callbacks in acting order: pruning first, so it never sees untrained parts."""
    found = [each for each in callbacks_of(trainer) if isinstance(each, ArchitectureCallback)]
    return sorted(found, key=lambda each: each.grows)


def _resized_layers(target: object) -> set[nn.Module]:
    if isinstance(target, Network):
        return {slot.place.module for width in target.widths for slot in width.own_slots if slot.makes}
    return set(target.modules()) if isinstance(target, nn.Module) else set()


def _one_for_each_part(trainer: Trainer) -> list[ArchitectureCallback[Any]]:
    """One callback for each resized part: where a part is both grown and pruned, the one that grows it."""
    return list({each._part: each for each in architecture_callbacks(trainer)}.values())


def _take_growth_steps(trainer: Trainer) -> None:
    """Let each callback whose time has come decide, before the coming batch."""
    callbacks = architecture_callbacks(trainer)
    due = [each for each in callbacks if each.timing.is_due(trainer) and not each._waits_for_twins(trainer)]
    for callback in due:
        callback.timing.tick(trainer)
    if RunLength.of(trainer).epochs_left <= 0:  # the epoch in which SWA only measures
        return
    for callback in due:
        callback._concluded = False
    steps = {each: each._record_realised_gain(trainer) for each in due}
    standing = _standing(callbacks)
    due = [each for each in due if not each.waits(trainer)]
    growing = [each for each in due if each.grows and not each.finished]
    for callback in due:
        held = callback.grows and any(each.policy.holds_growth for each in callbacks)
        if not callback.finished and not held:
            step = steps[callback] if _standing(callbacks) == standing else None
            callback._ask(trainer, callback.policy.decide, step=step)
    if growing and all(each.finished for each in growing):
        # Pruning went first, and need not spend an epoch to learn that growth has ended.
        for callback in (each for each in due if not each.finished):
            callback._ask(trainer, callback.policy.decide)
    if all(callback.finished for callback in callbacks):
        for schedule in round_schedules(trainer):
            schedule.finish()


def _standing(callbacks: list[ArchitectureCallback[Any]]) -> list[tuple[int, bool]]:
    """Differs after any of them has changed the model or finished."""
    return [(len(each.history), each.finished) for each in callbacks]


def _stop_if_done(trainer: Trainer) -> None:
    if any(schedule.done for schedule in round_schedules(trainer)):
        trainer.should_stop = True


def _is_last_batch_of_run(trainer: Trainer) -> bool:
    length = RunLength.of(trainer)
    if length.step >= length.max_steps or any(each.done for each in round_schedules(trainer)):
        return True
    return trainer.is_last_batch and length.epoch + 1 == length.max_epochs
