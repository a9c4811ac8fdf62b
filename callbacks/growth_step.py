"""The evidence that a policy reads at one growth step. It is measured on demand, and kept until the model changes."""

import math
from collections.abc import Callable, Hashable, Sequence
from copy import deepcopy
from typing import Any, Protocol, TypeVar

from lightning.pytorch import Trainer

from .edits import Edit, Offer, Ranking
from .history import Change
from .policies import Decision, Policy
from .probing.probe import Probe, Score
from .protocols import MayNotTrain, Resizer
from .scheduling.round_schedule import round_schedules

_MOST_FORECAST_EPOCHS = 1000  # ends the forecast for a run that has no limit

T = TypeVar("T")


class Proposer(Protocol):
    """What a growth step needs of the callback that takes it."""

    resizer: Resizer
    history: list[Change]

    def propose_growth(self, probe: Probe) -> Offer: ...

    def propose_removals(self, probe: Probe, ranking: Ranking) -> Offer: ...


class GrowthStep:
    """Implements `Evidence`. Every rank measures, and all take rank 0's numbers, so they decide alike."""

    def __init__(
        self,
        trainer: Trainer,
        callback: Proposer,
        probes: dict[str, Probe],
        epoch: int,
        epochs_left: float,
        others_growing: bool,
    ) -> None:
        self._trainer = trainer
        self._callback = callback
        self._probes = probes
        self.probe = probe = probes["train"]
        self._known: dict[Hashable, Any] = {}
        self.has_measured = False
        self.epoch = epoch
        self.epochs_left = epochs_left
        self.others_growing = others_growing
        self.step = trainer.global_step
        self.in_rounds = bool(round_schedules(trainer))
        self.n_rows = probe.n_rows
        self.learns_between_checks = (
            not isinstance(probe.module, MayNotTrain) or probe.module.learns_between_checks
        )
        self.history = callback.history
        self.cost_unit = callback.resizer.cost.unit

    def forget(self) -> None:
        """Call after the model has changed."""
        self._known.clear()

    @property
    def size(self) -> int:
        return self._callback.resizer.size

    @property
    def model_cost(self) -> int:
        return self._callback.resizer.cost.total()

    def model_cost_after(self, decision: Decision) -> int:
        offer, cost = self._offer_for(decision), self._callback.resizer.cost
        return self._agreed(
            ("cost", decision), lambda: cost.after(offer, min(decision.count, len(offer.values)))
        )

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

    def costs(self, ranking: Ranking = "loss") -> Sequence[float]:
        return self._agreed(("costs", ranking), lambda: self._removals(ranking).values)

    def validation_after(self, decision: Decision) -> Score:
        return self._agreed(decision, lambda: self._probes["validation"].score(self.edit_for(decision)))

    def offers(self, decision: Decision) -> bool:
        """Whether there is anything to grow or prune as `decision` says."""
        return decision.count > 0 and bool(
            self.gains if decision.action == "grow" else self.costs(decision.ranking)
        )

    def edit_for(self, decision: Decision) -> Edit:
        offer = self._offer_for(decision)
        return offer.take(min(decision.count, len(offer.values))) if offer.values else ()

    def gain_of(self, decision: Decision) -> float:
        if decision.action == "grow":
            return sum(self.gains[: decision.count])
        return -sum(self.costs(decision.ranking)[: decision.count])

    def noise_of(self, decision: Decision) -> float:
        """How much of `total_loss` is one nat of `gain_of`."""
        return self._agreed(("noise", decision), lambda: self._offer_for(decision).noise)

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
            if self.epochs_left <= 0:
                break
            for decision in policy.decide(self):
                if decision.action != "remember":
                    return decision.action != "finish"
        return False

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
