"""What cannot work is refused by name, before the first step."""

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.nn.utils import parametrizations, prune

from tests.callbacks.support import LAYERS, Foreign, fit, mlp, scripted, weights
from tests.helpers import quiet_trainer
from zoo.callbacks import Pruning, TreeDeepening, UnitInsertion, load_resized


class Wired(Foreign):
    """`wiring(module, x, hidden)` gives the outputs."""

    def __init__(self, wiring, width=4):
        super().__init__(mlp(width=width))
        self.other = nn.Linear(width, 3)
        nn.init.zeros_(self.other.weight)
        self.wiring = wiring

    def forward(self, x):
        return self.wiring(self, x, self.net[1](self.net[0](x)))


def changed(change):
    module = Foreign()
    change(module)
    return module


def tie(module):
    module.decoder = nn.Linear(5, 4)
    module.decoder.weight = module.net[0].weight


def with_auxiliary_head(m, x, h):
    return m.net[2](h) + (m.other(h) if m.training else 0)


def with_a_logged_head(m, x, h):
    m.last_guess = m.other(h)
    return m.net[2](h)


def with_a_sampled_head(m, x, h):
    return m.net[2](h) + torch.distributions.Normal(m.other(h), 1).rsample()


THIRD = "'other' reads them too"
UNSAFE = {
    "third reader": (lambda: Wired(lambda m, x, h: m.net[2](h) + m.other(h)), THIRD),
    "detached reader": (lambda: Wired(lambda m, x, h: m.net[2](h) + m.other(h.detach())), THIRD),
    "reader in training only": (lambda: Wired(with_auxiliary_head), THIRD),
    "reader outside the loss": (lambda: Wired(with_a_logged_head), THIRD),
    "reader that checks": (lambda: Wired(with_a_sampled_head), THIRD),
    "skip out": (lambda: Wired(lambda m, x, h: m.net[2](h) + h, 3), "pass through log_softmax"),
    "summed skip": (lambda: Wired(lambda m, x, h: m.net[2](h) + h.sum(1, True)), "pass through sum"),
    "skip in": (lambda: Wired(lambda m, x, h: m.net[2](h + x), 5), "the module's input"),
    "fixed width": (lambda: Wired(lambda m, x, h: m.net[2](h.view(len(h), 4))), "depends on their number"),
    "scaled by width": (lambda: Wired(lambda m, x, h: m.net[2](h / h.shape[1])), "depend on their number"),
    "placed": (lambda: Wired(lambda m, x, h: m.net[2](h * torch.arange(h.shape[1]))), "their order"),
    "weights read elsewhere": (
        lambda: Wired(lambda m, x, h: m.net[2](h) + (x[:, :4] @ m.net[0].weight)[:, :3]),
        "the module's input",
    ),
    "reader fed twice": (
        lambda: Wired(lambda m, x, h: m.net[2](h) + m.net[2](x[:, :4])),
        "the module's input",
    ),
    "reader not called": (lambda: Wired(lambda m, x, h: m.other(h)), "'net.2' does not read them"),
    "bare layer norm": (lambda: Foreign(mlp(nn.LayerNorm(4, elementwise_affine=False))), "their number"),
    "softmax": (lambda: Foreign(mlp(nn.Softmax(1))), "Softmax 'net.1.0'"),
    "softmax of one": (lambda: Foreign(mlp(nn.Softmax(1), width=1)), "Softmax 'net.1.0'"),
    "a layer between": (lambda: Foreign(mlp(nn.Linear(4, 4))), "but 'net.1.0' does"),
    "tied": (lambda: changed(tie), "'decoder' has weights that are tied"),
    "parametrized": (lambda: changed(lambda m: parametrizations.weight_norm(m.net[0])), "parametrized"),
    "masked": (
        lambda: changed(lambda m: prune.l1_unstructured(m.net[2], "weight", 0.5)),
        "other than a plain weight",
    ),
}


