"""Numbers to read off a fitted estimator, beyond its score and size."""

import pickle
from time import process_time
from timeit import repeat
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from zoo.datamodules import Raw
from zoo.evaluation.protocol import Measure, Record, Table, last_step


def tree_nodes(estimator: Any, test: Table) -> Record:
    """Splits and leaves together."""
    return {"nodes": 2 * estimator.size_ - 1}


def hard_export(estimator: Any, test: Table) -> Record:
    """How often the hard tree agrees with the soft one on the test rows, and how much faster it predicts them."""
    hard = estimator.to_hard_tree(test.rows)
    return {
        "agreement": hard.agreement,
        "speedup": _seconds(estimator, test.rows) / _seconds(hard, test.rows),
    }


def auroc(estimator: Any, test: Table) -> Record:
    """The mean over classes, each against the rest. Nothing for a model that gives no probabilities."""
    if not hasattr(estimator, "predict_proba"):
        return {}
    counted = slice(None) if test.weights is None else test.weights > 0
    areas = [
        roc_auc_score(is_class, probability, sample_weight=test.weights)
        for label, probability in zip(estimator.classes_, estimator.predict_proba(test.rows).T, strict=True)
        if len(np.unique((is_class := test.targets == label)[counted])) == 2
    ]
    return {"auroc": float(np.mean(areas))} if areas else {}


def kilobytes(estimator: Any) -> Record:
    """Stands in for the size of a model that counts no parts of its own."""
    model = last_step(estimator)
    return {} if hasattr(model, "size_") else {"size": len(pickle.dumps(model)) / 1000}


def _seconds(model: Any, rows: Raw) -> float:
    return min(repeat(lambda: model.predict(rows), timer=process_time, repeat=3, number=50))


MEASURES: dict[str, Measure] = {"auroc": auroc, "tree_nodes": tree_nodes, "hard_export": hard_export}
