"""Each format is read as its specification says, and no row is lost or made up."""

import datetime as dt

import numpy as np
import openpyxl
import pandas as pd
import pytest

from tests.datamodules.support import loaded, write
from zoo.datamodules import DataReport, read_rows

N = 120
RNG = np.random.default_rng(0)
SALES = pd.DataFrame(
    {
        "shop": np.repeat(["north", "south", "east"], N // 3),
        "area": RNG.integers(20, 500, N),
        "status": RNG.uniform(10, 99, N).round(2),
    }
)


def workbook(rows, change=lambda book: None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(list(row))
    change(book)
    book.save("t.xlsx")
    return "t.xlsx"


def with_labels(*columns):
    names = [*"abc"[: len(columns)], "status"]
    return [
        names,
        *zip(*(np.resize(np.array(each, object), N) for each in (*columns, ["p", "q"])), strict=True),
    ]


def test_a_sheets_numbers_are_not_read_in_the_locale_of_its_text():
    rows = loaded(
        workbook(with_labels([3.691, 1.5], ["3,92 €", "4,10 €"], [3.691, "3,92", "1.200,5"]))
    ).raw()[0]
    assert rows[:2].to_numpy().tolist() == [[3.691, 3.92, 3.691], [1.5, 4.1, 3.92]]


def test_a_sheets_durations_and_times():
    durations = [dt.timedelta(hours=30), dt.timedelta(hours=6), dt.time(12)]
    data = loaded(workbook(with_labels(durations, [dt.time(6), dt.time(18)])))
    assert data.schema.encoder.values(data.raw()[0][:3]).T.tolist() == [[1.25, 0.25, 0.5], [0.25, 0.75, 0.25]]


def test_merged_cells_give_each_row_their_value():
    def merge(book):
        book.active.merge_cells("A1:C1")
        for start in range(3, N + 3, N // 3):
            book.active.merge_cells(f"A{start}:A{start + N // 3 - 1}")

    rows = loaded(workbook([["Sales by shop"], SALES.columns, *SALES.to_numpy()], merge)).raw()[0]
    assert rows.shop.tolist() == SALES.shop.tolist()


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_the_first_visible_sheet_is_read_and_named(state):
    def add_sheets(book):
        for title, rows in (("real", SALES), ("later", SALES[:50])):
            sheet = book.create_sheet(title)
            for row in [rows.columns, *rows.to_numpy()]:
                sheet.append(list(row))
        book.worksheets[0].sheet_state, book.active = state, 1

    data, report = loaded(workbook([SALES.columns, *SALES[:30].to_numpy()], add_sheets)), DataReport()
    assert (
        sum(len(each.rows) for each in read_rows("t.xlsx", data.schema, report=report))
        == len(data.raw()[1])
        == N
    )
    assert (
        report.lines() == data.summary()[-1:] == ["The sheet 'real' was read, of 'Sheet', 'real', 'later'."]
    )


def test_a_stray_cell_far_from_the_table():
    rows = [SALES.columns, *SALES.to_numpy()]
    with pytest.raises(ValueError, match="stray cell, in column XFD or row 5000"):
        loaded(workbook(rows, lambda book: book.active.cell(5000, 16384, "x")))
    assert len(loaded(workbook(rows, lambda book: book.active.cell(150, 30, "x"))).raw()[1]) == N


def test_arff_as_weka_writes_it():
    text = """% remark
@RELATION r
@ATTRIBUTE\t'the day'\tDATE "MM.dd.yyyy"  % when
@attribute size numeric
@attribute status {'a, b', '?', c}
@data
05.01.2020,1.5,'a, b' % first
"05.02.2020"\t2.5\t'?', {5}
{0 05.03.2020, 2 c} {2}
?, ?, c
"""
    data = loaded(write(text, "t.arff"), "last", val_fraction=0, test_fraction=0)
    rows, labels = data.raw()
    assert rows["the day"][:3].tolist() == [*pd.date_range("2020-05-01", periods=3)]
    assert rows["size"].tolist() == pytest.approx([1.5, 2.5, 0, np.nan], nan_ok=True)
    assert (labels.tolist(), data.source.weights.tolist()) == (["a, b", "?", "c", "c"], [1, 5, 2, 1])


def totals(rows, label):
    return pd.DataFrame([{"shop": label, "area": rows.area.sum(), "status": rows.status.sum().round(1)}])


@pytest.mark.parametrize("label", [None, "Subtotal", "Total", "All shops"])
@pytest.mark.parametrize("form", ["csv", "xlsx"])
def test_totals_and_subtotals_are_left_out_and_named(label, form):
    groups = [
        part for _, rows in SALES.groupby("shop", sort=False) for part in (rows, totals(rows, "Subtotal"))
    ]
    for parts, count in (([SALES], 1), (groups, 4)):
        getattr(pd.concat([*parts, totals(SALES, label)]), {"csv": "to_csv", "xlsx": "to_excel"}[form])(
            f"t.{form}", index=False
        )
        data = loaded(f"t.{form}")
        assert data.raw()[1].tolist() == SALES.status.tolist()
        assert data.summary()[-1] == f"Rows left out: {count} of totals in t.{form}"


def test_a_shop_named_total_is_a_shop():
    assert len(loaded(write(SALES.replace("east", "Total").to_csv(index=False))).raw()[1]) == N


@pytest.mark.parametrize("closing", ['said "no"', 'a pipe of 5"'])
@pytest.mark.parametrize("closing_line", [25, 100])
def test_a_stray_quote_does_not_swallow_rows(closing, closing_line):
    notes = ["none"] * N
    notes[19], notes[closing_line] = '"call back', closing
    text = "a,note,status\n" + "".join(f"{at / 7},{note},{at % 2}\n" for at, note in enumerate(notes))
    with pytest.raises(ValueError, match=r"a quote (on line 21|before 'call back)"):
        loaded(write(text))


def test_line_breaks_and_escaped_quotes_in_cells():
    frame = SALES.assign(shop=np.resize(["1 High St,\nLeeds, UK", 'the "big", new one'], N))
    for options in ({}, {"doublequote": False, "escapechar": "\\"}):
        assert (
            loaded(write(frame.to_csv(index=False, **options))).raw()[0].shop.tolist() == frame.shop.tolist()
        )


@pytest.mark.parametrize("first", ["N1,-,-", "N1,n.d.,<LOD", ",-,-", "N1,g,kg"])
def test_no_first_row_is_taken_for_units(first):
    schema = loaded(
        SALES.rename(columns={"status": "zinc"}).assign(status=SALES.shop).drop(columns="shop")
    ).schema
    (chunk,) = read_rows(write(f"sample,area,zinc\n{first}\nN2,21,12\nN3,33,14\nN4,55,16\n"), schema)
    assert chunk.rows.area.tolist() == pytest.approx([np.nan, 21, 33, 55], nan_ok=True)


@pytest.mark.parametrize("separator", [",", " "])
def test_a_very_wide_file_names_the_limit_on_columns(separator):
    with pytest.raises(ValueError, match="200,000 columns are more than the limit"):
        loaded(write((separator.join(["1.5"] * 200_000) + "\n") * 3))


def test_a_columns_kind_goes_by_the_whole_file(monkeypatch):
    monkeypatch.setattr("zoo.datamodules.reading.formats.delimited.HEAD_BYTES", 2048)
    monkeypatch.setattr("zoo.datamodules.reading.formats.delimited.CHUNK_CELLS", 200)
    frame = pd.DataFrame({"a": np.repeat(["1", "2", "x", "y"], 2000), "status": ["p", "q"] * 4000})
    assert sorted(loaded(write(frame.to_csv(index=False))).feature_names) == ["a=1", "a=2", "a=x", "a=y"]


def test_the_order_of_dates_may_show_late_in_a_file(monkeypatch):
    monkeypatch.setattr("zoo.datamodules.reading.formats.delimited.HEAD_BYTES", 2048)
    monkeypatch.setattr("zoo.datamodules.reading.formats.delimited.CHUNK_CELLS", 200)
    days = pd.date_range("2024-02-01", periods=20).repeat(200)
    frame = pd.DataFrame({"day": days.strftime("%d/%m/%Y"), "status": ["p", "q"] * 2000})
    data = loaded(write(frame.to_csv(index=False) + "# checked\n"))
    assert data.raw()[0].day.tolist() == [*days] and data.report.dropped["of comments"] == 1


def test_an_infinity_is_no_total():
    assert len(loaded(SALES.assign(area=np.resize([1, 2, np.inf], N))).raw()[1]) == N
