"""`explain`: picks the method for a model's contributions, and adds a soft tree's path and counterfactual.

Contributions add up exactly, and approximate Shapley values (see `attribution`). The method depends on the model:

- A soft tree: the Shapley values of its gates, each shared among the gate's columns (`gates`). A few passes.
- The other gradient models: integrated gradients (`gradients`). About ten passes, however many columns there are.
- Any other model, or someone else's `forward`: sampled orders of the columns (`shapley`). 48 passes for each column.

The methods agree on what a column does alone, and differ in how they share out an interaction. What a forecast
adds after the training dates goes to the date.
"""

from collections.abc import Collection
from copy import deepcopy
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo.datamodules import DataReport, Encoder, Schema, Target, as_raw, match_columns, sampled, take
from zoo.inspection import wording
from zoo.inspection.explanations.attribution import Attribution, by_column
from zoo.inspection.explanations.counterfactuals import CounterfactualSearch, Margin
from zoo.inspection.explanations.explanation import Counterfactual, Explanation, Risk, Step
from zoo.inspection.explanations.gates import GateAttribution
from zoo.inspection.explanations.gradients import IntegratedGradients, has_input_layer
from zoo.inspection.explanations.shapley import SampledShapley
from zoo.inspection.fitted import Fitted, module_of
from zoo.models.base import TabularModule, schema_of
from zoo.models.scoring.importances import made_up_values
from zoo.models.soft_tree import SoftDecisionTree

_ROWS_AT_ONCE = 8192  # bounds the memory
_MADE_UP_ROWS = 128  # as many as a profile gives
MOST_BACKGROUND_ROWS = 1024  # a mean over more hardly moves, and each row costs time


def explain(
    model: Fitted,
    rows: Any,
    *,
    background: Any = None,
    label: Any = None,
    freeze: Collection[str] = (),
    toward: Any = None,
    counterfactuals: bool = True,
    report: DataReport | None = None,
) -> list[Explanation]:
    """Explains a model's answer for each raw row.

    Args:
        model: Any of the zoo's models or estimators, trained.
        rows: A frame or an array.
        background: The raw rows to measure against, or of more than 1,024 a sample. By default, rows that are made
            up to be distributed as the training rows were.
        label: The class whose probability is explained in every row. By default, each row's predicted class.
        freeze: The columns that a soft tree's counterfactual must leave alone.
        toward: The label that a counterfactual must reach; by default, and for rows that have it, any other.
            For regression, the number that it must cross; by default the training mean.
        counterfactuals: Whether to search for a soft tree's counterfactuals, which is most of the time it takes.
        report: Counts the cells that are amiss. Without it, they raise one `DataWarning`.
    """
    explainer = Explainer(module_of(model), background, label, freeze, toward, counterfactuals, report)
    return explainer.explain(rows)


