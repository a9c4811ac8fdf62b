"""Containers, headers of two rows, and rows of uneven length."""

import bz2
import json
import lzma
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from tests.datamodules.support import features, loaded, write
from zoo.datamodules import ArrayDataModule, DataReport, TableDataModule, read_rows
from zoo.datamodules.splitting.rules import RowRules

N = 60
RNG = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {
        "area": RNG.uniform(20, 500, N).round(2),
        "status": np.resize(["p", "q"], N),
        "year": np.repeat([2022, 2023, 2024], N // 3),
        "note": [None] * 40 + ["late", None, None, "lost"] * 5,
    }
)
CSV = ROWS.to_csv(index=False)
JSON_LINES = ROWS.to_json(orient="records", lines=True)


def assert_has_rows(path, expected=ROWS, target="status"):
    data = loaded(path, target, time=False)
    rows, labels = data.raw()
    got = rows.assign(status=labels)[expected.columns]
    assert got.fillna("").to_numpy().tolist() == expected.fillna("").to_numpy().tolist()
    torch.testing.assert_close(features(path, data.schema), data.schema.encoder.transform(expected))
    return data


def zipped(files):
    with zipfile.ZipFile("t.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return "t.zip"


def saved(method, name, **options):
    getattr(ROWS, method)(name, index=False, **options)
    return Path(name)


CONTAINERS = {
    "xz": lambda: write(lzma.compress(CSV.encode()), "t.csv.xz"),
    "zip from a Mac": lambda: zipped({"data/": "", "data/t.csv": CSV, "__MACOSX/data/._t.csv": "x"}),
    "zipped workbook": lambda: zipped({"t.xlsx": saved("to_excel", "t.xlsx").read_bytes()}),
    "zipped parquet": lambda: zipped({"t.parquet": saved("to_parquet", "t.parquet").read_bytes()}),
    "json lines": lambda: write(JSON_LINES, "t.jsonl"),
    "json lines by another name": lambda: write("\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n"), "t.txt"),
    "json lines that omit keys": lambda: write(
        bz2.compress(JSON_LINES.replace(',"note":null', "").encode()), "t.ndjson.bz2"
    ),
    "json array": lambda: write(ROWS.to_json(orient="records", indent=1), "t.json"),
    "parquet as Dask named it": lambda: saved("to_parquet", "t.parq"),
    "partitioned parquet": lambda: saved("to_parquet", "t", partition_cols=["year"]),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_containers(container):
    assert_has_rows(CONTAINERS[container]())


def test_a_folder_of_parts_as_spark_writes_it():
    (folder := Path("t.parquet")).mkdir()
    for at in range(3):
        part = ROWS[20 * at : 20 * at + 20]
        (part if at == 2 else part.assign(note=None)).to_parquet(folder / f"part-{at}.snappy.parquet")
        (folder / f".part-{at}.snappy.parquet.crc").write_text("x")
    (folder / "_SUCCESS").touch()
    data = assert_has_rows(folder)
    trained = data.state_dict()
    assert data.has_trained_rows(trained)
    (folder / "part-0.snappy.parquet").unlink()
    assert not TableDataModule(folder, "status").has_trained_rows(trained)


def test_json_with_nested_keys_and_a_word_among_numbers():
    lines = [json.dumps({"home": {"area": n / 2 or "n/a"}, "status": n % 2 == 0}) for n in range(N)]
    data = loaded(write("\n".join(lines), "t.jsonl"))
    assert (data.classes, data.feature_names) == ([False, True], ["home.area", "home.area is missing"])


BAD = {
    "two files": (lambda: zipped({"a.csv": CSV, "b.csv": CSV}), "holds 2 files; unpack it"),
    "no zip": (lambda: write(CSV, "t.zip"), "Cannot read t.zip"),
    "cut xz": (lambda: write(lzma.compress(CSV.encode())[:90], "t.csv.xz"), "Cannot read t.csv.xz"),
    "folder": (lambda: Path(write(CSV)).absolute().parent, "folder with no Parquet files"),
    "json by columns": (lambda: write(ROWS.to_json(), "t.json"), "one object for each row"),
    "json of lists": (lambda: write("[[1, 2], [3, 4]]", "t.json"), "one object for each row"),
    "cut json": (lambda: write(JSON_LINES[:-9], "t.jsonl"), "line 60"),
    "long first cell": (
        lambda: write(CSV.replace(",p,", f",{'x' * 140_000},", 1)),
        "limit of 131,072 characters",
    ),
    "long later cell": (lambda: write(CSV.replace("late", "x" * 140_000, 1)), "limit of 131,072 characters"),
    "cp949": (
        lambda: write(CSV.replace("status", "상태").encode("cp949")),
        "no column 'status'.* set encoding",
    ),
    "broken line": (lambda: write(CSV.replace("late", "late\nagain,sadly", 1)), "row 43 has 2 cells"),
}


@pytest.mark.parametrize("case", BAD)
def test_the_cause_and_the_remedy_are_named(case):
    make, message = BAD[case]
    with pytest.raises(ValueError, match=message):
        loaded(make())


def test_a_file_to_predict_in_another_encoding_names_the_remedy():
    text = CSV.replace("area", "면적")
    schema = loaded(write(text)).schema
    with pytest.raises(ValueError, match="set encoding"):
        features(write(text.encode("cp949")), schema)
    assert len(features("table.csv", schema, encoding="cp949")) == N


@pytest.mark.parametrize(
    "expected",
    [
        ROWS,
        ROWS[::-1],
        ROWS.assign(note=["a", "b", None] * 20),
        ROWS.assign(year=ROWS.year.mask(ROWS.note.isna())),
    ],
)
def test_rows_that_lack_their_empty_last_cells(expected):
    lines = [line.rstrip(",") for line in expected.to_csv(index=False).splitlines()]
    data = assert_has_rows(write("\n".join(lines) + "\n"), expected)
    assert "their last ones are taken as empty" in data.summary()[-1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "UTF8"])
