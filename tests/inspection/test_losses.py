"""Explanations, rules and exports under losses whose link is not the identity."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.estimators.sizes import small
from tests.inspection.reader import follow
from zoo import estimators
from zoo.inspection import explain, export, rules

RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(RNG.integers(0, 100, 400), "D"),
        "price": RNG.uniform(1, 3, 400).round(2),
        "shop": RNG.choice(["north", "south", "east"], 400),
    }
)
SOLD = RNG.poisson(np.exp(4 - X.price + (X.day.dt.weekday > 4) - (X.shop == "east")))
LOSSES = {"poisson": {}, "quantile": {"quantile": 0.9}}


def fitted(name, loss, rows=X, max_epochs=2):
    kind = getattr(estimators, f"{name}Regressor")
    return kind(loss=loss, **LOSSES[loss], max_epochs=max_epochs, random_state=0, **small(kind)).fit(
        rows, SOLD
    )


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("name", ["SoftTree", "GAL", "MixtureOfExperts", "SoftForest", "GALEnsemble"])
def test_contributions_add_up_to_the_prediction(name, loss):
    model = fitted(name, loss)
    explanations, predicted = explain(model, X[:40]), pytest.approx(model.predict(X[:40]), rel=1e-4, abs=1e-4)
    assert [each.prediction for each in explanations] == predicted
    assert [each.baseline + sum(each.contributions.values()) for each in explanations] == predicted


@pytest.mark.parametrize("loss", LOSSES)
def test_rules_and_their_exports_answer_as_a_tree_with_sharp_gates_does(loss):
    model, namespace = fitted("SoftTree", loss, X[["price", "shop"]], 4), {}
    for parameter in (model.module_.gate_weight, model.module_.gate_bias):
        parameter.data *= 1000
    predicted = model.predict(X)
    assert predicted.std() > SOLD.std() / 3
    for path in ("tree.json", "tree.py"):
        assert export(model, path, X).agreement > 0.95
    exec(Path("tree.py").read_text("utf-8"), namespace)
    exported = [namespace["predict"](row) for row in X.to_dict("records")]
    leaves = [each.leaf_prediction for each in explain(model, X, counterfactuals=False)]
    for answers in (exported, [*map(float, follow(rules(model), X))], leaves):
        assert np.isclose(answers, predicted, rtol=0.02, atol=0.05).mean() > 0.95  # rules are rounded
