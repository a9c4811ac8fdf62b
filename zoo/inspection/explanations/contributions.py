"""Why a soft tree answers as it does for a row, and what would change the answer."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo.datamodules import DataReport, Encoder, Schema, match_columns, plain, positions, quote
from zoo.importances import typical_values
from zoo.inspection import wording
from zoo.inspection.explanations.counterfactuals import CounterfactualSearch, Margin
from zoo.models.base import TabularModule, schema_of
from zoo.models.soft_tree import SoftDecisionTree
from zoo.models.soft_tree.questions import question_of

_LISTED = 5


@dataclass
class Step:
    """One gate on the path of an `Explanation`.

    Attributes:
        gate: Its number in the tree.
        question: What it asks, as the rules print it.
        answer: "yes" or "no".
        probability: That of this answer.
        logit: That of this answer: `baseline` plus the `contributions`.
        baseline: The typical row's logit for this answer.
        contributions: By column, what this row adds to it.

    Example:
        >>> from zoo.estimators import SoftTreeClassifier
        >>> X, y = [[age] for age in range(60)], ["minor"] * 18 + ["adult"] * 42
        >>> (why,) = explain(SoftTreeClassifier(random_state=0).fit(X, y).module_, [[40]])
        >>> why.path[0].question, why.path[0].answer
        ('x0 <= 17...', 'no')
    """

    gate: int
    question: str
    answer: str
    probability: float
    logit: float
    baseline: float
    contributions: dict[str, float]


@dataclass
class Counterfactual:
    """The smallest change found that gives a row another answer.

    Attributes:
        changes: Each changed column's "from" and "to".
        prediction: What the model answers with them.
        probability: That of the `prediction`; None for regression.

    Example:
        >>> from zoo.estimators import SoftTreeClassifier
        >>> X, y = [[age] for age in range(60)], ["minor"] * 18 + ["adult"] * 42
        >>> (why,) = explain(SoftTreeClassifier(random_state=0).fit(X, y).module_, [[40]])
        >>> why.counterfactual.changes["x0"]["to"] < 19, why.counterfactual.prediction
        (True, 'minor')
    """

    changes: dict[str, dict[str, Any]]
    prediction: Any
    probability: float | None


@dataclass
class Explanation:
    """One row's answer. Contributions are by the user's column, against a typical row, and leave out zeros.

    Attributes:
        prediction: The label, or the number.
        probability: That of the `prediction`; None for regression.
        baseline: The typical row's probability of this prediction, or its predicted number.
        contributions: By column, parts that add up to the difference from `baseline`.
        path: The gates that lead to the main leaf.
        leaf: The main leaf, which the row reaches with the highest probability.
        leaf_probability: That probability.
        leaf_prediction: What that leaf alone would answer.
        leaf_disagrees: Whether that is another label than the mixture of all leaves gives.
        counterfactual: A change that flips the answer, or None if none was found.

    Example:
        >>> from zoo.estimators import SoftTreeClassifier
        >>> X, y = [[age] for age in range(60)], ["minor"] * 18 + ["adult"] * 42
        >>> (why,) = explain(SoftTreeClassifier(random_state=0).fit(X, y).module_, [[40]])
        >>> why.prediction, [*why.contributions]
        ('adult', ['x0'])
    """

    prediction: Any
    probability: float | None
    baseline: float
    contributions: dict[str, float]
    path: list[Step]
    leaf: int
    leaf_probability: float
    leaf_prediction: Any
    leaf_disagrees: bool
    counterfactual: Counterfactual | None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        lines = [
            _answer(self.prediction, self.probability),
            f"  from a typical row's {self.baseline:.4g}: {_terms(self.contributions)}",
        ]
        for step in self.path:
            lines += [
                f"  {_abridged(step.question)}? {step.answer}, with probability {step.probability:.3f}",
                f"      logit {step.logit:.3g} = typical {step.baseline:.3g}, {_terms(step.contributions)}",
            ]
        held = _label(self.leaf_prediction, self.probability)
        lines.append(f"  the leaf, reached with probability {self.leaf_probability:.3f}, says {held}")
        if self.leaf_disagrees:
            lines.append("  the main leaf and the mixture disagree: the other leaves outweigh it")
        if not (flip := self.counterfactual):
            return "\n".join([*lines, "  no change was found that flips the answer"])
        changes = ", ".join(
            f"{wording.name(name)} from {_cell(change['from'])} to {_cell(change['to'])}"
            for name, change in flip.changes.items()
        )
        return "\n".join([*lines, f"  changing {changes} gives {_answer(flip.prediction, flip.probability)}"])


@torch.no_grad()
def explain(
    model: TabularModule,
    rows: Any,
    *,
    freeze: Collection[str] = (),
    toward: Any = None,
    report: DataReport | None = None,
) -> list[Explanation]:
    """Explains a soft tree's answer for each raw row.

    Args:
        model: A trained `SoftDecisionTree`.
        rows: A frame or an array.
        freeze: The columns that a counterfactual must leave alone.
        toward: The label that a counterfactual must reach; by default, and for rows that have it, any other.
            For regression, the number that it must cross; by default the training mean.
        report: Counts the cells that are amiss. Without it, they raise one `DataWarning`.
    """
    if not isinstance(model, SoftDecisionTree):
        raise ValueError(
            f"Explanations need a SoftDecisionTree, not a {type(model).__name__}. "
            "`zoo show` gives any model's feature importances."
        )
    schema = schema_of(model)
    encoder, target = schema.encoder, schema.target
    freeze = [freeze] if isinstance(freeze, str) else [*freeze]
    frozen = {encoder.input_names[at] for at in match_columns(freeze, encoder.input_names, "The model")}
    values = encoder.values(rows, report)
    if not len(values):
        return []
    x, tree = encoder.expand(values), deepcopy(model).to("cpu", torch.float32).requires_grad_(False)
    outputs = model.outputs_for(x)
    margin = _margin(schema, outputs, toward)
    flips = _verified(model, values, CounterfactualSearch(tree, encoder, frozen, margin).run(values), margin)

    tree, x, typical = tree.double(), x.double(), encoder.expand(typical_values(encoder)).double()
    logits, asked = tree.gate_logits(x), outputs.argmax(1)
    slopes = _secant_slopes(tree, tree.gate_logits(typical), logits, asked).T @ tree.gate_weight
    contributions = _by_column(encoder, slopes * (x - typical) * target.scale)
    baselines = (tree.task.mean(tree(typical))[0, asked] * target.scale + target.mean).tolist()
    arrival, leaves = (each.tolist() for each in tree.router(logits).max(0))
    paths, (labels, chances) = _paths(tree, x, typical, leaves), _answers(schema, outputs)
    leaf_labels, _ = _answers(schema, tree.task.link(tree.leaf_values))
    return [
        Explanation(
            prediction=labels[row],
            probability=chances[row],
            baseline=baselines[row],
            contributions=contributions[row],
            path=paths[row],
            leaf=leaf,
            leaf_probability=arrival[row],
            leaf_prediction=leaf_labels[leaf],
            leaf_disagrees=bool(target.classes) and leaf_labels[leaf] != labels[row],
            counterfactual=flips[row],
        )
        for row, leaf in enumerate(leaves)
    ]


def _paths(tree: SoftDecisionTree, x: Tensor, typical: Tensor, leaves: list[int]) -> list[list[Step]]:
    """Each row's steps to its leaf."""
    passing = [(row, edge) for row, leaf in enumerate(leaves) for edge in tree.topology.leaf_paths[leaf]]
    rows, edges = torch.tensor(passing, dtype=torch.long).reshape(-1, 2).T
    gates, signs = edges // 2, edges % 2 * 2 - 1
    logits, usual = signs * tree.gate_logits(x)[gates, rows], signs * tree.gate_logits(typical)[gates, 0]
    encoder = schema_of(tree).encoder
    parts = _by_column(encoder, signs[:, None] * tree.gate_weight[gates] * (x[rows] - typical))
    steps = zip(logits.sigmoid().tolist(), logits.tolist(), usual.tolist(), parts, strict=True)
    paths: list[list[Step]] = [[] for _ in leaves]
    asked = {gate: _question(tree, encoder, gate) for gate in gates.unique().tolist()}
    for (row, edge), step in zip(passing, steps, strict=True):
        question, yes_is_right = asked[edge // 2]
        paths[row].append(Step(edge // 2, question, "yes" if edge % 2 == yes_is_right else "no", *step))
    return paths


def _question(tree: SoftDecisionTree, encoder: Encoder, gate: int) -> tuple[str, bool]:
    question, right = question_of(encoder, tree.gate_weight[gate].tolist(), tree.gate_bias[gate].item())
    return " ".join(wording.question_parts(question, encoder)) if question else "any row", right


def _abridged(question: str) -> str:
    return question if len(question) <= 100 else f"{question[:70]} ... {question[-20:]}"


def _by_column(encoder: Encoder, parts: Tensor) -> list[dict[str, float]]:
    """Sums (n, features) over each column's features."""
    names = [column.name for column in encoder.columns]
    sums = parts.new_zeros(len(parts), len(names)).index_add_(1, encoder.owners, parts).tolist()
    return [{name: part for name, part in zip(names, row, strict=True) if part} for row in sums]


@torch.enable_grad()
def _secant_slopes(tree: SoftDecisionTree, start: Tensor, end: Tensor, asked: Tensor) -> Tensor:
    """Slopes (gates, rows) whose products with `end - start` are the gates' Shapley shares of the answer.

    The answer is linear in each gate's probability. Along a line through those it is a polynomial of the
    tree's depth, which Gauss-Legendre quadrature integrates exactly.
    """
    first, last = start.sigmoid(), end.sigmoid()
    nodes, weights = np.polynomial.legendre.leggauss(tree.topology.depth // 2 + 1)
    slopes = torch.zeros_like(end)
    for node, weight in zip(nodes.tolist(), weights.tolist(), strict=True):
        chances = first.lerp(last, (node + 1) / 2).clamp(1e-9, 1 - 1e-9).requires_grad_()
        answers = tree.task.mean(tree.task.mix(tree.router(chances.logit()), tree.leaf_values))
        slopes += weight / 2 * torch.autograd.grad(answers.gather(1, asked[:, None]).sum(), chances)[0]
    return slopes * torch.where(
        (end - start).abs() > 1e-6, (last - first) / (end - start), first * (1 - first)
    )


def _answers(schema: Schema, outputs: Tensor) -> tuple[list[Any], list[float | None]]:
    """Labels and their probabilities, or numbers and None."""
    best, classes = outputs.max(1)
    if schema.target.classes:
        return [*map(plain, schema.target.decode(classes))], best.exp().tolist()
    return schema.target.decode(best).tolist(), [None] * len(best)


def _margin(schema: Schema, outputs: Tensor, toward: Any) -> Margin:
    target = schema.target
    if not target.classes:
        level = 0.0 if toward is None else float(target.encode([toward]))
        signs = torch.where(outputs > level, -1.0, 1.0)
        return lambda rows, tried: signs[rows] * (tried[..., 0] - level)
    wanted = torch.arange(len(target.classes)) != outputs.argmax(1, keepdim=True)
    if toward is not None:
        (goal,) = positions([toward], target.classes)
        if goal < 0:
            raise ValueError(
                f"There is no class {toward!r} to go toward: choose from {quote(target.classes)}."
            )
        wanted[wanted[:, goal].clone()] = torch.arange(len(target.classes)) == goal
    pro, contra = wanted.log()[:, None], (~wanted).log()[:, None]
    return lambda rows, tried: (tried + pro[rows]).amax(-1) - (tried + contra[rows]).amax(-1)


def _verified(
    model: TabularModule, values: Tensor, changed: Tensor, margin: Margin
) -> list[Counterfactual | None]:
    """Writes the changed rows out as a user would, and keeps those on which the model does answer otherwise."""
    schema = schema_of(model)
    encoder = schema.encoder
    again = model.outputs_for(encoder.transform(encoder.frame(changed), DataReport()))
    flipped = margin(torch.arange(len(values)), again[:, None]) > 0
    changes: list[dict[str, dict[str, Any]]] = [{} for _ in range(len(values))]
    cells = flipped & (changed != values) & ~changed.isnan()
    for (row, at), old, new in zip(
        cells.nonzero().tolist(), values[cells].tolist(), changed[cells].tolist(), strict=True
    ):
        column = encoder.columns[at]
        changes[row][column.name] = {"from": wording.cell(column, old), "to": wording.cell(column, new)}
    answers = zip(changes, *_answers(schema, again), strict=True)
    return [Counterfactual(*answer) if answer[0] else None for answer in answers]


def _label(prediction: Any, probability: float | None) -> str:
    return f"{prediction:.6g}" if probability is None else wording.name(prediction)


def _answer(prediction: Any, probability: float | None) -> str:
    return _label(prediction, probability) + (
        "" if probability is None else f" (probability {probability:.3f})"
    )


def _cell(value: Any) -> str:
    return "missing" if value is None else wording.name(value)


def _terms(contributions: dict[str, float]) -> str:
    ranked = sorted(contributions.items(), key=lambda item: -abs(item[1]))
    terms = [f"{wording.name(name)} {part:+.3g}" for name, part in ranked[:_LISTED]]
    if rest := ranked[_LISTED:]:
        terms.append(f"{wording.counted(len(rest), 'others')} {sum(part for _, part in rest):+.3g}")
    return ", ".join(terms) or "no column differs"
