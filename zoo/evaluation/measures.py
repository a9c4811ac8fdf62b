"""Numbers that a study reads off a fitted estimator, beyond its score and size."""

from time import process_time
from timeit import repeat
from typing import Any

from zoo.datamodules.tables import Raw
from zoo.evaluation.protocol import Measure, Record


def tree_nodes(estimator: Any, train: Raw, test: Raw) -> Record:
    """Splits and leaves together."""
    return {"nodes": 2 * estimator.size_ - 1}


def hard_export(estimator: Any, train: Raw, test: Raw) -> Record:
    """How often the hard tree agrees with the soft one on the test rows, and how much faster it predicts them."""
    hard = estimator.to_hard_tree(test)
    return {"agreement": hard.agreement, "speedup": _seconds(estimator, test) / _seconds(hard, test)}


def _seconds(model: Any, rows: Raw) -> float:
    return min(repeat(lambda: model.predict(rows), timer=process_time, repeat=3, number=50))


MEASURES: dict[str, Measure] = {"tree_nodes": tree_nodes, "hard_export": hard_export}
