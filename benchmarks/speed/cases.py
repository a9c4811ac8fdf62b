"""The networks that are pruned, each with rows to measure on, to fine-tune on and to test on."""

import copy
import gzip
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import torch
import transformers
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.networks import TOPICS, Classifier, Module, Residual, convolution, fit, some

IMAGES = Path("/usr/share/datasets/fashion-mnist")  # Debian's package dataset-fashion-mnist
LICENCES = [
    Path("/usr/share/common-licenses", name) for name in ("GPL-3", "MPL-2.0", "GFDL-1.3", "Apache-2.0")
]
TIMED_PAIRS = 7


@dataclass
class Part:
    """A feed-forward or attention layer of a transformer's block, by its layers' names within the block."""

    writers: tuple[str, ...]
    reader: str
    heads: int = 0


@dataclass
class Case:
    """A trained network, and how it is pruned and fine-tuned.

    Attributes:
        logits: Gives a network's logits (rows, classes) for some inputs.
        sample: The batches on which every rule measures. Latency is that of the first.
        stack: The name of the container of the residual blocks.
    """

    net: nn.Module
    logits: Callable[[nn.Module, Tensor], Tensor]
    train: TensorDataset
    tests: dict[str, TensorDataset]
    stack: str
    sample_rows: int
    batch_size: int
    steps: int
    lr: float
    round_to: int
    parts: list[Part] = field(default_factory=list)

    @property
    def sample(self) -> list[list[Tensor]]:
        return [*DataLoader(TensorDataset(*self.train[: self.sample_rows]), self.batch_size)]

    def loss(self, net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        return functional.cross_entropy(self.logits(net, x), y if y.is_floating_point() else y.flatten())

    @torch.no_grad()
    def mean_loss(self, net: nn.Module, batches: Any) -> float:
        sums = [(float(self.loss(net.eval(), x, y)) * len(x), len(x)) for x, y in batches]
        return sum(total for total, _ in sums) / sum(rows for _, rows in sums)

    def tested(self, net: nn.Module) -> list[float]:
        return [self.mean_loss(net, DataLoader(rows, 2 * self.batch_size)) for rows in self.tests.values()]

    def tuned(self, net: nn.Module, seed: int, distil: bool = False) -> nn.Module:
        """With `distil`, half of the loss is the cross-entropy to the unpruned network's probabilities."""

        def matching(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
            with torch.no_grad():
                taught = self.logits(self.net, x).softmax(1)
            logits = self.logits(net, x)
            return sum(functional.cross_entropy(logits, each) for each in (taught, y.flatten())) / 2

        module = Module(copy.deepcopy(net), matching if distil else self.loss, self.lr, cycle=True)
        fit(module, self.train, self.batch_size, seed, max_steps=self.steps)
        return module.net

    @torch.no_grad()
    def latency(self, net: nn.Module) -> float:
        """The network's CPU time over the unpruned one's: the median of runs that take turns."""
        x = self.train[: self.batch_size][0]

        def seconds(net: nn.Module) -> float:
            start = time.process_time()
            self.logits(net, x)
            return time.process_time() - start

        seconds(net.eval())
        return median(seconds(net) / seconds(self.net) for _ in range(TIMED_PAIRS))


def pieces(tokenizer: Any, texts: list[str], length: int) -> list[Tensor]:
    """Each text in pieces of `length` tokens. Some texts quote others, so each paragraph is taken once."""
    found, seen = [], set()
    for text in texts:
        paragraphs = dict.fromkeys(" ".join(each.split()) for each in text.split("\n\n"))
        fresh = "\n".join(each for each in paragraphs if each not in seen)
        seen.update(paragraphs)
        tokens = torch.tensor(tokenizer(fresh, add_special_tokens=False)["input_ids"], dtype=torch.long)
        found.append(tokens[: len(tokens) // length * length].view(-1, length))
    return found


@cache
def pretrained(name: str, task: str, names: tuple[str, ...], length: int) -> tuple[Any, list[Tensor], Tensor]:
    """A model, pieces of some topics of Python's documentation, and pieces of licences."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, model_max_length=10**9)
    net = getattr(transformers, task).from_pretrained(name, dtype=torch.float32)
    own = pieces(tokenizer, [topics[each] for each in names], length)
    other = torch.cat(pieces(tokenizer, [path.read_text() for path in LICENCES], length))
    for each in [*own, other] if tokenizer.cls_token_id is not None else ():
        each[:, 0], each[:, -1] = tokenizer.cls_token_id, tokenizer.sep_token_id
    return net, own, other


def smollm2(seed: int) -> Case:
    """The loss is that of the next token."""
    net, own, other = pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", (*topics,), 129
    )
    test, train = some(text := torch.cat(own), len(text), seed).tensor_split([32])
    train, test, other = (
        TensorDataset(each[:, :-1], each[:, 1:]) for each in (train, test, some(other, 24, seed))
    )
    parts = [
        Part(("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj"),
        Part(tuple(f"self_attn.{each}_proj" for each in "qkv"), "self_attn.o_proj", heads=3),
    ]

    def logits(net: nn.Module, x: Tensor) -> Tensor:
        return net(x, use_cache=False).logits.flatten(0, 1)

    tests = {"test": test, "licences": other}
    return Case(net, logits, train, tests, "model.layers", 24, 2, 20, 1e-4, 16, parts)


@cache
@torch.no_grad()
def embedded() -> tuple[Classifier, Tensor, Tensor, Tensor, Tensor]:
    encoder, own, other = pretrained("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", TOPICS, 32)
    net, text = Classifier(encoder).eval(), torch.cat(own)
    labels = torch.cat([torch.full((len(each),), label) for label, each in enumerate(own)])
    return net, text, labels, torch.cat([*map(net.embed, text.split(32))]), other


@torch.no_grad()
def minilm(seed: int) -> Case:
    """The loss is that of telling a piece's topic. Licences are labelled with the unpruned model's probabilities."""
    net, text, labels, embeddings, other = embedded()
    test, train = some(torch.arange(len(text)), len(text), seed).tensor_split([512])
    head = LogisticRegression(C=30, max_iter=1000).fit(embeddings[train], labels[train])
    net.head.load_state_dict({"weight": torch.tensor(head.coef_), "bias": torch.tensor(head.intercept_)})
    other = some(other, 256, seed)
    tests = {
        "test": TensorDataset(text[test], labels[test]),
        "licences": TensorDataset(other, net(other).softmax(1)),
    }
    parts = [
        Part(("intermediate.dense",), "output.dense"),
        Part(
            tuple(f"attention.self.{each}" for each in ("query", "key", "value")),
            "attention.output.dense",
            12,
        ),
    ]
    train = TensorDataset(text[train], labels[train])
    return Case(net, nn.Module.__call__, train, tests, "encoder.encoder.layer", 256, 16, 40, 5e-5, 16, parts)


def fashion(split: str) -> tuple[Tensor, Tensor]:
    """Fashion-MNIST, padded to 32 by 32."""
    x, y = (
        torch.frombuffer(bytearray(gzip.decompress((IMAGES / name).read_bytes())), dtype=torch.uint8)
        for name in (f"{split}-images-idx3-ubyte.gz", f"{split}-labels-idx1-ubyte.gz")
    )
    return functional.pad(x[16:].view(-1, 1, 28, 28) / 255, (2, 2, 2, 2)), y[8:].long()


def cnn(seed: int, folder: Path) -> Case:
    """Seven residual blocks of 32 to 128 channels, trained for an epoch on half of the images and kept in `folder`."""
    (x, y), (test_x, test_y) = fashion("train"), fashion("t10k")
    rows = some(torch.arange(len(x)), 30_000, seed)
    train = TensorDataset(x[rows], y[rows])
    torch.manual_seed(seed)
    sizes = (32, 32, 1), (32, 32, 1), (32, 64, 2), (64, 64, 1), (64, 64, 1), (64, 128, 2), (128, 128, 1)
    stem, blocks = nn.Sequential(*convolution(1, 32, 3, 2), nn.ReLU()), [Residual(*each) for each in sizes]
    net = nn.Sequential(
        stem, nn.Sequential(*blocks), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)
    )
    tests = {"test": TensorDataset(test_x[:4000], test_y[:4000])}
    case = Case(net, nn.Module.__call__, train, tests, "1", 1024, 64, 60, 5e-4, 8)
    if not (path := folder / f"cnn-{seed}.pt").exists():
        fit(Module(net, case.loss, 0.004, cycle=True), train, 64, seed, max_epochs=1)
        torch.save(net.state_dict(), path)
    net.eval().load_state_dict(torch.load(path))
    return case
