"""Several models' scores on the same folds, best first."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sklearn.base import BaseEstimator

from zoo.evaluation.protocol import Scores
from zoo.evaluation.report import TextTable, format_p
from zoo.evaluation.significance import t_test_of_scores


class Standing(NamedTuple):
    """`p_value` is that of the corrected t test against the best model, which has none."""

    name: str
    scores: Scores
    size_unit: str
    p_value: float | None

    def to_dict(self) -> dict[str, Any]:
        summary = {"name": self.name, "mean": self.scores.mean(), "sd": self.scores.sd()}
        return summary | {"size_unit": self.size_unit, "p_value": self.p_value, "folds": self.scores.records}


def rank(scores: Mapping[str, Scores], models: Mapping[str, BaseEstimator], n_folds: int) -> list[Standing]:
    order = sorted(scores, key=lambda name: -scores[name].mean())
    best = scores[order[0]]

    def p_value(other: Scores) -> float | None:
        return (
            None
            if other is best
            else t_test_of_scores(best["score"], other["score"], n_folds, step=best.step).p_value
        )

    return [
        Standing(name, scores[name], getattr(models[name], "size_unit", "kB"), p_value(scores[name]))
        for name in order
    ]


def ranking_table(ranking: list[Standing], *, balanced: bool) -> TextTable:
    """With `balanced`, it adds the scores that matter where classes are uneven."""
    regression = "rmse" in ranking[0].scores
    extra = {"rmse": "RMSE"} if regression else {}
    extra |= {"balanced_accuracy": "balanced", "auroc": "AUROC"} if balanced else {}
    table = TextTable(
        ["model", "R²" if regression else "accuracy", *extra.values(), "size", "fit (s)", "p"], []
    )
    for name, scores, size_unit, p_value in ranking:
        means = [
            format(scores.mean(key), ",.5g" if regression else ".3f") if key in scores else ""
            for key in extra
        ]
        costs = [f"{scores.mean('size'):,.1f} {size_unit}", f"{scores.mean('fit_seconds'):.3f}"]
        table.rows.append(
            [name, scores.format(), *means, *costs, "best" if p_value is None else format_p(p_value)]
        )
    return table
