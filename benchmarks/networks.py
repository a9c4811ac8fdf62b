"""Whole networks: `Pruning` beside Torch-Pruning at the same size, and deep MLPs grown from two units a layer.

python -m benchmarks.networks pruning --models cnn minilm distilgpt2
python -m benchmarks.networks cost --models cnn minilm
python -m benchmarks.networks growth --sets digits letter --data-dir DIR
python -m benchmarks.networks safety

The text is Python's own documentation (`pydoc_data`) and the images are Digits. The language models are downloaded.
Their embeddings stay frozen, and the prunable weights are those of the feed-forward blocks, which both libraries can
cut. In the CNN they are all weights.
"""

import argparse
import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import LabelEncoder, StandardScaler
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Subset, TensorDataset

from benchmarks.common import load, print_table
from zoo.callbacks import BudgetPolicy, Pruning, UnitInsertion
from zoo.callbacks.cost import ParameterCount
from zoo.fitting import quiet

Loss = Callable[..., Tensor]
TOPICS = (
    "string-methods",
    "debugger",
    "formatstrings",
    "types",
    "compound",
    "specialnames",
    "assignment",
    "comparisons",
)
TOKENS, PIECES_A_TOPIC = 32, 100


class Module(LightningModule):
    """A plain module. With `cycle` its rate follows OneCycle."""

    def __init__(self, net: nn.Module, loss: Loss, lr: float, cycle: bool = False) -> None:
        super().__init__()
        self.net, self.loss, self.lr, self.cycle = net.train(), loss, lr, cycle

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self.loss(self.net, *batch)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(
            [each for each in self.parameters() if each.requires_grad], self.lr, fused=True
        )
        if not self.cycle:
            return optimizer
        cycle = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, self.lr, int(self.trainer.estimated_stepping_batches)
        )
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


def fit(module: Module, rows: Any, batch_size: int, seed: int, *callbacks: Callback, **limits: Any) -> float:
    """Train, and return the CPU seconds."""
    torch.manual_seed(seed)
    start = time.process_time()
    with quiet():
        trainer = Trainer(accelerator="cpu", callbacks=[*callbacks], barebones=True, **limits)
        trainer.fit(module, DataLoader(rows, batch_size, shuffle=True))
    return time.process_time() - start