def test_a_byte_order_mark_is_no_part_of_the_first_cell(encoding):
    text = "\ufeff" + ROWS[["area", "status"]].to_csv(index=False, header=False, sep=" ")
    assert loaded(write(text), "last", encoding=encoding).raw()[0].column1.tolist() == ROWS.area.tolist()


def test_a_short_row_late_in_a_long_file(monkeypatch):
    monkeypatch.setattr("zoo.datamodules.reading.formats.delimited.HEAD_BYTES", 2048)
    monkeypatch.setattr("zoo.datamodules.reading.formats.delimited.CHUNK_CELLS", 200)
    expected = pd.concat([ROWS.fillna("fine")] * 10 + [ROWS])
    text = expected.to_csv(index=False).replace(",\n", "\n").replace("note\n", "note\n# checked\n")
    assert assert_has_rows(write(text), expected).report.dropped["of comments"] == 1


@pytest.mark.parametrize("header", ["area,status,,\n", "area,status\n", ""])
def test_the_last_column_is_not_that_of_a_trailing_separator(header):
    ending = ",,\n" if ",," in header else ",\n"
    data = loaded(
        write(header + ROWS[["area", "status"]].to_csv(index=False, header=False).replace("\n", ending)),
        "last",
    )
    assert data.classes == ["p", "q"]


COUNTS = "".join(f"R{n % 4},{n},{n % 7},{n % 5},{n % 3}\n" for n in range(N))
TWO_ROWS = "route,06:00-06:59,,07:00-07:59,\n,in,out,in,out\n"
NAMES = ["route", "06:00-06:59 in", "06:00-06:59 out", "07:00-07:59 in", "07:00-07:59 out"]


