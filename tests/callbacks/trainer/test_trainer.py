"""The Trainer's own features beside the callbacks."""

import csv
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    EarlyStopping,
    EMAWeightAveraging,
    LearningRateFinder,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch import nn

from tests.callbacks.support import (
    LAYERS,
    SIZES,
    Foreign,
    Invariants,
    Record,
    Script,
    fit,
    loader,
    mlp,
    rows,
    scripted,
    sizes,
    weights,
)
from tests.helpers import assert_same_weights, quiet_trainer
from zoo import GALNetwork, SoftDecisionTree
from zoo.callbacks import Pruning, ThresholdPolicy, TreeDeepening, UnitInsertion, load_resized
from zoo.datamodules import IrisDataModule


@pytest.mark.parametrize(
    "options",
    [
        {"num_sanity_val_steps": 2},
        {"barebones": True},
        {"val_check_interval": 1},
        {"check_val_every_n_epoch": 2},
        {"check_val_every_n_epoch": None, "val_check_interval": 4},
        {"limit_val_batches": 0},
        {"limit_train_batches": 2},
        {"overfit_batches": 1},
        {"max_epochs": -1, "max_steps": 15},
        {"profiler": "simple", "enable_progress_bar": True, "enable_model_summary": True},
    ],
    ids=str,
)
def test_each_change_comes_once_and_in_its_epoch(options):
    callback = scripted(ending="undo")
    fit(Foreign(), callback, train=loader(), val=loader(seed=1), **options)
    assert sizes(callback) == [*SIZES, (4, 5)]
    assert [change.epoch for change in callback.history] == [1, 2, 3, 4, 4]


def test_a_fast_dev_run_checks_the_layers_and_changes_nothing():
    callback = UnitInsertion(LAYERS, growth_policy="validation")
    fit(Foreign(), callback, Pruning(LAYERS), val=loader(), fast_dev_run=True)
    assert not callback.history
    with pytest.raises(ValueError, match="cannot be resized"):
        fit(Foreign(mlp(nn.Softmax(1))), scripted(), fast_dev_run=True)


def test_changes_are_logged():
    logger = CSVLogger(".")
    fit(Foreign(), scripted(), Pruning(LAYERS, policy=Script({})), logger=logger, log_every_n_steps=1)
    lines = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))

    def column(name):
        return [(int(line["epoch"]), float(line[name])) for line in lines if line[name]]

    assert column("units/net.0") == [(0, 4), (1, 5), (2, 6), (3, 5), (4, 4)]
    assert column("UnitInsertion[net.0]/size_change") == [(1, 1), (2, 1), (3, -1), (4, -1)]


def test_the_size_can_be_monitored_in_every_epoch():
    shown = Record(
        "on_train_epoch_start", lambda t, _: (dict(t.callback_metrics), dict(t.progress_bar_metrics))
    )
    fit(Foreign(), scripted({2: "grow"}), shown, val=loader())
    assert [[each["units/net.0"] for each in both] for both in shown.seen[1:]] == [
        [4, 4],
        [4, 4],
        [5, 5],
        [5, 5],
    ]


@pytest.mark.parametrize("options", [{}, {"val_check_interval": 1}, {"check_val_every_n_epoch": 2}], ids=str)
def test_a_ranked_checkpoint_holds_the_architecture_that_earned_its_score(options):
    ranked = ModelCheckpoint(".", monitor="val_loss", save_top_k=-1)
    val = loader(seed=1, batch_size=48)
    fit(
        Foreign(),
        ranked,
        scripted(ending="undo"),
        val=val,
        enable_checkpointing=True,
        max_epochs=6,
        **options,
    )
    widths = set()
    for path, score in ranked.best_k_models.items():
        module = load_resized(Foreign(), torch.load(path, weights_only=True))
        assert module.loss(rows(seed=1)).item() == pytest.approx(score.item())
        widths.add(module.net[0].out_features)
    assert len(widths) > 1 or options == {"check_val_every_n_epoch": 2}


