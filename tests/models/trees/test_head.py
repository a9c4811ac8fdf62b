"""A tree as the head of someone else's module."""

import pytest
import torch
from lightning.pytorch import LightningModule
from torch.nn.functional import l1_loss, mse_loss
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers import quiet_trainer
from zoo import HierarchicalMixtureOfExperts, SoftDecisionTree, SoftForest
from zoo.callbacks import Probe, TreeDeepening
from zoo.models.trees.head import rows_from_host


class Host(LightningModule):
    def __init__(self, head, loss=None):
        super().__init__()
        self.head, self.loss = head, loss

    def training_step(self, batch, batch_idx):
        if self.loss is None:
            return self.head.training_step(batch, batch_idx)
        return self.loss(self.head(batch[0])[:, 0], batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


def steps(n_rows=512):
    x = torch.randn(n_rows, 3)
    return x, (x[:, 0] > 0) * 1.0 + (x[:, 1] > 0) * 2.0 - 1.5


def seen_by_head(loss, batch):
    host = Host(SoftDecisionTree(3, 1), loss)
    host.trainer = quiet_trainer()
    return rows_from_host(host.head, Probe(host, [batch], len(batch[0])))


@pytest.mark.parametrize("scale", [0.001, 1, 100])
def test_any_multiple_of_the_squared_error_gives_the_targets_themselves(scale):
    batch = steps()
    rows, loss_scale = seen_by_head(lambda *pair: scale * mse_loss(*pair) + 7, batch)
    torch.testing.assert_close(rows.y, batch[1], atol=1e-4, rtol=1e-4)
    assert loss_scale == pytest.approx(2 * scale, rel=1e-4)


@pytest.mark.parametrize("unit", [0.01, 1, 100])
def test_the_absolute_error_gives_a_step_as_long_as_a_typical_miss(unit):
    x, y = torch.randn(2000, 3), unit * torch.randn(2000)
    rows, _ = seen_by_head(l1_loss, (x, y))
    assert rows.y.sign().equal(y.sign())
    assert float(rows.y.abs().mean()) == pytest.approx(1.25 * unit, rel=0.25)  # 1 / (2 * density at zero)


def test_a_loss_without_a_minimum_is_refused():
    with pytest.raises(ValueError, match="no minimum"):
        seen_by_head(lambda outputs, y: outputs.mean(), steps())


@pytest.mark.parametrize(
    "loss", [l1_loss, lambda *pair: 100 * mse_loss(*pair), None], ids=["l1", "scaled", "own"]
)
def test_a_regression_head_grows_to_fit(loss):
    host, (x, y) = Host(SoftDecisionTree(3, 1), loss), steps()
    quiet_trainer(TreeDeepening(), max_epochs=14).fit(host, DataLoader(TensorDataset(x, y), 64, shuffle=True))
    assert mse_loss(host.head(x)[:, 0], y) < 0.2  # two leaves cannot get under 0.25


@pytest.mark.parametrize("kind", [SoftForest, HierarchicalMixtureOfExperts])
def test_the_other_gated_models_grow_under_a_host_that_calls_their_step(kind):
    host = Host(kind(3, 1, depth=0, regularization=0.01))
    before = host.head.size
    quiet_trainer(TreeDeepening(price=0), max_epochs=2).fit(host, DataLoader(TensorDataset(*steps()), 256))
    assert host.head.size > before
