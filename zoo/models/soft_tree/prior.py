"""The prior on a gate's d weights: either many small ones, or a few of any size.

A gate pays about the smaller of two penalties. Both have heavy tails, so a gate that the rows support may grow sharp.

    dense     (d + 1) / 2 · log(1 + ‖w‖² / a)     holds wide, noisy tables tight
    sparse    c Σ_j log(1 + w_j² / b)             lets a few columns of many make a sharp cut
"""

import torch
from torch import Tensor

_DENSE_SCALE = 16.0  # of the squared norm, whatever the width: the more weights, the smaller each
_SPARSE_SCALE = 0.3  # of one squared weight
_SPARSE_TAIL = 1.3  # c; at 1, gates take up columns of noise
BIAS_PRECISION = 1e-3
"""Training leaves a gate's bias free. In a Newton step, this slight prior keeps it finite."""


def gate_penalty(weight: Tensor) -> Tensor:
    """Minus the log prior of gates (gates, features), in nats."""
    return -torch.logaddexp(*_log_priors(weight.square(), weight.shape[-1])).sum()


def gate_precision(weight: Tensor) -> Tensor:
    """For each weight, the precision of the Gaussian prior that would pull on it as `gate_penalty` does."""
    squares, n_features = weight.square(), weight.shape[-1]
    dense, sparse = _log_priors(squares, n_features)
    if_dense = (1 + n_features) / (_DENSE_SCALE + squares.sum(-1, keepdim=True))
    return if_dense.lerp(2 * _SPARSE_TAIL / (_SPARSE_SCALE + squares), (sparse - dense).sigmoid()[..., None])


def _log_priors(squares: Tensor, n_features: int) -> tuple[Tensor, Tensor]:
    """A multivariate Cauchy on the whole gate, and a Student t on each weight. Both are 0 for a blank gate."""
    dense = (squares.sum(-1) / _DENSE_SCALE).log1p() * (-(1 + n_features) / 2)
    return dense, (squares / _SPARSE_SCALE).log1p().sum(-1) * -_SPARSE_TAIL
