"""What contributions are measured against, and towards which class."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.cli.saved import FOLDER, new_rows
from zoo import estimators
from zoo.cli import main
from zoo.datamodules import ArrayDataModule
from zoo.inspection import explain

RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "contract": RNG.choice(["monthly", "yearly"], 800, p=[0.55, 0.45]),
        "age": RNG.normal(40, 10, 800),
        "bill": RNG.lognormal(3, 1, 800),
    }
)
MONTHLY = X[X.contract == "monthly"][-30:]
LEAVES = np.where(RNG.random(800) < np.where(X.contract == "monthly", 0.65, 0.05), "leaves", "stays")


def fitted(name, **options):
    return getattr(estimators, f"{name}Classifier")(max_epochs=3, random_state=0, **options).fit(
        X[:700], LEAVES[:700]
    )


@pytest.fixture(scope="module")
def network():
    return fitted("GAL")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SoftTree", {}),
        ("GAL", {}),
        ("MixtureOfExperts", {}),
        ("SoftForest", {"n_trees": 4}),
        ("GALEnsemble", {"n_members": 3}),
        ("WeightedKNN", {"k": 60, "power": 0}),
        ("OmnivariateTree", {"kinds": ["univariate"]}),
    ],
)
def test_the_commonest_category_leads_where_it_sets_the_risk(name, options):
    fitted(name, **options).save("model.ckpt")
    model = estimators.load("model.ckpt")
    risks = model.predict_proba(X)[:, 0]
    explanations = explain(model, MONTHLY, label="leaves", counterfactuals=False)
    parts = pd.DataFrame(each.contributions for each in explanations).fillna(0)
    assert parts.contract.mean() == pytest.approx(0.45 * 0.6, abs=0.07)
    assert (parts.abs().idxmax(axis=1) == "contract").mean() > 0.9
    assert explanations[0].baseline == pytest.approx(risks[:700].mean(), abs=0.03)
    assert explanations[0].baseline + parts.sum(axis=1).to_numpy() == pytest.approx(
        risks[MONTHLY.index], abs=1e-5
    )

    among_their_own = explain(model, MONTHLY, background=MONTHLY, label="leaves", counterfactuals=False)
    assert among_their_own[0].baseline == pytest.approx(risks[MONTHLY.index].mean(), abs=1e-5)
    assert not any("contract" in each.contributions for each in among_their_own)


def test_a_label_fixes_what_a_plus_means(network):
    for own, fixed, risk in zip(
        explain(network, X[:20]),
        explain(network, X[:20], label="leaves"),
        network.predict_proba(X)[:, 0],
        strict=False,
    ):
        assert (own.label, fixed.label, fixed.prediction) == (own.prediction, "leaves", own.prediction)
        assert fixed.label_probability == pytest.approx(risk, abs=1e-5)
        sign = 1 if own.prediction == "leaves" else -1
        assert fixed.contributions == pytest.approx(
            {k: sign * v for k, v in own.contributions.items()}, abs=1e-4
        )
        assert ("probability of leaves" in str(fixed)) == (sign < 0)


def test_any_of_many_classes_can_be_explained():
    rows = np.random.default_rng(0).uniform(size=(600, 2))
    model = estimators.GALClassifier(max_epochs=3, random_state=0).fit(rows, (rows[:, 0] * 8).astype(int))
    for each, chance in zip(explain(model, rows, label=7), model.predict_proba(rows)[:, 7], strict=True):
        assert each.baseline + sum(each.contributions.values()) == pytest.approx(chance, abs=1e-5)
        assert each.contributions["x0"] > 0.3 or each.prediction != 7


def profile_of(rows, weights=None):
    data = ArrayDataModule(rows, np.arange(len(rows)) / 7, weights, val_fraction=0, test_fraction=0)
    data.setup()
    return data.schema.encoder.frame(data.schema.profile.sample())


def test_made_up_rows_are_distributed_as_the_weighted_training_rows_and_hold_none_of_their_numbers():
    rows = X.assign(twin=X.age + np.random.default_rng(1).normal(0, 1, 800), gappy=X.bill.where(X.age < 45))
    made_up = profile_of(rows)
    assert (made_up.contract == "monthly").mean() == pytest.approx((X.contract == "monthly").mean(), abs=0.01)
    assert made_up.gappy.isna().mean() == pytest.approx(rows.gappy.isna().mean(), abs=0.01)
    assert made_up.bill.median() == pytest.approx(rows.bill.median(), rel=0.03)
    assert (made_up.twin - made_up.age).std() == pytest.approx(1, abs=0.3)
    assert not made_up.age.isin(rows.age).any() and not profile_of(X[:20]).age.isin(X.age).any()
    weights = np.where(X.contract == "monthly", 1, 11)
    share = np.average(X.contract == "monthly", weights=weights)
    assert (profile_of(X, weights).contract == "monthly").mean() == pytest.approx(share, abs=0.02)
    assert profile_of(X, [1e6] + [1] * 799).age.std() == pytest.approx(10, abs=1)


def test_the_command_takes_a_background_and_a_label(network, capsys):
    network.save("model.ckpt")
    MONTHLY.to_csv("rows.csv", index=False)
    pd.concat([X] * 3).sort_values("contract").to_csv("sorted.csv", index=False)
    for options, background in (
        ("", None),
        ("--background rows.csv", MONTHLY),
        ("--background sorted.csv", X),
    ):
        assert (
            main(f"explain model.ckpt --data.path rows.csv --label leaves --format json {options}".split())
            == 0
        )
        printed, (expected, *_) = (
            capsys.readouterr().out,
            explain(network, MONTHLY, background=background, label="leaves"),
        )
        close = pytest.approx(expected.contributions, abs=0.03 if background is X else 1e-5)
        assert json.loads(printed)[0]["contributions"] == close


def test_a_checkpoint_without_a_profile_explains_and_says_against_what(capsys):
    Path("rows.csv").write_text(new_rows().to_csv(index=False))
    assert main(["explain", str(FOLDER / "0.2.0" / "gal_ensemble.ckpt"), "--data.path", "rows.csv"]) == 0
    printed = capsys.readouterr()
    assert printed.out.count("from the average") == 5 and "--background" in printed.err


def test_a_wrong_label_or_an_empty_background_is_named(network):
    with pytest.raises(ValueError, match="no class 'left' to explain: choose from 'leaves', 'stays'"):
        explain(network, X, label="left")
    with pytest.raises(ValueError, match="is a number, so there is no class"):
        explain(estimators.load(FOLDER / "0.2.0" / "gal_regression.ckpt"), new_rows(), label=1)
    with pytest.raises(ValueError, match="background has no rows"):
        explain(network, X, background=X[:0])
