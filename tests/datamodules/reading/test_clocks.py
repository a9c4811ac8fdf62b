"""Dates go by the local clock, and lengths of time keep their unit."""

import datetime as dt
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.datamodules.support import fitted, loaded, values, write
from zoo.callbacks.migrations import CHECKPOINT_KEY, migrate
from zoo.datamodules import ArrayDataModule, DataReport, Encoder, local_clock
from zoo.estimators import SoftTreeClassifier
from zoo.inspection import export

LOCAL = pd.Series(pd.date_range("2023-01-01 05:00", periods=58, freq="7D"))  # Sundays, when clocks change
DAYS = ((LOCAL - pd.Timestamp(0)) / pd.Timedelta(days=1)).tolist()
FORMS = {
    "typed": lambda cells: cells,
    "text": lambda cells: cells.astype(str),
    "objects": lambda cells: cells.astype(object),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("zone", ["Europe/London", "America/New_York", "Asia/Kolkata", "Australia/Sydney"])
def test_a_moment_reads_the_same_in_its_zone_in_another_and_in_none(zone, form):
    zoned = LOCAL.dt.tz_localize(zone)
    encoder = fitted(FORMS[form](zoned))
    for cells in (zoned, zoned.dt.tz_convert("UTC"), zoned.dt.tz_convert("Asia/Tokyo"), LOCAL):
        assert values(FORMS[form](cells), encoder) == pytest.approx(DAYS, abs=1e-8)
        one_by_one = [local_clock(each.to_pydatetime(), encoder.columns[0].spelling.zone) for each in cells]
        assert one_by_one == LOCAL.tolist()
    assert values(FORMS[form](zoned), fitted(LOCAL)) == pytest.approx(DAYS, abs=1e-8)


@pytest.mark.parametrize("zone", ["Europe/London", "America/New_York"])
def test_summer_time_that_training_never_saw(zone):
    zoned = LOCAL.dt.tz_localize(zone)
    encoder = fitted(zoned[:8].astype(str))
    assert values(zoned.astype(str), encoder) == pytest.approx(DAYS, abs=1e-8)
    assert [local_clock(each.to_pydatetime(), encoder.columns[0].spelling.zone) for each in zoned] == [*LOCAL]


def test_a_column_in_utc_converts_other_zones():
    encoder = fitted(["1970-01-02T06:00Z", "1970-01-03T06:00Z"])
    cells = ["07:00+01:00", "08:00 UTC+2", "02:30 GMT-03:30", "07:00 CET", "12:00 +0600"]
    assert values([f"1970-01-02 {each}" for each in cells], encoder) == [1.25] * 5


@pytest.mark.parametrize("route", ["frame", "csv", "parquet"])
def test_a_monday_in_summer_is_a_monday(route):
    days = pd.Series(pd.date_range("2022-01-03", periods=400, tz="Europe/London"))
    rows = pd.DataFrame({"day": days, "status": (days.dt.weekday == 0) + np.linspace(0, 0.01, 400)})
    rows.to_parquet("t.parquet")
    sources = {"csv": write(rows.to_csv(index=False)), "parquet": "t.parquet"}
    data = loaded(sources[route]) if route in sources else ArrayDataModule(rows[["day"]], rows.status)
    data.setup()
    mondays = data.schema.encoder.transform(rows, DataReport())[
        :, data.feature_names.index("day is a Monday")
    ]
    assert mondays.tolist() == (days.dt.weekday == 0).tolist()


def test_a_stored_encoder_from_before_local_clocks_reads_as_it_did():
    cells = {
        "at": ["1970-01-02 18:00+06:00", "1970-01-03 18:00+06:00"],
        "size": [1, 2],
        "took": ["30:00", "40:00"],
    }
    state = Encoder.fit(pd.DataFrame(cells)).to_dict()
    for column in state["columns"]:
        column.setdefault("statistics", ())
        for name in ("zone", "magnitudes", "short_times"):
            del column["spelling"][name]
    rows = pd.DataFrame(cells | {"size": ["12B", "1"], "took": ["36:00", "6:00:54"]})
    migrate({CHECKPOINT_KEY: {"format": 2, "schema": {"encoder": state}}})
    got = Encoder.from_dict(state).values(rows, DataReport()).T.tolist()
    assert got == [[1.5, 2.5], [12e9, 1], [1.5, pytest.approx(0.250625)]]


def test_a_date_for_never_has_a_zone_too():
    cells = pd.Series([dt.datetime(2024, 1, 1), dt.datetime(9999, 12, 31), None], dtype="datetime64[us]")
    np.testing.assert_equal(values(cells.dt.tz_localize("UTC")), values(cells))


@pytest.mark.parametrize(
    ("cells", "minutes"),
    [
        (["59:30", "1:00:30"], [59.5, 60.5]),
        (["3:45", "12:30", "1:02:03"], [3.75, 12.5, 62.05]),
        (["1:23.4", "58:30,6", "59:30"], [1.39, 58.51, 59.5]),
        (["26:30:00,6", "27:00:30"], [1590.01, 1620.5]),
    ],
)
def test_minutes_and_seconds_beside_hours(cells, minutes):
    assert np.array(values(cells)) * 24 * 60 == pytest.approx(minutes)
    assert values(cells[:1], fitted(cells))[0] * 24 * 60 == pytest.approx(minutes[0])


def test_a_length_that_may_be_hours_or_minutes_is_refused():
    with pytest.raises(ValueError, match=r"'75:30'.* hours or minutes"):
        fitted(["75:30", "1:00:30"])
    with pytest.raises(ValueError, match=r"'59:30'.* hours or minutes"):
        fitted(["59:30", "1:00:00"])
    with pytest.raises(ValueError, match=r"'1:00:30'.* hours or minutes"):
        values(["1:00:30"], fitted(["59:30", "45:10"]))


def test_seconds_with_a_decimal_comma():
    assert values(["10:30:01,123", "1970-01-02 00:00:00,5"]) == pytest.approx(
        [37801.123 / 86400, 1 + 0.5 / 86400]
    )


def test_an_exported_tree_reads_the_local_clock():
    at = pd.Series(pd.date_range("2023-03-01", periods=300, freq="5h", tz="America/New_York"))
    rows = pd.DataFrame({"at": at})
    tree = SoftTreeClassifier(max_epochs=3).fit(rows, at.dt.hour > 11)
    export(tree, "tree.py", rows)
    exec(Path("tree.py").read_text(), exported := {})
    local, utc, naive = (
        [exported["predict"]({"at": str(each)}) for each in cells]
        for cells in (at, at.dt.tz_convert("UTC"), at.dt.tz_localize(None))
    )
    assert local == utc == naive
    assert np.mean(local == (at.dt.hour > 11)) > 0.9
