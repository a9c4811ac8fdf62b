"""Take features out of gates, a share at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from .base import Decision, Evidence
from .gain import CostPolicy

_FACTOR = 2.5
_EPOCHS_A_STEP = 8


@dataclass
class SparsePolicy(CostPolicy):
    """Narrow the widest gates by a constant factor each epoch, down to `max_features`, and then prune by price.

    Growth waits meanwhile, so that it works on what the narrow gates get wrong. With few epochs left, the steps are
    larger and growth goes on. Whatever ends the run, no gate is left too wide.
    """

    max_features: int = 1
    holds_growth: bool = field(default=False, init=False)

    def decide(self, evidence: Evidence) -> Iterator[Decision]:
        excess = len(evidence.costs("features"))
        time_for = min(evidence.epochs_left, 1e6) // _EPOCHS_A_STEP
        # A new gate needs one epoch to learn, and one more after it has been narrowed.
        self.holds_growth = bool(excess and time_for) or evidence.epochs_left < 2
        if excess:
            ratio = 1 + excess / self.max_features
            steps = max(1, min(math.ceil(math.log(ratio, _FACTOR)), time_for))
            yield self._narrowing(excess, round(self.max_features * ratio ** (1 - 1 / steps)))
        if not excess or not time_for:
            yield from super().decide(evidence)

    def conclude(self, evidence: Evidence) -> Iterator[Decision]:
        yield self._narrowing(len(evidence.costs("features")), self.max_features)

    def _narrowing(self, excess: int, width: int) -> Decision:
        reason = f"a gate reads at most {width} of the features"
        return Decision("prune", reason, excess + self.max_features - width, "features")
