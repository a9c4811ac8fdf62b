"""Choosing which columns to use as free text, and giving the training rows their scores out of fold."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ...names import own_names
from ...reading.column_types import is_key_name
from ...report import DataReport
from ...source import Indices, Raw, RowStore, columns_by_name
from ..columns import FEW_CATEGORIES, UNSEEN, CategoryColumn, Column, n_frequent
from ..derived.evidence import evidence_needed
from ..derived.out_of_fold import TrainingLabels
from ..encoder import FREE_TEXT, Encoder
from ..features import CategoryFlag, MissingFlag, Value
from ..scaling import Floats
from .column import TextColumn
from .ngrams import FEWEST_TEXTS, distinct_texts
from .ridge import MOST_SCORES, TextRidge, is_new

# A larger table's scores are fitted on a sample, which keeps the n-grams and the solver within 1 or 2 GB.
_MOST_ROWS, _MOST_CHARACTERS, _MOST_ROW_SCORES = 100_000, 12_000_000, 8_000_000
_LONGEST_NAME = 32  # bytes. Categories that are longer on average are prose, even if their words do not help
_PROBED_ROWS = 2000  # enough to tell keys from text
_LEAST_NEW_SHARE = 0.05  # of the rows must have a text of their own, or the column is only a category


def may_be_text(encoder: Encoder, options: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The columns that the user's `options` declare as text, and the others that are varied enough to be."""
    text = own_names(options.get("text", ()), encoder.input_names)
    categorical = own_names(options.get("categorical", ()), encoder.input_names)
    varied = [name for name, why in encoder.left_out.items() if why in (FREE_TEXT, "identifier")]
    varied += [each.name for each in encoder.columns if len(each.categories) > FEW_CATEGORIES]
    undecided = [name for name in varied if name not in text + categorical]
    return [name for name in varied if name in text], undecided


