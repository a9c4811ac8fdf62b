"""What one column of a table is, learnt from its training rows, and how its cells are read."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .scaling import LARGEST, Floats, Scaling

Kind = Literal["number", "date", "category"]
UNSEEN = -1.0


@dataclass(frozen=True)
class Spelling:
    """How a column's numbers or dates are written when they come as text.

    Attributes:
        day_first: How to read a date such as 01/02/2024; None if nothing showed it.
        separator: That of the file in which ``decimal`` was found.
    """

    decimal: str = "."
    unit: str = ""
    day_first: bool | None = None
    separator: str | None = None


PLAIN = Spelling()


@dataclass(frozen=True)
class Column:
    """A column that the model uses.

    A cell's *value* is a float: the number itself, a date's days since 1970, or a category's position in
    ``categories`` (-1 for any other). A missing cell's value is NaN.

    Attributes:
        flag_missing: Training had missing cells, so one feature marks them.
        scaling: Value to feature. None for categories, and where only being missing tells rows apart.
        minimum, maximum, whole: The training values' range, and whether all were whole numbers.
        categories: Those with a feature of their own, most frequent first.
    """

    name: str
    kind: Kind
    flag_missing: bool = False
    scaling: Scaling | None = None
    minimum: float = 0.0
    maximum: float = 0.0
    whole: bool = False
    categories: tuple[str, ...] = ()
    spelling: Spelling = PLAIN


def fit_numbers(
    name: str, values: NDArray[Any], weights: Floats | None, kind: Kind = "number", spelling: Spelling = PLAIN
) -> Column | str:
    """The column that these values make, or the reason to leave it out."""
    values = values.astype(np.float64)
    missing = bool(np.isnan(values).any())
    finite = np.isfinite(values)
    ordered = np.sort(values[finite]).clip(-LARGEST, LARGEST)
    weights = np.ones(len(ordered)) if weights is None else weights[finite][values[finite].argsort()]
    if not len(ordered):
        return "empty"
    low, high = float(ordered[0]), float(ordered[-1])
    # A spread of a few roundings is noise, and standardising would blow it up.
    constant = high - low <= max(4 * np.spacing(abs(high)), 1 / LARGEST)
    if constant and not missing:
        return "constant"
    whole = bool((ordered == np.floor(ordered)).all())
    return Column(
        name,
        kind,
        missing,
        None if constant else Scaling.fit(ordered, weights),
        low,
        high,
        whole,
        (),
        spelling,
    )
