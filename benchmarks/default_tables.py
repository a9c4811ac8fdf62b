"""The generated tables on which `benchmarks.defaults` tries every estimator."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import expit, softmax

Floats = NDArray[np.float64]

# Each maps the signal's columns (rows, columns) and a random coefficient for each to one score a row.
SIGNALS: dict[str, Callable[[Floats, Floats], Floats]] = {
    "none": lambda x, coefficients: np.zeros(len(x)),
    "linear": lambda x, coefficients: x @ coefficients,
    "steps": lambda x, coefficients: (x > np.linspace(-0.4, 0.4, x.shape[1])) @ coefficients,
    "product": lambda x, coefficients: x.prod(1),
    "parity": lambda x, coefficients: np.sign(x).prod(1),
}
WEIGHTS: dict[str, Callable[[np.random.Generator, int], Floats]] = {
    "counts": lambda rng, rows: rng.integers(1, 6, rows).astype(float),
    "half zero": lambda rng, rows: rng.integers(2, size=rows).astype(float),
    "lognormal": lambda rng, rows: rng.lognormal(0, 2, rows),
    "one huge": lambda rng, rows: np.r_[1e6, np.ones(rows - 1)],
}
FRESH_ROWS = 4000
_SPARE_ROWS = 4  # for each training row, so that an exact number of positives can be picked


class Sample(NamedTuple):
    """Training rows, and fresh rows with the truth about them.

    Attributes:
        truth: The fresh rows' class probabilities (rows, classes), or their expected targets (rows,).
        noise: The variance of a numeric target around its expected value.
    """

    X: pd.DataFrame
    y: NDArray[Any]
    weight: Floats | None
    fresh: pd.DataFrame
    truth: Floats
    noise: float


@dataclass(frozen=True)
class Table:
    """A recipe for a table. Its numbers are normal where the signal is linear or absent, and else uniform.

    Attributes:
        signal, columns: One of `SIGNALS`, and the number of columns that it reads.
        classes: 0 for a numeric target. Past two, each class has a score of its own.
        strength: The standard deviation of the logits, or of a numeric target's signal over that of its noise.
        levels: If set, the signal's columns are categories with this many levels, each hiding a number.
        noise_columns: Numbers that have no bearing on the target.
        noise_categories: The same for categories: how many columns, and the levels of each.
        positives: If set, exactly this many training rows have the second of two classes.
        weights: One of `WEIGHTS`. They are independent of the rows, so the best model is the same without them.
        easy: Whether the signal is so plain that every model must find it.
        quick: Whether the tests run it too.
    """

    signal: str
    rows: int
    classes: int
    columns: int = 0
    strength: float = 3.0
    levels: int = 0
    noise_columns: int = 0
    noise_categories: tuple[int, int] = 0, 0
    positives: int = 0
    weights: str = ""
    easy: bool = False
    quick: bool = False

    @property
    def name(self) -> str:
        """Such as parity3-2000rows-2classes."""
        parts = {
            f"{self.signal}{self.columns or ''}": True,
            f"{self.rows}rows": True,
            f"{self.classes}classes" if self.classes else "number": True,
            f"strength{self.strength:g}": self.strength != Table.strength,
            f"{self.levels}levels": self.levels,
            f"noise{self.noise_columns}": self.noise_columns,
            "categories{}x{}".format(*self.noise_categories): self.noise_categories[0],
            f"{self.positives}positives": self.positives,
            self.weights.replace(" ", "_"): self.weights,
        }
        return "-".join(part for part, applies in parts.items() if applies)

    def sample(self, seed: int) -> Sample:
        rng = np.random.default_rng([seed, *self.name.encode()])
        X, scores = self._rows_and_scores(
            rng, FRESH_ROWS + self.rows * (_SPARE_ROWS if self.positives else 1)
        )
        if self.classes:
            truth = self._probabilities(scores)
            y = (rng.uniform(size=(len(X), 1)) > truth.cumsum(1)[:, :-1]).sum(1)
        else:
            truth = scores[:, 0]
            y = truth + rng.normal(size=len(X))
        train = np.arange(FRESH_ROWS, len(X))
        if self.positives:
            # Weighted draws give the rows of each class as they would come, but in exact numbers.
            chances = truth[train, 1] / truth[train, 1].sum()
            positive = rng.choice(train, self.positives, replace=False, p=chances)
            negative = np.setdiff1d(train[y[train] == 0], positive)[: self.rows - self.positives]
            y[positive], train = 1, rng.permutation(np.r_[positive, negative])
        weight = WEIGHTS[self.weights](rng, self.rows) if self.weights else None
        rows = X.iloc[train].reset_index(drop=True)
        return Sample(rows, y[train], weight, X[:FRESH_ROWS], truth[:FRESH_ROWS], float(not self.classes))

    def _rows_and_scores(self, rng: np.random.Generator, rows: int) -> tuple[pd.DataFrame, Floats]:
        def numbers(*shape: int) -> Floats:
            return rng.normal(size=shape) if self.signal in ("linear", "none") else rng.uniform(-1, 1, shape)

        def as_text(codes: NDArray[Any]) -> NDArray[Any]:
            return np.char.add("level ", codes.astype(str))

        x = shown = numbers(rows, self.columns)
        if self.levels:
            codes = rng.integers(self.levels, size=x.shape)
            x, shown = rng.permutation(np.linspace(-1, 1, self.levels))[codes], as_text(codes)
        count, levels = self.noise_categories
        columns = [*shown.T, *numbers(self.noise_columns, rows)]
        columns += [as_text(rng.integers(levels, size=rows)) for _ in range(count)]
        X = pd.DataFrame(
            {f"column {at}": columns[each] for at, each in enumerate(rng.permutation(len(columns)))}
        )
        coefficients = rng.normal(size=(self.classes if self.classes > 2 else 1, self.columns))
        scores = np.stack([SIGNALS[self.signal](x, each) for each in coefficients], 1)
        return X, self.strength * (scores - scores.mean(0)) / scores.std(0).clip(1e-12)

    def _probabilities(self, scores: Floats) -> Floats:
        if self.classes > 2:
            return softmax(scores, axis=1)
        share = self.positives / self.rows
        shift = brentq(lambda shift: expit(scores + shift).mean() - share, -50, 50) if share else 0
        return np.c_[expit(-scores - shift), expit(scores + shift)]


def _both(signal: str, rows: int, quick: tuple[int, ...] = (), **options: Any) -> list[Table]:
    """The table with two classes and with a number. `quick` lists the `classes` of those that the tests run."""
    return [Table(signal, rows, classes, quick=classes in quick, **options) for classes in (2, 0)]


_GRID = [
    *_both("none", 100, noise_columns=5),
    *_both("none", 300, noise_columns=100, quick=(0,)),
    *_both("none", 2000, noise_columns=10),
    *_both("none", 300, noise_categories=(100, 60), quick=(2,)),
    *_both("none", 1000, noise_columns=2, noise_categories=(5, 12)),
    Table("none", 600, 10, noise_columns=10),
    Table("none", 2000, 2, noise_columns=6, positives=20),
    Table("none", 1000, 0, noise_columns=5, weights="lognormal"),
    *_both("linear", 100, columns=3, easy=True),
    *_both("linear", 300, columns=3, noise_columns=50),
    *_both("linear", 300, columns=1, strength=1.5, noise_categories=(20, 20), easy=True, quick=(2,)),
    *_both("linear", 1000, columns=30),
    *_both("linear", 2000, columns=5, strength=0.7, noise_columns=10),
    *_both("linear", 1000, columns=4, levels=8, noise_columns=2),
    *_both("linear", 2000, columns=2, levels=100),
    Table("linear", 1000, 0, columns=5, strength=100, easy=True),
    Table("linear", 10_000, 2, columns=8, noise_columns=8),
    Table("linear", 300, 3, columns=4, noise_columns=4, quick=True),
    Table("linear", 2000, 10, columns=6),
    Table("linear", 2000, 40, columns=6),
    Table("linear", 10_000, 2, columns=2, strength=2, noise_columns=4, positives=7),
    Table("linear", 2000, 2, columns=3, strength=2, noise_columns=10, positives=40),
    *_both("linear", 300, columns=4, weights="one huge", quick=(0,)),
    *_both("linear", 1000, columns=4, noise_columns=4, weights="lognormal"),
    Table("linear", 500, 3, columns=4, weights="half zero"),
    *_both("steps", 1000, columns=3, noise_columns=10, easy=True),
    Table("steps", 2000, 5, columns=3, noise_categories=(3, 10), easy=True),
    Table("steps", 500, 0, columns=2, weights="counts", easy=True),
    *_both("product", 1000, columns=2, noise_columns=4, easy=True, quick=(0,)),
    *_both("product", 2000, columns=3, easy=True),
    *_both("parity", 500, columns=2, easy=True),
    *_both("parity", 2000, columns=2, noise_columns=6, easy=True),
    Table("parity", 1000, 2, columns=2, levels=4, easy=True),
    Table("parity", 2000, 2, columns=3, strength=30, easy=True, quick=True),
    *_both("parity", 2000, columns=3, easy=True),
    *_both("parity", 500, columns=3, noise_columns=20),
]
TABLES = {table.name: table for table in _GRID}
