"""Results as tables of text."""

from typing import Any, NamedTuple

from zoo.evaluation.protocol import Scores
from zoo.evaluation.study import Findings, Study

_ONE_DECIMAL = ("size", "nodes", "speedup")


class TextTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        return "".join(
            "| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines
        )


def format_p(p_value: float) -> str:
    return "< 0.0001" if p_value < 1e-4 else f"{p_value:.4f}" if p_value < 0.1 else f"{p_value:.3f}"


def study_tables(study: Study, findings: dict[str, Findings]) -> list[TextTable]:
    """Our cells beside the reference's, then the F tests. A star marks a mean over one reference sd away."""
    headings = [
        [heading, "reference"] if study.reference else [heading] for heading in study.columns.values()
    ]
    cells = TextTable(["set", "arm", *(heading for pair in headings for heading in pair)], [])
    tests = TextTable(["set", " minus ".join(study.f_test), "5x2cv F", "p", "reference p"], [])
    for name, (arms, verdict) in findings.items():
        for arm, scores in arms.items():
            published = study.reference.get(name, {}).get(arm, {})
            pairs = [_cell_pair(scores, key, published.get(key)) for key in study.columns]
            shown = [cell for pair in pairs for cell in pair[: 2 if study.reference else 1]]
            cells.rows.append([name, arm, *shown])
        if verdict:
            numbers = [f"{verdict.difference:+.3f}", f"{verdict.statistic:.2f}", format_p(verdict.p_value)]
            tests.rows.append([name, *numbers, str(study.reference_p.get(name, ""))])
    return [cells, tests] if tests.rows else [cells]


def _cell_pair(scores: Scores, key: str, published: Any) -> tuple[str, str]:
    """A key such as "min agreement" asks for the worst fold."""
    name = key.removeprefix("min ")
    if name not in scores:
        raise ValueError(f"The study has no number {name!r} to show. It has: {', '.join(scores.records[0])}.")
    digits = 1 if name in _ONE_DECIMAL else 3
    ours = scores.format(name, digits) if name == key else f"{scores[name].min():.{digits}f}"
    mean, _, sd = str(published).partition("±")
    far = bool(sd) and abs(scores.mean(name) - float(mean)) > float(sd)
    return ours + " *" * far, "" if published is None else str(published)
