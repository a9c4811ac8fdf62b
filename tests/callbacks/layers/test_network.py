"""Callbacks that find their own widths: which they take, when they act, and what they leave whole."""

import copy
from dataclasses import make_dataclass
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from tests.callbacks.families import FAMILIES
from tests.callbacks.support import LAYERS, Foreign, Record, Script, fit, loader, mlp, rows, sizes
from tests.helpers import assert_same_weights, quiet_trainer
from zoo import GALNetwork, SoftDecisionTree
from zoo.callbacks import BudgetPolicy, Pruning, TreeDeepening, UnitInsertion, resize_on_load
from zoo.datamodules import ArrayDataModule


def deep(*widths, between=nn.Tanh):
    """Its Linear layers are net.0, net.2, net.4 and so on."""
    layers = [
        each for pair in zip((5, *widths), widths, strict=False) for each in (nn.Linear(*pair), between())
    ]
    return nn.Sequential(*layers, nn.Linear(widths[-1], 3))


def widths(module):
    return [each.out_features for each in module.net[:-1] if isinstance(each, nn.Linear)]


def count(module):
    return sum(each.numel() for each in module.parameters())


def still(module):
    return torch.optim.SGD(module.parameters(), 0.0)


def at_once(**budget):
    return Pruning(policy=BudgetPolicy(cuts=1, **budget), start=0)


# Budgets and timing


@pytest.mark.parametrize("options", [{"amount": 0.5}, {"amount": 0.8}, {"max_params": 1000}])
def test_a_budget_is_met_in_steps_within_one_epoch(options):
    module, pruning = Foreign(deep(40, 40, 40)), Pruning(**options)
    goal = options.get("max_params") or count(module) * (1 - options["amount"])
    counts = Record("on_train_batch_end", lambda _, module: count(module))
    fit(module, pruning, counts, train=loader(320), max_epochs=1)
    assert 0.98 * goal <= count(module) <= goal
    assert len({*counts.seen}) > 2
    assert counts.seen[0] > counts.seen[-5] == counts.seen[-1]
    assert (module.net[0].in_features, module.net[-1].out_features) == (5, 3)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("limit", [{"max_hidden": 200}, {"max_params": 41_803}])
def test_growth_reaches_a_given_size_late_even_where_the_sample_shows_only_noise(limit, seed):
    torch.manual_seed(seed)
    module, counts = Foreign(deep(4, 4), still), Record("on_train_batch_end", lambda _, module: count(module))
    noise = DataLoader([*zip(torch.randn(1280, 5), torch.randint(3, (1280,)), strict=True)], 128)
    fit(module, UnitInsertion(**limit), counts, train=noise)
    assert count(module) == pytest.approx(41_803, rel=0.02)
    assert counts.seen[25] < 0.7 * count(module)


@pytest.mark.parametrize("layers", [None, LAYERS])
def test_a_run_that_ends_before_its_cuts_still_meets_the_budget(layers):
    module = Foreign(mlp(width=100))
    fit(module, Pruning(layers, max_params=453, start=1000), max_epochs=1)
    assert count(module) == 453


def test_early_stopping_waits_for_the_budget():
    module = Foreign(deep(20, 20), still)
    counts = Record("on_validation_end", lambda _, module: count(module))
    fit(
        module,
        Pruning(max_params=300),
        EarlyStopping("val_loss", patience=1),
        counts,
        val=loader(),
        max_epochs=99,
    )
    assert counts.seen[-2] <= 300 < counts.seen[0]


def test_start_and_every_n_steps_count_optimizer_steps():
    grower = UnitInsertion(LAYERS, Script(dict.fromkeys(range(9), "grow")), start=3, every_n_steps=2)
    seen = Record("on_train_batch_end", lambda _, module: module.net[0].out_features)
    fit(Foreign(), grower, seen, train=loader(160, batch_size=8), max_epochs=1, accumulate_grad_batches=2)
    assert seen.seen == [4] * 6 + [5] * 4 + [6] * 4 + [7] * 6


def test_pruning_waits_out_a_warm_up():
    def cycling(module):
        optimizer = torch.optim.Adam(module.parameters())
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=30, pct_start=0.75)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]

    pruning = Pruning(price=1e9)
    fit(Foreign(deep(16, 16), cycling), pruning, max_epochs=10)
    assert pruning.history[0].epoch == 8


def test_a_run_in_which_it_never_looked_says_so():
    with pytest.warns(UserWarning, match="ended before Pruning had measured the model"):
        fit(Foreign(), Pruning(), max_epochs=1)


