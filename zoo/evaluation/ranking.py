"""Several models' scores on the same folds, best first, each tested against the best."""

import math
from collections.abc import Mapping

from scipy.stats import studentized_range

from zoo.evaluation.cross_validation import Scores
from zoo.evaluation.significance import t_test_of_scores


def rank(
    scores: Mapping[str, Scores], n_folds: int, by: str = "score", is_loss: bool = False
) -> dict[str, float | None]:
    """The models' names, best first, each with the p-value of its gap to the best. The best has None.

    The best was chosen on these scores, so its lead is biased upwards. As in the Games-Howell test, the
    corrected t is therefore looked up in the distribution of the range of this many means. For two models, that
    is the t distribution.
    """
    best, *others = sorted(scores, key=lambda name: scores[name].mean(by) * (1 if is_loss else -1))
    p_values: dict[str, float | None] = {best: None}
    step = 0.0 if is_loss else scores[best].step
    for name in others:
        t = t_test_of_scores(scores[best][by], scores[name][by], n_folds, step=step).statistic
        degrees = len(scores[best].records) - 1
        p_values[name] = float(studentized_range.sf(abs(t) * math.sqrt(2), len(scores), degrees))
    return p_values
