"""The design effect of survey sampling: how much less weighted rows tell than as many unweighted ones."""

import torch
from torch import Tensor

from zoo.datamodules import Rows
from zoo.models.numerics.precision import TINY
from zoo.models.objectives.task import Task


def design_effect(task: Task, outputs: Tensor, rows: Rows) -> float:
    """The factor, at least 1, by which the weights raise the variance of the loss's gradient.

    For weights that have nothing to do with the labels it is Kish's, mean(w²). It is 1 for weights that are the rows'
    precisions, since heavy rows then have small residuals. It is also 1 for a table of counts, since the gradients of
    rows with equal features then cancel.

    Example:
        >>> x, y = torch.arange(4.0)[:, None], torch.tensor([1.0, -1, 1, -1])
        >>> design_effect(Task.of(1), torch.zeros(4, 1), Rows(x, y, torch.tensor([2.0, 2, 0, 0])))
        2.0
    """
    if rows.weight is None:
        return 1.0
    slopes, weight = task.score_derivatives(outputs.T[None], rows.y)[0][0].T.cpu(), rows.weight.cpu()
    x, slopes, weight = (each[weight > 0].double() for each in (rows.x.cpu(), slopes, weight))
    # A model overfits its heaviest rows, so their own gradients understate their variance. The variance is instead
    # taken as a power of the weight, whose exponent comes from a regression over all rows on a log-log scale.
    log_weight, log_square = weight.log() - weight.log().mean(), (slopes.square().sum(1) + TINY).log()
    variance = weight ** (log_weight @ log_square / (log_weight.square().sum() + TINY)).clamp(-1, 0)
    weighted = slopes * weight[:, None]
    by_features = torch.zeros_like(weighted).index_add_(0, x.unique(dim=0, return_inverse=True)[1], weighted)
    uncancelled = (by_features.square().sum() / weighted.square().sum()).clamp_max(1)
    return max(1.0, float((uncancelled * (weight.square() @ variance) / (weight @ variance)).nan_to_num(1.0)))
