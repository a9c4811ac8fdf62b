"""One HTML file that needs no other, and runs no script."""

from base64 import b64encode
from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from zoo.inspection.plots.style import render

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


def page(title: str, notes: Iterable[str], sections: Mapping[str, str]) -> str:
    """`sections` maps each heading to what one of the functions below gives."""
    body = [f"<p>{escape(note)}</p>" for note in notes]
    body += [f"<h2>{heading}</h2>\n<section>{content}</section>" for heading, content in sections.items()]
    return _PAGE.format(title=escape(title), body="\n".join(body))


def text(lines: str) -> str:
    return f"<pre>{escape(lines)}</pre>"


def numbers(values: Mapping[str, float]) -> str:
    return _table(_row(name, f"<td>{value:.3f}</td>") for name, value in values.items())


def bars(shares: Mapping[str, float]) -> str:
    return _table(
        _row(name, f'<td>{share:.1%}</td><td><meter value="{share:.4f}"></meter></td>')
        for name, share in shares.items()
    )


def image(figure: Figure, description: str) -> str:
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{b64encode(render(figure, "svg")).decode()}">'


def confusion(counts: NDArray[np.intp], classes: list[Any]) -> str:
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


def _row(heading: Any, cells: str) -> str:
    return f"<tr><th>{escape(str(heading))}</th>{cells}</tr>\n"


def _table(rows: Iterable[str]) -> str:
    return f"<table>\n{''.join(rows)}</table>"
