"""scikit-learn's own checks, on every estimator."""

import pytest
from sklearn.base import clone, is_regressor
from sklearn.utils import estimator_checks

from zoo import estimators as e

WEIGHTS_AS_REPEATS = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]
MINI_BATCHES = "a repeated row lands in several mini-batches, and a weighted one in one"
NODE_FOLDS = "a repeated row lands in several of a node's random folds, and a weighted one in one"
# All run under their default optimizers. A batch size makes an epoch one pass, which on the checks' tiny tables is
# a few steps. That is enough for every check but the one that asks a regressor for an R², which gets a default epoch.
ONE_PASS = {"max_epochs": 1, "batch_size": 16}
ASKS_FOR_R2 = "check_regressors_train"


@pytest.mark.parametrize(
    ("estimator", "reason"),
    [
        (e.SoftTreeClassifier(depth=2, **ONE_PASS), MINI_BATCHES),
        (e.SoftTreeRegressor(**ONE_PASS), MINI_BATCHES),
        (e.GALClassifier(**ONE_PASS), MINI_BATCHES),
        (e.GALRegressor(**ONE_PASS), MINI_BATCHES),
        (e.MixtureOfExpertsClassifier(**ONE_PASS), MINI_BATCHES),
        (e.MixtureOfExpertsRegressor(**ONE_PASS), MINI_BATCHES),
        (e.SoftForestClassifier(n_trees=2, depth=2, **ONE_PASS), MINI_BATCHES),
        (e.SoftForestRegressor(n_trees=2, depth=2, **ONE_PASS), MINI_BATCHES),
        (e.GALEnsembleClassifier(n_members=2, **ONE_PASS), MINI_BATCHES),
        (e.GALEnsembleRegressor(n_members=2, **ONE_PASS), MINI_BATCHES),
        (e.OmnivariateTreeClassifier(kinds=["univariate", "linear"]), NODE_FOLDS),
        (e.WeightedKNNClassifier(), None),
        (e.TableEncoder(), None),
    ],
    ids=lambda value: type(value).__name__ if hasattr(value, "fit") else "",
)
def test_passes_scikit_learns_checks(estimator, reason):
    expected = dict.fromkeys(WEIGHTS_AS_REPEATS, reason) if reason else {}
    expected[ASKS_FOR_R2] = "it is run again below, with more steps"
    results = estimator_checks.check_estimator(
        estimator, expected_failed_checks=expected, on_fail=None, on_skip=None
    )
    assert len(results) > 40
    assert {each["check_name"]: each["exception"] for each in results if each["status"] == "failed"} == {}
    if is_regressor(estimator):
        checks = estimator_checks.estimator_checks_generator(clone(estimator).set_params(batch_size=None))
        again = [(model, check) for model, check in checks if check.func.__name__ == ASKS_FOR_R2]
        assert again
        for model, check in again:
            check(model)


@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_transformer_get_feature_names_out,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_set_output_transform_pandas,
    ],
)
def test_the_encoder_names_its_features_as_scikit_learn_asks(check):
    check("TableEncoder", e.TableEncoder())
