import csv
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from tests.helpers import quiet_trainer
from zoo import GALNetwork
from zoo.checkpoints import load_model
from zoo.cli.verbs import predict
from zoo.cli.verbs.predict import PredictionWriter, as_text
from zoo.datamodules import IrisDataModule


def read(source):
    return pd.read_csv(source, dtype={"prediction": str, "id": str}, keep_default_na=False)


@pytest.fixture
def line(trained):
    return f"predict --ckpt_path {trained}/best.ckpt --data.path new.csv"


def test_rows_come_back_one_for_one_with_labels_probabilities_and_ids(zoo, trained, loans, line, monkeypatch):
    monkeypatch.setattr(predict, "_BLOCK_CELLS", 30)
    new = loans(25, seed=1).drop(columns="status").assign(id=[f"{n:03d}" for n in range(25)], extra=1)
    new.loc[3, "income"] = np.nan
    new.iloc[:, ::-1].to_csv("new.csv", index=False)
    assert zoo(f"{line} --output out/p.csv --keep id,region") == "Wrote 25 predictions to out/p.csv\n"
    written, model = read("out/p.csv"), load_model(trained / "best.ckpt")
    assert [*written] == ["prediction", "007", "paid", "id", "region"]
    assert [*written.prediction] == [*model.predict(new)] and {*written.prediction} == {"007", "paid"}
    np.testing.assert_allclose(written[["007", "paid"]], model.predict_proba(new), atol=1e-6)
    assert [*written.id] == [*new.id] and [*written.region] == [*new.region]
    assert zoo(f"{line} --keep id --keep region") == Path("out/p.csv").read_text()


def test_unseen_categories_are_counted_beside_the_output(zoo, loans, line):
    loans(5).assign(region=["west", "west", "north", "east", "south"]).to_csv("new.csv", index=False)
    assert "region (3)" in zoo(f"{line} --output p.csv")
    piped = zoo.run(line)
    assert "region (3)" in piped.err and len(read(io.StringIO(piped.out))) == 5


def test_predict_test_and_explain_print_the_record_of_a_file_once(zoo, loans):
    loans().to_csv("loans.csv", index=False)
    zoo("fit --config soft_tree --data.path loans.csv --data.target status --trainer.max_epochs 1")
    new = loans(20).astype({"income": object})
    new.loc[0, "income"], new.loc[1, "income"], new.loc[2, "region"] = "oops", 1e9, "west"
    with pd.ExcelWriter("new.xlsx") as book:
        new.to_excel(book, sheet_name="March", index=False)
        new.to_excel(book, sheet_name="April", index=False)
    for verb in ("predict", "predict --output p.csv", "test", "explain"):
        code, out, err = zoo.run(f"{verb} --ckpt_path runs/version_0/best.ckpt --data.path new.xlsx")
        record = err if verb in ("predict", "explain") else out + err
        assert code == 0
        for words in (
            "income (1, such as 'oops')",
            "region (1)",
            "training range: income (1)",
            "sheet 'March'",
        ):
            assert record.count(words) == 1, (verb, words)


def test_a_checkpoint_alone_predicts_all_rows_of_its_data(zoo, trained):
    assert len(read(io.StringIO(zoo(f"predict --ckpt_path {trained}/best.ckpt")))) == 300
    zoo("fit --config gal --data IrisDataModule --trainer.max_epochs 2")
    written = read(io.StringIO(zoo("predict --ckpt_path runs/version_0/best.ckpt --trainer.precision 64")))
    assert [*written.prediction] == [
        *load_model("runs/version_0/best.ckpt").predict(IrisDataModule().raw()[0])
    ]


def test_numbers_come_back_in_the_targets_units_and_keep_their_sign(zoo):
    x = np.linspace(-1, 1, 80)
    pd.DataFrame({"x": x, "y": 1000 * x - 1e9}).to_csv("line.csv", index=False)
    zoo("fit --config gal --data.path line.csv --data.target y --trainer.max_epochs 4")
    written = pd.read_csv(io.StringIO(zoo("predict --ckpt_path runs/version_0/best.ckpt --data.target y")))
    assert [*written] == ["prediction"]
    np.testing.assert_allclose(written.prediction, 1000 * x - 1e9, rtol=0, atol=150)


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =A1", "\tx", "\r=1", "＝1", "-1\n=A1"])
def test_a_formula_is_made_text(text):
    assert as_text(pa.array([text])).to_pylist() == [f"'{text}"]


