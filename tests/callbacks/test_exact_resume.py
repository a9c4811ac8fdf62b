"""A resumed run ends bit for bit where the unbroken one does."""

import multiprocessing
import os
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    EarlyStopping,
    EMAWeightAveraging,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import nn

from tests.callbacks.support import Foreign, Invariants, Record, loader, mlp, priced_pair, rows, scripted
from tests.helpers import quiet_trainer
from zoo import GALNetwork, SoftDecisionTree, WeightedKNN
from zoo.callbacks import ExactResume, Pruning, TreeDeepening, UnitInsertion
from zoo.callbacks.checkpointing.saving import WholeFileIO
from zoo.datamodules import ArrayDataModule, WineDataModule

KINDS = {
    "epoch end": ({}, {}),
    "epoch end, limit in steps": ({}, {"max_epochs": -1, "max_steps": 15}),
    "validation end": ({"save_on_train_epoch_end": False}, {}),
    "validation within the epoch": ({}, {"val_check_interval": 2}),
    "step": ({"every_n_train_steps": 1}, {}),
    "step, with validation due": ({"every_n_train_steps": 2}, {"val_check_interval": 1}),
}


def on_plateau(module):
    assert module.trainer.estimated_stepping_batches  # makes the loaders early, as OneCycleLR's users do
    optimizer = torch.optim.Adam(module.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.9)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}


def with_dropout():
    return Foreign(mlp(nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(0.3)), on_plateau)


def our_data():
    return {"datamodule": ArrayDataModule(*(each.numpy() for each in rows(64)), batch_size=16, seed=0)}


