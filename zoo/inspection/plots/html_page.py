"""The report: one HTML file that needs no other, and runs no script."""

from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from zoo.inspection import wording
from zoo.inspection.explanations.effects import Effect
from zoo.inspection.plots import fit_charts
from zoo.inspection.plots.style import render
from zoo.inspection.scorecard import Scorecard

_MOST_CLASSES = 40  # a wider confusion matrix cannot be read
_OPEN_COLUMNS, _OPEN_LINES = 10, 20  # more are folded away, so that the sections below stay in sight
_PAGE = """\
<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; color: #1f2933; background: white; max-width: 68em;
  margin: 2em auto; padding: 0 1em }}
h1 {{ font-size: 1.5em; overflow-wrap: anywhere }}
h2 {{ font-size: 1.1em; margin-top: 2em; border-bottom: 1px solid #c3cad3 }}
section {{ overflow-x: auto }}
pre {{ background: #f5f7fa; padding: 1em; font-size: 13px; overflow-x: auto }}
table {{ border-collapse: collapse }}
th, td {{ padding: 0.2em 0.7em; text-align: right; font-variant-numeric: tabular-nums }}
th {{ font-weight: 500; text-align: left; max-width: 24em; overflow-wrap: break-word }}
thead th {{ color: #616e7c; text-align: right }}
p, small, summary {{ color: #616e7c; overflow-wrap: anywhere }}
p {{ margin: 0.5em 0 }}
summary {{ cursor: pointer; margin: 0.5em 0 }}
img {{ max-width: 100%; min-width: 30em }}
img.scrolls {{ max-width: none; min-width: 0 }}
meter {{ width: 100% }}
.column {{ display: grid; grid-template-columns: minmax(0, 14em) 3.5em 9em 1fr; gap: 0 0.7em; padding: 0.15em 0;
  align-items: center; overflow-wrap: anywhere }}
.column data {{ text-align: right; font-variant-numeric: tabular-nums }}
.panels {{ display: grid; grid-template-columns: repeat(auto-fill, minmax(min(19em, 100%), 1fr));
  gap: 1em; margin-top: 1em }}
.panels img {{ width: 100%; min-width: 0 }}
@media (max-width: 48em) {{
  .column {{ grid-template-columns: 1fr 3.5em 6em }}
  .column small {{ grid-column: 1 / -1 }}
  th, td {{ padding: 0.2em 0.4em }}
}}
</style>
</head>
<body>
<h1>{title}</h1>
{body}
</body>
</html>
"""


def page(title: str, notes: Iterable[str], sections: Mapping[str, str]) -> str:
    """`sections` maps each heading to what one of the functions below gives."""
    body = [*map(note, notes)]
    body += [f"<h2>{heading}</h2>\n<section>{content}</section>" for heading, content in sections.items()]
    return _PAGE.format(title=escape(title), body="\n".join(body))


def note(text: str) -> str:
    return f"<p>{escape(text)}</p>" if text else ""


def folded(summary: str, lines: Sequence[str], always: bool = False) -> str:
    """Preformatted lines, behind a click unless they are few."""
    text = "<pre>" + escape("\n".join(lines)) + "</pre>" if lines else ""
    return _details(summary, text) if always or len(lines) > _OPEN_LINES else text


def score_sections(card: Scorecard) -> dict[str, str]:
    rows = ["<thead><tr><td></td><th>model</th><th>baseline</th><td></td></tr></thead>"]
    for name, metric in card.metrics.items():
        (ours, base), better = card.written(name), "lower" if metric.is_loss else "higher"
        cells = f"<td><strong>{ours}</strong></td><td>{base}</td><td><small>{better} is better</small></td>"
        rows.append(_row(name, cells))
    sections = {f"Scores on {card.rows_text}": _table(rows) + note(card.baseline)}
    if card.coverage:
        rows = ["<thead><tr><td></td><th>covers</th><th>mean width</th></tr></thead>"]
        for asked, (covered, width) in card.coverage.items():
            cells = f"<td><strong>{covered:.1%}</strong></td><td>{wording.rounded(width)}</td>"
            rows.append(_row(f"{asked:.0%} interval", cells))
        caption = "Of the same rows, the share whose true value lies in its interval."
        sections["Intervals"] = _table(rows) + note(caption)
    return sections


