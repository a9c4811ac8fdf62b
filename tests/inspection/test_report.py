"""What the report and the command say of weighted rows, the positive class, intervals and missing cells."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from tests.helpers import quiet_trainer
from zoo import GALNetwork, SoftDecisionTree
from zoo.cli.decisions import decision_lines
from zoo.cli.training_log import score_lines
from zoo.datamodules import ArrayDataModule
from zoo.decisions import choose_threshold, fit_intervals
from zoo.estimators import GALEnsembleRegressor, GALRegressor
from zoo.fitting import fit_quietly
from zoo.inspection import Overview, feature_importances
from zoo.inspection.plots import fit_charts


def fitted(model, *table):
    data = ArrayDataModule(*table, val_fraction=0.3)
    fit_quietly(model, data, seed=0, max_epochs=3)
    return model, data


def printed(model, data):
    (scores,) = quiet_trainer().test(model, data, verbose=False)
    return "\n".join(score_lines("test", scores, data, model) + decision_lines(model, data, "test"))


def test_a_sample_of_one_class_is_weighed_back_to_the_population():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12_000, 2))
    bad = rng.random(len(X)) < 1 / (1 + np.exp(2.8 - X[:, 0]))
    kept = bad | (rng.random(len(X)) < 0.05)
    assert bad[kept].mean() > 0.5
    table = X[kept], np.where(bad, "bad", "good")[kept], np.where(bad, 1, 20)[kept]
    model, data = fitted(SoftDecisionTree(depth=1), *table)
    choose_threshold(model, data, "precision=0.12")
    (rows, labels), overview = data.raw("test"), Overview(model, data)
    risk, predicted, weight = (
        model.predict_proba(rows)[:, 0],
        model.predict(rows),
        np.where(labels == "bad", 1, 20),
    )
    precision = metrics.precision_score(labels, predicted, pos_label="bad", sample_weight=weight)
    log_loss = metrics.log_loss(labels == "bad", risk, sample_weight=weight)
    assert re.search(
        rf"weighted rows .*log loss {log_loss:.3f}\)\nFor 'bad'.* precision {precision:.3f}",
        printed(model, data),
    )
    assert overview.scorecard.comparison["precision"][0] == pytest.approx(precision)
    assert overview.scorecard.comparison["log loss"] == pytest.approx(
        (log_loss, metrics.log_loss(bad, [bad.mean()] * len(bad))), rel=0.2
    )
    assert (
        Overview(model, held_out=(rows, labels, weight)).scorecard.comparison == overview.scorecard.comparison
    )
    hard = model.to_hard_tree().predict(rows)
    assert overview.scores["hard tree accuracy"] == pytest.approx(np.average(hard == labels, weights=weight))
    assert (
        overview.scorecard.confusion == metrics.confusion_matrix(labels, predicted, sample_weight=weight)
    ).all()
    share, groups = np.average(labels == "bad", weights=weight), overview.scorecard.calibration
    assert groups.observed.mean() == pytest.approx(share, rel=0.2)
    assert overview.effects["x1"].answers.mean() == pytest.approx(
        model.predict_proba(X)[:, 0].mean(), rel=0.2
    )
    curve = fit_charts.of_classes(model.schema.target, groups, overview.scorecard.answers)[
        "Precision against recall"
    ]
    assert curve.axes[0].lines[0].get_ydata()[-1] == pytest.approx(share)


@pytest.mark.parametrize(
    ("share", "positive"), [(0.3, "a_fraud"), (0.1, "a_fraud"), (0.7, "ok"), (0.45, "ok")]
)
def test_scores_plots_and_a_threshold_are_about_the_same_class(share, positive):
    X = np.random.default_rng(0).normal(size=(400, 2))
    noisy = X.sum(1)
    model, data = fitted(GALNetwork(), X[:, :1], np.where(noisy < np.quantile(noisy, share), "a_fraud", "ok"))
    (rows, labels), overview = data.raw("test"), Overview(model, data)
    risk = model.predict_proba(rows)[:, data.classes.index(positive)]
    expected = pytest.approx(metrics.average_precision_score(labels == positive, risk))
    (logged,) = quiet_trainer().test(model, data, verbose=False)
    assert (
        logged["test_average_precision"] == expected == overview.scorecard.comparison["average precision"][0]
    )
    assert overview.effects["x0"].subject == f"P({positive})"
    assert overview.scorecard.calibration.counts @ overview.scorecard.calibration.predicted == pytest.approx(
        risk.sum(), rel=1e-4
    )
    choose_threshold(model, data, "f1")
    assert f"For {positive!r}" in printed(model, data)


def test_the_baseline_and_the_coverage_of_a_number_count_weights():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 2))
    model, data = fitted(GALNetwork(), X[:, :1], X.sum(1), np.exp(X[:, 1]))
    fit_intervals(model, data)
    (rows, y), overview = data.raw("test"), Overview(model, data)
    train, weight = (np.exp(X[data.indices[split], 1]) for split in ("train", "test"))
    usual = np.full(len(y), np.average(data.raw("train")[1], weights=train))
    expected = [metrics.r2_score(y, each, sample_weight=weight) for each in (model.predict(rows), usual)]
    for each in (overview, Overview(model, held_out=(rows, y, weight))):
        assert each.scorecard.comparison["R²"] == pytest.approx(expected, abs=1e-5)
    low, high = model.predict_interval(rows).T
    covered = f"90% intervals cover {np.average((low <= y) & (y <= high), weights=weight):.1%}"
    assert covered in str(overview) and covered in printed(model, data)


def test_importances_count_weights_and_outlast_one_huge_weight():
    """The second column matters only in rows that weigh next to nothing."""
    X = np.random.default_rng(0).normal(size=(400, 2))
    X[100:, 1] = 0
    y, weight = X.sum(1), np.where(X[:, 1] == 0, 1, 1e-3)
    model = GALRegressor(max_epochs=3, random_state=0).fit(X, y)
    assert feature_importances(model, X)["x1"] > 0.2
    assert feature_importances(model, X, sample_weight=weight)["x1"] < 0.02
    assert feature_importances(model, X, sample_weight=[1] * 399 + [1e9])["x1"] > 0.15
    assert model.fit(X, y, weight).feature_importances_[1] < 0.02


def test_an_ensembles_report_shows_its_out_of_fold_loss_and_its_intervals():
    X = np.random.default_rng(0).normal(size=(300, 2))
    model = GALEnsembleRegressor(intervals=True, max_epochs=2, n_members=2).fit(X[:200, :1], X[:200].sum(1))
    overview = Overview(model, held_out=(X[200:, :1], X[200:].sum(1)))
    drawn = {line.get_label(): [*line.get_ydata()] for line in overview.figure("history").axes[0].lines}
    assert drawn["out of fold"] == [each["cv_loss"] for each in model.module_.curve if "cv_loss" in each]
    overview.save("report.html")
    row = f"<th>90% interval</th><td><strong>{overview.scorecard.coverage[0.9][0]:.1%}"
    assert row in Path("report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("kind", "slope", "words"),
    [
        ("number", 0, r"is 1\d\.?\d* where the cell is missing, and about \S+ whatever its value"),
        ("date", 0, "where the cell is missing, and about"),
        ("number", 4, "where the cell is missing; elsewhere target rises"),
        ("number", 40, r"rises .* to 0\.9\d+; it is \S+ where the cell is missing"),
        ("category", 0, r"highest where it is missing \(1\d"),
    ],
)
def test_the_effect_of_a_missing_cell_is_told_and_drawn(kind, slope, words):
    rng = np.random.default_rng(0)
    value, other, missing = rng.random(600), rng.normal(size=600), rng.random(600) < 0.2
    cells = {
        "number": value,
        "date": pd.Timestamp("2024-01-01") + pd.to_timedelta((value * 300).round(), "D"),
        "category": np.where(value < 0.5, "low", "high"),
    }
    X = pd.DataFrame({"income": pd.Series(cells[kind]).mask(missing), "other": other})
    y = 2 + np.where(missing, 10, slope * (value - 0.5)) + 0.1 * other
    overview = Overview(GALRegressor(max_epochs=6, random_state=0).fit(X, y), held_out=(X, y))
    effect = overview.effects["income"]
    assert re.search(words, str(effect))
    assert effect.answers[-1] - effect.answers[:-1].mean() == pytest.approx(10, abs=1.5)
    (figure,) = fit_charts.effects([effect]).values()
    axes, regions = figure.axes[0], overview.figure("regions").axes[0]
    assert "missing" in [each.get_label() for each in axes.lines] + [
        each.get_text() for each in axes.get_yticklabels()
    ]
    assert [each.get_text() for each in regions.get_xticklabels(minor=True)] == ["missing"]
    assert regions.collections[0].get_array()[:, -1].mean() == pytest.approx(12, abs=1.5)


@pytest.mark.parametrize(
    ("weights", "message"), [([1, 2], "shape"), ([0, 0, 0], "all zero"), ([1, 1, -1], "negative")]
)
def test_bad_held_out_weights_are_refused(weights, message):
    with pytest.raises(ValueError, match=message):
        Overview(GALNetwork(2, 2), held_out=(np.eye(3)[:, :2], [0, 1, 0], weights))
