import re
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from tests.helpers import quiet_trainer
from zoo import SoftDecisionTree
from zoo.datamodules import ArrayDataModule, TableDataModule
from zoo.fitting import fit_quietly
from zoo.inspection import Overview, explain, rules


@pytest.fixture(scope="module")
def rare():
    """The first of two classes has a risk of 30% where x0 > 1, and else of 1%."""
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(2000, 3))
    labels = np.where(rng.random(2000) < np.where(rows[:, 0] > 1, 0.3, 0.01), "fraud", "ok")
    model, data = SoftDecisionTree(depth=1), ArrayDataModule(rows, labels, seed=0)
    fit_quietly(model, data, seed=0, max_epochs=5)
    return model, data


def test_the_scores_are_those_of_the_rare_class_beside_its_base_rate(rare):
    model, data = rare
    (rows, labels), overview = data.raw("test"), Overview(model, data)
    fraud, risk = labels == "fraud", model.predict_proba(rows)[:, 0]
    usual = np.full(len(rows), np.mean(data.raw("train")[1] == "fraud"))
    for name, measure in {
        "average precision": metrics.average_precision_score,
        "AUROC": metrics.roc_auc_score,
        "log loss": metrics.log_loss,
    }.items():
        assert overview.scorecard.comparison[name] == pytest.approx(
            (measure(fraud, risk), measure(fraud, usual)), abs=1e-4
        )
        assert re.search(rf"{name} +{measure(fraud, risk):.3f}", str(overview))
    assert "calibration error" in str(overview)
    groups = overview.scorecard.calibration
    assert groups.counts @ groups.observed == pytest.approx(fraud.sum())
    assert groups.counts @ groups.predicted == pytest.approx(risk.sum(), rel=1e-5)


def test_rules_and_explanations_speak_of_risk(rare):
    model, data = rare
    overview = Overview(model, data)
    risks = overview.tallies[:, 0] / overview.tallies.sum(1)
    times = risks.max() * overview.tallies.sum() / overview.tallies[:, 0].sum()
    assert f"risk of fraud {risks.max():.0%}, {times:.2g} times the average" in str(overview)
    assert rules(model).count("risk of fraud") == 2
    assert str(overview.effects["x0"]).startswith("P(fraud) rises")
    (each,) = explain(model, [[1.2, 0, 0]])
    assert each.risk.probability == pytest.approx(model.predict_proba([[1.2, 0, 0]])[0, 0])
    assert each.risk.baseline + sum(each.risk.contributions.values()) == pytest.approx(
        each.risk.probability, rel=1e-4
    )
    assert re.match(r"ok \(risk of fraud 0\.\d+\)\n  from the average 0\.0\d+: x0 \+", str(each))


def test_all_follow_a_threshold(rare):
    model, rows = deepcopy(rare[0]), rare[1].raw("test")[0][:60]
    model.schema = replace(model.schema, target=replace(model.schema.target, positive=0, threshold=0.1))
    assert "predict fraud" in rules(model)
    assert Overview(model, rare[1]).scorecard.comparison["recall"][0] > 0.5
    for each, label in zip(explain(model, rows), model.predict(rows), strict=True):
        assert each.prediction == label != each.counterfactual.prediction
        assert each.baseline + sum(each.contributions.values()) == pytest.approx(each.probability, rel=1e-4)


def test_the_report_leads_with_the_scores_and_folds_long_rules(rare):
    model = SoftDecisionTree(3, 2, depth=4)
    Overview(model, held_out=(rare[1].raw("test")[0], [0, 1] * 200)).save("report.html")
    page = Path("report.html").read_text("utf-8")
    assert re.findall("<h2>(.*)</h2>", page)[:3] == [
        "Scores on 400 held-out rows",
        "What matters",
        "Calibration",
    ]
    assert re.search(r"<h2>Rules</h2>\s*<section><details>", page)


def test_a_checkpoint_without_class_shares_takes_them_from_its_data(rare):
    rows, labels = rare[1].raw("test")
    pd.DataFrame(rows, columns=[*"abc"]).assign(y=labels).to_csv("rows.csv", index=False)
    model, trainer = SoftDecisionTree(depth=1), quiet_trainer(max_epochs=1)
    trainer.fit(model, TableDataModule("rows.csv", "y"))
    model.schema = replace(model.schema, target=replace(model.schema.target, shares=None))
    trainer.save_checkpoint("model.ckpt")
    assert "risk of fraud" in Overview.load("model.ckpt").description()
