"""Speed and memory on a generated table of covertype's shape, on one thread, beside the peer.

Times are CPU seconds. Memory is the peak of a fresh process beyond its imports (Linux).
"""

import argparse
import multiprocessing
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import neural_trees
import numpy as np
import pandas as pd
from lightning.pytorch import Trainer
from sklearn.preprocessing import scale

from benchmarks.common import cpu_seconds, lightgbm, load, print_table
from benchmarks.generated import LIKE_THE_PEER, ROWS, SILENT, covertype_like
from benchmarks.reading import memory_mb
from zoo import SoftDecisionTree, estimators
from zoo.datamodules import ArrayDataModule, TableDataModule
from zoo.fitting import fit_quietly, quiet

BATCH, EPOCHS = 4096, 5
DEFAULT_FITS = "GAL", "SoftTree", "MixtureOfExperts", "SoftForest", "LightGBM"


def fixed_tree(depth: int, epochs: int, **options: Any) -> estimators.SoftTreeClassifier:
    return estimators.SoftTreeClassifier(
        depth=depth, max_epochs=epochs, batch_size=BATCH, grow=False, prune=False, random_state=0, **options
    )


def in_turn(*calls: Callable[[], Any], repeats: int) -> list[float]:
    """Each call's least time. They take turns, so that a busy spell slows all alike."""
    return [*np.min([[cpu_seconds(call) for call in calls] for _ in range(repeats)], 0)]


def small(options: Any) -> Iterator[list[str]]:
    """The peer's own depth 5, batch 64 and 40 epochs, with ours in a Trainer."""

    def fit(X: Any, y: Any) -> None:
        data = ArrayDataModule(X, y, batch_size=64, val_fraction=0, test_fraction=0)
        with quiet():
            trainer = Trainer(accelerator="cpu", max_epochs=40, **SILENT)
            trainer.fit(SoftDecisionTree(depth=5, **LIKE_THE_PEER), data)

    yield ["set", "seconds", "peer seconds", "times as fast"]
    for name in ("digits", "satimage"):
        X, y = load(name)
        theirs = partial(neural_trees.SoftDecisionTree().fit, scale(X), y)
        ours, peer = in_turn(partial(fit, X, y), theirs, repeats=options.repeats)
        yield [name, f"{ours:.2f}", f"{peer:.2f}", f"{peer / ours:.1f}"]


def speed(options: Any) -> Iterator[list[str]]:
    """Five epochs at batch 4096. Our times include the preprocessing; the peer needs none on this table."""
    X, y = covertype_like(options.rows)
    ours, alike = fixed_tree(6, EPOCHS), fixed_tree(6, EPOCHS, **LIKE_THE_PEER)
    peer = neural_trees.SoftDecisionTree(depth=6, max_epochs=EPOCHS, batch_size=BATCH)

    def compare(ways: dict[str, Any], rival: Any, n_rows: int) -> Iterator[list[str]]:
        *own, theirs = in_turn(*ways.values(), rival, repeats=options.repeats)
        for what, seconds in zip(ways, own, strict=True):
            yield [what, f"{n_rows / seconds:,.0f}", f"{n_rows / theirs:,.0f}", f"{theirs / seconds:.1f}"]

    yield ["depth 6", "rows a second", "peer", "times as fast"]
    fits = {"fit": partial(ours.fit, X, y), "fit, with the peer's objective": partial(alike.fit, X, y)}
    yield from compare(fits, partial(peer.fit, X, y), EPOCHS * len(X))
    predictions = {
        "predict: the module": partial(ours.module_.predict, X),
        "predict: the estimator, float32 rows": partial(ours.predict, X),
        "predict: the estimator, float64 rows": partial(ours.predict, X.astype(np.float64)),
    }
    yield from compare(predictions, partial(peer.predict, X), len(X))


