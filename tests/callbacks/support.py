"""A module that has never heard of the callbacks, a policy that follows a script, and the invariants."""

from dataclasses import dataclass, field

import torch
from lightning.pytorch import Callback, LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers import quiet_trainer
from zoo.callbacks import Decision, Policy, Pruning, UnitInsertion

LAYERS = ("net.0", "net.2")
CHANGES = {1: "grow", 2: "remember grow", 3: "undo", 4: "prune"}
SIZES = [(4, 5), (5, 6), (6, 5), (5, 4)]


@dataclass
class Script(Policy):
    """Takes the actions listed for each epoch, and those of `ending` after the last batch."""

    actions: dict = field(default_factory=lambda: dict(CHANGES))
    ending: str = ""
    count: int = 1
    ranking: str = "contribution"

    def decide(self, evidence):
        return self._decisions(self.actions.get(evidence.epoch, ""))

    def conclude(self, evidence):
        return self._decisions(self.ending)

    def _decisions(self, actions):
        return (Decision(action, "as scripted", self.count, self.ranking) for action in actions.split())


@dataclass
class Priced(Script):
    """Takes offers that are valued in nats, which look at more: curvature, and the loss under trial edits."""

    priced = True

    def _decisions(self, actions):
        return (Decision(action, "as scripted") for action in actions.split())


def priced_pair(**options):
    grower = UnitInsertion(LAYERS, Priced({1: "grow", 2: "grow"}), **options)
    return grower, Pruning(LAYERS, policy=Priced({2: "prune"}), **options)


def scripted(actions=CHANGES, layers=LAYERS, ending="", **options):
    return UnitInsertion(layers, growth_policy=Script(dict(actions), ending), **options)


def sizes(callback):
    return [(change.size_before, change.size_after) for change in callback.history]


def rows(n=48, seed=0):
    """Three classes that no line parts."""
    x = torch.randn(n, 5, generator=torch.Generator().manual_seed(seed))
    return x, (x[:, 0] * x[:, 1] > 0).long() + (x[:, 2] > 0.5).long()


def loader(n=48, seed=0, batch_size=16, **options):
    return DataLoader(TensorDataset(*rows(n, seed)), batch_size, **options)


def mlp(*between, width=4, bias=True):
    """Its layers are `LAYERS`, whatever lies between."""
    middle = nn.Sequential(*between or [nn.Tanh()])
    return nn.Sequential(nn.Linear(5, width, bias), middle, nn.Linear(width, 3, bias))


class Residual(nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        self.body, self.scale = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 5)), scale

    def forward(self, x):
        return x + self.scale * self.body(x)


def idle_blocks(*idle, scales=(1.0, 2.0, 3.0, 4.0)):
    """Four blocks, which differ in what no state dict shows, and a head. Those at the positions `idle` add nothing."""
    net = nn.Sequential(*map(Residual, scales), nn.Linear(5, 3))
    for at in idle:
        for each in net[at].body[2].parameters():
            nn.init.zeros_(each)
    return net


def adam(module):
    return torch.optim.Adam(module.parameters(), 0.01)


class Foreign(LightningModule):
    def __init__(self, net=None, optimizers=adam):
        super().__init__()
        self.net = mlp() if net is None else net
        self.make_optimizers = optimizers

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return self.make_optimizers(self)


class Invariants(Callback):
    """Before each batch, the optimizers hold the live parameters in their first places, with state that fits."""

    def on_train_start(self, trainer, module):
        self.places = self._places(trainer, module)

    def on_train_batch_start(self, trainer, module, *_):
        assert self._places(trainer, module) == self.places
        for optimizer in trainer.optimizers:
            for parameter, state in optimizer.state.items():
                assert any(parameter is live for live in module.parameters())
                for name in state.keys() & {"exp_avg", "exp_avg_sq", "square_avg", "momentum_buffer"}:
                    assert state[name].shape == parameter.shape
        for layer in module.modules():
            if type(layer) is nn.Linear:
                assert layer.weight.shape == (layer.out_features, layer.in_features)

    def on_train_end(self, trainer, module):
        self.on_train_batch_start(trainer, module)

    def _places(self, trainer, module):
        names = {parameter: name for name, parameter in module.named_parameters()}
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        return [[names.get(parameter, "dead") for parameter in group["params"]] for group in groups]


class Record(Callback):
    """Keeps what `look(trainer, module)` gives each time that Lightning calls `hook`."""

    def __init__(self, hook, look):
        self.seen = []
        setattr(self, hook, lambda trainer, module, *_, **__: self.seen.append(look(trainer, module)))


def weights(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def fit(module, *callbacks, train=None, val=None, ckpt_path=None, max_epochs=5, **options):
    trainer = quiet_trainer(*callbacks, Invariants(), max_epochs=max_epochs, **options)
    trainer.fit(module, loader(shuffle=True) if train is None else train, val, ckpt_path=ckpt_path)
    return trainer
