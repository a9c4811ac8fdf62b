"""No cell is misread, and no real column or class is left out."""

import datetime as dt
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from tests.datamodules.support import features, fitted, loaded, values, write
from zoo.datamodules import Encoder

N = 200
RNG = np.random.default_rng(0)
Y = np.resize(["a", "b"], N)


def from_csv(cells, labels=Y):
    return loaded(write(pd.DataFrame({"a": cells, "status": labels}).to_csv(index=False)))


def days(*moments):
    return [(dt.datetime.fromisoformat(each) - dt.datetime(1970, 1, 1)) / dt.timedelta(1) for each in moments]


@pytest.mark.parametrize("amounts", [range(10, 100), range(1000)])
def test_one_padded_number_does_not_make_codes_of_a_column_or_a_target(amounts):
    cells = ["05", *map(str, RNG.choice(amounts, N - 1))]
    assert from_csv(cells).raw()[0].a.tolist() == [*map(int, cells)]
    assert from_csv(RNG.normal(size=N), cells).raw()[1].tolist() == [*map(int, cells)]


def test_padded_codes_are_categories():
    assert (
        from_csv(np.resize(["01234", *map(str, range(20000, 20039))], N)).schema.encoder.columns[0].categories
    )


@pytest.mark.parametrize("dtype", ["str", "string", object])
def test_digits_declared_as_text_are_categories(dtype):
    postcodes = pd.Series(RNG.choice(RNG.integers(10_000, 99_999, 40), 2000).astype(str), dtype=dtype)
    assert fitted(postcodes).columns[0].kind == "category"
    pd.DataFrame({"a": postcodes, "status": ["p", "q"] * 1000}).to_parquet("t.parquet")
    assert loaded("t.parquet").schema.encoder.columns[0].kind == "category"


def test_numbers_that_a_frame_holds_as_text_for_their_gaps_are_numbers():
    assert values(["?", *map(str, np.arange(N) % 50)])[:3] == pytest.approx([np.nan, 0, 1], nan_ok=True)


def test_a_column_of_numbers_and_one_frequent_word_is_kept():
    encoder = fitted(np.where(np.arange(N) % 5 < 3, "<LOD", RNG.random(N).round(3).astype(str)))
    assert values(["0.5", "<LOD", "<LOD"], encoder) == pytest.approx([0.5, np.nan, np.nan], nan_ok=True)


def test_thousands_and_millions():
    assert values(["2.1K", "858", "3M", "$1.5k", "-2bn"]) == [2100, 858, 3e6, 1500, -2e9]
    with pytest.raises(ValueError, match="has K after its numbers, but holds '858'"):
        values(["858"], fitted(["2.1K", "3.4K"]))


@pytest.mark.parametrize("given", ["5", 5, 5.0])
def test_a_bare_number_among_percentages_is_refused(given):
    encoder = fitted([f"{n}%" for n in range(1, 40)])
    assert values(["5%"], encoder) == values([0.05], encoder) == [0.05]
    with pytest.raises(ValueError, match=r"'a' .*%"):
        values([given], encoder)


