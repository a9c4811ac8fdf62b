"""What a model, or an adapter round one, offers so that the callbacks can resize it.

A proposal changes nothing. It may draw from torch's global generator, which is forked and seeded for it.
Gains and costs are in nats, summed over the training rows.
"""

from typing import Literal, Protocol, TypeVar, runtime_checkable

from torch import nn

from .edits import Offer
from .probing.probe import Probe

GrowthInit = Literal["residual", "random"]
Ranking = Literal["loss", "variance", "contribution", "features"]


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
        """Offer parts to remove, the cheapest first.

        Their cost is the loss that removal adds. Hidden layers can also rank their units by the variance of
        the activation, or by its sd times the summed outgoing weights ("contribution").
        """


T = TypeVar("T")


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
