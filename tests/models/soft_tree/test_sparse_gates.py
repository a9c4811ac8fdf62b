import re
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from sklearn.tree import DecisionTreeClassifier

from tests.helpers import assert_same_weights, quiet_trainer
from tests.inspection.reader import follow
from tests.inspection.tables import COLOUR, INCOME, messy_table, new_rows
from zoo import GALNetwork, SoftDecisionTree
from zoo.callbacks import Pruning, TreeDeepening
from zoo.checkpoints import load_model
from zoo.cli import main
from zoo.datamodules import ArrayDataModule, DigitsDataModule, TableDataModule, WineDataModule
from zoo.estimators import SoftTreeClassifier
from zoo.inspection import rules
from zoo.models.scoring.metrics import score


class Widths(Callback):
    def __init__(self):
        self.root = []

    def on_train_batch_end(self, trainer, model, *_):
        if model.n_leaves >= max(
            each["size"] for each in [{"size": 0}, *model.curve]
        ):  # a cut may take the root
            self.root.append(frozenset(model.gate_weight[0].nonzero()[:, 0].tolist()))


def fit(data, max_features, *others, max_epochs=150, model=None, growth="gain", **options):
    torch.manual_seed(0)
    model = model or SoftDecisionTree()
    callbacks = TreeDeepening(growth, max_leaves=16), Pruning(max_features=max_features), *others
    quiet_trainer(*callbacks, max_epochs=max_epochs, **options).fit(model, data)
    return model


@cache
def messy(target):
    return TableDataModule(
        messy_table(600).drop(columns={"status": "amount", "amount": "status"}[target]), target
    )


def test_the_readable_tree_beats_cart_as_printed():
    data = DigitsDataModule()
    model = fit(data, 3)
    (rows, labels), tree = data.raw("test"), model.to_hard_tree()
    cart = DecisionTreeClassifier(max_leaf_nodes=tree.n_leaves, random_state=0).fit(*data.raw("train"))
    assert (model.widest_gate, tree.n_leaves <= 16) == (3, True)
    assert np.mean(np.array(follow(rules(tree), rows), int) == labels) > cart.score(rows, labels) + 0.02


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_features_leave_gradually_and_never_come_back(optimizer):
    widths = Widths()
    model = fit(WineDataModule(), 2, widths, model=SoftDecisionTree(optimizer=optimizer))
    stages = [*dict.fromkeys(widths.root)]
    assert (len(stages[0]), len(stages[-1]), model.widest_gate) == (13, 2, 2)
    assert len(stages) >= 3
    assert widths.root == sorted(widths.root, key=stages.index)
    assert all(later < earlier for earlier, later in pairwise(stages))
    assert model.n_leaves > 2


@pytest.mark.parametrize("target", ["status", "amount"])
def test_one_column_a_gate_is_an_ordinary_tree(target):
    model = fit(messy(target), 1)
    tree, (rows, truth) = model.to_hard_tree(), messy(target).raw("test")
    text = rules(tree)
    questions = re.findall(r"if (.*):", text)
    assert not any(" * " in each or "slog" in each for each in questions)
    assert any(each.startswith(f"{COLOUR!r} in {{") for each in questions), "a category column counts once"
    assert any(re.match(rf"{re.escape(repr(INCOME))} <= \d+0 ", each) for each in questions), "a round number"
    read = str if target == "status" else float
    assert [*map(read, follow(text, new_rows()))] == tree.predict(new_rows()).tolist()
    assert score(tree.schema.target, truth, tree.predict(rows)) > 0.65


@pytest.mark.parametrize(
    "limit", [{"max_epochs": 1}, {"max_epochs": 3}, {"max_epochs": 9}, {"max_steps": 40}]
)
def test_a_short_run_still_keeps_the_limit(limit):
    saver = ModelCheckpoint(".", "last")
    model = fit(WineDataModule(), 2, saver, enable_checkpointing=True, **limit)
    assert model.widest_gate == load_model(saver.best_model_path).widest_gate == 2
    assert limit.get("max_epochs", 1) == 1 or model.n_leaves > 2


@pytest.mark.parametrize(
    "options",
    [
        "--trainer.max_epochs 2",
        "--trainer.callbacks+ EarlyStopping --trainer.callbacks.monitor val_loss --trainer.callbacks.patience 0",
    ],
)
def test_the_checkpoint_handed_over_keeps_the_limit(options):
    assert main(f"fit --config readable_tree --data WineDataModule {options}".split()) == 0
    assert load_model("runs/version_0/best.ckpt").widest_gate == 3


def test_blank_gates_learn_and_an_undo_keeps_the_limit():
    model = fit(WineDataModule(), 2, growth="validation", max_epochs=30)
    assert model.n_leaves > 2
    assert model.gate_weight.count_nonzero(1).tolist() == [2] * (model.n_leaves - 1)


def test_averaged_weights_keep_the_limit():
    assert fit(WineDataModule(), 2, EMAWeightAveraging(decay=0.9)).widest_gate == 2


def test_resuming_between_two_steps_changes_nothing():
    saver = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    whole = fit(WineDataModule(), 2, saver, enable_checkpointing=True)
    for epoch in (0, 1, 3):
        resumed = SoftDecisionTree()
        trainer = quiet_trainer(TreeDeepening(max_leaves=16), Pruning(max_features=2), max_epochs=150)
        trainer.fit(resumed, WineDataModule(), ckpt_path=f"epoch={epoch}.ckpt")
        assert_same_weights(whole, resumed)


def test_zeros_outlast_a_reload_and_more_training_without_pruning():
    model = fit(WineDataModule(), 2)
    model.trainer.save_checkpoint("sparse.ckpt")
    again = load_model("sparse.ckpt").train()
    assert rules(again.to_hard_tree()) == rules(model.to_hard_tree())
    quiet_trainer().fit(again, WineDataModule())
    assert torch.equal(again.gate_weight != 0, model.gate_weight != 0)
    assert not torch.equal(again.gate_weight, model.gate_weight)


def test_the_columns_that_matter_are_found_among_hundreds():
    rows = np.random.default_rng(0).normal(size=(1500, 300))
    model = fit(ArrayDataModule(rows, rows[:, 7] - rows[:, 200] > 0), 2, max_epochs=4)
    assert model.gate_weight[0].nonzero()[:, 0].tolist() == [7, 200]


def test_the_estimator_takes_the_limit():
    estimator = SoftTreeClassifier(max_features=1, random_state=0).fit(*WineDataModule().raw())
    assert estimator.module_.widest_gate == 1


def test_a_limit_that_cannot_apply_is_refused():
    with pytest.raises(ValueError, match="max_features must be at least 1, not 0"):
        Pruning(max_features=0)
    with pytest.raises(ValueError, match="neither policy nor layers"):
        Pruning(("a", "b"), max_features=2)
    with pytest.raises(ValueError, match="not a GALNetwork"):
        quiet_trainer(Pruning(max_features=2)).fit(GALNetwork(), WineDataModule())
