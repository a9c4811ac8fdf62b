"""Optimizers and schedules run on across growth, pruning and undoing."""

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.plugins import MixedPrecision
from torch import nn, optim
from torch.optim import lr_scheduler

from tests.callbacks.support import (
    LAYERS,
    SIZES,
    Foreign,
    Record,
    fit,
    loader,
    mlp,
    priced_pair,
    rows,
    scripted,
    sizes,
    weights,
)
from tests.helpers import assert_same_weights
from zoo.callbacks import UnitInsertion
from zoo.callbacks.trainer.optimizer_state import GUARDED_STEPS

RATE = 0.01
ADAPTIVE = {
    "adam": lambda p: optim.Adam(p, RATE),
    "adam with l2": lambda p: optim.Adam(p, RATE, weight_decay=0.1),
    "amsgrad": lambda p: optim.Adam(p, RATE, amsgrad=True),
    "fused adamw": lambda p: optim.AdamW(p, RATE, fused=True, weight_decay=1e-4),
    "foreach adamw": lambda p: optim.AdamW(p, RATE, foreach=True, weight_decay=1e-4),
    "rmsprop": lambda p: optim.RMSprop(p, RATE),
}
OPTIMIZERS = ADAPTIVE | {
    "sgd": lambda p: optim.SGD(p, RATE, momentum=0.9),
    "fused sgd": lambda p: optim.SGD(p, 0.1, momentum=0.9, fused=True),
    "lbfgs": lambda p: optim.LBFGS(p, 0.1, max_iter=3),
    "adafactor": lambda p: optim.Adafactor(p),
    "adagrad": lambda p: optim.Adagrad(p, 0.1),
}


def with_optimizer(name, module=Foreign):
    return module(optimizers=lambda m: OPTIMIZERS[name](m.parameters()))


def moments(trainer, module):
    state = trainer.optimizers[0].state
    return {
        name: {
            key: value.clone() for key, value in state.get(parameter, {}).items() if torch.is_tensor(value)
        }
        for name, parameter in module.named_parameters()
    }


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_unit_trains_on_after_every_change(name):
    callback = scripted()
    starts, ends = (Record(f"on_train_epoch_{end}", lambda _, m: weights(m)) for end in ("start", "end"))
    fit(with_optimizer(name), callback, starts, ends)
    assert sizes(callback) == SIZES
    for start, end in zip(starts.seen, ends.seen, strict=True):
        assert (start["net.0.weight"] != end["net.0.weight"]).any(1).all()
        assert (start["net.2.weight"] != end["net.2.weight"]).any(0).all()


@pytest.mark.parametrize("name", ["adam", "fused adamw", "rmsprop", "sgd"])
def test_survivors_keep_their_state(name):
    starts, ends = Record("on_train_epoch_start", moments), Record("on_train_epoch_end", moments)
    biases = Record("on_train_epoch_end", lambda _, m: m.net[0].bias.tolist())
    left = Record("on_train_epoch_start", lambda _, m: m.net[0].bias.tolist())
    fit(with_optimizer(name), scripted(), starts, ends, biases, left)
    kept = [biases.seen[3].index(bias) for bias in left.seen[4]]
    for name, dim in [("net.0.weight", 0), ("net.0.bias", 0), ("net.2.weight", 1)]:
        for key, before in ends.seen[0][name].items():
            grown, pruned, unpruned = (
                starts.seen[1][name][key],
                starts.seen[4][name][key],
                ends.seen[3][name][key],
            )
            assert torch.equal(grown.narrow(dim, 0, 4) if before.ndim else grown, before)
            assert torch.equal(
                pruned, unpruned.index_select(dim, torch.tensor(kept)) if before.ndim else unpruned
            )
    torch.testing.assert_close(starts.seen[3], ends.seen[1], rtol=0, atol=0)  # the undo


class Manual(Foreign):
    """Steps the bare optimizer that it kept, so that no hook of Lightning's sees the step."""

    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def configure_optimizers(self):
        self.optimizer = super().configure_optimizers()
        return self.optimizer

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        self.optimizer.step()
        self.optimizer.zero_grad()


class Steep(Foreign):
    def loss(self, batch):
        return 20 * super().loss(batch)


class Aged(Callback):
    """Makes the optimizer as old as in a long run, where bias correction no longer holds a new slice back."""

    def on_train_epoch_end(self, trainer, module):
        for state in trainer.optimizers[0].state.values():
            if "step" in state and trainer.current_epoch == 0:
                state["step"] += 5000


def scaled():
    return {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64.0))}


@pytest.mark.parametrize(
    ("name", "module", "options"),
    [
        *[(name, Foreign, dict) for name in ADAPTIVE],
        ("adam", Manual, dict),
        ("adam", Foreign, lambda: {"gradient_clip_val": 0.01}),
        ("sgd", Steep, dict),
        ("adam", Foreign, scaled),
        ("fused adamw", Foreign, scaled),
    ],
)
def test_a_new_slice_steps_within_the_learning_rate(name, module, options):
    def new_slices(trainer, m):
        return torch.cat([m.net[0].weight[4:].flatten(), m.net[0].bias[4:], m.net[2].weight[:, 4:].flatten()])

    record = Record("on_train_batch_start", lambda *both: new_slices(*both).detach())
    train = loader(4 * GUARDED_STEPS, batch_size=4)
    trainer = fit(
        with_optimizer(name, module),
        scripted({1: "grow"}),
        Aged(),
        record,
        train=train,
        max_epochs=4,
        **options(),
    )
    steps = torch.stack(record.seen[GUARDED_STEPS : 2 * GUARDED_STEPS + 1]).diff(dim=0).abs()
    assert 0.3 * RATE < steps.max() <= RATE
    assert not any("fresh" in state for state in trainer.optimizers[0].state.values())
    if "adam" not in name:
        return
    # Unguarded, the second moment would still be far too small here, and steps several times too long.
    later = torch.stack(record.seen[2 * GUARDED_STEPS :]).diff(dim=0).abs()
    assert later.max() < 1.2 * RATE


