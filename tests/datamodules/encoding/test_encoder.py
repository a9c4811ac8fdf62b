from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import scale

from zoo.datamodules import ArrayDataModule, DataReport, DataWarning, Encoder, Target
from zoo.datamodules.encoding.target import infer_task

NORMAL = np.random.default_rng(0).normal(size=300)


def encoded(values):
    rows = np.asarray(values)[:, None]
    return Encoder.fit(rows).transform(rows)[:, 0].numpy()


def values_of(cells, **options):
    frame = pd.DataFrame({"a": cells})
    return Encoder.fit(frame, **options).values(frame)[:, 0].tolist()


@pytest.mark.parametrize("values", [NORMAL, NORMAL * 1e200, NORMAL * 1e-200, 1.7e12 + 100 * NORMAL])
def test_ordinary_numbers_are_standardised_at_any_size_and_offset(values):
    np.testing.assert_allclose(encoded(values), scale(NORMAL), atol=1e-4)


@pytest.mark.parametrize("outliers", [[1e30], [-1e308, np.inf], [999999] * 15])
def test_outliers_leave_the_other_rows_apart(outliers):
    features = encoded([*NORMAL, *outliers])
    assert features[:300].std() > 0.2
    assert np.abs(features).max() < 12.1


@given(st.lists(st.floats(), min_size=1, max_size=30), st.lists(st.floats(allow_nan=False), min_size=2))
def test_features_are_finite_and_monotone_for_any_floats(training, new):
    encoder = Encoder.fit(np.array([0.0, 1.0, *training])[:, None])
    features = encoder.transform(np.array([*sorted(new), np.nan])[:, None])
    assert features.isfinite().all()
    assert (features[:-1, 0].diff() >= 0).all()


@pytest.mark.parametrize("values", [NORMAL, np.exp(2 * NORMAL)])
def test_a_feature_inverts_to_its_value(values):
    (column,) = Encoder.fit(values[:, None]).columns
    assert column.scaling.squash == (values is not NORMAL)
    assert column.scaling.invert(float(encoded(values)[0])) == pytest.approx(values[0], rel=1e-4)


@pytest.fixture
def frame():
    return pd.DataFrame(
        {
            "counter": range(60),
            "customer_id": np.random.default_rng(0).permutation(60) + 5000,
            "year": range(1960, 2020),
            "age": pd.array([20, 40, None] * 20, dtype="Int64"),
            "city": ["Oslo", " Oslo", "Rome", None] * 15,
            "kids": ["0", "1", "2", "1", "0", "3+"] * 10,
            "zip": ["01234", "99999"] * 30,
            "member": [True, False] * 30,
            "joined": pd.date_range("2020-01-01", periods=60, tz="UTC"),
            "waited": pd.to_timedelta([1, 2] * 30, unit="D"),
            "price": [Decimal("1.5"), Decimal("2.5")] * 30,
            "mixed": [1, "a"] * 30,
            "tags": [["a"], ["b"]] * 30,
            "ticked": [1.0, None] * 30,
            "same": "x",
            "nothing": None,
            "code": [f"A{at}" for at in range(60)],
            "remark": [f"called on day {at} again" for at in range(60)],
        }
    )


def test_each_column_gets_its_kind_or_a_reason(frame):
    encoder = Encoder.fit(frame)
    assert encoder.left_out == {
        "customer_id": "identifier",
        "same": "constant",
        "nothing": "empty",
        "code": "identifier",
        "remark": "free text",
    }
    assert encoder.feature_names == [
        *("counter", "year", "age", "joined", "waited", "price", "age is missing"),
        *("city=Oslo", "city=Rome", "city is missing", "kids=0", "kids=1", "kids=2", "kids=3+"),
        *("zip=01234", "zip=99999", "member=false", "member=true", "mixed=1", "mixed=a"),
        *("tags=['a']", "tags=['b']", "ticked is missing"),
    ]
    features = dict(zip(encoder.feature_names, encoder.transform(frame)[:4].T.tolist(), strict=True))
    assert features["age"] == [-0.5, 0.5, 0, -0.5]
    assert features["age is missing"] == [0, 0, 1, 0]
    assert features["city=Oslo"] == [1, 1, 0, 0]
    assert features["city is missing"] == [0, 0, 0, 1]


def test_options_override_the_guess(frame):
    encoder = Encoder.fit(frame, ignore=["city"], categorical=["age"], numeric=["counter", "zip"])
    assert {"counter", "zip", "age=20"} <= set(encoder.feature_names)
    assert encoder.left_out["city"] == "ignored"


