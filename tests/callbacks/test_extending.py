"""Trees inside other modules, and other people's trees, adapters and policies."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.callbacks.support import Foreign, Script, fit, loader, rows, sizes
from zoo import SoftDecisionTree
from zoo.callbacks import (
    ArchitectureCallback,
    GainPolicy,
    Offer,
    Pruning,
    TensorEdit,
    TreeDeepening,
    load_resized,
    reslice,
)


def with_tree(n_outputs=3, depth=1):
    net = nn.Sequential(nn.Linear(5, 5), SoftDecisionTree(5, n_outputs, depth))
    return Foreign(net, lambda m: torch.optim.Adam(m.parameters(), 0.05))


def test_our_tree_as_the_head_of_a_classifier():
    def run(*callbacks):
        torch.manual_seed(0)
        module = with_tree()
        fit(module, *callbacks, train=loader(512, batch_size=64, shuffle=True), max_epochs=14)
        return module, module.loss(rows(512, seed=1))

    (grown, loss), (_, stump_loss) = run(TreeDeepening(), Pruning()), run()
    assert grown.net[1].n_leaves > 2
    assert loss < 0.95 * stump_loss
    assert torch.equal(load_resized(with_tree(), grown.state_dict())(rows()[0]), grown(rows()[0]))


def test_our_tree_as_the_head_of_a_regressor():
    class Regressor(Foreign):
        def loss(self, batch):
            return nn.functional.mse_loss(self(batch[0])[:, 0], batch[1])

    x = rows(512)[0]
    y = (x[:, 0] > 0) * 1.0 + (x[:, 1] > 0) * 2.0 - 1.5
    module = Regressor(with_tree(1).net, with_tree().make_optimizers)
    fit(module, TreeDeepening(), train=DataLoader(TensorDataset(x, y), 64, shuffle=True), max_epochs=14)
    assert module.loss((x, y)) < 0.15  # two leaves cannot get under 0.25


def test_one_of_several_trees_is_named():
    class Twins(Foreign):
        def forward(self, x):
            return self.net["left"](x) + self.net["right"](x)

    def twins():
        return Twins(nn.ModuleDict({side: SoftDecisionTree(5, 3) for side in ("left", "right")}))

    with pytest.raises(ValueError, match=r"name one of \['net.left', 'net.right'\]"):
        fit(twins(), TreeDeepening())
    module = twins()
    left = TreeDeepening(Script({1: "grow"}), tree="net.left")
    fit(module, left, TreeDeepening(Script({1: "grow", 2: "grow"}), tree="net.right"))
    assert [tree.n_leaves for tree in module.net.values()] == [3, 4]


class Steps(nn.Module):
    """Someone else's tree: a step function of the first feature, which doubles its steps."""

    size_unit = "leaves"

    def __init__(self):
        super().__init__()
        self.values = nn.Parameter(torch.zeros(1, 3))
        self.register_buffer("centres", torch.zeros(1))

    @property
    def size(self):
        return len(self.values)

    def forward(self, x):
        return self.values[(x[:, :1] - self.centres).abs().argmin(1)]

    def propose_splits(self, probe, *, max_depth, jitter, priced):
        if self.size >= 2**max_depth:
            return Offer()
        twice = torch.arange(self.size).repeat_interleave(2)
        centres = self.centres[twice] + torch.tensor([-1.0, 1.0]).repeat(self.size) / (2 * self.size)
        edit = [reslice(self, "values", keep=twice), TensorEdit(self, "centres", centres)]
        return Offer([(probe.loss() - probe.loss(edit)) * probe.n_rows], lambda _: edit)


def test_any_class_that_implements_the_protocol():
    module, callback = Foreign(Steps()), TreeDeepening(Script(dict.fromkeys(range(5), "grow")), max_depth=2)
    fit(module, callback)
    assert sizes(callback) == [(1, 2), (2, 4)]
    assert module.net.centres.tolist() == [-0.75, -0.25, 0.25, 0.75]
    assert len(module.net.values.unique(dim=0)) == 4


def test_a_target_s_own_policy_replaces_the_default_and_not_the_user_s():
    class Opinionated(Steps):
        def growth_policy(self, price):
            return Script({int(price): "grow"})

    for callback, epoch in [(TreeDeepening(price=3), 3), (TreeDeepening(Script({1: "grow"}), price=3), 1)]:
        fit(Foreign(Opinionated()), callback)
        assert callback.policy == Script({epoch: "grow"})
        assert [change.epoch for change in callback.history] == [epoch]


class Channels:
    """An adapter round two convolutions, which drops the first channel."""

    size_unit = "channels"

    def __init__(self, first, second):
        self.first, self.second = first, second

    @property
    def size(self):
        return len(self.first.weight)

    def propose_removals(self, probe, *, ranking="loss"):
        keep = range(1, self.size)
        edit = [reslice(self.first, name, keep=keep) for name in ("weight", "bias")]
        return Offer([0.0], lambda _: [*edit, reslice(self.second, "weight", keep=keep, dim=1)])


def test_an_adapter_round_layers_of_another_kind():
    class ChannelPruning(Pruning):
        def find_target(self, module):
            return Channels(module.net[1], module.net[3])

    def convolutional(width):
        layers = (
            nn.Unflatten(1, (1, 5)),
            nn.Conv1d(1, width, 3),
            nn.ReLU(),
            nn.Conv1d(width, 3, 3),
            nn.Flatten(),
        )
        return Foreign(nn.Sequential(*layers))

    module = convolutional(4)
    trainer = fit(module, ChannelPruning(policy=Script({1: "prune", 3: "prune"})))
    assert repr(module) == repr(convolutional(2))
    assert trainer.callback_metrics == {"channels": 2}


def test_a_callback_that_proposes_nothing_finishes():
    class Idle(ArchitectureCallback):
        def find_target(self, module):
            return Steps()

    for policy in (GainPolicy(), Script({1: "prune grow finish"})):
        callback = Idle(policy, None, 64)
        fit(Foreign(), callback, max_epochs=40, limit_train_batches=1)
        assert callback.finished
        assert not callback.history


def test_a_subclass_keeps_its_batch_hooks():
    class Counting(TreeDeepening):
        batches = 0

        def on_train_batch_start(self, *arguments):
            super().on_train_batch_start(*arguments)
            self.batches += 1

    callback = Counting(Script({}))
    fit(Foreign(Steps()), callback)
    assert callback.batches == 15


def test_undoing_before_remembering_is_an_error():
    with pytest.raises(ValueError, match="Script asked to 'undo' before"):
        fit(Foreign(Steps()), TreeDeepening(Script({1: "undo"})))


def test_a_misspelt_action_is_an_error():
    with pytest.raises(ValueError, match=r"'grow', 'prune', .* not 'widen'"):
        fit(Foreign(Steps()), TreeDeepening(Script({1: "widen"})))


@pytest.mark.parametrize("fused", [True, False])
def test_sgd_restarts_the_momentum_of_one_replaced_parameter(fused):
    class Replaced(Steps):
        def propose_splits(self, probe, **options):
            return Offer([0.0], lambda _: [TensorEdit(self, "values", torch.zeros(1, 3))])

    net = nn.Sequential(Replaced(), nn.Linear(3, 3))
    module = Foreign(net, lambda m: torch.optim.SGD(m.parameters(), 0.1, momentum=0.9, fused=fused))
    trainer = fit(module, TreeDeepening(Script({1: "grow"})), max_epochs=2, limit_train_batches=1)
    values = net[0].values
    assert trainer.optimizers[0].state[values]["momentum_buffer"].equal(values.grad)
