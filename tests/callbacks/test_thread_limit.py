from multiprocessing import Process

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from tests.helpers import quiet_trainer
from zoo import GALNetwork
from zoo.callbacks.trainer import thread_limit
from zoo.datamodules import IrisDataModule


@pytest.fixture
def setting(monkeypatch):
    """Stands in for torch's number of threads, which starts at 8."""
    numbers = [8]
    monkeypatch.setattr(torch, "get_num_threads", lambda: numbers[-1])
    monkeypatch.setattr(torch, "set_num_threads", numbers.append)
    return numbers


@pytest.mark.parametrize(("hidden", "expected"), [(2, 1), (200, 8)])
def test_only_a_large_step_is_shared_between_threads(setting, monkeypatch, hidden, expected):
    monkeypatch.setattr(thread_limit, "_WORK_WORTH_SHARING", 100_000)
    seen = set()
    watch = LambdaCallback(on_train_batch_end=lambda *_: seen.add(setting[-1]))
    quiet_trainer(watch, max_epochs=2).fit(GALNetwork(initial_hidden=hidden), IrisDataModule(batch_size=100))
    assert seen == {expected} and setting[-1] == 8


@pytest.mark.parametrize(("variable", "expected"), [(None, 1), ("8", 8)])
def test_a_worker_of_a_pool_takes_one_thread_unless_it_is_given_more(
    setting, monkeypatch, variable, expected
):
    monkeypatch.setattr(thread_limit, "_WORK_WORTH_SHARING", 0)
    monkeypatch.setattr(thread_limit, "current_process", lambda: Process(daemon=True))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if variable:
        monkeypatch.setenv("OMP_NUM_THREADS", variable)
    quiet_trainer(max_steps=1).fit(GALNetwork(), IrisDataModule())
    assert setting[1] == expected


def test_a_failed_run_gives_the_threads_back(setting):
    with pytest.raises(FloatingPointError):
        quiet_trainer().fit(GALNetwork(lr=1e30), IrisDataModule())
    assert setting[-2:] == [1, 8]
