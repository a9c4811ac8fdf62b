"""Modules that hold a second model: a frozen teacher is left and not counted, and an averaged one is resized alike."""

import copy

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from torch import nn
from torch.nn import functional

from tests.callbacks.support import Foreign, Record, Script, fit, loader, rows
from tests.helpers import assert_same_weights, quiet_trainer
from zoo.callbacks import Pruning, UnitInsertion
from zoo.datamodules import ArrayDataModule


def network(width=16):
    layers = nn.Linear(5, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 12), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(12, 3))


def count(module):
    return sum(each.numel() for each in module.parameters())


def shapes(module):
    return [each.shape for each in module.state_dict().values()]


@torch.no_grad()
def lerp(teacher, student):
    for mean, weight in zip(teacher.parameters(), student.parameters(), strict=True):
        mean.lerp_(weight, 0.1)


def through_data(teacher, student):
    for mean, weight in zip(teacher.parameters(), student.parameters(), strict=True):
        mean.data = 0.9 * mean.data + 0.1 * weight.data


class Taught(Foreign):
    """`update(teacher, student)` is called in the hook `when`."""

    def __init__(self, when=None, update=lerp, consults=True, teacher=None):
        super().__init__(network())
        self.teacher = teacher or copy.deepcopy(self.net).requires_grad_(False)
        self.when, self.update, self.consults = when, update, consults

    def at(self, hook):
        if hook == self.when:
            self.update(self.teacher, self.net)

    def loss(self, batch):
        self.at("training_step")
        loss = super().loss(batch)
        return (
            loss + functional.mse_loss(self(batch[0]), self.teacher(batch[0]).detach())
            if self.consults
            else loss
        )

    def on_train_batch_end(self, *_):
        self.at("on_train_batch_end")

    def on_train_epoch_end(self):
        self.at("on_train_epoch_end")


CALLBACKS = {
    "budget": lambda: Pruning(amount=0.3),
    "at once": lambda: Pruning(amount=0.3, start=0),
    "growth": lambda: UnitInsertion(growth_policy=Script({1: "grow remember grow", 2: "undo"}, count=3)),
    "one layer": lambda: UnitInsertion(("net.0", "net.3"), Script({1: "grow grow", 2: "prune"})),
}


@pytest.mark.parametrize("consults", [True, False])
@pytest.mark.parametrize(
    ("when", "update", "callback"),
    [
        *(("on_train_batch_end", lerp, each) for each in CALLBACKS),
        ("on_train_epoch_end", lerp, "budget"),
        ("training_step", lerp, "one layer"),
        ("training_step", through_data, "budget"),
    ],
)
def test_an_averaged_teacher_is_resized_alike(when, update, callback, consults):
    module, resizer = Taught(when, update, consults), CALLBACKS[callback]()
    fit(module, resizer, max_epochs=3)
    assert shapes(module.teacher) == shapes(module.net) != shapes(network())
    if isinstance(resizer, Pruning):
        assert 0.62 < count(module.net) / count(network()) <= 0.7


def test_a_target_that_is_first_overwritten_after_a_cut_takes_the_new_shapes():
    module = Taught(
        "on_train_epoch_end", lambda teacher, student: teacher.load_state_dict(student.state_dict())
    )
    module.make_optimizers = lambda module: torch.optim.Adam(module.net.parameters())
    fit(module, CALLBACKS["at once"](), max_epochs=3)
    assert shapes(module.teacher) == shapes(module.net) != shapes(network())


@pytest.mark.parametrize("registered", [True, False])
def test_a_width_that_the_loss_compares_in_the_twin_is_left_in_both(registered):
    class Bootstrapped(Foreign):
        """BYOL: a predictor reads the network's outputs, and the loss compares its own with the target's."""

        def __init__(self):
            super().__init__(nn.Sequential(*network()[:-1], nn.Linear(12, 8)))
            self.predictor = nn.Sequential(nn.Linear(8, 10), nn.ReLU(), nn.Linear(10, 8))
            self.targets = (nn.ModuleList if registered else list)(
                [copy.deepcopy(self.net).requires_grad_(False)]
            )

        def loss(self, batch):
            prediction = self.predictor(self.net(batch[0] + 0.1 * torch.randn_like(batch[0])))
            return -functional.cosine_similarity(prediction, self.targets[0](batch[0])).mean()

        def on_train_batch_end(self, *_):
            lerp(self.targets[0], self.net)

    module = Bootstrapped()
    fit(module, Pruning(amount=0.7), max_epochs=2)
    assert shapes(module.targets[0]) == shapes(module.net)
    assert module.net[0].out_features < 16 and module.net[-1].out_features == 8


def test_a_twin_keeps_its_own_weights_and_outputs_through_growth():
    module = Taught("on_train_batch_end", teacher=network().requires_grad_(False))

    def look(*_):
        return copy.deepcopy(module.teacher).eval()(rows()[0])

    before, after = Record("on_train_epoch_end", look), Record("on_train_epoch_start", look)
    fit(module, CALLBACKS["growth"](), before, after, WeightAveraging(), max_epochs=2)
    assert count(module.teacher) > count(network())
    torch.testing.assert_close(after.seen[1], before.seen[0])