def test_groups_keep_their_settings_and_frozen_weights_stay_frozen():
    def in_groups(m):
        groups = [{"params": [m.net[2].weight], "lr": 0.1}, {"params": [m.net[2].bias, m.net[0].bias]}]
        return optim.AdamW(groups, 0.01)

    module, callback = Foreign(optimizers=in_groups), scripted({1: "grow", 2: "remember grow", 3: "undo"})
    frozen = module.net[0].weight.requires_grad_(False).clone()
    trainer = fit(module, callback)
    assert [group["lr"] for group in trainer.optimizers[0].param_groups] == [0.1, 0.01]
    assert not module.net[0].weight.requires_grad
    assert torch.equal(module.net[0].weight[:4], frozen)
    assert len(module.net[0].weight) == 5


def test_a_writer_that_is_wholly_frozen():
    module, callback = Foreign(optimizers=lambda m: optim.Adam(m.net[2].parameters(), 0.05)), scripted()
    module.net[0].requires_grad_(False)
    fit(module, callback)
    assert sizes(callback) == SIZES
    assert not any(each.requires_grad for each in module.net[0].parameters())


class TwoOptimizers(Foreign):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        both = [optim.Adam(self.net[0].parameters(), 0.01), optim.SGD(self.net[2].parameters(), 0.1, 0.9)]
        self.unregistered = [lr_scheduler.ExponentialLR(both[1], 0.9)]
        return both, [lr_scheduler.ExponentialLR(both[0], 0.9)]

    def on_train_start(self):
        self.first = self.optimizers()[0]

    def training_step(self, batch, batch_idx):
        with self.first.toggle_model():
            self.first.step(lambda: self.manual_backward(self.loss(batch)))
            self.first.zero_grad()
        second = self.optimizers(use_pl_optimizer=False)[1]
        with self.toggled_optimizer(second):
            second.zero_grad()
            self.manual_backward(self.loss(batch))
            self.clip_gradients(second, 1.0, "norm")
            self.trainer.optimizers[1].step()
        self.lr_schedulers().step()
        self.unregistered[0].step()
        second.param_groups[0]["momentum"] *= 0.99


def test_manual_optimization_is_not_stepped_by_probing():
    def run(*callbacks):
        torch.manual_seed(0)
        module = TwoOptimizers()
        trainer = fit(module, *callbacks)
        return module, trainer.global_step, [each.state_dict()["param_groups"] for each in trainer.optimizers]

    probed, plain = run(UnitInsertion(LAYERS, price=1e9)), run()
    assert_same_weights(probed[0], plain[0])
    assert probed[1:] == plain[1:]
    callback = scripted()
    assert run(callback)[1:] == plain[1:]
    assert sizes(callback) == SIZES


SCHEDULES = {
    "one cycle": lambda o, m: {
        "scheduler": lr_scheduler.OneCycleLR(o, 0.1, total_steps=m.trainer.estimated_stepping_batches),
        "interval": "step",
    },
    "cosine": lambda o, m: lr_scheduler.CosineAnnealingLR(o, 5),
    "plateau": lambda o, m: {
        "scheduler": lr_scheduler.ReduceLROnPlateau(o, patience=1, threshold=0.9),
        "monitor": "val_loss",
    },
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedules_run_on(schedule):
    def scheduled(module):
        optimizer = optim.Adam(module.parameters(), 0.01)
        return {"optimizer": optimizer, "lr_scheduler": SCHEDULES[schedule](optimizer, module)}

    def rates(*callbacks):
        record = Record("on_train_batch_start", lambda t, _: t.optimizers[0].param_groups[0]["lr"])
        options = {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
        fit(Foreign(optimizers=scheduled), *callbacks, record, val=loader(), **options)
        return record.seen

    assert len(set(rates())) > 1
    assert rates(scripted()) == rates()


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("bf16-mixed", torch.float32), ("bf16-true", torch.bfloat16), ("64-true", torch.float64)],
)
@pytest.mark.parametrize("activation", [nn.GELU, nn.Mish])
def test_new_tensors_inherit_the_precision(precision, dtype, activation):
    def run(*callbacks):
        module = Foreign(mlp(nn.BatchNorm1d(4), activation()))
        fit(module, *callbacks, precision=precision, train=loader(96))
        assert {each.dtype for each in module.state_dict().values()} == {dtype, torch.int64}
        assert module(rows()[0].to(dtype)).isfinite().all()

    callback, (grower, pruner) = scripted(), priced_pair()
    run(callback)
    run(grower, pruner)
    assert (sizes(callback), sizes(grower), sizes(pruner)) == (SIZES, [(4, 5), (4, 5)], [(5, 4)])


def test_an_old_loss_may_outlive_a_change():
    class Hoarding(Foreign):
        def training_step(self, batch, batch_idx):
            self.kept = [*getattr(self, "kept", []), self.loss(batch)]
            return self.kept[-1]

    callback = scripted()
    fit(Hoarding(), callback)
    assert sizes(callback) == SIZES