@pytest.mark.parametrize(
    ("header", "names"),
    [
        (TWO_ROWS, NAMES),
        ("Boardings\n\n" + TWO_ROWS, NAMES),
        ("route,am,am,pm,pm\n,in,out,in,out\n", ["route", "am in", "am out", "pm in", "pm out"]),
        (
            ",sales,,cost,\nroute,2023,2024,2023,2024\n",
            ["route", "sales 2023", "sales 2024", "cost 2023", "cost 2024"],
        ),
        ("route,bus,,,\n,on,off,seats,staff\n", ["route", "on", "off", "seats", "staff"]),
        ("line,am,,pm,\nroute,a,b,c,d\n", ["route", *"abcd"]),
        ("Report,,,,2024\n,a,b,c,d\n", ["Unnamed: 0", *"abcd"]),
    ],
)
def test_a_header_of_two_rows(header, names):
    path = write(header + COUNTS)
    for target in ("last", names[-1]):
        data = loaded(path, target)
        assert (data.schema.layout["columns"], data.classes, len(data.raw()[1])) == (names, [0, 1, 2], N)
    assert len(features(path, data.schema)) == N


def test_a_header_of_two_rows_in_a_sheet():
    rows = [
        [int(cell) if cell.isdecimal() else cell for cell in line.split(",")]
        for line in (TWO_ROWS + COUNTS).splitlines()
    ]
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame(rows).to_excel(book, sheet_name="s", index=False, header=False)
        for cells in ("A1:A2", "B1:C1", "D1:E1"):
            book.sheets["s"].merge_cells(cells)
    assert loaded("t.xlsx", "route").schema.layout["columns"] == NAMES


def test_a_stored_run_keeps_the_second_row_of_a_header_that_it_took_for_a_row():
    names = ["route", "am", "Unnamed: 2", "pm", "Unnamed: 4"]
    schema = loaded(write(",".join(names) + "\n,on,off,on,off\n" + COUNTS), "last").schema
    path = write("route,am,,pm,\n,on,off,on,off\n" + COUNTS)
    data = loaded(path, "last")  # as a Trainer does before it reads the checkpoint
    data.use_schema(stored := replace(schema, rules=RowRules(reads_layouts=False)))
    assert (
        len(data.raw()[1])
        == sum(len(each.rows) for each in read_rows(path, stored, report=DataReport()))
        == N + 1
    )


def test_a_stored_run_is_not_split_by_dates_that_it_could_not_read():
    days = pd.date_range("2024-01-01", periods=N)
    trained = loaded(write(ROWS.assign(day=days.strftime("%d x%m %Y")).to_csv(index=False)))
    data = TableDataModule(write(ROWS.assign(day=days.strftime("%d %B %Y")).to_csv(index=False)), "status")
    data.use_schema(replace(trained.schema, rules=RowRules(reads_layouts=False)))
    assert not any("latest" in line for line in data.summary())


def test_made_up_names_in_a_file_match_by_position():
    x = np.column_stack([np.ones(N), ROWS.area, ROWS.year])
    trained = ArrayDataModule(x, ROWS.status)
    trained.setup()
    frame = pd.DataFrame(x, columns=["x1", "x2", "x3"])
    expected = trained.schema.encoder.transform(x)
    assert torch.equal(features(write(frame.to_csv(index=False)), trained.schema), expected)
    data = TableDataModule(test_path=write(frame.assign(status=ROWS.status).to_csv(index=False)))
    data.use_schema(trained.schema)
    data.setup()
    assert torch.equal(data.test_rows.x, expected)

    schema = loaded(
        write(pd.concat([ROWS.status, frame.iloc[:, [1, 2, 0]]], axis=1).to_csv(index=False, header=False)), 1
    ).schema
    path = write(frame.iloc[:, [1, 2, 0]].to_csv(index=False, header=["Column1", "Column2", "Column3"]))
    assert next(read_rows(path, schema)).rows.to_numpy().tolist() == x[:, 1:].tolist()
