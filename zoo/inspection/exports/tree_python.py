"""A hard tree as one Python function that needs only the standard library.

Users' text enters the code through `repr` alone, so it is always a literal.
"""

import inspect
import textwrap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.datamodules import MISSING, NO_VALUE, Encoder, Schema, category_key
from zoo.inspection import wording
from zoo.inspection.rules import WIDTH, branches
from zoo.models.soft_tree.hard_tree import HardTree
from zoo.models.soft_tree.questions import Membership, Question, Reading, Sum, Threshold

_HEAD = '''\
def predict(row, probabilities=False):
    """The answer of a growzoo hard tree for one row: a mapping from column name to cell, or a list of cells.

    A missing cell is None, NaN or empty. A date is a date, a datetime or ISO text. With `probabilities`, a
    classifier returns those of all its classes.
    """
    if not hasattr(row, "keys"):
        row = dict(zip({names!r}, row, strict=True))
    categories = {categories!r}

    def missing(name):
        import re

        text = "" if row[name] is None else str(row[name]).strip()
        if name in categories:
            return text not in categories[name] and text in {missing!r}
        return text in {missing!r} or bool(re.match({no_value!r}, text))

    def leaf(answer, shares=None):
        return dict(zip({classes!r}, shares)) if probabilities and shares else answer
'''
_HELPERS = {
    "number": """
    def number(name, otherwise):
        if missing(name):
            return otherwise
        if isinstance(row[name], str) and name in {spelled_columns!r}:
            raise ValueError(f"Give {{name!r}} as a number: its text has a decimal comma, a unit or a percent sign.")
        if hasattr(row[name], "total_seconds"):
            return row[name].total_seconds() / 86400
        return float({{"true": 1, "false": 0}}.get(str(row[name]).lower(), row[name]))
""",
    "days": """
    def days(name, otherwise):
        from datetime import datetime, timezone

        if missing(name):
            return otherwise
        text = str(row[name]).strip()
        moment = datetime.fromisoformat(f"1970-01-01 {{text}}" if text[2:3] == ":" else text)
        return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp() / 86400
""",
    "among": """
{category_key}
    def among(name, chosen):
        from unicodedata import normalize

        text = normalize("NFC", str(row[name])).strip()
        if text not in categories[name]:
            text = {keys!r}[name].get(category_key(text))
        return not missing(name) and text in chosen
""",
    "slog": """
    def slog(u):
        from math import copysign, log1p

        return copysign(log1p(abs(u)), u)
""",
}


def write(tree: HardTree) -> str:
    encoder, classes = tree.schema.encoder, tree.schema.target.classes
    categorical = [column for column in encoder.columns if column.categories]
    lines: list[str] = []
    for depth, keyword, content in branches(tree.root, 1):
        indent = "    " * depth
        if isinstance(content, int):
            held = tree.leaves[content]
            answer = f"{classes[held.argmax()]!r}, {held.round(7).tolist()}" if classes else repr(held.item())
            lines.append(f"{indent}return leaf({answer})")
        elif content is None:
            lines.append(f"{indent}else:")
        else:
            first, *others = _condition(content, encoder)
            lines += wording.wrap([f"{keyword} {first}", *others], WIDTH, indent, " " * 8)
            lines[-1] += ":"
    body = "\n".join(lines)
    helpers = "".join(code for name, code in _HELPERS.items() if f"{name}(" in body)
    head = (_HEAD + helpers).format(
        names=encoder.input_names,
        missing=(*MISSING, "NaT"),
        no_value=NO_VALUE,
        classes=classes or [],
        spelled_columns=[
            each.name
            for each in encoder.columns
            if each.spelling.decimal == "," or each.spelling.percent or each.spelling.unit
        ],
        categories={each.name: each.categories for each in categorical},
        category_key=textwrap.indent(inspect.getsource(category_key), "    "),
        keys={
            each.name: {key: each.categories[code] for key, code in each.keys.items()} for each in categorical
        },
    )
    return f"{head}\n{body}\n"


def run(text: str, schema: Schema, rows: Any) -> NDArray[np.float64]:
    """What the leaves hold (rows, outputs), by the function that `text` defines."""
    namespace: dict[str, Any] = {}
    exec(text, namespace)
    answers = [namespace["predict"](row, probabilities=True) for row in rows.to_dict("records")]
    return np.array([[*answer.values()] if schema.target.classes else [answer] for answer in answers])


def _condition(question: Question, encoder: Encoder) -> list[str]:
    """In pieces, between which a line may break."""
    if isinstance(question, Sum):
        terms = [f"{weight!r} * {_reading(reading, encoder)}," for reading, weight in question.terms.items()]
        return [f"sum([{terms[0]}", *terms[1:], f"]) <= {question.limit!r} + {question.slack!r}"]
    column = encoder.columns[question.column]
    if isinstance(question, Threshold):
        read = "days" if column.kind == "date" else "number"
        guard = f"missing({column.name!r}) or" if question.missing else f"not missing({column.name!r}) and"
        return [f"{guard} {read}({column.name!r}, 0) <= {question.limit!r}"]
    return [_membership(question, encoder)]


def _membership(question: Membership, encoder: Encoder) -> str:
    column = encoder.columns[question.column]
    among = f"among({column.name!r}, {[column.categories[code] for code in question.codes]!r})"
    return " or ".join([among] * bool(question.codes) + [f"missing({column.name!r})"] * question.missing)


def _reading(reading: Reading, encoder: Encoder) -> str:
    column = encoder.columns[reading.column]
    if reading.role in ("category", "missing"):
        codes = (reading.code,) if reading.role == "category" else ()
        return _membership(Membership(reading.column, codes, not codes), encoder)
    value = f"{'days' if column.kind == 'date' else 'number'}({column.name!r}, {reading.center!r})"
    return value if reading.role == "value" else f"slog(({value} - {reading.center!r}) / {reading.spread!r})"
