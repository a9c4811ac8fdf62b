"""Each score against scikit-learn's, and as the Trainer logs it."""

import json
import math
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from tests.helpers import quiet_trainer
from zoo import GALNetwork
from zoo.datamodules import ArrayDataModule, Target
from zoo.estimators import GALClassifier, GALEnsembleClassifier, WeightedKNNClassifier
from zoo.models.scoring.metrics import METRICS, Predictions

DRAWS = {"seed": st.integers(0, 9999), "n_rows": st.integers(8, 60), "weighted": st.booleans()}


def classified(seed, n_rows, weighted, n_classes):
    """Every class has a row that counts. Probabilities tie, and some weights are 0."""
    rng = np.random.default_rng(seed)
    truth = np.append(np.arange(n_classes), rng.integers(n_classes, size=n_rows))
    votes = rng.integers(1, 5, (len(truth), n_classes))
    weight = rng.lognormal(0, 2, len(truth)) * np.append([1] * n_classes, rng.random(n_rows) > 0.1)
    chances, positive = votes / votes.sum(1, keepdims=True), seed % 2 if n_classes == 2 else None
    return Predictions(truth, votes.argmax(1), weight if weighted else None, chances, positive)


def scikit_learns(rows):
    labels, weight = (rows.truth, rows.predicted), {"sample_weight": rows.weight}
    ranked = rows.truth[:, None] == np.arange(rows.probabilities.shape[1]), rows.probabilities
    expected = {
        "accuracy": metrics.accuracy_score(*labels, **weight),
        "balanced_accuracy": metrics.balanced_accuracy_score(*labels, **weight),
        "f1": metrics.f1_score(*labels, average="macro", **weight),
        "log_loss": metrics.log_loss(rows.truth, rows.probabilities, **weight),
    }
    if (at := rows.positive) is not None:
        ranked = [each[:, at] for each in ranked]
        expected |= {
            "precision": metrics.precision_score(*labels, pos_label=at, zero_division=0, **weight),
            "recall": metrics.recall_score(*labels, pos_label=at, **weight),
            "base_rate": np.average(ranked[0], weights=rows.weight),
        }
    return expected | {
        "auroc": metrics.roc_auc_score(*ranked, **weight),
        "average_precision": metrics.average_precision_score(*ranked, **weight),
    }


@given(**DRAWS, n_classes=st.integers(2, 4))
def test_scores_of_classes_are_scikit_learns(seed, n_rows, weighted, n_classes):
    rows = classified(seed, n_rows, weighted, n_classes)
    expected = scikit_learns(rows)
    assert {name: METRICS[name](rows) for name in expected} == pytest.approx(expected)


@given(**DRAWS, scale=st.sampled_from([1e-6, 1.0, 1e9]), level=st.floats(0.01, 0.99))
def test_scores_of_numbers_are_scikit_learns(seed, n_rows, weighted, scale, level):
    rng = np.random.default_rng(seed)
    truth, predicted = rng.poisson(1, n_rows) * scale, rng.lognormal(size=n_rows) * scale
    rows = Predictions(truth, predicted, rng.lognormal(0, 2, n_rows) if weighted else None)
    for name, at, reference in [
        ("r2", None, metrics.r2_score),
        ("rmse", None, metrics.root_mean_squared_error),
        ("mae", None, metrics.mean_absolute_error),
        ("pinball", level, partial(metrics.mean_pinball_loss, alpha=level)),
        ("deviance", 1, metrics.mean_poisson_deviance),
        ("deviance", 1 + level, partial(metrics.mean_tweedie_deviance, power=1 + level)),
    ]:
        expected = reference(truth, predicted, sample_weight=rows.weight)
        assert replace(METRICS[name], level=at)(rows) == pytest.approx(expected, rel=1e-6, abs=0), name


