"""Choosing the derived features: target statistics, the parts of a date, and the codes for embeddings.

Each candidate groups the training rows, by category, weekday or the like. It is kept if a group's mean target in
some folds predicts its rows in the other folds better than the overall mean does. Its *evidence* is that gain in
standard errors: a z-score.

A statistic that is kept is fitted on all training rows, for prediction. The training rows themselves get it out of
fold, so no row's own label reaches its features, and a model learns to trust it only as far as it holds for new rows.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from scipy.stats import binom, norm

from ...report import DataReport
from ...source import Indices, Raw
from ..columns import FEW_CATEGORIES, UNSEEN, CategoryColumn, Column, DateColumn, n_frequent
from ..encoder import Encoder
from ..features import TargetStatistic, Value
from ..scaling import CLIP, Floats
from .date_parts import ridge_residuals, with_date_parts
from .entities import main_effect, n_to_embed, own_behaviour, partners_of, thirds
from .evidence import LEAST_EVIDENCE, evidence_needed, fit_statistics
from .out_of_fold import TrainingLabels

_ROWS_FOR_A_FLAG = 200  # enough to show how a category interacts with another column
# These only bound the time that a wide table takes.
_MOST_PARTNERS, _MOST_TESTED_CELLS = 32, 2_000_000


def derive_features(
    encoder: Encoder,
    values: dict[str, Floats],
    labels: TrainingLabels,
    sample: Raw,
    sampled: Indices,
    embed: bool,
) -> Encoder:
    """The encoder with the derived features that help.

    Args:
        values: All training rows' values, for each column that ``may_derive``.
        sample, sampled: Some training rows, and their positions among all.
        embed: Whether the model can learn embeddings.
    """
    keyed = [each for each in encoder.columns if each.name in values]
    categories = [each for each in keyed if isinstance(each, CategoryColumn)]
    dates = {each.name: each for each in keyed if isinstance(each, DateColumn)}
    with_statistics = encoder.with_columns(_with_category_statistics(categories, values, labels))
    if not dates and not (embed and categories):
        return with_statistics
    # Dates and embeddings are tested on what a linear model of the features so far leaves unexplained.
    x = with_statistics.transform(sample, DataReport()).numpy()
    for at, feature in out_of_fold_features(with_statistics, values, labels):
        x[:, at] = feature[sampled]
    ys = np.array([labels.column(output)[sampled] for output in labels.outputs()])
    residuals = ridge_residuals(x, ys, [values[name][sampled] for name in dates])
    is_number = [isinstance(each, Value) and each.name not in dates for each in with_statistics.features]
    numbers = [*x.T[is_number]] if dates else []
    numbers = sorted(numbers, key=lambda each: -main_effect(thirds(each), ys))[:_MOST_PARTNERS]
    changed = []
    for name, column in dates.items():
        derived, residuals = with_date_parts(
            column, values[name], labels, sampled, residuals, numbers, len(dates)
        )
        changed.append(derived)
    if embed and categories:
        cells = encoder.values(sample, DataReport()).numpy().T
        partners = [
            (each.name, groups)
            for each, own in zip(encoder.columns, cells, strict=True)
            for groups in partners_of(each, own)
        ]
        partners.sort(key=lambda each: -main_effect(each[1], ys))
        has_statistics = {each.name for each in with_statistics.columns if each.statistics}
        changed += _with_embeddings(categories, partners, values, labels, sampled, residuals, has_statistics)
    return with_statistics.with_columns(changed)


def _with_embeddings(
    categories: list[CategoryColumn],
    partners: list[tuple[str, Indices]],
    values: dict[str, Floats],
    labels: TrainingLabels,
    sampled: Indices,
    residuals: Floats,
    has_statistics: set[str],
) -> Iterator[Column]:
    """With embeddings, those of the `categories` that interact with another column, by the test in `entities`.

    `partners` has the groupings of the rows that a column is tested against, each with the name of its own column.
    """
    of_sample = labels.take(sampled)
    for column in categories:
        own, most_cells = values[column.name], _MOST_TESTED_CELLS // len(categories)
        others = [groups for name, groups in partners if name != column.name]
        evidence, smoothing = own_behaviour(own[sampled], others, residuals, of_sample, most_cells)
        if evidence > evidence_needed(max(1, len(others)) * len(categories)):
            yield _embedded(column, own, labels, smoothing)
        elif column.name in has_statistics and len(labels.outputs()) < labels.target.n_outputs - 1:
            # Only the most frequent classes have statistics, which say nothing of the others.
            yield _embedded(column, own, labels, 0.0)


def _embedded(column: CategoryColumn, values: Floats, labels: TrainingLabels, smoothing: float) -> Column:
    """The column with embeddings in place of flags. Categories too rare for one get a statistic, if it helps."""
    n_embedded = max(min(len(column.flagged), FEW_CATEGORIES), n_to_embed(values, smoothing))
    rare = _unflagged(values, n_embedded)
    statistics, evidence = fit_statistics("category", rare, len(column.categories) + 1, 0, labels)
    if evidence > LEAST_EVIDENCE:
        return replace(column, n_flags=0, n_embedded=n_embedded, statistics=statistics)
    return replace(column, categories=column.categories[:n_embedded], n_flags=0, n_embedded=n_embedded)


def out_of_fold_features(
    encoder: Encoder, values: dict[str, Floats], labels: TrainingLabels
) -> Iterator[tuple[int, Floats]]:
    """For each target statistic, its position among the features and the training rows' out-of-fold values."""
    for at, feature in enumerate(encoder.features):
        if isinstance(feature, TargetStatistic):
            column, statistic = encoder.columns[feature.column], feature.statistic
            n_flags = column.n_told_apart if isinstance(column, CategoryColumn) else 0
            slots = statistic.slots(torch.from_numpy(_unflagged(values[column.name], n_flags))).numpy()
            alike = replace(labels, quantile=statistic.quantile)
            means = alike.by_slot(slots, len(statistic.effects) - 1)
            _, sums = means.deviations(alike.column(statistic.output))
            effects = sums / (means.weight + statistic.smoothing)
            yield at, (effects / statistic.spread).clip(-CLIP, CLIP)


