"""Choosing the probability from which one of two classes is predicted."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from zoo.datamodules import TabularDataModule, Target
from zoo.decisions.held_out import HeldOut, shared_schema
from zoo.models.base import TabularModule
from zoo.models.scoring.metrics import Outcomes

Counts = NDArray[np.float64]
Merit = Callable[[Outcomes], Counts]
"""How good each of a series of thresholds is. Only the order counts, so constant factors are left out."""

MEASURES: dict[str, Merit] = {
    "f1": lambda o: 2 * o.found / (2 * o.found + o.missed + o.false_alarms),
    "balanced_accuracy": lambda o: o.recall + o.passed / (o.passed + o.false_alarms),
    "accuracy": lambda o: o.found + o.passed,
}


class ThresholdRule:
    """How to choose the probability from which the positive one of two classes is predicted.

    Args:
        threshold: The probability itself. Or what to make best on held-out rows: "f1", "balanced_accuracy" or
            "accuracy". Or a level to reach on them, as in "recall=0.9" or "precision=0.5".
        costs: In place of `threshold`, the cost of getting a row wrong, by its true label. A class left out costs 1.
        positive: The label to look for. By default the rare one, or the second where neither is rare.

    Example:
        >>> ThresholdRule("recall=0.9").needs_rows, ThresholdRule(0.2).needs_rows
        (True, False)
    """

    def __init__(
        self,
        threshold: float | str | None = None,
        costs: Mapping[Any, float] | None = None,
        positive: Any = None,
    ) -> None:
        if (threshold is None) == (costs is None):
            raise ValueError("Give either a threshold or costs.")
        self.threshold, self.costs, self.positive = threshold, costs, positive
        self.needs_rows = costs is not None or isinstance(threshold, str)
        if costs is not None:
            if not isinstance(costs, Mapping) or not all(
                _is_between(each, 0, math.inf) for each in costs.values()
            ):
                raise ValueError(f"costs must give each label a number above 0, not {costs!r}.")
        elif isinstance(threshold, str):
            _merit_of(threshold)  # refuses a name that it does not know
        elif not _is_between(threshold, 0, 1):
            raise ValueError(f"A threshold must lie between 0 and 1, not {threshold!r}.")

    def check(self, model: TabularModule, data: TabularDataModule) -> None:
        """Raises ValueError for what can be known to fail before training."""
        data.setup()
        target = data.schema.target
        if target.n_outputs != 2:
            what = f"has {target.n_outputs} classes" if target.classes else "is a number"
            raise ValueError(f"A threshold lies between two classes, and {target.name!r} {what}.")
        self._class_costs(target)
        if self.positive is not None:
            target.place_of(self.positive, "to look for")
        if self.needs_rows and not model.has_folds:
            _require_both_classes(data.val_rows.y)

    def apply(self, model: TabularModule, data: TabularDataModule) -> float:
        """Tries a threshold between each two neighbouring probabilities of the held-out rows, and keeps the best."""
        schema = shared_schema(model, data)
        self.check(model, data)
        if self.positive is None:
            # An earlier threshold's class is not kept, so that the same options always give the same class.
            target = replace(schema.target, positive=None).with_base_rate(data.train_rows.y)
            positive = target.positive_class or 0
        else:
            positive = schema.target.place_of(self.positive, "to look for")
        if self.needs_rows:
            rows = HeldOut.of(model, data)
            _require_both_classes(rows.y)
            risk = rows.outputs[:, positive].double().exp().numpy()
            # Rounded, so that rows which differ only by rounding stay on one side in any precision.
            outcomes = Outcomes.sweep(risk.round(6), (rows.y == positive).numpy(), rows.weight)
            best = self._merits(outcomes, schema.target, positive).argmax()
            # The threshold goes halfway between the last probability that it flags and the first that it does not.
            edges = [1 + 1e-6, *outcomes.thresholds[1:], -1e-6]
            threshold = float(edges[best] + edges[best + 1]) / 2
        else:
            threshold = float(self.threshold or 0)
        model.schema = replace(schema, target=replace(schema.target, positive=positive, threshold=threshold))
        return threshold

    def _class_costs(self, target: Target) -> list[float]:
        given = {target.place_of(label, "to give a cost"): cost for label, cost in (self.costs or {}).items()}
        return [given.get(at, 1.0) for at in range(2)]

    def _merits(self, outcomes: Outcomes, target: Target, positive: int) -> Counts:
        if self.costs is not None:
            cost = self._class_costs(target)
            return np.asarray(-cost[positive] * outcomes.missed - cost[1 - positive] * outcomes.false_alarms)
        merits = _merit_of(str(self.threshold))(outcomes)
        if merits.max() < 0:
            most = outcomes.precision.max()
            raise ValueError(
                f"No threshold reaches {self.threshold} on the held-out rows; the most is {most:.3f}."
            )
        return merits


def choose_threshold(
    model: TabularModule,
    data: TabularDataModule,
    threshold: float | str | None = None,
    *,
    costs: Mapping[Any, float] | None = None,
    positive: Any = None,
) -> float:
    """Sets and returns the threshold of a model that was trained on `data`. `ThresholdRule` has the options."""
    return ThresholdRule(threshold, costs, positive).apply(model, data)


def _merit_of(measure: str) -> Merit:
    """For "recall=0.9" the merit is the precision, or -1 where the recall is too low; and the other way round."""
    if measure in MEASURES:
        return MEASURES[measure]
    name, _, text = measure.partition("=")
    level = float(text) if text.replace(".", "", 1).isdecimal() else 0.0
    if name == "recall" and 0 < level <= 1:
        return lambda o: np.where(o.recall >= level, o.precision, -1)
    if name == "precision" and 0 < level <= 1:
        return lambda o: np.where(o.precision >= level, o.recall, -1)
    raise ValueError(
        f"The threshold must be a probability, one of {', '.join(MEASURES)}, or a level such as recall=0.9 or "
        f"precision=0.5, not {measure!r}."
    )


def _require_both_classes(y: Tensor) -> None:
    if len(y.unique()) < 2:
        raise ValueError(
            f"A threshold is chosen on validation rows of both classes, and these {len(y):,} lack one. "
            "Raise val_fraction, or give the threshold as a number."
        )


def _is_between(value: Any, low: float, high: float) -> bool:
    return isinstance(value, int | float | np.number) and bool(low < value < high)
