"""Fit and predict for each model through the estimator, a Trainer and the CLI, beside other libraries.

Every model has its defaults, fits on n generated rows and predicts n others, on one thread. A cell is CPU time
and, in brackets, its ratio to that of the peer's model of the same kind; without one, of the peer's soft tree.
The CLI runs in this process, with its files; what a new process adds is in the first table.
"""

import argparse
import io
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from lightning.pytorch import Trainer, seed_everything

from benchmarks.common import cpu_seconds, lightgbm, mlp, peer, print_table
from benchmarks.generated import SILENT, covertype_like
from zoo import cli, estimators
from zoo.cli.lightning import build
from zoo.datamodules import ArrayDataModule, Batches, Rows
from zoo.fitting import MAX_EPOCHS, quiet

# For each preset: our estimator, and the peer's class.
MODELS = {
    "soft_tree": (estimators.SoftTreeClassifier, "SoftDecisionTree"),
    "soft_forest": (estimators.SoftForestClassifier, "SoftDecisionTree"),
    "gal": (estimators.GALClassifier, "GALNetwork"),
    "hme": (estimators.MixtureOfExpertsClassifier, "HierarchicalMixtureOfExperts"),
    "omnivariate": (estimators.OmnivariateTreeClassifier, "OmnivariateDecisionTree"),
    "knn": (estimators.WeightedKNNClassifier, "WeightedKNN"),
}


class Table(NamedTuple):
    X: Any
    y: Any
    new_X: Any
    new_y: Any


class Timing(NamedTuple):
    accuracy: float
    fit: float
    predict: float
    one_row: float


def timing(table: Table, fit: Callable[[], Any], predict: Callable[[Any], Any], repeats: int) -> Timing:
    fit_seconds, labels = cpu_seconds(fit), []
    all_rows = cpu_seconds(lambda: labels.append(predict(table.new_X)), 2)
    one_row = cpu_seconds(partial(predict, table.new_X[:1]), repeats)
    return Timing(float((labels[0] == table.new_y).mean()), fit_seconds, all_rows, one_row)


def through_estimator(estimator: Any, table: Table) -> Timing:
    return timing(table, partial(estimator.fit, table.X, table.y), estimator.predict, repeats=50)


def through_trainer(preset: str, table: Table) -> Timing:
    model, _, callbacks = build(
        ["--config", preset, "--data", "IrisDataModule", "--seed_everything", "false"]
    )

    def predict(rows: Any) -> Any:
        x = model.schema.encoder.transform(rows)
        return model.decode(torch.cat(trainer.predict(model, Batches(Rows(x, x[:, 0]), 4096))))

    with quiet():
        seed_everything(0, verbose=False)
        trainer = Trainer(accelerator="cpu", max_epochs=MAX_EPOCHS, callbacks=callbacks, **SILENT)
        data = ArrayDataModule(table.X, table.y, val_fraction=0, test_fraction=0)
        return timing(table, partial(trainer.fit, model, data), predict, repeats=5)


def through_cli(preset: str, table: Table) -> Timing:
    def zoo(command: str) -> None:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
            code = cli.main(command.split())
        if code:
            raise SystemExit(errors.getvalue())

    def predict(rows: Any) -> Any:
        zoo(f"predict --ckpt_path {preset}/version_0/best.ckpt --data.path {len(rows)}.csv --output out.csv")
        return pd.read_csv("out.csv", usecols=["prediction"])["prediction"].to_numpy()

    data = "--data.path train.csv --data.target y --data.val_fraction 0 --data.test_fraction 0"
    fit = partial(zoo, f"fit --config {preset} {data} --trainer.default_root_dir {preset}")
    return timing(table, fit, predict, repeats=2)


def rows(n_rows: int, presets: list[str]) -> Iterator[list[str]]:
    table = Table(*covertype_like(n_rows), *covertype_like(n_rows, seed=1))
    pd.DataFrame(table.X).add_prefix("x").assign(y=table.y).to_csv("train.csv", index=False)
    for count in (1, n_rows):
        pd.DataFrame(table.new_X[:count]).add_prefix("x").to_csv(f"{count}.csv", index=False)
    peers = {"SoftDecisionTree": through_estimator(peer("SoftDecisionTree", random_state=0), table)}

    def row(model: str, way: str, own: Timing, kind: str = "SoftDecisionTree") -> list[str]:
        cells = zip((1, 1e3, 1e3), own[1:], peers[kind][1:], strict=True)
        times = [f"{_digits(unit * time)} ({_digits(time / theirs, 2)})" for unit, time, theirs in cells]
        return [model, way, f"{own.accuracy:.3f}", *times]

    for preset in presets:
        estimator, kind = MODELS[preset]
        if kind not in peers:
            peers[kind] = through_estimator(peer(kind, random_state=0), table)
        yield row(preset, "estimator", through_estimator(estimator(random_state=0), table), kind)
        yield row("", "Trainer", through_trainer(preset, table), kind)
        yield row("", "CLI", through_cli(preset, table), kind)
        if preset != "soft_forest":
            yield row("", "peer", peers[kind], kind)
    yield row("LightGBM", "", through_estimator(lightgbm(), table))
    yield row("MLP", "", through_estimator(mlp(), table))


def start_up() -> Iterator[list[str]]:
    def seconds(arguments: str) -> float:
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([sys.executable, *arguments.split()], check=True, capture_output=True)
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    Path("imports.py").write_text("import lightning.pytorch")
    for command in ("zoo --help", "zoo configs", "zoo fit --help"):
        yield [f"`{command}`", f"{seconds(f'-m {command}'):.2f}"]
    yield ["`import lightning.pytorch`", f"{seconds('imports.py'):.2f}"]


def _digits(value: float, count: int = 3) -> str:
    return f"{float(f'{value:.{count}g}'):,g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[500, 10_000])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        print_table(["in a new process", "seconds"], start_up())
    for n_rows in options.rows:
        print()
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            header = [f"{n_rows:,} rows", "through", "accuracy", "fit, s", "predict, ms", "one row, ms"]
            print_table(header, rows(n_rows, options.models))


if __name__ == "__main__":
    main()
