"""The rows that each tree of a forest leaves out, and what they say of its overfitting.

The rows are dealt into folds, and each tree trains without one fold. A tree that overfits is overconfident on its
fold: its loss there would be lower if its answers were blended with the base rate. That excess tells the forest how
much tighter its prior must be.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from zoo.callbacks.probing.sandbox import own_randomness
from zoo.datamodules import Rows, TabularDataModule
from zoo.models.fold_weights import DEFAULT_FOLDS, FoldWeights
from zoo.models.numerics.blocks import SMALL_SAMPLE
from zoo.models.objectives.task import BASE_RATE_SHARES, Task
from zoo.models.trees.search import draw_rows


class OutOfBag:
    """The folds of a DataModule's training rows, and a sample of them on which to measure."""

    def __init__(self, data: TabularDataModule, task: Task, n_trees: int, device: torch.device) -> None:
        x, y, weight = data.train_rows
        weight, n_folds = torch.ones(len(y)) if weight is None else weight, max(n_trees, DEFAULT_FOLDS)
        constant = task.constant_for(y, weight)
        losses = task.losses(constant.expand(len(y), -1), y)
        folds = torch.as_tensor(data.train_folds(n_folds))
        with own_randomness("out of bag", torch.device("cpu")):
            # Rows that the base rate gets wrong are favoured, or the sample might lack a rare class.
            importance = weight * (losses + losses.mean()) * (folds < n_trees)
            (some,), (boost,) = draw_rows(
                importance[None], min(SMALL_SAMPLE, int(importance.count_nonzero()))
            )
        self._task, self._constant = task, constant.to(device)
        self._sample = Rows(*(each.to(device) for each in (x[some], y[some], weight[some] * boost)))
        self._sample_trees = folds[some].to(device)
        self.fold_weights = FoldWeights(folds.to(device), n_folds, n_trees)

    @torch.no_grad()
    def overconfidence(self, tree_outputs: Callable[[Tensor], Tensor]) -> float:
        """The loss that the best blend with the base rate would save, as a share of the base rate's loss.

        `tree_outputs` maps rows to (trees, n_outputs, rows).
        """
        task, (x, y, weight) = self._task, self._sample
        if weight is None or not len(y):
            return 0.0
        outputs = tree_outputs(x)
        outputs = outputs.gather(0, self._sample_trees.expand_as(outputs[:1]))
        constant = self._constant[..., None].expand_as(outputs).to(outputs)
        own, base = (task.mean(task.true_class(each, y)) for each in (outputs, constant))
        shares = BASE_RATE_SHARES.to(own)[:, None]
        totals = task.true_class_losses(task.from_mean(own.lerp(base, shares)), y) @ weight.to(own)
        return float(((totals[0] - totals.min()) / totals[-1]).nan_to_num(0, 0, 0))
