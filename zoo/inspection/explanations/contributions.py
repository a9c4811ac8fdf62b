"""Why a model answers as it does for a row and, for a soft tree, by which path, and what would change the answer."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from zoo.datamodules import DataReport, Encoder, Schema, Target, match_columns, positions, quote
from zoo.importances import typical_values
from zoo.inspection import wording
from zoo.inspection.explanations.counterfactuals import CounterfactualSearch, Margin
from zoo.inspection.explanations.gradients import input_layer, integrated_gradients, quadrature
from zoo.inspection.explanations.shapley import shapley_values
from zoo.inspection.fitted import Fitted, module_of
from zoo.inspection.risk import risk_class
from zoo.models.base import TabularModule, schema_of
from zoo.models.soft_tree import SoftDecisionTree
from zoo.models.soft_tree.questions import question_of

_LISTED = 5
_ROWS_AT_ONCE = 8192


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
        >>> (why,) = explain(SoftTreeClassifier(random_state=0).fit(X, y), [[40]])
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
        >>> (why,) = explain(SoftTreeClassifier(random_state=0).fit(X, y), [[40]])
        >>> why.counterfactual.changes["x0"]["to"] < 19, why.counterfactual.prediction
        (True, 'minor')
    """

    changes: dict[str, dict[str, Any]]
    prediction: Any
    probability: float | None


@dataclass
class Risk:
    """An `Explanation` as seen from the one of two classes that is rare, or that has a threshold.

    Attributes:
        label: That class.
        probability: Its probability, whatever is predicted.
        baseline: The typical row's.
        contributions: By column, parts that add up to the difference.

    Example:
        >>> from zoo.estimators import SoftTreeClassifier
        >>> X, y = [[age] for age in range(60)], ["minor"] * 8 + ["adult"] * 52
        >>> (why,) = explain(SoftTreeClassifier(random_state=0).fit(X, y), [[40]])
        >>> why.prediction, why.risk.label
        ('adult', 'minor')
    """

    label: Any
    probability: float
    baseline: float
    contributions: dict[str, float]


@dataclass
class Explanation:
    """One row's answer. Contributions are by the user's column, against a typical row, and leave out zeros.

    Only a soft tree has a path, a leaf and a counterfactual.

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
        risk: The same contributions towards a rare class, where there is one.
        searched: Whether a counterfactual was looked for.

    Example:
        >>> from zoo.estimators import SoftTreeClassifier
        >>> X, y = [[age] for age in range(60)], ["minor"] * 18 + ["adult"] * 42
        >>> (why,) = explain(SoftTreeClassifier(random_state=0).fit(X, y), [[40]])
        >>> why.prediction, [*why.contributions]
        ('adult', ['x0'])
    """

    prediction: Any
    probability: float | None
    baseline: float
    contributions: dict[str, float]
    path: list[Step] = field(default_factory=list)
    leaf: int | None = None
    leaf_probability: float | None = None
    leaf_prediction: Any = None
    leaf_disagrees: bool = False
    counterfactual: Counterfactual | None = None
    risk: Risk | None = None
    searched: bool = False

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        head, told = _answer(self.prediction, self.probability), self.risk or self
        if risk := self.risk:
            head = (
                f"{wording.name(self.prediction)} (risk of {wording.name(risk.label)} {risk.probability:.3g})"
            )
        lines = [head, f"  from a typical row's {told.baseline:.4g}: {_terms(told.contributions)}"]
        if self.leaf is None:
            return "\n".join(lines)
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
            return "\n".join(lines + ["  no change was found that flips the answer"] * self.searched)
        changes = ", ".join(
            f"{wording.name(name)} from {_cell(change['from'])} to {_cell(change['to'])}"
            for name, change in flip.changes.items()
        )
        return "\n".join([*lines, f"  changing {changes} gives {_answer(flip.prediction, flip.probability)}"])