def fit_sections(card: Scorecard) -> dict[str, str]:
    """How the answers fit the truth: a classifier's calibration and confusion matrix, or a regressor's residuals."""
    target, rows = card.target, card.answers
    if not target.classes:
        caption = "A row above the dashed line was predicted too low."
        return {"Residuals": _panels(fit_charts.of_numbers(target.name, rows), caption)}
    caption = "Rows in tenths by probability, with 95% intervals. On the diagonal, a probability means what it says."
    weighted = "" if rows.weight is None else note("Each cell sums its rows' weights.")
    return {
        "Calibration": _panels(fit_charts.of_classes(target, card.calibration, rows), caption),
        "Confusion matrix": _confusion(card.confusion, target.classes) + weighted,
    }


def importances(shares: Mapping[str, float], effects: Mapping[str, Effect]) -> str:
    """A bar for each column, and pictures of the `effects`. `shares` has the largest first."""
    most = max(shares.values(), default=1)
    rows = [
        f'<div class="column"><span>{escape(name)}</span><data>{share:.1%}</data>'
        f'<meter value="{share / most:.4f}"></meter>'
        f"<small>{escape(str(effects.get(name, '')))}</small></div>\n"
        for name, share in shares.items()
    ]
    shown, rest = rows[:_OPEN_COLUMNS], rows[_OPEN_COLUMNS:]
    bars = "".join(shown) + _details(f"{len(rest):,} more", "".join(rest)) or note("No column matters.")
    caption = "The mean answer with one column set to each value in turn. It shows what the model does, not a cause."
    return bars + _panels(fit_charts.effects([*effects.values()]), caption)


def image(figure: Figure, description: str, scrolls: bool = False) -> str:
    """It shrinks to fit the page while it stays legible, unless it `scrolls`."""
    source, kind = b64encode(render(figure, "svg")).decode(), ' class="scrolls"' * scrolls
    return f'<img alt="{escape(description)}"{kind} src="data:image/svg+xml;base64,{source}">'


def _panels(figures: Mapping[str, Figure], caption: str) -> str:
    """Pictures by their descriptions, as many abreast as fit."""
    images = "".join(image(figure, description) for description, figure in figures.items())
    return images and f'<div class="panels">{images}</div>{note(caption)}'


def _confusion(counts: NDArray[Any], classes: list[Any]) -> str:
    """Of numbers of rows, or of summed weights."""
    shown = np.sort(np.argsort(-counts.sum(1), kind="stable")[:_MOST_CLASSES])
    rows = [_row("true ↓ predicted →", "".join(f"<th>{escape(str(classes[at]))}</th>" for at in shown))]
    for true in shown:
        cells = []
        for predicted in shown:
            count, colour = counts[true, predicted], "59,125,216" if true == predicted else "214,69,79"
            depth = 0.6 * (count / (counts[true].sum() or 1)) ** 0.5
            cells.append(f'<td style="background: rgba({colour},{depth:.2f})">{wording.rounded(count)}</td>')
        rows.append(_row(classes[true], "".join(cells)))
    left_out = f"<p>The {len(shown)} largest of {len(classes)} classes.</p>" * (len(shown) < len(classes))
    return _table(rows) + left_out


def _details(summary: str, content: str) -> str:
    return content and f"<details><summary>{escape(summary)}</summary>{content}</details>"


def _row(heading: Any, cells: str) -> str:
    return f"<tr><th>{escape(str(heading))}</th>{cells}</tr>\n"


def _table(rows: Iterable[str]) -> str:
    return f"<table>\n{''.join(rows)}</table>"
