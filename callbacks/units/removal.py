"""Removing hidden units, and folding what they did into the bias and the units that remain."""

import torch
from torch import Tensor

_RIDGE = 1e-6


def fold_away(hidden: Tensor, outgoing: Tensor, removed: list[int], biased: bool) -> tuple[Tensor, Tensor]:
    """Replace the removed units by their least-squares fit on the others.

    Takes `hidden` (rows, units) and `outgoing` (out, units). Returns the new outgoing weights, of the same
    shape, and what to add to the bias.
    """
    kept = [unit for unit in range(hidden.shape[1]) if unit not in removed]
    hidden, outgoing = hidden.double(), outgoing.detach().double().clone()
    mean = hidden.mean(0) * biased
    centred = hidden - mean
    gram = centred.T @ centred / len(hidden)
    ridge = _RIDGE * torch.eye(len(kept), dtype=gram.dtype, device=gram.device)
    mix = torch.linalg.solve(gram[kept][:, kept] + ridge, gram[kept][:, removed])
    offset = outgoing[:, removed] @ (mean[removed] - mean[kept] @ mix)
    outgoing[:, kept] += outgoing[:, removed] @ mix.T
    return outgoing, offset