def _unflagged(values: Floats, n_flags: int) -> Floats:
    """Maps the categories that have a one-hot flag or an embedding to `UNSEEN`, so that their statistic is zero.

    An out-of-fold mean is a little lower in the folds whose own labels are high. A model that also knew the category
    from its flag could read the labels from that.
    """
    return np.where(values < n_flags, UNSEEN, values) if n_flags else values


def _least_kept(evidence: list[float]) -> float:
    """The least of the columns' `evidence` that earns a statistic, allowing for multiple comparisons.

    Among many columns of noise some pass any fixed threshold, and would make every score on the same rows optimistic.
    So the best k are kept only if k columns would seldom have that much evidence by chance (the test of Berk and
    Jones 1979), and if their false discovery rate is under a half. That is lax, since a useless statistic costs far
    less than a lost one.
    """
    ranked, count = np.sort(evidence)[::-1], len(evidence)
    ranks, chances = np.arange(1, count + 1), norm.sf(ranked)
    surprising = binom.sf(ranks - 1, count, chances) * count < norm.sf(LEAST_EVIDENCE)
    return float(
        ranked[surprising & (ranked > LEAST_EVIDENCE) & (2 * count * chances < ranks)].min(initial=math.inf)
    )


def _with_category_statistics(
    columns: list[CategoryColumn], values: dict[str, Floats], labels: TrainingLabels
) -> Iterator[Column]:
    n_flags = [min(len(each.flagged), FEW_CATEGORIES) for each in columns]
    tried = [
        fit_statistics("category", _unflagged(values[each.name], flags), len(each.categories) + 1, 0, labels)
        for each, flags in zip(columns, n_flags, strict=True)
    ]
    least = _least_kept([evidence for _, evidence in tried])
    for column, flags, (statistics, evidence) in zip(columns, n_flags, tried, strict=True):
        if evidence >= least:
            yield replace(column, n_flags=flags, statistics=statistics)
        else:
            # A category that shifts no mean may still interact with another column, so the frequent ones keep flags.
            frequent = n_frequent(values[column.name], _ROWS_FOR_A_FLAG)
            yield replace(column, categories=column.flagged[: max(flags, frequent)], n_flags=None)
