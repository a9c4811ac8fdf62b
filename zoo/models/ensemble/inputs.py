"""What the ensemble's networks read: the input layer of `zoo.models.inputs`, with two more kinds of input.

**Low-variance principal components.** Where numbers are strongly correlated, a small difference between them may be
what predicts the target. A network would need large weights of opposite signs to see it, which the lasso and the
dropout prevent. So such a component, scaled to a variance of 1, becomes an input if a chi-squared test finds it
related to the target.

**Triangular basis functions.** Along some column the target may jump from value to value, as delays do from day to
day. The ramps of the piecewise-linear encoding are too coarse for that. So on a large table the column with the most
such jumps gets one input for each value, which is highest there and falls to zero at its neighbours.
"""

from collections.abc import Sequence

import torch
from scipy.special import chdtri
from torch import Tensor, nn
from torch.nn.functional import normalize

from zoo.datamodules import Feature
from zoo.models.inputs import FLAG, MOST_BINS, RAMP, ROWS_PER_BIN, Inputs, default_bins
from zoo.models.numerics.blocks import LARGE_SAMPLE, MOST_DENSE, evenly_spaced
from zoo.models.objectives.task import ALPHA, OUTLIER_SDS

_BINS_UNDER_LASSO = 20  # the fewest: more than other models take, since it drops those that do not help
# A larger input needs a smaller weight, and so pays less of the lasso. Scaling the linear inputs down and the
# triangles up makes it penalise local effects less.
_NUMBER_SCALE, _TRIANGLE_SCALE = 0.5, 3.0
# Of a component, where a feature's is 1. Less would magnify rounding errors, and more needs no strong correlation.
_LEAST_VARIANCE, _MOST_VARIANCE = 1e-4, 0.3
_MOST_TRIANGLES = 400  # one for each day of a year
_LEAST_ROUGHNESS = 3.0  # times what chance gives, so that no column of noise gets triangles


def ensemble_inputs(x: Tensor, y: Tensor, features: Sequence[Feature], directions: Tensor) -> Inputs:
    """For the training rows `x` (rows, features) and their targets."""
    sample = evenly_spaced(x, LARGE_SAMPLE)
    inputs, numbers = Inputs.of(sample, features, directions)
    free = [at for at in numbers if not directions[at]]  # neither added kind of input is monotone
    inputs.slope = torch.where(inputs.is_kind(FLAG), 1.0, _NUMBER_SCALE)

    inputs.components, means = _telling_components(sample, evenly_spaced(y, LARGE_SAMPLE), free)
    # A component is clipped, since a row that breaks the correlation lies very far out.
    added, bounds = torch.arange(len(means)), {"low": means - OUTLIER_SDS, "high": means + OUTLIER_SDS}
    inputs.add(len(features) + added, **bounds, slope=_NUMBER_SCALE, group=inputs.group.max() + 1 + added)

    inputs.add_ramps(sample, numbers, default_bins(len(x), len(numbers), fewest=_BINS_UNDER_LASSO))

    if rough := _roughest(x, y, free):
        feature, values = rough
        # The least and the largest value get no triangle, since it would also cover all values beyond them.
        inputs.peaks, half_widths = values[1:-1], (values[2:] - values[:-2]) / 2
        terms = {"high": half_widths, "slope": -_TRIANGLE_SCALE / half_widths, "group": inputs.group[feature]}
        inputs.add(torch.full_like(half_widths, feature), low=0, kind=RAMP, **terms)
    inputs.centre_on(sample)
    return inputs


def _telling_components(x: Tensor, y: Tensor, numbers: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The weights (components, features) and the means of the low-variance components that predict the target."""
    if not 1 < len(numbers) <= min(MOST_DENSE, len(x)):
        return torch.zeros(0, x.shape[1]), torch.zeros(0)
    values = x[:, numbers].double()
    variances, axes = torch.linalg.eigh(values.T.cov())
    small = (variances > _LEAST_VARIANCE) & (variances < _MOST_VARIANCE)
    axes = axes[:, small] / variances[small].sqrt()
    means, components = values.mean(0) @ axes, (values - values.mean(0)) @ axes
    # If a component is unrelated to the target, n R² is about chi-squared. The threshold is Bonferroni-corrected.
    targets = (y - y.mean())[:, None] if y.is_floating_point() else nn.functional.one_hot(y)
    explained = (normalize(targets.double(), dim=0).T @ components).square().sum(0)
    telling = explained > chdtri(max(1, targets.shape[1] - 1), ALPHA / max(1, len(means)))
    weights = torch.zeros(int(telling.sum()), x.shape[1])
    weights[:, numbers] = axes.T[telling].to(weights)
    return weights, means[telling].to(weights)


def _roughest(x: Tensor, y: Tensor, numbers: Sequence[int]) -> tuple[int, Tensor] | None:
    """The feature along which the target jumps most, and the values at which to measure it.

    Roughness is the mean squared second difference of the target's means at those values, as a multiple of what
    chance gives. A feature is left to the ramps unless it has over twice as many values as they have bins.
    """
    n_values = min(_MOST_TRIANGLES, len(x) // ROWS_PER_BIN)
    if n_values <= 2 * MOST_BINS:
        return None
    x, y = (evenly_spaced(each, 2 * LARGE_SAMPLE) for each in (x, y))
    target = (y if y.is_floating_point() else y == y.mode().values).double()
    best, least = None, _LEAST_ROUGHNESS
    for feature in numbers:
        column = x[:, feature].to(torch.get_default_dtype()).contiguous()
        if len(values := column.unique()) > n_values:
            values = column.sort().values[torch.linspace(0, len(column) - 1, n_values).long()].unique()
        if len(values) <= 2 * MOST_BINS:
            continue
        nearest = torch.bucketize(column, (values[1:] + values[:-1]) / 2)
        counts = nearest.bincount(minlength=len(values)).clamp_min(1)
        bends = (nearest.bincount(target, len(values)) / counts).diff(n=2)
        chance = target.var() * (1 / counts[:-2] + 4 / counts[1:-1] + 1 / counts[2:])
        if (roughness := float((bends.square() / chance).mean())) > least:
            best, least = (feature, values), roughness
    return best