class Explainer:
    """`explain` for rows that come in several pieces. The work on the background is done once."""

    @torch.no_grad()
    def __init__(
        self,
        model: TabularModule,
        background: Any,
        label: Any,
        freeze: Collection[str],
        toward: Any,
        counterfactuals: bool = True,
        report: DataReport | None = None,
    ) -> None:
        freeze = [freeze] if isinstance(freeze, str) else [*freeze]
        if (freeze or toward is not None) and not isinstance(model, SoftDecisionTree):
            raise ValueError(
                "freeze and toward steer the search for a change, "
                f"which needs a SoftDecisionTree, not a {type(model).__name__}."
            )
        self._model, self._schema = model, schema_of(model)
        self._toward, self._counterfactuals, self._report = toward, counterfactuals, report
        names = self._schema.encoder.input_names
        self._frozen = {names[at] for at in match_columns(freeze, names, "The model")}
        self._frozen.update(self._schema.encoder.texts)  # no text can be written to have a given score
        self._label = None if label is None else self._schema.target.place_of(label, "to explain")
        self._attribution = _attribution(model, _background(self._schema, background, report))

    @torch.no_grad()
    def explain(self, rows: Any) -> list[Explanation]:
        pieces = self._schema.encoder.values(rows, self._report).split(_ROWS_AT_ONCE)
        return [each for values in pieces if len(values) for each in self._explain(values)]

    def _explain(self, values: Tensor) -> list[Explanation]:
        x = self._schema.encoder.expand(values)
        outputs = self._model.continued(held := self._model.outputs_for(x), values)
        explanations = self._with_contributions(x, held, outputs)
        if not isinstance(self._attribution, GateAttribution):
            return explanations
        tree, x = self._attribution.tree, x.double()
        arrival, leaves = (each.tolist() for each in tree.router(tree.gate_logits(x)).max(0))
        leaf_labels, _ = _answers(self._schema, tree.task.link(tree.leaf_values))
        paths = _paths(tree, x, self._attribution.background.double().mean(0, keepdim=True), leaves)
        found = zip(explanations, paths, leaves, arrival, self._flips(tree, values, outputs), strict=True)
        for each, path, leaf, chance, flip in found:
            each.path, each.leaf, each.leaf_probability, each.counterfactual = path, leaf, chance, flip
            each.leaf_prediction, each.searched = leaf_labels[leaf], self._counterfactuals
            each.leaf_disagrees = bool(self._schema.target.classes) and leaf_labels[leaf] != each.prediction
        return explanations

    def _with_contributions(self, x: Tensor, held: Tensor, outputs: Tensor) -> list[Explanation]:
        """`held` are the outputs with dates held at the end of training. `outputs` also have the forecast beyond it."""
        encoder, target, baselines = self._schema.encoder, self._schema.target, self._attribution.baselines
        asked = _predicted(target, outputs) if self._label is None else torch.full((len(x),), self._label)
        parts, answers = self._attribution.contributions(x, held, asked), _answers(self._schema, outputs)
        if future := self._schema.future:
            moved = self._attribution.answers(outputs) - self._attribution.answers(held)
            parts[:, future.time] += moved.gather(1, asked[:, None])[:, 0]
        if not target.classes:
            usual = target.decode(baselines[asked]).tolist()
            return [*map(Explanation, *answers, usual, _named(encoder, parts * target.scale))]
        explanations = [*map(Explanation, *answers, baselines[asked].tolist(), _named(encoder, parts))]
        chances = outputs.gather(1, asked[:, None])[:, 0].exp()
        for each, own, chance in zip(explanations, asked.tolist(), chances.tolist(), strict=True):
            each.label, each.label_probability = target.classes[own], chance
        if (at := wording.risk_class(target)) is not None and self._label in (None, at):
            towards = _named(encoder, torch.where(asked[:, None] == at, parts, -parts))
            for each, chance, named in zip(explanations, outputs[:, at].exp().tolist(), towards, strict=True):
                each.risk = Risk(target.classes[at], chance, float(baselines[at]), named)
        return explanations

    def _flips(self, tree: SoftDecisionTree, values: Tensor, outputs: Tensor) -> list[Counterfactual | None]:
        margin = _margin(self._schema, outputs, self._toward)  # also checks `toward`
        if not self._counterfactuals:
            return [None] * len(values)
        search = CounterfactualSearch(deepcopy(tree).float(), self._schema.encoder, self._frozen, margin)
        return _verified(self._model, values, search.run(values), margin)


def _background(schema: Schema, rows: Any, report: DataReport | None) -> Tensor:
    """The encoded background. Without rows or a profile, each column is made up alone, from its range or categories."""
    encoder = schema.encoder
    if rows is None:
        values = schema.profile.sample() if schema.profile else made_up_values(encoder, _MADE_UP_ROWS)
        return encoder.expand(values)
    if not len(rows := as_raw(rows)):
        raise ValueError("The background has no rows. Give at least one, or leave it out.")
    return encoder.transform(take(rows, np.sort(sampled(len(rows), MOST_BACKGROUND_ROWS))), report)


def _attribution(model: TabularModule, background: Tensor) -> Attribution:
    if isinstance(model, SoftDecisionTree):
        return GateAttribution(model, background)
    if has_input_layer(model):
        return IntegratedGradients(model, background)
    return SampledShapley(model, background)


def _predicted(target: Target, outputs: Tensor) -> Tensor:
    """Each row's output: the predicted class's, or the only one."""
    return target.choose(outputs.exp()) if target.classes else torch.zeros(len(outputs), dtype=torch.long)


