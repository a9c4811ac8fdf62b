"""The threshold and the intervals of a run: their options, their place in its checkpoints, and what is said of them."""

from argparse import SUPPRESS
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningArgumentParser

from zoo.checkpoints.writing import replace_schema
from zoo.datamodules import DataReport, TabularDataModule
from zoo.decisions import Decisions, can_have_intervals, interval_scores
from zoo.decisions.steps import THRESHOLD_OPTIONS
from zoo.models.base import TabularModule, schema_of
from zoo.models.scoring.metrics import Predictions
from zoo.models.scoring.scoreboard import own_weights

_OPTIONS: dict[str, tuple[Any, str]] = {
    "threshold": (
        float | str | None,
        "For two classes: a probability, or f1, balanced_accuracy, accuracy, recall=0.9 or precision=0.5, "
        "to choose one on held-out rows.",
    ),
    "costs": (
        dict[Any, float] | None,
        'In place of --threshold, the cost of getting a row wrong, by its true label: "{fraud: 20, fine: 1}".',
    ),
    "positive": (
        str | int | float | bool | None,
        "The label that the threshold looks for. By default the rare one.",
    ),
}
_REPORTED_COVERAGE = 0.9


def add_threshold_options(parser: LightningArgumentParser, shown: bool) -> None:
    """Every verb that reads a run's config.yaml must know them."""
    for name in THRESHOLD_OPTIONS:
        kind, text = _OPTIONS[name]
        parser.add_argument(f"--{name}", type=kind, help=text if shown else SUPPRESS)


def decisions_of(config: Any, model: LightningModule, data: Any) -> Decisions | None:
    """The steps that are to follow this fit, checked before it starts. A regression gets intervals wherever it can."""
    decisions = Decisions(*(config[name] for name in THRESHOLD_OPTIONS))
    if isinstance(model, TabularModule) and isinstance(data, TabularDataModule):
        model.plan_data(data)
        decisions.intervals = can_have_intervals(model, data)
        decisions.check(model, data)
    elif decisions.rule:
        raise ValueError("A threshold needs one of growzoo's models, on one of zoo.datamodules.")
    return decisions if decisions.rule or decisions.intervals else None


def decide(decisions: Decisions, model: TabularModule, data: TabularDataModule, files: list[Path]) -> None:
    """Gives the model its threshold or its intervals, and adds them to the checkpoints in `files`."""
    try:
        decisions.apply(model, data)
    except ValueError as error:
        again = f" The model is kept: zoo fit --ckpt_path {files[-1]} --threshold ..." if files else ""
        raise ValueError(f"{error}{again if decisions.rule else ''}") from error
    for path in files:
        replace_schema(path, schema_of(model))


def decision_lines(model: LightningModule, data: Any, split: str) -> list[str]:
    """The threshold, or how the intervals fare on the test rows."""
    if not isinstance(model, TabularModule) or model.schema is None:
        return []
    target = model.schema.target
    if record := target.threshold_record():
        return ["Threshold: {positive!r} is predicted from a probability of {threshold:.4g}".format(**record)]
    if not (model.schema.intervals and split == "test" and isinstance(data, TabularDataModule)):
        return []
    raw, truth = data.raw("test")
    values = model.schema.encoder.values(raw, DataReport())
    outputs = model.continued(model.outputs_for(data.test_rows.x), values)
    rows = Predictions.of_labels(target, truth, target.predict(outputs), own_weights(data, "test"))
    scores = interval_scores(model, values, outputs, rows, [_REPORTED_COVERAGE])
    return [
        f"{coverage:.0%} intervals cover {covered:.1%} of these rows, and are {width:.4g} wide on average"
        for coverage, (covered, width) in scores.items()
    ]
