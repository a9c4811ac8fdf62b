"""`BlockInsertion`: which stacks it finds, when it deepens them, and that all else stays right."""

import copy
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from tests.callbacks.layers.test_blocks import DEEP, STACKS, Looping, assert_whole, branch, by_layer
from tests.callbacks.support import (
    Foreign,
    Record,
    Residual,
    Script,
    assert_same,
    loader,
    mlp,
    rows,
    sizes,
    weights,
)
from tests.helpers import quiet_trainer
from zoo.callbacks import BlockInsertion, ForecastPolicy, Pruning, UnitInsertion, load_resized
from zoo.cli import main


def shallow(blocks=1):
    return nn.Sequential(*(Residual() for _ in range(blocks)), nn.Linear(5, 3))


def depth(module):
    return len(module.net) - 1


def count(module):
    return sum(each.numel() for each in module.parameters())


def fit(module, *callbacks, data=None, ckpt_path=None, **options):
    """Gives the depth at each step."""
    depths = Record("on_train_batch_end", lambda _, module: depth(module))
    saves = any(isinstance(each, ModelCheckpoint) for each in callbacks)
    trainer = quiet_trainer(*callbacks, depths, **{"max_epochs": 10, "enable_checkpointing": saves} | options)
    trainer.fit(module, loader(80, shuffle=True) if data is None else data, loader(16), ckpt_path=ckpt_path)
    return depths.seen


@pytest.mark.parametrize(
    "limit", [{"max_epochs": 20}, {"max_epochs": 2}, {"max_epochs": -1, "max_steps": 50}]
)
def test_growth_to_a_given_depth_is_spread_over_the_run(limit):
    depths = fit(
        Foreign(shallow()), BlockInsertion(8), data=loader(160 if limit["max_epochs"] < 9 else 80), **limit
    )
    assert depths == sorted(depths) and {*depths} == {1, 2, 4, 8}
    assert 0.25 <= depths.count(8) / len(depths) <= 0.35
    assert sum(depths) <= 0.6 * 8 * len(depths)


@pytest.mark.parametrize(("first", "last"), [(1, 3), (2, 7), (3, 4), (4, 2)])
def test_it_ends_at_max_blocks_and_never_removes_one(first, last):
    assert fit(Foreign(shallow(first)), BlockInsertion(last), max_epochs=2)[-1] == max(first, last)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*rows(), strict=True)


def test_a_stream_of_unknown_length_reaches_the_depth():
    depths = fit(Foreign(shallow()), BlockInsertion(4), data=DataLoader(Stream(), 16))
    assert depths[0] == 1 and depths[-3:] == [4] * 3


def test_early_stopping_waits_for_the_depth():
    module = Foreign(shallow(), lambda module: torch.optim.SGD(module.parameters(), 0.0))
    depths = fit(module, BlockInsertion(4), EarlyStopping("val_loss", patience=1), max_epochs=99)
    assert depths[-1] == 4 and len(depths) < 99 * 5


def test_copies_share_what_their_original_added():
    module = Foreign(shallow(), lambda module: torch.optim.SGD(module.parameters(), 0.0))
    before = weights(module.net[0])
    fit(module, BlockInsertion(2), max_epochs=2)
    for block in module.net[:2]:
        scaled = {name: each / 2**0.5 if each.ndim > 1 else each for name, each in before.items()}
        torch.testing.assert_close(weights(block), scaled)


def shared():
    block = Residual()
    return nn.Sequential(block, block, nn.Linear(5, 3))


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (mlp, "no blocks"),
        (shared, "finds no stack"),
        (
            lambda: Looping(Residual, lambda net, at, x: net.blocks[at](net.norms[at](x))),
            "depends on their number",
        ),
        (
            lambda: Looping(Residual, lambda net, at, x: net.blocks[min(at, 2)](x)),
            "would not call the new blocks",
        ),
    ],
)
def test_a_module_with_no_stack_is_refused_with_the_reason_before_the_first_step(make, said):
    module = Foreign(make())
    before = weights(module)
    with pytest.raises(ValueError, match=said):
        quiet_trainer(BlockInsertion(6), max_epochs=1).fit(module, loader())
    assert_same(weights(module), before)


@pytest.mark.parametrize("max_blocks", [0, 2.5, True])
def test_a_bad_depth_is_named(max_blocks):
    with pytest.raises(ValueError, match="max_blocks"):
        BlockInsertion(max_blocks)


def test_a_stack_whose_skips_are_in_its_owner_s_loop_grows():
    module = Foreign(Looping(branch, lambda net, at, x: x + net.blocks[at](x)))
    quiet_trainer(BlockInsertion(5), max_epochs=2).fit(module, loader())
    assert len(module.net.blocks) == module.net.n_layers == 5


@pytest.mark.parametrize(("max_blocks", "recorded"), [(4, False), (None, True)])
def test_the_losses_of_the_steps_are_recorded_only_for_a_policy_that_reads_them(max_blocks, recorded):
    insertion = BlockInsertion(max_blocks, every_n_steps=3)
    means = Record("on_train_batch_end", lambda *_: insertion.losses.last)
    fit(Foreign(shallow()), insertion, means, max_epochs=2)
    assert any(means.seen) == recorded


