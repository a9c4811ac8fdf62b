"""`max_time`, on a clock that only the tests advance."""

import time

import numpy as np
import pytest
from lightning.pytorch import Callback

from tests.helpers import quiet_trainer
from zoo import GALEnsemble, GALNetwork, SoftForest
from zoo.callbacks import Pruning, TreeDeepening, UnitInsertion
from zoo.datamodules import ArrayDataModule
from zoo.estimators import GALRegressor

X = np.random.default_rng(0).normal(size=(1500, 4))
Y = np.sin(3 * X[:, 0]) * X[:, 1] + np.abs(X[:, 2])


class Clock(Callback):
    """Reading the table takes 20 seconds, a step takes longer as the model grows, and so does each pause."""

    now = 1000.0

    def setup(self, trainer, module, stage):
        self.now += 20

    def on_train_epoch_start(self, trainer, module):
        self.now += 2

    def on_train_batch_start(self, trainer, module, batch, index):
        self.now += 0.5 + 0.1 * trainer.current_epoch


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    return clock


@pytest.mark.parametrize("seconds", [90, 115])
@pytest.mark.parametrize(
    ("kind", "growth"),
    [(GALEnsemble, UnitInsertion), (GALNetwork, UnitInsertion), (SoftForest, TreeDeepening)],
)
def test_a_run_ends_on_time_pruned_and_with_its_rate_at_zero(clock, kind, growth, seconds):
    model, pruning = kind(), Pruning()
    trainer = quiet_trainer(clock, growth(), pruning, max_epochs=100, max_time={"seconds": seconds})
    trainer.fit(model, ArrayDataModule(X, Y, val_fraction=0, test_fraction=0))
    assert 0.8 * seconds < clock.now - Clock.now <= seconds
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0
    assert pruning.finished
    assert np.mean((model.predict(X) - Y) ** 2) < 0.9 * Y.var()


def test_a_slow_model_gets_shorter_epochs_and_the_time_left_is_printed(clock, monkeypatch, capsys):
    forward = GALNetwork.forward

    def slow(model, x):
        clock.now += 0.1
        return forward(model, x)

    monkeypatch.setattr(GALNetwork, "forward", slow)
    monkeypatch.setattr("zoo.models.training._FEWEST_TIMED_STEPS", 2)
    model = GALRegressor(max_time=15, verbose=True, random_state=0).fit(X, Y)
    assert model.module_.recipe.max_steps < 6 and "s left" in capsys.readouterr().out


def test_time_to_spare_changes_nothing():
    free, timed = (
        GALRegressor(max_time=each, max_epochs=4, random_state=0).fit(X, Y) for each in (None, 1e6)
    )
    np.testing.assert_array_equal(free.predict(X), timed.predict(X))


def test_a_set_up_that_takes_all_the_time_is_named(clock):
    with pytest.warns(UserWarning, match="max_time is over before the first step"):
        quiet_trainer(clock, max_time={"seconds": 10}).fit(GALNetwork(), ArrayDataModule(X, Y))