def run(make, saving=None, ckpt_path=None, **options):
    """Everything that a run ends with. A resumed one starts from other weights and another random state."""
    seed_everything(1 if ckpt_path else 0, verbose=False)
    module, callbacks, data = make()
    savers = [] if saving is None else [ModelCheckpoint("saved", "{step:03}", save_top_k=-1, **saving)]
    options = {"max_epochs": 5, "enable_checkpointing": bool(savers)} | options
    adds_groups = any(isinstance(each, BaseFinetuning) for each in callbacks)
    trainer = quiet_trainer(*callbacks, *savers, *[] if adds_groups else [Invariants()], **options)
    trainer.fit(module, **data, ckpt_path=ckpt_path, weights_only=True)
    tensors = dict(module.state_dict()), [each.state_dict()["state"] for each in trainer.optimizers]
    others = (
        trainer.current_epoch,
        trainer.global_step,
        [each.state_dict()["param_groups"] for each in trainer.optimizers],
        [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
        [each.history for each in callbacks if hasattr(each, "history")],
        [each.wait_count for each in trainer.early_stopping_callbacks],
        [(line["epoch"], line["size"], line.get("val_loss")) for line in getattr(module, "curve", [])],
    )
    return tensors, others


def assert_same_end(resumed, unbroken):
    assert resumed[1] == unbroken[1]
    torch.testing.assert_close(resumed[0], unbroken[0], rtol=0, atol=0)


def assert_resumes_from_every_checkpoint(make, saving, skip_last=False, **options):
    unbroken = run(make, saving, **options)
    paths = sorted(Path("saved").iterdir())
    assert len(paths) > 2
    for path in paths[:-1] if skip_last else paths:
        assert_same_end(run(make, ckpt_path=path, **options), unbroken)
    return unbroken


pytestmark = pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")


@pytest.mark.parametrize("kind", KINDS)
def test_from_every_kind_of_checkpoint(kind):
    def make():
        return with_dropout(), [EarlyStopping("val_loss", patience=9), scripted(ending="undo")], our_data()

    # Lightning never enters a run that is at its limit, so the last plateau step, which moves nothing, is lost.
    saving, options = KINDS[kind]
    skip_last = "epoch end" in kind
    assert_resumes_from_every_checkpoint(make, saving, skip_last, **options)


@pytest.mark.parametrize("kind", ["epoch end", "validation end"])
def test_with_ordinary_loaders_a_sample_and_an_average(kind):
    def make():
        data = {"train_dataloaders": loader(96, shuffle=True), "val_dataloaders": loader(seed=1)}
        callbacks = [*priced_pair(sample_rows=64), EMAWeightAveraging(decay=0.9)]
        return with_dropout(), callbacks, data

    unbroken = assert_resumes_from_every_checkpoint(make, KINDS[kind][0], skip_last=True, max_epochs=4)
    assert unbroken[1][4][0]


def test_a_loader_that_cannot_resume_within_an_epoch_still_gets_each_change_once():
    def make():
        return Foreign(), [scripted()], {"train_dataloaders": loader()}

    unbroken = run(make, {"every_n_train_steps": 4})
    for path in sorted(Path("saved").iterdir()):
        resumed = run(make, ckpt_path=path)
        assert (resumed[1][:2], resumed[1][4]) == (unbroken[1][:2], unbroken[1][4])


@pytest.mark.parametrize("saving", [{}, {"every_n_train_steps": 20}], ids=["epoch end", "step"])
@pytest.mark.parametrize(
    ("model", "grower"), [(SoftDecisionTree, TreeDeepening), (GALNetwork, UnitInsertion)]
)
def test_our_models_with_their_defaults_to_the_end_that_they_choose(model, grower, saving):
    def make():
        return model(), [grower(), Pruning()], {"datamodule": WineDataModule()}

    unbroken = assert_resumes_from_every_checkpoint(make, saving, max_epochs=40)
    assert unbroken[1][0] < 40


@pytest.mark.parametrize("order", [1, -1])
def test_with_stochastic_weight_averaging(order):
    def make():
        return (
            Foreign(),
            [StochasticWeightAveraging(0.01, 1, annealing_epochs=0), scripted()][::order],
            our_data(),
        )

    unbroken = run(make, {})
    resumed = run(make, ckpt_path="saved/step=009.ckpt")
    torch.testing.assert_close(resumed[0], unbroken[0], rtol=0, atol=0)


class Thawing(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[:2], train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 2:
            self.unfreeze_and_add_param_group(module.net[:2], optimizer)


@pytest.mark.parametrize("resizer", [scripted, ExactResume])
def test_what_finetuning_has_thawed_stays_thawed(resizer):
    def make():
        net = mlp(nn.BatchNorm1d(4), nn.ReLU())
        module = Foreign(net, lambda m: torch.optim.Adam(m.net[2].parameters(), 0.01))
        callback = scripted({1: "grow", 3: "prune"}) if resizer is scripted else resizer()
        return module, [Thawing(), callback], our_data()

    assert_resumes_from_every_checkpoint(make, {}, skip_last=True, max_epochs=4)


def test_a_model_of_ours_with_no_callback():
    class Noisy(GALNetwork):
        def forward(self, x):
            return super().forward(nn.functional.dropout(x, 0.2, self.training))

    assert_resumes_from_every_checkpoint(lambda: (Noisy(), [], our_data()), {}, max_epochs=3)


def test_a_model_that_takes_no_gradient_steps():
    def make():
        return WeightedKNN(condense=True), [], {"datamodule": WineDataModule(seed=0)}

    assert assert_resumes_from_every_checkpoint(make, {}, max_epochs=20)[1][0] < 20


def test_a_run_that_stopped_early_stays_stopped():
    def make():
        callbacks = [
            EarlyStopping("val_loss", min_delta=9, patience=1),
            scripted({1: "remember grow"}, ending="undo"),
        ]
        return with_dropout(), callbacks, our_data()

    assert assert_resumes_from_every_checkpoint(make, {}, max_epochs=20)[1][0] == 3


def test_a_run_cut_short_within_an_epoch_finishes_that_epoch():
    def make():
        return Foreign(mlp(nn.Dropout(0.3))), [scripted({1: "grow", 3: "prune"})], our_data()

    run(make, {}, max_steps=7)
    assert_same_end(run(make, ckpt_path="saved/step=007.ckpt"), run(make))


@pytest.mark.parametrize(
    "hook", ["on_train_batch_start", "on_validation_batch_start", "on_train_epoch_start"]
)
def test_a_checkpoint_saved_on_an_exception_gets_each_change_once(hook):
    def fail(trainer, _):
        if trainer.current_epoch == 2:
            raise InterruptedError

    def make(*extra):
        return lambda: (Foreign(), [scripted(), *extra], our_data())

    with pytest.raises(InterruptedError):
        run(make(Record(hook, fail)), {"save_on_exception": True, "save_last": True})
    assert run(make(), ckpt_path="saved/last.ckpt")[1][4] == run(make())[1][4]


def test_the_last_checkpoint_of_a_monitor_is_old_but_still_resumes_exactly():
    def make(*extra):
        return lambda: (with_dropout(), [scripted(), *extra], our_data())

    widest = ModelCheckpoint("ranked", monitor="units/net.0", mode="max", save_last=True)
    unbroken = run(make(widest), enable_checkpointing=True)
    assert torch.load("ranked/last.ckpt")["epoch"] == 2
    assert_same_end(run(make(), ckpt_path="ranked/last.ckpt"), unbroken)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class DiesWhenPickled:
    __reduce__ = lambda self: die()  # noqa: E731


class Killer(Callback):
    def __init__(self, hook):
        self.hook = hook

    def on_train_batch_end(self, trainer, *_):
        if self.hook == "step" and trainer.current_epoch == 3:
            die()

    def on_save_checkpoint(self, trainer, module, checkpoint):
        if self.hook == "save" and trainer.current_epoch == 3:
            checkpoint["last"] = DiesWhenPickled()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("hook", ["step", "save"])
def test_after_sigkill(hook):
    def make(*extra):
        return lambda: (with_dropout(), [scripted(), *extra], our_data())

    child = multiprocessing.get_context("fork").Process(
        target=run,
        args=(make(Killer(hook), ModelCheckpoint("saved", "last", enable_version_counter=False)),),
        kwargs={"enable_checkpointing": True},
    )
    child.start()
    child.join(120)
    assert child.exitcode == -signal.SIGKILL
    assert torch.load("saved/last.ckpt", weights_only=True)["epoch"] == 2
    assert_same_end(run(make(), ckpt_path="saved/last.ckpt"), run(make()))


def test_a_save_never_writes_over_the_earlier_checkpoint(monkeypatch):
    """Also when the system's temporary folder is on another file system, where Lightning's own save does."""
    monkeypatch.setattr(os, "rename", lambda *_: (_ for _ in ()).throw(OSError("another file system")))

    def writes_over(io):
        io.save_checkpoint({"version": 1}, "./model.ckpt")
        with Path("model.ckpt").open("rb") as earlier:
            io.save_checkpoint({"version": 2}, "./model.ckpt")
            return torch.load(earlier) != {"version": 1}

    assert writes_over(TorchCheckpointIO())
    assert not writes_over(WholeFileIO())
    assert [path.name for path in Path().iterdir()] == ["model.ckpt"]


def test_other_ways_of_saving_are_left_alone():
    class Own(TorchCheckpointIO):
        pass

    trainer = quiet_trainer(ExactResume(), plugins=Own(), max_epochs=1)
    trainer.fit(Foreign(), loader())
    assert type(trainer.strategy.checkpoint_io) is Own
    WholeFileIO().save_checkpoint({"version": 1}, "memory://folder/model.ckpt")
    assert WholeFileIO().load_checkpoint("memory://folder/model.ckpt") == {"version": 1}
