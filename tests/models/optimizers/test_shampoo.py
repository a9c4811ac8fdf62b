"""The optimizer of GAL, the mixture and the trees."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers import quiet_trainer
from zoo import GALNetwork
from zoo.callbacks.layers.pair.spectrum import Spectrum
from zoo.models.optimizers.shampoo import Shampoo


def left_after(make_optimizer, x, y, units):
    torch.manual_seed(0)
    layer = nn.Linear(x.shape[1], units, bias=False)
    nn.init.zeros_(layer.weight)
    optimizer = make_optimizer(layer.weight)
    for step in range(30):
        optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * (1 - step / 30)
        optimizer.zero_grad()
        (layer(x) - y).square().mean().backward()
        optimizer.step()
    return float((layer(x).detach() - y).square().mean() / y.square().mean())


@pytest.mark.parametrize(("units", "diagonal"), [(1, False), (3, False), (3, True)])
def test_it_tells_apart_inputs_that_are_nearly_alike_where_adam_cannot(units, diagonal):
    torch.manual_seed(0)
    x = torch.randn(500, 1) + 0.02 * torch.randn(500, 6)
    y = 30 * x.diff()[:, :units]

    def shampoo(weight):
        optimizer = Shampoo([{"params": [weight], "units": -2, "whitened": True, "diagonal": diagonal}], 0.05)
        optimizer.adapt(Spectrum.of(x, torch.ones(len(x))).inverse(1e-5, centred=False), pace=1.0)
        return optimizer

    assert left_after(shampoo, x, y, units) < 0.01
    assert left_after(lambda weight: torch.optim.Adam([weight], 0.05), x, y, units) > 0.5


@pytest.mark.parametrize("units", [-2, -1, None])
def test_a_gradient_of_zero_moves_nothing(units):
    weight = nn.Parameter(torch.ones(2, 3, 4))
    weight.grad = torch.zeros_like(weight)
    Shampoo([{"params": [weight], "units": units}], 0.05).step()
    assert (weight == 1).all()


def test_small_batches_of_unscaled_features_are_learnt():
    torch.manual_seed(0)
    x = torch.randn(320, 3)
    y, x, model = (x[:, 0] > x[:, 1]).long(), x * torch.tensor([5, 1, 0]) + 3, GALNetwork(3, 2)
    quiet_trainer(max_epochs=6).fit(model, DataLoader(TensorDataset(x, y), 32, shuffle=True))
    assert model.eval().score_batch((x, y)).error < 0.05