@pytest.mark.parametrize("callback", [UnitInsertion, Pruning])
@pytest.mark.parametrize("case", UNSAFE)
def test_an_unsafe_pair_is_refused_with_the_weights_untouched(case, callback):
    make, reason = UNSAFE[case]
    module = make()
    before, parameters = weights(module), [*module.parameters()]
    with pytest.raises(ValueError, match=rf"'net\.0', 'net\.2'.*{reason}"):
        fit(module, callback(LAYERS))
    torch.testing.assert_close(weights(module), before, rtol=0, atol=0)
    assert all(now is then for now, then in zip(module.parameters(), parameters, strict=True))


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (UnitInsertion(("net.0", "net.9")), r"no layer 'net.9'.*\['net.0', 'net.2'\]"),
        (UnitInsertion(("net.0", "net.0")), "another that reads them"),
        (UnitInsertion(("net.2", "net.0")), "cannot be resized"),
        (UnitInsertion(exclude="net"), "finds no hidden layer"),
        (Pruning(include="*.mlp"), r"nothing to prune .*mlp.*made by \['net.\*'\]"),
        (Pruning(part="net"), "use include='net'"),
        (Pruning(amount=0.9), "from 39 parameters to 3: .* still has 21"),
        (TreeDeepening(), "finds no tree"),
        (UnitInsertion(LAYERS, growth_policy="validation"), "needs validation data"),
    ],
)
def test_a_callback_with_nothing_to_work_on(callback, message):
    module = Foreign()
    with pytest.raises(ValueError, match=message):
        fit(module, callback)
    assert module.global_step == 0


def test_an_empty_list_is_no_validation_data():
    with pytest.raises(ValueError, match="needs validation data"):
        fit(Foreign(), UnitInsertion(LAYERS, growth_policy="validation"), val=[])


def test_data_that_is_nan_is_not_taken_for_a_third_reader():
    class Leaky(Foreign):
        def loss(self, batch):
            return super().loss(batch) + batch[0].log().mean()

    with pytest.raises(ValueError, match="is NaN"):
        fit(Leaky(), scripted())


def test_a_step_that_gives_no_loss():
    class Silent(Foreign):
        def training_step(self, batch, batch_idx):
            self.loss(batch)

    with pytest.raises(ValueError, match=r"Silent\.training_step gave no loss"):
        fit(Silent(), scripted())


@pytest.mark.filterwarnings("ignore:Found `dataloader_iter`", "ignore:You are using the `dataloader_iter`")
def test_a_step_that_takes_the_iterator():
    class Pulling(Foreign):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    with pytest.raises(ValueError, match="not 'dataloader_iter'"):
        fit(Pulling(), scripted())


def test_two_callbacks_for_one_layer():
    class Bringing(Foreign):
        def configure_callbacks(self):
            return [scripted(), scripted()]

    with pytest.raises(RuntimeError, match="more than one stateful callback"):
        quiet_trainer(scripted(), scripted())
    with pytest.raises(ValueError, match=r"UnitInsertion\[net.0\] twice"):
        fit(Bringing())


@pytest.mark.parametrize("strategy", [FSDPStrategy, DeepSpeedStrategy, ModelParallelStrategy])
def test_sharding_strategies(strategy, monkeypatch):
    trainer = quiet_trainer()
    # These cannot be built without GPUs or DeepSpeed; only their class matters.
    monkeypatch.setattr(Trainer, "strategy", object.__new__(strategy))
    monkeypatch.setattr(Trainer, "lightning_module", Foreign())
    with pytest.raises(ValueError, match=f"{strategy.__name__} has sharded"):
        scripted().setup(trainer, trainer.lightning_module, "fit")


def test_a_sample_too_small():
    with pytest.raises(ValueError, match="sample_rows must be at least 2, not 1"):
        scripted(sample_rows=1)


def test_weights_of_another_model():
    module = Foreign()
    before = weights(module)
    with pytest.raises(ValueError, match=r"not those of a Foreign.*net\.1\.0\.weight"):
        load_resized(module, Foreign(mlp(nn.PReLU(), width=9)).state_dict())
    torch.testing.assert_close(weights(module), before, rtol=0, atol=0)
