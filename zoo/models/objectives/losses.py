"""The losses for a number besides the squared error, and the `Loss` that a model keeps.

Under each, outputs are still standardised numbers that mix linearly, and a score of zero gives the best constant.

    quantile    τ d₊ + (1 − τ) (−d)₊,  d = g(y) − g(o)     o = g⁻¹(score)
    absolute    |d|                                        twice that, at τ = ½
    Tweedie     ∫ from o to y of (y − u) / V(u) du         o = zero + (start − zero) exp(score)

Here y is the target and o the output. g is linear where ordinary targets lie, and logarithmic beyond. Any increasing g
leaves the best prediction at the same quantile (Gneiting 2011), and this one keeps a few outliers from setting the
scale of every step and price.

V(u) = ((u − zero) / (start − zero))^p is the variance at u. `zero` is the user's 0 after standardising, and `start` the
mean. So the Tweedie loss is half the deviance, scaled to equal half the squared error near the mean. Poisson is p = 1.
"""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Literal, Self, get_args

import numpy as np
import torch
from torch import Tensor, nn

from zoo.callbacks.options import one_of
from zoo.datamodules import Target
from zoo.models.numerics.precision import ROUNDING, UNDERFLOW, at_least_float32
from zoo.models.objectives.task import OUTLIER_SDS, Regression

LossName = Literal["squared", "absolute", "quantile", "poisson", "tweedie"]

_MEDIAN = 0.5
_DEFAULT_POWER = 1.5  # halfway from Poisson to gamma, as in LightGBM
_WINSORISED_AT = 0.9  # the quantile at which distances are capped, so that a tenth may be outliers
_LEAST_LEAF_SHARE = 1e-3  # of the mean, so that a leaf of zeros has a finite score and can still learn
_LONGEST_LEAF_STEP = 4.0  # as a factor; a Newton step from a mean near zero overshoots


@dataclass(frozen=True)
class Pinball(Regression):
    """The pinball loss of the `quantile`, times `height`.

    Its second derivative is zero almost everywhere, so `curvature` is its expectation under normal residuals.

    Attributes:
        start, unit: The targets' quantile, and their winsorised root mean square distance from the median.
        spread: The dispersion over the mean loss.
        reach: The furthest that a target lies from `start`, in units. It bounds the outputs.
    """

    quantile: float = _MEDIAN
    height: float = 1.0
    start: float = 0.0
    unit: float = 1.0
    reach: float = 1e12
    spread: float = math.pi / 2

    measured = ("start", "unit", "reach")

    @property
    def statistic(self) -> str:
        return "median" if self.quantile == _MEDIAN else f"{self.quantile:g} quantile"

    def fitted(self, y: Tensor, weight: Tensor, zero: float) -> Self:
        start, distances = _quantile(y, weight, self.quantile), (y - _quantile(y, weight, _MEDIAN)).abs()
        if not (off := distances * weight > 0).any():
            return replace(self, start=start)
        capped = distances.clamp_max(_quantile(distances[off], weight[off], _WINSORISED_AT))
        unit = float(capped.square() @ weight / weight.sum()) ** 0.5
        return replace(self, start=start, unit=unit, reach=float((y - start).abs().max()) / unit)

    def link(self, raw: Tensor, dim: int = -1) -> Tensor:
        scores = at_least_float32(raw)
        logs = (scores.abs() / OUTLIER_SDS - 1).clamp(0.0, math.log1p(self.reach))
        return self.start + scores.clamp(-OUTLIER_SDS, OUTLIER_SDS) * logs.exp() * self.unit

    def leaf_values(self, means: Tensor) -> Tensor:
        units = (means - self.start) / self.unit
        return units.clamp(-OUTLIER_SDS, OUTLIER_SDS) * (1 + (units.abs() / OUTLIER_SDS).clamp_min(1).log())

    def link_slope(self, outputs: Tensor) -> Tensor:
        return ((outputs - self.start).abs() / OUTLIER_SDS).clamp_min(self.unit)

    def true_class_losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        miss = self.leaf_values(y) - self.leaf_values(outputs)
        return miss * self._signed_weight(miss)

    def dispersion(self, loss: Tensor) -> Tensor:
        return loss.detach() * self.spread

    def slope(self, predicted: Tensor, y: Tensor) -> Tensor:
        return self._signed_weight(y - predicted) / (self.noise * self.link_slope(predicted))

    def curvature(self, predicted: Tensor) -> Tensor:
        rate = self.height / self.noise / self.link_slope(predicted)
        return rate.square() * (self.quantile * (1 - self.quantile))

    def working_targets(self, means: Tensor, targets: Tensor) -> Tensor:
        return means + self.slope(means, targets) / self.curvature(means)

    def constant_for(self, y: Tensor, weight: Tensor | None) -> Tensor:
        return at_least_float32(y).new_full((1, 1), self.start)

    def _signed_weight(self, miss: Tensor) -> Tensor:
        # At a tie this is the middle subgradient. Either end would push the prediction off a discrete target.
        return (miss.detach().sign() / 2 + (self.quantile - _MEDIAN)) * self.height


