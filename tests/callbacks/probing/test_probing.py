"""Looking at a model leaves no trace, and sees a bounded and fair sample of any loader."""

import random
from collections import defaultdict
from typing import ClassVar

import numpy as np
import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils import checkpoint
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset, default_collate
from torchmetrics import CatMetric, MeanMetric

from tests.callbacks.support import LAYERS, SIZES, Foreign, Record, fit, loader, mlp, rows, scripted, sizes
from tests.helpers import assert_same_weights, quiet_trainer
from zoo.callbacks import Policy, Pruning, UnitInsertion
from zoo.callbacks.probing import sampling


class Curious(Policy):
    """Looks at everything, and changes nothing."""

    priced = True
    needs_validation = True

    def decide(self, evidence):
        self.seen = [*evidence.train, *evidence.validation, *evidence.gains, *evidence.costs()]
        yield from ()


class ListLogger(Logger):
    name = version = "list"

    def __init__(self):
        super().__init__()
        self.records = []

    def log_metrics(self, metrics, step=None):
        self.records.append({name: value for name, value in metrics.items() if "units" not in name})

    def log_hyperparams(self, params):
        pass


class Busy(Foreign):
    """Its step has every side effect that a step commonly has."""

    def __init__(self):
        super().__init__(mlp(nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(0.2)))
        self.frozen_norm = nn.BatchNorm1d(5).eval()
        self.teacher = nn.Parameter(torch.zeros(3), requires_grad=False)
        self.mean, self.order = MeanMetric(), CatMetric()
        self.unregistered, self.by_name = {"mean": MeanMetric()}, defaultdict(list)
        self.scripted = torch.jit.script(nn.BatchNorm1d(5))
        self.steps, self.losses, self.total = 0, [], torch.zeros(())

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.steps += 100
        return batch

    def training_step(self, batch, batch_idx):
        x = self.frozen_norm(batch[0].add_(random.random() + np.random.rand() + torch.rand(())))
        loss = self.loss((self.scripted(x), batch[1]))
        self.teacher.data.lerp_(self.net[2].bias.detach(), 0.1)
        self.mean(loss)
        self.order.update(batch[1])
        self.unregistered["mean"].update(loss.detach())
        self.by_name["loss"].append(loss.item())
        self.steps += 1
        self.losses.append(loss.item())
        self.total += loss.item()
        self.log("loss", loss, on_epoch=True)
        self.log_dict({"mean": self.mean})
        self.logger.log_metrics({"direct": loss.item()})
        return loss


def noisy(some):
    x, y = default_collate(some)
    return x + random.random() + np.random.rand(), y


@pytest.mark.parametrize("own_generator", [False, True])
def test_probing_leaves_no_trace(own_generator):
    def run(*callbacks):
        seed_everything(0)
        module, logger = Busy(), ListLogger()
        generator = torch.Generator().manual_seed(1) if own_generator else None
        train = loader(shuffle=True, generator=generator, collate_fn=noisy)
        modes = Record("on_train_batch_start", lambda _, m: [each.training for each in m.modules()])
        options = {"logger": logger, "log_every_n_steps": 1, "max_epochs": 3}
        fit(module, *callbacks, modes, train=train, val=loader(seed=1), **options)
        counters = module.steps, module.losses, module.total, module.order.compute().tolist()
        counters += module.unregistered["mean"].compute(), module.by_name
        return module, (
            counters,
            logger.records,
            modes.seen,
            random.random(),
            np.random.rand(),
            torch.rand(()),
        )

    callback = UnitInsertion(LAYERS, growth_policy=Curious())
    (probed, traces), (plain, expected) = run(callback), run()
    assert len(callback.policy.seen) > 4
    assert_same_weights(probed, plain)
    assert traces == expected


def look(module, train, sample_rows=None, **options):
    """What a callback's probe sees after the second and the third epoch."""
    callback = scripted({}, sample_rows=sample_rows)

    def measure(trainer, _):
        probe = callback.samples["train"].probe()
        return probe, probe.loss(), probe.trace(module.net[2])[0]

    record = Record("on_train_epoch_end", lambda t, m: t.current_epoch and measure(t, m))
    fit(module, callback, record, train=train, max_epochs=3, **options)
    return record.seen[1:]


def sorted_rows(n=400):
    """The first feature is the row's number."""
    x, y = rows(n)
    x[:, 0] = torch.arange(n)
    return x, y


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*sorted_rows(), strict=True)


def in_batches():
    return list(zip(*(each.split(10) for each in sorted_rows()), strict=True))


