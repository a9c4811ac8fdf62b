"""Asking a policy, carrying out its decisions, and the state that this leaves."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import asdict
from typing import Any, ClassVar, Generic, TypeVar

import torch
from lightning.pytorch import LightningModule, Trainer

from .edits import Offer
from .exact_resume import ExactResume
from .growth_step import Check
from .history import Change, log_change
from .options import at_least, one_of
from .policies import Decision, Policy
from .probing.probe import Probe
from .probing.randomness import own_randomness
from .probing.sampling import RowSample
from .protocols import Ranking, Resizable
from .round_schedule import epochs_left, round_schedules
from .trainer.applying import apply_edit, restore_snapshot, take_snapshot
from .trainer.internals import callbacks_of, validation_loaders

TargetT = TypeVar("TargetT", bound=Resizable)


class Decider(ExactResume, ABC, Generic[TargetT]):
    """The half of `ArchitectureCallback` that knows what to do, but not at which of Lightning's hooks.

    Attributes:
        history: The changes made so far.
        finished: Whether the policy has settled on a size.
    """

    grows: ClassVar[bool] = True
    target: TargetT

    def __init__(self, policy: Policy, part: str | None, sample_rows: int) -> None:
        self._initial_policy = policy
        self._part = part
        self._sample_rows = at_least("sample_rows", sample_rows, 2)
        self._samples: dict[str, RowSample] = {}
        self._reset()

    def _reset(self) -> None:
        self.policy = deepcopy(self._initial_policy)
        self.history: list[Change] = []
        self.finished = False
        self._seed = torch.initial_seed()
        self._checked_epoch = 0
        self._loss_before_change: tuple[float, float] | None = None  # and how much of it is a nat
        self._snapshot: dict[str, Any] | None = None
        self._concluded = False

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
    def team(trainer: Trainer) -> list["Decider[Any]"]:
        """The Trainer's architecture callbacks in acting order: pruning first, so it never sees untrained parts."""
        members = [each for each in callbacks_of(trainer) if isinstance(each, Decider)]
        return sorted(members, key=lambda each: each.grows)

    @property
    def within_limits(self) -> bool:
        """Whether the model, as it now is, keeps to what this callback promises of the finished one."""
        return True

    @property
    def state_key(self) -> str:
        return f"{type(self).__name__}[{self._part}]" if self._part else type(self).__name__

    def state_dict(self) -> dict[str, Any]:
        return {
            "policy": deepcopy(vars(self.policy)),
            "history": [asdict(change) for change in self.history],
            "finished": self.finished,
            "seed": self._seed,
            "checked_epoch": self._checked_epoch,
            "loss_before_change": self._loss_before_change,
            "snapshot": self._snapshot,
            "concluded": self._concluded,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self.policy).update(deepcopy(state_dict["policy"]))
        self.history = [Change(**change) for change in state_dict["history"]]
        self.finished = state_dict["finished"]
        self._seed = state_dict["seed"]
        self._checked_epoch = state_dict["checked_epoch"]
        self._loss_before_change = state_dict["loss_before_change"]
        self._snapshot = state_dict["snapshot"]
        self._concluded = state_dict["concluded"]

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
                self._samples[split] = RowSample(trainer, loader, self._sample_rows, self._seed)

    def _own_randomness(self, trainer: Trainer) -> AbstractContextManager[None]:
        key = f"{self._seed} {self.state_key} {trainer.current_epoch}"
        return own_randomness(key, trainer.strategy.root_device)

    def _new_check(self, trainer: Trainer, epochs_left: float) -> Check | None:
        self._follow_loaders(trainer)
        probes = {split: probe for split, sample in self._samples.items() if (probe := sample.probe())}
        if len(probes) < len(self._samples):
            return None
        return Check(trainer, self, probes["train"], lambda: probes["validation"], epochs_left)

    @property
    def _has_last_word(self) -> bool:
        return type(self.policy).conclude is not Policy.conclude

    def _conclude(self, trainer: Trainer) -> None:
        if not self._concluded:
            self._concluded = True
            self._ask(trainer, self.policy.conclude, epochs_left=0)

    def _record_realised_gain(self, trainer: Trainer) -> None:
        if self._loss_before_change is None:
            return
        with self._own_randomness(trainer):
            if check := self._new_check(trainer, epochs_left(trainer)):
                before, noise = self._loss_before_change
                self.history[-1].realised_gain = (before - check.total_loss) / noise
        self._loss_before_change = None

    def _ask(self, trainer: Trainer, rule: Callable[[Check], Iterator[Decision]], epochs_left: float) -> None:
        with self._own_randomness(trainer):
            if check := self._new_check(trainer, epochs_left):
                for decision in rule(check):
                    self._carry_out(trainer, check, decision)

    def _carry_out(self, trainer: Trainer, check: Check, decision: Decision) -> None:
        one_of("A decision's action", decision.action, ("grow", "prune", "remember", "undo", "finish"))
        if decision.action == "finish":
            self.finished = True
            return
        if decision.action == "remember":
            self._snapshot = take_snapshot(trainer)
            return
        size_before, predicted = self.target.size, None
        if decision.action == "undo":
            if self._snapshot is None:
                raise ValueError(f"{type(self.policy).__name__} asked to 'undo' before any 'remember'.")
            self._undo(trainer, self._snapshot)
        elif not check.offers(decision):
            return
        else:
            if self.policy.priced and decision.ranking != "features":
                predicted = check.gain_of(decision)
                self._loss_before_change = check.total_loss, check.noise_of(decision)
            apply_edit(trainer, check.edit_for(decision))
        check.forget()
        sizes = size_before, self.target.size
        self._record(
            trainer,
            Change(check.epoch, decision.action, *sizes, self.target.size_unit, decision.reason, predicted),
        )

    def _undo(self, trainer: Trainer, snapshot: dict[str, Any]) -> None:
        """Go back to a snapshot. It is of the whole model, so it also takes back what the others have done since."""
        others = {each: each.target.size for each in one_for_each_part(trainer) if each._part != self._part}
        restore_snapshot(trainer, snapshot)
        for other, size_before in others.items():
            if other.target is not self.target and other.target.size != size_before:
                sizes = size_before, other.target.size, other.target.size_unit
                other._record(
                    trainer, Change(trainer.current_epoch, "undo", *sizes, f"with {self.state_key}")
                )
                other.finished = False
        for each in self.team(trainer):
            each._loss_before_change = None

    def _record(self, trainer: Trainer, change: Change) -> None:
        self.history.append(change)
        log_change(trainer, self.state_key, change)


def one_for_each_part(trainer: Trainer) -> list[Decider[Any]]:
    """A grower speaks for a part that is also pruned."""
    return list({each._part: each for each in Decider.team(trainer)}.values())


def check_team(trainer: Trainer) -> None:
    """Let each callback decide, before the coming epoch."""
    team = Decider.team(trainer)
    for callback in team:
        callback._checked_epoch = trainer.current_epoch
    if epochs_left(trainer) <= 0:  # the epoch in which SWA only measures
        return
    for callback in team:
        callback._concluded = False
        callback._record_realised_gain(trainer)
    growing = [each for each in team if each.grows and not each.finished]
    for callback in team:
        held = callback.grows and any(each.policy.holds_growth for each in team)
        if not callback.finished and not held:
            callback._ask(trainer, callback.policy.decide, epochs_left(trainer))
    if growing and all(each.finished for each in growing):
        # Pruning went first, and need not spend an epoch to learn that growth has ended.
        for callback in (each for each in team if not each.finished):
            callback._ask(trainer, callback.policy.decide, epochs_left(trainer))
    if all(callback.finished for callback in team):
        for schedule in round_schedules(trainer):
            schedule.finish()
