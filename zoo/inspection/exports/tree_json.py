"""A hard tree as JSON: nested questions, by column name."""

import json
from typing import Any

import numpy as np

from zoo.datamodules import Column, Feature, Schema, plain
from zoo.datamodules.encoding.columns import CategoryColumn, DateColumn
from zoo.datamodules.encoding.features import TargetStatistic
from zoo.inspection.exports import json_reader
from zoo.inspection.exports.sample import Answers, Sample, spellings
from zoo.models.soft_tree.hard_tree import HardTree, Node, Split
from zoo.models.soft_tree.questions import Question, Sum, Threshold


def carries(column: Column, feature: Feature) -> bool:
    return feature.role in json_reader.READERS


def write(tree: HardTree, sample: Sample) -> str:
    encoder, target = tree.schema.encoder, tree.schema.target

    def written(node: Node) -> dict[str, Any]:
        if isinstance(node, Split):
            return {"if": _question(node.question), "then": written(node.yes), "else": written(node.no)}
        held = tree.leaves[node]
        if target.classes:
            return {"leaf": node, "predict": plain(tree.answers[node]), "probabilities": held.tolist()}
        return {"leaf": node, "predict": held.item()}

    effects = effect_tables(tree)
    document = {
        # A tree that needs nothing newer stays readable by programs written for the first format.
        "format": 1 + any(each.derived or "within" in each.parameters() for each in tree.features),
        "target": target.name,
        "classes": target.classes,
        "columns": {column.name: column.kind for column in encoder.columns},
        "spellings": {
            each.name: _spellings(each, sample)
            for each in encoder.columns
            if isinstance(each, CategoryColumn)
        },
        "zones": {each.name: each.spelling.zone for each in encoder.columns if isinstance(each, DateColumn)},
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


def effect_tables(tree: HardTree) -> dict[str, dict[str, Any]]:
    """The table of each target statistic that the tree reads, by the feature's name."""
    statistics = (each for each in tree.features if isinstance(each, TargetStatistic))
    return {each.name: {"by": each.statistic.key, "table": each.table} for each in statistics}


def _spellings(column: CategoryColumn, sample: Sample) -> dict[str, Any]:
    """The category that each other text stands for, or None for a missing cell."""
    meanings = {text: column.cell(value) for text, value in spellings(column, sample).items()}
    return {text: category for text, category in meanings.items() if text != category}


def _question(question: Question) -> dict[str, Any]:
    if isinstance(question, Sum):
        terms = [{"weight": weight, **feature.parameters()} for feature, weight in question.terms.items()]
        return {"sum": terms, "at_most": question.limit, "slack": question.slack}
    test = {"at_most": question.limit} if isinstance(question, Threshold) else {"in": question.categories}
    return {"column": question.column.name, **test, "if_missing": question.missing}