@torch.no_grad()
def explain(
    model: Fitted,
    rows: Any,
    *,
    freeze: Collection[str] = (),
    toward: Any = None,
    counterfactuals: bool = True,
    report: DataReport | None = None,
) -> list[Explanation]:
    """Explains a model's answer for each raw row.

    Args:
        model: Any of the zoo's models or estimators, trained.
        rows: A frame or an array.
        freeze: The columns that a soft tree's counterfactual must leave alone.
        toward: The label that a counterfactual must reach; by default, and for rows that have it, any other.
            For regression, the number that it must cross; by default the training mean.
        counterfactuals: Whether to search for a soft tree's counterfactuals, which is most of the time it takes.
        report: Counts the cells that are amiss. Without it, they raise one `DataWarning`.
    """
    model, freeze = module_of(model), [freeze] if isinstance(freeze, str) else [*freeze]
    if (freeze or toward is not None) and not isinstance(model, SoftDecisionTree):
        raise ValueError(
            "freeze and toward steer the search for a change, "
            f"which needs a SoftDecisionTree, not a {type(model).__name__}."
        )
    encoder = schema_of(model).encoder
    frozen = {encoder.input_names[at] for at in match_columns(freeze, encoder.input_names, "The model")}
    pieces = encoder.values(rows, report).split(_ROWS_AT_ONCE)
    return [
        each
        for values in pieces
        if len(values)
        for each in _explain(model, values, frozen, toward, counterfactuals)
    ]


def _explain(
    model: TabularModule, values: Tensor, frozen: set[str], toward: Any, counterfactuals: bool
) -> list[Explanation]:
    schema = schema_of(model)
    encoder, target = schema.encoder, schema.target
    x, typical = encoder.expand(values), encoder.expand(typical_values(encoder))
    outputs = model.outputs_for(x)
    if not isinstance(model, SoftDecisionTree):
        asked = _asked(target, outputs)
        if input_layer(model):
            parts = integrated_gradients(model, x, typical, outputs, asked)
        else:
            parts = shapley_values(model, x, typical, asked)
        return _explanations(schema, outputs, model.outputs_for(typical), parts)

    tree = deepcopy(model).to("cpu", torch.float32).requires_grad_(False)
    margin = _margin(schema, outputs, toward)
    flips: list[Counterfactual | None] = [None] * len(values)
    if counterfactuals:
        flips = _verified(
            model, values, CounterfactualSearch(tree, encoder, frozen, margin).run(values), margin
        )

    tree, x, typical = tree.double(), x.double(), typical.double()
    logits = tree.gate_logits(x)
    slopes = (
        _secant_slopes(tree, tree.gate_logits(typical), logits, _asked(target, outputs)).T @ tree.gate_weight
    )
    explanations = _explanations(schema, outputs, tree(typical), _by_column(encoder, slopes * (x - typical)))
    arrival, leaves = (each.tolist() for each in tree.router(logits).max(0))
    leaf_labels, _ = _answers(schema, tree.task.link(tree.leaf_values))
    found = zip(explanations, _paths(tree, x, typical, leaves), leaves, arrival, flips, strict=True)
    for each, path, leaf, chance, flip in found:
        each.path, each.leaf, each.leaf_probability, each.counterfactual = path, leaf, chance, flip
        each.leaf_prediction, each.searched = leaf_labels[leaf], counterfactuals
        each.leaf_disagrees = bool(target.classes) and leaf_labels[leaf] != each.prediction
    return explanations


def _asked(target: Target, outputs: Tensor) -> Tensor:
    """The output to explain in each row: the predicted class's, or the only one."""
    return target.choose(outputs.exp()) if target.classes else torch.zeros(len(outputs), dtype=torch.long)


def _explanations(schema: Schema, outputs: Tensor, usual: Tensor, parts: Tensor) -> list[Explanation]:
    """From the rows' outputs, the typical row's, and the parts (rows, columns) of the `_asked` mean."""
    encoder, target = schema.encoder, schema.target
    if target.classes:
        baselines = usual[0, _asked(target, outputs)].exp().tolist()
    else:
        # Where an answer is held at the target's floor, all parts shrink alike.
        held, free = target.choose(outputs) - target.choose(usual), (outputs - usual)[:, 0]
        parts = parts * torch.where(held == free, 1, held / free)[:, None] * target.scale
        baselines = target.predict(usual).tolist() * len(outputs)
    explanations = [*map(Explanation, *_answers(schema, outputs), baselines, _named(encoder, parts))]
    if target.classes and (at := risk_class(target)) is not None:
        towards = _named(encoder, torch.where(_asked(target, outputs)[:, None] == at, parts, -parts))
        label, baseline = target.classes[at], float(usual[0, at].exp())
        for each, chance, own in zip(explanations, outputs[:, at].exp().tolist(), towards, strict=True):
            each.risk = Risk(label, chance, baseline, own)
    return explanations