def test_columns_match_by_name_and_single_rows_read_alike(frame):
    encoder = Encoder.fit(frame)
    expected = encoder.transform(frame)
    assert torch.equal(encoder.transform(frame.iloc[:, ::-1].assign(extra=1)), expected)
    assert torch.equal(encoder.transform(frame.to_numpy()), expected)
    assert torch.equal(encoder.transform(pd.DataFrame([frame.iloc[3].to_dict()])), expected[3:4])
    assert torch.equal(encoder.transform(encoder.frame(encoder.values(frame))), expected)
    with pytest.raises(ValueError, match=r"no column 'city'. Did you mean 'citty'"):
        encoder.transform(frame.rename(columns={"city": "citty"}))
    with pytest.raises(ValueError, match="2 columns, but training had 18"):
        encoder.transform(np.ones((1, 2)))
    with pytest.raises(ValueError, match=r"'age' should hold numbers, .* 'old'"):
        encoder.transform(frame.assign(age="old"))
    with pytest.raises(ValueError, match="named 'age'"):
        Encoder.fit(frame[["age", "age"]])


def test_unseen_categories_are_counted_and_light_no_feature():
    encoder, unseen = (
        Encoder.fit(pd.DataFrame({"a": [1, 2], "b": [True, False]}), categorical=["a"]),
        DataReport(),
    )
    features = encoder.transform(pd.DataFrame({"a": [2.0, 7.0], "b": ["TRUE", "False"]}), unseen)
    assert features.tolist() == [[0, 1, 0, 1], [0, 0, 1, 0]]
    assert unseen.cells["unseen"] == {"a": 1}


def test_many_categories_take_bounded_width():
    cells = [f"c{at % 700}" for at in range(2100)] + ["common"] * 50
    encoder = Encoder.fit(pd.DataFrame({"a": cells}))
    assert encoder.n_features == 200
    assert encoder.feature_names[0] == "a=common"
    assert encoder.transform(pd.DataFrame({"a": cells}))[:, 0].tolist() == [0] * 2100 + [1] * 50


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234.5", "-7", "1e3"], [1234.5, -7, 1000]),
        (["1.234,5", "0,25", "12"], [1234.5, 0.25, 12]),
        (["1\xa0234,5", "2'000", "−3"], [1234.5, 2000, -3]),
        (["$1,200.50", "($3.25)", "4-", "12,34,567.0"], [1200.5, -3.25, -4, 1234567]),
        (["12.5%", "50 %"], [0.125, 0.5]),
        (["12 kg", "3.5kg", "-", "#DIV/0!"], [12, 3.5, np.nan, np.nan]),
    ],
)
def test_numbers_as_people_write_them(cells, expected):
    assert values_of(cells) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%y",
        "%d %b %Y",
        "%d-%b-%y",
        "%B %d, %Y",
        "%m/%d/%Y 12:00 AM",
    ],
)
def test_dates_as_people_write_them(spelling):
    dates = pd.to_datetime(["2024-02-01", "1999-12-31", None])
    assert values_of(dates.strftime(spelling)) == pytest.approx([19754, 10956, np.nan], nan_ok=True)


def test_dates_keep_their_own_clock():
    assert values_of(["1970-01-02T06:00:00Z", "1970-01-02T18:00:00+06:00"]) == [1.25, 1.75]
    assert values_of(["06:00", "6:00:00 PM"]) == [0.25, 0.75]


def test_the_order_of_day_and_month_is_never_guessed():
    with pytest.raises(ValueError, match="set day_first"):
        values_of(["01/02/2024", "03/04/2024"])
    assert values_of(["01.02.1970", "02.01.1970"]) == [31, 1]
    encoder = Encoder.fit(pd.DataFrame({"a": ["13/01/1970", "01/02/1970"]}))
    assert encoder.values(pd.DataFrame({"a": ["01/02/1970"]})).item() == 31
    with pytest.raises(ValueError, match="day first, but holds '01/13/1970'"):
        encoder.values(pd.DataFrame({"a": ["01/13/1970"]}))


@pytest.mark.parametrize(
    "labels", [[5, 7], [True, False], ["007", "7"], ["hid", "hId"], [1, "a"], [0.5, 1.5]]
)
def test_labels_come_back_as_given(labels):
    data = ArrayDataModule(np.eye(4), labels * 2, val_fraction=0, test_fraction=0)
    data.setup()
    assert repr(data.schema.target.decode(data.train_rows.y).tolist()) == repr(labels * 2)


def test_numeric_targets_come_back_in_their_units():
    values = 1.7e12 + NORMAL
    target = Target.of_numbers("t", values)
    assert target.encode(values[:, None]).std() == pytest.approx(1, abs=0.01)
    np.testing.assert_allclose(target.decode(target.encode(values)) - 1.7e12, NORMAL, atol=1e-3)


