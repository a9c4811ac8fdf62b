"""What a policy sees and what it answers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol

from ..edits import Ranking
from ..options import one_of
from ..probing.probe import Score
from ..records.history import Change
from ..scheduling.losses import Estimate

DEFAULT_PRICE = 2.0
"""The nats of summed training loss that a new part must remove, which is about a test of significance at 5%."""

PRUNING_MARGIN = 0.5
"""A part is removed only under this share of the price. The gap keeps growth and pruning from undoing each other."""

Action = Literal["grow", "prune", "remember", "undo", "finish"]


@dataclass(frozen=True)
class Decision:
    """One step that a policy asks for.

    Attributes:
        action: "grow" and "prune" take the first `count` changes on offer. "remember" keeps a copy of the
            weights, "undo" goes back to it, and "finish" says that the size is settled.
        reason: A few words for the history.
        count: How many of the changes on offer to take.
        ranking: Which ranking of removals "prune" refers to.

    Example:
        >>> Decision("grow", "the loss is still high", count=2).action
        'grow'
    """

    action: Action
    reason: str = ""
    count: int = 1
    ranking: Ranking = "loss"


class Evidence(Protocol):
    """Numbers about the model as it is now. Each is computed when it is first read.

    Attributes:
        epoch, epochs_left: The epochs trained, and those to come. Under `every_n_steps` they count such intervals.
        step: The optimizer steps taken.
        n_rows: The training rows.
        in_rounds: Whether a `RoundSchedule` lets the model converge in each epoch, and ends the run when growth ends.
        out_of_time: Whether the Trainer's `max_time` has ended growth under that schedule.
        learns_between_checks: False for a module that takes no gradient steps, and changes only through edits.
        others_growing: Whether another callback may still grow the same layers.
        history: This callback's changes so far.
        cost_unit: What `model_cost` counts: "parameters", "FLOPs" or "nanoseconds".
        cost_tolerance: The share by which a cost that is measured may exceed a budget and still meet it.
        progress: The share of the run that is over, in steps or, under `max_time`, in time if that is more.
        steps_left: The optimizer steps to come, at the present pace.
        timed: Whether it is `max_time` that will end the run, so that slower steps mean fewer.

    Example:
        >>> def worth_growing(evidence: Evidence) -> bool:
        ...     return evidence.epochs_left > 2 and sum(evidence.gains) > 10
    """

    epoch: int
    epochs_left: float
    step: int
    n_rows: int
    in_rounds: bool
    out_of_time: bool
    learns_between_checks: bool
    others_growing: bool
    history: list[Change]
    cost_unit: str
    cost_tolerance: float
    progress: float
    steps_left: float
    timed: bool

    @property
    def recent_loss(self) -> Estimate:
        """For a `paced` policy, the mean loss of the training steps since the last growth step."""

    @property
    def total_loss(self) -> float:
        """The training objective, summed over the training rows."""

    @property
    def standard_error(self) -> float:
        """The standard error of `total_loss`, from the spread of the rows' own losses."""

    @property
    def size(self) -> int: ...

    @property
    def model_cost(self) -> int:
        """The size of the whole module, in the unit of a budget. A teacher does not count."""

    @property
    def final_cost(self) -> float:
        """The `model_cost` at the callback's limits, such as `max_blocks`. It may be infinite."""

    def model_cost_after(self, decision: Decision) -> int:
        """What `model_cost` would be after growing or pruning as `decision` says."""

    @property
    def train(self) -> Score: ...

    @property
    def validation(self) -> Score: ...

    @property
    def gains(self) -> Sequence[float]:
        """What each growth on offer is worth, best first. Empty at the size limit, or with no time to train."""

    @property
    def slowdowns(self) -> Sequence[float]:
        """The factor by which a step would take longer after each growth on offer. It is 1 where that is not known."""

    def costs(self, ranking: Ranking = "loss") -> Sequence[float]:
        """The loss that each removal on offer would add, cheapest first."""

    def validation_after(self, decision: Decision) -> Score:
        """The validation score just after growing or pruning as `decision` says, without doing so."""


class Policy(ABC):
    """Decides when to change a model, from numbers alone.

    Its attributes are its state: they go into checkpoints, so they must be plain Python values.

    Example:
        >>> class EveryOtherEpoch(Policy):
        ...     def decide(self, evidence):
        ...         if evidence.epoch % 2 == 0:
        ...             yield Decision("grow", "it is time")
        >>> EveryOtherEpoch().state_dict()
        {}
    """

    state_keys: ClassVar[tuple[str, ...]]
    """The attributes that a checkpoint keeps. A class that does not name them itself keeps all."""

    priced: ClassVar[bool] = False
    """Whether `Evidence.gains` must be in nats, rather than just ranked."""

    needs_validation: ClassVar[bool] = False

    budgeted: ClassVar[bool] = False
    """Whether it prunes to the cost that `goal_for` gives. `Pruning` then spreads its growth steps over the run."""

    paced: ClassVar[bool] = False
    """Whether it plans by `Evidence.progress`. The growth steps then come often, also within an epoch."""

    reads_recent_loss: ClassVar[bool] = True
    """False spares a `paced` policy the recording of every training step's loss."""

    holds_growth = False
    """While true, the other callbacks' growth policies are not asked."""

    @property
    def charges_time(self) -> bool:
        """Whether it weighs the time that new units take, in place of their default price."""
        return False

    @abstractmethod
    def decide(self, evidence: Evidence) -> Iterator[Decision]:
        """Yield what to do before the coming epoch, or nothing to wait.

        Each decision is carried out before the next is asked for, and `evidence` follows.
        """

    def conclude(self, evidence: Evidence) -> Iterator[Decision]:
        """Yield what to do after the run's last batch, before it is validated and saved."""
        yield from ()

    @property
    def concludes(self) -> bool:
        return type(self).conclude is not Policy.conclude

    @property
    def removal_bar(self) -> float:
        """The nats under which it takes every removal. A whole network tries those together before it offers them."""
        return 0.0

    def goal_for(self, model_cost: int) -> int:
        """For a `budgeted` policy, the cost to prune to, given the model's present cost."""
        return model_cost

    def waits_for_warm_up(self, epoch: int, epochs_left: float) -> bool:
        """Whether `Pruning` should skip this growth step if the learning rate is still rising."""
        return False

    def state_dict(self) -> dict[str, Any]:
        return {key: deepcopy(getattr(self, key)) for key in self._kept(vars(self))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update({key: deepcopy(state_dict[key]) for key in self._kept(state_dict)})

    def _kept(self, state: dict[str, Any]) -> list[str]:
        # `state_keys` is not inherited, since a subclass may add attributes.
        return [key for key in vars(type(self)).get("state_keys", state) if key in state]


def choose(policy: str | Policy, named: Mapping[str, Policy]) -> Policy:
    return policy if isinstance(policy, Policy) else named[one_of("growth_policy", policy, named)]
