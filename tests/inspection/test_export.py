import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score

import zoo
from tests.helpers import quiet_trainer
from tests.inspection.tables import COLOUR, INCOME, messy_table, new_rows, with_random_gates
from zoo.callbacks import TreeDeepening
from zoo.datamodules import ArrayDataModule, TableDataModule
from zoo.datamodules.encoding.features import MissingFlag
from zoo.estimators import GALRegressor, SoftTreeClassifier, SoftTreeRegressor
from zoo.inspection import explain, export, rules
from zoo.inspection.exports import tree_json, writing

MODELS = [
    ("HierarchicalMixtureOfExperts", "status", {"depth": 2, "gate_hidden": 4}),
    ("SoftForest", "amount", {"n_trees": 2, "depth": 2, "bins": 3, "loss": "quantile", "quantile": 0.7}),
    ("GALEnsemble", "status", {"n_members": 2}),
    ("OmnivariateDecisionTree", "status", {"kinds": ["nonlinear"]}),
    ("WeightedKNN", "status", {"condense": True, "n_stores": 2}),
]


def run_onnx(path, rows):
    """As a user would: by the file's own metadata."""
    session = onnxruntime.InferenceSession(path)
    metadata, feed = session.get_modelmeta().custom_metadata_map, {}
    for column in json.loads(metadata["columns"]):
        cells = rows[column["name"]]
        if column["kind"] == "date":
            cells = (cells - pd.Timestamp(0)) / pd.Timedelta(days=1)
        text = column["kind"] == "category"
        feed[column["input"]] = np.array([*map(str, cells)], object) if text else cells.to_numpy(float)
    return session.run(None, feed), json.loads(metadata["labels"])


def assert_same_in_onnx(model):
    assert export(model, "model.onnx", messy_table()).agreement == pytest.approx(1)
    for rows in (new_rows(), new_rows(1)):
        outputs, labels = run_onnx("model.onnx", rows)
        assert labels == model.schema.target.classes
        if labels:
            np.testing.assert_allclose(outputs[0], model.predict_proba(rows), atol=1e-5, rtol=0)
            assert outputs[1].tolist() == model.predict(rows).tolist()
        else:
            np.testing.assert_allclose(outputs[0], model.predict(rows), atol=0.1, rtol=0)


@pytest.mark.parametrize(("name", "target", "options"), MODELS)
def test_onnx_matches_on_raw_rows(name, target, options):
    model, table = getattr(zoo, name)(**options), messy_table()
    table["amount"] = 1.7e9 + 1234.5 + 50 * table.amount  # float32 would lose its digits
    # A date and a skewed column take long to trace. All models share the encoder, and the next test has both.
    columns = table.columns[:-2].drop(["joined", INCOME])
    quiet_trainer().fit(model, TableDataModule(table[[*columns, target]], target))
    assert_same_in_onnx(model)


def test_onnx_matches_behind_the_sharp_gates_of_a_deep_tree_and_holds_no_paths():
    model = zoo.SoftDecisionTree(depth=7)
    quiet_trainer(max_epochs=1).fit(model, TableDataModule(messy_table().drop(columns="amount"), "status"))
    model = with_random_gates(model, 1, 0)
    model.gate_weight.data *= 30
    model.gate_bias.data *= 30
    assert_same_in_onnx(model)
    assert b"site-packages" not in Path("model.onnx").read_bytes()
    assert model.training


