import gzip
import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from tests.datamodules.support import features, loaded, write
from zoo.datamodules import ArrayDataModule, DataReport, TableDataModule, read_rows
from zoo.datamodules.reading import spool
from zoo.datamodules.reading.formats import delimited

RNG = np.random.default_rng(0)
LOANS = pd.DataFrame(
    {
        "id": [f"{at:03}" for at in range(40)],
        "amount": RNG.uniform(500, 9000, 40).round(2),
        "rate": np.where(np.arange(40) % 9 == 2, np.nan, RNG.uniform(1, 9, 40).round(3)),
        "opened": pd.date_range("2024-01-05", periods=40, freq="3D"),
        "city": ["Zürich", "Paris, FR", "São Paulo", "Zürich"] * 10,
        "status": ["paid", "réglé"] * 20,
    }
)
CSV = LOANS.to_csv(index=False)
HEADER, *LINES = CSV.splitlines(keepends=True)


@pytest.fixture(scope="module")
def clean():
    return loaded(LOANS)


def assert_reads_like(clean, path):
    data = loaded(path)
    assert data.classes == clean.classes
    assert data.feature_names == clean.feature_names
    torch.testing.assert_close(data.train_rows[:2], clean.train_rows[:2])
    torch.testing.assert_close(features(path, clean.schema), clean.schema.encoder.transform(LOANS))


SAVED_AS = {
    "plain": CSV,
    "tabs": LOANS.to_csv(index=False, sep="\t"),
    "spaces": LOANS.to_csv(index=False, sep=" ", na_rep="?").replace(" 2024", "    2024"),
    "padded": LOANS.to_csv(index=False, sep="|", quoting=1).replace("|", ", "),
    "german": LOANS.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y"),
    "thousands": LOANS.assign(amount=LOANS.amount.map("{:,}".format)).to_csv(index=False),
    "american": LOANS.to_csv(index=False, date_format="%m/%d/%Y", na_rep="NA"),
    "windows": CSV.replace("\n", "\r\n").encode("cp1252"),
    "utf16": CSV.encode("utf-16"),
    "bom": CSV.encode("utf-8-sig"),
    "decomposed": CSV.replace("ü", "u\u0308", 3).replace("é", "e\u0301", 2),
    "title": "Loans, by status\n\nExported:,today,,,,\n" + CSV,
    "title like the target": "status\n\n" + CSV,
    "comment and footer": "# id, amount, rate, opened, city, status\n" + CSV + "\nSource: the bank, 2024\n",
    "with a shuffled index": LOANS.set_axis(RNG.permutation(40)).to_csv(),
    "declared": "sep=|\n" + LOANS.to_csv(index=False, sep="|"),
    "units": HEADER + ",$,%,,,\n" + "".join(LINES),
    "empty rows": CSV.replace("\n010", "\n\n  \n010") + ",,,,,\n,,,,,\n",
    "stray spaces": CSV.replace(",paid", ", paid ").replace("amount", " amount "),
    "joined": HEADER + "".join(LINES[:9]) + HEADER + "".join(LINES[9:]),
    "trailing separators": HEADER + "".join(line.replace("\n", ",\n") for line in LINES),
    "r": HEADER + "".join(f"{at},{line}" for at, line in enumerate(LINES, 1)),
}


