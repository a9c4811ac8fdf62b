"""What users rely on, beyond scikit-learn's checks."""

import datetime
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import EarlyStopping
from sklearn.base import clone
from sklearn.datasets import load_wine
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from tests.estimators.sizes import small
from tests.helpers import assert_same_weights, quiet_trainer
from zoo import GALNetwork
from zoo import estimators as e
from zoo.cli.lightning import ZooCLI
from zoo.datamodules import ArrayDataModule, DataWarning
from zoo.estimators.module import ModuleClassifier

X, Y = load_wine(return_X_y=True)


def quick(cls=e.GALClassifier, **options):
    return cls(**{"max_epochs": 2, "random_state": 0} | options)


@pytest.fixture
def loans():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "income": rng.normal(5e4, 1e4, 300),
            "region": rng.choice(["north", "south"], 300),
            "branch": pd.Categorical(rng.choice(["a", "b", "c"], 300)),
        }
    )
    score = frame.income + 1e4 * (frame.region == "north")
    frame.loc[::30, "income"] = np.nan
    return frame, score.to_numpy()


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("preset", "cls"),
    [
        ("soft_tree", e.SoftTreeClassifier),
        ("gal", e.GALClassifier),
        ("hme", e.MixtureOfExpertsClassifier),
        ("omnivariate", e.OmnivariateTreeClassifier),
        ("knn", e.WeightedKNNClassifier),
        ("soft_forest", e.SoftForestClassifier),
        ("gal_ensemble", e.GALEnsembleClassifier),
    ],
)
def test_an_estimator_is_its_preset_in_a_trainer_and_leaves_no_trace(preset, cls, capfd):
    cli = ZooCLI("fit", ["--config", preset, "--data", "WineDataModule"])
    module, callbacks = cli.model, cli.callbacks
    seed_everything(7)
    quiet_trainer(*callbacks, max_epochs=4).fit(
        module, ArrayDataModule(X, Y, val_fraction=0, test_fraction=0)
    )
    capfd.readouterr()
    before = torch.get_rng_state()
    with warnings.catch_warnings(action="error"):
        estimator = cls(max_epochs=4, random_state=7).fit(X, Y)
    assert capfd.readouterr() == ("", "")
    assert torch.equal(torch.get_rng_state(), before)
    assert_same_weights(estimator.module_, module)
    assert estimator.size_ == module.size
    np.testing.assert_allclose(estimator.predict_proba(X), module.predict_proba(X), atol=1e-4)


def test_parameters_reach_the_model_and_the_callbacks():
    fixed = quick(initial_hidden=np.int64(5), grow=False, prune=False, max_epochs=5).fit(X, Y)
    assert (fixed.size_, fixed.history_) == (5, [])
    assert type(fixed.module_.hparams["initial_hidden"]) is int
    grown = quick(initial_hidden=1, max_hidden=2, max_epochs=8).fit(X, Y)
    assert grown.size_ == grown.history_[-1].size_after == 2


def test_a_models_own_warning_gets_through():
    with pytest.warns(UserWarning, match="still one leaf"):
        e.OmnivariateTreeClassifier(max_epochs=1).fit(X, Y)


def test_rows_are_held_out_only_for_what_needs_them():
    assert quick().fit(X, Y).module_.n_rows == len(X)
    assert quick(growth_policy="validation", val_fraction=0.5).fit(X, Y).module_.n_rows == len(X) // 2
    stopping = EarlyStopping("val_loss", patience=1, min_delta=9)
    stopped = quick(ModuleClassifier, module=GALNetwork(), callbacks=[stopping], max_epochs=9).fit(X, Y)
    assert len(stopped.module_.curve) == 2
    assert stopped.module.n_features == stopping.wait_count == 0


@pytest.mark.parametrize(
    "labels",
    [
        np.array([5, 7, -1], np.int8),
        np.array(["007", "hid", "hId"]),
        np.array([True, False, False]),
        np.array([1, "a", 2.5], object),
        np.array([30, 4, 100], object),
        np.array(["2020-01-01", "2021-01-01", "1999-01-01"], "datetime64[D]"),
        np.array([datetime.date(2020, 1, day) for day in (3, 1, 2)]),
    ],
    ids=str,
)
def test_labels_come_back_as_they_were(labels):
    model = quick(max_epochs=3).fit(X, labels[Y])
    predicted = model.predict(X)
    assert predicted.dtype == labels.dtype
    assert (predicted == labels[Y]).mean() > 0.95
    assert (model.classes_[model.predict_proba(X).argmax(1)] == predicted).all()