def test_each_of_two_targets_follows_its_own_network():
    class TwoCritics(Taught):
        def __init__(self):
            super().__init__("on_train_batch_end")
            self.second = network()
            self.second_target = copy.deepcopy(self.second)

        def forward(self, x):
            return self.net(x) + self.second(x)

        def on_train_batch_end(self, *_):
            lerp(self.teacher, self.net)
            lerp(self.second_target, self.second)

    module = TwoCritics()
    fit(module, Pruning(amount=0.2, include="second"), max_epochs=2)
    assert (
        shapes(module.second_target) == shapes(module.second) != shapes(module.teacher) == shapes(network())
    )


def test_an_average_that_a_callback_holds_is_resized_alike():
    class Averaging(Callback):
        def on_train_start(self, trainer, module):
            self.average = copy.deepcopy(module.net)

        def on_train_batch_end(self, trainer, module, *_):
            lerp(self.average, module.net)

    module, averaging = Foreign(network()), Averaging()
    fit(module, Pruning(amount=0.3), averaging, max_epochs=1)
    assert shapes(averaging.average) == shapes(module.net) != shapes(network())


def test_an_averaged_model_of_torch_is_resized_alike():
    module = Foreign(network())
    module.average = torch.optim.swa_utils.AveragedModel(module.net)
    update = Record("on_train_batch_end", lambda *_: module.average.update_parameters(module.net))
    fit(module, Pruning(amount=0.3), update, max_epochs=1)
    assert shapes(module.average.module) == shapes(module.net) != shapes(network())


def test_an_average_that_is_kept_in_buffers_is_resized_alike():
    module = Foreign(network())
    module.shadow = nn.Module()
    for at, weight in enumerate(module.net.parameters()):
        module.shadow.register_buffer(f"weight{at}", weight.detach().clone())

    def update(*_):
        for mean, weight in zip(module.shadow.buffers(), module.net.parameters(), strict=True):
            mean.lerp_(weight.detach(), 0.1)

    fit(module, Pruning(amount=0.3), Record("on_train_batch_end", update), max_epochs=1)
    assert sum(each.numel() for each in module.shadow.buffers()) == count(module.net) < count(network())


def test_a_run_with_a_twin_resumes_exactly():
    def run(*more, ckpt_path=None):
        torch.manual_seed(0)
        module, data = (
            Taught("training_step"),
            ArrayDataModule(*(each.numpy() for each in rows(80)), batch_size=8, seed=0),
        )
        trainer = quiet_trainer(Pruning(amount=0.5), *more, max_epochs=3, enable_checkpointing=bool(more))
        trainer.fit(module, data, ckpt_path=ckpt_path)
        return module

    unbroken = run(ModelCheckpoint("saved", "{epoch}", save_top_k=-1))
    for epoch in (0, 1):
        assert_same_weights(run(ckpt_path=f"saved/epoch={epoch}.ckpt"), unbroken)


def test_an_average_that_starts_after_the_first_cut_is_named_in_the_error():
    with pytest.raises(RuntimeError) as error:
        fit(Taught("on_train_epoch_end"), Pruning(amount=0.3, start=0), max_epochs=2)
    assert "has not resized teacher" in error.value.__notes__[0]


@pytest.mark.parametrize("width", [16, 64])
@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("budget", [{"amount": 0.3}, {"max_params": 260, "include": "*.0"}])
def test_a_teacher_that_stays_as_it_is_does_not_count_and_is_left(budget, frozen, width):
    module = Taught(teacher=network(width).requires_grad_(not frozen))
    teacher = [each.clone() for each in module.teacher.parameters()]
    fit(module, Pruning(**budget), max_epochs=2)
    assert 0.62 < count(module.net) / count(network()) <= 0.7
    torch.testing.assert_close([*module.teacher.parameters()], teacher, rtol=0, atol=0)


def test_a_scripted_teacher_does_not_count():
    module = Taught(teacher=torch.jit.script(network().requires_grad_(False)))
    fit(module, Pruning(amount=0.3), max_epochs=2)
    assert 0.62 < count(module.net) / count(network()) <= 0.7


def test_growth_has_all_of_max_params_beside_a_teacher():
    module = Taught(teacher=network(200).requires_grad_(False))
    fit(module, UnitInsertion(max_params=600), train=loader(256, batch_size=128), max_epochs=4)
    assert count(network()) < count(module.net) <= 600


def test_a_frozen_backbone_is_no_teacher():
    module = Foreign(
        nn.Sequential(nn.Linear(5, 5).requires_grad_(False), nn.Linear(5, 5).requires_grad_(False), network())
    )
    pruning, before = Pruning(amount=0.3), count(module)
    fit(module, pruning, max_epochs=1)
    assert pruning.history[0].size_before == before


def test_a_head_that_only_later_batches_train_is_no_twin():
    class TwoTasks(Foreign):
        def __init__(self):
            super().__init__(network())
            self.other = network()

        def training_step(self, batch, batch_idx):
            return functional.cross_entropy((self.other if batch_idx else self.net)(batch[0]), batch[1])

    module = TwoTasks()
    fit(module, Pruning(amount=0.15), max_epochs=2)
    assert shapes(module.other) == shapes(network()) != shapes(module.net)
