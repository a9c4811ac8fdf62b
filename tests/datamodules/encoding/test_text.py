"""Columns of free text: when they are used, what they may not give away, and what is kept of them."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch

from zoo.datamodules import ArrayDataModule, DataReport, Schema, TableDataModule
from zoo.datamodules.encoding.text import choosing
from zoo.estimators import GALEnsembleRegressor, SoftTreeClassifier, TableEncoder, load
from zoo.inspection import Overview, explain, export

pytestmark = pytest.mark.filterwarnings("ignore::zoo.datamodules.DataWarning")

LATIN, CHINESE = "abcdefghijklmnopqrstuvwxyz", "".join(map(chr, range(0x4E00, 0x4F00)))


def remarks(n_rows=400, n_topics=2, letters=LATIN, space=" "):
    """Each row's topic, and a remark of five words, of which two belong to that topic."""
    rng = np.random.default_rng(0)
    words = np.array(["".join(rng.choice([*letters], 5)) for _ in range(100 + 3 * n_topics)])
    topics = rng.integers(n_topics, size=n_rows)
    own = 100 + 3 * topics[:, None] + rng.integers(3, size=(n_rows, 2))
    chosen = rng.permuted(np.c_[own, rng.integers(100, size=(n_rows, 3))], axis=1)
    return pd.DataFrame({"remark": [*map(space.join, words[chosen])]}), topics


def prepared(X, y, **options):
    data = TableDataModule(X.assign(y=y), "y", seed=0, **options)
    data.setup()
    return data


def correlation(rows):
    return np.corrcoef(rows.x[:, -1], rows.y)[0, 1]


def with_numbers(X):
    return X.assign(size=np.random.default_rng(1).normal(size=len(X)))


@pytest.mark.parametrize(("letters", "space"), [(LATIN, " "), (CHINESE, "")], ids=["Latin", "Chinese"])
def test_text_alone_is_used_in_any_script(letters, space):
    data = prepared(*remarks(letters=letters, space=space))
    assert "Text: remark" in data.summary()
    assert not data.report.left_out
    assert correlation(data.test_rows) > 0.8


def test_each_of_many_classes_gets_a_score():
    data = prepared(*remarks(800, 20), task="classification")
    assert (data.test_rows.x.argmax(1) == data.test_rows.y).float().mean() > 0.9


def test_text_that_does_not_help_is_left_out_unless_declared():
    X, topics = remarks()
    noise = np.random.default_rng(2).permutation(topics)
    assert prepared(with_numbers(X), noise).report.left_out == {"remark": "free text"}
    assert not prepared(with_numbers(X), topics, derive_features=False).schema.encoder.texts
    with pytest.raises(ValueError, match="listed under text"):
        prepared(X, noise)
    with pytest.raises(ValueError, match="Only the zoo's models"):
        TableEncoder({"text": ["remark"]}).fit(X)
    # The training rows get their scores out of fold, so the noise is not learnt by heart.
    assert abs(correlation(prepared(X, noise, text="Remark").train_rows)) < 0.25