class TrainingText:
    """Fits scores of text to the training rows, which stand at the positions `rows` in `table`."""

    def __init__(self, table: RowStore, rows: Indices, labels: TrainingLabels, seed: int) -> None:
        self._table, self._rows, self._labels = table, rows, labels
        most = min(_MOST_ROWS, _MOST_ROW_SCORES // min(labels.target.n_outputs, MOST_SCORES))
        self._order = np.random.default_rng(seed).permutation(len(rows))[:most]
        self._fits: dict[str, tuple[Indices, TextRidge]] = {}

    def with_text(
        self, encoder: Encoder, declared: list[str], tried: list[str], values: Mapping[str, Floats]
    ) -> Encoder:
        """Adds text scores for the `declared` columns, and for the `tried` ones whose text helps out of fold.

        `values` has the training rows' values for each column that is also used as a category.
        """
        added: list[TextColumn] = []
        for name in [*declared, *tried]:
            _, ridge = fit = self._fit(encoder, name)
            if name in declared or ridge.evidence > evidence_needed(len(tried)):
                self._fits[name] = fit
                added += ridge.columns(name)
        used = {each.name for each in added}
        if unusable := [name for name in declared if name not in used]:
            raise ValueError(
                f"Nothing can be learnt from {unusable[0]!r} as text: its training cells are too few, all alike, or "
                "have nothing in common. Take it out of text."
            )
        private = used.union(each.name for each in encoder.columns if each.name in tried and _is_prose(each))
        kept = [
            _without_rare(each, values[each.name]) if each.name in private else each
            for each in encoder.columns
        ]
        left_out = {name: why for name, why in encoder.left_out.items() if name not in used}
        return replace(encoder, columns=(*filter(None, kept), *added), left_out=left_out)

    def out_of_fold_features(self, encoder: Encoder) -> Iterator[tuple[int, Floats]]:
        """For each text score, its position among the features and its out-of-fold values."""
        for name, columns in encoder.texts.items():
            # A checkpoint keeps only the mean of the fits, so a run that goes on from one makes them again.
            fitted, ridge = self._fits.get(name) or self._fit(encoder, name)
            scores = np.empty((len(self._rows), len(ridge.outputs)), np.float32)
            scores[fitted] = ridge.scores
            others = np.delete(np.arange(len(self._rows)), fitted)
            for start in range(0, len(others), len(fitted)):
                some = others[start : start + len(fitted)]
                scores[some] = ridge.held_out_scores(self._cells(name, some), self._labels.folds[some])
            for at, feature in enumerate(encoder.features):
                if (column := columns.get(feature.column)) and column.output in ridge.outputs:
                    yield at, column.standardised(scores[:, ridge.outputs.index(column.output)])

    def is_worth_trying(self, name: str) -> bool:
        """Whether a column has many different texts that are not keys.

        In a table that is sorted by label, the first characters of a key would leak the label.
        """
        # Numbers are masked, so that "order 17" and "order 18" are one pattern.
        patterns = distinct_texts(self._probed[name], numbered=True)[0]
        patterns = [text for text in patterns if text]
        codes = sum(text.isascii() and " " not in text for text in patterns)
        if is_key_name(name) or len(patterns) <= FEW_CATEGORIES or 2 * codes > len(patterns):
            return False
        texts, cells = distinct_texts(self._cells(name, self._order))
        new = is_new(cells, self._labels.folds[np.sort(self._order)])
        return bool(new.sum() > _LEAST_NEW_SHARE * np.array([*map(bool, texts)])[cells].sum())

    def _fit(self, encoder: Encoder, name: str) -> tuple[Indices, TextRidge]:
        """The positions of a sample of the training rows, and the ridge regressions that were fitted on it."""
        texts, codes = distinct_texts(self._probed[name])
        length = np.array([*map(len, texts)])[codes].mean()
        some = np.sort(self._order[: int(_MOST_CHARACTERS / (1 + length))])
        rows = self._take(some)
        plain = replace(encoder, columns=tuple(each for each in encoder.columns if each.kind != "text"))
        # The covariates exclude target statistics, which would leak the labels of the fold that a fit leaves out.
        kept = [isinstance(each, Value | CategoryFlag | MissingFlag) for each in plain.features]
        others = np.empty((len(some), 0), np.float32)
        if any(kept):
            others = plain.transform(rows, DataReport()).numpy()[:, kept]
            # They also exclude the flags that `_without_rare` may remove, which a resumed run would lack.
            others = others[:, np.count_nonzero(others, 0) >= FEWEST_TEXTS]
        return some, TextRidge(columns_by_name(rows)[name], others, self._labels.take(some))

    @cached_property
    def _probed(self) -> dict[str, Any]:
        return columns_by_name(self._take(self._order[:_PROBED_ROWS]))

    def _cells(self, name: str, some: Indices) -> object:
        return columns_by_name(self._take(some))[name]

    def _take(self, some: Indices) -> Raw:
        return self._table.take(self._rows[np.sort(some)])


def _is_prose(column: Column) -> bool:
    return bool(np.mean([len(each.encode()) for each in column.categories]) > _LONGEST_NAME)


def _without_rare(column: Column, values: Floats) -> CategoryColumn | None:
    """Drops the categories that few rows have. A checkpoint stores their names, and a rare text may be private.

    The rare ones become unseen in the training rows' `values` too.
    """
    assert isinstance(column, CategoryColumn)
    count = n_frequent(values, FEWEST_TEXTS)
    if count >= len(column.categories):
        return column
    values[values >= count] = UNSEEN
    if not (categories := column.categories[:count]):
        return None
    # A table has two bytes for each category, and then two for any other cell.
    statistics = (
        replace(each, table=each.table[: 2 * count] + each.table[-2:]) for each in column.statistics
    )
    n_embedded = min(column.n_embedded, count)
    return replace(column, categories=categories, statistics=tuple(statistics), n_embedded=n_embedded)
