"""Categories with behaviour of their own get embeddings, on every route."""

import numpy as np
import pandas as pd
import pytest
import torch

from tests.helpers import quiet_trainer
from tests.scale.support import META
from zoo import GALEnsemble, GALNetwork, SoftDecisionTree, WeightedKNN, estimators
from zoo.callbacks import UnitInsertion, load_resized
from zoo.datamodules import ArrayDataModule, DataWarning
from zoo.inspection import explain, export
from zoo.models.embeddings import Codes

NAMES = "GALEnsemble", "GAL", "MixtureOfExperts", "SoftForest"


def stores(n_rows=2400, n_stores=60, slope_sd=1.0):
    """Each store has a level and a price slope. The levels alone give an R² of 0.5, and both give 0.97."""
    rng = np.random.default_rng(0)
    store, (price, other) = rng.integers(n_stores, size=n_rows), rng.normal(size=(2, n_rows))
    level, slope = rng.normal(size=(2, n_stores))
    X = pd.DataFrame({"store": [f"store {each}" for each in store], "price": price, "other": other})
    return X, level[store] + slope_sd * slope[store] * price + 0.25 * rng.normal(size=n_rows)


def embedded(X, y, **options):
    data = ArrayDataModule(X, y, **options)
    GALNetwork().plan_data(data)
    data.setup()
    return {each.name: each.n_embedded for each in data.schema.encoder.columns if each.categories}


@pytest.fixture(scope="module", params=NAMES)
def fitted(request):
    X, y = stores()
    return getattr(estimators, f"{request.param}Regressor")(random_state=0).fit(X[:1800], y[:1800])


def test_each_stores_slope_is_learnt(fitted):
    X, y = stores()
    assert fitted.score(X[1800:], y[1800:]) > 0.92
    assert "store (embeddings of 60 categories)" in fitted.data_summary_


def test_an_unseen_store_is_an_average_one(fitted):
    rows = pd.DataFrame({"store": ["new", None], "price": 1.0, "other": 0.0})
    with pytest.warns(DataWarning, match="store"):
        assert np.abs(fitted.predict(rows)).max() < 0.8


def test_a_checkpoint_and_bare_weights_hold_the_embeddings(fitted):
    X, module = stores()[0][:50], fitted.module_
    fitted.save("model.ckpt")
    assert (estimators.load("model.ckpt").predict(X) == fitted.predict(X)).all()
    copy, x = load_resized(type(module)(), module.state_dict()).eval(), module.schema.encoder.transform(X)
    assert torch.equal(copy.outputs_for(x), module.outputs_for(x))
    assert [each.requires_grad for each in copy.parameters()] == [
        each.requires_grad for each in module.parameters()
    ]


def test_the_store_is_named_in_explanations(fitted):
    X = stores()[0]
    rows = X[:40].assign(price=X.price.mean())  # so that the store's level is all that sets a row apart
    contributions = pd.DataFrame([each.contributions for each in explain(fitted, rows, background=X)])
    assert np.corrcoef(contributions.store, fitted.predict(rows))[0, 1] > 0.95
    assert contributions.store.std() > 10 * contributions.other.std()


@pytest.mark.parametrize("fitted", ["GALEnsemble", "GAL"], indirect=True)
def test_onnx_looks_the_embeddings_up(fitted):
    assert export(fitted, "model.onnx", stores()[0][:100]).difference < 1e-4


def test_only_behaviour_beyond_the_mean_earns_embeddings():
    X, y = stores()
    X["noise"] = [f"n{each}" for each in np.random.default_rng(1).integers(100, size=len(y))]
    assert embedded(X, y) == {"store": 60, "noise": 0}
    assert embedded(*stores(slope_sd=0)) == {"store": 0}
    assert embedded(X, y, derive_features=False) == {"store": 0, "noise": 0}


def test_two_columns_that_act_together_both_get_them():
    rng = np.random.default_rng(0)
    shop, product = rng.integers(40, size=(2, 6000))
    X = pd.DataFrame({"shop": shop, "product": product}).astype("category")
    y = rng.normal(size=40)[shop] * rng.normal(size=40)[product] + 0.3 * rng.normal(size=6000)
    assert embedded(X, y) == {"shop": 40, "product": 40}


@pytest.mark.parametrize("order", [1, -1])
def test_a_wide_table_finds_the_partner_wherever_it_stands(order):
    X, y = stores()
    noise = pd.DataFrame(np.random.default_rng(1).integers(40, size=(len(y), 70)), dtype="category")
    wide = pd.concat([X.store, noise.add_prefix("noise"), X.price], axis=1).iloc[:, ::order]
    assert {name for name, count in embedded(wide, y + X.price).items() if count} == {"store"}


def test_any_number_of_classes_can_follow_a_category():
    shop = np.random.default_rng(0).integers(120, size=2000)
    X, y = pd.DataFrame({"shop": [f"shop {each}" for each in shop]}), shop % 40
    assert (
        estimators.GALEnsembleClassifier(random_state=0).fit(X[:1500], y[:1500]).score(X[1500:], y[1500:])
        > 0.95
    )


def test_codes_survive_half_precision():
    X, y = stores(6000, 600)
    data = ArrayDataModule(X, y)
    GALNetwork().plan_data(data)
    data.setup()
    lines = Codes(data.schema.encoder.features)(data.train_rows.x.bfloat16())[:, 0].numpy()
    assert lines.max() > 500
    assert (
        pd.Series(lines[lines > 0]).groupby(data.raw("train")[0].store.values[lines > 0]).nunique() == 1
    ).all()
    assert len(np.unique(lines)) >= lines.max()


def test_a_datamodule_gives_codes_only_to_the_models_that_read_them():
    X, y = stores()
    data, seen = ArrayDataModule(X, y > 0), []
    for model in (GALNetwork(), SoftDecisionTree(), GALEnsemble(), WeightedKNN()):
        trainer = quiet_trainer(max_epochs=1)
        trainer.fit(model, data)
        trainer.test(model, data, verbose=False)
        seen.append(any(each.role == "code" for each in model.schema.encoder.features))
    assert seen == [True, False, True, False]


@pytest.mark.parametrize("kind", [GALEnsemble, GALNetwork])
def test_a_resumed_run_ends_with_the_same_embeddings(kind):
    def run(epochs, **resuming):
        torch.manual_seed(0)
        trainer, model = quiet_trainer(UnitInsertion(), max_epochs=epochs), kind()
        trainer.fit(model, ArrayDataModule(*stores()), **resuming)
        return trainer, model

    run(2)[0].save_checkpoint("two.ckpt")
    first, second = (run(3, ckpt_path="two.ckpt")[1] for _ in range(2))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    stored = torch.load("two.ckpt")["state_dict"]
    (name,) = (key for key in stored if key.endswith("table") and stored[key].numel())
    assert not torch.equal(first.state_dict()[name], stored[name])


@pytest.mark.parametrize("kind", [GALEnsemble, GALNetwork])
def test_embeddings_learn_on_a_device(kind):
    model = kind()
    with META.active():
        META.trainer(max_epochs=1).fit(model, ArrayDataModule(*stores()))
    table = model.live.table if kind is GALEnsemble else model.inputs.table
    assert table.is_cpu and table.abs().max() > 0
