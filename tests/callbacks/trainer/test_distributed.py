"""Two processes, as `ddp` and as `ddp_spawn`."""

import multiprocessing
import os
import pickle
import socket
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy

import zoo
from tests.callbacks import distributed
from tests.callbacks.distributed import on_two
from tests.callbacks.support import SIZES, Foreign, Script, loader, rows, scripted, sizes
from tests.helpers import assert_same_weights, quiet_trainer
from zoo.callbacks import TreeDeepening, load_resized
from zoo.datamodules import IrisDataModule

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
ROOT = Path(__file__).parents[3]


def loopback():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": interface,
        "OMP_NUM_THREADS": "1",
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where a pair of processes has run all scenarios. They are forked, which spares two imports of torch."""
    folder, environment, fork = (
        tmp_path_factory.mktemp("ddp"),
        loopback(),
        multiprocessing.get_context("fork"),
    )
    pair = [
        fork.Process(target=distributed.run_scenarios, args=(rank, folder, environment)) for rank in (0, 1)
    ]
    try:
        for each in pair:
            each.start()
        # The first to end is checked first, since its failure would leave the other waiting.
        ended = wait([each.sentinel for each in pair], 600)
        for each in sorted(pair, key=lambda each: each.sentinel not in ended):
            each.join(60)
            assert each.exitcode == 0
    finally:
        for each in pair:
            if each.is_alive():
                each.kill()
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"rank{rank}.pt") for rank in (0, 1)]


@pytest.mark.parametrize("scenario", [each.__name__ for each in distributed.GROWING])
def test_ranks_end_with_the_same_shapes_and_weights(ranks, scenario):
    first, second = (rank[scenario] for rank in ranks)
    assert first["sizes"] == second["sizes"]
    is_scripted = len(first["sizes"]) == 1 and scenario != "blocks"
    assert first["sizes"] == [SIZES] if is_scripted else first["sizes"][0]
    # DDP itself leaves each rank's BatchNorm statistics of the last batch apart.
    for name in (name for name in first["weights"] if "running" not in name):
        assert torch.equal(first["weights"][name], second["weights"][name])


def test_training_is_sharded_and_decisions_see_every_row_once(ranks):
    first, second = (rank["foreign"] for rank in ranks)
    every_row = sorted(rows(47)[0][:, 0].tolist())
    assert sorted({*first["trained"], *second["trained"]}) == every_row
    assert len({*first["trained"]} & {*second["trained"]}) == 1  # the row with which torch pads the shards
    assert sorted(first["sampled"]) == sorted(second["sampled"]) == every_row
    assert first["n_rows"] == 47


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("model", ["SoftDecisionTree", "GALNetwork"])
def test_uneven_shards_give_the_scores_of_one_process(ranks, folder, model, task):
    module = getattr(zoo, model).load_from_checkpoint(folder / f"{model}-{task}.ckpt")
    data, trainer = distributed.uneven_data(task), quiet_trainer()
    alone = trainer.validate(module, data, verbose=False)[0] | trainer.test(module, data, verbose=False)[0]
    assert len(data.indices["test"]) % 8 == 1
    for rank in ranks:
        assert rank["scores"][model, task] == pytest.approx(alone, rel=1e-4)


def test_each_rank_resumes_with_its_own_dropout(ranks):
    for rank in ranks:
        for resumed in rank["resumed"]["resumed"]:
            torch.testing.assert_close(resumed, rank["resumed"]["unbroken"], rtol=0, atol=0)


def test_a_sharded_optimizer_is_refused(ranks):
    assert "ZeroRedundancyOptimizer has sharded" in ranks[0]["sharded_optimizer"]


def test_the_parent_of_a_spawned_worker_gets_the_grown_module_and_the_history(monkeypatch):
    """One worker, since each imports torch afresh. The next test has two under the same launcher."""
    os.environ.update(loopback())
    monkeypatch.syspath_prepend(ROOT)
    module, callback = Foreign(), scripted({1: "remember grow", 2: "grow"})
    saver = ModelCheckpoint("saved")
    trainer = on_two(
        callback, saver, strategy="ddp_spawn", devices=1, max_epochs=3, enable_checkpointing=True
    )
    trainer.fit(module, loader())
    assert isinstance(trainer.strategy, DDPStrategy)
    assert sizes(callback) == [(4, 5), (5, 6)]
    assert_same_weights(module, load_resized(Foreign(), torch.load(saver.best_model_path)))
    assert b"zoo" not in pickle.dumps(module)


# Forking goes through the same launcher, and spares two imports of torch.
@pytest.mark.parametrize("growing", [True, False])
def test_the_parent_of_forked_workers_can_predict_raw_rows_and_test(growing):
    os.environ.update(loopback())
    module, data = zoo.SoftDecisionTree(), IrisDataModule()
    callbacks = [TreeDeepening(Script({1: "grow"}))] * growing
    trainer = on_two(*callbacks, strategy="ddp_fork", max_epochs=3, enable_checkpointing=True)
    trainer.fit(module, data)
    assert (module.n_leaves, len(module.curve)) == (2 + growing, 3)
    assert [sizes(each) for each in callbacks] == [[(2, 3)]] * growing
    features, labels = data.raw("test")
    accuracy = trainer.test(module, data, ckpt_path="best", verbose=False)[0]["test_accuracy"]
    assert (module.predict(features) == labels).mean() == pytest.approx(accuracy)


def test_a_fit_that_has_nothing_of_ours_is_left_as_it_was():
    os.environ.update(loopback())
    module = Foreign()
    before = module.net[0].weight.clone()
    on_two(strategy="ddp_fork", max_epochs=1).fit(module, loader())
    assert not torch.equal(module.net[0].weight, before)
