"""One growth step: the evidence that a policy reads, and the carrying out of what it decides."""

import math
from collections.abc import Callable, Hashable, Sequence
from copy import deepcopy
from typing import Any, TypeVar, get_args

from lightning.pytorch import Trainer

from .edits import Edit, Offer, Ranking
from .options import one_of
from .policies.base import Action, Decision, Policy
from .probing.probe import Probe, Score
from .protocols import MayNotTrain
from .records.history import Change
from .records.state import ResizingState, one_for_each_part, resizing_callbacks
from .scheduling.losses import Estimate
from .scheduling.round_schedule import round_schedules
from .trainer.applying import apply_edit, restore_snapshot, take_snapshot
from .trainer.early_stopping import demote_checkpoints

_MOST_FORECAST_EPOCHS = 1000  # ends the forecast for a run that has no limit

T = TypeVar("T")


class GrowthStep:
    """Implements `Evidence`. Each number is measured when it is first read, and kept until the model changes.

    Every rank measures, and all take rank 0's numbers, so they decide alike.
    """

    def __init__(self, trainer: Trainer, callback: ResizingState, probes: dict[str, Probe]) -> None:
        self._trainer = trainer
        self._callback = callback
        self._probes = probes
        self.probe, module = probes["train"], trainer.lightning_module
        self._known: dict[Hashable, Any] = {}
        self.has_measured = False
        self.epoch, self.epochs_left = callback.timing.periods(trainer)
        callbacks = resizing_callbacks(trainer)
        growing = (each for each in callbacks if each is not callback and each.grows and not each.finished)
        self.others_growing = any(each.resizer.overlaps(callback.resizer) for each in growing)
        self.step = trainer.global_step
        self.progress, self.steps_left, self.timed = callback.timing.outlook
        self.in_rounds = bool(schedules := round_schedules(trainer))
        self.out_of_time = schedules.out_of_time
        self.n_rows = self.probe.n_rows
        self.learns_between_checks = not isinstance(module, MayNotTrain) or module.learns_between_checks
        self.history = callback.history
        self._numberings = [each.numbering for each in callbacks]
        self.cost_unit, self.cost_tolerance = callback.resizer.cost.unit, callback.resizer.cost.tolerance

    # The evidence

    @property
    def size(self) -> int:
        return self._callback.resizer.size

    @property
    def model_cost(self) -> int:
        return self._agreed("cost", self._callback.resizer.cost.total)

    def model_cost_after(self, decision: Decision) -> int:
        offer, cost = self._offer_for(decision), self._callback.resizer.cost
        count = min(decision.count, len(offer.values))
        return self._agreed(("cost", decision), lambda: cost.after(offer, count))

    @property
    def final_cost(self) -> float:
        return self._agreed("final cost", lambda: self._callback.final_cost(self.probe))

    @property
    def recent_loss(self) -> Estimate:
        """A step that returns no loss, as under manual optimization, is measured on the sample instead."""
        if recent := self._agreed("recent", lambda: self._callback.losses.last):
            return recent
        return Estimate(self.total_loss / self.n_rows, self.standard_error / self.n_rows)

    @property
    def total_loss(self) -> float:
        return self._agreed("total", lambda: self.probe.loss() * self.probe.n_rows)

    @property
    def standard_error(self) -> float:
        return self._agreed("standard error", lambda: self.probe.loss_spread() * math.sqrt(self.n_rows))

    @property
    def train(self) -> Score:
        return self._agreed("train", self.probe.score)

    @property
    def validation(self) -> Score:
        return self._agreed("validation", lambda: self._probes["validation"].score())

    @property
    def gains(self) -> Sequence[float]:
        return self._agreed("gains", lambda: self._growth().values)

    @property
    def slowdowns(self) -> Sequence[float]:
        return self._agreed("slowdowns", lambda: self._growth().slowdowns) or [1.0] * len(self.gains)

    def costs(self, ranking: Ranking = "loss") -> Sequence[float]:
        return self._agreed(("costs", ranking), lambda: self._removals(ranking).values)

    def validation_after(self, decision: Decision) -> Score:
        return self._agreed(decision, lambda: self._probes["validation"].score(self._edit_for(decision)))

    def would_change(self, policy: Policy) -> bool:
        """Whether `policy` would change the model in the epochs to come, if the evidence stayed the same.

        This winds the step's clock forward, so the step cannot be used afterwards.
        """
        policy = deepcopy(policy)
        pace = math.ceil(self.step / (self.epoch + 1))  # as observed, since a stream does not tell its length
        for _ in range(_MOST_FORECAST_EPOCHS):
            self.epoch += 1
            self.epochs_left -= 1
            self.step += pace
            self.progress += (1 - self.progress) * min(pace / max(self.steps_left, 1), 1)
            self.steps_left = max(self.steps_left - pace, 0)
            if self.epochs_left <= 0:
                break
            for decision in policy.decide(self):
                if decision.action != "remember":
                    return decision.action != "finish"
        return False

    # Acting on a decision

    def carry_out(self, decision: Decision) -> None:
        action = one_of("A decision's action", decision.action, get_args(Action))
        if action == "finish":
            self._callback.finished = True
            if self._callback.policy.paced and not self._callback.policy.concludes:
                self._callback.snapshot = None  # which would swell every later checkpoint
        elif action == "remember":
            self._callback.snapshot = take_snapshot(self._trainer)
        elif action == "undo":
            self._undo(decision)
            self._known.clear()
        elif decision.count > 0 and (gains := self._gains_of(decision)):
            self._resize(decision, sum(gains[: decision.count]))
            self._known.clear()

    def _gains_of(self, decision: Decision) -> Sequence[float]:
        return self.gains if decision.action == "grow" else [-cost for cost in self.costs(decision.ranking)]

    def _resize(self, decision: Decision, gain: float) -> None:
        callback, edit, size_before = self._callback, self._edit_for(decision), self.size
        if not callback.resizer.accepts(self.probe, edit):
            return
        in_nats = callback.policy.priced and decision.ranking != "features"
        if in_nats:
            noise = self._trainer.strategy.broadcast(self._offer_for(decision).noise)
            callback.loss_before_change = self.total_loss, noise
        apply_edit(self._trainer, edit, callback.twins, self._numberings)
        if not callback.grows:  # else ckpt_path="best" would take the pruning back
            demote_checkpoints(self._trainer)
        callback.resizer.after_edit(undone=False)
        self._record(callback, decision, size_before, gain if in_nats else None)

    def _undo(self, decision: Decision) -> None:
        """The snapshot is of the whole model, so this also takes back what other callbacks have done since."""
        trainer, callback, size_before = self._trainer, self._callback, self.size
        if callback.snapshot is None:
            raise ValueError(f"{type(callback.policy).__name__} asked to 'undo' before any 'remember'.")
        others = {
            each: each.resizer.size
            for each in one_for_each_part(trainer)
            if each.part_key != callback.part_key
        }
        restore_snapshot(trainer, callback.snapshot, callback.twins, self._numberings)
        callback.resizer.after_edit(undone=True)
        for other, its_size in others.items():
            if other.target is not callback.target and other.resizer.size != its_size:
                self._record(other, Decision("undo", f"with {callback.state_key}"), its_size)
                other.finished = False
        for each in resizing_callbacks(trainer):
            each.loss_before_change = None
        self._record(callback, decision, size_before)

    def _record(
        self, callback: ResizingState, decision: Decision, before: int, gain: float | None = None
    ) -> None:
        """Add a change from the size `before` to the callback's history and to the Trainer's logs."""
        size, unit, epoch = callback.resizer.size, callback.resizer.size_unit, self._trainer.current_epoch
        callback.history.append(Change(epoch, decision.action, before, size, unit, decision.reason, gain))
        metrics = {"size": size, "size_change": size - before, "predicted_gain": gain}
        named = {
            f"{callback.state_key}/{name}": float(each) for name, each in metrics.items() if each is not None
        }
        for logger in self._trainer.loggers:
            logger.log_metrics(named | {"epoch": epoch}, self._trainer.global_step)

    # Offers

    def _edit_for(self, decision: Decision) -> Edit:
        offer = self._offer_for(decision)
        return offer.take(min(decision.count, len(offer.values))) if offer.values else ()

    def _offer_for(self, decision: Decision) -> Offer:
        return self._growth() if decision.action == "grow" else self._removals(decision.ranking)

    def _growth(self) -> Offer:
        if self.epochs_left < 1:
            return Offer()
        return self._once("growth", lambda: self._callback.propose_growth(self.probe))

    def _removals(self, ranking: Ranking) -> Offer:
        return self._once(("removals", ranking), lambda: self._callback.propose_removals(self.probe, ranking))

    def _agreed(self, key: Hashable, measure: Callable[[], T]) -> T:
        return self._once(key, lambda: self._trainer.strategy.broadcast(measure()))

    def _once(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._known:
            self.has_measured = True
            self._known[key] = compute()
        value: T = self._known[key]
        return value