def test_labels_that_do_not_fit_are_named():
    with pytest.raises(ValueError, match="holds 'c', but the classes are 'a', 'b'"):
        Target("t", ["a", "b"]).encode(["c"])
    with pytest.raises(ValueError, match="Regression needs numbers"):
        Target("t").encode(["c"])
    with pytest.raises(ValueError, match="finite"):
        Target("t").encode([np.inf])
    with pytest.raises(ValueError, match="3,000 classes in 't' are more than the limit of 2,000"):
        Target.of_classes("t", np.arange(3000))


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        (np.arange(260) % 26, "classification"),
        ([5.0, 7.0, 9.0] * 3, "classification"),
        (["1.5", "2.5", "3.5"], "classification"),
        (np.round(10 + 4 * NORMAL), "regression"),
        ([120, 250, 90, 300], "regression"),
        (NORMAL.astype(object), "regression"),
    ],
)
def test_the_task_follows_from_the_labels(labels, task):
    assert infer_task(np.asarray(labels)) == task


@pytest.mark.parametrize("values", [NORMAL, np.exp(2 * NORMAL), np.append(NORMAL[:20], 1e9)])
def test_whole_weights_scale_as_repeated_rows_do(values):
    rows, weights = values[:, None], np.arange(len(values)) % 4 + 1
    weighted, repeated = Encoder.fit(rows, weights=weights / 8), Encoder.fit(rows.repeat(weights, axis=0))
    torch.testing.assert_close(weighted.transform(rows), repeated.transform(rows))
    assert not torch.allclose(weighted.transform(rows), Encoder.fit(rows).transform(rows), atol=1e-3)


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-1, 1), (3, 1e12), (-1e300, 1e300)])
def test_the_two_values_of_a_flag_are_one_apart_however_rare_one_is(low, high):
    rows = np.array([low] * 99 + [high], float)[:, None]
    features = Encoder.fit(rows).transform(rows)[:, 0]
    assert features[-2:].tolist() == pytest.approx([-0.01, 0.99])


def test_many_numbers_beside_text_are_each_read_from_their_own_column():
    numbers = pd.DataFrame(np.random.default_rng(0).integers(0, 99, (40, 20))).add_prefix("n")
    frame = numbers.assign(city=["Oslo", "Rome"] * 20)
    encoder = Encoder.fit(frame)
    later = frame.astype({"n3": "Int64", "n7": str, "n9": "float32"}).assign(extra=1).iloc[:, ::-1]
    assert encoder.values(later).tolist() == numbers.assign(city=[0, 1] * 20).to_numpy().tolist()


def test_the_columns_of_an_all_numeric_frame_match_by_name():
    frame = pd.DataFrame({"width": NORMAL, "noise": NORMAL[::-1] * 9})
    encoder = Encoder.fit(frame)
    assert torch.equal(encoder.transform(frame[["noise", "width"]]), encoder.transform(frame))


@pytest.mark.parametrize("name", ["dose", "Reynolds number"])
def test_whole_numbers_in_order_are_used(name):
    assert Encoder.fit(pd.DataFrame({name: range(1, 201)})).feature_names == [name]


@pytest.mark.parametrize("names", [["x1", "x2", "x3"], ["x2", "x1", "x0"], ["X1", "X2", "X3"]])
def test_names_that_were_made_up_never_match_a_users(names):
    rows = np.column_stack([np.ones(300), NORMAL, NORMAL[::-1] * 9])
    encoder, frame = Encoder.fit(rows), pd.DataFrame(rows, columns=names)
    assert torch.equal(encoder.transform(frame), encoder.transform(rows))
    unnamed = Encoder.fit(pd.DataFrame(rows))
    assert torch.equal(unnamed.transform(frame.set_axis([1, 2, 3], axis=1)), encoder.transform(rows))
    with pytest.raises(ValueError, match="trained on an array of 3"):
        encoder.transform(pd.DataFrame(np.ones((2, 4)), columns=["x1", "x2", "x3", "x4"]))


@pytest.mark.parametrize("with_text", [False, True])
def test_gaps_in_a_column_that_had_none_are_counted(with_text):
    rows = pd.DataFrame({"full": NORMAL, "gappy": np.where(NORMAL > 1, np.nan, NORMAL)})
    rows = rows.assign(city=["Oslo", "Rome"] * 150) if with_text else rows
    encoder, report = Encoder.fit(rows), DataReport()
    encoder.transform(rows, report)
    assert report.lines() == []
    encoder.transform(rows.assign(full=np.nan, gappy=np.nan), report)
    assert report.lines() == ["Missing cells in columns that had none in training: full (300)"]
    with pytest.warns(DataWarning, match="had none in training: full \\(1\\)" + ", city \\(1\\)" * with_text):
        encoder.transform(rows.reindex([0, -1]))