@pytest.mark.parametrize("how", SAVED_AS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(clean, how):
    assert_reads_like(clean, write(SAVED_AS[how]))


def test_every_format_reads_alike(clean):
    assert_reads_like(clean, write(gzip.compress(CSV.encode()), "t.CSV.GZ"))
    LOANS.set_axis(np.arange(40) ** 2).to_parquet("t.parquet")
    assert_reads_like(clean, "t.parquet")
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame({"Read me": ["Loans"]}).to_excel(book, sheet_name="cover")
        LOANS.to_excel(book, sheet_name="loans", index=False, startrow=2, startcol=1)
    assert_reads_like(clean, "t.xlsx")
    with pytest.raises(ValueError, match="no sheet 'x', only 'cover', 'loans'"):
        loaded("t.xlsx", sheet="x")
    kinds = ["string", "numeric", "real", "date 'yyyy-MM-dd'", "string", "{paid,réglé}"]
    attributes = "".join(f"@attribute {name} {kind}\n" for name, kind in zip(LOANS, kinds, strict=True))
    rows = LOANS.to_csv(index=False, header=False, na_rep="?").replace("São Paulo", "'São Paulo'")
    assert_reads_like(clean, write(f"% Loans\n@relation loans\n{attributes}@data\n{rows}", "t.arff"))


@pytest.mark.parametrize("text", ["réglé \x1b[0m", "°±§", "64 ℃ ㎡", "Ã©", "東京"])
def test_valid_utf8_is_always_read_as_such(text):
    assert text in loaded(write(CSV.replace("paid", text))).classes


def test_totals_empty_rows_and_slips_are_dealt_with_and_reported():
    text = CSV.replace(str(LOANS.amount[5]), "about 9").replace("\n010", "\n,,,,,\n010")
    summary = loaded(write(text + "040,1,1,,Rome,?\nTotal,99999,,,,\n")).summary()
    assert summary[:2] == [
        "Rows: 40 (29 to train, 3 to validate, 8 to test)",
        "Task: classification of 'status', 2 classes: 'paid', 'réglé'",
    ]
    assert {
        "Numbers: amount, rate",
        "Dates: opened",
        "Categories: city (3)",
        "Left out: id (identifier)",
    } < set(summary)
    assert summary[-2:] == [
        "Unreadable cells, taken as missing: amount (1, such as 'about 9')",
        "Rows left out: 1 of totals in table.csv, 1 with no label",
    ]


def test_a_file_without_a_header(clean):
    data = loaded(write("".join(LINES)), "last")
    assert torch.equal(data.train_rows.x, clean.train_rows.x)
    assert loaded("table.csv", 2).schema.target.name == "column2"
    for line in (LINES[3], LINES[3].rsplit(",", 1)[0]):
        assert torch.equal(features(write(line), data.schema), clean.schema.encoder.transform(LOANS[3:4]))
    with pytest.raises(ValueError, match="2 columns, but training had 5"):
        features(write("1,2"), data.schema)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("colour,size\nred,big\nblue,small\nred,small\n", ["colour", "size"]),
        ("red,big\nblue,small\nred,small\n", ["column1", "column2"]),
        ("0,1,y\n.5,.1,a\n.2,.3,b\n", ["0", "1", "y"]),
        ("a,a,,y\n1,2,3,p\n4,5,6,q\n", ["a", "a (2)", "Unnamed: 2", "y"]),
        ("1,,,,p\n1,2,3,4,p\n4,5,6,7,q\n", [f"column{at}" for at in range(1, 6)]),
    ],
)
def test_the_header_is_found_without_a_name_to_look_for(text, names):
    data = loaded(write(text), "last", val_fraction=0, test_fraction=0)
    assert data.schema.layout["columns"] == names
    assert len(data.train_rows.x) == text.count("\n") - (names[0] != "column1")


@pytest.mark.parametrize(
    "labels", [[5, 7], ["007", "7"], ["TRUE", "FALSE"], ["hid", "hId"], ["1.0", "2.50"], ["None", "x"]]
)
def test_labels_come_back_as_written(labels):
    assert set(loaded(write(LOANS.assign(status=labels * 20).to_csv())).classes) == set(labels)


def test_typed_labels_keep_their_type():
    for labels in ([5, 7, None, 7], [True, False, None, True], ["5", "7", None, "7"]):
        classes = loaded(LOANS.assign(status=pd.array(labels * 10))).classes
        assert repr(classes) == repr(sorted(labels[:2]))


def test_a_numeric_target_with_decimal_commas():
    data = loaded(write(SAVED_AS["german"]), "rate")
    assert data.raw()[1].tolist() == LOANS.rate.dropna().tolist()
    assert "regression of 'rate'" in data.summary()[1]


def test_an_ambiguous_number_asks_for_the_option():
    path = write("x;y\n" + "1,234;a\n987;b\n" * 5)
    with pytest.raises(ValueError, match=r"'1,234' in 'x' .* set decimal"):
        loaded(path, "y")
    data = loaded(path, "y", decimal=",")
    assert data.raw()[0].x[0] == 1.234
    assert loaded(path, "y", decimal=".").raw()[0].x[0] == 1234
    assert next(read_rows(write("x;z\n1,500;1\n"), data.schema)).rows.x[0] == 1.5
    assert next(read_rows(write("x,z\n1.500,1\n"), data.schema)).rows.x[0] == 1.5
    assert next(read_rows(write("x\n2,5\n"), data.schema)).rows.x[0] == 2.5


