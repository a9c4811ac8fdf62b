"""`monotonic_cst` holds for any row, also where the training rows say the opposite."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import WeightAveraging

from tests.helpers import quiet_trainer
from zoo import GALEnsemble, GALNetwork, estimators
from zoo.callbacks import Pruning, UnitInsertion
from zoo.cli import main
from zoo.datamodules import ArrayDataModule, DataReport
from zoo.inspection import export

SIGNS = {"up": 1, "down": -1}
KINDS = "GALEnsembleRegressor", "GALEnsembleClassifier", "GALRegressor", "GALClassifier"
numbers = st.floats(-4, 4) | st.floats(-1e12, 1e12)


def table(n_rows=900):
    """The target waves along `up`, and its slope in `down` has the wrong sign in one city."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(n_rows, 3)), columns=["up", "down", "free"])
    X["twin"], X["city"] = X.up + 0.2 * rng.normal(size=n_rows), rng.choice(["Oslo", "Rome"], n_rows)
    y = (
        X.up
        + np.sin(4 * X.up)
        + np.where(X.city == "Oslo", -2, 1) * X.down
        + np.cos(2 * X.free)
        + 3 * (X.twin - X.up)
    )
    X.loc[::20, "down"] = np.nan
    return X, y


def assert_monotone(module, row, sweep=()):
    steps = np.sort([*sweep, *np.linspace(-4, 4, 81)])
    for name, sign in SIGNS.items():
        rows = pd.DataFrame([row] * len(steps)).assign(**{name: steps})
        answers = module.outputs_for_raw(rows, module.schema.encoder, DataReport())[:, -1]
        assert (sign * answers.diff()).min() > -1e-5 * (1 + answers.abs().max())


@pytest.fixture(scope="module", params=KINDS)
def fitted(request):
    X, y = table()
    model = getattr(estimators, request.param)(monotonic_cst=SIGNS, random_state=0)
    return model.fit(X, y > 0 if "Classifier" in request.param else y)


@given(
    st.lists(numbers | st.just(np.nan), min_size=4, max_size=4),
    st.sampled_from(["Oslo", "Rome", "Bonn", None]),
    st.lists(numbers),
)
def test_it_holds_for_any_row_within_the_training_range_and_beyond(fitted, cells, city, sweep):
    assert_monotone(fitted.module_, dict(zip(table(1)[0], [*cells, city], strict=True)), sweep)


def test_the_allowed_effects_and_the_free_columns_are_learnt(fitted):
    rows = pd.DataFrame({"up": [0, 2, 0, 0], "down": [0, 0, -1, 0], "free": [0, 0, 0, 1.5], "city": "Oslo"})
    outputs = fitted.module_.outputs_for_raw(rows.assign(twin=rows.up), fitted.module_.schema.encoder)
    base, *others = outputs[:, -1] - outputs[:, :-1].sum(1)
    assert [each.sign() for each in torch.stack(others) - base] == [1, 1, -1]


def test_without_it_this_table_is_not_monotone():
    X, y = table()
    with pytest.raises(AssertionError):
        assert_monotone(estimators.GALRegressor(random_state=0).fit(X, y).module_, X.iloc[1].to_dict())


@pytest.mark.parametrize("kind", [GALEnsemble, GALNetwork])
def test_it_holds_for_averaged_weights_and_a_run_that_is_cut_short(kind):
    X, y = table()
    model, callbacks = (
        kind(monotonic_cst=SIGNS, loss="absolute"),
        [UnitInsertion(), Pruning(), WeightAveraging()],
    )
    quiet_trainer(*callbacks, max_steps=60).fit(model, ArrayDataModule(X, y))
    for row in X[:20].to_dict("records"):
        assert_monotone(model, row)


def test_an_array_of_signs_is_saved_and_exported():
    X, y = table()
    X = X.drop(columns="city")
    model = estimators.GALRegressor(monotonic_cst=np.array([1, -1, 0, 0]), max_epochs=3).fit(X, y)
    model.save("model.ckpt")
    loaded = estimators.load("model.ckpt")
    assert [*loaded.monotonic_cst] == [1, -1, 0, 0]
    assert (loaded.predict(X) == model.predict(X)).all()
    assert_monotone(loaded.module_, X.iloc[1].to_dict())
    assert export(model, "model.onnx", X).difference < 1e-4


def test_the_command_takes_it():
    X, y = table()
    X.assign(y=y).to_csv("rows.csv", index=False)
    options = "--data.path rows.csv --data.target y --trainer.max_epochs 2 --model.monotonic_cst"
    assert not main(["fit", "--config", "gal_ensemble", *options.split(), "{up: 1, down: -1}"])
    assert_monotone(estimators.load("runs/version_0/best.ckpt").module_, X.iloc[1].to_dict())


@pytest.mark.parametrize(
    ("signs", "message"),
    [
        ({"city": 1}, "for columns of numbers, and not for 'city'"),
        ({"upp": 1}, "monotonic_cst.*no column 'upp'"),
        ({"up": 2}, "must give 1, -1 or 0"),
        ("up", "must give 1, -1 or 0"),
        ([1, 0], "2 entries, and the table 5 columns"),
    ],
)
@pytest.mark.parametrize("kind", ["GALEnsembleRegressor", "GALRegressor"])
def test_bad_constraints_are_refused(kind, signs, message):
    with pytest.raises(ValueError, match=message):
        getattr(estimators, kind)(monotonic_cst=signs).fit(*table(60))


def test_what_cannot_keep_it_refuses_it_by_name():
    X, y = table(60)
    with pytest.raises(ValueError, match="monotonic_cst is for a number or two classes"):
        estimators.GALClassifier(monotonic_cst=SIGNS).fit(X, np.digitize(y, [-1, 1]))
    with pytest.raises(ValueError, match="monotonic_cst needs the columns"):
        GALNetwork(4, 1, monotonic_cst=[1, 0, 0, 0])
    with pytest.raises(TypeError, match="monotonic_cst"):
        estimators.SoftForestRegressor(monotonic_cst=SIGNS)
