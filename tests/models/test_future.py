import io

import numpy as np
import pandas as pd
import pytest
import torch

from tests.helpers import quiet_trainer
from tests.inspection.test_export import run_onnx
from zoo import GALNetwork
from zoo.datamodules import ArrayDataModule, Schema
from zoo.estimators import GALClassifier, GALRegressor, SoftTreeRegressor
from zoo.inspection import explain, export

pytestmark = pytest.mark.filterwarnings("ignore::zoo.datamodules.DataWarning")
START = pd.Timestamp("2015-01-01")


def panel(years, shops="ab", step=7):
    """The rows in order of date, the years since the start, and noise."""
    days = np.repeat(np.arange(0, years * 365, step), len(shops))
    rows = pd.DataFrame({"date": START + pd.to_timedelta(days, "D"), "shop": np.resize([*shops], len(days))})
    return rows, days / 365.25, np.random.default_rng(0).normal(size=len(days))


def fitted(rows, y, kind=GALRegressor, **options):
    return kind(max_epochs=3, random_state=0, **options).fit(rows, y)


def rmse(predicted, truth):
    return np.sqrt(np.mean((predicted - truth) ** 2))


@pytest.fixture(scope="module")
def trending():
    """One shop grows and the other shrinks. The model has seen four years, and the fifth is returned."""
    rows, years, noise = panel(5)
    y = 100 + np.where(rows.shop == "a", 10, -6) * years + noise
    model = fitted(rows[years < 4], y[years < 4], SoftTreeRegressor, intervals=True)
    return model, rows[years >= 4], y[years >= 4]


def test_each_entity_carries_on_its_own_trend(trending):
    model, rows, y = trending
    assert rmse(model.predict(rows), y) < 2.5  # holding the level gives 4.9


def test_the_entity_is_found_after_many_other_columns():
    rows, years, noise = panel(5)
    others = pd.DataFrame(np.random.default_rng(1).integers(3, size=(len(rows), 40))).add_prefix("other")
    y = 100 + np.where(rows.shop == "a", 10, -6) * years + noise
    model = fitted(others.join(rows), y)
    assert [at for at, _, _ in model.module_.schema.future.keys] == [41]


def test_any_date_and_entity_get_a_bounded_answer_whatever_rows_are_beside_them(trending):
    rows = pd.DataFrame(
        {"date": ["9999-12-31", "2019-06-01", None, "1990-01-01"], "shop": ["b", "new", "a", "a"]}
    )
    answers = trending[0].predict(rows)
    assert ((answers > 40) & (answers < 160)).all()
    assert answers == pytest.approx([trending[0].predict(rows[at : at + 1])[0] for at in range(4)])


def test_explanations_and_onnx_give_the_continued_answer(trending, tmp_path):
    model, rows, _ = trending
    (found,) = explain(model, rows[-1:])
    assert found.baseline + sum(found.contributions.values()) == pytest.approx(model.predict(rows[-1:])[0])
    assert export(model, tmp_path / "tree.onnx", rows).difference < 1e-3
    assert export(model, tmp_path / "tree.json", rows).difference < 1e-3  # from the hard tree


def test_intervals_widen_with_the_distance_on_a_random_walk():
    rows, years, noise = panel(5, "abcdef")
    y = noise.reshape(-1, 6).cumsum(0).ravel()
    model = fitted(rows[years < 4], y[years < 4], intervals=True)
    low, high = model.predict_interval(rows).T
    inside, soon, late = ((high - low)[(years > at) & (years < at + 0.1)].mean() for at in (3, 4, 4.8))
    assert 0.9 * inside < soon and max(inside, soon) < late / 1.3
    assert ((low < y) & (y < high))[years >= 4].mean() > 0.7

    export(model, "model.onnx", rows, coverage=0.8)
    (_, ends), _ = run_onnx("model.onnx", rows)
    np.testing.assert_allclose(ends, model.predict_interval(rows, 0.8), atol=1e-3)


def test_noise_is_not_extrapolated():
    rows, years, noise = panel(8, "abcdef")
    assert np.abs(fitted(rows[years < 4], noise[years < 4]).predict(rows[years >= 4])).max() < 0.35


@pytest.mark.parametrize(
    ("seen", "season", "trusted"), [(0.9, None, False), (0.9, "year", True), (1.5, None, True)]
)
def test_a_season_is_trusted_once_it_is_declared_or_has_begun_to_repeat(seen, season, trusted):
    rows, years, noise = panel(seen + 1, step=3)
    y = np.where(rows.shop == "a", 5, -5) * np.cos(2 * np.pi * years) + noise
    model = fitted(rows[years < seen], y[years < seen], season=season)
    assert (rmse(model.predict(rows[years >= seen]), y[years >= seen]) < 2.2) == trusted


def test_a_declared_season_applies_to_classes():
    rows, years, noise = panel(1.9, step=1)
    y = 4 * np.cos(2 * np.pi * years) > noise
    model = fitted(rows[years < 0.9], y[years < 0.9], GALClassifier, season="year")
    assert model.score(rows[years >= 0.9], y[years >= 0.9]) > 0.8


def test_a_quantile_goes_on_as_a_quantile():
    rows, years, noise = panel(5, "abcd")
    y = years + noise
    model = fitted(rows[years < 4], y[years < 4], loss="quantile", quantile=0.9)
    assert 0.75 < (y < model.predict(rows))[years >= 4].mean() < 0.98


def test_the_time_axis_is_no_birth_date_and_ends_before_a_placeholder():
    rows, years, noise = panel(4)
    rows.insert(0, "born", START - pd.to_timedelta(10_000 + 3000 * noise, "D"))
    rows.loc[5, "date"] = pd.Timestamp("2099-12-31")
    data = ArrayDataModule(rows.sample(frac=1, random_state=0), years, test_fraction=0)
    data.setup()
    born, date, _ = data.schema.encoder.columns
    assert date.is_time and not born.is_time and date.cell(date.scaling.upper) < "2019"


def test_a_trainer_scores_predicts_and_saves_the_continued_answers():
    rows, years, noise = panel(5)
    data, model = ArrayDataModule(rows, 10 * years + noise), GALNetwork()
    trainer = quiet_trainer(max_epochs=3)
    trainer.fit(model, data)
    later, y = data.raw("test")
    answers = model.predict(later)
    assert rmse(answers, y) < 5  # holding the level gives 9.5
    assert trainer.test(model, data, verbose=False)[0]["test_rmse"] == pytest.approx(
        rmse(answers, y), rel=1e-3
    )
    assert torch.cat(trainer.predict(model, data)).numpy() == pytest.approx(answers, rel=1e-4)
    torch.save(model.schema.to_dict(), file := io.BytesIO())
    model.schema = Schema.from_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert (model.predict(later) == answers).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a column of dates"),
        ({"season": "week"}, "'week'"),
        ({"derive_features": False}, "derive_features"),
    ],
)
def test_a_season_that_cannot_be_used_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fitted(np.arange(20.0)[:, None], np.arange(20.0), **{"season": "year"} | options)
