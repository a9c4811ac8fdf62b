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
    p_value: float | None

    def to_dict(self) -> dict[str, Any]:
        summary = {"name": self.name, "mean": self.scores.mean(), "sd": self.scores.sd()}
        return summary | {"p_value": self.p_value, "folds": self.scores.records}


def rank(scores: Mapping[str, Scores], n_folds: int) -> list[Standing]:
    (best, top), *others = sorted(scores.items(), key=lambda item: -item[1].mean())
    return [Standing(best, top, None)] + [
        Standing(name, each, t_test_of_scores(top["score"], each["score"], n_folds, step=top.step).p_value)
        for name, each in others
    ]


def ranking_table(
    ranking: list[Standing], models: Mapping[str, BaseEstimator], *, balanced: bool
) -> TextTable:
    """With `balanced`, it adds the scores that matter where classes are uneven."""
    regression = "rmse" in ranking[0].scores
    extra = (
        {"rmse": "RMSE"}
        if regression
        else {"balanced_accuracy": "balanced", "auroc": "AUROC"}
        if balanced
        else {}
    )
    table = TextTable(
        ["model", "R²" if regression else "accuracy", *extra.values(), "size", "fit (s)", "p"], []
    )
    for name, scores, p_value in ranking:
        means = [_short(scores.mean(key), key) if key in scores else "" for key in extra]
        size = f"{scores.mean('size'):,.1f} {models[name].size_unit}" if "size" in scores else ""
        verdict = "best" if p_value is None else format_p(p_value)
        table.rows.append([name, scores.format(), *means, size, f"{scores.mean('fit_seconds'):.3f}", verdict])
    return table


def _short(mean: float, key: str) -> str:
    return f"{mean:,.5g}" if key == "rmse" else f"{mean:.3f}"
