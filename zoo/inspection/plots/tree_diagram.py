"""A hard tree as a diagram. It runs from left to right, so that leaves stack up like the lines of a table.

All lengths are in points, with y running down.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import FancyBboxPatch, PathPatch, Rectangle
from matplotlib.path import Path
from matplotlib.textpath import text_to_path
from numpy.typing import NDArray

from zoo.fitting import ignoring
from zoo.inspection import wording
from zoo.inspection.plots.style import (
    FAINT,
    INK,
    LINE,
    MISSING_GLYPH,
    PAPER,
    class_colour,
    fonts_for,
    label,
    styled,
)
from zoo.inspection.rules import answer
from zoo.models.soft_tree.hard_tree import HardTree, Node, Split
from zoo.models.soft_tree.questions import Question
from zoo.output import counted

_MOST_TIPS = 64  # a larger tree is cut off at the depth that keeps it legible
_MOST_LINES, _LINE_CHARACTERS = 5, 26  # in a question's box
_FONT, _LINE_HEIGHT, _PADDING, _GAP, _BAR, _MARGIN = 9, 12.5, 6, 38, 56, 12
_WIDEST_EDGE = 13


@dataclass
class _Box:
    """A question and its two children, or a tip: a leaf, or a subtree that is too deep to draw."""

    leaves: list[int]
    lines: list[str]
    x: float
    y: float = 0.0
    width: float = 0.0
    children: list["_Box"] = field(default_factory=list)


@styled
def draw(tree: HardTree, tallies: NDArray[Any] | None, weights: NDArray[Any] | None = None) -> Figure:
    """Edges are as wide as their share of the rows, and equal without `tallies`. The arguments are as in `rules`."""
    boxes = _lay_out(tree)
    tips = [box for box in boxes if not box.children]
    # The distance between tips. A question's box may be twice as high, since boxes are at least two tips apart.
    pitch = max(26, (max(len(box.lines) for box in boxes) * _LINE_HEIGHT + 2 * _PADDING + 10) / 2)
    left = max(tip.x for tip in tips)
    for at, tip in enumerate(tips):
        tip.x, tip.y = left, (at + 0.5) * pitch
    for box in reversed(boxes):
        box.y = sum(child.y for child in box.children) / 2 if box.children else box.y
    names = max(_width(tip.lines[0], bold=True) for tip in tips) + 10
    notes = [_note(tree, tallies, weights, tip) for tip in tips]
    width, height = left + _BAR + 8 + names + max(map(_width, notes)), len(tips) * pitch

    figure = Figure(((width + 2 * _MARGIN) / 72, (height + 2 * _MARGIN) / 72))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-_MARGIN, width + _MARGIN), ylim=(height + _MARGIN, -_MARGIN))
    axes.set_axis_off()
    for box in boxes:
        for child, word in zip(box.children, ("yes", "no"), strict=False):
            share = 0.1 if tallies is None else tallies[child.leaves].sum() / tallies.sum()
            _draw_edge(axes, box, child, word, share, _edge_colour(tree, child))
        if box.children:
            _draw_question(axes, box)
    for tip, note in zip(tips, notes, strict=True):
        _draw_bar(axes, tree, tallies if weights is None else weights, tip)
        axes.text(left + _BAR + 8, tip.y, tip.lines[0], va="center_baseline", weight=_weight(tip.lines[0]))
        axes.text(left + _BAR + 8 + names, tip.y, note, va="center_baseline", color=FAINT)
    return figure


def _lay_out(tree: HardTree) -> list[_Box]:
    """Each box before those under it, with its text, its x and its width."""
    classes, nodes = tree.schema.target.classes, [*tree.walk()]
    deepest = max(
        cut
        for cut in range(tree.depth + 1)
        if sum(depth < cut and isinstance(node, Split) for node, depth in nodes) < _MOST_TIPS
    )
    boxes: list[_Box] = []

    def place(node: Node, depth: int, x: float) -> _Box:
        box = _Box(_leaves_under(node), [], x)
        boxes.append(box)
        if not isinstance(node, Split):
            box.lines = [label(tree.answers[node], 28) if classes else answer(tree, node)]
        elif depth == deepest:
            box.lines = [f"… {len(box.leaves)} leaves"]
        else:
            box.lines = _lines(node.question)
            box.width = max(map(_width, box.lines)) + 2 * _PADDING
            box.children = [place(child, depth + 1, x + box.width + _GAP) for child in (node.yes, node.no)]
        return box

    place(tree.root, 0, 0)
    return boxes


def _leaves_under(node: Node) -> list[int]:
    return [*_leaves_under(node.yes), *_leaves_under(node.no)] if isinstance(node, Split) else [node]


def _lines(question: Question) -> list[str]:
    parts = [*map(_typeset, wording.question_parts(question, lambda text: label(text, 28), brief=True))]
    lines = wording.wrap(parts, _LINE_CHARACTERS)
    kept = len(parts) - 1
    while len(lines) > _MOST_LINES:
        kept = min(kept - 1, 4 * _MOST_LINES)
        lines = wording.wrap(
            [*parts[:kept], f"… {len(parts) - kept - 1} more … {parts[-1]}"], _LINE_CHARACTERS
        )
    return [label(line, 60) for line in lines]


def _typeset(part: str) -> str:
    """A piece of a question, with mathematical signs in place of Python's."""
    sign, _, rest = part.partition(" ")
    rest = rest.replace(" * ", " × ", 1) if sign in ("+", "-") else rest
    sign = {"<=": "≤", "-": "−"}.get(sign, sign)
    return f"{sign} {rest}".rstrip()


