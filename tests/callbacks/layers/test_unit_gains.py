"""What a unit would buy and what losing one would cost, against the module's real loss."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.callbacks.support import LAYERS, Foreign, fit, loader, rows
from tests.helpers import apply, quiet_trainer
from zoo.callbacks import Probe, Pruning, UnitInsertion
from zoo.callbacks.layers.pair import quadratic
from zoo.callbacks.layers.pair.layout import Layout
from zoo.callbacks.layers.pair.pair import LinearPair
from zoo.callbacks.layers.pair.quadratic import differentiate

N_ROWS = 600


def network(width, n_outputs, bias=True):
    return nn.Sequential(nn.Linear(5, width, bias), nn.Tanh(), nn.Linear(width, n_outputs, bias))


def numbers(noise=0.3, signal=1.0):
    x, _ = rows(N_ROWS)
    y = signal * (2 * x[:, 0]).tanh() + signal * (x[:, 1] - x[:, 2]).tanh() + noise * torch.randn(N_ROWS)
    return x, y.unsqueeze(1)


def probed(net, batch, loss=None, n_rows=N_ROWS):
    module = Foreign(net)
    module.trainer = quiet_trainer()
    if loss:
        module.loss = lambda batch: loss(module(batch[0]), batch[1])
    return Probe(module, [batch], n_rows), LinearPair(net[0], net[2], Layout(torch.tanh))


def solve_reader(net, x, y):
    """Give the reader its least-squares weights, and return the summed squared error."""
    with torch.no_grad():
        basis = nn.functional.pad(net[:2](x), (0, 1), value=1.0).double()
        solution = torch.linalg.lstsq(basis, y.double()).solution
        net[2].weight.copy_(solution[:-1].T)
        net[2].bias.copy_(solution[-1])
        return float((net(x) - y).square().sum())


def growth(probe, pair, **options):
    torch.manual_seed(1)
    return pair.propose_units(probe, **{"limit": 8, "init": "residual", "priced": True} | options)


def test_the_noise_of_a_squared_error_is_twice_its_mean_and_the_curvature_is_in_nats():
    net = network(2, 1)
    probe, _ = probed(net, numbers(), nn.functional.mse_loss)
    found = differentiate(probe, net[0], net[2])
    assert found.noise == pytest.approx(2 * probe.loss(), rel=1e-3)
    assert found.curvature.median() == pytest.approx(1 / probe.loss(), rel=0.03)


@pytest.mark.parametrize("n_classes", [2, 10])
def test_a_calibrated_classifier_has_unit_noise(n_classes):
    net, x = network(4, n_classes), torch.randn(4000, 5)
    probe, _ = probed(net, (x, torch.multinomial(net(x).softmax(1), 1)[:, 0]))
    assert differentiate(probe, net[0], net[2]).noise == pytest.approx(1, abs=0.06)


def test_the_predicted_gain_is_what_refitting_the_reader_removes_less_the_charge():
    net, (x, y) = network(1, 1), numbers()
    before = solve_reader(net, x, y)
    offer = growth(*probed(net, (x, y), nn.functional.mse_loss))
    outputs = net(x)
    apply(offer.take(2))
    torch.testing.assert_close(net(x), outputs)
    realised = (before - solve_reader(net, x, y)) / offer.noise
    assert realised > 200
    assert 0.85 * realised < sum(offer.values[:2]) < realised


@pytest.mark.parametrize("loss", [nn.functional.mse_loss, nn.functional.l1_loss])
def test_gains_and_costs_do_not_depend_on_the_scale_of_the_loss(loss):
    net, batch = network(4, 1), numbers()
    solve_reader(net, *batch)
    offers = []
    for scale in (1, 1024):
        probe, pair = probed(net, batch, lambda outputs, y, scale=scale: scale * loss(outputs, y))
        offers.append([growth(probe, pair).values[0], *pair.propose_removals(probe).values])
    assert offers[0][0] > 20
    assert offers[0] == pytest.approx(offers[1], rel=0.01)


@pytest.mark.parametrize("constant", [100, -100])
def test_a_constant_in_the_loss_changes_no_growth_and_no_pruning(constant):
    def sizes(constant):
        torch.manual_seed(0)
        module, callbacks = Foreign(network(2, 1)), (UnitInsertion(LAYERS), Pruning(LAYERS))
        module.loss = lambda batch: nn.functional.mse_loss(module(batch[0]), batch[1]) + constant
        fit(module, *callbacks, train=DataLoader(TensorDataset(*numbers()), 100), max_epochs=16)
        return [[(change.epoch, change.size_after) for change in each.history] for each in callbacks]

    plain = sizes(0)
    assert len(plain[0]) > 1
    assert sizes(constant) == plain


@pytest.mark.parametrize("scale", [1e-4, 1e7])
def test_the_curvature_is_found_whatever_the_units_of_the_target(scale):
    net, (x, y) = network(2, 1), numbers()
    probe, _ = probed(net, (x, scale * y), nn.functional.mse_loss)
    assert differentiate(probe, net[0], net[2]).noise == pytest.approx(2 * probe.loss(), rel=0.01)


def test_the_spread_of_a_rows_loss_is_read_from_a_step_that_gives_only_the_mean():
    net, (x, y) = network(2, 1), numbers()
    probe, _ = probed(net, (x, y), nn.functional.mse_loss)
    assert probe.loss_spread() == pytest.approx(float((net(x).detach() - y).square().std()), rel=0.6)


def test_a_sample_stands_for_all_rows(monkeypatch):
    net, batch = network(1, 1), numbers()
    solve_reader(net, *batch)

    def best(**options):
        return growth(*probed(net, batch, nn.functional.mse_loss, **options)).values[0]

    whole = best()
    assert best(n_rows=10 * N_ROWS) == pytest.approx(10 * whole, rel=0.05)
    monkeypatch.setattr(quadratic, "_MAX_ROWS", N_ROWS // 2)
    tokens = [each.unflatten(0, (-1, 4)) for each in batch]
    assert growth(*probed(net, tokens, nn.functional.mse_loss, N_ROWS // 4)).values[0] == pytest.approx(
        whole, rel=0.25
    )


def test_no_unit_pays_on_pure_noise():
    net, batch = network(2, 1), numbers(signal=0)
    solve_reader(net, *batch)
    assert growth(*probed(net, batch, nn.functional.mse_loss)).values[0] < 2


@pytest.mark.parametrize("loss", [lambda outputs, y: outputs.sum() * 0, lambda outputs, y: outputs.mean()])
def test_a_loss_with_no_slope_or_no_bend_gets_no_offer(loss):
    probe, pair = probed(network(3, 1), numbers(), loss)
    assert not growth(probe, pair).values
    assert not pair.propose_removals(probe).values


def test_random_units_come_in_the_number_that_pays():
    net = network(1, 1)
    apply(growth(*probed(net, numbers(), nn.functional.mse_loss), init="random").take(3))
    assert net[0].out_features == 4
    assert net[0].weight[1:].abs().max() < 0.5 and net[2].weight.all()


@pytest.mark.parametrize("bias", [True, False])
def test_dead_and_duplicate_units_are_cheapest_and_leave_the_outputs_as_they_were(bias):
    net, (x, _) = network(6, 3, bias), rows(N_ROWS)
    with torch.no_grad():
        net[2].weight.mul_(10)
        net[0].weight[1], net[0].weight[4] = 0, net[0].weight[2]
        if bias:
            net[0].bias[4] = net[0].bias[2]
    outputs = net(x)
    probe, pair = probed(net, (x, torch.multinomial(outputs.softmax(1), 1)[:, 0]), n_rows=100 * N_ROWS)
    offer = pair.propose_removals(probe)
    assert max(offer.values[:2]) < 0.1 < 5 < offer.values[2]
    apply(offer.take(2))
    assert net[0].out_features == 4
    torch.testing.assert_close(net(x), outputs, atol=1e-3, rtol=0)


def test_the_cost_of_a_removal_is_the_loss_that_it_adds():
    net, (x, y) = network(4, 1), numbers(noise=0.1)
    before = solve_reader(net, x, y)
    probe, pair = probed(net, (x, y), nn.functional.mse_loss)
    offer = pair.propose_removals(probe)
    apply(offer.take(2))
    added = (float((net(x) - y).detach().square().sum()) - before) / offer.noise
    assert sum(offer.values) == pytest.approx(added, rel=0.15, abs=4)


def accuracy(module):
    x, y = rows(2000, seed=1)
    return float((module(x).argmax(1) == y).float().mean())


def stock(width):
    return Foreign(nn.Sequential(nn.Linear(5, width), nn.ReLU(), nn.Linear(width, 3)))


def train(module, *callbacks):
    fit(module, *callbacks, train=loader(1000, batch_size=100, shuffle=True), max_epochs=24)
    return module


def test_a_stock_network_grows_to_what_the_task_needs():
    insertion = UnitInsertion(LAYERS)
    grown = train(stock(2), insertion)
    assert accuracy(grown) > accuracy(train(stock(2))) + 0.1
    assert 4 <= grown.net[0].out_features <= 48
    assert all(change.predicted_gain > 0 and change.realised_gain > 0 for change in insertion.history[:2])


def test_a_wide_stock_network_is_pruned_at_little_loss():
    pruned = train(stock(96), Pruning(LAYERS))
    assert pruned.net[0].out_features <= 32
    assert accuracy(pruned) > accuracy(train(stock(96))) - 0.03


def test_growth_stops_at_max_hidden():
    assert train(stock(2), UnitInsertion(LAYERS, max_hidden=3)).net[0].out_features == 3


@pytest.mark.parametrize(("bias", "variance"), [(True, 0.0), (False, 1.0)])
def test_a_constant_unit_is_idle_only_where_a_bias_can_stand_in_for_it(bias, variance):
    net = nn.Sequential(nn.Linear(5, 2), nn.Tanh(), nn.Linear(2, 3, bias))
    net[0].weight.data.zero_()
    net[0].bias.data.fill_(20.0)
    probe, pair = probed(net, rows(N_ROWS))
    assert pair.propose_removals(probe, ranking="variance").values == pytest.approx([variance])
