"""A quick share of `benchmarks.defaults`, which says what is asked of a default fit."""

import numpy as np
import pytest
from sklearn.dummy import DummyClassifier
from sklearn.neighbors import KNeighborsClassifier

import zoo.estimators
from benchmarks import defaults
from benchmarks.default_tables import TABLES

QUICK = [
    (name, model)
    for name, table in TABLES.items()
    for model in defaults.MODELS
    if table.quick and defaults.estimator_class(model, table)
]


@pytest.mark.parametrize(("name", "model"), QUICK)
def test_a_default_fit_meets_the_plain_baselines(name, model):
    assert defaults.try_defaults(model, TABLES[name], seed=0)["failures"] == ""


def test_the_grid_has_every_estimator():
    tried = {defaults.estimator_class(model, table) for model in defaults.MODELS for table in TABLES.values()}
    names = [name for name in zoo.estimators.__all__ if name.endswith(("Classifier", "Regressor"))]
    assert tried - {None} == {getattr(zoo.estimators, name) for name in names}


class Boastful(DummyClassifier):
    size_, cv_scores_ = 1, {"accuracy": 0.5, "auroc": 0.8}


class Memorising(KNeighborsClassifier):
    size_ = 1

    def __init__(self, random_state):
        super().__init__(1)
        self.random_state = random_state

    def fit(self, X, y, sample_weight):
        return super().fit(X, y)


class Crashing(DummyClassifier):
    def fit(self, X, y, sample_weight):
        raise np.linalg.LinAlgError


@pytest.mark.parametrize(
    ("estimator", "name", "failure"),
    [
        (Boastful, "none-100rows-2classes", "noise scores as signal"),
        (Boastful, "linear3-100rows-2classes", "worse than a linear model"),
        (Boastful, "parity2-500rows-2classes", "missed the signal"),
        (Memorising, "none-100rows-2classes", "worse than the base rate"),
        (Crashing, "none-100rows-2classes", "crashed: LinAlgError"),
    ],
)
def test_the_grid_fails_a_bad_model_and_remembers_it(estimator, name, failure, monkeypatch, capsys):
    argv = ["--models", "gal", "--seeds", "0", "--tables", name, "--results", "results.csv"]
    with monkeypatch.context() as patch:
        patch.setattr(zoo.estimators, "GALClassifier", estimator)
        assert defaults.main(argv) == 1
    printed = capsys.readouterr().out
    assert failure in printed
    assert defaults.main(argv) == 1
    assert capsys.readouterr().out == printed