@pytest.mark.parametrize("name", METRICS)
def test_a_weight_of_n_counts_as_n_copies_of_the_row(name):
    rows, weight = classified(0, 38, False, 2), np.arange(40) % 4
    copies = Predictions(*(each.repeat(weight) for each in (rows.truth, rows.predicted)), positive=0)
    copies = replace(copies, probabilities=rows.probabilities.repeat(weight, 0))
    assert METRICS[name](replace(rows, weight=weight / 7)) == pytest.approx(METRICS[name](copies))


def test_a_score_that_the_rows_do_not_define_is_nan():
    one_class = Predictions(np.ones(3, int), np.ones(3, int), None, np.full((3, 2), 0.5), 0)
    assert math.isnan(METRICS["auroc"](one_class)) and math.isnan(METRICS["average_precision"](one_class))
    assert math.isnan(METRICS["r2"](Predictions(np.ones(1), np.ones(1))))


@pytest.mark.parametrize(
    ("counts", "weights", "positive"),
    [
        ((30, 70), None, 0),
        ((70, 30), None, 1),
        ((48, 52), None, 1),
        ((70, 30), (1, 20), 0),  # every row of a rare class, and a sample of the other
        ((10, 90), (9, 1), 0),  # weights that only even the classes out
    ],
)
def test_the_positive_class_is_the_rare_one_or_else_the_second(counts, weights, positive):
    y = torch.tensor([0, 1]).repeat_interleave(torch.tensor(counts))
    target = Target("y", ["a", "b"]).with_base_rate(y, weights and np.repeat(weights, counts))
    assert target.positive_class == positive
    assert replace(target, positive=1 - positive).positive_class == 1 - positive


def weighted_table(n_rows=600):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 2))
    return X, (X[:, 0] + rng.logistic(size=n_rows) > -1.5).astype(int), rng.lognormal(size=n_rows)


def held_out(model, data, split):
    (X, y), weights = data.raw(split), data.source.weights
    weights = None if weights is None else weights[data.indices[split]]
    chances = model.predict_proba(X).astype(float)
    return Predictions(y, model.predict(X), weights, chances / chances.sum(1, keepdims=True), 0)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("class_weight", [None, {0: 5.0}, {0: 0.0}])
