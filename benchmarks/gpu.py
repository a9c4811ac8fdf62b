"""Training speed on a GPU, with the peer on the same card, in rows a second of wall time.

Set-up and the first epoch, which compiles, are not counted.
"""

import argparse
import time
from collections.abc import Iterator
from itertools import chain, repeat
from typing import Any

import neural_trees
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from benchmarks.common import print_table
from benchmarks.generated import LIKE_THE_PEER, ROWS, covertype_like
from zoo import SoftDecisionTree, SoftForest
from zoo.datamodules import ArrayDataModule
from zoo.evaluation.cross_validation import one_thread
from zoo.fitting import fit_quietly
from zoo.models.training import GradientModule

VARIANTS: dict[str, dict[str, str]] = {
    "eager": {},
    "bf16": {"precision": "bf16-mixed"},
    "compile": {"compile_mode": "default"},
    "cuda-graphs": {"compile_mode": "reduce-overhead"},
}


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class EpochClock(Callback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.ends.append(now())


def our_speed(
    model: GradientModule,
    data: ArrayDataModule,
    device: str,
    epochs: int,
    compile_mode: str = "",
    **options: Any,
) -> float:
    if compile_mode:
        torch.compiler.reset()
        compiled = torch.compile(model.batch_loss, mode=compile_mode, dynamic=False)
        # One eager call builds the routing tables, which would break the graph.
        losses = chain([model.batch_loss], repeat(compiled))
        # A CUDA graph writes over its last output, which the model keeps until the next step.
        vars(model)["batch_loss"] = lambda *batch: next(losses)(*batch).clone()
    clock = EpochClock()
    fit_quietly(model, data, [clock], seed=0, max_epochs=1 + epochs, accelerator=device, **options)
    return epochs * len(data.X) / (clock.ends[-1] - clock.ends[0])


def peer_speed(X: Any, y: Any, options: Any) -> float:
    def seconds(epochs: int) -> float:
        tree = neural_trees.SoftDecisionTree(6, epochs, batch_size=options.batch_size, device=options.device)
        start = now()
        tree.fit(X, y)
        return now() - start

    _, short, long = map(seconds, (1, 1, 1 + options.epochs))
    return options.epochs * len(X) / (long - short)


def rows(options: Any) -> Iterator[list[str]]:
    X, y = covertype_like(options.rows)
    data = ArrayDataModule(X, y, batch_size=options.batch_size, val_fraction=0, test_fraction=0)
    with one_thread():
        on_one_thread = our_speed(SoftForest(), data, "cpu", epochs=1)
    for name, make, rival, baseline in (
        ("tree", lambda: SoftDecisionTree(depth=6, **LIKE_THE_PEER), "peer", peer_speed(X, y, options)),
        ("forest", SoftForest, "one CPU thread", on_one_thread),
    ):
        yield [name, rival, f"{baseline:,.0f}", "1.0"]
        for variant in options.variants:
            try:
                speed = our_speed(make(), data, options.device, options.epochs, **VARIANTS[variant])
            except RuntimeError as error:  # such as a missing compiler: the other variants still count
                yield [name, variant, "failed", str(error).splitlines()[0]]
            else:
                yield [name, variant, f"{speed:,.0f}", f"{speed / baseline:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=[*VARIANTS])
    parser.add_argument("--rows", type=int, default=ROWS)
    parser.add_argument("--batch-size", type=int, default=4096)
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --device cpu runs the same code without one")
    print(torch.cuda.get_device_name() if options.device == "cuda" else "CPU", "\n")
    print_table(["model", "run", "rows a second", "ratio"], rows(options))


if __name__ == "__main__":
    main()
