"""Grow while the training error is above a threshold."""

from collections.abc import Iterator
from dataclasses import dataclass

from .base import Decision, Evidence
from .best_so_far import BestSoFarPolicy


@dataclass
class ThresholdPolicy(BestSoFarPolicy):
    """Every `check_every` epochs, drop dead units; if there are none, grow when the error exceeds `max_error`.

    A unit is dead when its activation's variance is under `min_variance`. With `all_at_once`, growth takes
    all that is on offer, which deepens a tree by a level.
    """

    max_error: float = 0.1
    min_variance: float = 1e-4
    check_every: int = 5
    all_at_once: bool = False

    def decide(self, evidence: Evidence) -> Iterator[Decision]:
        if evidence.epoch % self.check_every:
            return
        yield from self.remember_if_best(evidence)
        error = evidence.train.error
        if dead := sum(variance < self.min_variance for variance in evidence.costs("variance")):
            yield Decision("prune", f"activation variance under {self.min_variance:g}", dead, "variance")
        elif error > self.max_error and evidence.gains:
            count = len(evidence.gains) if self.all_at_once else 1
            yield Decision("grow", f"training error {error:.3f} exceeds {self.max_error:g}", count)
