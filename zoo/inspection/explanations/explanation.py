"""What `explain` returns, and how it is printed."""

from dataclasses import asdict, dataclass, field
from typing import Any

from zoo.inspection import wording
from zoo.output import counted

_LISTED = 5  # contributions that fit on a line; the others are summed


@dataclass
class Step:
    """One gate on the path of an `Explanation`.

    Attributes:
        gate: Its number in the tree.
        question: What it asks, as the rules print it.
        answer: "yes" or "no".
        probability: The gate's probability of this answer.
        logit: The logit of that probability: `baseline` plus the `contributions`.
        baseline: The background rows' mean logit for this answer.
        contributions: By column, what this row adds to it.

    Example:
        >>> from zoo.estimators import SoftTreeClassifier
        >>> from zoo.inspection import explain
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
        probability: The probability of the `prediction`; None for regression.

    Example:
        >>> from zoo.estimators import SoftTreeClassifier
        >>> from zoo.inspection import explain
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
        baseline: Its mean over the background rows.
        contributions: By column, parts that add up to the difference.

    Example:
        >>> from zoo.estimators import SoftTreeClassifier
        >>> from zoo.inspection import explain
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
    """One row's answer. Contributions are by the user's column, against background rows, and leave out zeros.

    Only a soft tree has a path, a leaf and a counterfactual.

    Attributes:
        prediction: The label, or the number.
        probability: The probability of the `prediction`; None for regression.
        baseline: The background rows' mean probability of `label`, or their mean predicted number.
        contributions: By column, parts that add up to this row's difference from `baseline`.
        path: The gates that lead to the main leaf.
        leaf: The main leaf, which the row reaches with the highest probability.
        leaf_probability: That probability.
        leaf_prediction: What that leaf alone would answer.
        leaf_disagrees: Whether that is another label than the mixture of all leaves gives.
        counterfactual: A change that flips the answer, or None if none was found.
        risk: The same contributions towards a rare class, where there is one and no other was asked for.
        searched: Whether a counterfactual was looked for.
        label: The class that `contributions` are towards: the one that was asked for, or else the prediction.
            None for regression.
        label_probability: The probability of `label`.

    Example:
        >>> from zoo.estimators import SoftTreeClassifier
        >>> from zoo.inspection import explain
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
    label: Any = None
    label_probability: float | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        head, told = _answer(self.prediction, self.probability), self.risk or self
        name = wording.name(self.prediction)
        if risk := self.risk:
            head = f"{name} (risk of {wording.name(risk.label)} {risk.probability:.3g})"
        elif self.label_probability is not None and self.label != self.prediction:
            head = f"{name} (probability of {wording.name(self.label)} {self.label_probability:.3g})"
        lines = [head, f"  from the average {told.baseline:.4g}: {_terms(told.contributions)}"]
        if self.leaf is None:
            return "\n".join(lines)
        for step in self.path:
            lines += [
                f"  {_abridged(step.question)}? {step.answer}, with probability {step.probability:.3f}",
                f"      logit {step.logit:.3g} = average {step.baseline:.3g}, {_terms(step.contributions)}",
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


def _abridged(question: str) -> str:
    return question if len(question) <= 100 else f"{question[:70]} ... {question[-20:]}"


def _label(prediction: Any, probability: float | None) -> str:
    return f"{prediction:.6g}" if probability is None else wording.name(prediction)


def _answer(prediction: Any, probability: float | None) -> str:
    chance = "" if probability is None else f" (probability {probability:.3f})"
    return _label(prediction, probability) + chance


def _cell(value: Any) -> str:
    return "missing" if value is None else wording.name(value)


def _terms(contributions: dict[str, float]) -> str:
    ranked = sorted(contributions.items(), key=lambda item: -abs(item[1]))
    terms = [f"{wording.name(name)} {part:+.3g}" for name, part in ranked[:_LISTED]]
    if rest := ranked[_LISTED:]:
        terms.append(f"{counted(len(rest), 'others')} {sum(part for _, part in rest):+.3g}")
    return ", ".join(terms) or "no column differs"
