"""The one record of what was left out, unreadable, unseen or beyond the training range."""

import warnings
from collections import Counter


class DataWarning(UserWarning):
    """Some rows or cells were not what the model knows. Filter it by this class."""


class DataReport(Counter[str]):
    """What reading found amiss. As a Counter, it has each column's unseen and unreadable cells."""

    def lines(self) -> list[str]:
        counts = ", ".join(f"{name} ({count:,})" for name, count in (+self).most_common(20))
        return [f"Cells with an unseen, rare or unreadable value: {counts}"] if counts else []

    def warn(self) -> None:
        if lines := self.lines():
            warnings.warn("\n".join(lines), DataWarning, stacklevel=3)
