"""Fitting a target statistic, and how much *evidence* a derived feature needs: its gain in standard errors."""

import math

import torch

from ..scaling import CLIP, Floats
from ..statistics import Key, Statistic, table_slots
from .out_of_fold import TrainingLabels

LEAST_EVIDENCE = 2.0  # the usual two standard errors; a table with several candidates needs more
_RECENT_DAYS = 28  # four whole weeks give the level that is held after the training dates


def evidence_needed(n_trials: int) -> float:
    """Corrects for multiple comparisons: by chance, the best of n trials has about √(2 ln n)."""
    return math.sqrt(LEAST_EVIDENCE**2 + 2 * math.log(n_trials))


def fit_statistics(
    key: Key, values: Floats, size: int, first_day: int, labels: TrainingLabels
) -> tuple[tuple[Statistic, ...], float]:
    """A statistic for each of the labels' `outputs`, and their joint evidence."""
    slots = table_slots(torch.from_numpy(values), key, size, first_day).numpy()
    means, statistics = labels.by_slot(slots, size - 1), []
    smoothing, evidence = means.best_smoothing([*map(labels.column, labels.outputs())])
    for output in labels.outputs():
        sums, weight = means.totals(labels.column(output), size)
        effects = sums / (weight + smoothing)
        if key == "day":  # the two ends of the table stand for all earlier and all later days
            for end, near in ((0, slice(0, _RECENT_DAYS)), (-2, slice(-2 - _RECENT_DAYS, -1))):
                effects[end] = sums[near].sum() / (weight[near].sum() + smoothing)
        if not (spread := float(effects[slots].std())):
            continue
        # The spread is rounded to a power of √2, so that a row's own label hardly ever moves its feature's scale.
        # The effects are rounded to about three digits, so that rules can print them exactly.
        spread = 2 ** (round(2 * math.log2(spread)) / 2)
        exponent = math.floor(math.log10(spread)) - 2
        table = (effects.clip(-CLIP * spread, CLIP * spread) / 10.0**exponent).round().astype("<i2").tobytes()
        label = str(labels.target.classes[output]) if labels.target.classes else ""
        statistics.append(
            Statistic(key, output, label, smoothing, spread, exponent, table, first_day, labels.quantile)
        )
    return tuple(statistics), evidence
