"""Exports take headers and cells as the training file has them, or say which they do not."""

import csv
import json
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest

from zoo.checkpoints import load_model
from zoo.cli import main
from zoo.estimators import SoftTreeRegressor
from zoo.inspection import export
from zoo.inspection.exports import json_reader, tree_json

JOBS = {
    "nurse ": 0,
    "NURSE": 0,
    "\tpilot ": 40,
    "Pilot\xa0": 40,
    "cafe\u0301  owner": 80,
    "Café owner": 80,
    " ?": 20,
}
HEADER = ["kind of\njob", " age  (years) ", "price", "hired", "", "pay"]


def read(path, reader=csv.DictReader):
    with Path(path).open(newline="", encoding="utf-8") as file:  # so the first name keeps its byte order mark
        return [*reader(file)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The training file, and the checkpoint of a tree whose gates read every column."""
    folder, rng = tmp_path_factory.mktemp("run"), np.random.default_rng(0)
    rows = []
    for job in rng.choice([*JOBS], 400):
        age, price, day, score = (
            rng.integers(20, 60),
            rng.integers(1000, 4000),
            rng.integers(1, 29),
            rng.normal(),
        )
        pay = JOBS[job] + age + price / 100 + day + 10 * score
        rows.append([job, f" {age}", f"${price:,}", f"{day:02}/03/2024", f"{score:.3f}", f"{pay:.2f}"])
    with (folder / "pay.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([HEADER, *rows])
    options = f"--data.path {folder}/pay.csv --data.target pay --trainer.default_root_dir {folder}"
    assert main(f"fit --config soft_tree {options} --trainer.max_epochs 4".split()) == 0
    return folder / "pay.csv", folder / "version_0/best.ckpt"


def exported(checkpoint, name, capsys):
    capsys.readouterr()
    assert main(["export", str(checkpoint), "--output", name]) == 0
    printed = capsys.readouterr().out
    assert [line.split(":")[0] for line in printed.splitlines() if line.startswith("  ")] == [
        "  price",
        "  hired",
    ]
    assert "  price: '$" in printed and "/03/2024' to " in printed
    return printed


def converted(path):
    """The file's rows, with only the conversions that the command asked for."""
    return [
        row | {"price": float(row["price"][1:].replace(",", "")), "hired": f"2024-03-{row['hired'][:2]}"}
        for row in read(path)
    ]


def as_floats(rows):
    frame = pd.DataFrame(rows).set_axis(
        ["kind of job", "age (years)", "price", "hired", "Unnamed: 4", "pay"], axis=1
    )
    days = (pd.to_datetime(frame.hired) - pd.Timestamp(0)).dt.days
    return frame.assign(hired=days).astype(dict.fromkeys(frame.columns[1:], float)).drop(columns="pay")


def frame_of(path):
    return pd.DataFrame(read(path)).rename(columns={"": "Unnamed: 4"})


def test_onnx_takes_every_spelling_of_training_and_new_padding(run, capsys):
    path, checkpoint = run
    assert "agreement with the model is 1.000" in exported(checkpoint, "model.onnx", capsys)
    session, expected = (
        onnxruntime.InferenceSession("model.onnx"),
        load_model(checkpoint).predict(frame_of(path)),
    )
    rows = as_floats(converted(path))
    jobs = rows["kind of job"]
    assert np.ptp(pd.Series(expected).groupby(jobs).mean()) > 40

    def answers(frame):
        return session.run(None, {name: cells.to_numpy() for name, cells in frame.items()})[0]

    for cells in (jobs, "  " + jobs + " "):
        np.testing.assert_allclose(answers(rows.assign(**{jobs.name: cells})), expected, atol=1e-3)
    gaps = jobs == " ?"
    np.testing.assert_allclose(answers(rows[gaps].assign(**{jobs.name: ""})), expected[gaps], atol=1e-3)
    assert answers(rows[:0]).shape == (0,)
    (lookup,) = (each for each in onnx.load("model.onnx").graph.node if each.op_type == "LabelEncoder")
    assert {text.decode() for each in lookup.attribute for text in each.strings} >= {*JOBS}
    assert "zone" in json.loads(session.get_modelmeta().custom_metadata_map["columns"])[3]


def test_json_lists_every_spelling_of_training(run, capsys):
    path, checkpoint = run
    exported(checkpoint, "tree.json", capsys)
    document = json.loads(Path("tree.json").read_text("utf-8"))
    got = [
        json_reader.leaf_of(document, row)["predict"] for row in as_floats(converted(path)).to_dict("records")
    ]
    assert got == load_model(checkpoint).to_hard_tree().predict(frame_of(path)).tolist()
    assert document["spellings"]["kind of job"][" ?"] is None and document["zones"].keys() == {"hired"}


def test_the_function_takes_the_rows_of_a_csv_reader(run, capsys):
    path, checkpoint = run
    exported(checkpoint, "tree.py", capsys)
    predict, rows = runpy.run_path("tree.py")["predict"], converted(path)
    expected = load_model(checkpoint).to_hard_tree().predict(frame_of(path)).tolist()
    assert [*map(predict, rows)] == expected == [predict([*row.values()]) for row in rows]
    assert (
        predict({f'\ufeff"{name.upper()}"' if name else name: cell for name, cell in rows[0].items()})
        == expected[0]
    )
    with pytest.raises(ValueError, match=r"'(price|hired)' holds '.+'\. Give a"):
        predict(read(path)[0])
    with pytest.raises(KeyError, match="needs one column"):
        predict({"pay": 1})


def test_the_function_does_not_take_one_of_two_columns_of_a_name_for_the_other():
    rng = np.random.default_rng(0)
    Path("rows.csv").write_text(
        "a,a,y\n" + "".join(f"{a},{b},{a - b}\n" for a, b in rng.normal(size=(100, 2)))
    )
    line = "fit --config soft_tree --data.path rows.csv --data.target y --trainer.max_epochs 1"
    assert main(line.split()) == 0
    export(model := load_model("runs/version_0/best.ckpt"), "tree.py")
    predict = runpy.run_path("tree.py")["predict"]
    assert predict(["1", "-1", "2"]) == model.to_hard_tree().predict([[1, -1]])[0]
    with pytest.raises(KeyError, match="two columns of one name"):
        predict(read("rows.csv")[0])


@pytest.fixture(scope="module")
def jobs():
    rows = pd.DataFrame({"job": ["nurse ", "pilot "] * 50})
    return SoftTreeRegressor(max_epochs=4, random_state=0).fit(rows, [0.0, 1.0] * 50).module_, rows


def test_the_check_fails_a_file_that_knows_only_cleaned_cells(jobs, monkeypatch):
    monkeypatch.setattr(tree_json, "spellings", lambda *_: {"": np.nan})
    with pytest.raises(ValueError, match="was not written"):
        export(jobs[0], "tree.json", jobs[1])


def test_a_model_that_recorded_no_spellings_takes_those_of_the_rows(jobs, monkeypatch):
    model, rows = jobs
    encoder = replace(model.schema.encoder, columns=(replace(model.schema.encoder.columns[0], variants=()),))
    monkeypatch.setattr(model, "schema", replace(model.schema, encoder=encoder))
    assert export(model, "tree.json", rows).agreement > 0.99
    assert json.loads(Path("tree.json").read_text())["spellings"]["job"]["pilot "] == "pilot"


def test_the_scores_count_row_weights(jobs):
    model, rows = jobs
    labels = [0.0, 1.0] * 25 + [1.0, 0.0] * 25
    assert export(model, "tree.py", rows, labels).scores["R²"][1] < 0
    assert min(export(model, "tree.py", rows, labels, [1] * 50 + [0] * 50).scores["R²"]) > 0.9