@pytest.mark.parametrize(
    ("labels", "kind"),
    [
        (pd.Series(Y > 0, dtype="boolean"), bool),
        (pd.Series(Y + 2**60, dtype="Int64"), int),
        (pd.Series(Y, dtype="int64[pyarrow]"), int),
        (pd.Series(Y * 5, dtype="category"), int),
        (pd.Series(Y / 2, dtype="category"), float),
        (pd.Categorical.from_codes(Y, ["low", "mid", "high", "unused"]), str),
        (pl.Series(Y > 0), bool),
        (pl.Series(np.array(["a", "b", "c"])[Y], dtype=pl.Categorical), str),
    ],
    ids=lambda value: str(getattr(value, "dtype", "")),
)
def test_labels_of_a_declared_type_come_back_as_given(labels, kind):
    predicted = e.WeightedKNNClassifier().fit(X, labels).predict(X).tolist()
    assert predicted == [*labels]
    assert {*map(type, predicted)} == {kind}


def test_a_frame_of_one_column_gives_its_labels_as_they_are():
    with pytest.warns(UserWarning, match="column-vector"):
        model = e.WeightedKNNClassifier().fit(X, pd.DataFrame({"name": Y > 0}, dtype="boolean"))
    assert model.predict(X).dtype == bool


def test_a_list_may_mix_text_and_numbers():
    rows = [[float(index), "even" if index % 2 else "odd"] for index in range(20)] + [[np.nan, "odd"]]
    labels = [1 if row[1] == "odd" else "b" for row in rows]
    assert quick().fit(rows, labels).predict(rows).tolist() == labels


def test_weights_decide_between_labels_that_the_rows_cannot_tell_apart():
    rows, labels = np.tile(np.arange(20.0), 2)[:, None], np.repeat(["no", "yes"], 20)
    assert set(quick(class_weight={"yes": 9}).fit(rows, labels).predict(rows)) == {"yes"}
    assert set(quick().fit(rows, labels, np.repeat([9, 1], 20)).predict(rows)) == {"no"}
    with pytest.raises(ValueError, match="'maybe'"):
        quick(class_weight={"maybe": 2}).fit(rows, labels)


def test_a_frame_needs_no_cleaning_and_its_columns_match_by_name(loans):
    frame, score = loans
    model = quick().fit(frame, score > 55_000)
    assert model.score(frame, score > 55_000) > 0.9
    assert model.feature_names_in_.tolist() == ["income", "region", "branch"]
    shuffled = frame[["branch", "income", "region"]].assign(extra=1)
    np.testing.assert_array_equal(model.predict_proba(shuffled), model.predict_proba(frame))
    with pytest.raises(ValueError, match="no column 'income'"):
        model.predict(frame.rename(columns={"income": "salary"}))
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        np.testing.assert_array_equal(model.predict(frame.to_numpy()), model.predict(frame))


@pytest.mark.parametrize(
    "cls", [e.SoftTreeRegressor, e.GALRegressor, e.MixtureOfExpertsRegressor, e.SoftForestRegressor]
)
def test_a_regressor_answers_in_the_targets_units(loans, cls):
    frame, score = loans
    assert quick(cls, max_epochs=4, **small(cls)).fit(frame, score + 1e12).score(frame, score + 1e12) > 0.85


def test_columns_can_be_ignored_or_taken_as_categories(loans):
    frame, score = loans
    options = {"ignore": ["income", "branch"], "categorical": ["code"]}
    frame["code"] = np.arange(300) % 3
    names = e.TableEncoder(options).fit(frame).get_feature_names_out().tolist()
    assert sorted(names) == ["code=0", "code=1", "code=2", "region=north", "region=south"]
    model = quick(e.GALRegressor, encoder_options=options).fit(frame, score)
    assert model.module_.schema.encoder.feature_names == names


@pytest.mark.parametrize("names", [["width", "noise"], [0, 1], [7, "noise"], [("a", 1), ("a", 2)]], ids=str)
def test_columns_match_by_name_whatever_the_names_are(names):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 2)), columns=names)
    other = frame[names[::-1]].assign(extra=1)
    model, encoder = quick().fit(frame, frame[names[0]] > 0), e.TableEncoder().fit(frame)
    np.testing.assert_array_equal(model.predict_proba(other), model.predict_proba(frame))
    np.testing.assert_array_equal(encoder.transform(other), encoder.transform(frame))


def test_a_polars_frame_is_the_same_table(loans):
    frame, score = loans
    ours, theirs = quick(e.GALRegressor).fit(frame, score), quick(e.GALRegressor)
    theirs.fit(pl.from_pandas(frame), pl.Series("score", score))
    assert theirs.module_.schema.target.name == "score"
    np.testing.assert_array_equal(theirs.predict(pl.from_pandas(frame)[:, ::-1]), ours.predict(frame))


