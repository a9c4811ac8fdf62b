"""Row weights, from the user's own and from class weights."""

from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .names import quote
from .reading.spelling import positions
from .source import Indices

ClassWeight = Literal["balanced"] | dict[Any, float] | None


def checked_weights(weights: Any, count: int, what: str) -> NDArray[np.float64]:
    values = np.asarray(weights, dtype=np.float64)
    if values.shape != (count,):
        raise ValueError(f"{what} has shape {values.shape}, but there are {count} rows.")
    if (bad := ~(np.isfinite(values) & (values >= 0))).any():
        raise ValueError(f"{what} holds {values[bad][0]}; weights must be finite and not negative.")
    return values


def row_weights(
    own: list[NDArray[np.float64] | None],
    ys: list[Tensor],
    class_weight: ClassWeight,
    classes: list[Any] | None,
) -> list[Tensor | None]:
    """Weights of mean 1 for the training, validation and test rows.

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
