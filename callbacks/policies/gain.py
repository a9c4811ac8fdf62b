"""Grow what is worth its price, and prune what is not."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from .base import Decision, Evidence, Policy

DEFAULT_PRICE = 2.0


@dataclass
class GainPolicy(Policy):
    """Take every growth that would remove more than `price` nats; finish after `patience` checks with none."""

    priced = True

    price: float = DEFAULT_PRICE
    patience: int = 2
    idle_checks: int = field(default=0, init=False)

    def decide(self, evidence: Evidence) -> Iterator[Decision]:
        if worthwhile := list(takewhile(lambda gain: gain > self.price, evidence.gains)):
            self.idle_checks = 0
            yield Decision("grow", f"worth {sum(worthwhile):.1f} nats", len(worthwhile))
            return
        self.idle_checks += 1
        if self.idle_checks >= self.patience:
            yield Decision("finish")


@dataclass
class CostPolicy(Policy):
    """Remove every part that costs less than `margin` times the `price`, which growth must exceed."""

    priced = True

    price: float = DEFAULT_PRICE
    margin: float = 0.5

    def decide(self, evidence: Evidence) -> Iterator[Decision]:
        if cheap := list(takewhile(lambda cost: cost < self.price * self.margin, evidence.costs())):
            yield Decision("prune", f"worth only {sum(cheap):.1f} nats", len(cheap))
        elif not evidence.others_growing:
            yield Decision("finish")
