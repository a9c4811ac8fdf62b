"""Small pictures for the report: a column's effect, and how the answers fit the held-out rows."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import TightLayoutEngine
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from zoo.datamodules import Target, sampled
from zoo.datamodules.encoding.columns import NumberColumn
from zoo.inspection.explanations.effects import Effect
from zoo.inspection.plots.charts import name_axis
from zoo.inspection.plots.style import FAINT, LINE, class_colour, label, styled
from zoo.inspection.scorecard import Bins, binned
from zoo.models.scoring.metrics import Outcomes, Predictions

_MOST_POINTS, _LARGEST_POINT = 1500, 400
_STEPS = [1, 2, 5, 10]
_BLUE, _ORANGE = class_colour(0), class_colour(1)


def effects(shown: list[Effect]) -> dict[str, Figure]:
    """Each picture under its description. All have the same axis for the answers, so that slopes compare."""
    if not shown:
        return {}
    answers = np.concatenate([each.answers for each in shown])
    margin = np.ptp(answers) / 20 or 0.01
    limits = 0 if shown[0].is_probability else answers.min() - margin, answers.max() + margin
    return {f"{each.column.name}: {each}": _effect(each, limits) for each in shown}


def of_classes(target: Target, groups: Bins, rows: Predictions) -> dict[str, Figure]:
    assert target.classes
    at = rows.positive
    subject = "the likeliest class" if at is None else str(target.classes[at])
    figures = {"Observed against predicted probability": _calibration(groups, subject)}
    if at is not None and (curve := rows.outcomes(at)).found[-1]:
        figures["Precision against recall"] = _precision_and_recall(curve, subject)
    return figures


def of_numbers(name: str, rows: Predictions) -> dict[str, Figure]:
    return {
        "Actual against predicted": _actual(rows, name),
        "Residuals against predicted": _residuals(rows, name),
    }


@styled
def _effect(shown: Effect, limits: tuple[float, float]) -> Figure:
    figure, axes = _panel(2.5)
    if isinstance(shown.column, NumberColumn) and shown.is_curve:
        axes.plot(shown.values, shown.answers, ".-", color=_BLUE, clip_on=False)
        if shown.column.flag_missing:
            axes.axhline(shown.answers[-1], color=_ORANGE, linestyle="--", label="missing")
            axes.legend()
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=shown.column.whole, steps=_STEPS))
        name_axis(axes.xaxis, shown.column)
        axes.set(xlabel="", ylabel=label(shown.subject, 22), ylim=limits)
    else:
        order = shown.answers.argsort()
        axes.plot(shown.answers[order], range(len(order)), "o", color=_BLUE, clip_on=False)
        axes.set_yticks(range(len(order)), [label(shown.label(at), 20) for at in order])
        axes.set(xlabel=label(shown.subject, 22), xlim=limits, ylim=(-0.5, len(order) - 0.5))
    axes.set_title(label(shown.column.name, 28), size=9, weight="bold")
    answers = axes.yaxis if shown.is_curve else axes.xaxis
    answers.set_major_locator(MaxNLocator(4, steps=_STEPS))
    if shown.is_probability:
        answers.set_major_formatter(_percent)
    return figure


@styled
def _calibration(groups: Bins, subject: str) -> Figure:
    """The bars are Wilson's 95% intervals."""
    figure, axes = _panel()
    share, extra = groups.observed, 1.96**2 / groups.counts
    middle = (share + extra / 2) / (1 + extra)
    half_width = np.sqrt(extra * share * (1 - share) + extra**2 / 4) / (1 + extra)
    axes.vlines(groups.predicted, middle - half_width, middle + half_width, color=_BLUE, alpha=0.35)
    axes.plot(groups.predicted, share, "o-", color=_BLUE, markersize=4)
    _diagonal(axes, groups.predicted)
    axes.set(xlabel=f"predicted probability of {label(subject, 20)}", ylabel="share that came true")
    return _in_percent(figure, axes)


@styled
def _precision_and_recall(curve: Outcomes, subject: str) -> Figure:
    figure, axes = _panel()
    cuts = np.unique(np.linspace(1, len(curve.found) - 1, _MOST_POINTS).astype(int))
    recall, precision = curve.recall[cuts], curve.precision[cuts]
    axes.step([0, *recall], [precision[0], *precision], color=_BLUE, label="model", clip_on=False)
    axes.axhline(precision[-1], color=FAINT, linestyle="--", linewidth=0.8, label="baseline")
    axes.set(xlabel=f"recall of {label(subject, 20)}", ylabel="precision", xlim=(0, 1), ylim=(0, 1))
    axes.legend()
    return _in_percent(figure, axes)


@styled
def _actual(rows: Predictions, name: str) -> Figure:
    figure, axes = _cloud(rows, rows.truth, name)
    _diagonal(axes, rows.predicted)
    axes.set(ylabel="actual")
    return figure


@styled
def _residuals(rows: Predictions, name: str) -> Figure:
    figure, axes = _cloud(rows, rows.errors, name)
    axes.axhline(0, color=FAINT, linestyle="--", linewidth=0.8)
    centers, means, _ = binned(rows.predicted, rows.errors, rows.weight)
    axes.plot(centers, means, ".-", color=_ORANGE, label="mean in each tenth")
    axes.set(ylabel="actual less predicted")
    axes.legend()
    return figure


def _panel(height: float = 3.0) -> tuple[Figure, Axes]:
    figure = Figure((3.5, height), layout=TightLayoutEngine(pad=0.4))
    axes = figure.subplots()
    axes.grid(axis="y", color=LINE, linewidth=0.4)
    axes.set_axisbelow(True)
    return figure, axes


def _cloud(rows: Predictions, y: NDArray[Any], name: str) -> tuple[Figure, Axes]:
    figure, axes = _panel()
    shown, draws = np.unique(sampled(len(y), _MOST_POINTS, rows.weight), return_counts=True)
    areas = np.minimum(8 * draws / draws.mean(), _LARGEST_POINT)
    axes.scatter(rows.predicted[shown], y[shown], s=areas, color=_BLUE, alpha=0.4, linewidths=0)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.set(xlabel=f"predicted {label(name, 28)}")
    return figure, axes


def _diagonal(axes: Axes, predicted: NDArray[Any]) -> None:
    axes.axline((predicted.mean(),) * 2, slope=1, color=FAINT, linestyle="--", linewidth=0.8)


def _percent(share: float, _: float) -> str:
    return f"{100 * share:g}%"


def _in_percent(figure: Figure, axes: Axes) -> Figure:
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=_STEPS))
        axis.set_major_formatter(_percent)
    return figure
