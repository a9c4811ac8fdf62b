"""Fitting a schema to the training rows of a table of any size."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
from torch import Tensor

from .encoding.columns import Column
from .encoding.derived.date_parts import with_time_axis
from .encoding.derived.deriving import derive_features, out_of_fold_features
from .encoding.derived.out_of_fold import N_FOLDS, TrainingLabels
from .encoding.encoder import Encoder
from .encoding.profile import Profile
from .encoding.scaling import Floats
from .encoding.schema import Schema
from .encoding.target import Target
from .encoding.text.choosing import TrainingText, may_be_text
from .names import own_names
from .report import DataReport
from .source import Indices, Raw, Source, whole_columns
from .splitting.counters import COUNTER, row_counters
from .splitting.hashes import Hashes
from .splitting.splits import with_rare_groups
from .splitting.splitter import Splitter
from .weights import sampled, truncated_weights

FIT_CELLS = 3_000_000  # the encoder of a larger table is fitted on a sample of its training rows
FIT_ROWS = 100_000


class TrainingRows:
    """The rows of ``source`` at the positions ``rows``, whose encoded labels are ``y``.

    Only columns with derived features are ever held whole.

    Attributes:
        weights: The user's row weights, with extreme ones truncated. They are for fitting; scores use the originals.
        has_many_categories: Whether `fit_schema` has met a column that could get embeddings.
    """

    def __init__(
        self, source: Source, rows: Indices, target: Target, y: Tensor, splitter: Splitter, seed: int
    ) -> None:
        self._source, self._rows, self._target = source, rows, target
        self._y, self._splitter, self._seed = y, splitter, seed
        self.weights, self.has_many_categories = None, False
        if source.weights is not None:
            classes = y.numpy() if target.classes else np.zeros(len(rows), np.intp)
            self.weights = truncated_weights(source.weights[rows], classes, self._feature_hashes)
        self._values: dict[str, Floats] = {}

    def fit_schema(
        self,
        classes: Indices,
        report: DataReport,
        *,
        derive: bool,
        quantile: float | None,
        embed: bool,
        yearly: bool,
    ) -> Schema:
        """Fits the encoder on a sample that keeps all rows of rare classes, and derives features from all rows.

        Args:
            classes: The class number of each row of the source.
            derive: Whether to add derived features.
            quantile, embed: As in ``TabularDataModule.plan_features``.
            yearly: Whether the user has declared a yearly season.
        """
        source, rules = self._source, self._splitter.rules
        derive = derive and rules.derives_features
        table, chosen = source.table, np.arange(len(self._rows))
        if len(chosen) > 10_000:
            most = min(FIT_ROWS, max(10_000, FIT_CELLS // max(1, table.take(self._rows[:1]).shape[1])))
            chosen = with_rare_groups(classes[self._rows], most, np.random.default_rng(self._seed))
        sample = table.take(self._rows[chosen])
        encoder = Encoder.fit(
            sample,
            weights=None if self.weights is None else self.weights[chosen],
            report=report,
            sampled=len(chosen) / len(self._rows) if derive else None,
            allow_empty=True,
            **source.encoder_options,
        )
        declared, varied = may_be_text(encoder, source.encoder_options)
        tried = [name for name in varied if derive and self._text.is_worth_trying(name)]
        if self._target.classes:
            has_text = bool(declared or tried)
            encoder = self._without_counters(encoder, sample, classes[self._rows[chosen]], report, has_text)
        if derive:
            encoder = self._with_derived(encoder, sample, chosen, quantile, embed)
        if declared or tried:
            encoder = self._text.with_text(encoder, declared, tried, self._values)
            report.left_out = {name: why for name, why in report.left_out.items() if name in encoder.left_out}
        encoder.refuse_empty(len(sample))
        encoder = with_time_axis(encoder, self._values, self._splitter.time, yearly)
        encoder = encoder.with_variants(table.chunks())
        target = self._target.with_base_rate(self._y, source.weights_of(self._rows))
        return Schema(encoder, target, source.layout, rules, profile=self._fit_profile(encoder))

    def out_of_fold_features(self, encoder: Encoder) -> Iterator[tuple[int, Floats]]:
        """For each target statistic and text score, its position among the features and its out-of-fold values."""
        if len(self._rows) and (keyed := [each for each in encoder.columns if each.statistics]):
            if not self._values:
                self._keep_values(self._cells(keyed), keyed)
            yield from out_of_fold_features(encoder, self._values, self._labels)
        if len(self._rows) and encoder.texts:
            yield from self._text.out_of_fold_features(encoder)

    def _with_derived(
        self, encoder: Encoder, sample: Raw, chosen: Indices, quantile: float | None, embed: bool
    ) -> Encoder:
        if not (keyed := [each for each in encoder.columns if each.may_derive]):
            return encoder
        cells = self._cells(keyed)
        many = {each.name: each.type for each in keyed if each.categories}
        self.has_many_categories = bool(many)
        if many and len(chosen) < len(self._rows):  # the sample lacks some of their categories
            whole = Encoder.fit(cells[[*many]], categorical=many, types=many, sampled=1)
            encoder = encoder.with_columns(whole.columns)
        self._keep_values(cells, [each for each in encoder.columns if each.may_derive])
        labels = replace(self._labels, quantile=quantile)
        return derive_features(encoder, self._values, labels, sample, chosen, embed)

    def _fit_profile(self, encoder: Encoder) -> Profile:
        """Fits on a sample in which a row occurs in proportion to its weight."""
        count = min(len(self._rows), Profile.rows_needed(len(encoder.columns)))
        drawn = sampled(len(self._rows), count, self.weights)
        sample = self._source.table.take(np.sort(self._rows[drawn]))
        return Profile.fit(encoder.columns, encoder.values(sample, DataReport()).numpy())

    @cached_property
    def _text(self) -> TrainingText:
        return TrainingText(self._source.table, self._rows, self._labels, self._seed)

    @cached_property
    def _labels(self) -> TrainingLabels:
        folds = self._splitter.inner_folds(self._rows, N_FOLDS, self._seed)
        weights = np.ones(len(folds)) if self.weights is None else self.weights / self.weights.mean()
        return TrainingLabels(self._target, self._y.numpy(), weights, folds)

    def _feature_hashes(self) -> Hashes:
        identity = self._splitter.identity
        if not (names := [*identity.sample]):
            return np.arange(len(self._rows), dtype=np.uint64)
        return (identity.hashes(names) - identity.label_hashes)[self._rows]

    def _without_counters(
        self, encoder: Encoder, sample: Raw, classes: Indices, report: DataReport, has_text: bool
    ) -> Encoder:
        """Leaves out row counters, unless the user has declared them `numeric` or has given an unnamed array."""
        numeric = own_names(self._source.encoder_options.get("numeric", ()), encoder.input_names)
        found = row_counters(encoder, sample, classes, len(self._source.labels)) if encoder.named else []
        counters = {name: COUNTER for name in found if name not in numeric}
        kept = tuple(each for each in encoder.columns if each.name not in counters)
        if not counters or not (kept or has_text):
            return encoder
        report.left_out |= counters
        return replace(encoder, columns=kept, left_out=encoder.left_out | counters)

    def _cells(self, columns: list[Column]) -> pd.DataFrame:
        return whole_columns(self._source.table, [each.name for each in columns]).iloc[self._rows]

    def _keep_values(self, cells: pd.DataFrame, columns: list[Column]) -> None:
        """Holds these columns' values for all training rows, since derived features are measured on them."""
        names = [each.name for each in columns]
        values = Encoder(tuple(names), tuple(columns), {}).values(cells, DataReport()).numpy()
        self._values = dict(zip(names, np.ascontiguousarray(values.T), strict=True))
