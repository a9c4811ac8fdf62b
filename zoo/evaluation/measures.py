"""The scores that models can be ranked by, as measures of a fitted estimator on a fold."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from zoo.callbacks.options import one_of
from zoo.datamodules import Target
from zoo.evaluation.cross_validation import RECORDED, Record, Table, predictions_of
from zoo.models.scoring.metrics import METRICS, Metric, is_imbalanced

_RANKING = {
    "classification": ("accuracy", "balanced_accuracy", "auroc", "average_precision", "log_loss"),
    "regression": ("r2", "rmse", "mae", "pinball", "deviance"),
}


def record_key(metric: Metric) -> str:
    """Where a fold's record keeps this score."""
    return RECORDED.get(metric.name, metric.name)


def measure(metrics: Sequence[Metric], estimator: Any, test: Table, positive: Any = None) -> Record:
    """Those of `metrics` that a fold does not record anyway, and that its rows define. `positive` is a label."""
    if not (wanted := [each for each in metrics if each.name not in RECORDED]):
        return {}
    rows = predictions_of(estimator, test, estimator.predict(test.rows), ranked=True, positive=positive)
    return {each.name: value for each in wanted if not math.isnan(value := each(rows))}


def auroc(estimator: Any, test: Table) -> Record:
    """The mean over classes, each against the rest. Nothing where the test rows are all of one class."""
    return measure([METRICS["auroc"]], estimator, test)


def usual_metrics(target: Target, table: Table) -> list[Metric]:
    """The scores that `zoo compare` shows unasked. The table's classes must be numbered."""
    names = ["accuracy"] if target.classes else ["r2", "rmse"]
    if target.classes and is_imbalanced(table.targets, table.weights):
        names += ["balanced_accuracy", "auroc"]
    return [METRICS[name] for name in names]


def named_metric(text: str, target: Target, table: Table) -> Metric:
    """From a name, or a name and a level, as in "pinball=0.9"."""
    name, equals, written = text.partition("=")
    metric = METRICS[one_of(f"The metric for {target.task}", name, _RANKING[target.task])]
    if name == "deviance" and table.targets.min() < 0:
        raise ValueError(f"The deviance needs a target that is never negative, and {target.name!r} is.")
    if not equals:
        return metric
    level = float(written) if written.replace(".", "", 1).isdecimal() else -1.0
    if not {"pinball": 0 < level < 1, "deviance": 1 <= level < 2}.get(name):
        raise ValueError(
            f"The {metric.label} has no level {written!r}. Only pinball has one, between 0 and 1, "
            "and deviance, from 1 to under 2."
        )
    return replace(metric, level=level)