def _quantile(values: Tensor, weight: Tensor, share: float) -> float:
    return float(np.quantile(values.numpy(), share, weights=weight.numpy(), method="inverted_cdf"))


@dataclass(frozen=True)
class Tweedie(Regression):
    """The loss for a target that is never negative, and whose variance follows its mean to the `power`.

    Attributes:
        zero, start, top: The user's 0, the mean and the largest target. Beyond `top` the link is linear.
        spread: The constant model's Pearson dispersion over its loss, which alone understates it for rare counts.
    """

    power: float = 1.0
    zero: float = 0.0
    start: float = 1.0
    top: float = 1e6
    spread: float = 2.0

    measured = ("zero", "start", "top", "spread")

    def fitted(self, y: Tensor, weight: Tensor, zero: float) -> Self:
        mean = float(y @ weight / weight.sum())
        if y.min() == y.max() or mean <= zero:
            return replace(self, zero=mean - 1, start=mean)
        task = replace(self, zero=zero, start=mean, top=float(y.max()))
        losses = task.true_class_losses(torch.full_like(y, mean), y)
        return replace(
            task, spread=float((y - mean).square() @ weight / (losses @ weight).clamp_min(UNDERFLOW))
        )

    def link(self, raw: Tensor, dim: int = -1) -> Tensor:
        logs = at_least_float32(raw) / self._unit
        curved = logs.clamp_max(math.log(self._top_share))
        return self.start + (curved.expm1() + (logs - curved) * self._top_share) * self._level

    def leaf_values(self, means: Tensor) -> Tensor:
        share = self._share(means).clamp_min(_LEAST_LEAF_SHARE)
        curved = share.clamp_max(self._top_share)
        return (curved.log() + (share - curved) / self._top_share) * self._unit

    def link_slope(self, outputs: Tensor) -> Tensor:
        return self._share(outputs).clamp_max(self._top_share) * (self._level / self._unit)

    def true_class_losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        # In differences of logarithms, which stay exact where the target varies little beside its mean.
        seen, expected = (
            ((each - self.start) / self._level).clamp_min(ROUNDING - 1) for each in (y, outputs)
        )
        logs = seen.log1p(), expected.log1p()
        linear, square = (_power_difference(*logs, degree - self.power) for degree in (1, 2))
        return ((1 + seen) * linear - square) * self._level**2

    def dispersion(self, loss: Tensor) -> Tensor:
        return loss.detach() * self.spread

    def curvature(self, predicted: Tensor) -> Tensor:
        return self._share(predicted).pow(-self.power) / self.noise

    def average(self, sums: Tensor, mass: Tensor) -> Tensor:
        return super().average(sums, mass).clamp_min(self.zero + _LEAST_LEAF_SHARE * self._level)

    def em_step(self, means: Tensor, gradient: Tensor, mass: Tensor) -> Tensor:
        factor = (super().em_step(means, gradient, mass) - self.zero) / (means - self.zero)
        return self.zero + (means - self.zero) * factor.clamp(1 / _LONGEST_LEAF_STEP, _LONGEST_LEAF_STEP)

    @property
    def _level(self) -> float:
        return self.start - self.zero

    @property
    def _unit(self) -> float:
        """Scales the scores to span about 1, also for a target that varies little beside its mean."""
        return max(self._level, 1.0)

    @property
    def _top_share(self) -> float:
        return (self.top - self.zero) / self._level

    def _share(self, means: Tensor) -> Tensor:
        return ((means - self.zero) / self._level).clamp_min(ROUNDING)


