"""The same cells give the same answer, however they arrive: from any training route, by every other."""

import datetime as dt
import json
import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from zoo.checkpoints import load_model
from zoo.cli import main
from zoo.datamodules import TableDataModule, read_rows
from zoo.estimators import GALRegressor, SoftTreeClassifier, TableEncoder, WeightedKNNClassifier
from zoo.inspection import export

N = 40
COLUMNS = {
    "width": lambda rng: rng.normal(5, 2, N).round(3),
    "count": lambda rng: rng.integers(0, 900, N),
    "gappy": lambda rng: np.where(np.arange(N) % 4, rng.normal(size=N).round(2), np.nan),
    "city": lambda rng: rng.choice(["Zürich", "Paris, FR", "NA", None], N),
    "member": lambda rng: rng.random(N) < 0.5,
    "day": lambda rng: pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 9000, N), "h"),
    "clock": lambda rng: [dt.time(hour, 30) for hour in rng.integers(0, 24, N)],
    "waited": lambda rng: pd.to_timedelta(rng.integers(1, 90, N), "h"),
}


def table(names, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame({name: COLUMNS[name](rng) for name in names})


def arff(frame):
    kinds = {"f": "real", "i": "integer", "b": "{True,False}", "M": "date 'yyyy-MM-dd HH:mm:ss'"}
    head = "".join(
        f"@attribute {name} {kinds.get(cells.dtype.kind, 'string')}\n" for name, cells in frame.items()
    )
    rows = (
        ",".join("?" if pd.isna(cell) else f"'{cell}'" for cell in row)
        for row in frame.astype(object).to_numpy()
    )
    return f"@relation r\n{head}@data\n" + "\n".join(rows)


def sheet(frame):
    from openpyxl import Workbook

    book = Workbook()
    for row in [frame.columns, *frame.astype(object).where(frame.notna(), None).to_numpy()]:
        book.active.append([*row])
    book.save("rows.xlsx")


def saved(frame, route):
    """The frame as a path or as another kind of frame."""
    writers = {
        "csv": lambda: frame.to_csv("rows.csv", index=False, quoting=2 if len(frame.columns) == 1 else 0),
        "txt": lambda: frame.rename(columns=str.upper).to_csv("rows.txt", index=False, sep=";", decimal=","),
        "parquet": lambda: frame.to_parquet("rows.parquet"),
        "xlsx": lambda: sheet(frame),
        "arff": lambda: Path("rows.arff").write_text(arff(frame), encoding="utf-8"),
    }
    if route in writers:
        writers[route]()
        return f"rows.{route}"
    return {
        "frame": lambda: frame,
        "polars": lambda: pl.from_pandas(frame),
        "nullable": frame.convert_dtypes,
    }[route]()


ROUTES = ["frame", "polars", "nullable", "csv", "txt", "parquet", "xlsx", "arff"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=16)
@given(st.lists(st.sampled_from([*COLUMNS]), min_size=2, unique=True), st.sampled_from(ROUTES), st.randoms())
def test_every_route_gives_the_same_features(names, trained_from, random):
    frame = table(["width", *(name for name in names if name != "width")], random.randrange(100))
    reference, data = (
        TableDataModule(saved(frame.assign(y=["p", "q"] * (N // 2)), route), "y")
        for route in ("frame", trained_from)
    )
    for each in (reference, data):
        each.setup()
    expected, encoder = reference.schema.encoder.transform(frame), data.schema.encoder
    shuffled = frame[random.sample([*frame], len(frame.columns))]
    for route in ROUTES:
        source = saved(shuffled, route)
        (chunk,) = read_rows(source, data.schema)
        for rows in [chunk.rows] if isinstance(source, str) else [chunk.rows, source]:
            torch.testing.assert_close(encoder.transform(rows), expected, msg=route)
    for nameless in (frame.to_numpy(), pd.DataFrame(frame.to_numpy()), frame.to_numpy().tolist()):
        torch.testing.assert_close(encoder.transform(nameless), expected)


@pytest.mark.parametrize("names", [["width", "count"], ["width", "city", "day", "member", "gappy"]])
def test_every_interface_gives_the_same_answers(names):
    frame = table(names)
    labels = np.where((frame.width > 5) ^ (frame.get("city", "") == "NA"), "wide", "narrow")
    frame.assign(y=labels).to_csv("train.csv", index=False)
    new = frame[names[::-1]].replace("Zürich", "ZÜRICH")
    options = "--data.path train.csv --data.target y --data.val_fraction 0 --data.test_fraction 0"
    assert main(f"fit --config soft_tree {options} --trainer.accelerator cpu".split()) == 0
    model = load_model(checkpoint := "runs/version_0/best.ckpt")
    expected, hard = model.predict_proba(frame), model.to_hard_tree()

    assert (
        main(f"predict --ckpt_path {checkpoint} --data.path {saved(new, 'xlsx')} --output out.csv".split())
        == 0
    )
    export(model, "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    cells = {name: new[name].to_numpy(float) for name in names if name not in ("city", "member")}
    if "day" in names:
        cells["day"] = ((new.day - pd.Timestamp(0)) / pd.Timedelta(days=1)).to_numpy()
        cells |= {name: new[name].fillna("").astype(str).to_numpy(object) for name in ("city", "member")}
    else:
        order = json.loads(session.get_modelmeta().custom_metadata_map["feature_names"])
        cells = {"rows": new[order].to_numpy(float)}
    for got in (
        model.predict_proba(new),
        SoftTreeClassifier(random_state=0).fit(frame, labels).predict_proba(new),
        pd.read_csv("out.csv")[["narrow", "wide"]],
        session.run(None, cells)[0],
    ):
        np.testing.assert_allclose(got, expected, atol=1e-4)

    export(model, "tree.py")
    function = runpy.run_path("tree.py")["predict"]
    assert [*map(function, new.to_dict("records"))] == [*hard.predict(new)] == [*hard.predict(frame)]
    transformer = TableEncoder().fit(frame)
    np.testing.assert_array_equal(transformer.transform(new), transformer.transform(frame))


def held_out_score(estimator, frame, y):
    data = TableDataModule(frame.assign(y=y), "y", val_fraction=0)
    return estimator.fit(*data.raw("train")).score(*data.raw("test"))


def test_a_dose_in_order_and_postcodes_as_text_are_learnt_from():
    rng, dose = np.random.default_rng(0), np.arange(1, 201)
    assert held_out_score(GALRegressor(random_state=0), pd.DataFrame({"dose": dose}), dose / 7) > 0.99
    postcode = rng.integers(0, 40, 2000)
    frame = pd.DataFrame({"postcode": rng.integers(10_000, 99_999, 40).astype(str)[postcode]})
    y = rng.normal(size=40)[postcode] + rng.normal(0, 0.05, 2000)
    assert held_out_score(GALRegressor(random_state=0), frame, y) > 0.98


def test_copies_with_random_labels_score_at_chance():
    rng = np.random.default_rng(0)
    frame = pd.concat([pd.DataFrame(rng.normal(size=(150, 4))).add_prefix("x")] * 4)
    assert held_out_score(WeightedKNNClassifier(), frame, np.tile(rng.integers(0, 2, 150), 4)) < 0.75
