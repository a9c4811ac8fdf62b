"""Row weights: the user's own, class weights, and a sample and a limit for rows whose weights are very uneven."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .names import quote
from .reading.spelling import positions
from .source import Indices

ClassWeight = Literal["balanced"] | dict[Any, float] | None

# A weight may always be this many times the mean, so that ordinary weights on a small table are not truncated.
_LEAST_RATIO = 20


def checked_weights(weights: Any, count: int, what: str) -> NDArray[np.float64]:
    values = np.asarray(weights, dtype=np.float64)
    if values.shape != (count,):
        raise ValueError(f"{what} has shape {values.shape}, but there are {count} rows.")
    if (bad := ~(np.isfinite(values) & (values >= 0))).any():
        raise ValueError(f"{what} holds {values[bad][0]}; weights must be finite and not negative.")
    return values


def sample_weights(weights: Any, count: int) -> NDArray[np.float64] | None:
    """`checked_weights` for the optional argument `sample_weight`."""
    return None if weights is None else checked_weights(weights, count, "sample_weight")


def row_weights(
    own: list[NDArray[np.float64] | None],
    ys: list[Tensor],
    class_weight: ClassWeight,
    classes: list[Any] | None,
) -> list[Tensor | None]:
    """Weights of mean 1 for the training, validation and test rows, from each split's `own` weights and labels.

    Class weights shape the loss, so they reach validation too, but never the test score.
    """
    weights = list(own)
    if class_weight is not None and len(ys[0]):
        by_class = _class_weights(class_weight, classes, ys[0].numpy(), own[0])
        if not by_class[ys[0].numpy()].any():
            raise ValueError("class_weight gives every training row a weight of zero.")
        for split, weight in enumerate(own[:2]):
            weights[split] = by_class[ys[split].numpy()] * (1.0 if weight is None else weight)
    return [
        None if each is None or not each.any() else torch.from_numpy(each / each.mean()).float()
        for each in weights
    ]


def _class_weights(
    class_weight: ClassWeight, classes: list[Any] | None, y: Indices, weights: NDArray[np.float64] | None
) -> NDArray[np.float64]:
    """One weight a class, given the training rows' class indices and own weights."""
    if classes is None:
        raise ValueError("class_weight needs classes, but the task is regression; set task=classification.")
    if not isinstance(class_weight, dict):
        totals = np.bincount(y, weights, minlength=len(classes))
        return np.asarray(
            totals.sum() / len(classes) / np.where(totals > 0, totals, totals.max()), np.float64
        )
    where = positions(class_weight, classes)
    unknown = [label for label, index in zip(class_weight, where, strict=True) if index < 0]
    # Unknown labels are allowed once every class has a weight, since a fold may lack a rare class.
    if unknown and len(set(where) - {-1}) < len(classes):
        raise ValueError(f"class_weight names {quote(unknown)}, but the classes are {quote(classes)}.")
    result = np.ones(len(classes) + 1)
    result[where] = checked_weights(list(class_weight.values()), len(where), "class_weight")
    return result[:-1]


def effective_rows(weight: NDArray[Any]) -> float:
    """Kish's effective sample size, (Σw)² / Σw²: how many rows of equal weight would tell as much as these."""
    scaled = weight / weight.max()
    return float(scaled.sum() ** 2 / np.square(scaled).sum())


def sampled(n_rows: int, count: int, weight: NDArray[np.float64] | None = None) -> NDArray[np.int64]:
    """The positions of a fixed random sample of up to `count` rows. With weights, a row may be drawn many times."""
    rng = np.random.default_rng(0)
    if weight is None or not weight.any():
        return rng.choice(n_rows, min(n_rows, count), replace=False)
    # Systematic sampling, which follows the weights far more closely than independent draws do. They are truncated,
    # or one huge weight would leave a sample of one row.
    order = rng.permutation(n_rows)
    passed = np.minimum(weight[order], _limit(weight[weight > 0])).cumsum()
    return rng.permutation(order[passed.searchsorted((np.arange(count) + 0.5) / count * passed[-1])])


def truncated_weights(
    weights: NDArray[np.float64], classes: Indices, feature_hashes: Callable[[], NDArray[np.uint64]]
) -> NDArray[np.float64]:
    """`weights`, with none above √n times the mean of its class's n rows (Ionides 2008).

    A model would memorise a heavier row, and learn little else. Each class has its own limit, so weights that only
    balance the classes stay. Rows with the same features are scaled alike, so a table of counts keeps its shares.
    `feature_hashes` gives one hash a row, and is called only if some weight is over its limit.

    Example:
        >>> weights, rows = np.r_[1e6, np.ones(899)], np.arange(900, dtype=np.uint64)
        >>> truncated_weights(weights, np.zeros(900, int), lambda: rows)[:2].round().tolist()
        [31.0, 1.0]
    """
    counted = np.flatnonzero(weights > 0)
    by_class = counted[np.argsort(classes[counted], kind="stable")]
    factors = np.ones(len(weights))
    for rows in np.split(by_class, np.flatnonzero(np.diff(classes[by_class])) + 1):
        factors[rows] = np.minimum(1, _limit(weights[rows]) / weights[rows])
    if (factors == 1).all():
        return weights
    alike = np.unique(feature_hashes(), return_inverse=True)[1]
    least = np.ones(len(weights))
    np.minimum.at(least, alike, factors)
    return weights * least[alike]


def _limit(weights: NDArray[np.float64]) -> float:
    """The largest c that is at most the allowed ratio times the mean of min(weights, c)."""
    count = len(weights)
    share = max(math.sqrt(count), _LEAST_RATIO) / max(count, 1)  # of the total, for one row
    if share >= 1 or weights.max() <= share * weights.sum():
        return math.inf
    # With the k heaviest rows at the limit, c = share (k c + the sum of the rest).
    k = np.arange(1, math.ceil(1 / share))
    ascending = np.sort(weights)
    limits = share * ascending.cumsum()[count - 1 - k] / (1 - share * k)
    return float(limits[(limits >= ascending[count - 1 - k]).argmax()])
