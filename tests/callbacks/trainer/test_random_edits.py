"""Whatever the sequence of edits, the invariants hold."""

import copy
import tempfile

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from torch import nn

from tests.callbacks.support import Foreign, Invariants, Priced, Record, Script, rows, weights
from tests.helpers import assert_same_weights, quiet_trainer
from zoo import SoftDecisionTree
from zoo.callbacks import Pruning, TreeDeepening, UnitInsertion, load_resized
from zoo.datamodules import ArrayDataModule

EPOCHS = 5
OPTIMIZERS = [
    lambda m: torch.optim.AdamW(m.parameters(), 0.02, fused=True),
    lambda m: torch.optim.Adam(
        [{"params": m.net[3:].parameters()}, {"params": m.net[:3].parameters()}], 0.02
    ),
    lambda m: torch.optim.SGD(m.parameters(), 0.05, momentum=0.9),
    lambda m: torch.optim.RMSprop(m.parameters(), 0.005),
    lambda m: torch.optim.LBFGS(m.parameters(), 0.05, max_iter=2),
]


def scripts(*actions):
    some = st.lists(st.sampled_from(actions), max_size=2).map(" ".join)
    return st.lists(some, min_size=EPOCHS - 1, max_size=EPOCHS - 1).map(
        lambda each: dict(enumerate([f"remember {each[0]}", *each[1:]], start=1))
    )


def two_layers_and_a_tree(optimizers):
    layers = [nn.Linear(5, 2), nn.BatchNorm1d(2), nn.ReLU(), nn.Linear(2, 3), nn.Tanh(), nn.Dropout(0.1)]
    return Foreign(nn.Sequential(*layers, nn.Linear(3, 4), SoftDecisionTree(4, 3)), optimizers)


def part_sizes(module):
    return [module.net[0].out_features, module.net[3].out_features, module.net[7].n_leaves]


@settings(max_examples=8)
@given(
    first=scripts("grow", "prune", "remember", "undo"),
    second=scripts("grow", "grow", "prune", "undo"),
    deepen=scripts("grow", "undo"),
    cut=scripts("prune"),
    optimizers=st.sampled_from(OPTIMIZERS),
    averaged=st.booleans(),
    resume_at=st.integers(1, 2 * EPOCHS - 1),
)
def test_random_sequences_of_edits(first, second, deepen, cut, optimizers, averaged, resume_at):
    def run(*more, ckpt_path=None):
        seed_everything(0, verbose=False)
        module = two_layers_and_a_tree(optimizers)
        resizers = [
            Pruning(policy=Priced(cut)),
            UnitInsertion(("net.0", "net.3"), Script(first), "random"),
            UnitInsertion(("net.3", "net.6"), Script(second), "random"),
            TreeDeepening(Script(deepen)),
        ]
        callbacks = [*resizers, *[WeightAveraging()] * averaged, Invariants(), *more]
        data = ArrayDataModule(*(each.numpy() for each in rows(44)), batch_size=16)
        trainer = quiet_trainer(*callbacks, max_epochs=EPOCHS, enable_checkpointing=True, limit_val_batches=0)
        trainer.fit(module, data, ckpt_path=ckpt_path)
        return module, resizers

    with tempfile.TemporaryDirectory() as folder:

        def saver():
            return ModelCheckpoint(
                folder, "{step}", every_n_train_steps=resume_at, enable_version_counter=False, save_top_k=-1
            )

        seen = Record("on_train_epoch_end", lambda _, m: part_sizes(m))
        module, resizers = run(saver(), seen)
        resumed, resumed_resizers = run(saver(), ckpt_path=f"{folder}/step={resume_at}.ckpt")

    assert_same_weights(resumed, module)
    assert [each.history for each in resumed_resizers] == [each.history for each in resizers]
    assert all(value.isfinite().all() for value in weights(module).values())

    # The histories alone give each part's size in every epoch.
    parts = [resizers[1].history, resizers[2].history, resizers[0].history + resizers[3].history]
    for epoch, actual in enumerate(seen.seen):
        told = [sum(c.size_after - c.size_before for c in history if c.epoch <= epoch) for history in parts]
        assert [start + change for start, change in zip([2, 3, 2], told, strict=True)] == actual

    x = rows()[0]
    rebuilt = load_resized(two_layers_and_a_tree(optimizers), module.state_dict())
    assert torch.equal(rebuilt.eval()(x), copy.deepcopy(module).eval()(x))
