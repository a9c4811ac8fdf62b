"""What a callback may ask of the model that it resizes, which is called its target.

A target is a model, a submodule or an adapter round one. It implements `Deepenable`, `Widenable` or `Prunable`, and
any of the optional protocols below them. A proposal changes nothing, and may draw from torch's global generator,
which is forked and seeded for it. Gains and costs are in nats of loss, summed over the training rows.

The callbacks use every target through one interface, `Resizer`. `Part` implements it for the targets above, and
`Network` for any other module. One more protocol, `Scorable`, is in probing/probe.py: with it a module scores its own
batches.
"""
# ruff: noqa: B027  (the empty methods of Resizer are its defaults)

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal, Protocol, TypeVar, runtime_checkable

from lightning.pytorch import Trainer
from torch import nn

from .cost import Cost
from .edits import Edit, Offer, submodules
from .edits import Ranking as Ranking
from .policies import Policy
from .probing.probe import Probe
from .records.summary import Summary

GrowthInit = Literal["residual", "random"]
T = TypeVar("T")


class Resizable(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def size_unit(self) -> str:
        """What `size` counts, in the plural: "leaves", "units"."""


@runtime_checkable
class Deepenable(Resizable, Protocol):
    """What `TreeDeepening` asks of a model or an adapter.

    Example:
        >>> from zoo import SoftDecisionTree
        >>> isinstance(SoftDecisionTree(), Deepenable)
        True
    """

    def propose_splits(self, probe: Probe, *, max_depth: int, jitter: float, priced: bool) -> Offer:
        """Offer to split the leaves that are less than `max_depth` deep.

        With `priced`, the splits are fitted and valued by their gain. Without, they leave the function as it
        is but for noise of sd `jitter` on the children, and are ranked by the error that reaches the leaf.
        """


@runtime_checkable
class Widenable(Resizable, Protocol):
    """What `UnitInsertion` asks of a model or an adapter.

    Example:
        >>> from zoo import GALNetwork
        >>> isinstance(GALNetwork(), Widenable)
        True
    """

    def propose_units(self, probe: Probe, *, limit: int, init: GrowthInit, priced: bool) -> Offer:
        """Offer at most `limit` new units: valued by their gain with `priced`, else just the one to add."""


@runtime_checkable
class Prunable(Resizable, Protocol):
    """What `Pruning` asks of a model or an adapter.

    Example:
        >>> from zoo import GALNetwork
        >>> isinstance(GALNetwork(), Prunable)
        True
    """

    def propose_removals(self, probe: Probe, *, ranking: Ranking = "loss") -> Offer:
        """Offer parts to remove, in the order of `ranking`, the cheapest first."""


# Optional for a target


@runtime_checkable
class HasGrowthPolicy(Protocol):
    def growth_policy(self, price: float) -> Policy:
        """The policy that the default, `growth_policy="gain"`, stands for on this target."""


@runtime_checkable
class HasPruningPolicy(Protocol):
    def pruning_policy(self, price: float) -> Policy:
        """The policy that `Pruning` follows on this target when it is given neither a policy nor a budget."""


@runtime_checkable
class HasFeatureLimit(Protocol):
    def limit_features(self, max_features: int, price: float) -> Policy:
        """Switch to gates that read at most `max_features` columns, and give the policy that thins them."""

    @property
    def within_limits(self) -> bool:
        """Whether no gate reads more columns than that."""


# Optional for the LightningModule


@runtime_checkable
class HasSampleSize(Protocol):
    def sample_rows_for(self, n_rows: int) -> int:
        """How many of its `n_rows` training rows the module should be measured on, if more than the default."""


@runtime_checkable
class MayNotTrain(Protocol):
    learns_between_checks: bool
    """False for a module that takes no gradient steps, and so changes only through edits."""


@runtime_checkable
class Returning(Protocol):
    """A module or callback that has more than weights to bring back from a spawned worker to the parent process."""

    def state_for_parent(self, trainer: Trainer) -> dict[str, Any]:
        """Plain values and tensors."""

    def adopt_from_worker(self, trainer: Trainer, state: dict[str, Any]) -> None:
        """Runs in the parent, before its module loads the weights."""


# What the callbacks themselves ask


@dataclass(frozen=True)
class Widening:
    """The options of `UnitInsertion` that shape an offer of new units.

    Attributes:
        room: Gives how many more units a width may get, from its name and its present size.
        budget: The most that the model may cost, which may be infinite.
    """

    room: Callable[[str, int], int]
    budget: float
    price: float
    init: GrowthInit
    priced: bool


class Resizer(ABC):
    """A target as the callbacks see it. `Part` adapts one that makes its own proposals, and `Network` any module.

    Attributes:
        verbose: Whether the user is told which rows are sampled, and warned of a run that ends without a measurement.
        paced: Whether growth is by default planned over the run, since it slows every later step (`PacedPolicy`).
        held: The modules that it refers to, which must stay in the model.
        spared: Those that other resizers hold, and that it must therefore not remove with a block.
    """

    size_unit: str
    verbose: ClassVar[bool] = False
    paced: ClassVar[bool] = False
    held: Collection[nn.Module] = ()
    spared: Collection[nn.Module] = ()

    @property
    @abstractmethod
    def size(self) -> int: ...

    @property
    @abstractmethod
    def cost(self) -> Cost:
        """The measure of the whole module that budgets refer to."""

    @property
    @abstractmethod
    def layers(self) -> set[nn.Module]:
        """The layers whose size may change. Empty if that is not known."""

    @abstractmethod
    def offer_units(self, probe: Probe, widening: Widening) -> Offer: ...

    @abstractmethod
    def offer_removals(
        self, probe: Probe, ranking: Ranking, goal: int | None = None, bar: float = 0
    ) -> Offer:
        """`goal` is the cost that the policy prunes to, and `bar` its `removal_bar`. The offer may be made to suit."""

    def overlaps(self, other: "Resizer") -> bool:
        """Whether the two may resize the same layers. They are assumed to if either's are unknown."""
        return not self.layers or not other.layers or not self.layers.isdisjoint(other.layers)

    def least_cost(self) -> int:
        """A lower bound on the cost that pruning can reach."""
        return 0

    def most_cost(self, probe: Probe, widening: Widening) -> float:
        """The cost with every width at its limit."""
        return widening.budget

    def most_sampled_rows(self, trained_rows: float) -> float:
        """A cap on the default sample, given the rows that the whole run will train on."""
        return float("inf")

    def summary(self, probe: Probe, earlier: Summary | None = None) -> Summary:
        """The model as it is now, with the widths and the stacks of an `earlier` summary if there is one."""
        return Summary({self.size_unit: self.size}, {}, self.cost.total(), None, probe.loss())

    def prepare(self, probe: Probe) -> None:
        """Runs before each growth step."""

    def verify(self, probe: Probe) -> None:
        """Runs before the first training step, and raises ValueError if the target cannot be resized safely."""

    def accepts(self, probe: Probe, edit: Edit) -> bool:
        """Whether an edit that was offered may be applied after all. If not, the next offer is a different one."""
        return True

    def after_edit(self, undone: bool) -> None:
        """Runs after each edit, and after an undo."""


class Part(Resizer):
    """The resizer of a `target` that implements `Deepenable`, `Widenable` or `Prunable`."""

    def __init__(self, target: Any, cost: Cost) -> None:
        self._target, self._cost = target, cost
        self.size_unit = target.size_unit
        self.held = [target] if isinstance(target, nn.Module) else []

    @property
    def cost(self) -> Cost:
        return self._cost

    @property
    def size(self) -> int:
        return int(self._target.size)

    @property
    def layers(self) -> set[nn.Module]:
        return submodules(self.held)

    def offer_units(self, probe: Probe, widening: Widening) -> Offer:
        if (room := widening.room("", self.size)) <= 0:
            return Offer()
        offer: Offer = self._target.propose_units(
            probe, limit=room, init=widening.init, priced=widening.priced
        )
        if widening.budget == float("inf"):
            return offer
        counts = range(1, len(offer.values) + 1)
        affordable = bisect_right(counts, widening.budget, key=partial(self.cost.after, offer))
        return replace(offer, values=offer.values[:affordable])

    def offer_removals(
        self, probe: Probe, ranking: Ranking, goal: int | None = None, bar: float = 0
    ) -> Offer:
        prunable = isinstance(self._target, Prunable)
        return self._target.propose_removals(probe, ranking=ranking) if prunable else Offer()


def find_part(root: nn.Module, protocol: type[T], path: str | None = None) -> T | None:
    """The submodule at `path`, or else the only outermost one, that implements `protocol`."""
    found: dict[str, T] = {}
    for name, module in root.named_modules():
        nested = any(outer == "" or name.startswith(f"{outer}.") for outer in found)
        if path in (None, name) and not nested and isinstance(module, protocol):
            found[name] = module
    if len(found) > 1:
        raise ValueError(
            f"{type(root).__name__} has several parts that could be resized: name one of {[*found]}."
        )
    return next(iter(found.values()), None)