@pytest.mark.parametrize("key", ["K{:04}", "Order no. {} of 2024", "Заказ-{}", "{:x}@example.org"])
def test_keys_of_a_sorted_table_are_not_read_as_text(key):
    X = with_numbers(pd.DataFrame({"label": [*map(key.format, range(400))]}))
    assert not prepared(X, np.arange(400) // 200).schema.encoder.texts


@pytest.mark.parametrize("first", [0, 123_000])
def test_serial_numbers_within_text_do_not_count(first):
    X = with_numbers(remarks()[0])
    X["remark"] = [f"Ticket {n}: {text}" for n, text in enumerate(X.remark, first)]
    assert not prepared(X, np.arange(400) // 200).schema.encoder.texts


def test_a_row_counter_beside_text_is_left_out():
    X, topics = remarks()
    data = prepared(X.iloc[topics.argsort()].assign(n=np.arange(len(X))), np.sort(topics))
    assert [*data.schema.encoder.types] == ["remark"]


def test_names_that_come_back_with_their_label_are_not_read_as_text():
    rng = np.random.default_rng(0)
    parts = ["".join(rng.choice([*LATIN], 6)) for _ in range(300)]
    names, labels = np.array([" ".join(rng.choice(parts, 2)) for _ in range(600)]), rng.integers(2, size=600)
    person = np.r_[np.arange(600), rng.integers(60, size=140)]
    assert not prepared(
        with_numbers(pd.DataFrame({"name": names[person]})), labels[person]
    ).schema.encoder.texts


def test_repeated_text_is_a_category_too_and_no_rare_text_is_kept():
    X, topics = remarks()
    rows = np.r_[np.arange(400), np.arange(300) % 40]
    X = with_numbers(X.iloc[rows].reset_index(drop=True))
    X.loc[100:101, "remark"] += " жжжж"
    data = prepared(X, topics[rows])
    encoder, stored = data.schema.encoder, pickle.dumps(data.schema.to_dict())
    assert [each.kind for each in encoder.columns if each.name == "remark"] == ["category", "text"]
    assert not any(text.encode() in stored for text in X.remark[40:400])
    assert correlation(data.test_rows) > 0.8
    # A word that under three texts have is as good as one that none has.
    report, (text,) = DataReport(), encoder.texts["remark"]
    rare, unknown = encoder.values(pd.DataFrame({"remark": ["жжжж", "щщщщ"], "size": 0.0}), report)[:, text]
    assert rare == unknown and not report.lines()
    again = TableDataModule(X.assign(y=topics[rows]), "y", seed=0)
    again.use_schema(Schema.from_dict(pickle.loads(stored)))
    again.setup()
    assert torch.equal(again.train_rows.x, data.train_rows.x)


def test_rare_prose_is_not_kept_where_only_its_repeats_help():
    X, _ = remarks()
    rows = np.r_[np.arange(400), np.arange(600) % 80]
    X, y = with_numbers(X.iloc[rows] + " and so on"), np.random.default_rng(5).normal(size=400)[rows]
    _, remark = sorted(prepared(X, y).schema.encoder.columns, key=lambda each: each.name != "size")
    assert remark.statistics and {*remark.categories} <= {*X.remark[:80]}


def test_rows_beyond_the_fitted_sample_get_scores(monkeypatch):
    monkeypatch.setattr(choosing, "_MOST_ROWS", 150)
    assert correlation(prepared(*remarks()).train_rows) > 0.8


def test_weights_decide_between_rows_that_disagree():
    X, topics = remarks()
    heavy = np.arange(len(X)) % 2 == 0
    data = ArrayDataModule(X, np.where(heavy, topics, 1 - topics), np.where(heavy, 9.0, 1.0), seed=0)
    data.setup()
    assert np.corrcoef(data.schema.encoder.transform(X)[:, 0], topics)[0, 1] > 0.7


def test_words_that_only_name_a_group_do_not_help():
    X, shops = remarks(600, 60)
    X, y = with_numbers(X).assign(shop=shops), np.random.default_rng(3).normal(size=60)[shops]
    assert prepared(X, y, ignore="shop").schema.encoder.texts
    assert not prepared(X, y, group="shop").schema.encoder.texts


def test_odd_cells_get_finite_scores():
    X, topics = remarks()
    X.loc[:20, "remark"] = None
    encoder = prepared(X, topics).schema.encoder
    cells = [None, "", " NA ", 12, "\0😀", X.remark[30] * 20_000, X.remark[31], f" {X.remark[31].upper()}\n"]
    x = encoder.transform(pd.DataFrame({"remark": cells}))
    assert x.isfinite().all() and x[0] == x[1] == x[2] and x[-1] == x[-2]
    assert encoder.transform(X[:0]).shape == (0, 1)


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (None, {}, "Nothing can be learnt"),
        ("same", {}, "all alike"),
        ("1", {"numeric": "remark"}, "also under"),
    ],
)
def test_declared_text_that_cannot_be_used_is_refused(cells, options, message):
    X, topics = remarks(60)
    with pytest.raises(ValueError, match=message):
        prepared(with_numbers(X).assign(remark=cells), topics, text="remark", **options)


def test_numbers_and_text_together_with_honest_cross_validation():
    X, topics = remarks(600)
    X = with_numbers(X)
    y = (2 * topics - 1) * (1 + X["size"]) + np.random.default_rng(4).normal(size=len(X)) / 2
    model = GALEnsembleRegressor(random_state=0).fit(X[:400], y[:400])
    assert (score := model.score(X[400:], y[400:])) > 0.7
    assert abs(model.cv_scores_["r2"] - score) < 0.15


def test_a_tree_on_text_is_saved_explained_and_not_exported(tmp_path):
    X, topics = remarks(n_topics=3)
    X = with_numbers(X)
    model = SoftTreeClassifier(random_state=0, encoder_options={"text": ["remark"]}).fit(X, topics)
    model.save(tmp_path / "model.ckpt")
    assert np.array_equal(load(tmp_path / "model.ckpt").predict_proba(X), model.predict_proba(X))
    assert model.feature_importances_[0] > 0.8
    assert (model.module_.to_hard_tree().predict(X) == topics).mean() > 0.9
    assert "score(remark for " in str(Overview(model))
    for why in explain(model, X[:5]):
        assert max(why.contributions, key=why.contributions.get) == "remark"
        assert not why.counterfactual or "remark" not in why.counterfactual.changes
    for suffix in ("onnx", "json", "py"):
        with pytest.raises(ValueError, match="'remark' under ignore"):
            export(model, tmp_path / f"model.{suffix}")
