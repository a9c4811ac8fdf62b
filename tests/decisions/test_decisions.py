"""The floor at zero, thresholds and intervals, from the Trainer to the exports."""

import json
import runpy
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from sklearn.metrics import average_precision_score, f1_score, precision_score, r2_score, recall_score

from tests.helpers import quiet_trainer
from zoo import GALNetwork
from zoo.datamodules import ArrayDataModule, Intervals, Target
from zoo.decisions import choose_threshold, fit_intervals
from zoo.decisions.intervals import calibrated
from zoo.estimators import (
    GALClassifier,
    GALEnsembleClassifier,
    GALEnsembleRegressor,
    GALRegressor,
    SoftTreeClassifier,
    SoftTreeRegressor,
    load,
)
from zoo.fitting import fit_quietly
from zoo.inspection import export
from zoo.models.objectives.task import Task
from zoo.models.scoring.scoreboard import Scoreboard

QUICK = {"max_epochs": 3, "random_state": 0}
UNIT_WIDTH = Intervals([0.0], [[0.0, 0.0]] * 2, [], 0)


def rare(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 2))
    return X, np.where(rng.random(n_rows) < 1 / (1 + np.exp(3.5 - 1.5 * X[:, 0])), "fraud", "ok")


def skewed(n_rows, seed=0):
    """Never negative, with noise that is one-sided and grows with the second column."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (n_rows, 2))
    return X, (5 * X[:, 0] + 2).clip(0) + rng.exponential(np.exp(X[:, 1]) / 2)


def covered(ends, y):
    return (ends[:, 0] <= y) & (y <= ends[:, 1])


def fitted_module(X, y):
    model, data = GALNetwork(initial_hidden=4), ArrayDataModule(X, y, val_fraction=0.4)
    fit_quietly(model, data, seed=0, max_epochs=4)
    return model, data


@pytest.fixture(scope="module")
def classifier():
    return fitted_module(*rare(2000))


def exported_answers(model, X, folder):
    for name in ("a.onnx", "a.py", "a.json"):
        export(model, folder / name)
    predict = runpy.run_path(folder / "a.py")["predict"]
    of_graph = onnxruntime.InferenceSession(folder / "a.onnx").run(None, {"rows": X})[-1]
    return of_graph, [predict(row) for row in X], json.loads((folder / "a.json").read_text())


def leaves_of(node):
    return leaves_of(node["then"]) + leaves_of(node["else"]) if "if" in node else [node]


def test_a_target_that_is_never_negative_is_never_predicted_so(tmp_path):
    X, y = skewed(300)
    estimator = SoftTreeRegressor(**QUICK).fit(X, y)
    model = estimator.module_
    model.schema = replace(model.schema, target=replace(model.schema.target, mean=-1.0))
    unbounded = model.outputs_for_raw(X, model.schema.encoder)[:, 0].numpy() * model.schema.target.scale - 1
    assert unbounded.min() < 0 < unbounded.max()
    of_graph, of_function, document = exported_answers(model, X, tmp_path)
    for predicted in (estimator.predict(X), model.predict(X), of_graph):
        assert predicted == pytest.approx(unbounded.clip(0), abs=1e-4)
    assert min(of_function) == model.to_hard_tree().predict(X).min() == 0
    assert min(leaf["predict"] for leaf in leaves_of(document["tree"])) == 0


def test_one_negative_row_lifts_the_floor_and_scores_are_of_what_is_predicted():
    assert Target.of_numbers("y", np.array([-1, 5])).decode(torch.tensor([-9.0])) == pytest.approx(-25)
    y, outputs = np.array([0.0, 1, 2, 9]), torch.tensor([[-3.0], [-0.5], [0], [1]])
    target = Target.of_numbers("y", y)
    board = Scoreboard(Task.of(1), target)
    board.update(outputs, target.encode(y), None)
    assert float(board.compute()["r2"]) == pytest.approx(r2_score(y, target.predict(outputs)), abs=1e-5)


def cost(y, predicted):
    return -np.where(y == "fraud", 20, 1)[y != predicted].sum()


@pytest.mark.parametrize(
    ("options", "merit"),
    [
        ({"threshold": "f1"}, lambda y, p: f1_score(y, p, pos_label="fraud")),
        ({"costs": {"fraud": 20}}, cost),
        (
            {"threshold": "recall=0.8"},
            lambda y, p: (
                (recall_score(y, p, pos_label="fraud") >= 0.8) * precision_score(y, p, pos_label="fraud")
            ),
        ),
    ],
)
def test_no_other_threshold_does_better_on_the_validation_rows(classifier, options, merit):
    model, data = classifier
    threshold, (X, y) = choose_threshold(model, data, **options), data.raw("val")
    risk = model.predict_proba(X)[:, 0]
    assert (model.predict(X) == "fraud").tolist() == (risk >= threshold).tolist()
    others = np.quantile(risk, np.linspace(0, 0.99, 20))
    assert merit(y, model.predict(X)) >= max(merit(y, np.where(risk >= t, "fraud", "ok")) for t in others)


def test_test_scores_follow_the_threshold_and_name_the_rare_class(classifier):
    model, data = classifier
    choose_threshold(model, data, 0.1)
    (scores,), (X, y) = quiet_trainer().test(model, data, verbose=False), data.raw("test")
    risk, predicted = model.predict_proba(X)[:, 0], model.predict(X)
    bins = np.minimum(risk * 15, 14).astype(int)
    expected = {
        "accuracy": np.mean(predicted == y),
        "recall": recall_score(y, predicted, pos_label="fraud"),
        "precision": precision_score(y, predicted, pos_label="fraud"),
        "average_precision": average_precision_score(y == "fraud", risk),
        "base_rate": np.mean(y == "fraud"),
        "calibration_error": np.abs(np.bincount(bins, risk - (y == "fraud"))).sum() / len(y),
    }
    assert {name: scores[f"test_{name}"] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_a_threshold_is_kept_in_the_checkpoint_and_in_every_export(tmp_path):
    X, y = rare(600)
    SoftTreeClassifier(threshold=0.08, **QUICK).fit(X, y).save(tmp_path / "a.ckpt")
    model = load(tmp_path / "a.ckpt")
    assert (model.threshold_, model.positive_) == (0.08, "fraud")
    flagged = np.where(model.predict_proba(X)[:, 0] >= 0.08, "fraud", "ok").tolist()
    of_graph, of_function, document = exported_answers(model, X, tmp_path)
    assert model.predict(X).tolist() == of_graph.tolist() == flagged
    tree = model.module_.to_hard_tree()
    assert of_function == np.where(tree.predict_proba(X)[:, 0] >= 0.08, "fraud", "ok").tolist()
    assert of_function == tree.predict(X).tolist() and "fraud" in of_function
    assert (document["positive"], document["threshold"]) == ("fraud", 0.08)
    for leaf in leaves_of(document["tree"]):
        assert (leaf["predict"] == "fraud") == (leaf["probabilities"][0] >= 0.08)


def test_the_ensemble_decides_out_of_fold_and_so_trains_on_every_row():
    (X, y), (new_X, new_y) = rare(1500), rare(4000, seed=1)
    model = GALEnsembleClassifier(threshold="recall=0.8", max_epochs=1, random_state=0).fit(X, y)
    assert model.module_.n_rows == len(X)
    assert 0.65 < recall_score(new_y, model.predict(new_X), pos_label="fraud") < 0.93
    (X, y), (new_X, new_y) = skewed(1500), skewed(4000, seed=1)
    model = GALEnsembleRegressor(intervals=True, max_epochs=1, random_state=0).fit(X, y)
    assert model.module_.n_rows == len(X)
    assert 0.86 < covered(model.predict_interval(new_X), new_y).mean() < 0.96


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 5}, "between 0 and 1"),
        ({"threshold": "recall"}, "recall=0.9"),
        ({"threshold": 0.2, "costs": {"ok": 1}}, "either"),
        ({"costs": {"ok": -1}}, "above 0"),
        ({"costs": {"fruad": 9}}, "no class 'fruad' to give a cost"),
        ({"threshold": "f1", "val_fraction": 0}, "Raise val_fraction"),
    ],
)
def test_a_bad_threshold_names_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        GALClassifier(**options).fit(*rare(200))


def test_intervals_cover_new_rows_as_asked_and_follow_each_rows_noise(tmp_path):
    (X, y), (new_X, new_y) = skewed(4000), skewed(6000, seed=1)
    model = GALRegressor(intervals=True, val_fraction=0.4, **QUICK).fit(X, y)
    for coverage in (0.5, 0.9):
        ends = model.predict_interval(new_X, coverage)
        assert covered(ends, new_y).mean() == pytest.approx(coverage, abs=0.04)
    noisy, widths = new_X[:, 1] > 0, np.diff(ends)[:, 0]
    assert widths[noisy].mean() > 1.5 * widths[~noisy].mean()
    assert covered(ends, new_y)[noisy].mean() > 0.85
    assert ends.min() >= 0
    model.save(tmp_path / "a.ckpt")
    assert load(tmp_path / "a.ckpt").predict_interval(new_X).tolist() == ends.tolist()


def test_an_interval_takes_the_conformal_rank_and_refuses_more_than_its_rows_can_show():
    intervals = calibrated(UNIT_WIDTH, torch.zeros(19, 1), torch.zeros(19, 1), -torch.arange(1.0, 20))
    assert [intervals.factor(coverage) for coverage in (0.5, 0.9, 0.95)] == [10, 18, 19]
    with pytest.raises(ValueError, match="needs 99 held-out rows"):
        intervals.factor(0.99)
    with pytest.raises(ValueError, match="between 0 and 1"):
        intervals.factor(90)


@pytest.mark.parametrize(("n_rows", "sigma"), [(200, 1), (200, 2), (30, 3), (3000, 2)])
def test_intervals_from_weighted_rows_cover_as_asked(n_rows, sigma):
    """Errors are uniform from 0 to 1, so a factor is its own coverage."""
    rng, zeros, factors = np.random.default_rng(0), torch.zeros(n_rows, 1), []
    for _ in range(200):
        errors, weight = torch.from_numpy(rng.random(n_rows)), rng.lognormal(0, sigma, n_rows)
        intervals = calibrated(UNIT_WIDTH, zeros, zeros, errors, weight)
        factors.append(intervals.factor(0.9))
    assert 0.9 <= np.mean(factors) < 0.98
    assert np.quantile(factors, 0.1) > 0.85


def test_each_band_of_predictions_is_covered_even_where_the_half_widths_are_poor():
    x, outputs = torch.zeros(4000, 1), torch.arange(4000.0)[:, None] % 2
    y = outputs[:, 0] + torch.randn(4000) * (0.1 + outputs[:, 0])
    intervals = calibrated(UNIT_WIDTH, x[:2000], outputs[:2000], y[:2000])
    hit = covered(intervals.ends(Target("y"), x, outputs, 0.8).numpy(), y.numpy())[2000:]
    assert [hit[::2].mean(), hit[1::2].mean()] == pytest.approx([0.8, 0.8], abs=0.05)
    # More than a band's rows can show, but not more than all can.
    assert intervals.ends(Target("y"), x, outputs, 0.9994).isfinite().all()


def test_an_estimator_holds_out_no_row_unless_asked_and_says_how_to_get_intervals():
    X, y = skewed(100)
    model = GALRegressor(max_epochs=1).fit(X, y)
    assert model.module_.n_rows == len(X)
    with pytest.raises(ValueError, match="intervals=True"):
        model.predict_interval(X)
    X_val, y_val = skewed(30, seed=1)
    assert model.fit(X, y, X_val=X_val, y_val=y_val).predict_interval(X).shape == (100, 2)
    assert np.ptp(model.set_params(intervals=True).fit(X, np.full(100, 3.0)).predict_interval(X)) == 0


def test_more_training_drops_intervals_that_no_longer_hold():
    X, y = skewed(200)
    model, data = fitted_module(X, y)
    fit_intervals(model, data)
    assert model.predict_interval(X).shape == (200, 2)
    fit_quietly(model.train(), data, seed=0, max_epochs=1)
    with pytest.raises(ValueError, match="fit_intervals"):
        model.predict_interval(X)


def test_intervals_of_whole_numbers_end_on_whole_numbers_and_hold_the_prediction():
    X, y = skewed(3000)
    y = (3 * y).round()
    model, _ = fitted = fitted_module(X[:1500], y[:1500])
    fit_intervals(*fitted)
    ends, predicted = model.predict_interval(X[1500:]), model.predict(X[1500:])
    assert ((ends == ends.round()) | (ends == predicted[:, None])).all()
    assert covered(ends, predicted).all()
    assert covered(ends, y[1500:]).mean() == pytest.approx(0.9, abs=0.05)