def test_a_table_of_numbers_goes_in_as_one_matrix():
    rows = np.random.default_rng(0).normal(size=(300, 4)) * [1, 0, 50, 1]
    model = zoo.WeightedKNN(metric="manhattan")
    quiet_trainer(max_epochs=1).fit(model, ArrayDataModule(rows, np.where(rows[:, 2] > 0, 10, -3)))
    assert "made-up rows" in str(export(model, "model.onnx"))
    rows[::3, 0] = np.nan
    probabilities, labels = onnxruntime.InferenceSession("model.onnx").run(None, {"rows": rows})
    np.testing.assert_allclose(probabilities, model.predict_proba(rows), atol=1e-5, rtol=0)
    assert labels.tolist() == model.predict(rows).tolist()
    assert onnx.load("model.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"


@pytest.mark.parametrize(("n_columns", "seed"), [(1, 0), (1, 1), (1, 2), (8, 0)])
def test_the_python_function_and_the_json_are_the_hard_tree(fitted, n_columns, seed):
    model, rows, namespace = with_random_gates(fitted[0], n_columns, seed), new_rows(), {}
    tree = model.to_hard_tree(rows)
    for path in ("tree.py", "tree.json"):
        result = export(model, path, rows)
        assert (result.n_rows, result.agreement) == (len(rows), pytest.approx(tree.agreement))
        assert result.difference < 1e-6
    exec(Path("tree.py").read_text("utf-8"), namespace)
    assert namespace.keys() == {"__builtins__", "predict"}
    as_text = csv.DictReader(rows.to_csv(index=False).splitlines(keepends=True))
    for records in (as_text, rows.iloc[:, :-2].to_numpy().tolist()):
        assert [*map(namespace["predict"], records)] == tree.predict(rows).tolist()
    assert json.loads(Path("tree.json").read_text("utf-8"))["columns"][COLOUR] == "category"


def test_the_python_function_needs_no_library(classifier):
    export(classifier[0], "tree.py")
    row = new_rows(5).iloc[[4]]
    cells = {name: str(cell) for name, cell in row.iloc[0].items()}
    code = f"exec(open('tree.py', encoding='utf-8').read()); print(predict({cells!a}))"
    printed = subprocess.run(
        [sys.executable, "-I", "-S", "-c", code], capture_output=True, text=True, check=True
    )
    assert printed.stdout.strip() == classifier[0].to_hard_tree().predict(row)[0]


def test_the_python_function_does_not_misread_decimal_commas():
    Path("rows.csv").write_text("size;big\n" + "".join(f"{n}.{n}00,5;{n > 5}\n" for n in [*range(1, 10)] * 5))
    model, namespace = zoo.SoftDecisionTree(), {}
    quiet_trainer(TreeDeepening()).fit(model, TableDataModule("rows.csv", "big"))
    export(model, "tree.py")
    exec(Path("tree.py").read_text(), namespace)
    assert namespace["predict"]({"size": 9100.0}) != namespace["predict"]({"size": 9.1})
    assert [namespace["predict"]({"size": text}) for text in ("9100,5", "9,1")] == [
        namespace["predict"]({"size": number}) for number in (9100.5, 9.1)
    ]
    with pytest.raises(ValueError, match="decimal comma"):
        namespace["predict"]({"size": "9.100"})


def test_an_export_that_answers_otherwise_is_not_written(classifier, monkeypatch):
    Path("tree.json").write_text("the old one")
    write = tree_json.write
    monkeypatch.setattr(
        tree_json, "write", lambda *given: write(*given).replace('"weight": ', '"weight": 9e9, "w": ')
    )
    with pytest.raises(ValueError, match="was not written"):
        export(classifier[0], "tree.json")
    assert [(each.name, each.read_text()) for each in Path().iterdir()] == [("tree.json", "the old one")]


def test_what_cannot_be_exported_is_named(classifier, monkeypatch):
    with pytest.raises(ValueError, match=r"'\.onnx', '\.json', '\.py', not '\.pkl'"):
        export(classifier[0], "tree.pkl")
    with pytest.raises(ValueError, match=r"GALNetwork as \.onnx"):
        export(zoo.GALNetwork(2, 2), "net.py")
    with pytest.raises(ValueError, match="no rows to try"):
        export(classifier[0], "tree.py", new_rows()[:0])
    monkeypatch.setattr(writing, "find_spec", lambda name: name != "onnxscript")
    with pytest.raises(ValueError, match=r"needs onnxscript: pip install onnx"):
        export(classifier[0], "tree.onnx")
    assert not [*Path().iterdir()]


@pytest.mark.parametrize("suffix", [".json", ".py"])
def test_a_kind_of_feature_that_a_format_does_not_know_is_refused_by_its_column(
    classifier, suffix, monkeypatch
):
    monkeypatch.setattr(MissingFlag, "role", "unheard of")
    with pytest.raises(ValueError, match=r"cannot compute 'age is missing'\. Train with 'age' under ignore"):
        export(classifier[0], f"tree{suffix}")


def test_an_export_is_scored_beside_its_model():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 2))
    y = x[:, 0] + rng.normal(0, 0.5, 600) > 1.6
    model = SoftTreeClassifier(max_epochs=5, random_state=0).fit(x, y).module_
    done = export(model, "tree.py", x, y)
    expected = [
        average_precision_score(y, each.predict_proba(x)[:, 1]) for each in (model, model.to_hard_tree())
    ]
    assert done.scores["average precision"] == pytest.approx(expected)
    assert f"average precision: model {expected[0]:.3f}, export {expected[1]:.3f}" in str(done)


