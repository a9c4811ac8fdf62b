import json

import numpy as np
import pandas as pd
import pytest
import torch

from tests.inspection.reader import follow
from tests.inspection.tables import COLOUR, COLOURS, INCOME, messy_table, new_rows, with_random_gates
from zoo import GALNetwork, SoftDecisionTree
from zoo.inspection import explain, feature_importances, rules


def changed(rows, explanations):
    records = rows.to_dict("records")
    for record, each in zip(records, explanations, strict=True):
        for name, change in (each.counterfactual.changes if each.counterfactual else {}).items():
            record[name] = pd.Timestamp(change["to"]) if name == "joined" else change["to"]
    return pd.DataFrame(records)


def two_gates(weight, bias, leaves):
    """Gate 1 hangs on the right of gate 0. The leaves are left, right-left and right-right."""
    model = SoftDecisionTree(len(weight[0]), 2)
    for edit in model.split([1], torch.zeros(1, len(weight[0])), torch.zeros(1, 1), torch.zeros(1, 2, 2)):
        if edit.module is model.router:
            model.router.set_extra_state(edit.value)
    tensors = {"gate_weight": weight, "gate_bias": [[each] for each in bias], "leaf_values": leaves}
    model.load_state_dict(
        model.state_dict() | {name: torch.tensor(each).float() for name, each in tensors.items()}
    )
    return model


@pytest.mark.parametrize("sharpness", [1, 30])
def test_contributions_add_up(fitted, sharpness):
    model, rows = with_random_gates(fitted[0], 8, 0), new_rows(60)
    model.gate_weight.data *= sharpness
    logits = model.gate_logits(model.schema.encoder.transform(rows)).detach()
    for row, (each, label) in enumerate(zip(explain(model, rows), model.predict(rows), strict=True)):
        assert each.prediction == label
        explained = each.prediction if each.probability is None else each.probability
        assert each.baseline + sum(each.contributions.values()) == pytest.approx(explained, rel=1e-4)
        assert each.contributions.keys() <= {*rows.columns} - {"constant"}
        assert np.prod([step.probability for step in each.path]) == pytest.approx(each.leaf_probability)
        for step in each.path:
            assert step.baseline + sum(step.contributions.values()) == pytest.approx(step.logit)
            assert abs(step.logit) == pytest.approx(abs(logits[step.gate, row].item()), abs=1e-3)


def test_the_path_asks_the_printed_questions(classifier):
    model, rows = with_random_gates(classifier[0], 2, 0), messy_table(40)
    text = rules(model.to_hard_tree())
    for row, each in enumerate(explain(model, rows)):
        for step in (step for step in each.path if step.probability > 0.6):
            assert f"if {step.question}:" in " ".join(text.split())
            alone = (
                f"if {step.question}:\n    predict yes\nelse:\n    predict no\n\n" + text.partition("\n\n")[2]
            )
            assert follow(alone, rows[row : row + 1]) == [step.answer]


@pytest.mark.parametrize("n_columns", [None, 1, 3])
def test_counterfactuals_flip_the_answer_and_could_exist(classifier, n_columns):
    model, data = classifier
    model = with_random_gates(model, n_columns, 1) if n_columns else model
    rows, train = new_rows(), data.raw("train")[0]
    explanations = explain(model, rows, freeze=["age", "constant"])
    flips = [each.counterfactual for each in explanations]
    stuck = rows[[flip is None for flip in flips]]
    for age, label in zip(stuck.age, model.predict(stuck) if len(stuck) else (), strict=True):
        assert (model.predict(train.dropna().assign(age=age)) == label).all(), (
            "a change was there to be found"
        )
    for before, after, flip in zip(
        model.predict(rows), model.predict(changed(rows, explanations)), flips, strict=True
    ):
        assert after == before if flip is None else before != after == flip.prediction
        for name, change in flip.changes.items() if flip else ():
            assert name != "age"
            if name in (COLOUR, "member"):
                assert change["to"] in [*COLOURS, "true", "false"]
            else:
                value = pd.Timestamp(change["to"]) if name == "joined" else change["to"]
                assert train[name].min() <= value <= train[name].max()
                assert name != "joined" or value == value.normalize()


