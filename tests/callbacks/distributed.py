"""Scenarios for two gloo processes on loopback. `run_scenarios` runs those of `strategy="ddp"` as one rank."""

import importlib
import os
import socket
import warnings

import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, IterableDataset

from tests.callbacks.support import (
    LAYERS,
    Foreign,
    Invariants,
    Record,
    Script,
    idle_blocks,
    loader,
    mlp,
    rows,
    scripted,
    sizes,
    weights,
)
from tests.helpers import quiet_trainer
from zoo import GALNetwork, SoftDecisionTree
from zoo.callbacks import BlockInsertion, Pruning, TreeDeepening, UnitInsertion
from zoo.datamodules import ArrayDataModule, VehicleDataModule


def store_on_loopback(*, port, is_master, **options):
    """torch's own rendezvous store would listen on every interface."""
    if is_master:
        options.update(
            master_listen_fd=socket.create_server(("127.0.0.1", port)).detach(), multi_tenant=False
        )
    return torch.distributed.TCPStore(port=port, is_master=is_master, **options)


importlib.import_module("torch.distributed.rendezvous").TCPStore = store_on_loopback


class Loopback(Callback):
    """Unpickling it makes a spawned worker import this module."""


def on_two(*callbacks, strategy="ddp", devices=2, max_epochs=5, checks=True, **options):
    """The `checks` go by the parameters' names, which the removal of a block changes."""
    callbacks = *callbacks, *[Invariants()] * checks, Loopback()
    return quiet_trainer(*callbacks, strategy=strategy, devices=devices, max_epochs=max_epochs, **options)


def outcome(module, *callbacks, **more):
    return {"weights": weights(module), "sizes": [sizes(each) for each in callbacks], **more}


def foreign(**options):
    module, callback = Foreign(mlp(nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(0.2))), scripted()
    trained = Record("on_train_batch_start", lambda *_: None)
    trained.on_train_batch_start = lambda trainer, _, batch, index: trained.seen.extend(
        batch[0][:, 0].tolist()
    )
    probes = Record("on_train_end", lambda *_: callback.samples["train"].probe())
    others = WeightAveraging(), EarlyStopping("val_loss", patience=1)
    on_two(callback, trained, probes, *others, **options).fit(module, loader(47), loader(seed=1))
    sampled = torch.cat([x[:, 0] for x, _ in probes.seen[0].batches]).tolist()
    return outcome(module, callback, trained=trained.seen[:24], sampled=sampled, n_rows=probes.seen[0].n_rows)


def unused_parameters():
    return foreign(strategy=DDPStrategy(find_unused_parameters=True))


def accumulation():
    return foreign(accumulate_grad_batches=2)


class Manual(Foreign):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class Shard(IterableDataset):
    def __iter__(self):
        return zip(*rows(seed=torch.distributed.get_rank()), strict=True)


def manual_stream():
    module, callback = Manual(), scripted()
    on_two(callback).fit(module, DataLoader(Shard(), 16))
    return outcome(module, callback)


def default_policies():
    module, callbacks = Foreign(mlp(width=2)), [UnitInsertion(LAYERS), Pruning(LAYERS)]
    on_two(*callbacks).fit(module, loader(400, batch_size=32, shuffle=True))
    return outcome(module, *callbacks)


def whole_network():
    layers = nn.Conv1d(1, 4, 2), nn.GroupNorm(2, 4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 8), nn.GLU()
    module = Foreign(nn.Sequential(nn.Unflatten(1, (1, 5)), *layers, nn.Linear(4, 3)))
    callbacks = [Pruning(max_params=300), UnitInsertion(growth_policy=Script({1: "grow finish"}, count=20))]
    on_two(*callbacks, WeightAveraging()).fit(module, loader(96, shuffle=True))
    return outcome(module, *callbacks)


def blocks():
    module, pruning = Foreign(idle_blocks(1)), Pruning(amount=0.8, blocks=True, cost="flops")
    on_two(pruning, WeightAveraging(), checks=False, max_epochs=3).fit(module, loader(shuffle=True))
    assert len(module.net) < 5
    return outcome(module, pruning)


def deepening():
    module, callbacks = Foreign(idle_blocks(scales=[1.0])), [BlockInsertion(3), UnitInsertion()]
    on_two(*callbacks, WeightAveraging(), checks=False).fit(module, loader(96, shuffle=True))
    assert len(module.net) == 4
    return outcome(module, *callbacks)


def ours(model, grower):
    module, callbacks = model(), [grower(), Pruning()]
    on_two(*callbacks, max_epochs=4).fit(module, VehicleDataModule())
    return outcome(module, *callbacks)


def tree():
    return ours(SoftDecisionTree, TreeDeepening)


def network():
    return ours(GALNetwork, UnitInsertion)


def uneven_data(task):
    """Nine test rows in batches of four a process: the last batch has one row, and one process has none of it."""
    x, y = (each.numpy() for each in rows(45))
    target = y if task == "classification" else x[:, 0] * 3 + 0.5
    return ArrayDataModule(x, target, batch_size=4, seed=0, test_fraction=0.2, val_fraction=0.2)


def scores():
    results = {}
    for model in (SoftDecisionTree, GALNetwork):
        for task in ("classification", "regression"):
            module, data, trainer = model(), uneven_data(task), on_two(max_epochs=1)
            trainer.fit(module, data)
            trainer.save_checkpoint(f"{model.__name__}-{task}.ckpt")
            results[model.__name__, task] = trainer.validate(module, data, verbose=False)[0]
            results[model.__name__, task] |= trainer.test(module, data, verbose=False)[0]
    return results


def resumed():
    def run(*callbacks, ckpt_path=None):
        module, callback = Foreign(mlp(nn.ReLU(), nn.Dropout(0.3))), scripted()
        data = ArrayDataModule(*(each.numpy() for each in rows(64)), batch_size=8, seed=0)
        trainer = on_two(callback, *callbacks, enable_checkpointing=bool(callbacks))
        trainer.fit(module, data, ckpt_path=ckpt_path)
        return weights(module)

    unbroken = run(ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1))
    return {"unbroken": unbroken, "resumed": [run(ckpt_path=f"saved/step={step}.ckpt") for step in (3, 7)]}


def sharded_optimizer():
    module = Foreign(optimizers=lambda m: ZeroRedundancyOptimizer(m.parameters(), torch.optim.Adam))
    try:
        on_two(scripted()).fit(module, loader())
    except ValueError as error:
        return str(error)


GROWING = [
    foreign,
    unused_parameters,
    accumulation,
    manual_stream,
    default_policies,
    whole_network,
    blocks,
    deepening,
    tree,
    network,
]


def run_scenarios(rank, folder, environment):
    """With LOCAL_RANK set, as under torchrun, Lightning takes the process for one of a pair that is already running."""
    os.environ.update(environment, LOCAL_RANK=str(rank))
    os.chdir(folder)
    warnings.simplefilter("ignore")
    results = {}
    for scenario in [*GROWING, scores, resumed, sharded_optimizer]:
        seed_everything(0, verbose=False)
        torch.manual_seed(rank)  # so that nothing agrees by luck
        results[scenario.__name__] = scenario()
    torch.save(results, f"rank{rank}.pt")
    torch.distributed.barrier()