def _power_difference(log_a: Tensor, log_b: Tensor, degree: float) -> Tensor:
    """(a^degree − b^degree) / degree, and its limit at 0."""
    return ((degree * log_a).expm1() - (degree * log_b).expm1()) / degree if degree else log_a - log_b


class Loss(nn.Module):
    """Holds a model's loss, and what that has measured of the training targets, as part of the state dict."""

    def __init__(self, name: LossName, task: Pinball | Tweedie) -> None:
        super().__init__()
        self.name, self.task, self.is_fitted = name, task, False

    @classmethod
    def named(cls, name: LossName, quantile: float | None, tweedie_power: float | None) -> Self | None:
        """None for the squared error, which needs no state."""
        one_of("loss", name, get_args(LossName))
        for option, value, owner, low, high in (
            ("quantile", quantile, "quantile", 0, 1),
            ("tweedie_power", tweedie_power, "tweedie", 1, 2),
        ):
            if value is not None and name != owner:
                raise ValueError(f"{option} goes with loss={owner!r}, and the loss is {name!r}.")
            if value is not None and not low < value < high:
                raise ValueError(f"{option} must lie between {low} and {high}, not {value!r}.")
        share = quantile or _MEDIAN
        spread = share * (1 - share) / NormalDist().pdf(NormalDist().inv_cdf(share)) ** 2
        tasks: dict[str, Pinball | Tweedie] = {
            "absolute": Pinball(1, height=2.0),
            "quantile": Pinball(1, quantile=share, spread=spread),
            "poisson": Tweedie(1),
            "tweedie": Tweedie(1, power=tweedie_power or _DEFAULT_POWER),
        }
        return cls(name, tasks[name]) if name in tasks else None

    @property
    def metric(self) -> str:
        """What `zoo compare --metric` calls it."""
        if isinstance(self.task, Tweedie):
            return f"deviance={self.task.power:g}"
        return "mae" if self.name == "absolute" else f"pinball={self.task.quantile:g}"

    def check(self, target: Target, y: Tensor) -> None:
        """Raises ValueError for targets that this loss does not suit."""
        if target.classes:
            raise ValueError(
                f"loss={self.name!r} is for numbers, and {target.name!r} was taken as classes. "
                "If it holds numbers, set task=regression."
            )
        if not isinstance(self.task, Tweedie):
            return
        least = float(y.min()) * target.scale + target.origin
        if least < -ROUNDING * abs(target.origin):  # a standardised 0 is not exact
            raise ValueError(
                f"loss={self.name!r} needs a target that is never negative, and {target.name!r} holds {least:.4g}."
            )

    def fit(self, target: Target, y: Tensor, weight: Tensor | None) -> None:
        """Measures the targets, but only in the first fit: the weights that are learnt then depend on the result."""
        self.check(target, y)
        if not self.is_fitted:
            y = y.double()
            weight = torch.ones_like(y) if weight is None else weight.double()
            self.task = self.task.fitted(y, weight, -target.origin / (target.scale or 1.0))
            self.is_fitted = True

    def get_extra_state(self) -> Tensor:
        values = (getattr(self.task, name) for name in self.task.measured)
        return torch.tensor([self.is_fitted, *values], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        is_fitted, *values = state.tolist()
        self.task = replace(self.task, **dict(zip(self.task.measured, values, strict=True)))
        self.is_fitted = bool(is_fitted)