LOADERS = {
    "in order": lambda: DataLoader(TensorDataset(*sorted_rows()), 10),
    "shuffled": lambda: DataLoader(TensorDataset(*sorted_rows()), 10, shuffle=True, drop_last=True),
    "own batches": lambda: DataLoader(
        TensorDataset(*sorted_rows()), batch_sampler=torch.arange(400).split(10)
    ),
    "stream": lambda: DataLoader(Stream(), 10),
    "no batch size": lambda: DataLoader(in_batches(), batch_size=None),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_the_sample_is_bounded_spread_and_steady(kind):
    (first, *_), (second, *_) = look(Foreign(), LOADERS[kind](), sample_rows=100)
    numbers = torch.cat([x[:, 0] for x, _ in first.batches])
    assert (first.n_rows, first.n_sampled, len(numbers.unique())) == (400, 100, 100)
    assert 100 < numbers.mean() < 300
    torch.testing.assert_close(first.batches, second.batches)


@pytest.mark.parametrize("kind", ["in order", "stream"])
def test_large_rows_make_a_smaller_sample(kind, monkeypatch):
    monkeypatch.setattr(sampling, "MOST_BYTES", 30 * (5 * 4 + 8))
    assert look(Foreign(), LOADERS[kind]())[0][0].n_sampled == 30


class Long(Foreign):
    def forward(self, x):
        return self.net(x[:, None].expand(-1, 400, -1)).mean(1)


def test_long_sequences_make_a_smaller_sample_by_default():
    probe, _, trace = look(Long(), LOADERS["in order"]())[0]
    assert len(trace.inputs) / 400 == probe.n_sampled < probe.n_rows == 400


@pytest.mark.parametrize("kind", ["in order", "stream"])
def test_sample_rows_holds_however_large_the_rows_are_and_is_printed(kind, monkeypatch, caplog):
    monkeypatch.setattr(sampling, "MOST_BYTES", 1)
    with caplog.at_level("INFO", "lightning.pytorch.utilities.rank_zero"):
        probe, _, trace = look(Long(), LOADERS[kind](), sample_rows=100)[0]
    assert (probe.n_sampled, len(trace.inputs)) == (100, 40_000)
    assert "on 100 rows (40,000 tokens" in caplog.text


def test_a_whole_network_is_measured_on_sample_rows_however_short_the_run(caplog):
    with caplog.at_level("INFO", "lightning.pytorch.utilities.rank_zero"):
        fit(Foreign(), Pruning(amount=0.2, sample_rows=2000), train=loader(3000, batch_size=100), max_steps=1)
    assert "on 2,000 rows for Pruning" in caplog.text


def test_rows_that_the_sampler_leaves_out_are_never_seen():
    train = DataLoader(TensorDataset(*sorted_rows()), 10, sampler=SubsetRandomSampler(range(50)))
    probe = look(Foreign(), train)[0][0]
    assert sorted(torch.cat([x[:, 0] for x, _ in probe.batches]).tolist()) == [*range(50)]


def test_a_reloaded_loader_is_followed():
    class Curriculum(Foreign):
        def train_dataloader(self):
            return loader(16 * (1 + self.current_epoch))

    callback = scripted({})
    counts = Record("on_train_epoch_end", lambda *_: callback.samples["train"].probe().n_rows)
    quiet_trainer(callback, counts, reload_dataloaders_every_n_epochs=1).fit(Curriculum())
    assert counts.seen == [16, 32, 48]


class Reduced(Foreign):
    reduction: ClassVar[str]

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(optimizers=lambda m: torch.optim.SGD(m.parameters(), 0.0))

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1], reduction=self.reduction)


def test_a_summed_loss_is_read_as_its_mean():
    results = []
    for reduction in ("mean", "sum"):
        module = type("Module", (Reduced,), {"reduction": reduction})()
        _, loss, trace = look(module, loader(40))[0]
        results.append((loss, trace.gradient))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)


class Contrastive(Foreign):
    def loss(self, batch):
        outputs = self(batch[0])
        return nn.functional.cross_entropy(outputs @ outputs.T, torch.arange(len(outputs)))


@pytest.mark.parametrize(("module", "batch_sizes"), [(Foreign, [48]), (Contrastive, [16, 16, 16])])
def test_batches_are_joined_only_where_rows_do_not_interact(module, batch_sizes):
    probe = look(module(), loader())[0][0]
    assert (probe.batch_sizes, probe.summed) == (batch_sizes, False)


def test_a_large_model_is_probed_in_its_own_batches():
    assert look(Foreign(mlp(width=2**16)), loader(64, batch_size=32))[0][0].batch_sizes == [32, 32]


def test_a_batch_that_cannot_be_repeated_counts_as_a_mean():
    class FixedSize(Foreign):
        def forward(self, x):
            return self.net(x.view(16, 5))

    assert not look(FixedSize(), loader())[0][0].summed


class TwoSources(Foreign):
    def training_step(self, batch, batch_idx):
        return self.loss(batch["a"]) + self.loss(batch["b"])


@pytest.mark.parametrize("combine", [dict, lambda loaders: CombinedLoader(loaders, "min_size")])
def test_combined_loaders(combine):
    callback = scripted()
    fit(TwoSources(), callback, train=combine({"a": loader(), "b": loader(32, 1, 8)}))
    assert sizes(callback) == SIZES


@pytest.mark.parametrize("first", ["in order", "stream"])
def test_the_first_validation_loader_is_the_one_that_counts(first):
    module, callback = Foreign(), UnitInsertion(LAYERS, growth_policy=Curious())
    logged = Record("on_validation_end", lambda t, _: t.callback_metrics["val_loss/dataloader_idx_0"].item())
    fit(module, callback, logged, val=[LOADERS[first](), loader()], max_epochs=2)
    assert callback.policy.seen[2] == pytest.approx(logged.seen[0])


def test_torch_is_not_patched_for_a_step_without_activation_checkpointing():
    usual, seen = dict(vars(checkpoint)), []

    class Watching(Foreign):
        def forward(self, x):
            seen.append(all(vars(checkpoint)[name] is each for name, each in usual.items()))
            return super().forward(x)

    fit(Watching(), scripted())
    assert len(seen) > 15 and all(seen)