def test_separate_files_weights_and_column_roles():
    frame = LOANS.assign(w=np.arange(1.0, 41), grade=[1, 2] * 20)
    frame[:30].to_csv("train.csv", index=False)
    frame[30:34].drop(columns="opened").to_parquet("val.parquet")
    frame.iloc[34:, ::-1].to_csv("test.csv", index=False, sep=";", decimal=",")
    data = loaded(
        "train.csv",
        val_path="val.parquet",
        test_path="test.csv",
        weight="w",
        ignore="opened,rate",
        categorical=["grade"],
    )
    assert [len(rows) for rows in data.indices.values()] == [30, 4, 6]
    assert [name for name in data.feature_names if "city" not in name] == ["amount", "grade=1", "grade=2"]
    assert torch.equal(data.test_rows.x, data.schema.encoder.transform(frame[34:]))
    np.testing.assert_allclose(data.train_rows.weight, frame.w[:30] / 15.5, rtol=1e-6)


def test_a_test_file_alone_scores_a_trained_model():
    on_array = ArrayDataModule(LOANS[["amount", "rate"]].to_numpy(), LOANS.status)
    on_array.setup()
    for trained, frame in ((loaded(LOANS, "amount"), LOANS), (on_array, LOANS[["amount", "status", "rate"]])):
        data = TableDataModule(test_path=write(frame.to_csv(index=False, sep=";", decimal=",")))
        data.use_schema(trained.schema)
        assert "(0 to train, 0 to validate, 40 to test)" in data.summary()[0]
        rows, labels = trained.raw()
        assert torch.equal(data.test_rows.x, trained.schema.encoder.transform(rows))
        assert torch.equal(data.test_rows.y, trained.schema.target.encode(labels))
    with pytest.raises(ValueError, match="give a path"):
        data.train_dataloader()
    with pytest.raises(ValueError, match="trained on an array of 2"):
        features(write(CSV), on_array.schema)


def test_openml_goes_through_scikit_learn_and_its_other_targets_are_no_features(monkeypatch, clean):
    def fetch(data_id, as_frame):
        if data_id != 31:
            raise OSError("offline")
        return SimpleNamespace(
            frame=LOANS.astype({"status": "category"}).assign(loss=LOANS.rate),
            target_names=["status", "loss"],
        )

    monkeypatch.setattr("sklearn.datasets.fetch_openml", fetch)
    assert loaded(None, None, openml_id=31).schema == clean.schema
    with pytest.raises(ValueError, match="OpenML data set 2: offline"):
        loaded(None, None, openml_id=2)


def test_prediction_rows_match_the_file_one_for_one(clean):
    text = "CITY,extra,rate,opened,amount,id\nRome,1,x,01/02/2024,1.50,007\n,,,,,\nZürich,2,3,,?,NA\n,,,,,\n"
    (chunk,) = read_rows(
        write(text), clean.schema, keep=["id", "amount"], day_first=True, report=(report := DataReport())
    )
    assert chunk.kept.to_dict("list") == {"id": ["007", "", "NA"], "amount": ["1.50", "", "?"]}
    assert report.cells["unreadable"] == {"rate": 1}
    assert chunk.rows.opened[0] == pd.Timestamp("2024-02-01")
    with pytest.raises(ValueError, match=r"table.csv has no column 'rate'"):
        features(write(text.replace("rate", "other")), clean.schema)
    with pytest.raises(ValueError, match="has no rows"):
        features(write(HEADER), clean.schema)


@pytest.mark.parametrize("padding", ["", " "])
def test_a_long_file_streams_in_chunks_to_the_same_result(monkeypatch, padding):
    frame = pd.concat([LOANS.drop(columns="id")] * 30, ignore_index=True).assign(
        late=[None] * 1000 + [1.5, 2.5] * 100
    )
    whole = loaded(frame)
    monkeypatch.setattr(delimited, "HEAD_BYTES", 4096)
    monkeypatch.setattr(delimited, "CHUNK_CELLS", 1200)
    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", 1000)
    path = write(frame.to_csv(index=False).replace(',"', f',{padding}"'))
    data = loaded(path, memory_cap_mb=0.001)
    assert torch.equal(data.train_rows.x, whole.train_rows.x)
    assert data.raw("test")[0].amount.equals(whole.raw("test")[0].amount)
    assert len(list(read_rows(path, data.schema))) > 4
    assert torch.equal(features(path, data.schema), whole.schema.encoder.transform(frame))
    assert torch.equal(
        pickle.loads(pickle.dumps(data)).train_dataloader().sample(2000)[0], whole.train_rows.x
    )


