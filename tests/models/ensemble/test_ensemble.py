import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers import assert_same_weights, quiet_trainer
from zoo import GALEnsemble
from zoo.callbacks import Pruning, UnitInsertion
from zoo.datamodules import ArrayDataModule, IrisDataModule
from zoo.estimators import GALEnsembleClassifier, GALEnsembleRegressor, load

SMALL = {"n_members": 4, "random_state": 0}


def table(n_rows, n_columns=4, seed=0):
    return np.random.default_rng(seed).normal(size=(n_rows, n_columns))


def curve(X, seed=0):
    return np.sin(3 * X[:, 0]) + X[:, 1] * X[:, 2] + np.random.default_rng(seed).normal(0, 0.2, len(X))


@pytest.fixture(scope="module")
def regressor():
    X = table(600)
    return GALEnsembleRegressor(max_hidden=112, **SMALL).fit(X, curve(X))


def test_it_grows_while_rounds_gain_and_then_stops_by_itself(regressor):
    losses = [record["cv_loss"] for record in regressor.module_.curve if "cv_loss" in record]
    assert [change.action for change in regressor.history_].count("grow") >= 2
    assert losses[-1] < losses[0] / 2
    assert regressor.size_ <= 112
    assert len(regressor.module_.curve) < 10


def test_the_cross_validated_score_is_near_that_of_new_rows(regressor):
    X = table(2000, seed=1)
    score = regressor.score(X, curve(X, seed=1))
    assert score > 0.8
    assert regressor.cv_scores_["r2"] == pytest.approx(score, abs=0.08)


def test_a_saved_estimator_predicts_and_scores_as_before(regressor, tmp_path):
    regressor.save(tmp_path / "model.ckpt")
    loaded = load(tmp_path / "model.ckpt")
    np.testing.assert_array_equal(loaded.predict(table(50)), regressor.predict(table(50)))
    assert loaded.cv_scores_ == regressor.cv_scores_


@pytest.mark.parametrize("copies", [1, 4])
def test_random_labels_grow_nothing_and_predict_the_base_rate(copies):
    X, y = table(400, 10), np.random.default_rng(1).random(400) < 0.3
    model = GALEnsembleClassifier(**SMALL).fit(X.repeat(copies, 0), y.repeat(copies))
    assert "grow" not in [change.action for change in model.history_]
    assert model.cv_scores_["auroc"] < 0.6
    assert np.abs(model.predict_proba(table(500, 10, seed=2))[:, 1] - y.mean()).mean() < 0.04


def test_groups_share_a_fold_so_knowing_a_group_is_no_gain():
    patient = np.arange(600) // 6
    X = (
        pd.DataFrame(table(100)[patient] + table(600, seed=1) / 100)
        .assign(patient=patient)
        .rename(columns=str)
    )
    y = table(100, 1, seed=2)[patient, 0]
    model = GALEnsemble(n_members=4)
    quiet_trainer().fit(model, ArrayDataModule(X, y, group="patient"))
    assert model.cv_scores["r2"] < 0.15


def test_a_pattern_that_no_single_column_shows_is_found():
    X, new = table(800, 5), table(500, 5, seed=1)
    model = GALEnsembleClassifier(max_hidden=64, **SMALL).fit(X, X[:, :3].prod(1) > 0)
    assert model.score(new, new[:, :3].prod(1) > 0) > 0.85


def test_a_small_difference_between_correlated_columns_is_found():
    size, *shapes = table(900, 5).T
    X, y = size[:, None] + 0.03 * np.stack(shapes, 1), shapes[0] - shapes[1] > 0
    assert GALEnsembleClassifier(**SMALL).fit(X[:400], y[:400]).score(X[400:], y[400:]) > 0.9


def test_the_plan_for_a_gpu_has_larger_batches_and_more_members_and_is_as_accurate():
    X, noise = table(6000, 3), table(6000, 1, seed=1)[:, 0]
    y = np.abs(X[:, 0]) + X[:, 1] * X[:, 2] + noise
    cpu, gpu = (
        GALEnsembleRegressor(plan_for=each, max_epochs=2, random_state=0).fit(X[:2000], y[:2000])
        for each in ("cpu", "gpu")
    )
    assert gpu.module_.n_members > cpu.module_.n_members
    assert gpu.module_.plan(2000).batch_size > 2 * cpu.module_.plan(2000).batch_size
    cpu_error, gpu_error = (np.std(each.predict(X[2000:]) - y[2000:]) for each in (cpu, gpu))
    assert gpu_error < 1.01 * cpu_error < 1.1


def test_a_table_of_few_distinct_rows_is_learnt():
    X = pd.DataFrame({"colour": [*"abcde"] * 40})
    y = X["colour"].isin(["b", "d"])
    assert GALEnsembleClassifier(max_epochs=2, **SMALL).fit(X, y).cv_scores_["accuracy"] == 1


