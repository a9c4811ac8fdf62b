import base64
import re
import warnings
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import confusion_matrix

import zoo
from tests.helpers import quiet_trainer
from tests.inspection.tables import COLOUR, INCOME
from zoo.callbacks import Pruning, TreeDeepening
from zoo.datamodules import ArrayDataModule, DataWarning, IrisDataModule, TableDataModule
from zoo.inspection import Overview


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.links = set(), "", []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_leaves_count_the_training_rows_and_scores_use_the_held_out_ones(classifier):
    model, data = classifier
    overview, tree, (rows, labels) = Overview(model, data), model.to_hard_tree(), data.raw("test")
    assert sum(map(int, re.findall(r"# (\d+) rows?", str(overview)))) == len(data.indices["train"])
    train, truth = data.raw("train")
    fullest = np.bincount(tree.apply(train)).argmax()
    inside = truth[tree.apply(train) == fullest]
    share = np.mean(inside == tree.answers[fullest])
    assert re.search(rf"# {len(inside)} rows: '?{tree.answers[fullest]}'? {share:.0%}", str(overview))
    assert overview.scores == {
        "soft tree accuracy": np.mean(model.predict(rows) == labels),
        "hard tree accuracy": np.mean(tree.predict(rows) == labels),
        "agreement": np.mean(tree.predict(rows) == model.predict(rows)),
    }
    assert (overview.scorecard.confusion == confusion_matrix(labels, model.predict(rows))).all()


@pytest.mark.parametrize("by", ["class_weight", "sample_weight"])
def test_a_weighted_trees_leaves_show_weighted_shares(by):
    rows, labels = np.repeat([0.0, 1.0], 40)[:, None], np.repeat(["common", "rare"], [70, 10])
    weights = {"rare": 27} if by == "class_weight" else np.where(labels == "rare", 27, 1)
    model = zoo.SoftDecisionTree()
    data = ArrayDataModule(rows, labels, val_fraction=0, test_fraction=0, **{by: weights})
    quiet_trainer(max_epochs=5).fit(model, data)
    overview = Overview(model, data)
    assert "predict rare  # 40 rows, by weight: rare 90%, common 10%" in str(overview)
    assert "90% by weight, 40 rows" in [each.get_text() for each in overview.figure().axes[0].texts]


def test_nothing_is_saved_over_the_training_file_or_the_checkpoint():
    pd.DataFrame({"x": np.arange(40) / 7, "y": ["a", "b"] * 20}).to_csv("train.txt", index=False)
    model, data, trainer = zoo.GALNetwork(), TableDataModule("train.txt", "y"), quiet_trainer(max_epochs=1)
    trainer.fit(model, data)
    trainer.save_checkpoint("model.txt")
    Path("link.html").symlink_to("train.txt")
    before, loaded = {path: path.read_bytes() for path in Path().iterdir()}, Overview.load("model.txt")
    for overview, path in [
        (Overview(model, data), "train.txt"),
        (loaded, "link.html"),
        (loaded, "model.txt"),
    ]:
        with pytest.raises(ValueError, match="would replace the input"):
            overview.save(path)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("GALNetwork", {}, r"4 features -> 2 units -> 3 outputs; \d+ parameters\nunit 0 reads mostly 'petal"),
        ("WeightedKNN", {"k": 3}, r"The 3 nearest rows .*\nstore 0: 10\d rows"),
        (
            "OmnivariateDecisionTree",
            {"kinds": ["univariate"]},
            r"by accuracy: 'petal .*' <= [\d.]+ goes \w+\n +left: ",
        ),
        (
            "HierarchicalMixtureOfExperts",
            {"depth": 1},
            r"gate 0 reads .*\n    left: expert 0 .*\n    right: expert 1",
        ),
        ("SoftForest", {"n_trees": 2, "depth": 2}, r"tree 0: 4 leaves, depth 2\ntree 1: 4 leaves, depth 2"),
    ],
)
def test_other_models_show_their_structure_and_importances(name, options, expected):
    model, data = getattr(zoo, name)(**options), IrisDataModule()
    quiet_trainer().fit(model, data)
    overview = Overview(model, data)
    assert re.search(expected, str(overview))
    assert next(iter(overview.importances)).startswith("petal")
    assert overview.figure().axes[1].get_ylabel() == model.size_unit
    with pytest.raises(ValueError, match="no tree diagram"):
        overview.figure("tree")


def test_the_report_is_self_contained_and_escapes_the_users_text(fitted):
    overview = Overview(*fitted)
    with warnings.catch_warnings(action="error", category=DataWarning):  # the fit has reported on its rows
        overview.save("report.html", columns=[COLOUR, "joined"])
    page = Page("report.html")
    assert page.tags.isdisjoint({"script", "b", "i", "link"})
    assert overview.description() in page.text
    assert INCOME in page.text
    assert ("Confusion matrix" in page.text) == bool(overview.schema.target.classes)
    pictures = [base64.b64decode(link.removeprefix("data:image/svg+xml;base64,")) for link in page.links]
    assert INCOME in "".join(ElementTree.fromstring(pictures[-2]).itertext()), "neither markup nor a formula"
    assert all(link.startswith("data:") for link in page.links)


def test_each_change_is_marked_and_listed_with_its_reason():
    model, data, callbacks = (
        zoo.SoftDecisionTree(),
        IrisDataModule(),
        [TreeDeepening(), Pruning(max_features=1)],
    )
    quiet_trainer(*callbacks, max_epochs=30).fit(model, data)
    changes = [*callbacks[0].history, *callbacks[1].history]
    losses, sizes = Overview(model, data, changes).figure("history").axes
    marks = {line.get_label(): line.get_xydata().tolist() for line in sizes.lines[1:]}
    assert marks.keys() >= {"grow", "narrow gates"}
    assert sorted(point for points in marks.values() for point in points) == sorted(
        [each.epoch, each.size_after] for each in changes
    )
    overview = Overview(model, data, changes)
    assert str(overview).split("Changes:\n  ")[1].split("\n  ") == [*map(str, changes)]
    overview.save("report.html")
    assert all(each.reason in Page("report.html").text for each in changes)
    assert losses.lines[0].get_ydata().tolist() == [each["train_loss"] for each in model.curve]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("tree.pdf",), r"not '\.pdf'"),
        (("report.html", "tree"), "One picture goes in"),
        (("tree.png", "tree", ["age", "tiny"]), "no use for them"),
        (("regions.png", None, ["age", "age"]), "two different columns"),
        (("regions.png", None, ["age", "tinny"]), "Did you mean 'tiny'"),
    ],
)
def test_bad_requests_write_nothing(classifier, arguments, message):
    with pytest.raises(ValueError, match=message):
        Overview(*classifier).save(*arguments)
    assert not [*Path().iterdir()]


def test_an_untrained_model_has_no_history():
    with pytest.raises(ValueError, match="no history"):
        Overview(zoo.GALNetwork(2, 2)).figure()
