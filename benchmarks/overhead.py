"""What the callbacks add to the CPU time of epochs in which they change nothing, on Digits.

One run grows with the defaults. Once its size has settled, it goes on with the callbacks in every other epoch, so
that a machine's drifting speed hits both kinds alike. A growth step here is the time that they take before an
epoch, while the size is still open, to decide on no change.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.loggers import CSVLogger, Logger
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.common import print_table
from zoo import GALNetwork, SoftDecisionTree
from zoo.callbacks import ArchitectureCallback, Pruning, TreeDeepening, UnitInsertion
from zoo.callbacks.trainer.internals import callbacks_of
from zoo.datamodules import DigitsDataModule
from zoo.fitting import quiet

LAYERS = ("net.0", "net.2")


class StockMLP(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 2), nn.ReLU(), nn.Linear(2, 10))

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.01)


class Clock(Callback):
    def __init__(self) -> None:
        self.starts: list[float] = []

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.starts.append(time.process_time())


class Alternator(Clock):
    """After the callbacks have finished, it takes them out for `pairs` odd epochs."""

    def __init__(self, callbacks: Sequence[ArchitectureCallback[Any]], pairs: int) -> None:
        super().__init__()
        self.callbacks, self.pairs = callbacks, pairs
        self.settled_at: int | None = None

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_start(trainer, pl_module)
        # Two epochs after the end of growth, the last new slices have had their guarded steps.
        if self.settled_at is None and all(each.finished for each in self.callbacks):
            self.settled_at = trainer.current_epoch + 2
        if self.settled_at is not None and (since := trainer.current_epoch - self.settled_at) >= 0:
            callbacks_of(trainer)[1:] = [] if since % 2 else self.callbacks
            trainer.should_stop = since >= 2 * self.pairs


def measure(
    module: LightningModule,
    callbacks: Sequence[ArchitectureCallback[Any]],
    data: Any,
    pairs: int,
    logger: Logger | bool = False,
) -> list[str]:
    clock, after_them = Alternator(callbacks, pairs), Clock()
    options: dict[str, Any] = {"enable_checkpointing": False, "enable_progress_bar": False, "logger": logger}
    with quiet():
        trainer = Trainer(
            accelerator="cpu",
            max_epochs=-1,
            callbacks=[clock, *callbacks, after_them],
            enable_model_summary=False,
            **options,
        )
        trainer.fit(module, data)
    seconds = [end - start for start, end in pairwise(clock.starts)]
    settled = seconds[clock.settled_at :]
    plain = statistics.median(settled[1::2])
    added = statistics.median(each / bare for each, bare in zip(settled[::2], settled[1::2], strict=True)) - 1
    changed = {change.epoch for each in callbacks for change in each.history}
    steps = [end - start for start, end in zip(clock.starts, after_them.starts, strict=False)]
    idle = [each / plain for epoch, each in enumerate(steps) if epoch and epoch not in changed]
    waiting, dearest = statistics.median(idle), max(idle)
    return [f"{1000 * plain:.0f}", f"{added:.1%}", f"{waiting:.1%}", f"{dearest:.0%}", f"{sum(idle):.1f}"]


def rows(pairs: int) -> Iterator[list[str]]:
    data = DigitsDataModule()
    data.setup("fit")
    x, y, _ = data.train_rows
    loader = DataLoader(TensorDataset(nn.functional.pad(x, (0, 64 - x.shape[1])), y), 64, shuffle=True)
    name = "stock MLP, `UnitInsertion` and `Pruning`"
    yield [name, *measure(StockMLP(), [UnitInsertion(LAYERS), Pruning(LAYERS)], loader, pairs)]
    with tempfile.TemporaryDirectory() as folder:
        both = [UnitInsertion(LAYERS), Pruning(LAYERS)]
        yield ["the same with a `CSVLogger`", *measure(StockMLP(), both, loader, pairs, CSVLogger(folder))]
    # At a constant rate, since the default schedule ends the run when the size has settled.
    for model, grower in [(GALNetwork, UnitInsertion), (SoftDecisionTree, TreeDeepening)]:
        name = f"`{model.__name__}`, `{grower.__name__}` and `Pruning`"
        yield [name, *measure(model(schedule="constant"), [grower(), Pruning()], DigitsDataModule(), pairs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--pairs", type=int, default=150, help="epochs with, and as many without, the callbacks"
    )
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    seed_everything(0, verbose=False)
    header = ["run", "plain epoch, ms", "settled", "median growth step", "dearest", "all, in epochs"]
    print_table(header, rows(arguments.pairs))


if __name__ == "__main__":
    main()