BAD = {
    "empty": (b"", "table.csv", "it is empty"),
    "blank": ("\n \n", "table.csv", "it is empty"),
    "long header": ("x," + CSV, "table.csv", "7 names, but its rows have 6"),
    "header only": (HEADER, "table.csv", "has no rows"),
    "cut short": (CSV[:-25], "table.csv", "row 41 has 3 cells where the others have 6.*cut short"),
    "cut short, padded": (SAVED_AS["padded"][:-25], "table.csv", "row 41 has"),
    "open quote": (
        CSV.replace('"Paris, FR"', "P").replace(",paid\n031", ',"paid\n031'),
        "table.csv",
        "never closed",
    ),
    "cut gzip": (gzip.compress(CSV.encode())[:200], "t.csv.gz", "Cannot read t.csv.gz"),
    "binary": (bytes(range(256)) * 9, "table.csv", "give a CSV"),
    "parquet": (b"PAR1 and no more", "t.parquet", "Cannot read t.parquet"),
    "xlsx": (b"PK and no more", "t.xlsx", "Cannot read t.xlsx"),
    "arff": ("@relation r\n@attribute status {a}\n@data\nb\n", "t.arff", "Cannot read t.arff"),
    "no target": (CSV.replace("status", "state"), "table.csv", "no column 'status'. Did you mean 'state'"),
    "one class": (CSV.replace("réglé", "paid"), "table.csv", "only one class, 'paid'"),
    "too wide": (",".join(["1"] * 20_001), "table.csv", "limit of 20,000"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_file_gets_one_clear_line(case):
    content, name, message = BAD[case]
    with pytest.raises(ValueError, match=message) as caught:
        loaded(write(content, name))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": None}, "Give either path"),
        ({"source": [1]}, "not a list"),
        ({"target": None}, "Set target .* 'id', 'amount'"),
        ({"target": "id"}, "own label"),
        ({"target": "rate,amount"}, "one is needed"),
        ({"source": LOANS.assign(status=1), "task": "regression"}, "nothing to learn"),
        ({"weight": "status"}, "both the target and the weight"),
        ({"weight": "rate"}, "weights must be finite"),
        ({"numeric": "city"}, "'city' should hold numbers"),
        ({"separator": "::"}, "one character"),
        ({"separator": "tab"}, "no column 'status'"),
        ({"decimal": "x"}, "decimal must be"),
        ({"encoding": "ascii"}, "set encoding"),
    ],
)
def test_a_bad_option_gets_one_clear_line(options, message):
    with pytest.raises(ValueError, match=message):
        loaded(**{"source": write(CSV)} | options)


def test_a_missing_file():
    with pytest.raises(FileNotFoundError, match=r"no file .*absent.csv"):
        loaded("absent.csv")


def test_an_empty_line_in_a_single_column_is_a_missing_cell():
    schema = loaded(LOANS[["city", "status"]]).schema
    (chunk,) = read_rows(write("city\nSão Paulo\n\nNew York\n"), schema, keep=["city"])
    assert chunk.kept.city.tolist() == ["São Paulo", "", "New York"]


def test_a_year_can_name_the_target():
    data = loaded(write("2020,2021\n" + "".join(f"{at / 2},{at / 4}\n" for at in range(9))), 2021)
    assert (data.feature_names, data.schema.target.name) == (["2020"], "2021")


def test_labels_declared_as_categories_are_classes():
    frame = LOANS.assign(status=pd.Categorical(np.arange(40) % 12 * 5))
    on_frame = ArrayDataModule(frame[["amount"]], frame.status)
    on_frame.setup()
    assert loaded(frame).classes == on_frame.classes == list(range(0, 60, 5))


def test_a_first_row_of_gaps_is_a_row():
    schema = loaded(LOANS[["amount", "rate", "status"]]).schema
    (chunk,) = read_rows(
        write("sample,amount,rate\nN1,-,-\nN2,1,2\nN3,3,4\nN4,5,6\n"), schema, keep=["sample"]
    )
    assert chunk.kept["sample"].tolist() == ["N1", "N2", "N3", "N4"]


@pytest.mark.parametrize("ignore", [LOANS.columns[:1], np.array(["id"]), 1])
def test_columns_may_be_listed_in_an_index_or_an_array_or_stand_alone(ignore):
    data = loaded(LOANS, ignore=ignore, categorical=LOANS.columns[[1, 4]])
    assert data.schema.encoder.left_out["id"] == "ignored"
    assert data.hparams["categorical"] == ["amount", "city"]
