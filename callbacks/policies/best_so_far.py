"""The shared part of the rules that end a run on the best weights that it saw."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from .base import Decision, Evidence, Policy


@dataclass
class BestSoFarPolicy(Policy):
    best_loss: float = field(default=math.inf, init=False)

    def loss(self, evidence: Evidence) -> float:
        return (evidence.validation if self.needs_validation else evidence.train).loss

    def remember_if_best(self, evidence: Evidence) -> Iterator[Decision]:
        if self.loss(evidence) < self.best_loss:
            self.best_loss = self.loss(evidence)
            yield Decision("remember")

    def conclude(self, evidence: Evidence) -> Iterator[Decision]:
        if self.best_loss < self.loss(evidence):
            yield Decision("undo", f"back to the best loss, {self.best_loss:.3g}")
