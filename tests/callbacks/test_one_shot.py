"""`prune`, and the budgets in FLOPs and latency that it shares with the callbacks."""

import copy
import gc
import itertools
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tests.callbacks.families import FAMILIES, decoder, draw, own_loss
from tests.callbacks.support import Foreign, Script, assert_same, fit, loader, mlp, weights
from zoo import GALNetwork
from zoo.callbacks import BudgetPolicy, Pruning, UnitInsertion, prune
from zoo.callbacks.layers.network import readings, work
from zoo.callbacks.probing import latency, sandbox


def classify(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


def flops(model, loss, batch):
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        loss(model.eval(), batch)
    return counter.get_total_flops()


def pyramid():
    """Its first width does most of the work, and its last has most of the parameters."""
    first = nn.Conv2d(2, 24, 3, padding=1), nn.BatchNorm2d(24), nn.ReLU(), nn.Conv2d(24, 8, 3, padding=1)
    return nn.Sequential(
        *first, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(288, 96), nn.ReLU(), nn.Linear(96, 3)
    )


IMAGES = [(draw(16, 2, 12, 12), draw(16, below=3))]


@pytest.mark.parametrize("family", ["llama", "convolutions"])
def test_a_budget_in_flops_is_met_as_torch_counts_them(family):
    module, data = FAMILIES[family]()
    batch = next(iter(data))
    before = flops(module.model, module.loss, batch)
    report = prune(module.model, [batch], module.loss, cost="flops", policy=BudgetPolicy(0.4, cuts=1))
    after = flops(module.model, module.loss, batch)
    assert (report.before.flops, report.after.flops) == (before, after)
    assert 0.58 <= after / before <= 0.6


def test_units_compete_by_the_cost_that_is_asked_for():
    model = pyramid().eval()
    by_size, by_work = (
        prune(copy.deepcopy(model), IMAGES, classify, 0.5, cost=each) for each in ("parameters", "flops")
    )
    assert by_work.after.widths["0"] < by_size.after.widths["0"]
    assert by_work.after.widths["6"] > by_size.after.widths["6"]


def test_a_budget_in_latency_is_met_on_the_clock_and_not_on_the_forecast(monkeypatch):
    """The clock is made up: a layer's time grows with the root of its weights, which no forecast assumes."""
    now = [0.0]

    def tick(layer, *_):
        now[0] += layer.weight.numel() ** 0.5

    def seconds(model):
        return sum(each.weight.numel() ** 0.5 for each in model if isinstance(each, nn.Linear))

    model = nn.Sequential(nn.Linear(5, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 3))
    for layer in model[::2]:
        layer.register_forward_hook(tick)

    def profile(probe, apart):
        products = [each for each in work.trace_inference(probe).operations if each.flops]
        return seconds(model), {each.signature: each.module.weight.numel() / 100 for each in products}

    monkeypatch.setattr(latency, "perf_counter", lambda: now[0])
    monkeypatch.setattr(work, "profile", profile)
    before = seconds(model)
    report = prune(model, loader(), classify, 0.5, cost="latency")
    assert seconds(model) / before == pytest.approx(0.5, rel=0.05)
    assert report.after.latency == pytest.approx(seconds(model))


def test_pauses_of_a_busy_machine_do_not_count_as_latency(monkeypatch):
    """On this made-up clock a pass takes a millisecond, and every other pass is paused for ten more."""
    now, model, durations = [0.0], mlp(width=8), itertools.cycle([0.001, 0.011])
    model.register_forward_hook(lambda *_: now.append(now.pop() + next(durations)))
    monkeypatch.setattr(latency, "perf_counter", lambda: now[0])
    assert prune(model, loader(), classify, 0.0, cost="latency").before.latency == pytest.approx(0.001)


def test_a_profile_gives_every_operation_a_share_of_the_latency():
    pruning = Pruning(amount=0.0, cost="latency")
    fit(Foreign(mlp(width=8)), pruning, max_epochs=1)
    ledger = pruning.target.cost.ledger()
    assert sum(term.cost for term in ledger.terms) == pytest.approx(ledger.total)
    assert any(
        term.module is pruning.target.root.net[0] and term.dims and term.rate > 0 for term in ledger.terms
    )


@pytest.mark.parametrize("options", [{"amount": 0.5}, {"price": 1e9}])
def test_widths_shrink_to_multiples(options):
    report = prune(
        nn.Sequential(mlp(width=70)[:2], nn.Linear(70, 44), nn.ReLU(), nn.Linear(44, 3)),
        loader(),
        classify,
        round_to=8,
        **options,
    )
    assert all(new % 8 == 0 and 0 < new < old for old, new in report.widths.values())


def test_heads_are_rounded_by_their_features():
    module, data = decoder("llama", hidden_size=32, num_attention_heads=8)()
    prune(module.model, data, own_loss, 0.2, round_to=8, include="*.self_attn", sample_rows=8)
    features = [each.self_attn.o_proj.in_features for each in module.model.model.layers]
    assert min(features) < 32 and all(each % 8 == 0 for each in features)


def test_the_report_counts_a_last_head_that_several_queries_share():
    module, data = decoder("llama", hidden_size=24, num_attention_heads=6, num_key_value_heads=2)()
    report = prune(module.model, data, own_loss, 0.14, include="*.self_attn", sample_rows=8)
    assert [*report.widths.values()] == [(2, 1), (2, 1)]


@pytest.mark.parametrize("layers", [None, ("net.0", "net.2")])
def test_widths_grow_to_multiples(layers):
    module = Foreign(mlp(width=5))
    fit(module, UnitInsertion(layers, Script({1: "grow", 2: "grow"}), round_to=8), max_epochs=3)
    assert module.net[0].out_features == 16


class Branches(nn.Module):
    """Two like branches. One does its work on 16 copies of each row."""

    def __init__(self):
        super().__init__()
        self.cheap = mlp()
        self.costly = copy.deepcopy(self.cheap)

    def forward(self, x):
        return self.cheap(x) + self.costly(x[:, None].repeat(1, 16, 1)).mean(1)


def test_growth_by_flops_spares_the_layers_that_do_most_work():
    def costly_units(cost):
        torch.manual_seed(0)
        module = Foreign(Branches(), lambda module: torch.optim.SGD(module.parameters(), 0.0))
        grower = UnitInsertion(growth_policy=Script({1: "grow"}, count=16), cost=cost)
        fit(module, grower, train=loader(512, batch_size=512), max_epochs=2)
        return module.net.costly[0].out_features

    assert costly_units("flops") < costly_units("parameters")


def test_the_report_tells_what_was_done_and_the_callback_prints_it(caplog):
    model, batches = mlp(width=20), [*loader(batch_size=48)]
    before = float(classify(model, batches[0]).detach())
    report = prune(model, batches, classify, max_params=93)
    assert report.widths == {"0": (20, 10)} and (report.before.parameters, report.after.parameters) == (
        183,
        93,
    )
    assert (report.before.loss, report.after.loss) == pytest.approx(
        (before, classify(model, batches[0]).item())
    )
    pruning = Pruning(max_params=93)
    with caplog.at_level("INFO", "lightning.pytorch.utilities.rank_zero"):
        fit(Foreign(mlp(width=20)), pruning, max_epochs=2)
    assert str(pruning.report) in caplog.text and "net.0: 20 -> 10" in caplog.text


def test_it_takes_an_endless_stream_and_a_frozen_model_and_leaves_modes_and_generators():
    model, batch = mlp(nn.Dropout(), width=20).eval().requires_grad_(False), next(iter(loader()))
    state = torch.get_rng_state()
    with torch.inference_mode():
        prune(model, itertools.repeat(batch), classify, 0.5, sample_rows=32)
    assert model[0].out_features < 20 and not model[0].weight.is_inference()
    assert not any(each.requires_grad for each in model.parameters()) and not model[1][0].training
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("family", ["llama", "normalised"])
def test_a_call_that_fails_after_a_cut_leaves_the_model_untouched(family, monkeypatch):
    module, data = FAMILIES[family]()
    model, summarise = module.model, Pruning.summarise
    before, parameters, config = (
        weights(model),
        [*model.parameters()],
        repr([model, vars(model).get("config")]),
    )

    def interrupted(self, probe):
        if self.history:
            raise KeyboardInterrupt
        return summarise(self, probe)

    monkeypatch.setattr(Pruning, "summarise", interrupted)
    with pytest.raises(KeyboardInterrupt):
        prune(
            model,
            data,
            module.loss,
            policy=BudgetPolicy(0.7, cuts=1),
            blocks=True,
            equal_widths=True,
            sample_rows=8,
        )
    assert_same(weights(model), before)
    assert [*map(id, model.parameters())] == [*map(id, parameters)]
    assert repr([model, vars(model).get("config")]) == config


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"amount": 0.99}, "cannot take Sequential from 39 parameters"),
        ({"amount": 0.5, "cost": "time"}, "cost must be one of"),
        ({"max_params": 30, "cost": "flops"}, "Give an amount"),
        ({"amount": 0.5, "round_to": 0}, "round_to must be"),
        ({"amount": 0.2, "batches": []}, "was given none"),
        ({"amount": 0.2, "loss": lambda model, batch: model(batch[0])}, r"not a tensor of shape \(16, 3\)"),
        ({"amount": 0.2, "loss": lambda model, batch: classify(model, batch).detach()}, "no gradient"),
    ],
)
def test_bad_input_is_refused_with_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        prune(**{"model": mlp(), "batches": loader(), "loss": classify} | options)