def test_exclude_leaves_a_stack():
    module = Foreign(nn.Sequential(shallow()[:1], nn.Tanh(), shallow()))
    quiet_trainer(BlockInsertion(3, exclude="net.0"), max_epochs=2).fit(module, loader())
    assert [len(module.net[at]) for at in (0, 2)] == [1, 4]


@pytest.mark.parametrize("family", DEEP)
def test_a_hugging_face_model_is_deepened_and_stays_whole(family):
    module, data = DEEP[family]()
    quiet_trainer(BlockInsertion(5), max_epochs=1, limit_train_batches=3).fit(module, data)
    assert len(module.model.get_submodule(STACKS[family])) == 5
    assert_whole(family, module.model, data)


@pytest.mark.parametrize("max_blocks", [4, None])
def test_a_run_resumes_exactly_with_its_average_and_its_twin(max_blocks):
    def run(*callbacks, ckpt_path=None):
        torch.manual_seed(0)
        module, insertion = Foreign(shallow(), by_layer), BlockInsertion(max_blocks)
        module.twin = copy.deepcopy(module.net).requires_grad_(False)

        def follow(*_):
            for own, its in zip(module.twin.parameters(), module.net.parameters(), strict=True):
                own.lerp_(its.detach(), 0.1)

        others = Record("on_train_batch_end", follow), WeightAveraging(use_buffers=True)
        fit(module, insertion, *others, *callbacks, ckpt_path=ckpt_path, max_epochs=8)
        assert len(module.twin) == len(module.net) and insertion.history
        return weights(module), insertion.history

    unbroken, history = run(ModelCheckpoint("saved", "{epoch}", save_top_k=-1))
    for epoch in (1, 5):
        resumed, its_history = run(ckpt_path=f"saved/epoch={epoch}.ckpt")
        assert_same(resumed, unbroken)
        assert its_history == history


def test_a_checkpoint_of_a_deeper_model_is_loaded_and_tested():
    module, fresh = Foreign(shallow()), Foreign(shallow())
    fit(module, BlockInsertion(3), ModelCheckpoint("saved", "last"), max_epochs=2)
    assert_same(weights(load_resized(Foreign(shallow()), torch.load("saved/last.ckpt"))), weights(module))
    quiet_trainer(BlockInsertion(3)).test(fresh, loader(), ckpt_path="saved/last.ckpt", verbose=False)
    assert_same(weights(fresh), weights(module))


def test_a_compiled_step_runs_the_new_blocks():
    module, layers = Foreign(shallow()), []

    def backend(graph, _):
        layers.append(sum("linear" in str(each.target) for each in graph.graph.nodes))
        return graph

    torch.compiler.reset()
    quiet_trainer(BlockInsertion(2), max_epochs=2).fit(torch.compile(module, backend=backend), loader())
    torch.compiler.reset()
    assert layers == [3, 5]


def test_an_undo_takes_the_blocks_back():
    module = Foreign(shallow(), lambda module: torch.optim.SGD(module.parameters(), 0.0))
    before, insertion = weights(module), BlockInsertion(growth_policy=Script({1: "remember grow", 2: "undo"}))
    fit(module, insertion, max_epochs=3)
    assert sizes(insertion) == [(1, 2), (2, 1)]
    assert_same(weights(module), before)


def test_a_model_that_does_not_learn_ends_as_small_as_it_began():
    module = Foreign(shallow(), lambda module: torch.optim.SGD(module.parameters(), 0.0))
    with torch.no_grad():
        for each in module.net[0].parameters():
            each.zero_()
    depths = fit(module, BlockInsertion(8, growth_policy=ForecastPolicy()), data=loader(80), max_epochs=30)
    assert max(depths) == 2 and depths.count(1) > 0.8 * len(depths) and depths[-1] == 1


def test_units_leave_room_for_the_blocks_to_come():
    module = Foreign(shallow())
    fit(module, BlockInsertion(4), UnitInsertion(max_params=1500))
    assert depth(module) == 4 and 0.95 * 1500 <= count(module) <= 1500


def test_pruning_takes_its_share_of_the_deepened_model():
    module = Foreign(shallow())
    depths = fit(module, BlockInsertion(4), Pruning(amount=0.5))
    assert depths[len(depths) // 2] == depths[-1] == 4
    assert 0.45 <= count(module) / count(shallow(4)) <= 0.5


class Shallow(Foreign):
    def __init__(self):
        super().__init__(shallow())

    def train_dataloader(self):
        return loader()

    val_dataloader = test_dataloader = train_dataloader


def test_the_command_deepens_a_module_of_someone_else():
    options = "--trainer.max_epochs 3 --trainer.callbacks BlockInsertion --trainer.callbacks.max_blocks 3"
    assert main(f"fit --model {__name__}.Shallow {options}".split()) == 0
    assert depth(load_resized(Shallow(), torch.load(next(Path().rglob("last.ckpt"))))) == 3
