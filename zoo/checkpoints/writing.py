"""The checkpoints that are written outside a Trainer."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import lightning

from zoo.callbacks.checkpointing.saving import write_checkpoint
from zoo.callbacks.migrations import CHECKPOINT_KEY
from zoo.callbacks.records.history import Change
from zoo.checkpoints.reading import ESTIMATOR_KEY, FINDINGS_KEY, Checkpoint
from zoo.datamodules import Schema
from zoo.models.base import TabularModule
from zoo.output import whole_file


def save_model(
    model: TabularModule,
    path: str | os.PathLike[str],
    history: Sequence[Change],
    parameters: dict[str, Any],
    findings: dict[str, Any],
) -> None:
    """Writes a model that has left its Trainer: enough to predict, show and export, but not to resume."""
    contents = {
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": model.state_dict(),
        "hyper_parameters": dict(model.hparams),
        "callbacks": {"estimator": {"history": [*map(asdict, history)]}},
        ESTIMATOR_KEY: {name: value for name, value in parameters.items() if _is_data(value)},
        FINDINGS_KEY: findings,
    }
    model.on_save_checkpoint(contents)
    _write(contents, path)


def replace_schema(path: Path, schema: Schema) -> None:
    """Rewrites a checkpoint, whole or not at all, with a schema that has since got a threshold or intervals."""
    contents = Checkpoint(path).contents
    contents[CHECKPOINT_KEY]["schema"] = schema.to_dict()
    _write(contents, path)


def _write(contents: dict[str, Any], path: str | os.PathLike[str]) -> None:
    with whole_file(path) as file:
        write_checkpoint(contents, file)


def _is_data(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return all(map(_is_data, value.items() if isinstance(value, dict) else value))
    return type(value) in (str, int, float, bool, type(None))