def _weight(text: str) -> str:
    """A fallback font may have no bold face."""
    return "bold" if fonts_for(text) == fonts_for("") else "normal"


def _width(text: str, bold: bool = False) -> float:
    font = FontProperties(family=fonts_for(text), size=_FONT, weight=_weight(text) if bold else "normal")
    with ignoring(UserWarning, message=MISSING_GLYPH):
        return 1.03 * text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]


def _shares(tree: HardTree, tallies: NDArray[Any] | None, tip: _Box) -> NDArray[Any]:
    """The classes' shares of the rows that reach a tip or, with no such rows, its own probabilities."""
    source = tallies if tallies is not None and tallies[tip.leaves].any() else tree.leaves
    return np.asarray(source[tip.leaves].sum(0) / source[tip.leaves].sum())


def _note(tree: HardTree, tallies: NDArray[Any] | None, weights: NDArray[Any] | None, tip: _Box) -> str:
    notes = [] if tallies is None else [counted(int(tallies[tip.leaves].sum()), "rows")]
    if tree.schema.target.classes and len(tip.leaves) == 1 and notes != ["0 rows"]:
        shares = _shares(tree, tallies if weights is None else weights, tip)
        if weights is None and (at := wording.risk_class(tree.schema.target)) is not None:
            notes.insert(0, f"risk {wording.percent(shares[at])}")
        else:
            notes.insert(0, f"{shares[_classes(tree, tip)[0]]:.0%}")
    return (" of " if weights is None else " by weight, ").join(notes)


def _classes(tree: HardTree, box: _Box) -> list[int]:
    return tree.schema.target.choose(torch.from_numpy(tree.leaves[box.leaves])).long().tolist()


def _edge_colour(tree: HardTree, box: _Box) -> Any:
    """The colour of a class if every leaf below predicts it, and else grey."""
    labels = {*_classes(tree, box)}
    return class_colour(labels.pop()) if len(labels) == 1 and tree.schema.target.classes else "#8896a6"


def _draw_edge(axes: Axes, box: _Box, child: _Box, word: str, share: float, colour: Any) -> None:
    thickness, side = max(0.9, _WIDEST_EDGE * share), np.sign(child.y - box.y)
    start, end = box.x + box.width, box.x + box.width + _GAP
    middle, first = (start + end) / 2, box.y + side * thickness / 2
    points = [(start, first), (middle, first), (middle, child.y), (end, child.y), (child.x, child.y)]
    curve = Path(points, [Path.MOVETO, Path.CURVE4, Path.CURVE4, Path.CURVE4, Path.LINETO])
    axes.add_patch(
        PathPatch(curve, fill=False, linewidth=thickness, color=colour, alpha=0.6, capstyle="butt")
    )
    beside = child.y + side * (thickness / 2 + 5)
    axes.text(end - 3, beside, word, ha="right", va="center_baseline", size=7, color=FAINT)


def _draw_question(axes: Axes, box: _Box) -> None:
    height = len(box.lines) * _LINE_HEIGHT + _PADDING
    corner = box.x, box.y - height / 2
    style = "round,pad=0,rounding_size=4"
    axes.add_patch(FancyBboxPatch(corner, box.width, height, style, fc=PAPER, ec=LINE, zorder=2))
    for at, line in enumerate(box.lines):
        y = box.y + (at - (len(box.lines) - 1) / 2) * _LINE_HEIGHT
        axes.text(box.x + _PADDING, y, line, va="center_baseline", color=INK)


def _draw_bar(axes: Axes, tree: HardTree, tallies: NDArray[Any] | None, tip: _Box) -> None:
    """The class shares, or how high the leaf's number stands among the others."""
    axes.add_patch(Rectangle((tip.x, tip.y - 7), _BAR, 14, fc=PAPER, ec=LINE, linewidth=0.5))
    if tree.schema.target.classes:
        shares = _shares(tree, tallies, tip)
    else:
        height = (tree.leaves[tip.leaves].mean(0) - tree.leaves.min()) / (np.ptp(tree.leaves) or 1)
        shares = 0.05 + 0.95 * height  # so that the lowest leaf still shows a bar
    start = tip.x
    for index in np.argsort(-shares)[: np.count_nonzero(shares >= 0.005)]:
        axes.add_patch(Rectangle((start, tip.y - 7), _BAR * shares[index], 14, fc=class_colour(index), lw=0))
        start += _BAR * shares[index]