def _paths(tree: SoftDecisionTree, x: Tensor, typical: Tensor, leaves: list[int]) -> list[list[Step]]:
    """Each row's steps to its leaf."""
    passing = [(row, edge) for row, leaf in enumerate(leaves) for edge in tree.topology.leaf_paths[leaf]]
    rows, edges = torch.tensor(passing, dtype=torch.long).reshape(-1, 2).T
    gates, signs = edges // 2, edges % 2 * 2 - 1
    logits, usual = signs * tree.gate_logits(x)[gates, rows], signs * tree.gate_logits(typical)[gates, 0]
    encoder = schema_of(tree).encoder
    parts = _named(
        encoder, _by_column(encoder, signs[:, None] * tree.gate_weight[gates] * (x[rows] - typical))
    )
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


def _by_column(encoder: Encoder, parts: Tensor) -> Tensor:
    """Sums (n, features) over each column's features."""
    return parts.new_zeros(len(parts), len(encoder.columns)).index_add_(1, encoder.owners, parts)


def _named(encoder: Encoder, parts: Tensor) -> list[dict[str, float]]:
    names = [column.name for column in encoder.columns]
    return [dict(compress(zip(names, row, strict=True), row)) for row in parts.tolist()]


@torch.enable_grad()
def _secant_slopes(tree: SoftDecisionTree, start: Tensor, end: Tensor, asked: Tensor) -> Tensor:
    """Slopes (gates, rows) whose products with `end - start` are the gates' Shapley shares of the answer.

    The answer is linear in each gate's probability. Along a line through those it is a polynomial of the
    tree's depth, which Gauss-Legendre quadrature integrates exactly.
    """
    first, last = start.sigmoid(), end.sigmoid()
    slopes = torch.zeros_like(end)
    for share, weight in quadrature(tree.topology.depth // 2 + 1):
        chances = first.lerp(last, share).clamp(1e-9, 1 - 1e-9).requires_grad_()
        answers = tree.task.mean(tree.task.mix(tree.router(chances.logit()), tree.leaf_values))
        slopes += weight * torch.autograd.grad(answers.gather(1, asked[:, None]).sum(), chances)[0]
    return slopes * torch.where(
        (end - start).abs() > 1e-6, (last - first) / (end - start), first * (1 - first)
    )


def _answers(schema: Schema, outputs: Tensor) -> tuple[list[Any], list[float | None]]:
    """Labels and their probabilities, or numbers and None."""
    target = schema.target
    if not target.classes:
        return target.predict(outputs).tolist(), [None] * len(outputs)
    classes = _asked(target, outputs)
    return [target.classes[at] for at in classes.tolist()], outputs.gather(1, classes[:, None])[
        :, 0
    ].exp().tolist()


def _margin(schema: Schema, outputs: Tensor, toward: Any) -> Margin:
    target = schema.target
    if not target.classes:
        level = 0.0 if toward is None else float(target.encode([toward]))
        signs = torch.where(outputs > level, -1.0, 1.0)
        return lambda rows, tried: signs[rows] * (tried[..., 0] - level)
    wanted = torch.arange(len(target.classes)) != _asked(target, outputs)[:, None]
    if toward is not None:
        (goal,) = positions([toward], target.classes)
        if goal < 0:
            raise ValueError(
                f"There is no class {toward!r} to go toward: choose from {quote(target.classes)}."
            )
        wanted[wanted[:, goal].clone()] = torch.arange(len(target.classes)) == goal
    pro, contra = wanted.log()[:, None], (~wanted).log()[:, None]
    if target.positive is not None and target.threshold is not None:
        lift = torch.zeros(2)  # makes the two classes level at the threshold
        lift[target.positive] = -torch.tensor(target.threshold, dtype=torch.float64).logit(1e-12)
        pro, contra = pro + lift, contra + lift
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
