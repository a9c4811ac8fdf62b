"""Speed and memory on generated tables, most of covertype's shape, beside the peer and LightGBM.

Times are CPU seconds on one thread.
Memory is the peak of a fresh process beyond its imports (Linux).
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
from lightning.pytorch import Callback, LightningModule, Trainer
from sklearn.datasets import make_classification
from sklearn.preprocessing import scale

from benchmarks.common import cpu_seconds, lightgbm, load, print_table
from benchmarks.generated import LIKE_THE_PEER, ROWS, SILENT, covertype_like
from benchmarks.reading import memory_mb
from zoo import GALNetwork, HierarchicalMixtureOfExperts, SoftDecisionTree, SoftForest, estimators
from zoo.callbacks import Pruning, TreeDeepening, UnitInsertion, architecture_callbacks
from zoo.callbacks.probing.sampling import RowSample
from zoo.datamodules import ArrayDataModule, TableDataModule
from zoo.fitting import fit_quietly, quiet

BATCH, EPOCHS = 4096, 5
DEFAULT_FITS = "GAL", "SoftTree", "MixtureOfExperts", "SoftForest", "LightGBM"

_WIDE_ROWS = 2000
_FIXED_SIZES: dict[str, tuple[Callable[[], Any], Callable[[], Callback]]] = {
    "GAL": (partial(GALNetwork, initial_hidden=16), UnitInsertion),
    "SoftTree": (partial(SoftDecisionTree, depth=4), TreeDeepening),
    "MixtureOfExperts": (partial(HierarchicalMixtureOfExperts, depth=1), TreeDeepening),
    "SoftForest": (partial(SoftForest, depth=3), TreeDeepening),
}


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
        fit, _, memory, accuracy, size = _in_fresh_process(_measure, _default(name), options.rows, 20_000)
        yield [name, f"{accuracy:.3f}", size, f"{fit:.0f}", *memory]


def default_tree(options: Any) -> Iterator[list[str]]:
    """100,000 rows of 40 numbers and 5 classes, beside ten epochs of the peer at depth 6 (ten times one)."""
    X, y = make_classification(120_000, 40, n_informative=20, n_classes=5, random_state=0)
    ours, peer = _default("SoftTree"), neural_trees.SoftDecisionTree(depth=6, max_epochs=1)
    fits = (partial(each.fit, X[:100_000], y[:100_000]) for each in (ours, peer))
    own, theirs = in_turn(*fits, repeats=options.repeats)
    yield ["accuracy", "leaves", "seconds", "peer seconds", "times as fast"]
    accuracy = ours.score(X[100_000:], y[100_000:])
    yield [f"{accuracy:.4f}", str(ours.size_), f"{own:.1f}", f"{10 * theirs:.0f}", f"{10 * theirs / own:.1f}"]


class SearchClock(Callback):
    """Times one search for growth and one for removals, on the model as training leaves it."""

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        probe = RowSample(trainer, trainer.train_dataloader, _WIDE_ROWS, 0).probe()
        assert probe
        pruning, growth = architecture_callbacks(trainer)
        calls = partial(growth.propose_growth, probe), partial(pruning.propose_removals, probe, "loss")
        self.seconds = [cpu_seconds(call, repeats=2) for call in calls]


def features(options: Any) -> Iterator[list[str]]:
    """One search and one pricing of removals on 2,000 rows of three classes, at a fixed size, after one epoch."""
    yield ["model", "features", "size", "search, ms", "pruning, ms", "both, ms for 50 features"]
    for name in (name for name in options.models if name in _FIXED_SIZES):
        for width in options.widths:
            X, y = make_classification(_WIDE_ROWS, width, n_informative=10, n_classes=3, random_state=0)
            make, grower = _FIXED_SIZES[name]
            model, clock = make(), SearchClock()
            data = ArrayDataModule(X, y, val_fraction=0, test_fraction=0)
            fit_quietly(model, data, [grower(), Pruning(), clock], seed=0, max_epochs=1, max_steps=20)
            times = (1000 * each for each in (*clock.seconds, sum(clock.seconds) * 50 / width))
            yield [name, f"{width:,}", f"{model.size} {model.size_unit}", *(f"{each:.1f}" for each in times)]


def parquet(options: Any) -> Iterator[list[str]]:
    """One epoch at depth 6 from a Parquet file. Mapped pages, which the system may drop, are not counted."""
    yield ["rows", "table MB", "memory_cap_mb", "seconds", "peak MB"]
    with tempfile.TemporaryDirectory() as folder:
        path, (X, y) = Path(folder, "table.parquet"), covertype_like(4 * options.rows)
        pd.DataFrame(X, copy=False).add_prefix("x").assign(target=y).to_parquet(path)
        for cap in (1024, 16):
            seconds, peak = _in_fresh_process(_measure_file, path, cap)
            yield [f"{len(X):,}", f"{X.nbytes / 2**20:.0f}", str(cap), f"{seconds:.1f}", f"{peak:.0f}"]


def _default(name: str) -> Any:
    return lightgbm() if name == "LightGBM" else getattr(estimators, f"{name}Classifier")(random_state=0)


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
    parts = {part.__name__: part for part in (small, speed, sizes, defaults, default_tree, features, parquet)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=[*parts])
    parser.add_argument(
        "--repeats",
        type=int,
        default=1,
        help="for `small`, `speed` and `default_tree`; the least time counts",
    )
    parser.add_argument("--rows", type=int, default=ROWS)
    parser.add_argument(
        "--models",
        nargs="+",
        choices=DEFAULT_FITS,
        default=DEFAULT_FITS,
        help="for `defaults` and `features`",
    )
    parser.add_argument("--widths", nargs="+", type=int, default=[50, 500, 5000], help="for `features`")
    options = parser.parse_args()
    for name in options.parts:
        print(f"\n{parts[name].__doc__}\n")
        table = parts[name](options)
        print_table(next(table), table)


if __name__ == "__main__":
    main()