@pytest.mark.parametrize("weights_only", [False, True])
def test_testing_the_best_checkpoint_leaves_the_history_and_a_later_fit_whole(weights_only):
    module, callback = Foreign(), scripted()
    widest = ModelCheckpoint(".", monitor="units/net.0", mode="max", save_weights_only=weights_only)
    trainer = fit(module, callback, widest, val=loader(), enable_checkpointing=True)
    trainer.test(ckpt_path="best", dataloaders=loader(), verbose=False)
    assert (module.net[0].out_features, sizes(callback)) == (6, SIZES)

    tested = weights(module)
    trainer.fit_loop.max_epochs = 6
    trainer.fit(module, loader(), loader())
    assert all((tested[name] != value).all() for name, value in weights(module).items())

    fresh, reader = Foreign(), scripted()
    quiet_trainer(reader).validate(fresh, loader(), ckpt_path=widest.best_model_path, verbose=False)
    torch.testing.assert_close(weights(fresh), tested, rtol=0, atol=0)
    assert sizes(reader) == ([] if weights_only else SIZES[:2])


def test_a_second_fit_goes_on_and_a_new_run_starts_over():
    module, callback = Foreign(), scripted()
    trainer = fit(module, callback, max_epochs=3)
    trainer.fit_loop.max_epochs = 5
    trainer.fit(module, loader())
    assert sizes(callback) == SIZES
    trainer.fit_loop.max_epochs = 6
    trainer.fit(Foreign(), loader())
    assert not callback.history
    fit(module, callback, max_epochs=2)
    assert sizes(callback) == [(4, 5)]


class Stalled(Foreign):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", 1.0)


@pytest.mark.parametrize("patience", [1, 2])
@pytest.mark.parametrize("at_epoch_end", [True, False])
def test_early_stopping_waits_for_a_change_that_is_coming_and_then_for_its_scores(patience, at_epoch_end):
    stopper = EarlyStopping("val_loss", patience=patience, check_on_train_epoch_end=at_epoch_end)
    callback = scripted({7: "remember grow"}, ending="undo")
    trainer = fit(Stalled(), stopper, callback, val=loader(), max_epochs=50)
    assert trainer.current_epoch == 7 + 1 + patience
    assert sizes(callback) == [(4, 5), (5, 4)]


@pytest.mark.parametrize(
    "policy",
    [ThresholdPolicy(max_error=1.0, min_variance=0), Script({4: "finish", 5: "grow"}), Script({50: "grow"})],
)
def test_early_stopping_still_stops_when_no_change_is_coming(policy):
    callbacks = EarlyStopping("val_loss", patience=2), UnitInsertion(LAYERS, growth_policy=policy)
    assert fit(Stalled(), *callbacks, val=loader(), max_epochs=50).current_epoch == 3


AVERAGERS = {
    "mean": WeightAveraging,
    "ema": lambda: EMAWeightAveraging(decay=0.8),
    "swa": lambda: StochasticWeightAveraging(0.01, swa_epoch_start=1),
}


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("averager", AVERAGERS)
def test_averages_follow_growth_and_pruning(averager, first):
    module, callback = Foreign(), scripted({1: "grow", 3: "prune"})
    ends = Record("on_train_batch_end", lambda _, m: m.net[0].bias.detach().clone())
    both = [AVERAGERS[averager](), callback][:: 1 if first else -1]
    fit(module, *both, ends, val=loader())
    assert sizes(callback) == [(4, 5), (5, 4)]
    # Each unit's average lies within the path that this very unit took, and is not its last value.
    kept = (ends.seen[9][:, None] - ends.seen[8]).abs().argmin(1)
    path = torch.stack([*(each[kept] for each in ends.seen[3:9]), *ends.seen[9:]])
    averaged = module.net[0].bias
    assert ((path.amin(0) - 0.03 < averaged) & (averaged < path.amax(0) + 0.03)).all()
    assert (averaged != path[-1]).all()


