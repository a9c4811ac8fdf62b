"""One HTML file that needs no other, and runs no script."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from zoo.inspection.figures import render

if TYPE_CHECKING:
    from zoo.inspection.overview import Overview

_MOST_CLASSES = 40
_PAGE = """\
<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; color: #1f2933; background: white; max-width: 72em;
  margin: 2em auto; padding: 0 1em }}
h1 {{ font-size: 1.5em; overflow-wrap: anywhere }}
h2 {{ font-size: 1.1em; margin-top: 2em; border-bottom: 1px solid #c3cad3 }}
section {{ overflow-x: auto }}
pre {{ background: #f5f7fa; padding: 1em; font-size: 13px; overflow-x: auto }}
table {{ border-collapse: collapse }}
th, td {{ padding: 0.2em 0.7em; text-align: right; font-variant-numeric: tabular-nums }}
th {{ font-weight: 500; text-align: left; max-width: 24em; overflow-wrap: break-word }}
meter {{ width: 14em }}
</style>
</head>
<body>
<h1>{title}</h1>
{body}
</body>
</html>
"""


def html(overview: "Overview", columns: Sequence[str] | None) -> str:
    sections = {}
    if overview.scores:
        scores = (_row(name, f"<td>{value:.3f}</td>") for name, value in overview.scores.items())
        sections[f"Scores on {overview.scored_on}"] = _table(scores)
    if overview.tree:
        sections["Tree"] = _image(overview.figure("tree"), "The tree as a diagram")
    sections["Rules" if overview.tree else "Structure"] = f"<pre>{escape(overview.description())}</pre>"
    sections["Importance by column"] = _table(
        _row(name, f'<td>{share:.1%}</td><td><meter value="{share:.4f}"></meter></td>')
        for name, share in overview.importances.items()
    )
    if overview.confusion is not None:
        sections["Confusion matrix"] = _confusion(overview.confusion, overview.schema.target.classes or [])
    if overview.model.curve:
        sections["Growth"] = _image(overview.figure("history"), "Loss and size by epoch")
    if columns or len(overview.schema.encoder.columns) > 1:
        sections["Decision regions"] = _image(
            overview.figure("regions", columns), "The answer over two columns"
        )
    body = [f"<p>{escape(note)}</p>" for note in overview.notes]
    body += [f"<h2>{heading}</h2>\n<section>{content}</section>" for heading, content in sections.items()]
    return _PAGE.format(title=escape(overview.title), body="\n".join(body))


def _image(figure: Figure, description: str) -> str:
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{b64encode(render(figure, "svg")).decode()}">'


def _row(heading: Any, cells: str) -> str:
    return f"<tr><th>{escape(str(heading))}</th>{cells}</tr>\n"


def _table(rows: Iterable[str]) -> str:
    return f"<table>\n{''.join(rows)}</table>"


def _confusion(counts: NDArray[np.intp], classes: list[Any]) -> str:
    shown = np.sort(np.argsort(-counts.sum(1), kind="stable")[:_MOST_CLASSES])
    rows = [_row("true ↓ predicted →", "".join(f"<th>{escape(str(classes[at]))}</th>" for at in shown))]
    for true in shown:
        cells = []
        for predicted in shown:
            count, colour = counts[true, predicted], "59,125,216" if true == predicted else "214,69,79"
            depth = 0.6 * (count / max(1, counts[true].sum())) ** 0.5
            cells.append(f'<td style="background: rgba({colour},{depth:.2f})">{count:,}</td>')
        rows.append(_row(classes[true], "".join(cells)))
    left_out = f"<p>The {len(shown)} largest of {len(classes)} classes.</p>" * (len(shown) < len(classes))
    return _table(rows) + left_out
