"""A hard tree as text. The text is the whole model: following it gives the tree's predictions."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.datamodules import Target, plain
from zoo.datamodules.encoding.scaling import all_digits
from zoo.inspection import wording
from zoo.inspection.fitted import Fitted, module_of
from zoo.models.soft_tree import SoftDecisionTree
from zoo.models.soft_tree.hard_tree import HardTree, Node, Split
from zoo.models.soft_tree.questions import Question
from zoo.output import counted

_MOST_SHARES = 4  # of the classes in a leaf's comment, which must fit on its line


def nested_ifs(
    node: Node, condition: Callable[[Question], list[str]], leaf: Callable[[int], str], indent: str = ""
) -> Iterator[str]:
    """A tree as lines of if, elif and else. `condition` writes a question, in pieces between which a line may break."""
    keyword = "if"
    while isinstance(node, Split):
        *parts, last = condition(node.question)
        first, *others = *parts, f"{last}:"
        yield from wording.wrap([f"{keyword} {first}", *others], wording.WIDTH, indent, " " * 8)
        yield from nested_ifs(node.yes, condition, leaf, f"{indent}    ")
        node, keyword = node.no, "elif"
    if keyword == "elif":
        yield f"{indent}else:"
        indent += "    "
    yield indent + leaf(node)


def rules(
    tree: "HardTree | Fitted", tallies: NDArray[Any] | None = None, weights: NDArray[Any] | None = None
) -> str:
    """The tree's rules in the user's names and units.

    Args:
        tree: A soft tree, as a module or an estimator, or what its `to_hard_tree` gives.
        tallies: The rows of each class in each leaf (leaves, classes), or (leaves, 1) for regression. Without
            them, a leaf shows its own probabilities.
        weights: The same rows' summed weights, if training weighted them. The classes' shares then go by these.

    Example:
        >>> from zoo.estimators import SoftTreeClassifier
        >>> X, y = [[age] for age in range(60)], ["minor"] * 18 + ["adult"] * 42
        >>> print(rules(SoftTreeClassifier(random_state=0).fit(X, y)))
        if x0 <= 17...:
            predict minor  # minor ...%...
    """
    if not isinstance(tree, HardTree):
        if not isinstance(model := module_of(tree), SoftDecisionTree):
            raise ValueError(
                f"Only a SoftDecisionTree has rules. An Overview shows this {type(model).__name__}'s structure."
            )
        tree = model.to_hard_tree()

    def leaf(at: int) -> str:
        comment = _comment(tree, at, tallies, weights)
        return f"predict {answer(tree, at)}{comment and '  # '}{comment}"

    lines = nested_ifs(tree.root, wording.question_parts, leaf)
    questions = [node.question for node, _ in tree.walk() if isinstance(node, Split)]
    notes = [wording.wrap(each, wording.WIDTH, hanging="    ") for each in wording.legend(questions)]
    return "\n".join([*lines, *[""] * bool(notes), *(line for note in notes for line in note)])


def answer(tree: HardTree, leaf: int) -> str:
    held = plain(tree.answers[leaf])
    return wording.name(held) if tree.schema.target.classes else all_digits(float(held))


def shares(target: Target, amounts: NDArray[Any]) -> str:
    """The largest classes among counts or probabilities (classes,), as percentages."""
    assert target.classes
    parts = amounts / amounts.sum()
    largest = [at for at in np.argsort(-parts, kind="stable")[:_MOST_SHARES] if parts[at] >= 0.005]
    texts = [f"{wording.name(target.classes[at])} {parts[at]:.0%}" for at in largest]
    rest = 1 - parts[largest].sum()
    return ", ".join(texts + [f"others {rest:.0%}"] * bool(rest >= 0.005))


def _comment(tree: HardTree, leaf: int, tallies: NDArray[Any] | None, weights: NDArray[Any] | None) -> str:
    target = tree.schema.target
    if tallies is None:
        return _odds(target, tree.leaves[leaf], None) if target.classes else ""
    rows = counted(int(tallies[leaf].sum()), "rows")
    if not (target.classes and tallies[leaf].any()):
        return rows
    if weights is None:
        return f"{rows}: {_odds(target, tallies[leaf], tallies.sum(0))}"
    return f"{rows}, by weight: {shares(target, weights[leaf])}"


def _odds(target: Target, amounts: NDArray[Any], overall: NDArray[Any] | None) -> str:
    """The classes' shares. If one is a risk, only that one's, and how it compares with the `overall` counts."""
    if (at := wording.risk_class(target)) is None:
        return shares(target, amounts)
    assert target.classes
    risk = amounts[at] / amounts.sum()
    text = f"risk of {wording.name(target.classes[at])} {wording.percent(risk)}"
    if overall is None or not risk:
        return text
    times = risk * overall.sum() / overall[at]
    return f"{text}, {times:{'.0f' if times >= 10 else '.2g'}} times the average"