def sizes(options: Any) -> Iterator[list[str]]:
    """One epoch, preprocessing included, then a prediction for every row."""
    yield ["rows", "leaves", "fit seconds", "predict seconds", *_MEMORY]
    rows = options.rows
    for n_rows, depth in ((rows // 4, 6), (rows, 6), (4 * rows, 6), (rows, 4), (rows, 8), (rows, 10)):
        fit, predict, memory, _, _ = _in_fresh_process(_measure, fixed_tree(depth, 1), n_rows, n_rows)
        yield [f"{n_rows:,}", f"{2**depth:,}", f"{fit:.1f}", f"{predict:.2f}", *memory]


def defaults(options: Any) -> Iterator[list[str]]:
    """Each model with no option set, scored on 20,000 other rows."""
    yield ["model", "accuracy", "size", "fit seconds", *_MEMORY]
    for name in options.models:
        model = lightgbm() if name == "LightGBM" else getattr(estimators, f"{name}Classifier")(random_state=0)
        fit, _, memory, accuracy, size = _in_fresh_process(_measure, model, options.rows, 20_000)
        yield [name, f"{accuracy:.3f}", size, f"{fit:.0f}", *memory]


def parquet(options: Any) -> Iterator[list[str]]:
    """One epoch at depth 6 from a Parquet file. Mapped pages, which the system may drop, are not counted."""
    yield ["rows", "table MB", "memory_cap_mb", "seconds", "peak MB"]
    with tempfile.TemporaryDirectory() as folder:
        path, (X, y) = Path(folder, "table.parquet"), covertype_like(4 * options.rows)
        pd.DataFrame(X, copy=False).add_prefix("x").assign(target=y).to_parquet(path)
        for cap in (1024, 16):
            seconds, peak = _in_fresh_process(_measure_file, path, cap)
            yield [f"{len(X):,}", f"{X.nbytes / 2**20:.0f}", str(cap), f"{seconds:.1f}", f"{peak:.0f}"]


_MEMORY = "fit's peak MB", "times the table"


def _measure(model: Any, n_rows: int, n_predicted: int) -> tuple[float, float, list[str], float, str]:
    """The peak is what the fit adds to the caller's array."""
    X, y = covertype_like(n_rows)
    before, fit = memory_mb("VmRSS"), cpu_seconds(partial(model.fit, X, y))
    peak = memory_mb("VmHWM") - before
    memory = [f"{peak:.0f}", f"{peak * 2**20 / X.nbytes:.1f}"]
    X, y = covertype_like(n_predicted, seed=1)
    size = f"{model.size_} {model.size_unit}" if hasattr(model, "size_") else ""
    predicted: list[Any] = []
    predict = cpu_seconds(lambda: predicted.append(model.predict(X)))
    return fit, predict, memory, float((predicted[0] == y).mean()), size


def _measure_file(path: Path, cap: int) -> tuple[float, float]:
    readings = [memory_mb("RssAnon")]

    def watch() -> None:
        while True:
            readings.append(memory_mb("RssAnon"))
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    data = TableDataModule(path, "target", memory_cap_mb=cap, batch_size=BATCH)
    seconds = cpu_seconds(lambda: fit_quietly(SoftDecisionTree(depth=6), data, seed=0, max_epochs=1))
    return seconds, max(readings) - readings[0]


def _in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def main() -> None:
    parts = {part.__name__: part for part in (small, speed, sizes, defaults, parquet)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=[*parts])
    parser.add_argument(
        "--repeats", type=int, default=1, help="for `small` and `speed`; the least time counts"
    )
    parser.add_argument("--rows", type=int, default=ROWS)
    parser.add_argument(
        "--models", nargs="+", choices=DEFAULT_FITS, default=DEFAULT_FITS, help="for `defaults`"
    )
    options = parser.parse_args()
    for name in options.parts:
        print(f"\n{parts[name].__doc__}\n")
        table = parts[name](options)
        print_table(next(table), table)


if __name__ == "__main__":
    main()
