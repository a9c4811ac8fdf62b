"""Growing and pruning modules that have never heard of the callbacks."""

import copy
import pickle
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.callbacks.support import (
    LAYERS,
    SIZES,
    Foreign,
    Priced,
    Record,
    Script,
    fit,
    loader,
    mlp,
    priced_pair,
    rows,
    scripted,
    sizes,
)
from tests.helpers import assert_same_weights
from zoo.callbacks import Pruning, load_resized


class Swish(nn.Module):
    def __init__(self):
        super().__init__()
        self.beta = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return x * torch.sigmoid(self.beta * x)


BETWEEN = {
    "relu in place": lambda: [nn.ReLU(inplace=True)],
    "gelu and dropout": lambda: [nn.GELU(), nn.Dropout(0.3)],
    "mish": lambda: [nn.Mish()],
    "scripted": lambda: [torch.jit.script(nn.Softsign())],
    "nothing": lambda: [nn.Identity()],
    "shared prelu": lambda: [nn.PReLU()],
    "prelu": lambda: [nn.PReLU(4)],
    "learned": lambda: [Swish()],
    "norm first": lambda: [nn.BatchNorm1d(4), nn.ReLU()],
    "norm last": lambda: [nn.SiLU(), nn.BatchNorm1d(4), nn.Dropout(0.1)],
    "norm without affine": lambda: [nn.BatchNorm1d(4, affine=False), nn.Tanh()],
    "norm without statistics": lambda: [nn.BatchNorm1d(4, track_running_stats=False), nn.Tanh()],
}


def outputs_round_a_change(module, callback, x, **options):
    """The outputs at the end of epoch 0, and before the first batch of epoch 1."""

    def look(*_):
        return copy.deepcopy(module).eval()(x).detach()

    before, after = Record("on_train_epoch_end", look), Record("on_train_epoch_start", look)
    fit(module, callback, before, after, **options)
    return before.seen[0], after.seen[1]


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("between", BETWEEN)
def test_units_come_and_go_through_anything_element_wise(between, bias):
    module, callback = Foreign(mlp(*BETWEEN[between](), bias=bias)), scripted({1: "grow grow", 3: "prune"})
    torch.testing.assert_close(*outputs_round_a_change(module, callback, rows()[0], max_epochs=4))
    assert sizes(callback) == [(4, 5), (5, 6), (6, 5)]
    assert (module.net[2].weight != 0).all()
    fresh = load_resized(Foreign(mlp(*BETWEEN[between](), bias=bias)), module.state_dict())
    assert repr(fresh) == repr(module)
    assert torch.equal(fresh.eval()(rows()[0]), module.eval()(rows()[0]))


@pytest.mark.parametrize("between", [name for name in BETWEEN if "norm" not in name])
def test_the_activation_is_found_as_it_is_now(between):
    module, callback = Foreign(mlp(*BETWEEN[between]())), scripted({})
    grid = torch.linspace(-20, 20, 333)[:, None].repeat(1, 4)

    def error(trainer, _):
        layout = callback.target.dense_pair(callback.samples["train"].probe()).layout
        return (layout.activation(grid) - module.net[1].eval()(grid.clone())).mean(1).abs().max()

    errors = Record("on_train_end", error)
    fit(module, callback, errors)
    assert errors.seen[0] < 0.01


def test_norms_are_told_from_which_side_of_the_activation_they_are():
    first, last = nn.BatchNorm1d(4), nn.BatchNorm1d(4)
    callback = scripted({1: "grow"})
    fit(Foreign(mlp(first, nn.ReLU(), last)), callback, max_epochs=2)
    layout = callback.target.dense_pair(None).layout
    assert (layout.activation, layout.norms_before, layout.norms_after) == (torch.relu, (first,), (last,))


@pytest.mark.parametrize("bias", [True, False])
def test_a_duplicate_is_folded_into_its_twin(bias):
    module = Foreign(mlp(bias=bias), lambda m: torch.optim.SGD(m.parameters(), 0.0))
    with torch.no_grad():
        for tensor in module.net[0].parameters():
            tensor[3] = tensor[0]
    callback = Pruning(LAYERS, policy=Priced({1: "prune"}))
    before, after = outputs_round_a_change(module, callback, rows(seed=1)[0], max_epochs=2)
    torch.testing.assert_close(after, before, rtol=0, atol=0.005)
    assert sizes(callback) == [(4, 3)]


def test_each_layer_of_a_deep_network_has_its_own_callback():
    net = nn.Sequential(nn.Linear(5, 3), nn.ReLU(), nn.Linear(3, 4), nn.GELU(), nn.Linear(4, 3))
    first, second = (
        scripted({1: "grow", 2: "grow"}),
        scripted({1: "grow", 3: "prune prune"}, ("net.2", "net.4")),
    )
    trainer = fit(Foreign(net), first, second)
    assert [tuple(net[index].weight.shape) for index in (0, 2, 4)] == [(5, 5), (3, 5), (3, 3)]
    assert trainer.callback_metrics == {"units/net.0": 5, "units/net.2": 3}


