"""The measures that models can be ranked by, beyond those that every fold records."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.metrics import (
    average_precision_score,
    mean_absolute_error,
    mean_pinball_loss,
    mean_tweedie_deviance,
    roc_auc_score,
)

from zoo.datamodules import Target, Task
from zoo.decisions import is_imbalanced
from zoo.evaluation.cross_validation import Measure, Record, Table
from zoo.options import one_of

_LEAST_PROBABILITY = 1e-15
_LEAST_SHARE = 1e-6  # of the mean target


def auroc(estimator: Any, test: Table) -> Record:
    """The mean over classes, each against the rest. Nothing where the test rows are all of one class."""
    areas = _by_class(roc_auc_score, estimator, test)
    return {"auroc": float(np.mean([*areas.values()]))} if areas else {}


def average_precision(estimator: Any, test: Table, rare: Any = None) -> Record:
    """That of the class `rare`, or the mean over classes. Nothing where the test rows are all of one class."""
    areas = _by_class(average_precision_score, estimator, test)
    counted = [area for label, area in areas.items() if rare in (None, label)]
    return {"average_precision": float(np.mean(counted))} if counted else {}


def log_loss(estimator: Any, test: Table) -> Record:
    """Nothing for a model without probabilities."""
    if not hasattr(estimator, "predict_proba"):
        return {}
    of_truth = (estimator.predict_proba(test.rows) * (test.targets[:, None] == estimator.classes_)).sum(1)
    return {"log_loss": float(np.average(-np.log(of_truth.clip(_LEAST_PROBABILITY)), weights=test.weights))}


def mae(estimator: Any, test: Table) -> Record:
    return {
        "mae": mean_absolute_error(test.targets, estimator.predict(test.rows), sample_weight=test.weights)
    }


def pinball(estimator: Any, test: Table, level: float = 0.5) -> Record:
    """For the quantile `level`."""
    predicted = estimator.predict(test.rows)
    return {"pinball": mean_pinball_loss(test.targets, predicted, sample_weight=test.weights, alpha=level)}


def deviance(estimator: Any, test: Table, level: float = 1.0) -> Record:
    """Tweedie's, of the power `level`. It is infinite at 0, so a prediction counts as at least a little more."""
    predicted = np.maximum(estimator.predict(test.rows), _LEAST_SHARE * (test.targets.mean() or 1.0))
    return {
        "deviance": mean_tweedie_deviance(test.targets, predicted, sample_weight=test.weights, power=level)
    }


class Metric(NamedTuple):
    """`key` is its name in a fold's record. Without a `measure`, every fold records it.

    One that takes a level, as in "pinball=0.9", has the `levels` that it allows. It is least at the `quantile`, or
    without one at the mean.
    """

    key: str
    label: str
    task: Task
    measure: Measure | None = None
    is_loss: bool = False
    quantile: float | None = None
    levels: Callable[[float], bool] | None = None


METRICS = {
    "accuracy": Metric("score", "accuracy", "classification"),
    "balanced_accuracy": Metric("balanced_accuracy", "balanced accuracy", "classification"),
    "auroc": Metric("auroc", "AUROC", "classification", auroc),
    "average_precision": Metric(
        "average_precision", "average precision", "classification", average_precision
    ),
    "log_loss": Metric("log_loss", "log loss", "classification", log_loss, is_loss=True),
    "r2": Metric("score", "R²", "regression"),
    "rmse": Metric("rmse", "RMSE", "regression", is_loss=True),
    "mae": Metric("mae", "MAE", "regression", mae, is_loss=True, quantile=0.5),
    "pinball": Metric(
        "pinball", "pinball loss", "regression", pinball, True, 0.5, lambda level: 0 < level < 1
    ),
    "deviance": Metric(
        "deviance", "deviance", "regression", deviance, True, None, lambda level: 1 <= level < 2
    ),
}


def metrics_for(target: Target, table: Table, asked: str | None = None) -> dict[str, Metric]:
    """By name, the usual ones for a table whose classes are numbered, and the one that is `asked` for."""
    known = {name: each for name, each in METRICS.items() if each.task == target.task}
    if target.n_outputs == 2:
        rare = target.positive_of(torch.tensor(table.targets).bincount(minlength=2))
        known["average_precision"] = known["average_precision"]._replace(
            measure=partial(average_precision, rare=rare)
        )
    names = ["accuracy"] if target.classes else ["r2", "rmse"]
    if target.classes and is_imbalanced(table.targets, table.weights):
        names += ["balanced_accuracy", "auroc"]
    metrics = {name: known[name] for name in names}
    if asked is not None:
        name, equals, level = asked.partition("=")
        metric = known[one_of(f"The metric for {target.task}", name, known)]
        if name == "deviance" and table.targets.min() < 0:
            raise ValueError(f"The deviance needs a target that is never negative, and {target.name!r} is.")
        metrics[asked] = _at_level(metric, level) if equals else metric
    return metrics


def _at_level(metric: Metric, text: str) -> Metric:
    level = float(text) if text.replace(".", "", 1).isdecimal() else -1.0
    if not (metric.measure and metric.levels and metric.levels(level)):
        raise ValueError(
            f"The {metric.label} has no level {text!r}. Only pinball has one, between 0 and 1, "
            "and deviance, from 1 to under 2."
        )
    measure: Callable[..., Record] = metric.measure
    return metric._replace(measure=partial(measure, level=level), quantile=metric.quantile and level)


def _by_class(score: Callable[..., float], estimator: Any, test: Table) -> dict[Any, float]:
    counted = slice(None) if test.weights is None else test.weights > 0
    return {
        label: score(is_class, column, sample_weight=test.weights)
        for label, column in zip(estimator.classes_, _confidence(estimator, test).T, strict=True)
        if len(np.unique((is_class := test.targets == label)[counted])) == 2
    }


def _confidence(estimator: Any, test: Table) -> NDArray[Any]:
    """(rows, classes), from the finest answer that the estimator gives."""
    if hasattr(estimator, "predict_proba"):
        return np.asarray(estimator.predict_proba(test.rows))
    if hasattr(estimator, "decision_function"):
        margins = np.asarray(estimator.decision_function(test.rows))
        return margins if margins.ndim == 2 else np.column_stack([-margins, margins])
    return np.asarray(estimator.predict(test.rows)[:, None] == estimator.classes_)
