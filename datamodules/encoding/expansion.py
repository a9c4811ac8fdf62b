"""Values to features, for all columns at once and in operations that export to ONNX.

One call of a tensor operation costs more than a row's arithmetic. So the scaled values of all columns are computed
together, and so are all flags. Only derived features are computed column by column.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .features import CategoryFlag, DerivedFeature, Feature, MissingFlag, Value


def in_blocks(features: Iterable[Feature]) -> tuple[Feature, ...]:
    """In the order in which a model gets them: the scaled values, then the flags, then the derived features."""
    return tuple(sorted(features, key=lambda each: (each.derived, not isinstance(each, Value))))


class Expansion:
    """Takes float64 values (rows, columns) to the float32 ``features`` (rows, features), which are ``in_blocks``."""

    def __init__(self, features: Sequence[Feature]) -> None:
        self._n_features = len(features)
        values = [each for each in features if isinstance(each, Value)]
        flags = [each for each in features if isinstance(each, CategoryFlag | MissingFlag)]
        derived = [each for each in features if isinstance(each, DerivedFeature)]
        self._scaled = _ScaledValues(values)
        self._flags = _Flags(flags, start=len(values)) if flags else None
        # One feature of each column and kind, since its `read_all` gives the others too.
        self._readers = [*{(each.column, each.role): each for each in derived}.values()]
        self._origin = _tensor([each.standardisation[0] for each in derived], np.float64)
        self._unit = _tensor([each.standardisation[1] for each in derived], np.float64)

    def __call__(self, values: Tensor) -> Tensor:
        scaled = self._scaled(values)
        if scaled.shape[1] == self._n_features:
            return scaled.contiguous()
        features = scaled.new_zeros(values.shape[0], self._n_features)
        features[:, : scaled.shape[1]] = scaled
        if self._readers:
            readings = torch.cat([each.read_all(values[:, each.column]) for each in self._readers])
            features[:, -len(self._unit) :] = readings.T.sub(self._origin).div_(self._unit)
        if self._flags:
            self._flags.set(features, values)
        return features


class _ScaledValues:
    """Applies each column's ``Scaling``."""

    def __init__(self, features: list[Value]) -> None:
        def stacked(name: str, dtype: Any = np.float64) -> Tensor:
            return _tensor([getattr(each.scaling, name) for each in features], dtype)

        self.columns = _tensor([each.column for each in features], np.int64)
        self.lower, self.upper = stacked("lower"), stacked("upper")
        self.center, self.spread = stacked("center"), stacked("spread")
        self.shift, self.scale = stacked("shift", np.float32), stacked("scale", np.float32)
        self.squash = stacked("squash", np.bool_) if any(each.log for each in features) else None

    def __call__(self, values: Tensor) -> Tensor:
        numbers = values if len(self.columns) == values.shape[1] else _pick(values, self.columns)
        centred = numbers.clamp_min(self.lower).clamp_max_(self.upper).sub_(self.center)
        scaled = centred.div_(self.spread).float().nan_to_num_(0.0)
        if self.squash is None:
            return scaled
        squashed = scaled.abs().log1p_().mul_(scaled.sign()).sub_(self.shift).div_(self.scale)
        return torch.where(self.squash, squashed, scaled)


class _Flags:
    """A column's flags stand side by side, the missing flag last. A cell sets at most one, so one scatter sets all."""

    def __init__(self, features: list[CategoryFlag | MissingFlag], start: int) -> None:
        counts = Counter(each.column for each in features)
        with_gaps = {each.column for each in features if isinstance(each, MissingFlag)}
        sizes = _tensor([*counts.values()], np.float32)
        self.columns = _tensor([*counts], np.int64)
        self.flags_missing = _tensor([column in with_gaps for column in counts], np.bool_)
        self.n_categories = sizes - self.flags_missing.float()
        self.first, self.last = start + sizes.cumsum(0) - sizes, sizes - 1

    def set(self, features: Tensor, values: Tensor) -> None:
        codes = _pick(values, self.columns).float()
        missing = codes.isnan()
        own = torch.where(missing, self.last, codes).clamp_min_(0).clamp_max_(self.last)
        is_set = (own == codes) & (own < self.n_categories) | missing & self.flags_missing
        features.scatter_(1, own.add_(self.first).long(), is_set.float())


def _tensor(items: Sequence[Any], dtype: Any) -> Tensor:
    """On the CPU, whatever torch's default device is."""
    return torch.from_numpy(np.array(items, dtype))


def _pick(values: Tensor, columns: Tensor) -> Tensor:
    """A frame's values lie column by column in memory, and are quickest picked that way."""
    return values.T.index_select(0, columns).T
