"""When a forest stops growing."""

import math
from dataclasses import dataclass

from zoo.callbacks import Evidence, GainPolicy
from zoo.models.numerics.blocks import LARGE_SAMPLE

_STANDARD_ERRORS = 3.5


@dataclass
class ForestPolicy(GainPolicy):
    """The gain rule, under which a round must lower the loss by several standard errors.

    A forest has so many weights that its training loss keeps falling by a standard error in each round, by
    overfitting, long after its predictions have stopped improving. On a very large table any gain is many standard
    errors, so there the bar rises with the root of the rows, and the number of rounds stays bounded.
    """

    state_keys = GainPolicy.state_keys

    def _made_progress(self, evidence: Evidence) -> bool:
        errors = _STANDARD_ERRORS * math.sqrt(max(1.0, evidence.n_rows / LARGE_SAMPLE))
        bar = self.best_loss - (errors * evidence.standard_error if evidence.in_rounds else 0.0)
        return super()._made_progress(evidence) and evidence.total_loss <= bar
