"""Other devices run other kernels. With stand-ins for them, the callbacks must do what they do on the CPU."""

import copy
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from tests.callbacks.families import FAMILIES
from tests.callbacks.support import Foreign, Priced, Script, fit, mlp, sizes
from zoo.callbacks import BudgetPolicy, Pruning, UnitInsertion
from zoo.callbacks.probing.sandbox import seeded

aten = torch.ops.aten


def linear_backward(x, gradient, weight, _):
    rows = gradient.reshape(-1, len(weight))
    return gradient @ weight, rows.T @ x.reshape(-1, x.shape[-1]), rows.sum(0)


def matmul_backward(gradient, left, right, _):
    return (gradient @ right.mT).sum_to_size(left.shape), (left.mT @ gradient).sum_to_size(right.shape)


@contextmanager
def kept_whole(*names):
    """Give composite operations a kernel on the CPU, as MPS does `linear`, so that torch does not decompose them."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in names:
            library.impl(name, getattr(aten, name).default.decompose, "CPU")
        library.impl("linear_backward", linear_backward, "CPU")
        library.impl("matmul_backward", matmul_backward, "CPU")
        yield


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize(
    ("family", "operations"),
    [("normalised", ["linear"]), ("llama", ["linear", "matmul"]), ("tabm", ["matmul"])],
)
def test_a_device_with_its_own_kernel_for_a_product_resizes_as_the_cpu_does(family, operations):
    def resized(module):
        torch.manual_seed(0)
        pruning = Pruning(policy=BudgetPolicy(0.3, cuts=1), start=2, sample_rows=16)
        grower = UnitInsertion(
            growth_policy=Script({1: "grow finish"}, count=4), every_n_steps=1, sample_rows=16
        )
        fit(module, pruning, grower, train=data, max_steps=3)
        assert pruning.history and grower.history
        return dict(module.state_dict())

    module, data = FAMILIES[family]()
    module.lr = 0.0
    expected = resized(copy.deepcopy(module))
    with kept_whole(*operations):
        torch.testing.assert_close(resized(module), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_a_named_pair_is_found_where_linear_is_kept_whole():
    grower = UnitInsertion(("net.0", "net.2"), Priced({1: "grow"}))
    with kept_whole("linear"):
        fit(Foreign(), grower, max_epochs=2)
    assert sizes(grower) == [(4, 5)]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x: torch.native_dropout(x, 0.0, True)[0],
        lambda x: aten._fused_rms_norm(x, x.shape[-1:], None, 1e-5)[0],
        lambda x: aten._native_batch_norm_legit.no_stats(x, None, None, True, 0.1, 1e-5)[0],
    ],
)
def test_a_width_is_followed_through_fused_kernels(kernel):
    module = Foreign(mlp(Apply(kernel), width=8))
    fit(module, Pruning(amount=0.3), max_epochs=1)
    assert module.net[0].out_features < 8


def test_synchronised_batch_norm_is_pruned_as_batch_norm_is(monkeypatch):
    usual = nn.SyncBatchNorm.forward

    def exchanging(norm, x):
        """As on several GPUs, the statistics and the count of rows travel in one buffer."""
        if not norm.training:
            return usual(norm, x)
        gathered = torch.cat([x.mean(0), x.var(0), x.new_tensor([len(x)])]).clone()[None].sort(0).values
        mean, variance, _ = gathered.gather(1, torch.arange(gathered.shape[1])[None]).split(x.shape[1], 1)
        return (x - mean) * (variance + norm.eps).rsqrt() * norm.weight + norm.bias

    monkeypatch.setattr(nn.SyncBatchNorm, "forward", exchanging)
    module = Foreign(mlp(nn.SyncBatchNorm(8), nn.ReLU(), width=8))
    fit(module, Pruning(amount=0.3), max_epochs=1)
    assert module.net[1][0].num_features == module.net[0].out_features < 8


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_width_before_a_recurrent_layer_is_measured_in_a_mode_that_cudnn_allows(kind):
    class Recurrent(kind):
        def forward(self, x):
            output = super().forward(x[:, None])[0][:, 0]
            if not self.training and output.requires_grad:
                output.register_hook(
                    lambda _: pytest.fail("cudnn RNN backward can only be called in training mode")
                )
            return output

    net = nn.Sequential(*mlp(), Recurrent(3, 3, num_layers=2, dropout=0.5, batch_first=True))
    grower, module = UnitInsertion(("net.0", "net.2"), Priced({1: "grow"})), Foreign(net)
    fit(module, grower, max_epochs=2)
    assert sizes(grower) == [(4, 5)]
    assert net[3].dropout == 0.5


class Sequential(Foreign):
    """Makes a sequence of 1,100 steps of each row, beside a dimension that `walk` takes apart."""

    def __init__(self, walk):
        super().__init__(mlp(width=8))
        self.walk = walk

    def forward(self, x):
        return self.net(x) + self.walk(torch.arange(1100.0)[None]).mean() * 0


def extended(steps):
    whole = steps.new_zeros(1, 1)
    for _ in range(steps.shape[1]):
        whole = torch.cat([whole, whole.new_zeros(1, 1)], 1)
    return whole.cumsum(1)


@pytest.mark.parametrize("walk", [torch.diff, lambda steps: steps[:, 2:] * steps[:, :-2], extended])
def test_long_sequences_that_are_shifted_or_built_step_by_step(walk):
    module = Sequential(lambda steps: walk(steps).cumsum(1))
    fit(module, Pruning(policy=Script({0: "prune"}), start=0, sample_rows=16), max_steps=1)
    assert module.net[0].out_features == 7


def test_an_apple_gpu_has_its_generator_seeded_and_put_back(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    monkeypatch.setattr(torch.mps, "manual_seed", generator.manual_seed)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda device: generator.get_state())
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state, device: generator.set_state(state))
    with seeded(7, torch.device("mps")):
        assert generator.initial_seed() == 7
    assert generator.initial_seed() == 0
