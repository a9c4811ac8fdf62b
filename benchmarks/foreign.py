"""A stock MLP on Digits: 128 units wide, grown from 2, and pruned from 128. Only its callbacks differ.

python -m benchmarks.foreign --lr 0.001 --epochs 60
"""

import argparse
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.common import print_table
from zoo.callbacks import Pruning, UnitInsertion
from zoo.evaluation.folds import SEEDS
from zoo.fitting import quiet

LAYERS = "net.0", "net.2"
ARMS: dict[str, tuple[int, Callable[[], list[Callback]]]] = {
    "128 units": (128, list),
    "2 units, UnitInsertion": (2, lambda: [UnitInsertion(LAYERS)]),
    "2 units, UnitInsertion and Pruning": (2, lambda: [UnitInsertion(LAYERS), Pruning(LAYERS)]),
    "128 units, Pruning": (128, lambda: [Pruning(LAYERS)]),
}


class StockMLP(LightningModule):
    def __init__(self, width: int, lr: float) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))
        self.lr = lr

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.lr)


def splits(seeds: list[int]) -> Iterator[tuple[int, TensorDataset, TensorDataset]]:
    X, y = load_digits(return_X_y=True)
    for seed in seeds:
        for train, test in StratifiedKFold(5, shuffle=True, random_state=seed).split(X, y):
            scaled = torch.tensor(StandardScaler().fit(X[train]).transform(X), dtype=torch.float32)
            yield seed, *(TensorDataset(scaled[rows], torch.tensor(y[rows])) for rows in (train, test))


def measure(arm: str, args: argparse.Namespace) -> list[Any]:
    width, callbacks = ARMS[arm]
    records = []
    for seed, train, test in splits(args.seeds):
        torch.manual_seed(seed)
        module, start = StockMLP(width, args.lr), time.process_time()
        with quiet():
            trainer = Trainer(
                accelerator="cpu", max_epochs=args.epochs, callbacks=callbacks(), barebones=True
            )
            trainer.fit(module, DataLoader(train, batch_size=64, shuffle=True))
        x, y = test.tensors
        accuracy = (module.net(x).argmax(1) == y).float().mean().item()
        records.append([accuracy, module.net[0].out_features, time.process_time() - start])
    mean, sd = np.mean(records, 0), np.std(records, 0, ddof=1)
    return [arm, f"{mean[0]:.4f} ± {sd[0]:.4f}", f"{mean[1]:.1f} ± {sd[1]:.1f}", f"{mean[2]:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[*SEEDS], help="each gives five folds")
    parser.add_argument("--lr", type=float, default=0.001, help="Adam's learning rate")
    parser.add_argument("--epochs", type=int, default=60)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print_table(["start", "accuracy", "units at the end", "fit, s"], (measure(arm, args) for arm in ARMS))


if __name__ == "__main__":
    main()
