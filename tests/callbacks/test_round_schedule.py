import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset

from tests.callbacks.support import LAYERS, Foreign, Record, fit, loader
from zoo.callbacks import RoundSchedule, UnitInsertion
from zoo.callbacks.scheduling.round_schedule import round_schedules

STEPS = 10


def in_rounds(module, finishing_epochs=2):
    optimizer = torch.optim.SGD(module.parameters(), 0.01)
    schedule = RoundSchedule(optimizer, module.trainer, finishing_epochs)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def rates(*callbacks, train=None, **limits):
    """The learning rate as a share of its peak, (epochs, steps)."""
    record = Record("on_train_batch_start", lambda trainer, _: trainer.optimizers[0].param_groups[0]["lr"])
    train = loader(4 * STEPS, batch_size=4) if train is None else train
    fit(Foreign(optimizers=in_rounds), *callbacks, record, train=train, **limits)
    return torch.tensor(record.seen).view(-1, STEPS) / 0.01


@pytest.mark.parametrize("limits", [{"max_epochs": 4}, {"max_epochs": -1, "max_steps": 4 * STEPS}])
def test_each_epoch_settles_and_the_last_ones_fall_to_zero(limits):
    first, second, *finishing = rates(**limits)
    assert first.equal(second)
    assert first[0] == 1 and first[-1] < 0.4
    torch.testing.assert_close(torch.cat(finishing), torch.linspace(1, 0, 2 * STEPS + 1)[:-1])


def test_the_run_ends_when_growth_does_whatever_the_limit():
    short, long = (rates(UnitInsertion(LAYERS, price=1e9), max_epochs=limit) for limit in (20, 40))
    assert len(short) == 4  # a round of progress, a stalled one, and two to finish
    assert short.equal(long)


def test_the_trainer_s_schedules_tell_how_near_the_end_is():
    def answers(trainer, _):
        schedules = round_schedules(trainer)
        return schedules.finishing, schedules.in_last_epoch, schedules.done

    record = Record("on_train_epoch_end", answers)
    rates(UnitInsertion(LAYERS, price=1e9), record, max_epochs=20)
    assert record.seen[1:] == [(False, False, False), (True, True, False), (True, True, True)]
    assert answers(fit(Foreign(), max_epochs=1), None) == (False, False, False)


def test_with_no_finishing_epochs_the_run_reaches_its_limit():
    module = Foreign(optimizers=lambda module: in_rounds(module, finishing_epochs=0))
    assert fit(module, max_epochs=2).current_epoch == 2


def test_a_run_that_is_resumed_with_another_batch_size_keeps_its_place_in_epochs():
    saver = ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    rates(saver, train=loader(4 * STEPS, batch_size=2), max_epochs=4, enable_checkpointing=True)
    assert rates(ckpt_path="saved/epoch=2.ckpt", max_epochs=4).equal(rates(max_epochs=4)[3:])


class Stream(IterableDataset):
    def __init__(self, passes=1):
        self.passes = passes

    def __iter__(self):
        for _ in range(self.passes):
            yield from loader(4 * STEPS, batch_size=4)


@pytest.mark.parametrize("limits", [{"max_epochs": 5}, {"max_epochs": -1, "max_steps": 5 * STEPS}])
def test_a_stream_with_no_length_follows_the_schedule_from_its_second_epoch(limits):
    stream, saver = DataLoader(Stream(), None), ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    streamed = rates(saver, train=stream, enable_checkpointing=True, **limits)
    assert (streamed[0] == 1).all()
    assert streamed[1:].equal(rates(**limits)[1:])
    assert rates(train=stream, ckpt_path="saved/epoch=1.ckpt", **limits).equal(streamed[2:])


def test_an_endless_stream_falls_to_zero_at_the_limit_in_steps():
    streamed = rates(train=DataLoader(Stream(10**9), None), max_steps=3 * STEPS).flatten()
    assert streamed[0] == 1 and streamed[-1] < 0.1 and (streamed.diff() <= 0).all()