def test_an_undo_restarts_the_average():
    module = Foreign()
    steps = Record("on_train_batch_end", lambda _, m: m.net[2].weight.detach().clone())
    fit(module, scripted({1: "remember grow", 2: "undo"}), WeightAveraging(), steps, max_epochs=3)
    torch.testing.assert_close(module.net[2].weight, torch.stack(steps.seen[6:]).mean(0))

    starts = Record("on_train_epoch_start", lambda _, m: m.net[2].weight.detach().clone())
    fit(module, scripted({1: "remember grow", 2: "undo"}), AVERAGERS["swa"](), starts)
    torch.testing.assert_close(module.net[2].weight, torch.stack(starts.seen[2:]).mean(0))


def test_nothing_changes_in_the_epoch_that_swa_adds_for_batch_norm():
    module = Foreign(mlp(nn.BatchNorm1d(4), nn.ReLU()))
    callback = scripted({1: "grow", 2: "remember grow", 3: "grow prune"}, ending="undo")
    trainer = fit(module, AVERAGERS["swa"](), callback, max_epochs=3)
    assert trainer.current_epoch == 4
    assert [(change.epoch, change.action) for change in callback.history] == [
        (1, "grow"),
        (2, "grow"),
        (2, "undo"),
    ]
    torch.testing.assert_close(module.net[1][0].running_mean, module.net[0](rows()[0]).mean(0))


@pytest.mark.filterwarnings("ignore:SWA is currently only supported every epoch")
@pytest.mark.parametrize("averager", AVERAGERS)
@pytest.mark.parametrize(
    ("model", "grower"), [(SoftDecisionTree, TreeDeepening), (GALNetwork, UnitInsertion)]
)
def test_averaging_a_model_that_takes_its_sizes_from_the_data(averager, model, grower):
    module, callback = model(), grower(growth_policy=Script({1: "remember grow", 2: "undo grow"}))
    trainer = quiet_trainer(AVERAGERS[averager](), callback, Invariants(), max_epochs=4)
    trainer.fit(module, IrisDataModule())
    trainer.save_checkpoint("averaged.ckpt")
    assert module.size == callback.history[0].size_after
    assert_same_weights(model.load_from_checkpoint("averaged.ckpt"), module)


class Tunable(Foreign):
    lr, batch_size = 0.01, 8
    validation_step = LightningModule.validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)

    def train_dataloader(self):
        return loader(batch_size=self.batch_size)


@pytest.mark.parametrize("way", ["tuner", "callback", "batch size"])
def test_finders_run_first_and_leave_the_callbacks_whole(way):
    module, callback = Tunable(), scripted()
    finders = {
        "callback": [LearningRateFinder(num_training_steps=20)],
        "batch size": [BatchSizeFinder(max_trials=2)],
    }
    trainer = quiet_trainer(callback, *finders.get(way, []), Invariants(), max_epochs=5)
    if way == "tuner":
        Tuner(trainer).lr_find(module, num_training=20)
        assert not callback.history
    trainer.fit(module)
    assert (module.lr, module.batch_size) != (0.01, 8)
    assert sizes(callback) == SIZES


@pytest.mark.parametrize("whole", [True, False])
def test_compiled_code_serves_more_shapes_than_torch_would_allow(whole):
    widths = []

    def backend(graph, inputs):
        widths.append(writer.out_features)
        return graph.forward

    module = Foreign()
    writer = module.net[0]
    if not whole:
        module.net = torch.compile(module.net, backend=backend, fullgraph=True)
    compiled = torch.compile(module, backend=backend, fullgraph=True) if whole else module
    # A limit of 2 stands for the usual 8. Epoch 2 looks at the model, and must not recompile it.
    callback = scripted({1: "grow", 2: "remember", 3: "grow", 4: "grow"})
    with torch._dynamo.config.patch(recompile_limit=2):
        fit(compiled, callback)
    torch.compiler.reset()
    assert widths == [4, 5, 6, 7]
