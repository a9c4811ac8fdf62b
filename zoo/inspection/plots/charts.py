"""The growth history, and the decision regions of two columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axis import Axis
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.layout_engine import TightLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator
from numpy.typing import NDArray

from zoo.callbacks import Change
from zoo.datamodules import Column, DataReport, match_columns, sampled
from zoo.datamodules.encoding.columns import DateColumn, NumberColumn
from zoo.datamodules.encoding.scaling import Floats
from zoo.inspection.explanations.effects import means_with
from zoo.inspection.plots.style import FAINT, INK, LINE, class_colour, label, styled
from zoo.inspection.scorecard import Labelled
from zoo.models.base import TabularModule, schema_of

_MARKS = {  # the marker, its colour and its size
    "grow": ("^", class_colour(2), 6),
    "prune": ("v", class_colour(3), 6),
    "undo": ("X", class_colour(4), 6),
    "narrow gates": ("o", FAINT, 3),
    "prune inputs": ("o", FAINT, 3),
}
_LOSSES = {"train_loss": "training", "val_loss": "validation", "cv_loss": "out of fold"}
_GRID = 160  # cells along an axis
_MISSING_STRIP = 0.12  # of the rest of the axis
_MOST_POINTS = 600  # more would hide the regions
_MOST_NAMES = 20  # on an axis or in a legend


@styled
def history(model: TabularModule, changes: Sequence[Change]) -> Figure:
    """Losses and size by epoch. An epoch's losses stand at its end, and a change at its start."""
    if not model.curve:
        raise ValueError(f"This {type(model).__name__} has no history: it has not finished an epoch.")
    figure = Figure((7, 4.2), layout=TightLayoutEngine(pad=0.4))
    losses, sizes = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    for at, (key, name) in enumerate(_LOSSES.items()):
        if points := [(record["epoch"] + 1, record[key]) for record in model.curve if key in record]:
            losses.plot(*zip(*points, strict=True), ".-", color=class_colour(at), label=name, markersize=4)
    steps = [(record["epoch"], record["size"]) for record in model.curve]
    steps.append((steps[-1][0] + 1, steps[-1][1]))
    sizes.step(*zip(*steps, strict=True), where="post", color=INK, linewidth=1.2)
    for action, (marker, colour, size) in _MARKS.items():
        if made := [(each.epoch, each.size_after) for each in changes if _kind(each, model) == action]:
            sizes.plot(
                *np.transpose(made), marker, color=colour, label=action, clip_on=False, markersize=size
            )
    for epoch in {change.epoch for change in changes if change.size_after != change.size_before}:
        losses.axvline(epoch, color=LINE, linewidth=0.6, zorder=0)
    for axes, name in ((losses, "loss"), (sizes, model.size_unit)):
        axes.set(ylabel=name, ylim=(0, None))
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    sizes.set(xlabel="epoch", xlim=(0, None))
    for axis in (sizes.xaxis, sizes.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    return figure


@styled
def regions(model: TabularModule, names: Sequence[str], sample: Labelled | None) -> Figure:
    """The model's answer over two columns, with the others held at typical values. A sample of rows is drawn on top."""
    schema = schema_of(model)
    encoder, target = schema.encoder, schema.target
    places = [*encoder.places.values()]
    pair = [places[at] for at in match_columns(names, [*encoder.places], "The model")]
    if len({*pair}) != 2 or len(pair) != 2:
        raise ValueError(f"The regions need two different columns, not {[*names]}.")
    columns = [encoder.columns[at] for at in pair]
    edges, middles = zip(*map(_cells_along, columns), strict=True)
    centers = torch.meshgrid([*map(torch.from_numpy, middles)], indexing="xy")
    grid = torch.stack(centers, 2).flatten(0, 1)
    typical = torch.tensor([[column.typical for column in encoder.columns]], dtype=torch.float64)
    expected = means_with(model, typical, pair, grid).float().unflatten(0, centers[0].shape)[:, :, 0]

    figure = Figure((7, 4.8), layout=TightLayoutEngine(pad=0.4))
    axes = figure.subplots()
    if target.classes:
        palette = np.array([to_rgb(class_colour(at)) for at in range(target.n_outputs)])
        chosen = target.choose(expected.flatten(0, 1)).reshape(*expected.shape[:2], 1)
        certainty, classes = expected.gather(2, chosen)[..., 0].numpy(), chosen[..., 0].numpy()
        tints = 1 - (1 - palette[classes]) * 0.45 * certainty[..., None]  # paler where the model is less sure
        mesh = axes.pcolormesh(*edges, tints, rasterized=True)
        dots = [Line2D([], [], marker="o", linestyle="", color=colour) for colour in palette[:_MOST_NAMES]]
        texts = [label(each, 24) for each in target.classes[:_MOST_NAMES]]
        axes.legend(dots, texts, title=label(target.name, 24), loc="upper left", bbox_to_anchor=(1, 1))
    else:
        mesh = axes.pcolormesh(*edges, target.decode(expected[..., 0]), rasterized=True, cmap="viridis")
        figure.colorbar(mesh, label=label(target.name), extend="both")
    if sample is not None:
        shown = sampled(len(sample.labels), _MOST_POINTS, sample.weights)
        points = _scattered(encoder.values(sample.rows, DataReport())[:, pair].numpy()[shown], columns, edges)
        y = target.encode(sample.labels[shown])
        colours = palette[y.numpy()] if target.classes else mesh.to_rgba(target.decode(y))
        axes.scatter(points[:, 0], points[:, 1], s=16, c=colours, edgecolors="white", linewidths=0.5)
    axes.set(xlim=edges[0][[0, -1]], ylim=edges[1][[0, -1]])
    for axis, column, own in zip((axes.xaxis, axes.yaxis), columns, edges, strict=True):
        name_axis(axis, column)
        if column.flag_missing:
            (axes.axvline if axis is axes.xaxis else axes.axhline)(own[-2], color="white", linewidth=3)
            last = own[-2] - (own[-1] - own[-2]) / 2  # a later label would run into the strip's
            axis.set_ticks([tick for tick in axis.get_majorticklocs() if own[0] <= tick <= last])
            axis.set_ticks([own[-2:].mean()], ["missing"], minor=True, color=FAINT)
    if len(places) > 2:
        axes.set_title("The other columns are held at typical values", loc="left", size=8, color=FAINT)
    return figure


def _cells_along(column: Column) -> tuple[Floats, Floats]:
    """The edges and the middles of the cells along one axis. A missing value gets a strip of its own, at the end."""
    edges = _edges(column)
    middles = edges[:-1] / 2 + edges[1:] / 2
    if not column.flag_missing:
        return edges, middles
    width = 1 if column.categories else np.ptp(edges) * _MISSING_STRIP
    return np.append(edges, edges[-1] + width), np.append(middles, np.nan)


def _scattered(points: Floats, columns: Sequence[Column], edges: Sequence[Floats]) -> Floats:
    """Rows of one category are jittered, and those with a missing cell are spread over its strip."""
    rng = np.random.default_rng(0)
    points += rng.uniform(-0.3, 0.3, points.shape) * [bool(column.categories) for column in columns]
    for at, (start, end) in enumerate(each[-2:] for each in edges):
        if columns[at].flag_missing:
            cells = points[:, at]
            in_strip = start + (end - start) * rng.uniform(0.2, 0.8, len(cells))
            points[:, at] = np.where(np.isnan(cells), in_strip, np.where(cells < start, cells, np.nan))
    return points


def _kind(change: Change, model: TabularModule) -> str:
    if change.action != "prune" or change.size_before != change.size_after:
        return change.action
    return "narrow gates" if model.size_unit == "leaves" else "prune inputs"


def _edges(column: Column) -> NDArray[Any]:
    if not isinstance(column, NumberColumn):
        return np.arange(len(column.levels(_MOST_NAMES)) + 1) - 0.5
    low, high = column.minimum, column.maximum
    if column.scaling:  # a few far values would leave no room for the rest
        half_width = 2.5 if column.scaling.squash else 4
        low, high = max(low, column.scaling.invert(-half_width)), min(high, column.scaling.invert(half_width))
    margin = (high - low) / 40 or 0.5
    return np.linspace(low - margin, high + margin, _GRID + 1)


def name_axis(axis: Axis, column: Column) -> None:
    axis.set_label_text(label(next(column.features(0)).name if column.kind == "text" else column.name, 50))
    slanted: dict[str, Any] = {"rotation": 30, "ha": "right"} if axis is axis.axes.xaxis else {}
    if names := [label(each, 20) for each in column.categories[:_MOST_NAMES]]:
        axis.set_ticks(range(len(names)), names, **slanted)
    elif isinstance(column, DateColumn):
        axis.set_major_locator(MaxNLocator(4, integer=True))
        axis.set_major_formatter(FuncFormatter(lambda days, _: str(column.cell(days))))