def test_a_grower_on_one_layer_does_not_hold_up_pruning_on_another():
    module, pruning = Foreign(deep(4, 16)), Pruning(("net.2", "net.4"), price=1e9)
    fit(module, UnitInsertion(LAYERS, Script({1: "grow"})), pruning)
    assert widths(module)[0] == 5 and widths(module)[1] < 16


@pytest.mark.parametrize("layers", [None, LAYERS])
def test_a_layer_that_starts_wide_still_grows(layers):
    module = Foreign(mlp(width=300))
    fit(module, UnitInsertion(layers, Script({1: "grow"})), max_epochs=2)
    assert widths(module) == [301]


@pytest.mark.parametrize(
    "options",
    [
        {"amount": 1},
        {"amount": -0.1},
        {"max_params": 0},
        {"start": 1.5},
        {"every_n_steps": 0},
        {"include": [1]},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Pruning(**options)


# Which widths


@pytest.mark.parametrize(
    ("options", "cut"),
    [
        ({"include": "net.2"}, [1]),
        ({"include": ["*.0", "*.4"]}, [0, 2]),
        ({"include": "net", "exclude": "*.0"}, [1, 2]),
    ],
)
def test_include_and_exclude_name_the_layers_that_make_a_width(options, cut):
    module = Foreign(deep(8, 8, 8))
    fit(module, Pruning(price=1e9, start=0, **options), max_steps=1)
    assert [at for at, width in enumerate(widths(module)) if width < 8] == cut


def test_equal_widths_stay_equal():
    module = Foreign(deep(16, 16, 16))
    fit(module, Pruning(amount=0.5, equal_widths=True), max_epochs=2)
    assert len({*widths(module)}) == 1 and widths(module)[0] < 16


class Encoder(Foreign):
    """`forward` gives features, which only the step passes to a head."""

    def forward(self, x):
        return self.net[:4](x)

    def loss(self, batch):
        return functional.cross_entropy(self.net[4](self(batch[0])), batch[1])


class Distilling(Foreign):
    def __init__(self, net):
        super().__init__(net)
        self.teacher = copy.deepcopy(net)

    def loss(self, batch):
        return functional.mse_loss(self(batch[0]), self.teacher(batch[0]).detach())


def with_unused_head(net):
    module = Foreign(net)
    module.for_validation = nn.Linear(12, 1)
    return module


def frozen_below(net):
    net[:3].requires_grad_(False)
    return Foreign(net)


@pytest.mark.parametrize(("make", "kept"), [(Encoder, 1), (with_unused_head, 1), (frozen_below, 0)])
def test_a_width_that_others_may_rely_on_is_left(make, kept):
    module = make(deep(10, 12))
    fit(module, at_once(amount=0.3), max_steps=1)
    assert [now == before for now, before in zip(widths(module), (10, 12), strict=True)] == [
        kept == 0,
        kept == 1,
    ]


def test_a_student_that_equals_its_teacher_is_pruned_and_the_teacher_is_not():
    module = Distilling(deep(12, 12))
    fit(module, at_once(amount=0.2), max_steps=1)
    assert count(module.teacher) == count(deep(12, 12))
    assert 0.7 < count(module.net) / count(module.teacher) <= 0.8


class Dense(nn.Module):
    """Concatenates two widths, gates a third from interleaved halves, and multiplies by einsum."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.gated = nn.Linear(5, 8), nn.Linear(13, 9), nn.Linear(17, 20)
        self.last = nn.Parameter(torch.randn(10, 3) / 3)

    def forward(self, x):
        first = self.first(x).tanh()
        second = self.second(torch.cat([x, first], 1)).tanh()
        both = self.gated(torch.cat([second, first], 1))
        return torch.einsum("bi,io->bo", both[:, ::2] * both[:, 1::2].sigmoid(), self.last)


def test_concatenations_slices_and_einsum_are_followed():
    module = Foreign(Dense())
    fit(module, Pruning(price=1e9, start=0), max_steps=2)
    assert (module.net.second.weight.shape, module.net.gated.weight.shape) == ((4, 9), (10, 8))


@pytest.mark.parametrize("slots", [False, True])
def test_a_residual_stream_is_recognised_when_the_batch_is_a_dataclass(slots):
    class Residual(Foreign):
        def loss(self, batch):
            stream = self.net[0](batch.x)
            return functional.cross_entropy(self.net[2](stream + self.net[1](stream)), batch.y)

    batch = make_dataclass("Batch", ["x", "y"], slots=slots)(*rows())
    module = Residual(nn.ModuleList([nn.Linear(5, 6), nn.Linear(6, 6), nn.Linear(6, 3)]))
    with pytest.raises(ValueError, match="residual channels are pruned, but not grown"):
        fit(module, UnitInsertion(), train=DataLoader([batch], None), max_steps=1)


def test_a_layer_that_shows_no_width_is_named():
    class Recurrent(nn.LSTM):
        def forward(self, x):
            return super().forward(x[:, None])[0][:, 0]

    with pytest.raises(
        ValueError, match=r"nothing to prune in Foreign.\n  skipped net.0: .* not used in a plain product"
    ):
        fit(Foreign(nn.Sequential(Recurrent(5, 4, batch_first=True), nn.Linear(4, 3))), Pruning())


@pytest.mark.parametrize("between", [nn.LayerNorm(8), nn.GLU()], ids=repr)
def test_layers_names_a_width_of_any_kind(between):
    units = 4 if isinstance(between, nn.GLU) else 8
    callback = UnitInsertion(LAYERS, Script({1: "grow", 2: "prune"}, count=2))
    fit(Foreign(nn.Sequential(nn.Linear(5, 8), between, nn.Linear(units, 3))), callback, max_epochs=3)
    assert sizes(callback) == [(units, units + 2), (units + 2, units)]


# Which units


@pytest.mark.parametrize("family", ["llama", "tabm-packed", "convolutions", "signals"])
def test_units_that_nothing_reads_go_first_and_unnoticed(family):
    module, data = FAMILIES[family]()
    module.lr, batch = 0.0, next(iter(data))
    finder = Pruning(policy=Script({}))
    fit(module, finder, train=data, max_steps=1)
    width = [each for each in finder.target.widths if each.kind == "units"][
        -1 if family != "convolutions" else 1
    ]
    for slot in (each for each in width.slots if each.reads):
        slot.place.tensor.detach().movedim(slot.axis, 0)[width.owners(slot, {}) == 1] = 0
    before, expected = count(module), module.eval().training_step(batch, 0)
    fit(module, Pruning(policy=Script({0: "prune"}, ranking="loss"), start=0), train=data, max_steps=1)
    assert count(module) < before
    torch.testing.assert_close(module.training_step(batch, 0), expected)


@pytest.mark.parametrize("reader", [nn.Conv1d, nn.ConvTranspose1d])
def test_a_channel_is_folded_into_its_twin(reader):
    layers = (
        nn.Conv1d(1, 4, 2, padding=3),
        nn.ReLU(),
        reader(4, 2, 2, 2, 1, dilation=2),
        nn.AdaptiveAvgPool1d(3),
    )
    module = Foreign(nn.Sequential(nn.Unflatten(1, (1, 5)), *layers, nn.Flatten()), still)
    with torch.no_grad():
        layers[0].weight.copy_(torch.tensor([[[1.0, 0]], [[0, -1]], [[-1, 1]], [[1, 0]]]))
        layers[0].bias.zero_()
    before = module(rows(seed=1)[0])
    fit(module, at_once(max_params=count(module) - 1), train=loader(400), max_steps=1)
    assert layers[0].out_channels == 3
    torch.testing.assert_close(module(rows(seed=1)[0]), before, rtol=0, atol=0.01)


def trained(net, *callbacks, offset=0.0):
    module = Foreign(net)
    module.loss = lambda batch: Foreign.loss(module, batch) + offset
    fit(module, *callbacks, train=loader(768, batch_size=128, shuffle=True), max_epochs=16)
    x, y = rows(2000, seed=1)
    return module, float((module.eval()(x).argmax(1) == y).float().mean())


def test_with_no_options_pruning_keeps_the_accuracy_and_what_dropout_needs():
    def dropping():
        return nn.Sequential(nn.ReLU(), nn.Dropout(0.5))

    kept = []
    for between in (nn.ReLU, dropping):
        net = deep(64, 64, between=between)
        (_, plain), (module, pruned) = trained(copy.deepcopy(net)), trained(net, Pruning(), offset=100.0)
        assert pruned > plain - 0.03
        kept.append(count(module) / count(deep(64, 64)))
    assert kept[0] < min(kept[1], 0.5)


def test_a_deep_network_whose_units_are_all_dead_grows_out_of_it():
    net = deep(2, 2, 2, between=nn.ReLU)
    for layer in net[:-1:2]:
        nn.init.constant_(layer.bias, -100)
    assert trained(net, UnitInsertion())[1] > 0.85


@pytest.mark.parametrize("layers", [None, LAYERS])
def test_growth_stops_at_max_params(layers):
    module, budget = Foreign(mlp(width=2) if layers else deep(2, 2)), 40 if layers else 3000
    fit(module, UnitInsertion(layers, max_params=budget), train=loader(768, batch_size=128), max_epochs=6)
    assert 0.97 * budget <= count(module) <= budget


# Keeping it


def test_one_line_makes_load_from_checkpoint_work():
    class Loadable(Foreign):
        def __init__(self):
            super().__init__(deep(8, 8))
            resize_on_load(self)

    module = Loadable()
    fit(module, Pruning(amount=0.5), max_epochs=1).save_checkpoint("pruned.ckpt")
    assert_same_weights(Loadable.load_from_checkpoint("pruned.ckpt"), module)


@pytest.mark.parametrize(
    "callback", [lambda: Pruning(amount=0.5), lambda: UnitInsertion(every_n_steps=4, max_hidden=40)]
)
def test_a_run_resumes_exactly_from_the_middle_of_an_epoch(callback):
    def run(*more, ckpt_path=None):
        torch.manual_seed(0)
        module = Foreign(
            deep(12, 12, between=lambda: nn.Sequential(nn.LayerNorm(12), nn.ReLU(), nn.Dropout(0.1)))
        )
        data = ArrayDataModule(*(each.numpy() for each in rows(120)), batch_size=8, seed=0)
        resizer = callback()
        quiet_trainer(resizer, *more, max_steps=14, enable_checkpointing=bool(more)).fit(
            module, data, ckpt_path=ckpt_path
        )
        return module, sizes(resizer)

    unbroken, changes = run(ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1))
    assert len(changes) > 1
    for step in (3, 4, 6):
        resumed, again = run(ckpt_path=Path(f"saved/step={step}.ckpt"))
        assert again == changes
        assert_same_weights(resumed, unbroken)


@pytest.mark.parametrize(
    ("family", "precision"), [("gpt2", "bf16-mixed"), ("convolutions", "bf16-true"), ("tabm", "64-true")]
)
def test_optimizer_state_averages_and_ties_follow_in_any_precision(family, precision):
    module, data = FAMILIES[family]()
    before, n_tensors = count(module), len([*module.parameters()])
    pruning = Pruning(policy=BudgetPolicy(0.7, cuts=1), start=2, sample_rows=8)
    grower = UnitInsertion(growth_policy=Script({1: "grow finish"}), every_n_steps=1, sample_rows=8)
    trainer = fit(module, pruning, grower, WeightAveraging(), train=data, max_steps=4, precision=precision)
    assert grower.history and pruning.history[0].epoch == 0 and count(module) < before / 2
    assert len([*module.parameters()]) == n_tensors
    assert {int(state["step"]) for state in trainer.optimizers[0].state.values()} == {4}
    assert all(each.isfinite().all() for each in module.parameters())


def test_a_compiled_network_is_found_by_its_own_names():
    net = deep(8, 8)
    module = Foreign(torch.compile(net, backend="eager"))
    fit(module, Pruning(amount=0.2, include="net.2"), max_epochs=2)
    assert net[0].out_features == 8 > net[2].out_features


@pytest.mark.parametrize(
    ("model", "grower"), [(GALNetwork, UnitInsertion), (SoftDecisionTree, TreeDeepening)]
)
def test_our_own_models_take_a_budget_too(model, grower):
    module, pruning = model(), Pruning(amount=0.4)
    quiet_trainer(grower(), pruning, max_epochs=6).fit(
        module, ArrayDataModule(*(each.numpy() for each in rows(300)))
    )
    assert pruning.history and count(module) <= pruning.policy.goal


def test_a_wide_layer_of_copies_of_one_unit_is_pruned():
    layers = nn.Conv1d(1, 256, 1), nn.Sigmoid(), nn.Conv1d(256, 3, 5, bias=False), nn.Flatten()
    module = Foreign(nn.Sequential(nn.Unflatten(1, (1, 5)), *layers), still)
    for tensor in layers[0].parameters():
        nn.init.constant_(tensor, 0.01)
    before = module(rows()[0])
    fit(module, at_once(amount=0.7), train=loader(512, batch_size=512), max_steps=1)
    torch.testing.assert_close(module(rows()[0]), before, rtol=0, atol=0.01)