def test_an_arrays_features_take_the_names_given():
    encoder = e.TableEncoder().fit(np.array([[age, "ab"[age % 2]] for age in range(5, 25)] * 2, object))
    assert sorted(encoder.get_feature_names_out(["age", "kind"])) == ["age", "kind=a", "kind=b"]


@pytest.mark.parametrize("cls", [e.GALClassifier, e.SoftTreeClassifier, e.MixtureOfExpertsClassifier])
def test_a_changed_module_answers_rows_of_every_type(cls):
    model, frame = quick(cls), pd.DataFrame(X)
    before = model.fit(frame, Y).predict_proba(frame)
    for parameter in model.module_.parameters():
        parameter.data.mul_(-0.5)
    assert np.abs(model.predict_proba(frame) - before).max() > 0.5
    model.module_.register_forward_hook(lambda module, x, outputs: outputs.flip(1))
    for rows in (frame, X, X.astype(np.float32)):
        np.testing.assert_allclose(model.predict_proba(rows), model.module_.predict_proba(X), atol=1e-4)
    assert {each.dtype for each in model.module_.parameters()} == {model.module_.dtype} == {torch.float32}


def test_predicting_in_threads_leaves_the_warning_filters_alone(monkeypatch):
    days = [[f"2024-03-{day:02}", day % 5] for day in range(1, 29)] * 3
    model = quick().fit(days, [day < "2024-03-15" for day, _ in days])
    expected = model.predict(days)
    before = [*warnings.filters]
    with ThreadPoolExecutor(4) as pool:
        answers = [*pool.map(model.predict, [days, np.array(days, object)] * 8)]
    assert (np.array(answers) == expected).all()
    assert warnings.filters == before


@pytest.mark.parametrize("name", [name for name in e.__all__ if name not in ("TableEncoder", "load")])
def test_an_estimator_fits_where_float64_is_the_default(name):
    cls = getattr(e, name)
    model = quick(cls, max_epochs=2 if "Forest" in name else 3, **small(cls))
    torch.set_default_dtype(torch.float64)
    try:
        assert model.fit(X, Y).score(X, Y) > 0.8
    finally:
        torch.set_default_dtype(torch.float32)
    assert model.score(X.astype(np.float32), Y) > 0.8


@pytest.mark.parametrize(
    ("cls", "method"),
    [(e.GALRegressor, "predict"), (e.WeightedKNNClassifier, "predict_proba"), (e.TableEncoder, "transform")],
)
def test_one_warning_counts_the_cells_that_are_amiss(cls, method):
    frame = pd.DataFrame(
        {"x": np.arange(60) / 6, "size": np.arange(60.0) % 7, "colour": ["red", "blue"] * 30}
    )
    new = frame.astype({"size": object})
    new.loc[:2, "x"], new.loc[:19, "size"], new.loc[:4, "colour"] = 1e6, "oops", "green"
    with warnings.catch_warnings(action="error", category=DataWarning):
        answer = getattr(cls().fit(frame, frame.x > 5), method)
        answer(frame)
    with pytest.warns(DataWarning) as caught:
        assert len(answer(new)) == len(new)
    assert len(caught) == 1
    assert all(count in str(caught[0].message) for count in ("x (3)", "size (20,", "colour (5)"))


def test_a_fit_says_once_what_it_left_out(loans):
    frame, score = loans
    for model in (quick(e.GALRegressor), e.TableEncoder()):
        with pytest.warns(DataWarning, match="customer_id") as caught:
            model.fit(frame.assign(customer_id=np.arange(len(frame))), score)
        assert len([each for each in caught if each.category is DataWarning]) == 1


def test_derived_features_can_be_switched_off():
    frame = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=700)})
    weekend = frame.day.dt.weekday > 4
    assert quick().fit(frame, weekend).score(frame, weekend) > 0.95
    assert quick(derive_features=False).fit(frame, weekend).module_.n_features == 1


def test_digits_declared_as_text_stay_categories():
    codes = np.random.default_rng(0).permutation(np.arange(10_000, 99_999))[:40]
    frame, effect = pd.DataFrame({"postcode": np.tile(codes, 20).astype(str)}), np.tile(np.arange(40.0), 20)
    assert quick(e.GALRegressor, max_epochs=4).fit(frame, effect).score(frame, effect) > 0.9


