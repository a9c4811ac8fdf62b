import warnings

import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.patches import FancyBboxPatch, PathPatch
from rich.cells import cell_len

import zoo
from tests.helpers import quiet_trainer
from tests.inspection.tables import with_random_gates
from zoo.datamodules import ArrayDataModule
from zoo.inspection import Overview
from zoo.inspection.plots.style import fonts_for, label, render


def test_edges_are_as_wide_as_their_traffic(classifier):
    overview = Overview(*classifier)
    widths = [each.get_linewidth() for each in overview.figure().findobj(PathPatch)]
    yes = overview.tree.root.yes
    counts = [overview.tallies[leaf].sum() for leaf, _ in overview.tree.walk() if isinstance(leaf, int)]
    share = sum(counts[: str(yes).count("Split") + 1]) / sum(counts)
    assert widths[0] / (widths[0] + widths[1]) == pytest.approx(share)
    assert len({each.get_linewidth() for each in Overview(classifier[0]).figure().findobj(PathPatch)}) == 1


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize("n_columns", [1, 3, 8])
def test_nothing_in_the_diagram_overlaps_or_is_cut_off(classifier, n_columns):
    figure = Overview(with_random_gates(classifier[0], n_columns, 0), classifier[1]).figure()
    texts = [each.get_window_extent() for each in figure.axes[0].texts]
    boxes = [each.get_window_extent() for each in figure.axes[0].patches if isinstance(each, FancyBboxPatch)]
    for group in (texts, boxes):
        assert all(each.shrunk(1, 0.8).count_overlaps(group) <= 1 for each in group)
        assert all(figure.bbox.count_contains(each.corners()) == 4 for each in group)


def test_a_large_tree_is_drawn_to_a_depth_that_fits():
    texts = [
        each.get_text() for each in Overview(zoo.SoftDecisionTree(2, 12, depth=7)).figure().axes[0].texts
    ]
    assert texts.count("… 2 leaves") == 64


def test_the_regions_are_the_models_answers():
    rows = np.random.default_rng(0).uniform(-1, 1, (300, 2))
    model, data = (
        zoo.SoftDecisionTree(),
        ArrayDataModule(rows, rows[:, 0] > 0, test_fraction=0, val_fraction=0),
    )
    quiet_trainer().fit(model, data)
    overview, style = Overview(model, data), dict(mpl.rcParams)
    colours = overview.figure(columns=["x0", "x1"]).axes[0].collections[0].get_array()
    bluish = colours[..., 2] > colours[..., 0]
    assert bluish[:, :70].all()
    assert not bluish[:, 90:].any()
    assert overview.notes == ["Scores are lacking: no rows were held out."]
    assert dict(mpl.rcParams) == style


def test_a_character_that_no_font_has_is_named_for_png_only():
    figure = Overview(zoo.SoftDecisionTree(2, 2)).figure()
    figure.text(0, 0, "\U0010fffd")
    with pytest.warns(UserWarning, match="No installed font"):
        assert render(figure, "png").startswith(b"\x89PNG")
    with warnings.catch_warnings(action="error"):
        render(figure, "svg")
    assert fonts_for("Привет")[0] == "DejaVu Sans"
    assert len(fonts_for("𝒜")) > len(fonts_for("A"))


def test_long_names_keep_both_ends():
    assert label("customer_lifetime_value_in_2024", 16) == "customer_l…_2024"
    assert cell_len(label("收" * 40, 16)) <= 16
    assert label("שם") == "\u200eשם\u200e"
    assert label("a\nb") == "a b"