def test_row_weights_count_in_every_logged_score_and_class_weights_only_in_val_loss(weighted, class_weight):
    X, y, weight = weighted_table()
    data = ArrayDataModule(X, y, weight if weighted else None, class_weight=class_weight, val_fraction=0.3)
    model, trainer = GALNetwork(), quiet_trainer(max_epochs=1, max_steps=20)
    trainer.fit(model, data)
    in_fit = {name: float(trainer.callback_metrics[name]) for name in ("val_loss", "val_accuracy", "val_f1")}
    for split, run in (("test", trainer.test), ("val", trainer.validate)):
        rows, (logged,) = held_out(model, data, split), run(model, data, verbose=False)
        expected = scikit_learns(rows)
        expected["loss"] = expected.pop("log_loss")
        if split == "val" and class_weight:
            both = np.where(rows.truth == 0, class_weight[0], 1) * (rows.weight if weighted else 1)
            expected["loss"] = metrics.log_loss(rows.truth, rows.probabilities, sample_weight=both)
        assert {name: logged[f"{split}_{name}"] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert in_fit == pytest.approx({name: logged[name] for name in in_fit})


def test_cross_validated_scores_count_row_weights_and_no_class_weights():
    X, y, weight = weighted_table()
    options = {"max_epochs": 1, "n_members": 2, "class_weight": {0: 5.0}, "random_state": 0}
    model = GALEnsembleClassifier(**options).fit(X, y, weight)
    assert model.cv_scores_["base_rate"] == pytest.approx(np.average(y == 0, weights=weight))


@pytest.mark.parametrize(
    "labels",
    [
        pd.Series(["a", "b", "c"]),
        pd.Series([0.5, 1.5, 2.5], dtype="category"),
        pd.Series([1, "a", 3]),
        pd.Series([1, 2, 3], dtype=object),
        pd.Series(pd.date_range("2020-01-01", periods=3)),
    ],
)
def test_a_classifiers_score_takes_the_labels_that_its_fit_takes(labels):
    X = np.array([0.0, 1] * 10)[:, None]
    model = WeightedKNNClassifier().fit(X, labels[[0, 1] * 10])
    assert model.score(X[:4], labels[[0, 1, 1, 2]]) == 0.5
    assert model.score(X[:4], labels[[0, 1, 1, 2]], [1, 2, 3, 4]) == pytest.approx(0.3)


def test_an_estimator_takes_the_weights_of_its_validation_rows():
    X, y, weight = weighted_table()
    model, validation = (
        GALClassifier(max_epochs=1, grow=False, prune=False),
        {"X_val": X[400:], "y_val": y[400:]},
    )
    model.fit(X[:400], y[:400], **validation, sample_weight_val=weight[400:])
    expected = metrics.log_loss(y[400:], model.predict_proba(X[400:]), sample_weight=weight[400:])
    assert model.module_.curve[-1]["val_loss"] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(ValueError, match="give X_val"):
        model.fit(X, y, sample_weight_val=weight)


@pytest.mark.parametrize("power", [1.1, 1.9, 1.99])
def test_the_logged_deviance_keeps_the_zeros_of_a_target(power):
    X, _, weight = weighted_table()
    y = np.where(np.arange(len(X)) % 10, 0, 1000 * np.exp(X[:, 0]))
    model, data = GALNetwork(loss="tweedie", tweedie_power=power), ArrayDataModule(X, y, weight)
    trainer = quiet_trainer(max_epochs=1, max_steps=10)
    trainer.fit(model, data)
    (logged,), (X, y) = trainer.test(model, data, verbose=False), data.raw("test")
    weight = weight[data.indices["test"]]
    expected = metrics.mean_tweedie_deviance(y, model.predict(X), sample_weight=weight, power=power)
    assert logged["test_deviance"] == pytest.approx(expected, rel=1e-4)


# Forked from a fresh process, which imports once and has no threads yet.
TWO_PROCESSES = """
import json
import numpy as np, torch
from lightning.pytorch import Callback, Trainer
from torch.utils.data import DataLoader, TensorDataset
from zoo import GALNetwork
from zoo.datamodules import ArrayDataModule

class Note(Callback):
    def on_validation_end(self, trainer, _):
        with open(f"{trainer.global_rank} of {trainer.world_size}", "a") as file:
            print(json.dumps({name: float(each) for name, each in trainer.callback_metrics.items()}), file=file)

torch.manual_seed(0)
x, y, weight = torch.randn(8200, 2), (torch.rand(8200) < 0.3).long(), torch.rand(8200) ** 4
x, validation = x.numpy(), DataLoader(TensorDataset(x[:11], torch.arange(11) % 2, weight[:11]), 4)
for options in ({"devices": 2, "strategy": "ddp_fork"}, {"devices": 1}):
    data = ArrayDataModule(x, y, weight, class_weight="balanced", val_fraction=8193 / 8200, test_fraction=0)
    for rows in ({"datamodule": data}, {"dataloaders": validation}):
        torch.manual_seed(0)
        trainer = Trainer(accelerator="cpu", callbacks=Note(), logger=False, **options)
        trainer.validate(GALNetwork(2, 2), **rows)
"""


def test_two_processes_agree_and_count_each_row_once(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    subprocess.run([sys.executable, "-c", TWO_PROCESSES], check=True, timeout=300)
    alone, *ranks = (
        [*map(json.loads, Path(name).read_text().splitlines())] for name in ("0 of 1", "0 of 2", "1 of 2")
    )
    assert len(alone) == 2 and "val_auroc" in alone[0]
    assert ranks[0] == ranks[1] == [pytest.approx(each, abs=1e-5) for each in alone]
