"""Training several parts of a model side by side, each without one fold of the rows."""

import torch
from torch import Tensor

DEFAULT_FOLDS = 8
"""A part then trains on most of the rows, and still has enough to be judged on."""


class FoldWeights:
    """Part p never learns from fold p, and its other rows weigh more to make up for that.

    Args:
        folds: Each training row's fold, (rows,), on the device that trains.
    """

    def __init__(self, folds: Tensor, n_folds: int, n_parts: int) -> None:
        self._folds = folds
        self._by_fold = (1 - torch.eye(n_parts, n_folds, device=folds.device)) / (1 - 1 / n_folds)

    def of(self, positions: Tensor, weight: Tensor | None) -> Tensor:
        """(parts, rows), for the training rows at `positions`, whose own weights are `weight`."""
        weights = self._by_fold.index_select(1, self._folds.index_select(0, positions))
        return weights if weight is None else weights * weight
