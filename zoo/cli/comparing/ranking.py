"""The scores that `zoo compare` measures on each fold, and the ranking that it prints and saves."""

import pickle
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from sklearn.dummy import DummyClassifier, DummyRegressor

from zoo.cli.comparing.results import format_p, markdown_table, print_table, write_results
from zoo.cli.terminal import say
from zoo.datamodules import Target
from zoo.evaluation.cross_validation import Record, Scores, Table, cross_validate, last_step
from zoo.evaluation.folds import Fold
from zoo.evaluation.measures import measure, named_metric, record_key, usual_metrics
from zoo.evaluation.significance import rank
from zoo.models.scoring.metrics import Metric

_CAPTION = """Mean ± sd over the folds, ranked by {}. p is that of the corrected paired t test against the best, \
allowing for the choice of the best among {} models."""


class Ranking:
    """Ranks models by `metric`, or else by a usual one, beside a baseline that predicts a constant.

    Attributes:
        title: Says what the table is.
        measure: What `cross_validate` must record of each fit.
    """

    def __init__(self, target: Target, table: Table, folds: list[Fold], metric: str | None) -> None:
        what = f"{target.n_outputs} classes" if target.classes else "regression"
        self.title = f"{len(table.targets):,} rows, target {target.name!r} ({what}), {len(folds)} folds."
        self._target = target
        self._n_folds = len(folds) // len({fold.seed for fold in folds})  # few groups give fewer than asked
        asked = named_metric(metric, target, table) if metric else None
        metrics = {record_key(each): each for each in (*usual_metrics(target, table), asked) if each}
        self.measure = partial(_size_and_scores, [*metrics.values()], target.positive_class)

        # The constant that is best under the metric: this quantile or, with None, the mean.
        quantile = {"mae": 0.5, "pinball": asked.level}.get(asked.name) if asked else None
        self._constant = "base rate" if target.classes else f"{quantile:g} quantile" if quantile else "mean"
        of_numbers = DummyRegressor(strategy="quantile" if quantile else "mean", quantile=quantile)
        dummy, y = DummyClassifier() if target.classes else of_numbers, table.targets
        (self._baseline,) = cross_validate(
            {"": dummy}, y[:, None], y, folds=folds, sample_weight=table.weights, measure=self.measure
        ).values()
        if asked and record_key(asked) not in self._baseline:
            raise ValueError(f"A fold has only one class, so it has no {asked.label}. Try fewer --folds.")
        self._metrics = {key: each for key, each in metrics.items() if key in self._baseline}
        self._by = record_key(asked) if asked else [*self._metrics][-1 if target.classes else 0]

    def report(self, models: Mapping[str, Any], scores: dict[str, Scores], output: Path | None) -> None:
        """Prints the table, and saves it to `output`."""
        metrics, by, details = self._metrics, self._by, []
        rows = [["model", *(each.label for each in metrics.values()), "size", "fit (s)", "p"]]
        for name, p_value in rank(scores, self._n_folds, by, metrics[by].is_loss).items():
            own, unit = scores[name], getattr(models[name], "size_unit", "kB")
            cells = [own.format(key) if key == by else self._mean(own, key) for key in metrics]
            costs = [f"{own.mean('size'):,.1f} {unit}", f"{own.mean('fit_seconds'):.3f}"]
            rows.append([name, *cells, *costs, "best" if p_value is None else format_p(p_value)])
            summary = {"name": name, "mean": own.mean(), "sd": own.sd(), "size_unit": unit}
            details.append(summary | {"p_value": p_value, "folds": own.records})
        alone = ", ".join(f"{each.label} {self._mean(self._baseline, key)}" for key, each in metrics.items())
        baseline = f"The {self._constant} alone scores: {alone}."
        caption = _CAPTION.format(metrics[by].label, len(models))
        print_table(*rows)
        say(baseline, caption)
        if output:
            means = {key: self._baseline.mean(key) for key in metrics}
            saved = {"target": self._target.name, "task": self._target.task, "ranked_by": by}
            blocks = [self.title, "", markdown_table(*rows), baseline, "", caption]
            write_results(output, blocks, saved | {"models": details, "base_rate": means})

    def _mean(self, scores: Scores, key: str) -> str:
        return format(scores.mean(key), ",.5g" if self._metrics[key].in_units else ".3f")


def _size_and_scores(metrics: list[Metric], positive: Any, model: Any, test: Table) -> Record:
    """Another library's model has no `size_`, so its size is that of its pickle, in kB."""
    last = last_step(model)
    record = {} if hasattr(last, "size_") else {"size": len(pickle.dumps(last)) / 1000}
    return record | measure(metrics, model, test, positive)
