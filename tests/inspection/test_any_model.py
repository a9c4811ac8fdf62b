"""Explanations of models other than the soft tree, and estimators in place of modules."""

from dataclasses import replace
from itertools import product
from math import comb

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

from tests.estimators.sizes import small
from tests.inspection.tables import messy_table, new_rows
from zoo import GALNetwork, estimators
from zoo.cli import main
from zoo.inspection import Overview, explain, feature_importances, rules
from zoo.models.base import schema_of

TABLE = messy_table(200)
X = TABLE.drop(columns=["amount", "status"])


class Formula(GALNetwork):
    def forward(self, x):
        return 3 * x[:, :1] + (x[:, 1:2] > 0.5) + x[:, 2:3] * x[:, 3:4]


@pytest.mark.filterwarnings("ignore::zoo.datamodules.DataWarning", "ignore:The tree is still one leaf")
@pytest.mark.parametrize(
    "name", [each for each in estimators.__all__ if each.endswith(("Classifier", "Regressor"))]
)
def test_every_models_contributions_add_up_to_its_prediction(name):
    kind, numbers = getattr(estimators, name), name.endswith("Regressor")
    model = kind(max_epochs=1, random_state=0, **small(kind))
    model.fit(X[:80], TABLE["amount" if numbers else "status"][:80])
    rows = new_rows(20)
    explanations = explain(model, rows)
    answers = model.predict(rows) if numbers else model.predict_proba(rows).max(1)
    assert [each.baseline + sum(each.contributions.values()) for each in explanations] == pytest.approx(
        answers, rel=1e-4
    )
    predicted = pytest.approx(answers, rel=1e-4) if numbers else model.predict(rows).tolist()
    assert [each.prediction for each in explanations] == predicted
    assert all(each.contributions.keys() <= {*X} - {"constant"} for each in explanations)


@pytest.mark.parametrize("n_columns", [4, 9, 2100])
def test_sums_steps_and_products_are_shared_out_exactly(n_columns):
    (each,) = explain(
        Formula(n_columns, 1), [[1, 1, 2, 3] + [1] * (n_columns - 4)], background=np.zeros((1, n_columns))
    )
    assert each.contributions == pytest.approx({"x0": 3, "x1": 1, "x2": 3, "x3": 3})
    assert str(each) == "10\n  from the average 0: x0 +3, x2 +3, x3 +3, x1 +1"


def test_columns_that_act_together_alike_get_nearly_alike_and_each_row_its_own():
    model, rows = Formula(6, 1), np.array([[1.0] * 6, [0, 1, 1, 1, 1, 1]])
    model.forward = lambda x: x[:, :3].prod(1, keepdim=True) + x[:, 5:]
    first, second = explain(model, rows, background=[[0] * 6])
    assert first.contributions == pytest.approx({"x0": 1 / 3, "x1": 1 / 3, "x2": 1 / 3, "x5": 1}, abs=0.12)
    assert second.contributions == {"x5": 1} and [first] == explain(model, rows[:1], background=[[0] * 6])


def exact_shapley_values(model, rows, background):
    """Of the last class's probability, by the definition: from every set of columns and every background row."""
    n = rows.shape[1]
    worth = {}
    for known in product([False, True], repeat=n):
        mixed = np.where(known, rows[:, None], background).reshape(-1, n)
        worth[known] = model.predict_proba(mixed)[:, -1].reshape(len(rows), -1).mean(1)
    values = np.zeros(rows.shape)
    for known, at in product(worth, range(n)):
        if not known[at]:
            gain = worth[(*known[:at], True, *known[at + 1 :])] - worth[known]
            values[:, at] += gain / (n * comb(n - 1, sum(known)))
    return values


@pytest.mark.parametrize("name", ["SoftTree", "GAL", "MixtureOfExperts", "SoftForest", "GALEnsemble"])
def test_a_models_contributions_are_near_its_shapley_values(name):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(600, 4))
    rows[:, 1] = rows[:, 0] + rows[:, 1] / 3  # only the small difference tells
    odds = 5 * (rows[:, 1] - rows[:, 0]) + 2 * np.abs(rows[:, 2]) - 1.5
    model = getattr(estimators, f"{name}Classifier")(max_epochs=2, random_state=0)
    module = model.fit(rows, odds + rng.logistic(size=600) > 0).module_
    expected = exact_shapley_values(module, rows[:50], rows[-100:])
    options = {"background": rows[-100:], "label": True, "counterfactuals": False}
    found = [explain(module, rows[:50], **options)]
    own = module.forward
    module.forward = lambda x: own(x)  # someone else's forward gets sampled orders
    for explanations in [*found, explain(module, rows[:50], **options)]:
        got = [[each.contributions.get(f"x{at}", 0) for at in range(4)] for each in explanations]
        # Integrated gradients share out an interaction otherwise. Over six seeds, GAL is 0.14 to 0.32 away.
        assert np.abs(got - expected).sum() < 0.35 * np.abs(expected).sum()


