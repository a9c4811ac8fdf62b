import io

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import spearmanr
from sklearn.linear_model import LinearRegression

from zoo.datamodules import ArrayDataModule, DataReport, Schema
from zoo.estimators import GALEnsembleRegressor

RNG = np.random.default_rng(0)


def ready(frame, y, **options):
    data = ArrayDataModule(frame, y, **{"val_fraction": 0} | options)
    data.setup()
    return data


def shops(n_rows=3000, n_shops=500):
    shop = RNG.integers(0, n_shops, n_rows)
    return pd.DataFrame({"shop": [f"s{each}" for each in shop]}), RNG.normal(size=n_shops)[shop]


def statistics(data, split="train"):
    chosen = [at for at, each in enumerate(data.schema.encoder.features) if each.role == "statistic"]
    return getattr(data, f"{split}_rows").x[:, chosen]


def correlation(first, second):
    """Of ranks, since even the median of a shop with two or three rows can be an outlier."""
    return float(spearmanr(first, second)[0])


def test_a_statistic_carries_many_categories_in_few_features():
    frame, effect = shops()
    data = ready(frame, effect + 0.1 * RNG.normal(size=len(frame)))
    assert data.schema.encoder.n_features < 40
    fitted = LinearRegression().fit(data.train_rows.x, data.train_rows.y)
    assert fitted.score(data.test_rows.x, data.test_rows.y) > 0.9
    assert "Derived: shop (effect of each category)" in data.summary()


@pytest.mark.parametrize("copies", [1, 3])
def test_a_rows_own_label_does_not_reach_its_features(copies):
    frame, effect = shops()
    frame, y = frame.assign(a=RNG.normal(size=3000), b=RNG.normal(size=3000)), effect > RNG.normal(size=3000)
    rows, changed = pd.concat([frame] * copies), y ^ (np.arange(3000) == 7)
    first, second = (ready(rows, np.tile(each, copies), test_fraction=0) for each in (y, changed))
    assert statistics(first).shape[1] == 1 and not torch.equal(first.train_rows.x, second.train_rows.x)
    torch.testing.assert_close(first.train_rows.x[7], second.train_rows.x[7])


def test_random_labels_cannot_be_read_from_a_statistic():
    frame, effect = shops()
    trained, random = ready(frame, effect), ArrayDataModule(frame, RNG.normal(size=len(frame)))
    random.use_schema(trained.schema)
    random.setup()
    assert abs(correlation(statistics(random)[:, 0], random.train_rows.y)) < 0.08
    kept = [statistics(ready(frame, RNG.integers(0, 2, len(frame)))).shape[1] for _ in range(10)]
    assert sum(kept) <= 2


def test_of_many_columns_only_those_that_tell_get_a_statistic():
    codes = RNG.integers(0, 60, (1000, 100))
    frame = pd.DataFrame(codes).astype("category")
    assert not statistics(ready(frame, RNG.integers(0, 2, 1000))).shape[1]
    columns = ready(frame, RNG.normal(size=60)[codes[:, :2]].sum(1)).schema.encoder.columns
    assert [each.name for each in columns if each.statistics] == ["0", "1"]


@pytest.mark.parametrize("n_wild", [3, 150])
def test_under_the_absolute_loss_wild_targets_leave_a_statistic_whole(n_wild):
    frame, effect = shops(n_shops=200)
    y = effect + 0.1 * RNG.normal(size=3000)
    y[:n_wild] = 999_999
    data = ready(frame, y)
    data.plan_features(0.5, embed=False)
    for split in ("train", "test"):
        feature = statistics(data, split)[:, 0].numpy()
        assert correlation(feature[feature != 0], effect[data.indices[split]][feature != 0]) > 0.97


def test_under_the_absolute_loss_a_few_wild_targets_cost_an_estimator_nothing():
    frame, effect = shops(4000, 200)
    y = effect + 0.1 * RNG.normal(size=4000)
    y[:3] = 999_999
    model = GALEnsembleRegressor(loss="absolute", max_epochs=5, random_state=0).fit(frame[:3000], y[:3000])
    assert model.score(frame[3000:], y[3000:]) > 0.97  # the noise leaves 0.99


def test_a_quantile_gets_a_statistic_where_only_the_spread_differs():
    frame, effect = shops(6000, 150)
    data = ready(frame, np.exp(effect / 2) * RNG.normal(size=6000))
    data.plan_features(0.9, embed=False)
    feature = statistics(data, "test")[:, 0].numpy()
    assert correlation(feature[feature != 0], effect[data.indices["test"]][feature != 0]) > 0.8


def test_flags_and_a_statistic_together_do_not_give_the_labels_away():
    frame, effect = shops(600, 60)
    data = ready(frame, effect + RNG.normal(size=600))
    flagged = data.train_rows.x[:, :32].sum(1) > 0
    assert statistics(data)[~flagged].any() and not statistics(data)[flagged].any()


