"""`zoo compare`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import LightningDataModule
from sklearn.datasets import load_iris
from torch.utils.data import DataLoader, TensorDataset

from zoo.cli.comparing.comparison import Comparison
from zoo.datamodules import Encoder, WineDataModule
from zoo.estimators import GALClassifier
from zoo.evaluation import cross_validate, repeated_folds, t_test_of_scores

DUMMY, LINEAR = "sklearn.dummy.DummyClassifier", "sklearn.linear_model.LogisticRegression"
LOANS = "--data.path loans.csv --data.ignore leak"


class Theirs(LightningDataModule):
    def __init__(self, labelled: bool = True):
        super().__init__()
        self.tensors = [*map(torch.from_numpy, load_iris(return_X_y=True))][: 1 + labelled]

    def train_dataloader(self):
        return DataLoader(TensorDataset(*self.tensors), 16)


@pytest.fixture
def compare(zoo):
    """Runs the verb on three folds; returns what it printed, and the saved models by name."""

    def run(line):
        short = "--seeds 0 --folds 3 --trainer.max_epochs 3 --trainer.accelerator cpu"
        result = zoo.run(f"compare {line} {short} --output out.json")
        assert result.code == 0, result.err
        assert result.err.endswith("fits\n")
        return result.out, {each["name"]: each for each in json.loads(Path("out.json").read_text())["models"]}

    return run


@pytest.fixture(autouse=True)
def loans(isolated):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"income": rng.normal(5e4, 1e4, 240), "region": rng.choice(["north", "south"], 240)})
    frame["limit"] = frame.income + 1e4 * (frame.region == "north")
    frame["status"] = frame["leak"] = np.where(frame.limit + rng.normal(0, 5e3, 240) > 45_000, "paid", "007")
    frame.loc[::40, "income"] = frame.loc[:2, "status"] = None
    frame.assign(weight=np.where(frame.status == "007", 1000, 1)).to_csv("weighted.csv", index=False)
    frame.to_csv("loans.csv", index=False)


def scores_of(model, name="score"):
    return [fold[name] for fold in model["folds"]]


def test_a_preset_scores_as_its_estimator_does_and_the_rest_are_tested_against_the_best(compare):
    printed, models = compare(f"{DUMMY} gal zoo.estimators.WeightedKNNClassifier --data WineDataModule")
    X, y = WineDataModule().raw()
    expected = cross_validate({"gal": GALClassifier(max_epochs=3)}, X, y, folds=repeated_folds(y, [0], 3))[
        "gal"
    ]
    assert scores_of(models["gal"]) == expected["score"].tolist()
    best, _, worst = models.values()
    assert (best["p_value"], worst["name"]) == (None, DUMMY)
    assert t_test_of_scores(scores_of(best), scores_of(worst), 3).p_value < worst["p_value"] < 0.05
    assert expected.format() in printed
    assert f"{expected.mean('size'):.1f} units" in printed
    assert "AUROC" not in printed and "Device: cpu" in printed
    assert (worst["size_unit"], " kB" in printed) == ("kB", True)


def test_files_configure_our_models_and_scikit_learns(compare):
    Path("wide.yaml").write_text(
        "model: {class_path: zoo.GALNetwork, init_args: {initial_hidden: 7}}\n"
        "optimizer: {class_path: torch.optim.Adam, init_args: {lr: 0.05}}\n"
        "lr_scheduler: {class_path: ReduceLROnPlateau, init_args: {monitor: train_loss}}\n"
        "trainer: {callbacks: [{class_path: ModelCheckpoint}]}\n"
    )
    Path("stump.yaml").write_text(
        "class_path: sklearn.tree.DecisionTreeClassifier\ninit_args: {max_depth: 1}\n"
    )
    _, models = compare("wide.yaml stump.yaml --data IrisDataModule")
    assert scores_of(models["wide.yaml"], "size") == [7] * 3
    assert models["wide.yaml"]["mean"] > 0.9
    assert models["stump.yaml"]["mean"] == pytest.approx(2 / 3, abs=0.02)
    assert not list(Path().rglob("*.ckpt"))


def test_a_users_table_is_preprocessed_inside_each_fold_as_the_options_say(compare, monkeypatch):
    fitted_on, fit = [], Encoder.fit
    monkeypatch.setattr(Encoder, "fit", lambda rows, **how: fitted_on.append(len(rows)) or fit(rows, **how))
    printed, models = compare(f"soft_tree {LINEAR} {LOANS} --data.target status")
    assert "237 rows, target 'status' (2 classes)" in printed
    assert fitted_on[1:] == [158] * 6
    assert all(0.8 < each["mean"] < 0.97 for each in models.values())
    assert f"{np.mean(scores_of(models[LINEAR], 'auroc')):.3f}" in printed


@pytest.mark.parametrize(("name", "value"), [("derive_features", False), ("season", "year")])
def test_the_options_for_features_reach_presets_and_our_estimators_alike(name, value):
    days = pd.date_range("2024-01-01", periods=60)
    pd.DataFrame({"day": days, "sold": np.arange(60) % 7 + 0.5}).to_csv("sales.csv", index=False)
    options = f"--data.path sales.csv --data.target sold --data.{name} {str(value).lower()}"
    models = Comparison(["gal", "zoo.estimators.GALRegressor"], options.split()).models
    assert [getattr(each, name) for each in models.values()] == [value, value]


def test_a_rare_class_is_ranked_by_auroc_where_no_model_ever_predicts_it(compare):
    rare = np.arange(600) % 20 == 0
    x = np.random.default_rng(0).normal(size=600) + 1.5 * rare
    pd.DataFrame({"x": x, "y": np.where(rare, "yes", "no")}).to_csv("rare.csv", index=False)
    Path("timid.yaml").write_text(f"class_path: {LINEAR}\ninit_args: {{C: 0.001}}")
    printed, models = compare(f"{DUMMY} timid.yaml --data.path rare.csv --data.target y")
    assert models[DUMMY]["mean"] == models["timid.yaml"]["mean"]
    assert [*models] == ["timid.yaml", DUMMY] and models[DUMMY]["p_value"] < 0.05
    assert "ranked by AUROC" in printed


def test_copies_of_a_row_do_not_flatter_even_with_an_id_or_an_ignored_column_of_their_own(compare):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(150, 3)), columns=[*"abc"]).assign(y=rng.choice(["p", "q"], 150))
    copies = pd.concat([rows] * 4).assign(id=[f"R{n:04d}" for n in range(600)], noise=rng.random(600))
    copies.to_csv("copies.csv", index=False)
    printed, models = compare("knn --data.path copies.csv --data.target y --data.ignore noise")
    assert models["knn"]["mean"] < 0.65 and printed.count("Left out: ") == 1


def test_fewer_groups_than_folds_are_a_fold_each(compare):
    pd.read_csv("loans.csv").assign(bank=["A", "B"] * 120).to_csv("loans.csv", index=False)
    printed, models = compare(f"{DUMMY} {LINEAR} {LOANS} --data.target status --data.group bank")
    best, other = models.values()
    expected = t_test_of_scores(scores_of(best, "auroc"), scores_of(other, "auroc"), n_folds=2, step=1 / 119)
    assert "2 folds" in printed and other["p_value"] == pytest.approx(expected.p_value)


def test_regression(compare):
    printed, models = compare(f"gal sklearn.linear_model.Ridge {LOANS} --data.target limit")
    assert "R²" in printed
    assert "RMSE" in printed
    assert all(
        each["mean"] > 0.9 and 100 < np.mean(scores_of(each, "rmse")) < 4000 for each in models.values()
    )


def test_class_weights_and_row_weights_reach_every_model(compare):
    _, models = compare(f"gal {LINEAR} {LOANS} --data.target status --data.class_weight '{{paid: 1e-5}}'")
    assert all(each["mean"] < 0.5 for each in models.values())
    _, models = compare(f"{DUMMY} --data.path weighted.csv --data.target status --data.weight weight")
    assert models[DUMMY]["mean"] > 0.99


def test_anyones_datamodule_and_a_markdown_file(zoo):
    assert zoo.run(f"compare {LINEAR} --data {__name__}.Theirs --output out.md").code == 0
    saved = Path("out.md").read_text(encoding="utf-8")
    assert "150 rows" in saved
    assert "15 folds" in saved
    assert f"| {LINEAR} | 0.9" in saved


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gall --data IrisDataModule", "soft_tree"),
        ("--data IrisDataModule gal", "models first"),
        ("gal gal --data IrisDataModule", "each model once"),
        ("sklearn.svm.Nope --data IrisDataModule", "'sklearn.svm.Nope'"),
        ("pathlib.Path --data IrisDataModule", "not a subclass of BaseEstimator"),
        ("broken.yaml --data IrisDataModule", "not YAML"),
        ("gal", "No data"),
        ("iris.yaml wine.yaml", "different data"),
        ("gal --data IrisDataModule --data.fold 1", "--data.fold would have no effect"),
        ("gal --data IrisDataModule --output out.txt", ".md or a .json"),
        ("sklearn.svm.SVR --data IrisDataModule", "The task is classification"),
        (f"{DUMMY} --data IrisDataModule --data.class_weight balanced", "takes no class_weight"),
        (f"{DUMMY} --data {__name__}.Theirs --data.labelled false", "batches of (x, y)"),
    ],
)
def test_bad_input_gets_one_line(zoo, line, message):
    Path("broken.yaml").write_text("model: [")
    for name in ("Iris", "Wine"):
        Path(f"{name.lower()}.yaml").write_text(f"model: zoo.GALNetwork\ndata: {name}DataModule\n")
    assert message in zoo.error(f"compare {line}")


def test_a_metric_ranks_the_models_beside_the_base_rate(compare, zoo):
    for metric in ("log_loss", "average_precision"):
        out, models = compare(f"{DUMMY} {LINEAR} {LOANS} --data.target status --metric {metric}")
        assert [*models] == [LINEAR, DUMMY]
        of_dummy = np.mean(scores_of(models[DUMMY], metric))
        assert f"{metric.replace('_', ' ')} {of_dummy:.3f}." in out.partition("The base rate alone")[2]
    assert of_dummy == pytest.approx((pd.read_csv("loans.csv").status.dropna() == "007").mean(), abs=0.01)
    assert "'auroc'" in zoo.error(f"compare {LINEAR} {LOANS} --data.target status --metric rmse")
    assert "no probabilities" in zoo.error(
        f"compare sklearn.svm.SVC {LOANS} --data.target status --metric log_loss"
    )
