"""What a policy sees and what it answers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol

from ..history import Change
from ..probing.probe import Score
from ..protocols import Ranking

DEFAULT_PRICE = 2.0

PRUNING_MARGIN = 0.5
"""A part stays while it is worth this share of what it had to be worth to enter."""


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

    action: Literal["grow", "prune", "remember", "undo", "finish"]
    reason: str = ""
    count: int = 1
    ranking: Ranking = "loss"


class Evidence(Protocol):
    """Numbers about the model as it is now. Each is computed when it is first read.

    Example:
        >>> def worth_growing(evidence: Evidence) -> bool:
        ...     return evidence.epochs_left > 2 and sum(evidence.gains) > 10
    """

    @property
    def epoch(self) -> int:
        """The epochs trained so far. Under `every_n_steps`, this and `epochs_left` count such intervals."""

    @property
    def epochs_left(self) -> float: ...

    @property
    def step(self) -> int:
        """The optimizer steps taken so far."""

    @property
    def in_rounds(self) -> bool:
        """Whether a `RoundSchedule` lets the model settle in each epoch, and ends the run when growth does."""

    @property
    def learns_between_checks(self) -> bool:
        """False for a module with this attribute set so: it changes through its edits alone."""

    @property
    def n_rows(self) -> int:
        """The training rows."""

    @property
    def total_loss(self) -> float:
        """The training objective, summed over the training rows."""

    @property
    def standard_error(self) -> float:
        """That of `total_loss`, from the spread of the rows' own losses."""

    @property
    def size(self) -> int: ...

    @property
    def parameters(self) -> int:
        """The parameters of the whole module, but for a teacher's."""

    def parameters_after(self, decision: Decision) -> int:
        """The parameters that the module would have after growing or pruning as `decision` says."""

    @property
    def history(self) -> Sequence[Change]:
        """This callback's changes so far."""

    @property
    def others_growing(self) -> bool:
        """Whether another callback may still grow the model."""

    @property
    def train(self) -> Score: ...

    @property
    def validation(self) -> Score: ...

    @property
    def gains(self) -> Sequence[float]:
        """What each growth on offer is worth, best first. Empty at the size limit, or with no time to train."""

    def costs(self, ranking: Ranking = "loss") -> Sequence[float]:
        """What each removal on offer costs, cheapest first."""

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

    holds_growth = False
    """While true, the other callbacks' growth policies are not asked."""

    @abstractmethod
    def decide(self, evidence: Evidence) -> Iterator[Decision]:
        """Yield what to do before the coming epoch, or nothing to wait.

        Each decision is carried out before the next is asked for, and `evidence` follows.
        """

    def conclude(self, evidence: Evidence) -> Iterator[Decision]:
        """Yield what to do after the run's last batch, before it is validated and saved."""
        yield from ()

    def state_dict(self) -> dict[str, Any]:
        return {key: deepcopy(getattr(self, key)) for key in self._kept(vars(self))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update({key: deepcopy(state_dict[key]) for key in self._kept(state_dict)})

    def _kept(self, state: dict[str, Any]) -> list[str]:
        # Not inherited, since a subclass may add attributes.
        return [key for key in vars(type(self)).get("state_keys", state) if key in state]