def test_a_percentage_among_bare_numbers_is_refused_unless_they_are_shares():
    assert values(["5%"], fitted([0.01, 0.2, 0.39])) == [0.05]
    with pytest.raises(ValueError, match="has no % after its numbers, but holds '5%'"):
        values(["5%"], fitted([1, 20, 39]))
    with pytest.raises(ValueError, match="has % after its numbers, but holds '7'"):
        from_csv(["7", *(f"{n % 40}%" for n in range(N - 1))])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["10/10/59", "12/27/72"], ["1959-10-10", "1972-12-27"]),
        (
            ["10-Oct-31", "27-Dec-04", "01-Jan-55", "01-Jan-80"],
            ["1931-10-10", "2004-12-27", "1955-01-01", "1980-01-01"],
        ),
        (["1/31/24", "1/31/54"], ["2024-01-31", "2054-01-31"]),
        (["2024-03-01 10:00 UTC+2", "2024-03-01 11:00 GMT-03:30"], ["2024-03-01 10:00", "2024-03-01 11:00"]),
        (
            ["2024-03-01 10:00 CET", "Fri, 01 Mar 2024 11:00:00 +0100"],
            ["2024-03-01 10:00", "2024-03-01 11:00"],
        ),
        (["2024-03-01", "9999-12-31"], ["2024-03-01", "9999-12-31"]),
        (["1st March 2024", "31/12/9999"], ["2024-03-01", "9999-12-31"]),
        (["1/31/2024 12:05 AM", "1/31/2024 3:04:05 p.m."], ["2024-01-31 00:05", "2024-01-31 15:04:05"]),
        (["2024Q2", "2024-07", "Aug 2024"], ["2024-04-01", "2024-07-01", "2024-08-01"]),
        (pd.period_range("2024-01", periods=2, freq="M"), ["2024-01-01", "2024-02-01"]),
        ([dt.time(6), dt.time(18, 30)], ["1970-01-01 06:00", "1970-01-01 18:30"]),
        ([dt.date(2024, 1, 1), dt.datetime(2024, 1, 1, 6)], ["2024-01-01", "2024-01-01 06:00"]),
        ([dt.date(2024, 1, 1), "31 Jan 2024"], ["2024-01-01", "2024-01-31"]),
    ],
)
def test_dates(cells, expected):
    assert values(cells) == pytest.approx(days(*expected), abs=1e-8)


def test_a_century_is_decided_once():
    assert values(["1/13/61"], fitted(["10/10/59", "12/27/72"])) == days("1961-01-13")


def test_a_day_that_does_not_exist_is_not_swapped_into_one():
    cells = ["2024-13-01", "2024-02-30", *pd.date_range("2024-01-01", periods=N).astype(str)]
    assert np.isnan(values(cells)).sum() == 2


@pytest.mark.parametrize(
    "cells", [["1.2.3", "1.2.4"], ["10-19", "20-29"], ["May", "June"], ["3 Marks", "4 Marks x"]]
)
def test_what_only_resembles_a_date_is_none(cells):
    assert fitted(cells * 5).columns[0].kind != "date"


def test_open_ended_dates_leave_the_others_apart():
    cells = np.where(
        np.arange(N) % 10 < 3, "9999-12-31", pd.date_range("2020-01-01", periods=N, freq="W").astype(str)
    )
    x = fitted(cells).transform(pd.DataFrame({"a": cells}))[:, 0]
    assert x[cells < "9"].std() > 0.1


def test_lengths_of_time_count_in_days():
    assert values(["26:30:00", "6:00", "1 days 12:00:00"]) == pytest.approx([26.5 / 24, 0.25, 1.5])


def test_declared_types_of_pandas_and_arrow():
    bands = pd.cut(RNG.random(N), 3)
    assert len(fitted(bands).columns[0].categories) == 3
    table = pa.table(
        {"a": pa.array(Y[::-1].tolist(), pa.string_view()), "status": pa.array(Y.tolist(), pa.string_view())}
    )
    pa.parquet.write_table(table, "t.parquet")
    assert loaded("t.parquet").feature_names == ["a=a", "a=b"]
    pd.DataFrame({"a": pd.period_range("2001-01", periods=N, freq="M"), "status": Y}).to_parquet("t.parquet")
    assert loaded("t.parquet").raw()[0].a[1] == pd.Timestamp("2001-02-01")


def test_a_category_matches_whatever_saving_may_change_and_nothing_else():
    encoder = fitted(pd.Categorical(["yes", "12E3", "007", "1.1", "Ab", "AB", "9007199254740993"] * 3))
    known = encoder.columns[0].categories
    given = ["Yes", " YES", 7, "7.0", "12e3", "AB", "120E2", "12000", "1.10", "ab", "9007199254740992"]
    got = [known[int(code)] if code >= 0 else None for code in values(given, encoder)]
    assert got == ["yes", "yes", "007", "007", "12E3", "AB", *[None] * 5]


@pytest.mark.parametrize("labels", [["0", "1", "0.0", "1.0"], ["true", "FALSE", "True", "false"]])
def test_two_spellings_of_a_label_are_one_class(labels):
    data = from_csv(RNG.normal(size=N), np.resize(labels, N))
    assert len(data.classes) == 2 and len(set(data.raw()[1][[0, 2]])) == 1