@pytest.mark.parametrize(
    "text", ["-1", "-0.5", "+3", "-1e-3", "-1,5", "-5%", "+", "-", "a=b", ">50K", "007", ""]
)
def test_other_text_is_left_alone(text):
    assert as_text(pa.array([text])).to_pylist() == [text]


def test_labels_headers_and_ids_are_all_safe_and_no_two_columns_share_a_name(zoo):
    x = np.linspace(-1, 1, 60)
    ids = ['=HYPERLINK("a","b")', "-7", "two\nlines", *map(str, range(57))]
    labels = np.where(x < 0, "=bad", "prediction")
    pd.DataFrame({"@id": ids, "x": x, "y": labels, "prediction": 1}).to_csv("rows.csv", index=False)
    zoo("fit --config gal --data.path rows.csv --data.target y --data.ignore @id --trainer.max_epochs 3")
    out = zoo("predict --ckpt_path runs/version_0/best.ckpt --keep @id,prediction")
    header, *rows = csv.reader(io.StringIO(out))
    assert header == ["prediction", "p(=bad)", "p(prediction)", "'@id", "input prediction"]
    assert [row[3] for row in rows] == [f"'{ids[0]}", *ids[1:]]
    assert (rows[0][0], rows[-1][0]) == ("'=bad", "prediction")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--output new.csv", "would replace the input"),
        ("--output link.csv", "would replace the input"),
        ("--output {run}/../../loans.csv", "would replace the input"),
        ("--output {run}/best.ckpt", "would replace the input"),
        ("--output p.xlsx", "Try --output p.csv"),
        ("--output .", "Is a folder"),
        ("--output new.csv/p.csv", "new.csv"),
        ("--output p.csv --keep name", "no column 'name'"),
        ("--output p.csv --data.path short.csv", "no column 'income'"),
        ("--output p.csv --data.path header.csv", "no rows"),
        ("--output p.csv --data.target region", "the model predicts 'status'"),
        ("--output p.csv --data.fold 1", "--data.fold would have no effect"),
        ("--output p.csv --trainer.limit_predict_batches 1", "would have no effect"),
        ("--output p.csv --trainer.devices 2 --trainer.accelerator cpu", "one process"),
    ],
)
def test_a_failure_leaves_every_file_as_it_was(zoo, trained, loans, line, options, words):
    loans(9).to_csv("new.csv", index=False)
    loans(9).drop(columns="income").to_csv("short.csv", index=False)
    loans(0).to_csv("header.csv", index=False)
    Path("link.csv").symlink_to("new.csv")
    Path("p.csv").write_text("earlier")
    before = {each: each.read_bytes() for each in Path().iterdir()}
    assert words in zoo.error(f"{line} {options.format(run=trained)}")
    assert {each: each.read_bytes() for each in Path().iterdir()} == before


def test_rows_are_written_as_they_are_read_and_a_late_failure_writes_nothing(zoo, loans, line, monkeypatch):
    loans(2000).to_csv("new.csv", index=False)
    read_rows, sizes = predict.read_rows, []

    def then_fail(*arguments, **options):
        yield from read_rows(*arguments, **options)
        sizes.extend(each.stat().st_size for each in Path().glob(".partial*"))
        raise ValueError("The file is cut short.")

    monkeypatch.setattr(predict, "read_rows", then_fail)
    assert "cut short" in zoo.error(f"{line} --output p.csv")
    assert sizes[0] > 30_000
    assert [each.name for each in Path().iterdir()] == ["new.csv"]


def test_an_output_that_is_not_finite_is_an_error(trained):
    model = load_model(trained / "best.ckpt")
    model.outputs_for_values = lambda values, _: values
    writer = PredictionWriter(io.BytesIO(), model, [])
    with pytest.raises(FloatingPointError, match="row 2 "):
        writer.write(torch.tensor([[0.0, -1.0], [torch.nan, 0.0]]), pd.DataFrame())


def test_a_model_that_knows_no_columns_is_refused(zoo):
    trainer = quiet_trainer(max_epochs=1)
    rows = torch.utils.data.TensorDataset(torch.randn(8, 2), torch.arange(8) % 2)
    trainer.fit(GALNetwork(2, 2), torch.utils.data.DataLoader(rows, batch_size=8))
    trainer.save_checkpoint("bare.ckpt")
    assert "knows no columns" in zoo.error("predict --ckpt_path bare.ckpt --data.path new.csv")
