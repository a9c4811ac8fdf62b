"""What a split of each leaf would buy."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from zoo.models.task import Task


@torch.enable_grad()
def fit_splits(task: Task, x: Tensor, y: Tensor, shares: Tensor, children: Tensor) -> tuple[Tensor, ...]:
    """Fit a gate and two children to each leaf's share (leaves, rows) of the rows. Returns the gains too."""
    before = (shares * task.leaf_losses(children.mean(1), y)).sum(1)
    weight = (0.1 * torch.randn(len(shares), x.shape[1]).to(x)).requires_grad_()
    bias = x.new_zeros(len(shares), 1).requires_grad_()
    children = children.clone().requires_grad_()
    optimizer = torch.optim.Adam([weight, bias, children], 0.2, fused=True)
    for _ in range(30):
        logits = torch.addmm(bias, weight, x.T)
        sides = logsigmoid(torch.stack([-logits, logits], 1))
        after = (
            -(shares * (sides - task.leaf_losses(children, y)).logsumexp(1)).sum(1)
            + weight.square().sum(1) / 10
        )
        optimizer.zero_grad()
        after.sum().backward()
        optimizer.step()
    return before - after.detach() - x.shape[1] / 2, weight.detach(), bias.detach(), children.detach()