def test_each_of_several_classes_gets_a_statistic():
    frame, effect = shops()
    data = ready(frame, np.array(["low", "mid", "top"])[np.digitize(effect, [-0.5, 0.5])])
    assert data.feature_names[-3:] == [f"effect of shop on {each}" for each in ("low", "mid", "top")]


def test_categories_beyond_the_sample_count_and_come_back_from_a_checkpoint(monkeypatch):
    monkeypatch.setattr("zoo.datamodules.training_rows.FIT_ROWS", 2000)
    frame, effect = shops(30_000, 10_000)
    data, file = ready(frame, effect), io.BytesIO()
    assert len(data.schema.encoder.columns[0].categories) == frame.shop[data.indices["train"]].nunique()
    torch.save(data.schema.to_dict(), file)
    file.seek(0)
    resumed = ArrayDataModule(frame, effect, val_fraction=0)
    resumed.use_schema(Schema.from_dict(torch.load(file, weights_only=True)))
    resumed.setup()
    assert resumed.schema == data.schema and torch.equal(resumed.train_rows.x, data.train_rows.x)


def moments(days, n_rows=4000):
    return pd.Series(pd.Timestamp("2019-01-01") + pd.to_timedelta(RNG.uniform(0, days, n_rows), "D"))


@pytest.mark.parametrize(
    ("signal", "derived"),
    [
        (lambda at: at.dt.weekday > 4, ["weekday"]),
        (lambda at: at.dt.hour.between(8, 17), ["hour"]),
        (lambda at: np.sin(at.dt.dayofyear / 58), ["season"]),
        (lambda at: 2 * (at.dt.day % 2), ["calendar day"]),
        (lambda at: (at - at.min()).dt.days / 300, []),
        (lambda at: 0, []),
    ],
)
def test_a_date_gives_the_parts_that_help(signal, derived):
    at = moments(1500)
    (column,) = ready(pd.DataFrame({"at": at}), signal(at) + RNG.normal(size=len(at))).schema.encoder.columns
    assert [*column.parts, *(each.key for each in column.statistics)] == derived


def test_a_weekday_that_only_reshapes_another_column_is_kept():
    at, hour = moments(400).dt.floor("D"), RNG.integers(0, 24, 4000)
    y = np.sin(hour * np.pi / 6) * np.where(at.dt.weekday > 4, -1, 1) + RNG.normal(size=4000)
    frame = pd.DataFrame({"at": at, "hour": hour})
    assert [ready(frame, each).schema.encoder.columns[0].parts for each in (y, np.sin(hour))] == [
        ("weekday",),
        (),
    ]


def test_the_column_that_a_weekend_reshapes_is_found_after_many_others():
    rng = np.random.default_rng(0)
    at, hour = moments(400).dt.floor("D"), rng.integers(0, 24, 4000)
    y = np.sin(hour * np.pi / 6) * np.where(at.dt.weekday > 4, -1, 1) + rng.normal(size=4000)
    frame = pd.DataFrame(rng.normal(size=(4000, 50))).add_prefix("noise").assign(hour=hour, at=at)
    assert ready(frame, y).schema.encoder.columns[-1].parts == ("weekday",)


def test_a_season_that_was_seen_once_is_not_trusted():
    at = moments(420)
    (column,) = ready(pd.DataFrame({"at": at}), np.sin(at.dt.dayofyear / 58)).schema.encoder.columns
    assert "season" not in column.parts and "calendar day" not in [each.key for each in column.statistics]


def test_the_parts_are_those_of_the_calendar():
    at = moments(1500)
    y = (at.dt.weekday > 4) + at.dt.hour / 6 + np.sin(at.dt.dayofyear / 58)
    encoder = ready(pd.DataFrame({"at": at}), y).schema.encoder
    new = pd.DataFrame({"at": ["2023-03-01 06:00", "2024-03-01 18:00", "1969-12-31 12:00", None]})
    x = dict(zip(encoder.feature_names, encoder.transform(new, DataReport()).T.tolist(), strict=True))
    assert (x["at is a Wednesday"], x["at is a Friday"]) == ([1, 0, 1, 0], [0, 1, 0, 0])
    assert x["season of at"][0] == x["season of at"][1] < x["season of at"][3] == 0 < x["season of at"][2]
    assert x["hour of at"][0] == -x["hour of at"][1] < x["hour of at"][2] == 0


def test_after_the_training_range_a_date_stays_at_its_end():
    at = moments(200).dt.floor("D")
    level = RNG.normal(size=200).cumsum()
    data = ready(pd.DataFrame({"at": at}), level[(at - at.min()).dt.days], test_fraction=0)
    x = data.schema.encoder.transform(pd.DataFrame({"at": ["2020-01-01", "2035-01-03"]}), DataReport())
    assert x.shape[1] > 1 and torch.equal(x[0], x[1]) and x[0, 0] == data.train_rows.x[:, 0].max()
    assert x[0, -1] * (level[-28:].mean() - level.mean()) > 0


def test_derived_features_can_be_switched_off():
    frame, effect = shops()
    assert not statistics(ready(frame, effect, derive_features=False)).shape[1]
