"""What all pictures share: colours, fonts, the shortening of users' text, and rendering to PNG or SVG."""

import io
import unicodedata
import warnings
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec

import matplotlib as mpl
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text
from rich.cells import cell_len

from zoo.fitting import ignoring

MISSING_GLYPH = "Glyph .* missing|Matplotlib currently does not support"
INK, FAINT, LINE, PAPER = "#1f2933", "#616e7c", "#c3cad3", "#f5f7fa"

_CLASS_COLOURS = (
    *("#3b7dd8", "#f08a24", "#2fa36b", "#d6454f", "#8b5fc7"),
    *("#8a6242", "#e377c2", "#1fb5c4", "#b5b82a", "#56606b"),
)
_FONT = "DejaVu Sans"
_STYLE: Any = {
    # A dollar sign in a user's name must not start a formula.
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "text.color": INK,
    "axes.edgecolor": LINE,
    "axes.labelcolor": INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.color": FAINT,
    "ytick.color": FAINT,
    "legend.frameon": False,
    # Text stays text, so that a browser draws any script with its own fonts.
    "svg.fonttype": "none",
    "svg.hashsalt": "growzoo",
}
_MOST_PIXELS = 8000
_LEFT_TO_RIGHT = "\u200e"

P = ParamSpec("P")


def styled(draw: Callable[P, Figure]) -> Callable[P, Figure]:
    """Draws in our style, and gives each text the installed fonts that its characters need."""

    @wraps(draw)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Figure:
        with mpl.rc_context(_STYLE):
            figure = draw(*args, **kwargs)
            for text in figure.findobj(Text):
                text.set_fontfamily(fonts_for(text.get_text()))
        return figure

    return wrapper


def fonts_for(text: str) -> list[str]:
    found = (_font_with(character) for character in text if not character.isascii())
    return [*dict.fromkeys([_FONT, *filter(None, found), "sans-serif"])]


def render(figure: Figure, kind: str) -> bytes:
    """The figure as "png" or "svg"."""
    texts = "".join(text.get_text() for text in figure.findobj(Text)) if kind == "png" else ""
    if lacking := [each for each in texts if not each.isascii() and not _font_with(each)]:
        warnings.warn(
            f"No installed font has {lacking[0]!r}. Install one, or write .svg or .html.", stacklevel=2
        )
    file, dpi = io.BytesIO(), min(150, _MOST_PIXELS / max(figure.get_size_inches()))
    with mpl.rc_context(_STYLE), ignoring(UserWarning, message=MISSING_GLYPH):
        if engine := figure.get_layout_engine():  # left to itself, savefig would draw everything twice
            engine.execute(figure)
            figure.set_layout_engine(None)
        figure.savefig(file, format=kind, dpi=dpi, metadata={"Date": None} if kind == "svg" else None)
    return file.getvalue()


def class_colour(index: int) -> Any:
    if index < len(_CLASS_COLOURS):
        return _CLASS_COLOURS[index]
    # Steps of the golden ratio keep any number of hues apart.
    return mpl.colors.hsv_to_rgb((index * 0.618 % 1, 0.35 + index % 3 / 5, 0.9 - index % 2 / 4))


def label(value: Any, most: int = 36) -> str:
    """A user's text on one line, up to `most` letters wide. Names often differ at the end, so the middle is cut."""
    text = "".join(each if each.isprintable() or each == _LEFT_TO_RIGHT else " " for each in str(value))
    keep = len(text)
    shown = text
    while cell_len(shown) > most:
        keep = min(keep - 1, most)
        shown = f"{text[: keep - keep // 3]}…{text[len(text) - keep // 3 :]}"
    # Without left-to-right marks, an Arabic or Hebrew name would reverse the direction of the formula around it.
    turns = any(unicodedata.bidirectional(each) in ("R", "AL") for each in shown)
    return f"{_LEFT_TO_RIGHT}{shown}{_LEFT_TO_RIGHT}" if turns else shown


@cache
def _font_with(character: str) -> str | None:
    fonts = sorted(
        font_manager.fontManager.ttflist, key=lambda font: (font.name != _FONT, "Sans" not in font.name)
    )
    for font in fonts:
        usable = font.style == "normal" and not font.name.startswith("Last Resort")
        if usable and font_manager.get_font(font.fname).get_char_index(ord(character)):
            return str(font.name)
    return None
