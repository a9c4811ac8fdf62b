"""The networks that are grown, each with its rows, and the plain LightningModule that trains them."""

import sysconfig
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.common import load
from benchmarks.networks import convolution, some
from benchmarks.speed.cases import fashion
from zoo.fitting import quiet

CONTEXT, WARM_UP_STEPS, DECAYING_SHARE = 32, 50, 0.2

Shape = tuple[int, int]


class Added(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(
            functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )


def feed_forward(width: int, hidden: int) -> nn.Module:
    return Added(nn.LayerNorm(width), nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))


class Layer(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.attention = Added(nn.LayerNorm(width), Attention(width, 2))
        self.mlp = feed_forward(width, hidden)

    def forward(self, x: Tensor) -> Tensor:
        return self.mlp(self.attention(x))


class Transformer(nn.Module):
    def __init__(self, blocks: int, hidden: int, width: int = 32) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(128, width), nn.Parameter(torch.randn(CONTEXT, width))
        self.blocks = nn.Sequential(*(Layer(width, hidden) for _ in range(blocks)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.tokens(x) + self.positions[: x.shape[1]]))


def cnn(blocks: int, hidden: int, width: int = 16) -> nn.Module:
    def block() -> nn.Module:
        return Added(*convolution(width, hidden, 3, 1), nn.ReLU(), *convolution(hidden, width, 3, 1))

    head = nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)
    return nn.Sequential(
        *convolution(1, width, 5, 4), nn.Sequential(*(block() for _ in range(blocks))), *head
    )


def mlp(blocks: int, hidden: int, width: int = 32) -> nn.Module:
    stack = nn.Sequential(*(feed_forward(width, hidden) for _ in range(blocks)))
    return nn.Sequential(nn.Linear(72, width), stack, nn.LayerNorm(width), nn.Linear(width, 2))


def source_code(seed: int, _: Path | None) -> tuple[TensorDataset, TensorDataset]:
    """The bytes of Python's standard library. Whole stretches of 128 pieces are held out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray(b"".join(each.read_bytes() for each in files)), dtype=torch.uint8)
    stretches = text.long().clamp(max=127).unfold(0, CONTEXT + 1, CONTEXT).split(128)[:-1]
    held_out, rest = some(torch.stack(stretches), len(stretches), seed).tensor_split([64])
    train, test = (
        TensorDataset(each[:, :-1], each[:, 1:]) for each in (rest.flatten(0, 1), held_out.flatten(0, 1))
    )
    return train, test


def images(*_: Any) -> tuple[TensorDataset, TensorDataset]:
    return TensorDataset(*fashion("train")), TensorDataset(*fashion("t10k"))


def flights(seed: int, data_dir: Path | None) -> tuple[TensorDataset, TensorDataset]:
    """Whether a flight is late, from its times, its distance, its carrier, its origin and the parts of its date."""
    frame, late = load("flights", data_dir)
    date, numbers = pd.to_datetime(frame["date"].astype(str)).dt, frame.select_dtypes("number")
    parts = frame[["carrier", "origin"]].assign(month=date.month, day=date.day, weekday=date.weekday)
    columns = pd.concat(
        [(numbers - numbers.mean()) / numbers.std(), pd.get_dummies(parts.astype(str))], axis=1
    )
    x, y = torch.tensor(columns.to_numpy("float32")), torch.tensor(late == "late").long()
    test, train = some(torch.arange(len(y)), len(y), seed).tensor_split([80_000])
    return TensorDataset(x[train], y[train]), TensorDataset(x[test], y[test])


@dataclass(frozen=True)
class Task:
    """A family of networks, and the run of its large ones.

    Attributes:
        build: Gives a network of so many blocks, each of so many hidden units or channels.
        lr: The rate round which the grid starts.
        deeper: The first and the final blocks and hidden units, for growth in depth.
        wider: The same for growth in width.
    """

    build: Callable[[int, int], nn.Module]
    rows: Callable[[int, Path | None], tuple[TensorDataset, TensorDataset]]
    batch_size: int
    steps: int
    lr: float
    deeper: tuple[Shape, Shape]
    wider: tuple[Shape, Shape]


TASKS = {
    "transformer": Task(Transformer, source_code, 16, 4000, 0.01, ((1, 128), (8, 128)), ((2, 32), (2, 1024))),
    "cnn": Task(cnn, images, 32, 2500, 0.0025, ((1, 16), (8, 16)), ((2, 4), (2, 128))),
    "mlp": Task(mlp, flights, 1024, 3000, 0.005, ((1, 16), (16, 16)), ((2, 8), (2, 256))),
}


class Module(LightningModule):
    """The rate warms up, stays level, and falls to zero over the last fifth of the steps or of the `seconds`."""

    def __init__(self, net: nn.Module, lr: float, seconds: float | None) -> None:
        super().__init__()
        self.net, self.lr, self.seconds, self.started = net, lr, seconds, time.monotonic()

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return functional.cross_entropy(self.net(x).flatten(0, -2), y.flatten())

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self.loss(*batch)

    def on_train_start(self) -> None:
        self.started = time.monotonic()

    def configure_optimizers(self) -> Any:
        def factor(step: int) -> float:
            done = (
                (time.monotonic() - self.started) / self.seconds
                if self.seconds
                else step / self.trainer.max_steps
            )
            return max(0.0, min((step + 1) / WARM_UP_STEPS, 1.0, (1 - done) / DECAYING_SHARE))

        optimizer = torch.optim.AdamW(self.parameters(), self.lr, fused=True)
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, factor), "interval": "step"}
        ]


class Batched(TensorDataset):
    def __getitems__(self, indices: list[int]) -> tuple[Tensor, ...]:
        return self[torch.tensor(indices)]


def loader(rows: TensorDataset, batch_size: int) -> DataLoader[Any]:
    """It takes a batch in one piece, since collating rows would be most of a small network's step."""
    return DataLoader(Batched(*rows.tensors), batch_size, shuffle=True, drop_last=True, collate_fn=list)


def train(
    task: Task,
    rows: tuple[TensorDataset, TensorDataset],
    shape: Shape,
    lr: float,
    *callbacks: Callback,
    steps: int = -1,
    seconds: float | None = None,
) -> dict[str, float]:
    """Train a network of that `shape`. Half of the held-out rows choose the rate, and the other half are the test."""
    module, start = Module(task.build(*shape), lr, seconds), time.process_time()
    with quiet():
        limit = {"max_time": {"seconds": seconds}} if seconds else {"max_steps": steps}
        trainer = Trainer(accelerator="cpu", callbacks=[*callbacks], barebones=True, max_epochs=-1, **limit)
        trainer.fit(module, loader(rows[0], task.batch_size))
    found = {"seconds": time.process_time() - start, "steps": trainer.global_step}
    found["parameters"] = sum(each.numel() for each in module.parameters())
    with torch.no_grad():
        for name, x, y in zip(
            ("validation", "test"), *(each.chunk(2) for each in rows[1].tensors), strict=True
        ):
            found[name] = float(module.eval().loss(x, y))
    return found