def test_a_whole_column_changes_to_the_nearest_whole_number_that_flips(classifier):
    model, rows = classifier[0], messy_table(200).dropna(subset="age")
    explanations = explain(model, rows, freeze=[*rows.columns.drop(["age", "status", "amount"])])
    ages = np.arange(18, 80)
    tried = model.predict_proba(rows.loc[rows.index.repeat(len(ages))].assign(age=np.tile(ages, len(rows))))
    assert sum(each.counterfactual is not None for each in explanations) > 50
    for each, age, chances in zip(
        explanations, rows.age, tried.reshape(len(rows), len(ages), -1), strict=True
    ):
        # A flip by a mere rounding error does not count.
        lead = np.log(chances.max(1) / chances[:, model.schema.target.classes.index(each.prediction)])
        distances = np.abs(ages - age)[lead > 1e-4]
        assert (each.counterfactual is None) == (not len(distances))
        if each.counterfactual:
            new = each.counterfactual.changes["age"]["to"]
            assert isinstance(new, int)
            assert abs(new - age) == distances.min()


def test_two_sharp_gates_need_two_changes_and_get_no_third():
    model = two_gates([[200, 0, 0], [0, 200, 1]], [-200, -200], [[3, 0], [3, 0], [0, 3]])
    (each,) = explain(model, np.zeros((1, 3)))
    changes = each.counterfactual.changes
    assert changes.keys() == {"x0", "x1"}
    assert all(1 <= change["to"] < 1.05 for change in changes.values())
    assert "no change was found" in str(explain(model, np.zeros((1, 3)), freeze="x0")[0])
    assert explain(model, np.zeros((1, 3)), freeze=["x0", "x1", "x2"])[0].counterfactual is None


def test_a_narrow_band_is_not_stepped_over():
    model = two_gates([[500], [500]], [-505, -520], [[3, 0], [0, 3], [3, 0]])
    assert 1.01 <= explain(model, [[-2.0]])[0].counterfactual.changes["x0"]["to"] <= 1.04


def test_a_change_may_take_many_columns():
    model = two_gates([[1] * 40, [0] * 40], [-61, 0], [[3, 0], [0, 3], [0, 3]])
    assert len(explain(model, np.zeros((1, 40)))[0].counterfactual.changes) == 21


def test_it_says_when_the_main_leaf_and_the_mixture_disagree():
    model = two_gates([[1], [0]], [0, 0], [[9, 0], [0, 9], [0, 9]])
    torn, clear = explain(model, [[0.3], [-3.0]])
    assert (torn.prediction, torn.leaf_prediction, torn.leaf_disagrees) == (1, 0, True)
    assert "disagree" in str(torn)
    assert "disagree" not in str(clear)


def test_toward_a_label(classifier):
    explanations = explain(classifier[0], new_rows(50), toward="so so")
    assert {each.counterfactual.prediction for each in explanations if each.prediction != "so so"} == {
        "so so"
    }
    with pytest.raises(ValueError, match="no class 'fine'"):
        explain(classifier[0], new_rows(2), toward="fine")


@pytest.mark.parametrize("toward", [None, "600"])
def test_a_regression_change_crosses_a_level(regressor, toward):
    model, rows = regressor[0], new_rows(50)
    level = float(toward or model.schema.target.mean)
    after = model.predict(changed(rows, explain(model, rows, toward=toward)))
    assert ((model.predict(rows) > level) != (after > level)).all()


def test_explanations_are_plain_and_printable(fitted):
    model, rows, state = fitted[0], new_rows(30).assign(tiny=np.inf), torch.get_rng_state()
    explanations = explain(model, rows)
    assert torch.equal(state, torch.get_rng_state())
    assert model.dtype == torch.float32
    assert json.loads(json.dumps([each.to_dict() for each in explanations], allow_nan=False))[0]["path"]
    assert all(str(each).replace("\n", "").isprintable() for each in explanations)
    assert explain(model, rows[:0]) == []


def test_a_single_leaf_has_nothing_to_explain():
    (each,) = explain(SoftDecisionTree(2, 2, depth=0), [[1, 2]])
    assert (each.path, each.contributions, each.counterfactual) == ([], {}, None)


def test_bad_requests_are_named(classifier):
    with pytest.raises(ValueError, match="Did you mean 'member'"):
        explain(classifier[0], new_rows(2), freeze=["membre"])
    with pytest.raises(ValueError, match="not a GALNetwork"):
        explain(GALNetwork(2, 2), [[1, 2]], freeze="x0")
    with pytest.raises(ValueError, match="at least 2 rows"):
        feature_importances(classifier[0], new_rows(1))


@pytest.mark.parametrize("with_rows", [True, False])
def test_importances_find_the_columns_that_made_the_target(fitted, with_rows):
    importances = feature_importances(fitted[0], messy_table() if with_rows else None)
    assert [*importances] == [*messy_table().columns[:-2]]
    assert sum(importances.values()) == pytest.approx(1)
    assert importances["constant"] == 0
    assert {*sorted(importances, key=importances.get)[-3:]} == {"age", INCOME, COLOUR}
