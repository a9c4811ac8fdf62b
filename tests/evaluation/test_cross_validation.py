import numpy as np
import pytest
from joblib import parallel_config
from sklearn import model_selection
from sklearn.base import clone
from sklearn.datasets import load_diabetes, load_wine
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import ExtraTreeClassifier

from zoo.estimators import GALClassifier
from zoo.evaluation import cross_validate, paired_t_test, repeated_folds
from zoo.evaluation.measures import auroc

X, Y = load_wine(return_X_y=True)


def test_the_protocol_is_three_seeds_of_stratified_folds_that_also_seed_the_model():
    model = make_pipeline(StandardScaler(), ExtraTreeClassifier())
    scores = cross_validate({"tree": model}, X, Y, measure=auroc)["tree"]
    expected = [
        model_selection.cross_validate(
            clone(model).set_params(extratreeclassifier__random_state=seed),
            X,
            Y,
            cv=model_selection.StratifiedKFold(5, shuffle=True, random_state=seed),
            scoring={"score": "accuracy", "balanced_accuracy": "balanced_accuracy", "auroc": "roc_auc_ovr"},
        )
        for seed in range(3)
    ]
    for name in ("score", "balanced_accuracy", "auroc"):
        np.testing.assert_allclose(scores[name], np.concatenate([each[f"test_{name}"] for each in expected]))
    assert scores.format() == f"{scores['score'].mean():.3f} ± {scores['score'].std(ddof=1):.3f}"
    assert not hasattr(model[-1], "tree_")


def test_regressors_get_plain_folds_with_r2_and_rmse():
    rows, targets = load_diabetes(return_X_y=True)
    scores = cross_validate({"ridge": Ridge()}, rows, targets)["ridge"]
    folds = model_selection.KFold(5, shuffle=True, random_state=0)
    for name, scoring, sign in (("score", "r2", 1), ("rmse", "neg_root_mean_squared_error", -1)):
        expected = model_selection.cross_val_score(Ridge(), rows, targets, cv=folds, scoring=scoring)
        np.testing.assert_allclose(scores[name][:5], sign * expected)


def test_a_seed_that_the_user_set_is_kept():
    def seed(model, _):
        return {"seed": model.random_state}

    models = {"own": ExtraTreeClassifier(random_state=9), "open": ExtraTreeClassifier()}
    scores = cross_validate(models, X, Y, folds=repeated_folds(Y, [3, 4], 2), measure=seed)
    assert [each["seed"].tolist() for each in scores.values()] == [[9, 9, 9, 9], [3, 3, 4, 4]]


# Each process that gets a fit takes seconds to import torch, so only one gets any.
@pytest.mark.parametrize(("backend", "n_fits"), [("loky", 1), ("threading", 4)])
def test_results_do_not_depend_on_the_workers(backend, n_fits):
    def checksum(model, test):
        return {"checksum": model.predict_proba(test.rows)[:, 0].sum()}

    def results(n_jobs):
        options = {"folds": repeated_folds(Y, [0, 1], 2)[:n_fits], "measure": checksum, "n_jobs": n_jobs}
        scores = cross_validate({"gal": GALClassifier(max_epochs=4)}, X, Y, **options)["gal"]
        return [scores[name].tolist() for name in ("score", "size", "checksum")]

    with parallel_config(backend):
        assert results(2) == results(1)


def test_a_backend_that_cannot_stream_its_results_works_too():
    with parallel_config("multiprocessing"):
        assert cross_validate({"dummy": DummyClassifier()}, X, Y, n_jobs=1)["dummy"].mean() < 0.5


def test_weights_count_in_the_fit_and_in_the_score():
    model = make_pipeline(StandardScaler(), DummyClassifier())
    scores = cross_validate({"dummy": model}, X, Y, sample_weight=np.where(Y == 2, 1000, 1))["dummy"]
    assert scores.mean() > 0.99
    with pytest.raises(ValueError, match="KNeighborsClassifier takes no sample_weight"):
        cross_validate({"knn": KNeighborsClassifier()}, X, Y, sample_weight=np.ones(len(Y)))


@pytest.mark.filterwarnings("error")
def test_a_class_of_one_row_and_a_model_without_probabilities():
    labels = np.append(Y[:-1], 3)
    models = {"svm": SVC(), "linear": make_pipeline(StandardScaler(), LogisticRegression())}
    scores = cross_validate(models, X, labels, folds=repeated_folds(labels, [0]), measure=auroc)
    assert scores["svm"].mean("auroc") > 0.7
    assert scores["linear"].mean("auroc") > 0.95


def test_copies_of_a_row_do_not_flatter_a_model_that_remembers():
    rng = np.random.default_rng(0)
    rows, labels = np.tile(rng.normal(size=(150, 4)), (4, 1)), np.tile(rng.integers(2, size=150), 4)
    models = {"knn": KNeighborsClassifier(1)}
    assert cross_validate(models, rows, labels, folds=repeated_folds(labels))["knn"].mean() > 0.95
    assert cross_validate(models, rows, labels)["knn"].mean() < 0.65
    assert paired_t_test(models["knn"], DummyClassifier(), rows, labels).difference < 0.15


class Greedy(DummyClassifier):
    """Takes None for every core, as LightGBM does."""

    def __init__(self, n_jobs=None):
        super().__init__()
        self.n_jobs = n_jobs


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("model", [Greedy(), Greedy(8), KNeighborsClassifier(n_jobs=-1)])
def test_a_model_with_threads_of_its_own_is_told_to_use_one(model):
    models = {"model": make_pipeline(StandardScaler(), model)}
    scores = cross_validate(models, X, Y, measure=lambda fitted, _: {"threads": fitted[-1].n_jobs})
    assert {*scores["model"]["threads"]} == {1}


def test_bad_input():
    with pytest.raises(ValueError, match="all classifiers or all regressors"):
        cross_validate({"a": Ridge(), "b": SVC()}, X, Y)
    with pytest.raises(ValueError, match="each once"):
        repeated_folds(Y, [1, 1])
