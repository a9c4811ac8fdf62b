"""What the verbs say of the data before a run, and of the model after it."""

import shutil
import sys
import textwrap
from collections.abc import Mapping
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer

from zoo.cli.messages import printable
from zoo.datamodules import TabularDataModule
from zoo.models.base import TabularModule

Split = Literal["val", "test"]

_SPLIT_NAMES = {"val": "Validation", "test": "Test"}
_SCORE_NAMES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "auroc": "AUROC",
    "f1": "macro F1",
    "r2": "R²",
    "rmse": "RMSE",
    "loss": "log loss",
}
_UNEVEN = 1.5  # the largest class over the smallest


def say(trainer: Trainer, *lines: str) -> None:
    """Print in the first process only. A terminal gets long lines broken between words."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    for line in lines if trainer.is_global_zero else ():
        print(
            textwrap.fill(printable(line), width, subsequent_indent="  ", break_on_hyphens=False), flush=True
        )


def model_size(model: LightningModule) -> str:
    if isinstance(model, TabularModule):
        singular = "leaf" if model.size_unit == "leaves" else model.size_unit.removesuffix("s")
        return f"{model.size:,} {singular if model.size == 1 else model.size_unit}"
    return f"{sum(each.numel() for each in model.parameters()):,} parameters"


def model_line(model: LightningModule) -> str:
    return f"Model: {type(model).__name__} with {model_size(model)}"


def score_lines(split: Split, scores: Mapping[str, float], data: Any) -> list[str]:
    """As in "Test accuracy 0.972 on 360 rows", and the other scores below it."""
    scores = {name.removeprefix(f"{split}_"): value for name, value in scores.items()}
    if not isinstance(data, TabularDataModule) or not scores.keys() & {"accuracy", "r2"}:
        return [f"{_SPLIT_NAMES[split]} {name} {value:.4g}" for name, value in scores.items()]
    y = (data.test_rows if split == "test" else data.val_rows).y
    hidden = {"loss"} if data.classes is None else set() if uneven(y) else {"balanced_accuracy", "auroc"}
    headline, *others = (
        f"{label} {scores[name]:{'.4g' if name == 'rmse' else '.3f'}}"
        for name, label in _SCORE_NAMES.items()
        if name in scores.keys() - hidden
    )
    return [f"{_SPLIT_NAMES[split]} {headline} on {len(y):,} rows ({', '.join(others)})"]


def uneven(y: torch.Tensor) -> bool:
    counts = y.unique(return_counts=True)[1]
    return len(counts) > 1 and bool(counts.max() > _UNEVEN * counts.min())