def classify(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return functional.cross_entropy(net(x), y)


def table(name: str, seed: int, data_dir: Path | None = None) -> tuple[TensorDataset, TensorDataset]:
    X, y = load(name, data_dir)
    y = LabelEncoder().fit_transform(y)
    train, test = train_test_split(np.arange(len(y)), test_size=0.2, random_state=seed, stratify=y)
    x = torch.tensor(StandardScaler().fit(X[train]).transform(X), dtype=torch.float32)
    return TensorDataset(x[train], torch.tensor(y[train])), TensorDataset(x[test], torch.tensor(y[test]))


# Pruning beside Torch-Pruning


@dataclass
class Case:
    """A trained network, and how it is pruned and fine-tuned.

    Attributes:
        blocks: The names of each feed-forward block's two layers, or none where all weights are prunable.
        sample_rows: The rows on which both we and the Taylor rule measure.
    """

    net: nn.Module
    loss: Loss
    train: TensorDataset
    test: TensorDataset
    blocks: list[tuple[str, str]]
    sample_rows: int
    batch_size: int
    steps: int
    lr: float

    @property
    def include(self) -> list[str]:
        return [f"net.{writer}" for writer, _ in self.blocks]

    def budget(self, share: float) -> int:
        layers = [self.net.get_submodule(name) for block in self.blocks for name in block] or [self.net]
        return round(ParameterCount(self.net).total() - share * ParameterCount(nn.ModuleList(layers)).total())

    @torch.no_grad()
    def tested(self, net: nn.Module) -> tuple[float, float]:
        """The loss on the test rows, and the CPU seconds that it took."""
        start = time.process_time()
        return float(self.loss(net.eval(), *self.test.tensors)), time.process_time() - start

    def tuned(self, net: nn.Module, seed: int) -> float:
        fit(Module(net, self.loss, self.lr), self.train, self.batch_size, seed, max_steps=self.steps)
        return self.tested(net)[0]


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *convolution(inputs, outputs, 3, stride), nn.ReLU(), *convolution(outputs, outputs, 3, 1)
        )
        self.skip = nn.Sequential(*convolution(inputs, outputs, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.skip(x))


def convolution(inputs: int, outputs: int, size: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]


def cnn(seed: int) -> Case:
    """Four residual blocks on Digits, with noise on the images so that the loss is not at zero."""
    torch.manual_seed(seed)

    def noisy(rows: TensorDataset, copies: int) -> TensorDataset:
        x, y = (each.repeat_interleave(copies, 0) for each in rows.tensors)
        return TensorDataset((x.clamp(-3, 3) + 0.7 * torch.randn_like(x)).view(-1, 1, 8, 8), y)

    train, test = map(noisy, table("digits", seed), (12, 6))
    blocks = Residual(16, 16, 1), Residual(16, 32, 2), Residual(32, 32, 1), Residual(32, 64, 2)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    net = nn.Sequential(*convolution(1, 16, 3, 1), nn.ReLU(), *blocks, *head)
    fit(Module(net, classify, 0.005, cycle=True), train, 64, seed, max_epochs=2)
    return Case(net, classify, train, test, [], sample_rows=1024, batch_size=64, steps=50, lr=1e-4)


@cache
def pretrained(name: str, task: str) -> tuple[Any, Tensor, Tensor]:
    """A model, pieces of the longest topics, and each piece's topic."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name, model_max_length=10**9)
    net = getattr(transformers, task).from_pretrained(name)
    net.get_input_embeddings().requires_grad_(False)
    pieces, seen = [], set()
    for topic in TOPICS:
        # Some topics quote others, so each paragraph is taken once.
        paragraphs = [" ".join(each.split()) for each in topics[topic].split("\n\n")]
        tokens = tokenizer(
            " ".join(each for each in paragraphs if each not in seen), add_special_tokens=False
        )
        pieces.append(torch.tensor(tokens["input_ids"]).unfold(0, TOKENS, TOKENS)[:PIECES_A_TOPIC].clone())
        seen.update(paragraphs)
    labels = torch.cat([torch.full((len(each),), label) for label, each in enumerate(pieces)])
    text = torch.cat(pieces)
    if tokenizer.cls_token_id is not None:
        text[:, 0], text[:, -1] = tokenizer.cls_token_id, tokenizer.sep_token_id
    return net, text, labels


def some(rows: Tensor, count: int, seed: int) -> Tensor:
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))[:count]]


def distilgpt2(seed: int) -> Case:
    """The loss is that of the next token."""
    net, text, _ = pretrained("distilbert/distilgpt2", "AutoModelForCausalLM")
    blocks = [(f"transformer.h.{at}.mlp.c_fc", f"transformer.h.{at}.mlp.c_proj") for at in range(6)]

    def loss(net: nn.Module, tokens: Tensor) -> Tensor:
        return net(tokens, labels=tokens, use_cache=False).loss

    test, train = map(TensorDataset, some(text, len(text), seed).tensor_split([24]))
    return Case(net, loss, train, test, blocks, sample_rows=64, batch_size=4, steps=6, lr=5e-5)


class Classifier(nn.Module):
    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(encoder.config.hidden_size, len(TOPICS))

    def embed(self, tokens: Tensor) -> Tensor:
        return functional.normalize(self.encoder(tokens).last_hidden_state.mean(1))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.embed(tokens))


@cache
@torch.no_grad()
def embedded() -> tuple[Classifier, Tensor, Tensor, Tensor]:
    encoder, text, labels = pretrained("sentence-transformers/all-MiniLM-L6-v2", "AutoModel")
    net = Classifier(encoder).eval()
    return net, text, labels, torch.cat([*map(net.embed, text.split(32))])


def minilm(seed: int) -> Case:
    """The loss is that of telling a piece's topic, with a head that is first fitted to the frozen model."""
    net, text, labels, embeddings = embedded()
    test, train = some(torch.arange(len(text)), len(text), seed).tensor_split([128])
    head = LogisticRegression(C=30, max_iter=1000).fit(embeddings[train], labels[train])
    net.head.load_state_dict({"weight": torch.tensor(head.coef_), "bias": torch.tensor(head.intercept_)})
    layers = [f"encoder.encoder.layer.{at}" for at in range(6)]
    blocks = [(f"{layer}.intermediate.dense", f"{layer}.output.dense") for layer in layers]
    train, test = (TensorDataset(text[rows], labels[rows]) for rows in (train, test))
    return Case(net, classify, train, test, blocks, sample_rows=96, batch_size=8, steps=12, lr=2e-5)


CASES = {"cnn": cnn, "minilm": minilm, "distilgpt2": distilgpt2}


def ours(case: Case, budget: int, sample: Any, seed: int) -> nn.Module:
    """One cut before the first step, which at a rate of zero is all that happens to the weights."""
    module = Module(copy.deepcopy(case.net), case.loss, 0.0)
    pruning = Pruning(policy=BudgetPolicy(max_params=budget, cuts=1), include=case.include, start=0)
    for norm in (each for each in module.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.momentum = 0.0
    fit(module, sample, case.batch_size, seed, pruning, max_steps=1)
    for norm in (each for each in module.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.momentum = 0.1
    return module.net


def with_gradients(case: Case, sample: Any) -> nn.Module:
    """A copy for Torch-Pruning, which knows Linear but not Hugging Face's Conv1D, with the sample's gradients."""
    net = copy.deepcopy(case.net).eval()
    for name in (name for block in case.blocks for name in block):
        if not isinstance(layer := net.get_submodule(name), nn.Linear):
            linear = nn.Linear(*layer.weight.shape)
            linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
            net.set_submodule(name, linear)
    for batch in DataLoader(sample, case.batch_size):
        case.loss(net, *batch).backward()
    return net


def theirs(case: Case, measured: nn.Module, budget: int, rule: str) -> nn.Module:
    """Torch-Pruning's model with the same share gone from each width, as near to `budget` as it can be from above."""
    import torch_pruning

    def pruned(share: float) -> nn.Module:
        net = copy.deepcopy(measured)
        for new, old in zip(net.parameters(), measured.parameters(), strict=True):
            new.grad = old.grad
        # Its graph does not get through GPT-2, so it is given each block on its own, activation aside.
        parts = [nn.Sequential(*map(net.get_submodule, block)) for block in case.blocks] or [net]
        for part in parts:
            example = torch.zeros(1, part[0].in_features) if case.blocks else case.test[:2][0]
            importance = getattr(torch_pruning.importance, f"Group{rule}Importance")()
            torch_pruning.pruner.BasePruner(
                part, example, importance, pruning_ratio=share, ignored_layers=[part[-1]]
            ).step()
        net.zero_grad()
        return net

    if case.blocks:
        return pruned((ParameterCount(measured).total() - budget) / (case.budget(0) - case.budget(1)))
    low, high = 0.0, 1.0
    for _ in range(8):
        middle = (low + high) / 2
        low, high = (middle, high) if ParameterCount(pruned(middle)).total() >= budget else (low, middle)
    return pruned(low)


def mean(values: Any, digits: int = 3) -> str:
    spread = f" ± {np.std(values, ddof=1):.{digits}f}" if len(values) > 1 else ""
    return f"{np.mean(values):.{digits}f}{spread}"


def pruning(args: argparse.Namespace) -> None:
    def rows(name: str) -> Iterator[list[str]]:
        records: dict[float, list[list[float]]] = {share: [] for share in args.shares}
        for seed in args.seeds:
            case = CASES[name](seed)
            sample = Subset(case.train, some(torch.arange(len(case.train)), case.sample_rows, seed).tolist())
            (before, seconds), measured = case.tested(case.net), with_gradients(case, sample)
            for share, record in records.items():
                rivals = [
                    theirs(case, measured, case.budget(share), rule) for rule in ("Magnitude", "Taylor")
                ]
                nets = [ours(case, ParameterCount(rivals[0]).total(), sample, seed), *rivals]
                at_once, times = zip(*map(case.tested, nets), strict=True)
                tuned = [case.tuned(net, seed) for net in nets]
                record.append([before, *(each - before for each in at_once), *tuned, times[0] / seconds])
                print(name, seed, share, np.round(record[-1], 3), flush=True)
        for share, record in records.items():
            yield [name, f"{share:.0%}", *map(mean, zip(*record, strict=True))]

    arms = "ours", "magnitude", "Taylor"
    header = [
        "model",
        "gone",
        "loss",
        *(f"rise, {each}" for each in arms),
        *(f"tuned, {each}" for each in arms),
    ]
    print_table([*header, "forward time"], [row for name in args.models for row in rows(name)])


def cost(args: argparse.Namespace) -> None:
    """A fine-tuning run with `Pruning(max_params=...)` and nothing else set, beside the plain run."""

    def row(name: str) -> list[str]:
        case, seconds = CASES[name](0), []
        steps = {"cnn": 1000, "minilm": 240, "distilgpt2": 400}[name]
        for callbacks in ([], [Pruning(max_params=case.budget(args.shares[-1]), include=case.include)]):
            module = Module(copy.deepcopy(case.net), case.loss, case.lr)
            seconds.append(fit(module, case.train, case.batch_size, 0, *callbacks, max_steps=steps))
        return [name, str(steps), *(f"{each:.1f}" for each in seconds), f"{seconds[1] / seconds[0]:.2f}"]

    print_table(["model", "steps", "plain, s", "pruning, s", "ratio"], map(row, args.models))


# MLPs


def mlp(rows: TensorDataset, width: int, depth: int, dropout: float = 0.0) -> nn.Sequential:
    x, y = rows.tensors
    sizes = [x.shape[1], *[width] * depth]
    hidden = [
        each for size in sizes[:-1] for each in (nn.Linear(size, width), nn.ReLU(), nn.Dropout(dropout))
    ]
    return nn.Sequential(*hidden, nn.Linear(width, int(y.max()) + 1))


def trained_mlp(
    name: str,
    seed: int,
    args: argparse.Namespace,
    shape: tuple[Any, ...],
    callback: Any,
    lr: float,
    cycle: bool = False,
) -> list[float]:
    """The test accuracy in points, the parameters and the CPU seconds."""
    train, test = table(name, seed, args.data_dir)
    torch.manual_seed(seed)
    module = Module(mlp(train, *shape), classify, lr, cycle)
    batch_size = 64 if len(train) < 5000 else 256
    seconds = fit(
        module, train, batch_size, seed, *([callback()] if callback else []), max_epochs=args.epochs
    )
    x, y = test.tensors
    return [
        100 * float((module.net.eval()(x).argmax(1) == y).float().mean()),
        ParameterCount(module).total(),
        seconds,
    ]


def summary(records: list[list[float]], plain: list[list[float]]) -> list[str]:
    (accuracy, size, seconds), (plain_accuracy, plain_size, plain_seconds) = (
        np.transpose(each) for each in (records, plain)
    )
    ratios = (f"{new.mean() / old.mean():.2f}" for new, old in ((size, plain_size), (seconds, plain_seconds)))
    return [mean(plain_accuracy, 2), mean(accuracy, 2), f"{accuracy.min():.1f}", *ratios]


COLUMNS = ["plain accuracy", "accuracy", "worst seed", "parameters", "time"]


def growth(args: argparse.Namespace) -> None:
    def row(name: str, depth: int) -> list[str]:
        run = partial(trained_mlp, name, args=args, lr=args.lr)
        both = [
            (
                run(seed, shape=(2, depth), callback=UnitInsertion),
                run(seed, shape=(128, depth), callback=None),
            )
            for seed in args.seeds
        ]
        return [name, str(depth), *summary(*map(list, zip(*both, strict=True)))]

    print_table(
        ["table", "layers", *COLUMNS], (row(name, depth) for name in args.sets for depth in args.depths)
    )


def safety(args: argparse.Namespace) -> None:
    """`Pruning()` with no options on a 256-wide MLP, beside the plain run."""
    ways = {
        "constant rate": (0.0, args.lr, False),
        "OneCycle": (0.0, 0.01, True),
        "dropout 0.5": (0.5, args.lr, False),
    }

    def row(name: str, way: str) -> list[str]:
        dropout, lr, cycle = ways[way]
        run = partial(trained_mlp, name, args=args, shape=(256, 2, dropout), lr=lr, cycle=cycle)
        both = [(run(seed, callback=Pruning), run(seed, callback=None)) for seed in args.seeds]
        return [name, way, *summary(*map(list, zip(*both, strict=True)))]

    print_table(["table", "training", *COLUMNS], (row(name, way) for name in args.sets for way in ways))


def main() -> None:
    studies = {each.__name__: each for each in (pruning, cost, growth, safety)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("study", choices=studies)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--models", nargs="+", choices=CASES, default=[*CASES])
    parser.add_argument("--shares", nargs="+", type=float, default=[0.3, 0.5], help="of the prunable weights")
    parser.add_argument("--sets", nargs="+", default=["digits"], help="the tables for the MLPs, by name")
    parser.add_argument("--data-dir", type=Path, help="holds NAME.csv.gz for each set that is not built in")
    parser.add_argument("--depths", nargs="+", type=int, default=[3, 4], help="the hidden layers of an MLP")
    parser.add_argument("--epochs", type=int, default=30, help="for the MLPs")
    parser.add_argument("--lr", type=float, default=0.001, help="Adam's rate for the MLPs")
    args = parser.parse_args()
    torch.set_num_threads(1)
    studies[args.study](args)


if __name__ == "__main__":
    main()
