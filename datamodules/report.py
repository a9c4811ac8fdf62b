"""The one record of what was left out, unreadable, missing, unseen or beyond the training range."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, SupportsInt

from zoo.output import printable

Problem = Literal["unreadable", "missing", "unseen", "beyond"]

_MANY_ROWS = 5  # from so many rows on, a single missing cell deserves no warning
_TITLES: dict[Problem, str] = {
    "unreadable": "Unreadable cells, taken as missing",
    "missing": "Missing cells in columns that had none in training",
    "unseen": "Cells with an unseen or rare category",
    "beyond": "Values beyond the training range",
}


class DataWarning(UserWarning):
    """Some rows, columns or cells were left out, or are not what the model was trained on.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore", category=DataWarning):
        ...     DataReport().warn()
    """


class DataReport:
    """What was amiss in some rows. Pass one to ``Encoder.transform`` or ``read_rows`` to collect it, with no warning.

    Attributes:
        cells: For "unreadable", "missing", "unseen" and "beyond", the number of such cells in each column.
            Missing cells count only in a column that had none in training.
        examples: An unreadable cell of each column that has one.
        left_out: The columns that hold something but are not used, each with its reason.
        dropped: The number of rows or lines that were left out, for each reason.
        notes: Choices made in reading a file, such as of its sheet.
        n_read, n_rows: How many cells of each column were parsed as numbers or dates, and how many rows encoded.

    Example:
        >>> from zoo.datamodules import Encoder
        >>> report = DataReport()
        >>> features = Encoder.fit([[0.0], [4.0], [10.0]]).transform([[5.0], [1e6]], report)
        >>> report.lines()
        ['Values beyond the training range: x0 (1)']
    """

    def __init__(self) -> None:
        self.cells: defaultdict[Problem, Counter[str]] = defaultdict(Counter)
        self.examples: dict[str, str] = {}
        self.left_out: dict[str, str] = {}
        self.dropped: Counter[str] = Counter()
        self.notes: list[str] = []
        self.n_read: Counter[str] = Counter()
        self.n_rows = 0

    def count(self, problem: Problem, column: str, cells: SupportsInt) -> None:
        if cells:
            self.cells[problem][column] += int(cells)

    def add(self, other: "DataReport") -> None:
        """Adds another report's counts of cells and rows to this one's."""
        for problem, counts in other.cells.items():
            self.cells[problem] += counts
        self.examples = other.examples | self.examples
        self.n_read += other.n_read
        self.n_rows += other.n_rows

    def lines(self) -> list[str]:
        """The record as text. It is empty if nothing was amiss."""
        groups = {"Left out": [f"{name} ({reason})" for name, reason in self.left_out.items()]}
        for problem, title in _TITLES.items():
            examples = self.examples if problem == "unreadable" else {}
            groups[title] = [
                f"{name} ({count:,}{f', such as {examples[name][:40]!r}' if name in examples else ''})"
                for name, count in self._announced(problem).most_common()
            ]
        groups["Rows left out"] = [f"{count:,} {reason}" for reason, count in self.dropped.items() if count]
        return [*(listed(title, names) for title, names in groups.items() if names), *self.notes]

    def _announced(self, problem: Problem) -> Counter[str]:
        if problem != "missing":
            return self.cells[problem]
        # An unreadable cell becomes a missing one, and is named once. A lone gap among many rows is only counted.
        gaps = self.cells[problem] - self.cells["unreadable"]
        return Counter({name: count for name, count in gaps.items() if count > 1 or self.n_rows < _MANY_ROWS})

    def warn(self) -> None:
        """Issues one ``DataWarning`` with all the lines, if there are any."""
        if (self.cells or self.left_out or self.dropped or self.notes) and (lines := self.lines()):
            message = "\n".join(map(printable, lines))
            warnings.warn(message, DataWarning, stacklevel=1)


@contextmanager
def reporting(report: DataReport | None) -> Iterator[DataReport]:
    """Yields the caller's report. Without one, yields a new report and issues it as a warning afterwards."""
    used = DataReport() if report is None else report
    yield used
    if report is None:
        used.warn()


def listed(title: str, names: Iterable[str], width: int = 300) -> str:
    """A titled line with as many names as fit in `width` characters, and a count of the rest."""
    names, shown = list(names), 1
    while shown < len(names) and len(", ".join(names[: shown + 1])) <= width:
        shown += 1
    rest = f" and {len(names) - shown:,} more" if shown < len(names) else ""
    return f"{title}: {', '.join(names[:shown])}{rest}"