def test_rows_count_by_their_weights():
    X, trusted = table(600, 2), np.arange(600) % 3 == 0
    y = np.where(trusted, X[:, 0], -X[:, 0])
    model = GALEnsembleRegressor(max_epochs=2, **SMALL).fit(X, y, sample_weight=np.where(trusted, 1, 0.001))
    assert model.score(X, X[:, 0]) > 0.9


def test_balanced_class_weights_move_the_base_rate():
    X, y = table(300, 2), np.arange(300) % 10 == 0
    model = GALEnsembleClassifier(class_weight="balanced", max_epochs=1, **SMALL).fit(X, y)
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(0.5, abs=0.1)


def test_pruning_drops_the_inputs_of_columns_that_tell_nothing():
    X = table(400, 12)
    options = {"grow": False, **SMALL}
    whole, pruned = (
        GALEnsembleClassifier(prune=each, **options).fit(X, X[:, 0] > 0) for each in (False, True)
    )
    weights = [sum(each.numel() for each in model.module_.parameters()) for model in (whole, pruned)]
    assert weights[1] < 0.6 * weights[0]
    assert (pruned.predict(X) == whole.predict(X)).mean() > 0.98


def test_pruning_drops_the_parts_that_have_no_share_in_the_blend(regressor):
    grown = [change.size_after for change in regressor.history_ if change.action == "grow"]
    assert regressor.size_ < grown[-1] and regressor.module_.blend.all()


def test_a_batch_size_of_the_users_makes_rounds_of_several_epochs():
    X = table(400)
    model = GALEnsembleRegressor(batch_size=100, max_hidden=48, **SMALL).fit(X, curve(X))
    assert model.history_[0].epoch > 1
    assert model.cv_scores_["r2"] > 0.6


def fit_iris(*callbacks, ckpt_path=None, **options):
    seed_everything(0, verbose=False)
    model = GALEnsemble(n_members=3, n_layers=3, initial_hidden=8)
    trainer = quiet_trainer(UnitInsertion(), Pruning(), *callbacks, **{"max_epochs": 20} | options)
    trainer.fit(model, IrisDataModule(), ckpt_path=ckpt_path)
    return model


def test_a_resumed_run_ends_with_the_same_weights(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1, save_last=False)
    whole = fit_iris(saver, enable_checkpointing=True, limit_train_batches=4)
    first_round = (
        next(record["epoch"] for record in whole.curve if "cv_loss" in record and record["epoch"]) + 1
    )
    last = len([*tmp_path.iterdir()])
    for step in (4 * first_round, 4 * first_round + 1, last - 1):
        resumed = fit_iris(ckpt_path=tmp_path / f"step={step}.ckpt", limit_train_batches=4)
        assert_same_weights(resumed, whole)
        assert resumed.cv_scores == whole.cv_scores


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_it_learns_in_other_precisions(precision):
    assert fit_iris(precision=precision, max_epochs=2).cv_scores["accuracy"] > 0.8


def test_a_run_that_is_cut_short_is_scored_as_it_ends():
    scores = [fit_iris(max_steps=steps, limit_val_batches=0).cv_scores["loss"] for steps in (2, 30)]
    assert scores[1] < scores[0]


def test_without_callbacks_it_stops_by_itself():
    model = GALEnsemble(n_members=2)
    quiet_trainer(max_epochs=50).fit(model, IrisDataModule())
    assert len(model.curve) < 10
    assert model.cv_scores["accuracy"] > 0.8


def test_a_second_fit_forgets_the_first():
    X, y = table(200, 10), np.arange(200) % 2
    model = GALEnsemble(n_members=2, regularization=0)
    for seed in range(2):
        quiet_trainer(max_epochs=1).fit(
            model, ArrayDataModule(X, y, seed=seed, test_fraction=0, val_fraction=0)
        )
    assert model.cv_scores["auroc"] < 0.65


def test_a_plain_loader_is_refused_with_what_to_use():
    loader = DataLoader(TensorDataset(torch.randn(20, 3), torch.arange(20) % 2))
    with pytest.raises(ValueError, match="ArrayDataModule"):
        quiet_trainer().fit(GALEnsemble(3, 2), loader)


@pytest.mark.parametrize("option", [{"n_members": 1}, {"n_layers": 1}, {"initial_hidden": 0}])
def test_too_small_a_shape_is_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        GALEnsemble(**option)


def test_a_large_table_gets_fewer_members_which_judge_only_the_rows_that_they_left_out(monkeypatch):
    monkeypatch.setattr("zoo.models.ensemble.ensemble._MEMBER_ROWS", 1200)
    rng = np.random.default_rng(0)
    data = ArrayDataModule(rng.normal(size=(400, 30)), rng.normal(size=400), val_fraction=0, test_fraction=0)
    quiet_trainer(UnitInsertion(), max_epochs=4).fit(model := GALEnsemble(regularization=0), data)
    positions, _ = model.out_of_fold_outputs(data)
    assert model.n_members == 3 and len(positions) == 150
    assert {*data.train_folds(8)[positions]} == {0, 1, 2}
    assert model.cv_scores["r2"] < 0.03