def _paths(tree: SoftDecisionTree, x: Tensor, mean_row: Tensor, leaves: list[int]) -> list[list[Step]]:
    """Each row's steps to its leaf. A gate's logit is linear, so a column's share of it is exact."""
    passing = [(row, edge) for row, leaf in enumerate(leaves) for edge in tree.topology.leaf_paths[leaf]]
    rows, edges = torch.tensor(passing, dtype=torch.long).reshape(-1, 2).T
    gates, signs = edges // 2, edges % 2 * 2 - 1  # gate g has the edges 2g, to the left, and 2g + 1
    logits, usual = signs * tree.gate_logits(x)[gates, rows], signs * tree.gate_logits(mean_row)[gates, 0]
    encoder = schema_of(tree).encoder
    parts = _named(
        encoder, by_column(encoder, signs[:, None] * tree.gate_weight[gates] * (x[rows] - mean_row))
    )
    steps = zip(logits.sigmoid().tolist(), logits.tolist(), usual.tolist(), parts, strict=True)
    paths: list[list[Step]] = [[] for _ in leaves]
    asked = {
        at: wording.gate_question(encoder, tree.gate_weight[at], tree.gate_bias[at])
        for at in gates.unique().tolist()
    }
    for (row, edge), step in zip(passing, steps, strict=True):
        question, yes_is_right = asked[edge // 2]
        paths[row].append(
            Step(edge // 2, question or "any row", "yes" if edge % 2 == yes_is_right else "no", *step)
        )
    return paths


def _named(encoder: Encoder, parts: Tensor) -> list[dict[str, float]]:
    """Each row's parts by their columns' names, without those that are 0."""
    names = [column.name for column in encoder.columns]
    return [dict(compress(zip(names, row, strict=True), row)) for row in parts.tolist()]


def _answers(schema: Schema, outputs: Tensor) -> tuple[list[Any], list[float | None]]:
    """Labels and their probabilities, or numbers and None."""
    target = schema.target
    if not target.classes:
        return target.predict(outputs).tolist(), [None] * len(outputs)
    classes = _predicted(target, outputs)
    chances = outputs.gather(1, classes[:, None])[:, 0].exp()
    return [target.classes[at] for at in classes.tolist()], chances.tolist()


def _margin(schema: Schema, outputs: Tensor, toward: Any) -> Margin:
    """How far a changed row is past the level `toward`, or by how much a wanted class leads the best other one."""
    target = schema.target
    if not target.classes:
        level = 0.0 if toward is None else float(target.encode([toward]))
        signs = torch.where(outputs > level, -1.0, 1.0)
        return lambda rows, tried: signs[rows] * (tried[..., 0] - level)
    wanted = torch.arange(len(target.classes)) != _predicted(target, outputs)[:, None]
    if toward is not None:
        goal = target.place_of(toward, "to go toward")
        wanted[wanted[:, goal].clone()] = torch.arange(len(target.classes)) == goal
    # Additive masks of 0 or minus infinity, which keep the log-probabilities of the wanted classes or of the others.
    pro, contra = wanted.log()[:, None], (~wanted).log()[:, None]
    if target.positive is not None and target.threshold is not None:
        lift = torch.zeros(2)  # shifts the log-odds so that the margin is 0 at the threshold
        lift[target.positive] = -torch.tensor(target.threshold, dtype=torch.float64).logit(1e-12)
        pro, contra = pro + lift, contra + lift
    return lambda rows, tried: (tried + pro[rows]).amax(-1) - (tried + contra[rows]).amax(-1)


def _verified(
    model: TabularModule, values: Tensor, changed: Tensor, margin: Margin
) -> list[Counterfactual | None]:
    """Writes the changed rows out as a user would, and keeps those on which the model does answer otherwise."""
    schema = schema_of(model)
    encoder = schema.encoder
    read = encoder.values(encoder.frame(changed), DataReport())
    is_text = torch.tensor([column.name in encoder.texts for column in encoder.columns])
    again = model.outputs_for_values(torch.where(is_text, values, read), encoder)
    flipped = margin(torch.arange(len(values)), again[:, None]) > 0
    changes: list[dict[str, dict[str, Any]]] = [{} for _ in range(len(values))]
    cells = flipped & (changed != values) & ~changed.isnan()
    for (row, at), old, new in zip(
        cells.nonzero().tolist(), values[cells].tolist(), changed[cells].tolist(), strict=True
    ):
        column = encoder.columns[at]
        changes[row][column.name] = {"from": column.cell(old), "to": column.cell(new)}
    answers = zip(changes, *_answers(schema, again), strict=True)
    return [Counterfactual(*answer) if answer[0] else None for answer in answers]
