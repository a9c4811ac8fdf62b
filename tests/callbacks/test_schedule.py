import pytest
import torch

from tests.callbacks.support import LAYERS, Foreign, Record, fit, loader
from zoo.callbacks import RoundSchedule, UnitInsertion

STEPS = 10


def in_rounds(module):
    optimizer = torch.optim.SGD(module.parameters(), 0.01)
    schedule = RoundSchedule(optimizer, module.trainer, finishing_epochs=2)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def rates(*callbacks, **limits):
    """The learning rate as a share of its peak, (epochs, steps)."""
    record = Record("on_train_batch_start", lambda trainer, _: trainer.optimizers[0].param_groups[0]["lr"])
    fit(Foreign(optimizers=in_rounds), *callbacks, record, train=loader(4 * STEPS, batch_size=4), **limits)
    return torch.tensor(record.seen).view(-1, STEPS) / 0.01


@pytest.mark.parametrize("limits", [{"max_epochs": 4}, {"max_epochs": -1, "max_steps": 4 * STEPS}])
def test_each_epoch_settles_and_the_last_ones_fall_to_zero(limits):
    first, second, *finishing = rates(**limits)
    assert first.equal(second)
    assert first[0] == 1 and first[-1] < 0.4
    torch.testing.assert_close(torch.cat(finishing), torch.linspace(1, 0, 2 * STEPS + 1)[:-1])


def test_the_run_ends_when_growth_does_whatever_the_limit():
    short, long = (rates(UnitInsertion(LAYERS, price=1e9), max_epochs=limit) for limit in (20, 40))
    assert len(short) == 3
    assert short.equal(long)
