"""A hard tree as one Python function that needs only the standard library.

The function is `_HEAD`, then those of `_HELPERS` that the tree needs, then the tree as nested ifs. Text from the
user's table enters the code only through `repr`, so it is always a literal and can never run.
"""

import inspect
import textwrap
from typing import Any

import numpy as np
import pandas as pd
import torch

from zoo.datamodules import MISSING, NO_VALUE, Column, Feature, Schema, category_key, local_clock, plain
from zoo.datamodules.encoding.calendar import WEEKDAYS
from zoo.datamodules.encoding.columns import CategoryColumn, DateColumn, NumberColumn
from zoo.datamodules.encoding.features import Value
from zoo.inspection.exports.sample import Answers, Sample
from zoo.inspection.exports.tree_json import effect_tables
from zoo.inspection.rules import nested_ifs
from zoo.models.soft_tree.hard_tree import HardTree
from zoo.models.soft_tree.questions import Question, Sum, Threshold

_HEAD = '''\
def predict(row, probabilities=False):
    """The answer of a growzoo hard tree for one row: a mapping from column name to cell, or a list of cells.

    A missing cell is None, NaN or empty. A date is a date, a datetime or ISO text. Letter case and spacing do not
    count in a name. With `probabilities`, a classifier returns those of all its classes.
    """
    if not hasattr(row, "keys"):
        row = [*row]
        row = dict(zip({names}, row, strict=True))
{repeated}
    def folded(header):
        from unicodedata import normalize

        text = normalize("NFKC", str(header)).removeprefix("\\ufeff").strip('"')
        return " ".join(text.casefold().split()) or {unnamed!r}

    def cell(name):
        if name in row.keys():
            return row[name]
        alike = [key for key in row.keys() if key is not None and folded(key) == folded(name) and key not in {used}]
        if len(alike) != 1:
            raise KeyError(f"The row needs one column {{name!r}}. Give it, or the cells as a list.")
        return row[alike[0]]

    def unreadable(name, advice):
        error = ValueError(f"{{name!r}} holds {{cell(name)!r}}. {{advice}}")
        error.column = name
        return error

    def missing(name):
        import re

        text = "" if cell(name) is None else str(cell(name)).strip()
        if name in predict.categories:
            return text not in predict.categories[name] and text in {missing!r}
        return text in {missing!r} or text in {gaps!r}.get(name, ()) or bool(re.match({no_value!r}, text))

    def leaf(answer, shares=None):
        return dict(zip({classes!r}, shares)) if probabilities and shares else answer
'''
_REPEATED = """\
    if not all(name in row.keys() for name in {!r}):
        raise KeyError("The training file has two columns of one name, so give the cells as a list.")
"""
_HELPERS = {
    "number": """
    def number(name, otherwise):
        if missing(name):
            return otherwise
        if hasattr(cell(name), "total_seconds"):
            return cell(name).total_seconds() / 86400
        text, is_text = str(cell(name)).strip().lower(), isinstance(cell(name), str)
        has_comma = is_text and name in {comma_columns!r}
        try:
            if not (is_text and name in {unit_columns!r}) and not (has_comma and "." in text):
                return float({{"true": 1, "false": 0}}.get(text, text.replace(",", ".") if has_comma else cell(name)))
        except (TypeError, ValueError):
            pass
        advice = "A column with a decimal comma may have no point in its text." if has_comma else ""
        raise unreadable(name, f"Give a plain number. {{advice}}".strip())
""",
    "moment": """
{local_clock}
    def moment(name):
        from datetime import datetime, timezone

        text = str(cell(name)).strip()
        try:
            found = datetime.fromisoformat(f"1970-01-01 {{text}}" if text[2:3] == ":" else text)
        except ValueError:
            raise unreadable(name, "Give a date, a datetime or ISO text such as 2024-03-31.") from None
        return local_clock(found, {zones!r}[name]).replace(tzinfo=timezone.utc)
""",
    "days": """
    def days(name, otherwise, first=-1e9, last=1e9):
        return otherwise if missing(name) else min(max(moment(name).timestamp() / 86400, first), last)
""",
    "weekday": """
    def weekday(name):
        return None if missing(name) else {weekdays!r}[moment(name).weekday()]
""",
    "day_of_year": """
    def day_of_year(name):
        return 183 if missing(name) else moment(name).replace(year=2000).timetuple().tm_yday
""",
    "hour": """
    def hour(name):
        return 12 if missing(name) else moment(name).timestamp() % 86400 / 3600
""",
    "category": """
{category_key}
    def category(name):
        from unicodedata import normalize

        text = normalize("NFC", str(cell(name))).strip()
        if missing(name) or text in predict.categories[name]:
            return None if missing(name) else text
        return predict.keys[name].get(category_key(text))
""",
    "effect": """
    def effect(name, which):
        by, table = predict.effects[which]["by"], predict.effects[which]["table"]
        if missing(name) or by == "category":
            return 0 if missing(name) else table.get(category(name), 0)
        day = moment(name).date().isoformat()
        return table[day[5:] if by == "calendar day" else min(max(day, next(iter(table))), next(reversed(table)))]
""",
    "slog": """
    def slog(u):
        from math import copysign, log1p

        return copysign(log1p(abs(u)), u)
""",
}
# The code for each kind of reading, to be filled in from `Feature.parameters`.
_EXPRESSIONS = {
    "value": "{value}",
    "log": "slog(({value} - {center!r}) / {spread!r})",
    "category": "(category({column!r}) == {category!r})",
    "missing": "missing({column!r})",
    "weekday": "(weekday({column!r}) == {weekday!r})",
    "season": "day_of_year({column!r})",
    "hour": "hour({column!r})",
    "statistic": "effect({column!r}, {effect!r})",
}


