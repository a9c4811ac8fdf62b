import numpy as np
import pytest
from sklearn.multiclass import OutputCodeClassifier
from sklearn.svm import LinearSVC

from zoo.evaluation import Scores, cross_validate, t_test_of_scores
from zoo.evaluation.measures import auroc
from zoo.evaluation.significance import rank
from zoo.models.scoring.metrics import is_imbalanced


def as_scores(table):
    return {
        name: Scores([{"score": score, "rmse": 1.0} for score in scores]) for name, scores in enumerate(table)
    }


def test_six_equally_good_models_are_parted_on_about_one_table_in_twenty():
    # A model's luck on a table is shared by all its folds, by as much as the corrected t test assumes.
    rng = np.random.default_rng(0)
    tables = rng.normal(size=(100, 6, 15)) + rng.normal(size=(100, 6, 1)) / np.sqrt(5 - 1)
    alarms = [min(filter(None, rank(as_scores(table), 5).values())) < 0.05 for table in tables]
    assert 0 < np.mean(alarms) <= 0.11


def test_two_models_get_the_plain_corrected_t_test():
    table = np.random.default_rng(0).normal(size=(2, 15)) + np.array([[0], [2]])
    assert rank(as_scores(table), 5) == {1: None, 0: pytest.approx(t_test_of_scores(*table, 5).p_value)}


def test_models_that_never_differ_get_p_1_and_a_steady_lead_p_0():
    assert rank(as_scores([[1.0] * 5, [1.0] * 5, [0.0] * 5]), 5) == {0: None, 1: 1, 2: 0}


def test_weights_count_towards_imbalance():
    assert not is_imbalanced([0, 0, 2, 2])
    assert is_imbalanced([0, 0, 2, 2], [9, 9, 1, 1])


@pytest.mark.parametrize("model", [LinearSVC(), OutputCodeClassifier(LinearSVC(), code_size=8)])
def test_auroc_of_a_model_with_only_margins_or_only_labels(model):
    labels = np.arange(40) % 2
    assert (
        cross_validate({"model": model}, labels[:, None], labels, measure=auroc)["model"].mean("auroc") == 1
    )