def test_contributions_add_up_to_an_answer_that_is_held_at_the_floor():
    model = Formula(4, 1)
    model.schema = replace(schema_of(model), target=replace(schema_of(model).target, mean=2.0, floor=0.0))
    (each,) = explain(model, [[-3, 1, 0, 0]], background=[[0] * 4])
    assert (each.prediction, each.baseline) == (0, 2)
    # x0 takes the answer from 2 or 3 to 0, and x1 adds 1 only if it comes first.
    assert each.contributions == pytest.approx({"x0": -2.5, "x1": 0.5})


def test_an_effect_says_in_which_direction_a_column_moves_the_answer():
    rows = np.random.default_rng(0).uniform(-1, 1, (300, 4))
    model = Formula(4, 1)
    model.forward = lambda x: x[:, :1] - x[:, 1:2] + x[:, 2:3].abs()
    effects = Overview(model, held_out=(rows, rows[:, 0])).effects
    assert effects.keys() == {"x0", "x1", "x2"}
    assert [str(effects[name]).split()[1] for name in sorted(effects)] == ["rises", "falls", "is"]
    assert np.diff(effects["x0"].answers) == pytest.approx(np.diff(effects["x0"].values), abs=1e-5)


def test_an_estimator_stands_for_its_module_and_brings_what_it_knows():
    model = estimators.SoftTreeRegressor(max_epochs=3, random_state=0).fit(X[:150], TABLE.amount[:150])
    assert rules(model) == rules(model.module_) == rules(model.to_hard_tree())
    assert [*feature_importances(model).values()] == model.feature_importances_.tolist()
    assert feature_importances(model, X) == feature_importances(model.module_, X)
    overview = Overview(model, held_out=(X[150:], TABLE.amount[150:]))
    assert overview.scorecard.comparison["R²"][0] == pytest.approx(
        model.score(X[150:], TABLE.amount[150:]), abs=1e-4
    )
    assert (overview.history, overview.notes) == (model.history_, [])
    model.save("model.ckpt")
    loaded = Overview.load("model.ckpt")
    assert (loaded.importances, loaded.data_summary) == (overview.importances, overview.data_summary)


def test_a_tree_is_explained_alike_without_the_search_for_a_change(classifier):
    (searched,), (quick,) = (explain(classifier[0], X[:1], counterfactuals=each) for each in (True, False))
    assert quick == replace(searched, counterfactual=None, searched=False)
    assert str(quick) == str(searched).rpartition("\n")[0]


def test_nothing_matters_to_a_constant_target():
    model = estimators.GALRegressor(max_epochs=1).fit(X, [3.0] * len(X))
    overview = Overview(model, held_out=(X, [3.0] * len(X)))
    assert overview.importances == {}
    assert overview.scorecard.comparison == {"RMSE": (0, 0), "MAE": (0, 0)}


def test_the_command_explains_a_network(capsys):
    estimators.GALClassifier(max_epochs=1, random_state=0).fit(X, TABLE.status).save("model.ckpt")
    X[:2].to_parquet("rows.parquet")
    assert main(["explain", "model.ckpt", "--data.path", "rows.parquet"]) == 0
    assert capsys.readouterr().out.count("from the average") == 2


def test_what_cannot_be_inspected_is_named():
    with pytest.raises(NotFittedError):
        explain(estimators.GALClassifier(), X)
    with pytest.raises(TypeError, match="not a Pipeline"):
        Overview(make_pipeline(estimators.GALClassifier()))
    with pytest.raises(ValueError, match="Only a SoftDecisionTree has rules"):
        rules(GALNetwork(2, 2))
    with pytest.raises(TypeError, match="held_out"):
        Overview(GALNetwork(2, 2), X)
    with pytest.raises(ValueError, match="a label for each"):
        Overview(GALNetwork(2, 2), held_out=(X, [0]))