def carries(column: Column, feature: Feature) -> bool:
    return feature.role in _EXPRESSIONS


def write(tree: HardTree, sample: Sample) -> str:
    """The function reads a category as the model does, so it needs no spellings from the `sample`."""
    encoder, classes = tree.schema.encoder, tree.schema.target.classes
    categorical = [column for column in encoder.columns if isinstance(column, CategoryColumn)]
    spellings = {each.name: each.spelling for each in encoder.columns if isinstance(each, NumberColumn)}

    def leaf(at: int) -> str:
        shares = f", {tree.leaves[at].round(7).tolist()}" if classes else ""
        return f"return leaf({plain(tree.answers[at])!r}{shares})"

    body = "\n".join(nested_ifs(tree.root, _condition, leaf, "    "))
    helpers = ""
    for name, code in reversed(_HELPERS.items()):  # a helper calls only those before it
        helpers = code + helpers if f"{name}(" in body + helpers else helpers
    head = (_HEAD + helpers).format(
        **_header_settings(tree.schema),
        used=[*encoder.types],
        gaps={name: each.gaps for name, each in spellings.items() if each.gaps},
        missing=(*MISSING, "NaT"),
        no_value=NO_VALUE,
        classes=classes or [],
        weekdays=WEEKDAYS,
        comma_columns=[name for name, each in spellings.items() if each.decimal == ","],
        unit_columns=[name for name, each in spellings.items() if each.percent or each.unit],
        zones={each.name: each.spelling.zone for each in encoder.columns if isinstance(each, DateColumn)},
        local_clock=textwrap.indent(inspect.getsource(local_clock), "    "),
        category_key=textwrap.indent(inspect.getsource(category_key), "    "),
    )
    tables = {
        "categories": {each.name: dict.fromkeys(each.categories) for each in categorical},
        "keys": {
            each.name: {key: each.categories[at] for key, at in each.keys.items()} for each in categorical
        },
        "effects": effect_tables(tree),
    }
    attributes = {name: table for name, table in tables.items() if f"predict.{name}" in head}
    attributes |= tree.schema.target.threshold_record()
    constants = "".join(f"predict.{name} = {value!r}\n" for name, value in attributes.items())
    return f"{head}\n{body}\n\n\n{constants}"


def run(content: bytes, schema: Schema, sample: Sample) -> Answers:
    """Calls the function on the cells as written. A cell that it refuses is converted, noted and given again."""
    namespace: dict[str, Any] = {}
    exec(content, namespace)
    parsed = schema.encoder.frame(torch.from_numpy(sample.values))

    def answers_for(at: int) -> list[Any]:
        row, refused = {sample.headers[name]: cells[at] for name, cells in sample.cells.items()}, set()
        while True:
            try:
                return [namespace["predict"](row, probabilities) for probabilities in (True, False)]
            except ValueError as error:
                if (name := getattr(error, "column", None)) is None or name in refused:
                    raise
            refused.add(name)
            given = parsed[name].iloc[at]
            given = given.isoformat() if isinstance(given, pd.Timestamp) else given
            row[sample.headers[name]] = given
            sample.converted.setdefault(name, (sample.cells[name][at], np.nan if pd.isna(given) else given))

    answers = [*map(answers_for, range(len(parsed)))]
    expected = [[*shares.values()] if schema.target.classes else [shares] for shares, _ in answers]
    return Answers(np.array(expected), [label for _, label in answers])


def _header_settings(schema: Schema) -> dict[str, str]:
    """The parts of the code that undo what reading did to the training file's header."""
    inputs = [*schema.encoder.input_names]
    columns = [*schema.layout.get("columns", inputs)]
    # A second column of one name was given its position. `csv.DictReader` would put its cell in place of the first's.
    repeated = [
        name
        for at, name in enumerate(columns, 1)
        if (first := name.removesuffix(f" ({at})")) != name and first in schema.encoder.types
    ]
    unnamed = [name for at, name in enumerate(columns) if name == f"Unnamed: {at}"]
    return {
        "names": f"{columns!r} if len(row) == {len(columns)} else " * (len(columns) != len(inputs))
        + repr(inputs),
        "repeated": _REPEATED.format(repeated) if repeated else "",
        "unnamed": unnamed[-1].casefold() if unnamed else "",
    }


def _condition(question: Question) -> list[str]:
    """In pieces, between which a line may break."""
    if isinstance(question, Sum):
        terms = [f"{weight!r} * {_expression(feature)}," for feature, weight in question.terms.items()]
        return [f"sum([{terms[0]}", *terms[1:], f"]) <= {question.limit!r} + {question.slack!r}"]
    missing = f"missing({question.column.name!r})"
    if isinstance(question, Threshold):
        guard = f"{missing} or" if question.missing else f"not {missing} and"
        return [f"{guard} {_expression(question.value)} <= {question.limit!r}"]
    among = f"category({question.column.name!r}) in {question.categories!r}"
    return [" or ".join([among] * bool(question.flags) + [missing] * question.missing)]


def _expression(feature: Feature) -> str:
    parameters = feature.parameters()
    if isinstance(feature, Value):
        arguments = ", ".join(map(repr, [feature.column_name, feature.center, *(feature.within or ())]))
        parameters["value"] = f"{'days' if feature.is_date else 'number'}({arguments})"
    return _EXPRESSIONS[parameters["read"]].format(**parameters)
