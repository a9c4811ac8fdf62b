import resource
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from tests.cli.saved import FOLDER, new_rows, training_rows
from tests.estimators.sizes import small
from tests.helpers import quiet_trainer
from zoo import GALNetwork, SoftDecisionTree, estimators
from zoo.callbacks import GainPolicy, Pruning, TreeDeepening
from zoo.cli import main
from zoo.datamodules import ArrayDataModule
from zoo.estimators import GALClassifier, load
from zoo.inspection import export

ROWS = training_rows()
X = ROWS[["size", "colour", "day"]]


@pytest.mark.parametrize(
    "name", [each for each in estimators.__all__ if each.endswith(("Classifier", "Regressor"))]
)
def test_an_estimator_comes_back_as_it_was_saved(name):
    kind = getattr(estimators, name)
    fitted = kind(max_epochs=np.int64(2), random_state=3, encoder_options={"ignore": ["day"]}, **small(kind))
    fitted.fit(X, ROWS.amount if name.endswith("Regressor") else ROWS.grade).save("model.ckpt")
    loaded = load("model.ckpt")
    assert type(loaded) is type(fitted) and loaded.get_params() == fitted.get_params()
    assert loaded.history_ == fitted.history_ and [*loaded.feature_names_in_] == [*X]
    np.testing.assert_array_equal(loaded.predict(X), fitted.predict(X))


def test_the_command_reads_what_an_estimator_saves():
    fitted = GALClassifier(growth_policy=GainPolicy(), max_epochs=3, random_state=0).fit(X, ROWS.grade)
    fitted.save("model.ckpt")
    ROWS.to_csv("rows.csv", index=False)
    for line in ("predict --data.path rows.csv --output out.csv", "test --data.path rows.csv", "show"):
        assert main([*line.split(), "--ckpt_path", "model.ckpt"]) == 0
    assert pd.read_csv("out.csv").prediction.tolist() == fitted.predict(X).tolist()


def test_a_checkpoint_of_the_first_release_opens_as_an_estimator():
    loaded = load(FOLDER / "0.1.0" / "soft_forest.ckpt")
    assert loaded.n_trees == 3
    assert (
        loaded.predict(new_rows()).tolist()
        == pd.read_csv(FOLDER / "0.1.0" / "soft_forest.csv").prediction.tolist()
    )


def changed_parameters(estimator):
    defaults = type(estimator)().get_params()
    return {name: value for name, value in clone(estimator).get_params().items() if value != defaults[name]}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("0.1.0/readable_tree", {"max_features": 3, "max_leaves": 16, "optimizer": "adam"}),
        ("0.2.0/readable_tree", {"max_features": 3, "max_leaves": 16}),
        ("0.2.0/soft_tree", {}),
        ("0.2.0/soft_forest", {"n_trees": 3}),
        ("0.2.0/hme", {}),
        ("0.2.0/knn", {}),
        ("0.2.0/omnivariate", {"kinds": ["univariate", "linear", "nonlinear"]}),
        ("0.2.0/gal_ensemble", {"n_members": 2}),
        ("0.2.0/gal_threshold", {"threshold": 0.02}),
        ("0.2.0/tree_quantile", {"loss": "quantile", "quantile": 0.9, "intervals": True}),
    ],
)
def test_a_stored_run_comes_back_with_its_options(name, expected):
    assert changed_parameters(load(FOLDER / f"{name}.ckpt")) == expected | {"random_state": 0}


def test_a_runs_model_callbacks_data_and_threshold_all_come_back():
    ROWS.assign(grade=ROWS.grade.replace("mid", "low"), code=ROWS.index % 3).to_csv("rows.csv", index=False)
    line = (
        "fit --model GALNetwork --model.lr 0.02 --seed_everything 7 --trainer.max_epochs 2 --threshold f1 "
        "--trainer.callbacks+=UnitInsertion --UnitInsertion.max_hidden 5 --UnitInsertion.price 3 "
        "--UnitInsertion.growth_policy zoo.callbacks.GainPolicy --data.path rows.csv --data.target grade "
        "--data.ignore 4,DAY --data.categorical last --data.batch_size 50 --data.class_weight balanced "
        "--data.val_fraction 0.25 --data.derive_features false"
    )
    assert main(line.split()) == 0
    changed = changed_parameters(loaded := load("runs/version_0/best.ckpt"))
    assert isinstance(changed.pop("growth_policy"), GainPolicy)
    assert changed == {
        **{"lr": 0.02, "random_state": 7, "max_epochs": 2, "threshold": "f1", "max_hidden": 5, "price": 3},
        **{"prune": False, "batch_size": 50, "class_weight": "balanced", "val_fraction": 0.25},
        "derive_features": False,
        "encoder_options": {"ignore": ["amount", "day"], "categorical": ["code"]},
    }
    table = pd.read_csv("rows.csv")
    again = clone(loaded).fit(table.drop(columns="grade"), table.grade)
    assert again.module_.schema.encoder.types.keys() == {"size", "colour", "code"}


def test_a_trainers_checkpoint_brings_its_callbacks_options():
    trainer = quiet_trainer(TreeDeepening(max_leaves=4, mode="leaf"), Pruning(max_features=1), max_epochs=2)
    trainer.fit(SoftDecisionTree(), ArrayDataModule(X, ROWS.grade, seed=5, batch_size=50))
    trainer.save_checkpoint("tree.ckpt")
    expected = {"max_leaves": 4, "mode": "leaf", "max_features": 1, "random_state": 5, "batch_size": 50}
    assert changed_parameters(load("tree.ckpt")) == expected


def test_a_full_disk_is_an_oserror_and_keeps_the_earlier_file():
    Path("model.ckpt").write_text("the earlier one")
    trainer, tree = quiet_trainer(max_epochs=1), load(FOLDER / "0.2.0" / "soft_tree.ckpt")
    trainer.fit(GALNetwork(initial_hidden=400), ArrayDataModule(X, ROWS.grade))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for size, write in (
        (1000, lambda: export(tree, "tree.py")),
        (1000, partial(tree.save, "model.ckpt")),
        (10_000, partial(load(FOLDER / "0.2.0" / "gal_ensemble.ckpt").save, "model.ckpt")),  # fails midway
        (10_000, partial(trainer.save_checkpoint, "model.ckpt")),
    ):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            with pytest.raises(OSError, match="too large"):
                write()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [(each.name, each.read_text()) for each in Path().iterdir()] == [("model.ckpt", "the earlier one")]