def test_classes_that_differ_only_in_case_are_named():
    assert (
        "'Paid', 'paid' are different"
        in from_csv(RNG.normal(size=N), np.resize(["paid", "Paid", "x"], N)).summary()[-1]
    )


def test_na_is_a_class_among_codes_and_where_declared():
    frame = pd.DataFrame({"a": RNG.normal(size=N), "status": np.resize(["NA", "EU", "APAC"], N)})
    frame.to_parquet("t.parquet")
    arff = "@relation r\n@attribute a real\n@attribute status {NA,EU,APAC}\n@data\n"
    for source in (
        frame,
        "t.parquet",
        write(frame.to_csv()),
        write(arff + frame.to_csv(index=False, header=False), "t.arff"),
    ):
        data = loaded(source)
        assert (data.classes, len(data.raw()[1])) == (["APAC", "EU", "NA"], N)
    as_r_writes_gaps = from_csv(frame.a, np.resize(["NA", "yes", "no"], N))
    assert (
        as_r_writes_gaps.classes == ["no", "yes"] and as_r_writes_gaps.report.dropped["with no label"] == 67
    )


def test_na_and_a_gap_are_two_things_in_a_column():
    data = from_csv(np.resize(["NA", "Europe", None], N))
    assert sorted(data.feature_names) == ["a is missing", "a=Europe", "a=NA"]
    assert features(write("a,b\nNA,1\n,1\n"), data.schema).unique(dim=0).shape[0] == 2


def test_a_numeric_target_with_cells_that_are_no_numbers_is_refused():
    labels = np.where(np.arange(N) < 25, ">100", RNG.uniform(0, 100, N).round(1).astype(str))
    with pytest.raises(ValueError, match=r"'status' holds numbers, but 25 cell.*'>100'"):
        from_csv(RNG.normal(size=N), labels)


def test_reading_dates_in_threads_leaves_the_warning_filters_alone():
    cells = pd.date_range("2020-01-01", periods=N).strftime("%d %b %Y")
    encoder, before = fitted(cells), list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        assert len({*pool.map(lambda _: tuple(values(cells, encoder)), range(40))}) == 1
    assert warnings.filters == before


def test_words_for_magnitudes_and_currencies():
    assert values(["1.5 million", "858", "2 billion"]) == [1.5e6, 858, 2e9]
    assert values(["USD 12.50", "$3"]) == values(["R$ 12,50", "R$ 3"]) == [12.5, 3]


@pytest.mark.parametrize("cells", [["$5", "€7", "$9"], ["1.5m", "2m", "700k"]])
def test_numbers_in_several_units_are_refused(cells):
    with pytest.raises(ValueError, match="Write them in one unit"):
        fitted(cells)


def test_numbers_with_many_different_bounds_among_them_are_kept():
    assert fitted([f"<{n}" if n % 3 == 0 else str(n) for n in range(N)]).columns[0].kind == "number"


def test_more_spellings_of_dates():
    cells = ["03/2024", "Apr-24", "2024-W10", "01/Mar/2024:10:00:00 +0200"]
    assert values(cells) == pytest.approx(days("2024-03-01", "2024-04-01", "2024-03-04", "2024-03-01 10:00"))
    with pytest.raises(ValueError, match="may put the year first"):
        fitted(pd.date_range("2020", periods=N, freq="5D").strftime("%y-%m-%d"))


def test_a_word_for_missing_that_is_declared_as_text_is_a_class():
    frame = pd.DataFrame({"a": RNG.normal(size=N), "status": np.resize(["N/A", "yes", "no"], N)})
    assert loaded(frame).classes == ["N/A", "no", "yes"]
    assert "'N/A' in 'status' is taken for no label" in from_csv(frame.a, frame.status).summary()[-1]


def test_a_masked_cell_is_missing():
    rows = np.ma.masked_greater(np.arange(10.0)[:, None], 7)
    assert Encoder.fit(rows).values(rows).isnan().sum() == 2