def test_derived_features_reach_every_export_the_rules_and_the_explanations():
    rng = np.random.default_rng(0)
    shop, at = (
        rng.integers(0, 60, 3000),
        pd.Timestamp("2019") + pd.to_timedelta(rng.uniform(0, 1100, 3000), "D"),
    )
    rows = pd.DataFrame({"shop": [f"s{each}" for each in shop], "at": at.floor("min")})
    calendar = 2 * (at.weekday > 4) + at.hour / 8 + np.sin(at.dayofyear / 58) + 4 * (at.day == 1)
    y = rng.normal(size=60)[shop] + calendar + rng.normal(size=1100)[(at - pd.Timestamp("2019")).days]
    model = (
        SoftTreeRegressor(loss="quantile", quantile=0.7, max_epochs=4, random_state=0).fit(rows, y).module_
    )
    _, dated = model.schema.encoder.columns
    assert len(dated.parts) == 3 and [each.key for each in dated.statistics] == ["calendar day", "day"]

    new = pd.concat([rows[:100], rows[:100].assign(at=rows["at"] + pd.DateOffset(years=5), shop="new")])
    network = GALRegressor(loss="poisson", max_epochs=2, random_state=0).fit(rows, y - y.min())
    assert network.module_.schema.encoder.feature_names == model.schema.encoder.feature_names
    for each, suffix in ((network, "onnx"), (model, "json"), (model, "py")):
        assert export(each, f"model.{suffix}", new).difference < 1e-4
    np.testing.assert_allclose(run_onnx("model.onnx", new)[0][0], network.predict(new), rtol=1e-4, atol=1e-4)
    assert json.loads(Path("model.json").read_text())["effects"]["effect of shop"]["table"].keys() == {
        *rows.shop
    }
    text = " ".join(rules(model.to_hard_tree()).split())
    assert all(
        each in text for each in ("[at is a Sunday]", "hour(at)", "effect(shop) is: s", "days(at) stops at")
    )
    assert any(each.counterfactual for each in explain(model, rows[:5], toward=float(np.median(y))))


@pytest.mark.parametrize("suffix", [".py", ".json"])
@pytest.mark.parametrize("hour", [1, 5, 11, 16, 20])
def test_a_row_on_the_very_hour_of_a_question_goes_one_way_in_the_tree_and_its_export(hour, suffix):
    rows = pd.DataFrame({"at": pd.date_range("2023-03-01", periods=300, freq="5h")})
    tree = (
        SoftTreeClassifier(max_epochs=1, grow=False, prune=False).fit(rows, rows["at"].dt.hour > 11).module_
    )
    (feature,) = (each for each in tree.schema.encoder.features if each.role == "hour")
    tree.gate_weight.data[0] = tree.gate_weight.new_tensor(
        [each == feature for each in tree.schema.encoder.features]
    )
    tree.gate_bias.data[0] = (feature.mean - hour) / feature.sd
    assert (tree.to_hard_tree().apply(rows) == (rows["at"].dt.hour > hour)).all()
    assert export(tree, f"tree{suffix}", rows).difference < 1e-6


def test_onnx_carries_intervals_with_their_bands_and_their_rounding():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 2))
    y = rng.poisson(np.exp(1 + X[:, 0]))
    model = GALRegressor(intervals=True, val_fraction=0.5, max_epochs=2, random_state=0).fit(X, y)
    assert model.module_.schema.intervals.bands
    export(model, "model.onnx", X[:200])
    session = onnxruntime.InferenceSession("model.onnx")
    (ends,) = session.run(["interval"], {"rows": X})
    assert session.get_modelmeta().custom_metadata_map["coverage"] == "0.9"
    assert np.isclose(ends, model.predict_interval(X), atol=1e-3).mean() > 0.999
    with pytest.raises(ValueError, match="needs 9,999 held-out rows"):
        export(model, "model.onnx", coverage=0.9999)