def test_a_model_that_proposes_its_own_changes_refuses_the_options_for_networks():
    with pytest.raises(ValueError, match="takes none of cost, round_to and blocks"):
        Pruning(round_to=8).find_target(GALNetwork())


# Large models


@pytest.mark.parametrize("reentrant", [True, False])
def test_measuring_a_few_layers_at_a_time_under_checkpointing_gives_the_same_model(
    reentrant, monkeypatch, caplog
):
    module, data = FAMILIES["llama"]()
    whole, piecewise = module.model.eval(), copy.deepcopy(module.model)
    # The sketch's random signs are drawn in the order of the layers, which the passes change.
    monkeypatch.setattr(
        torch, "randn", lambda rows, columns, **_: torch.arange(rows * columns).view(rows, -1).square().sin()
    )
    options = {"policy": BudgetPolicy(0.2, cuts=1), "include": "*.mlp", "sample_rows": 16}
    prune(whole, data, own_loss, **options)
    monkeypatch.setattr(readings, "LEAST_ROOM", 0)
    monkeypatch.setattr(readings, "parameter_bytes", lambda _: 1)
    monkeypatch.setattr(sandbox, "LEAST_LENT_BYTES", 0)
    monkeypatch.setattr("zoo.callbacks.probing.progress.QUIET_SECONDS", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))
    piecewise.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with caplog.at_level("INFO", "lightning.pytorch.utilities.rank_zero"):
        prune(piecewise, data, own_loss, **options)
    assert "Measured 1 of 2 layers" in caplog.text and "Ranking widths: 1 of 2" in caplog.text
    torch.testing.assert_close(piecewise.state_dict(), whole.state_dict(), atol=1e-4, rtol=1e-3)
    gc.collect()
    assert not [*Path.cwd().glob("growzoo-*")]


def test_widths_are_found_on_short_rows():
    model, tokens, lengths = FAMILIES["llama"]()[0].model, draw(1, 200, below=30), []
    model.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    with pytest.raises(ValueError, match="cannot take"):
        prune(model, [tokens], lambda model, tokens: model(tokens, labels=tokens).loss, 0.999)
    assert len(lengths) > 10 and lengths.count(200) == 1  # the one pass that sizes the sample


def test_lent_weights_come_back_from_a_step_that_writes_to_them(monkeypatch):
    def decaying(model, batch):
        model[0].weight.data.mul_(0.5)
        return classify(model, batch)

    monkeypatch.setattr(sandbox, "LEAST_LENT_BYTES", 0)
    model = mlp()
    before = weights(model)
    prune(model, loader(), decaying, 0.0)
    assert_same(weights(model), before)
