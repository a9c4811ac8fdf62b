"""The default rule of `UnitInsertion` on a whole network."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from .base import Decision, Evidence, Policy


@dataclass
class WideningPolicy(Policy):
    """Take every unit whose gain is worth its cost, whether or not the last growth has lowered the loss.

    In a deep network, one layer's new units lower the loss only once the other layers are wide enough. A growth step
    that finds nothing doubles the wait for the next, and growth ends after more than `patience` of them in a row.
    """

    state_keys = ("strikes", "next_check")

    patience: int = 2
    strikes: int = field(default=0, init=False)
    next_check: int = field(default=0, init=False)

    def decide(self, evidence: Evidence) -> Iterator[Decision]:
        if evidence.epoch < self.next_check:
            return
        gains = [gain for gain in evidence.gains if gain > 0]
        self.strikes = 0 if gains else self.strikes + 1
        self.next_check = evidence.epoch + 2**self.strikes
        if gains:
            yield Decision("grow", f"worth about {sum(gains):.0f} nats", len(gains))
        elif self.strikes > self.patience:
            yield Decision("finish")
