"""How busy the models can keep a GPU, and with one at hand, how fast they fit on it.

    python -m benchmarks.gpu --data-dir DIR

DIR holds flights.csv.gz, as for `benchmarks.suite`. Without a card only the first part runs, unless `--device cpu`
asks for the same code on the CPU. Times are wall time, and a fit's includes encoding and compiling.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from sklearn.metrics import roc_auc_score

from benchmarks.common import print_table
from benchmarks.generated import covertype_like
from benchmarks.suite import Split, read_table
from zoo import GALEnsemble, SoftForest
from zoo.callbacks import Pruning, TreeDeepening, UnitInsertion
from zoo.datamodules import ArrayDataModule
from zoo.evaluation.cross_validation import one_thread
from zoo.fitting import fit_quietly

MODELS = {"ensemble": (GALEnsemble, UnitInsertion), "forest": (SoftForest, TreeDeepening)}
VARIANTS: dict[str, dict[str, str]] = {
    "eager": {},
    "bf16": {"precision": "bf16-mixed"},
    "compile": {"compile_mode": "default"},
    "cuda-graphs": {"compile_mode": "reduce-overhead"},
}
_ALL_ROWS: dict[str, Any] = {"val_fraction": 0, "test_fraction": 0, "seed": 0}
_STEPS, _FEW_ROWS = 16, 4


class StepClock(Callback):
    def __init__(self) -> None:
        self.starts: list[float] = []

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, _: int) -> None:
        self.starts.append(time.process_time())
        self.rows = len(batch[0])


def fit(
    name: str, data: ArrayDataModule, *more: Callback, plan_for: str, compile_mode: str = "", **options: Any
) -> Any:
    kind, grower = MODELS[name]
    model: Any = kind(plan_for=plan_for)
    if compile_mode:
        torch.compiler.reset()
        model.training_step = torch.compile(model.training_step, mode=compile_mode)
    fit_quietly(model, data, [grower(), Pruning(), *more], seed=0, **options)
    return model


def host(options: Any) -> Iterator[list[str]]:
    """The host's share of a step under the GPU's plan, at the starting size: a step on four rows, on one thread."""
    split = Split(*read_table(options.data_dir / f"{options.table}.csv.gz"), seed=0)
    data = ArrayDataModule(split.X.iloc[split.train], split.y[split.train], **_ALL_ROWS)
    yield ["model", "rows a step", "whole step, ms", "four rows, ms", "ratio"]
    for name in options.models:
        clocks = StepClock(), StepClock()
        for clock, data.batch_size in zip(clocks, (None, _FEW_ROWS), strict=True):
            with one_thread():
                fit(name, data, clock, plan_for="gpu", max_steps=_STEPS)
        whole, few = (1000 * np.median(np.diff(each.starts)) for each in clocks)
        yield [name, f"{clocks[0].rows:,}", f"{whole:.1f}", f"{few:.2f}", f"{whole / few:.0f}"]


def table(options: Any) -> Iterator[list[str]]:
    """Default fits of a table of two classes, beside one thread under the CPU's plan."""
    split = Split(*read_table(options.data_dir / f"{options.table}.csv.gz"), seed=0)

    def timed(name: str, **how: Any) -> tuple[float, float]:
        model, seconds = _timed_fit(name, split.X.iloc[split.train], split.y[split.train], **how)
        truth = split.y[split.test] == model.schema.target.classes[1]
        return seconds, 1 - roc_auc_score(truth, model.predict_proba(split.X.iloc[split.test])[:, 1])

    yield ["model", "run", "seconds", "1 - AUC", "times one thread"]
    for name in options.models:
        with one_thread():
            alone, error = timed(name, plan_for="cpu")
        yield [name, "one CPU thread", f"{alone:.1f}", f"{error:.4f}", "1.0"]
        for variant in options.variants:
            try:
                seconds, error = timed(name, plan_for="gpu", accelerator=options.device, **VARIANTS[variant])
            except RuntimeError as failure:  # such as a missing compiler: the other variants still count
                yield [name, variant, "failed", str(failure).splitlines()[0], ""]
            else:
                yield [name, variant, f"{seconds:.1f}", f"{error:.4f}", f"{alone / seconds:.1f}"]


def generated(options: Any) -> Iterator[list[str]]:
    """Default fits of a generated table of covertype's shape, scored on 20,000 other rows."""
    (X, y), (new, truth) = covertype_like(options.rows), covertype_like(20_000, seed=1)
    yield ["model", "run", "rows", "seconds", "accuracy"]
    for name in options.models:
        for variant in options.variants:
            try:
                model, seconds = _timed_fit(
                    name, X, y, plan_for="gpu", accelerator=options.device, **VARIANTS[variant]
                )
            except RuntimeError as failure:
                yield [name, variant, f"{len(X):,}", "failed", str(failure).splitlines()[0]]
            else:
                yield [
                    name,
                    variant,
                    f"{len(X):,}",
                    f"{seconds:.1f}",
                    f"{(model.predict(new) == truth).mean():.4f}",
                ]


def _timed_fit(name: str, X: Any, y: Any, **how: Any) -> tuple[Any, float]:
    """A fit ends by moving the model to the CPU, and so waits for the device."""
    start = time.perf_counter()
    model = fit(name, ArrayDataModule(X, y, **_ALL_ROWS), **how)
    return model, time.perf_counter() - start


def main() -> None:
    parts = {part.__name__: part for part in (host, table, generated)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--table", default="flights")
    parser.add_argument("--rows", type=int, default=10_000_000, help="of the generated table")
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else None
    )
    parser.add_argument(
        "--parts", nargs="+", choices=parts, help="by default all, or with no device the first"
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=[*VARIANTS])
    options = parser.parse_args()
    names = options.parts or ([*parts] if options.device else ["host"])
    if names != ["host"] and options.device != "cpu":
        if not torch.cuda.is_available():
            parser.error("torch sees no GPU; --device cpu runs the same code without one")
        print(torch.cuda.get_device_name())
        # A process's first fit also pays for starting CUDA.
        _timed_fit("ensemble", *covertype_like(1000), plan_for="gpu", accelerator="cuda", max_steps=2)
    for name in names:
        print(f"\n{parts[name].__doc__}\n")
        rows = parts[name](options)
        print_table(next(rows), rows)


if __name__ == "__main__":
    main()
