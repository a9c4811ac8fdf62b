"""A fit inside someone else's program leaves no trace on it."""

import logging
import os
import random
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from tests.helpers import assert_same_weights
from zoo import GALNetwork
from zoo.callbacks import UnitInsertion
from zoo.datamodules import IrisDataModule
from zoo.fitting import fit_quietly


def fit(*callbacks, seed=0):
    module = GALNetwork()
    data = IrisDataModule(seed=seed, val_fraction=0)
    fit_quietly(module, data, [UnitInsertion(), *callbacks], seed=seed, max_epochs=3)
    return module


def handlers():
    return [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]


def process_state():
    loggers = map(logging.getLogger, ["", "lightning.pytorch", "lightning.pytorch.utilities.rank_zero"])
    return [
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        random.getstate(),
        dict(os.environ),
        handlers(),
        list(warnings.filters),
        [(logger.level, list(logger.filters)) for logger in loggers],
        torch.is_grad_enabled(),
    ]


def test_a_fit_says_writes_and_changes_nothing(capfd, tmp_path, monkeypatch):
    fit()  # first imports add warning filters of their own
    records = []
    monkeypatch.setattr(logging.Logger, "callHandlers", lambda _, record: records.append(record))
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("error")
        before = process_state()
        module = fit()
        assert process_state() == before
    assert capfd.readouterr() == ("", "")
    assert records == list(tmp_path.iterdir()) == []
    assert not module.training


def test_warning_filters_that_others_set_during_a_fit_stay_and_ours_go():
    fit()
    before, other = [*warnings.filters], warnings.catch_warnings()
    fit(LambdaCallback(on_train_end=lambda *_: warnings.filterwarnings("error", "theirs")))
    assert warnings.filters[0][1].pattern == "theirs"
    assert warnings.filters[1:] == before
    fit(LambdaCallback(on_train_end=lambda *_: other.__enter__()))  # as a thread that outlasts the fit would
    assert warnings.filters[1:] == before
    other.__exit__(None, None, None)
    assert warnings.filters[1:] == before


def test_the_callers_signal_handlers_stay_in_force_during_a_fit():
    seen = []
    fit(LambdaCallback(on_train_epoch_end=lambda *_: seen.append(handlers())))
    assert seen == [handlers()] * 3


def test_a_cluster_around_the_process_does_not_concern_the_fit(monkeypatch):
    alone = fit()
    for name, value in {"SLURM_NTASKS": "4", "SLURM_JOB_NAME": "job", "PL_GLOBAL_SEED": "5"}.items():
        monkeypatch.setenv(name, value)
    assert_same_weights(fit(), alone)


def test_fits_in_threads_end_as_they_do_alone():
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda seed: fit(seed=seed), range(3)))
    for seed, module in enumerate(together):
        assert_same_weights(module, fit(seed=seed))
    assert not torch.equal(together[0].hidden.weight[0], together[1].hidden.weight[0])


@pytest.mark.parametrize("stop", [KeyboardInterrupt, SystemExit])
def test_an_interrupt_reaches_the_caller_and_the_next_one_will(stop):
    def interrupt(*_):
        raise stop

    before = handlers()
    with pytest.raises(stop):
        fit(LambdaCallback(on_train_epoch_end=interrupt))
    assert handlers() == before
