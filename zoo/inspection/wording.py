"""How names, numbers and questions are written, so that a person or a program can read them back."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from torch import Tensor

from zoo.datamodules import Encoder, Feature, Target
from zoo.datamodules.encoding.features import CategoryFlag, Quote, Value
from zoo.datamodules.encoding.scaling import all_digits
from zoo.models.soft_tree.questions import Membership, Question, Sum, Threshold, question_of

WIDTH = 110
_RARE = 0.25  # a class with a smaller share is seldom the predicted one
# The words of the rules' own language. A name that is one of them gets quotes.
_KEYWORDS = ("and", "or", "not", "in", "is", "missing", "True", "False")
_FUNCTIONS = ("slog", "days", "weekday", "day_of_year", "hour", "effect")


def name(value: Any) -> str:
    """A column, category or label: bare if it is one word, else as a Python literal, which escapes controls."""
    is_word = isinstance(value, str) and value.isidentifier() and value.isprintable()
    return value if is_word and value not in _KEYWORDS + _FUNCTIONS else repr(value)


def rounded(value: float) -> str:
    """Four significant digits, or all those before the point. Rules use `all_digits` instead."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def percent(share: float) -> str:
    """With two significant digits where it is small."""
    if 0 < share < 1e-4:
        return "<0.01%"
    return f"{share:.0%}" if share >= 0.095 else f"{100 * share:.2g}%"


def risk_class(target: Target) -> int | None:
    """The class whose probability is shown as a *risk*: the positive one, if it is rare or has a threshold."""
    at, shares = target.positive_class, target.base_rate
    is_rare = at is not None and shares is not None and shares[at] < _RARE
    return at if is_rare or target.positive is not None else None


def gate_question(encoder: Encoder, weight: Tensor, bias: Tensor) -> tuple[str, bool]:
    """`question_of` as one line of text, which is empty if the gate sends all rows one way."""
    question, right = question_of(encoder, weight.tolist(), bias.item())
    return " ".join(question_parts(question)) if question else "", right


def question_parts(question: Question, quote: Quote = name, brief: bool = False) -> list[str]:
    """A question in the pieces between which a line may break. `brief` is as in `Feature.formula`."""
    if isinstance(question, Threshold):
        parts = [quote(question.column.name), f"<= {question.value.written(question.limit)}"]
        if question.column.flag_missing or question.missing != (question.value.center <= question.limit):
            parts.append("or missing" if question.missing else "and not missing")
        return parts
    if isinstance(question, Membership):
        if not question.flags:
            return [quote(question.column.name), "is missing"]
        return [*_membership([*question.flags], quote), *["or missing"] * question.missing]

    def shared_by(term: tuple[Feature, float]) -> tuple[object, float]:
        """Categories of one column that have the same weight share a term."""
        feature, weight = term
        return feature.column if isinstance(feature, CategoryFlag) else feature, weight

    parts = []
    for (_, weight), alike in groupby(question.terms.items(), shared_by):
        features: list[Any] = [feature for feature, _ in alike]
        term = (
            f"[{' '.join(_membership(features, quote))}]"
            if features[1:]
            else features[0].formula(quote, brief)
        )
        factor = "" if abs(weight) == 1 else f"{all_digits(abs(weight))} * "
        parts.append(f"{'-' if weight < 0 else '+'} {factor}{term}")
    return [parts[0].removeprefix("+ "), *parts[1:], f"<= {all_digits(question.limit)}"]


def legend(questions: list[Question]) -> list[tuple[str, ...]]:
    """What else a reader needs in order to follow these questions: sentences, each in pieces."""
    in_sums = dict.fromkeys(feature for each in questions if isinstance(each, Sum) for feature in each.terms)
    sentences = dict.fromkeys(tuple(each) for feature in in_sums for each in feature.legend(name))
    values = {
        feature.column: feature
        for each in questions
        for feature in each.as_sum().terms
        if isinstance(feature, Value)
    }
    if not values:
        return [*sentences]
    *others, last = (
        f"{name(each.name)} = {each.written(each.center)}," for _, each in sorted(values.items())
    )
    return [*sentences, ("Where a rule does not say, a missing cell counts as:", *others, last[:-1])]


def wrap(parts: Iterable[str], width: int, indent: str = "", hanging: str = "") -> list[str]:
    """Joins pieces with spaces, and breaks lines only between them."""
    lines: list[str] = []
    for part in parts:
        if lines and len(lines[-1]) + 1 + len(part) <= width:
            lines[-1] += f" {part}"
        else:
            lines.append(indent + (hanging if lines else "") + part)
    return lines


def _membership(flags: list[CategoryFlag], quote: Quote) -> list[str]:
    column, (first, *others) = quote(flags[0].column_name), (quote(flag.category) for flag in flags)
    if not others:
        return [column, f"= {first}"]
    return [column, f"in {{{first},", *(f"{each}," for each in others[:-1]), f"{others[-1]}}}"]
