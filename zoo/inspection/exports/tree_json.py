"""A hard tree as JSON: nested questions, by column name."""

import json
import math
from typing import Any

import numpy as np

from zoo.datamodules import WEEKDAYS, Encoder, Schema, plain
from zoo.inspection.exports import json_reader
from zoo.inspection.exports.sample import Answers, Sample, spellings
from zoo.models.soft_tree.hard_tree import HardTree, Node, Split
from zoo.models.soft_tree.questions import DERIVED, Question, Reading, Sum, Threshold, held_range


def write(tree: HardTree, sample: Sample) -> str:
    encoder, target = tree.schema.encoder, tree.schema.target

    def written(node: Node) -> dict[str, Any]:
        if isinstance(node, Split):
            return {
                "if": _question(node.question, encoder),
                "then": written(node.yes),
                "else": written(node.no),
            }
        held = tree.leaves[node]
        if target.classes:
            return {"leaf": node, "predict": plain(tree.answers[node]), "probabilities": held.tolist()}
        return {"leaf": node, "predict": held.item()}

    sums = [
        node.question for node, _ in tree.walk() if isinstance(node, Split) and isinstance(node.question, Sum)
    ]
    readings = sorted({reading for each in sums for reading in each.terms})
    effects = {
        _effect_name(each, encoder): _effects(each, encoder) for each in readings if each.role == "statistic"
    }
    document = {
        # A tree that needs nothing newer stays readable by programs written for the first format.
        "format": 1 + any(each.role in DERIVED or encoder.columns[each.column].held for each in readings),
        "target": target.name,
        "classes": target.classes,
        "columns": {column.name: column.kind for column in encoder.columns},
        "spellings": {
            column.name: _spellings(encoder, at, sample)
            for at, column in enumerate(encoder.columns)
            if column.kind == "category"
        },
        "zones": {column.name: column.spelling.zone for column in encoder.columns if column.kind == "date"},
        "tree": written(tree.root),
    } | ({"effects": effects} if effects else {})
    document |= target.threshold_record()
    return json.dumps(document, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def run(content: bytes, schema: Schema, sample: Sample) -> Answers:
    document, columns = json.loads(content), sample.inputs(schema.encoder)
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    leaves = [json_reader.leaf_of(document, row) for row in rows]
    expected = np.array([leaf.get("probabilities", [leaf["predict"]]) for leaf in leaves])
    return Answers(expected, [leaf["predict"] for leaf in leaves])


def _spellings(encoder: Encoder, at: int, sample: Sample) -> dict[str, str | None]:
    """The category that each other text stands for, or None for a missing cell."""
    categories = encoder.columns[at].categories
    meanings = {
        text: None if math.isnan(value) else categories[int(value)]
        for text, value in spellings(encoder, at, sample).items()
    }
    return {text: category for text, category in meanings.items() if text != category}


def _question(question: Question, encoder: Encoder) -> dict[str, Any]:
    if isinstance(question, Sum):
        terms = [
            {"weight": weight, **_reading(reading, encoder)} for reading, weight in question.terms.items()
        ]
        return {"sum": terms, "at_most": question.limit, "slack": question.slack}
    column = encoder.columns[question.column]
    if isinstance(question, Threshold):
        return {"column": column.name, "at_most": question.limit, "if_missing": question.missing}
    categories = [column.categories[code] for code in question.codes]
    return {"column": column.name, "in": categories, "if_missing": question.missing}


def _reading(reading: Reading, encoder: Encoder) -> dict[str, Any]:
    column = encoder.columns[reading.column]
    written: dict[str, Any] = {"column": column.name, "read": reading.role}
    if reading.role == "category":
        written["category"] = column.categories[reading.code]
    if reading.role in ("value", "log"):
        written["center"] = reading.center
    if reading.role == "log":
        written["spread"] = reading.spread
    if reading.role in ("value", "log") and column.held:
        written["within"] = held_range(column)
    if reading.role == "weekday":
        written["weekday"] = WEEKDAYS[reading.code]
    if reading.role == "statistic":
        written["effect"] = _effect_name(reading, encoder)
    return written


def _effect_name(reading: Reading, encoder: Encoder) -> str:
    return next(each.name for each in encoder.features if each[1:] == reading[:3])


def _effects(reading: Reading, encoder: Encoder) -> dict[str, Any]:
    column = encoder.columns[reading.column]
    statistic = column.statistics[reading.code]
    table = dict(zip(statistic.names(column.categories), statistic.effects.tolist(), strict=False))
    return {"by": statistic.key, "table": table}
