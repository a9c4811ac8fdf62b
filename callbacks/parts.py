"""Finding a submodule that makes its own proposals, and adapting it for the callbacks."""

from bisect import bisect_right
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from torch import nn

from .cost import Cost
from .edits import Offer, Ranking
from .probing.probe import Probe
from .protocols import Prunable, Resizer, Widening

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


class Part(Resizer):
    """The resizer of a `target` that implements `Deepenable`, `Widenable` or `Prunable`."""

    def __init__(self, target: Any, cost: Cost) -> None:
        self._target, self._cost = target, cost
        self.size_unit = target.size_unit

    @property
    def cost(self) -> Cost:
        return self._cost

    @property
    def size(self) -> int:
        return int(self._target.size)

    @property
    def layers(self) -> set[nn.Module]:
        return set(self._target.modules()) if isinstance(self._target, nn.Module) else set()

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
