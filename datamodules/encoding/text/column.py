"""A column of free text, as the model sees it: a linear score of each cell's n-grams. ``ridge`` fits it.

A value is one float, and many classes need a score each. So a table's column may stand among the encoder's several
times under one name: once for each score, and before those as a category if its texts often repeat.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ...reading.cells import to_arrow
from ...reading.spelling import ColumnType
from ..columns import COLUMN_KINDS, NumberColumn
from ..features import DerivedFeature, Feature, Quote
from ..scaling import CLIP, Floats, Scaling
from .ngrams import Vocabulary, distinct_texts

_CELLS_AT_ONCE = 10_000  # bounds how many are held as Python strings


@dataclass(frozen=True)
class TextColumn(NumberColumn):
    """A cell's value is its score for one output. A missing cell is an empty text, which has a score like any other.

    Attributes:
        output, label: As in ``Statistic``.
        numbered: As in ``distinct_texts``.
        hashes, idf: The ``Vocabulary``, which all scores of a column share.
        weights: Float16, one for each n-gram.
    """

    kind = "text"
    heading = "Text"

    output: int = 0
    label: str = ""
    numbered: bool = False
    hashes: bytes = field(default=b"", repr=False)
    idf: bytes = field(default=b"", repr=False)
    weights: bytes = field(default=b"", repr=False)

    @cached_property
    def type(self) -> ColumnType:
        return ColumnType("category")  # which keeps the cells as they are written

    def features(self, at: int) -> Iterator[Feature]:
        assert self.scaling
        yield TextScore(at, self.name, self.label, self.scaling)

    def standardised(self, centred: NDArray[np.float32]) -> Floats:
        """The feature for scores that are already centred."""
        assert self.scaling
        return np.asarray(centred / self.scaling.spread, np.float64).clip(-CLIP, CLIP)

    def cells(self, values: Floats) -> NDArray[Any]:
        """No text can be told from its score, so these are missing."""
        return np.full(len(values), None)

    @property
    def expected_range(self) -> tuple[float, float]:
        return -np.inf, np.inf


COLUMN_KINDS[TextColumn.kind] = TextColumn


def read_scores(columns: Sequence[TextColumn], cells: Any) -> Floats:
    """The values (columns, rows) of all ``columns`` of one name, from a single pass over the text."""
    vocabulary, cells = Vocabulary(columns[0].hashes, columns[0].idf), to_arrow(cells)
    weights = np.stack([np.frombuffer(each.weights, "<f2") for each in columns], 1, dtype=np.float32)
    scores = np.empty((len(cells), len(columns)))
    for start in range(0, len(cells), _CELLS_AT_ONCE):
        texts, codes = distinct_texts(cells.slice(start, _CELLS_AT_ONCE), columns[0].numbered)
        of_texts = np.concatenate([x @ weights for x in vocabulary.vectors(texts)])
        scores[start : start + _CELLS_AT_ONCE] = of_texts[codes]
    return scores.T


@dataclass(frozen=True)
class TextScore(DerivedFeature):
    """How strongly the cell's words speak for a high target, or for the class ``label``."""

    role = "text"
    summary = "score of its words"

    label: str
    scaling: Scaling = field(compare=False)

    @property
    def name(self) -> str:
        return f"score of {self.column_name}" + f" for {self.label}" * bool(self.label)

    @property
    def standardisation(self) -> tuple[float, float]:
        return self.scaling.center, self.scaling.spread

    def read(self, values: Tensor) -> Tensor:
        return values.clamp(self.scaling.lower, self.scaling.upper)

    def formula(self, quote: Quote, brief: bool = False) -> str:
        return f"score({quote(self.column_name)}{f' for {quote(self.label)}' * bool(self.label)})"

    def legend(self, quote: Quote) -> list[list[str]]:
        return [["score(...) is how strongly a text's words speak for a high target, or for that class."]]
