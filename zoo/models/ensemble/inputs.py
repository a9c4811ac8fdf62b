"""What the networks read: the encoded features, and ramps and bumps that let them bend along each number."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from scipy.special import chdtri
from torch import Tensor, nn
from torch.nn.functional import normalize

from zoo.callbacks.edits import Edit, reslice
from zoo.datamodules import Feature
from zoo.models.bins import FullPrecision, bin_edges
from zoo.models.blocks import blocks
from zoo.models.precision import exact_product

_SAMPLE_ROWS = 32_768
_ROWS_A_BIN = 30
_FEWEST_RAMPS, _MOST_RAMPS = 20, 48
_MOST_RAMPS_IN_ALL = 800
_MOST_BUMPS = 400
_LEAST_ROUGHNESS = 3.0
# A larger input needs a smaller weight, so it pays less penalty. These favour steps over straight lines.
_NUMBER_SCALE, _FLAG_SCALE, _BUMP_SCALE = 0.5, 1.4, 3.0
_UNBOUNDED = 1e4
# A contrast's variance, as a share of one number's. Under the least, it would magnify rounding errors.
_LEAST_VARIANCE, _MOST_VARIANCE = 1e-4, 0.3
_MOST_CONTRASTED, _ROWS_A_CONTRASTED = 256, 5
_CONTRAST_CHANCE = 0.05  # that any contrast is taken in a table of noise
_CONTRAST_SDS = 4.0
_CONTRAST_SCALE = 0.5
_PLAIN_ROLES = ("value", "missing", "category")
_PER_INPUT = ("source", "low", "high", "scale", "shift", "spread")


class Inputs(FullPrecision):
    """input = scale * clamp(feature, low, high) + shift, with mean zero.

    The first inputs are the features as they are, and their contrasts, which count as further features. A ramp rises
    from `low` to `high`. The last inputs are bumps, which read the feature's distance from a `center`.

    Attributes:
        contrasts: (contrasts, features) The weights of each.
        source: The feature that each input reads.
        spread: Each input's standard deviation.
        group: Each feature's group: a column's own features, or those that one rule derived from it.
        derived: Whether each group is of the second kind.
    """

    contrasts: Tensor
    source: Tensor
    center: Tensor
    low: Tensor
    high: Tensor
    scale: Tensor
    shift: Tensor
    spread: Tensor
    group: Tensor
    derived: Tensor

    def __init__(self, n_features: int) -> None:
        super().__init__()
        self.contrasts = nn.Buffer(torch.zeros(0, n_features))
        self.source, self.center = nn.Buffer(torch.arange(n_features)), nn.Buffer(torch.zeros(0, 1))
        starts = {"low": -_UNBOUNDED, "high": _UNBOUNDED, "scale": 1.0, "shift": 0.0, "spread": 1.0}
        for name, value in starts.items():
            setattr(self, name, nn.Buffer(torch.full((n_features, 1), value)))
        self.group = nn.Buffer(torch.arange(n_features))
        self.derived = nn.Buffer(torch.zeros(n_features, dtype=torch.bool))

    @property
    def n_features(self) -> int:
        return self.contrasts.shape[1]

    def forward(self, x: Tensor, dropout: float = 0.0) -> Tensor:
        """(rows, features) to (inputs, rows). With `dropout`, that share of each row's groups read as their mean."""
        features = x.T.to(self.scale.dtype)
        if len(self.contrasts):
            features = torch.cat([features, exact_product(self.contrasts, features)])
        cells = features.contiguous().index_select(0, self.source)
        if n_bumps := len(self.center):
            cells[-n_bumps:].sub_(self.center).abs_()
        inputs = cells.clamp_min_(self.low).clamp_max_(self.high).mul_(self.scale).add_(self.shift)
        if dropout:
            present = nn.functional.dropout(inputs.new_ones(len(self.derived), len(x)), dropout)
            inputs *= present.index_select(0, self.group.index_select(0, self.source))
        return inputs

    @classmethod
    def fit(cls, x: Tensor, y: Tensor, features: Sequence[Feature]) -> Self:
        """For the training rows `x` (rows, features) and their targets."""
        inputs = cls(len(features))
        keys = [(each.column, None if each.role in _PLAIN_ROLES else each.role) for each in features]
        groups = {key: index for index, key in enumerate(dict.fromkeys(keys))}
        inputs.group = torch.tensor([groups[key] for key in keys])
        inputs.derived = torch.tensor([role is not None for _, role in groups])

        sample, _, is_flag = bin_edges(x, 0, 0)
        inputs.scale = torch.where(is_flag, _FLAG_SCALE, _NUMBER_SCALE)[:, None]
        # A statistic is made of other rows' labels, whose noise would pass for detail.
        numbers = [at for at, each in enumerate(features) if each.role != "statistic" and not is_flag[at]]
        inputs._add_contrasts(*_contrasts(x, y, numbers))
        n_numbers = max(1, len(numbers))
        by_rows = max(_FEWEST_RAMPS, len(x) // (_ROWS_A_BIN * n_numbers))
        edges = bin_edges(sample, min(by_rows, _MOST_RAMPS, _MOST_RAMPS_IN_ALL // n_numbers), 0)[1]
        for at in numbers:
            inputs._append(at, edges[at][:-1], edges[at][1:], 1 / edges[at].diff())
        if rough := _roughest(x, y, numbers):
            feature, centers = rough
            # None at the ends, where it would also answer for all values beyond them.
            inputs.center, reach = centers[1:-1, None], (centers[2:] - centers[:-2]) / 2
            inputs._append(feature, torch.zeros_like(reach), reach, -_BUMP_SCALE / reach)

        inputs.shift = torch.zeros_like(inputs.scale)
        pieces = blocks(sample, len(inputs.source))
        inputs.shift = -torch.stack([inputs(each).sum(1) for each in pieces]).sum(0)[:, None] / len(sample)
        squares = torch.stack([inputs(each).square().sum(1) for each in pieces]).sum(0)
        inputs.spread = (squares[:, None] / len(sample)).sqrt()
        return inputs

    def keeping(self, stays: Tensor) -> Edit:
        """The edit that leaves only the inputs where `stays`."""
        bumps = stays[len(stays) - len(self.center) :]
        edit = [reslice(self, name, keep=stays.nonzero()[:, 0]) for name in _PER_INPUT]
        return [*edit, reslice(self, "center", keep=bumps.nonzero()[:, 0])]

    def _add_contrasts(self, contrasts: Tensor, means: Tensor) -> None:
        self.contrasts = contrasts
        for mean in means[:, None]:
            self._append(
                len(self.group), mean - _CONTRAST_SDS, mean + _CONTRAST_SDS, torch.tensor([_CONTRAST_SCALE])
            )
            self.group = nn.functional.pad(self.group, (0, 1), value=len(self.derived))
            self.derived = nn.functional.pad(self.derived, (0, 1))

    def _append(self, feature: int, low: Tensor, high: Tensor, scale: Tensor) -> None:
        if len(low):
            self.source = torch.cat([self.source, torch.full((len(low),), feature)])
            for name, values in (("low", low), ("high", high), ("scale", scale)):
                setattr(self, name, torch.cat([getattr(self, name), values[:, None]]))


def _contrasts(x: Tensor, y: Tensor, numbers: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The small differences between correlated numbers that tell of the target: their weights, and their means.

    A network would need large weights of opposite signs to see one, which the penalty and the dropout forbid.
    Each is a principal component of little variance, scaled to a variance of 1.
    """
    every = math.ceil(len(x) / _SAMPLE_ROWS)
    x, y = x[::every], y[::every]
    if not 1 < len(numbers) <= min(_MOST_CONTRASTED, len(x) / _ROWS_A_CONTRASTED):
        return torch.zeros(0, x.shape[1]), torch.zeros(0)
    values = x[:, numbers].double()
    variances, axes = torch.linalg.eigh(values.T.cov())
    small = (variances > _LEAST_VARIANCE) & (variances < _MOST_VARIANCE)
    axes = axes[:, small] / variances[small].sqrt()
    means, parts = values.mean(0) @ axes, (values - values.mean(0)) @ axes
    # The rows times the share of a component that the target explains is chi-squared, if they are unrelated.
    targets = (y - y.mean())[:, None] if y.is_floating_point() else nn.functional.one_hot(y)
    explained = (normalize(targets.double(), dim=0).T @ parts).square().sum(0)
    telling = explained > chdtri(max(1, targets.shape[1] - 1), _CONTRAST_CHANCE / max(1, len(means)))
    weights = torch.zeros(int(telling.sum()), x.shape[1])
    weights[:, numbers] = axes.T[telling].to(weights)
    return weights, means[telling].to(weights)


def _roughest(x: Tensor, y: Tensor, numbers: Sequence[int]) -> tuple[int, Tensor] | None:
    """The feature along which the target jumps about most, as it may from day to day, and the values that show it.

    Its roughness is how far the mean target at each value lies from its neighbours', as a multiple of chance.
    """
    n_bins = min(_MOST_BUMPS, len(x) // _ROWS_A_BIN)
    if n_bins <= 2 * _MOST_RAMPS:
        return None
    every = max(1, len(x) // (8 * _ROWS_A_BIN * n_bins))
    target = (y if y.is_floating_point() else y == y.mode().values)[::every].double()
    best, least = None, _LEAST_ROUGHNESS
    for feature in numbers:
        column = x[::every, feature].to(torch.get_default_dtype()).contiguous()
        if len(centers := column.unique()) > n_bins:
            centers = column.sort().values[torch.linspace(0, len(column) - 1, n_bins).long()].unique()
        if len(centers) <= 2 * _MOST_RAMPS:
            continue
        nearest = torch.bucketize(column, (centers[1:] + centers[:-1]) / 2)
        counts = nearest.bincount(minlength=len(centers)).clamp_min(1)
        bends = (nearest.bincount(target, len(centers)) / counts).diff(n=2)
        chance = target.var() * (1 / counts[:-2] + 4 / counts[1:-1] + 1 / counts[2:])
        if (roughness := float((bends.square() / chance).mean())) > least:
            best, least = (feature, centers), roughness
    return best