def test_an_undo_is_in_the_history_of_every_layer_that_it_changes():
    net = nn.Sequential(nn.Linear(5, 3), nn.ReLU(), nn.Linear(3, 4), nn.GELU(), nn.Linear(4, 3))
    first = scripted({1: "remember grow grow", 3: "undo"})
    pruner = Pruning(LAYERS, policy=Script({2: "prune"}))
    second = scripted({2: "grow finish", 4: "grow"}, ("net.2", "net.4"))
    fit(Foreign(net), first, pruner, second)
    assert (sizes(first), sizes(pruner)) == ([(3, 4), (4, 5), (4, 3)], [(5, 4)])
    assert sizes(second) == [(4, 5), (5, 4), (4, 5)]
    assert str(second.history[1]) == "epoch 3: undo 5 -> 4 units (with UnitInsertion[net.0])"


class Transposed(nn.Module):
    def forward(self, x):
        return x.transpose(1, 2)


class Tokens(Foreign):
    """Each feature becomes a token."""

    def __init__(self, net):
        super().__init__(net)
        self.embedding = nn.Parameter(torch.randn(5, 8))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.net(x[:, :, None] * self.embedding).mean(1))


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_transformer_block_grows_and_keeps_its_fast_path(norm_first):
    block = nn.TransformerEncoderLayer(8, 2, 4, batch_first=True, norm_first=norm_first)
    module, callback = Tokens(block), scripted(layers=("net.linear1", "net.linear2"))
    torch.testing.assert_close(*outputs_round_a_change(module, callback, rows()[0], val=loader()))
    assert sizes(callback) == SIZES
    assert torch.backends.mha.get_fastpath_enabled()


def test_batch_norm_over_the_tokens_of_a_sequence():
    middle = nn.Sequential(Transposed(), nn.BatchNorm1d(4), Transposed(), nn.ReLU())
    module, callback = Tokens(nn.Sequential(nn.Linear(8, 4), middle, nn.Linear(4, 8))), scripted()
    torch.testing.assert_close(*outputs_round_a_change(module, callback, rows()[0]))
    assert callback.target.dense_pair(None).layout.norms_before == (middle[1],)


class Siamese(Foreign):
    def loss(self, batch):
        return super().loss(batch) + functional.mse_loss(self(batch[0]), self(-batch[0]))


class Residual(Foreign):
    def forward(self, x):
        return x[:, :3] + self.net(x)


class Popping(Foreign):
    def training_step(self, batch):
        batch["x"] *= 2
        target = batch.pop("y").float()
        return {"loss": functional.huber_loss(self(batch.pop("x")).sum(1), target), "other": 1}


@dataclass(frozen=True)
class Pair:
    x: torch.Tensor
    y: torch.Tensor


class OnDataclass(Foreign):
    def loss(self, batch):
        return super().loss((batch.x, batch.y))

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch


class GradientPenalty(Foreign):
    def loss(self, batch):
        x = batch[0].requires_grad_()
        (slope,) = torch.autograd.grad(self(x).sum(), x, create_graph=True)
        return super().loss(batch) + slope.square().mean()


class Recomputing(Foreign):
    def forward(self, x):
        x.requires_grad_()
        return checkpoint(self.net, x, use_reentrant=False) + checkpoint(self.net, x, use_reentrant=True)


class SkipsSmallBatches(Foreign):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) if len(batch[0]) > 1 else None


def as_dicts():
    return DataLoader([{"name": "row", "x": x, "y": y} for x, y in zip(*rows(), strict=True)], 16)


def as_pairs():
    return loader(collate_fn=lambda some: Pair(*map(torch.stack, zip(*some, strict=True))))


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
@pytest.mark.parametrize(
    ("module", "data"),
    [
        (Siamese, loader),
        (Residual, loader),
        (Popping, as_dicts),
        (OnDataclass, as_pairs),
        (GradientPenalty, loader),
        (Recomputing, loader),
        (SkipsSmallBatches, lambda: loader(49)),
        (lambda: Foreign(nn.Sequential(nn.LazyLinear(4), nn.ReLU(), nn.LazyLinear(3))), loader),
    ],
)
def test_any_step_and_any_batch(module, data):
    callback = scripted()
    fit(module(), callback, train=data())
    assert sizes(callback) == SIZES
    grower, pruner = priced_pair()
    fit(module(), grower, pruner, train=data(), max_epochs=3)
    assert (sizes(grower), sizes(pruner)) == ([(4, 5), (4, 5)], [(5, 4)])


def test_a_fitted_module_pickles_and_copies_with_nothing_of_ours():
    module = Foreign()
    attributes = set(vars(module))
    trainer = fit(module, scripted({1: "grow"}), Pruning(LAYERS), max_epochs=2)
    trainer.test(module, loader(), verbose=False)
    assert set(vars(module)) == attributes | {"_hparams"}
    assert b"zoo" not in pickle.dumps(module)
    assert_same_weights(pickle.loads(pickle.dumps(module)), copy.deepcopy(module))
    with pytest.raises(RuntimeError, match="size mismatch"):
        module.load_state_dict(Foreign().state_dict())
