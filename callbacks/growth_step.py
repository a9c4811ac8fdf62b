"""One look at the model between two epochs: the evidence that a policy reads."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from lightning.pytorch import Trainer

from .edits import Edit, Offer
from .history import Change
from .policies import Decision
from .probing.probe import Probe, Score
from .protocols import Ranking
from .round_schedule import round_schedules

if TYPE_CHECKING:
    from .decider import Decider

T = TypeVar("T")


class Check:
    """Implements `Evidence`. Every rank measures, and all take rank 0's numbers, so they decide alike."""

    def __init__(
        self,
        trainer: Trainer,
        callback: "Decider[Any]",
        probe: Probe,
        validation_probe: Callable[[], Probe],
        epochs_left: float,
    ) -> None:
        self._trainer = trainer
        self._callback = callback
        self._probe = probe
        self._validation_probe = validation_probe
        self._known: dict[Hashable, Any] = {}
        self.epoch = trainer.current_epoch
        self.epochs_left = epochs_left
        self.step = trainer.global_step
        self.in_rounds = bool(round_schedules(trainer))
        self.n_rows = probe.n_rows
        self.learns_between_checks = getattr(probe.module, "learns_between_checks", True)

    def forget(self) -> None:
        """Call after the model has changed."""
        self._known.clear()

    @property
    def size(self) -> int:
        return int(self._callback.target.size)

    @property
    def history(self) -> Sequence[Change]:
        return self._callback.history

    @property
    def others_growing(self) -> bool:
        others = self._callback.team(self._trainer)
        return any(each.grows and not each.finished for each in others if each is not self._callback)

    @property
    def total_loss(self) -> float:
        """The training objective, summed over all training rows."""
        return self._agreed("total", lambda: self._probe.loss() * self._probe.n_rows)

    @property
    def train(self) -> Score:
        return self._agreed("train", self._probe.score)

    @property
    def validation(self) -> Score:
        return self._agreed("validation", lambda: self._validation_probe().score())

    @property
    def gains(self) -> Sequence[float]:
        return self._agreed("gains", lambda: self._growth().values)

    def costs(self, ranking: Ranking = "loss") -> Sequence[float]:
        return self._agreed(("costs", ranking), lambda: self._removals(ranking).values)

    def validation_after(self, decision: Decision) -> Score:
        return self._agreed(decision, lambda: self._validation_probe().score(self.edit_for(decision)))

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

    def _offer_for(self, decision: Decision) -> Offer:
        return self._growth() if decision.action == "grow" else self._removals(decision.ranking)

    def _growth(self) -> Offer:
        if self.epochs_left < 1:
            return Offer()
        return self._once("growth", lambda: self._callback.propose_growth(self._probe))

    def _removals(self, ranking: Ranking) -> Offer:
        return self._once(
            ("removals", ranking), lambda: self._callback.propose_removals(self._probe, ranking)
        )

    def _agreed(self, key: Hashable, measure: Callable[[], T]) -> T:
        return self._once(key, lambda: self._trainer.strategy.broadcast(measure()))

    def _once(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = compute()
        value: T = self._known[key]
        return value
