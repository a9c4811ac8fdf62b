"""A hard tree as JSON: nested questions, by column name."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.datamodules import WEEKDAYS, DataReport, Encoder, Schema, plain
from zoo.models.soft_tree.hard_tree import HardTree, Node, Split
from zoo.models.soft_tree.questions import DERIVED, Membership, Question, Reading, Sum, Threshold, held_range


def write(tree: HardTree) -> str:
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
        "tree": written(tree.root),
    } | ({"effects": effects} if effects else {})
    document |= target.threshold_record()
    return json.dumps(document, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def run(text: str, schema: Schema, rows: Any) -> NDArray[np.float64]:
    """What the leaves hold (rows, outputs), in the tree that `text` describes."""
    leaves = []

    def read(node: dict[str, Any]) -> Node:
        if "if" in node:
            return Split(_read_question(node["if"], schema.encoder), read(node["then"]), read(node["else"]))
        leaves.append(node.get("probabilities", [node["predict"]]))
        return len(leaves) - 1

    tree = HardTree(schema, read(json.loads(text)["tree"]), np.array(leaves))
    return tree.leaves[tree.apply(rows, DataReport())]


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


def _read_question(question: dict[str, Any], encoder: Encoder) -> Question:
    places = {column.name: at for at, column in enumerate(encoder.columns)}
    if "sum" in question:
        terms = {}
        for term in question["sum"]:
            at = places[term["column"]]
            code = encoder.columns[at].categories.index(term["category"]) if "category" in term else 0
            if "weekday" in term:
                code = WEEKDAYS.index(term["weekday"])
            if "effect" in term:
                code = encoder.features[encoder.feature_names.index(term["effect"])].code
            terms[Reading(at, term["read"], code, term.get("center", 0), term.get("spread", 1))] = term[
                "weight"
            ]
        return Sum(terms, question["at_most"], question["slack"])
    at = places[question["column"]]
    if "in" in question:
        return Membership(
            at, tuple(map(encoder.columns[at].categories.index, question["in"])), question["if_missing"]
        )
    return Threshold(at, question["at_most"], question["if_missing"])