@pytest.mark.parametrize(
    "cls",
    [
        e.GALRegressor,
        e.SoftTreeClassifier,
        e.MixtureOfExpertsClassifier,
        e.SoftForestClassifier,
        e.GALEnsembleRegressor,
    ],
)
def test_a_rows_answer_does_not_depend_on_the_rows_beside_it(cls):
    model = quick(cls, max_epochs=1).fit(pd.DataFrame(X), Y)
    answer = getattr(model, "predict_proba", model.predict)
    frame = pd.DataFrame(np.random.default_rng(0).normal(X.mean(0), X.std(0) / 2, (5000, X.shape[1])))
    together = answer(frame)
    for rows in (slice(0, 1), slice(3, 10), slice(50, 151), slice(4999, None)):
        # Some processors sum a large batch in another order.
        np.testing.assert_allclose(answer(frame[rows]), together[rows], rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(answer(frame[3:10]), answer(frame[:20])[3:10], rtol=1e-12)


def test_float32_rows_get_float32_probabilities():
    model = quick().fit(X, Y)
    single, double = model.predict_proba(X.astype(np.float32)), model.predict_proba(X)
    assert (single.dtype, double.dtype) == (np.float32, np.float64)
    np.testing.assert_allclose(single, double, atol=1e-4)


def test_a_pickle_predicts_alike_and_holds_no_training_rows():
    rows = np.random.default_rng(0).normal(size=(20_000, 10))
    model = quick(max_epochs=1).fit(rows, rows[:, 0] > 0)
    saved = pickle.dumps(model)
    assert len(saved) < 50_000
    np.testing.assert_array_equal(pickle.loads(saved).predict_proba(rows[:9]), model.predict_proba(rows[:9]))


def test_grid_search_over_a_pipeline():
    pipeline = make_pipeline(e.TableEncoder(), PCA(5), quick(e.SoftTreeClassifier, grow=False, prune=False))
    search = GridSearchCV(pipeline, {"softtreeclassifier__depth": np.array([0, 2])}, cv=2).fit(X, Y)
    assert search.best_estimator_[-1].size_ == 4
    assert search.best_score_ > 0.85


@pytest.mark.parametrize("state", [lambda: None, lambda: np.random.RandomState(0), np.random.default_rng])
def test_without_a_number_each_fit_differs_and_the_global_generator_rests(state):
    before = np.random.get_state()[1].copy(), np.random.get_state()[2]
    model = quick(max_epochs=1, random_state=state())
    assert not np.array_equal(model.fit(X, Y).predict_proba(X), model.fit(X, Y).predict_proba(X))
    np.testing.assert_equal(np.random.get_state()[1:3], before)


@pytest.mark.parametrize(
    ("cls", "export"),
    [(e.SoftTreeClassifier, "to_hard_tree"), (e.MixtureOfExpertsClassifier, "to_hard_router")],
)
def test_a_hard_export_carries_its_agreement(cls, export):
    with pytest.raises(NotFittedError):
        getattr(cls(), export)(X)
    model = quick(cls, depth=2).fit(X, Y)
    hard = getattr(model, export)(X)
    assert hard.agreement == pytest.approx((hard.predict(X) == model.predict(X)).mean())


@pytest.mark.parametrize(
    ("model", "labels", "message"),
    [
        (quick(max_epochs=0), Y, "max_epochs"),
        (quick(growth_policy="best"), Y, "'best'"),
        (quick(random_state=-1), Y, "between 0"),
        (quick(), np.where(Y, "a", None), "no target"),
        (quick(), Y / 2, "continuous"),
        (quick(), Y[1:], "177 labels"),
        (ModuleClassifier(module=torch.nn.Linear(1, 1)), Y, "not a Linear"),
    ],
)
def test_bad_input_is_named_and_leaves_the_estimator_unfitted(model, labels, message):
    model = clone(model)
    with pytest.raises(ValueError, match=message):
        model.fit(X, labels)
    with pytest.raises(NotFittedError):
        model.predict(X)


def test_a_failed_refit_leaves_no_earlier_model_to_read_the_new_columns():
    model = quick().fit(X, Y)
    with pytest.raises(ValueError, match="one class"):
        model.fit(X[:, :3], Y * 0)
    with pytest.raises(NotFittedError):
        model.predict(X[:, :3])


def test_a_dict_is_a_row_and_so_is_each_of_a_list():
    table = pd.DataFrame({"size": np.arange(60.0), "colour": ["red", "blue", None] * 20})
    model = e.SoftTreeRegressor(max_epochs=2, random_state=0).fit(
        table, table["size"] + 9 * (table.colour == "red")
    )
    expected = model.predict(table[:3])
    rows = [{"colour": "red", "size": 0}, {"size": "1", "colour": "blue", "note": "unused"}, {"size": 2.0}]
    for predict in (model.predict, model.module_.predict):
        np.testing.assert_array_equal(predict(rows), expected)
        np.testing.assert_array_equal(predict(rows[0]), expected[:1])
        np.testing.assert_array_equal(predict(table[:3].to_dict("list")), expected)
    with pytest.raises(ValueError, match="colour"):
        model.predict({"size": 1})
