"""The principal components of a layer's inputs, under a block-diagonal approximation of their covariance.

Inputs of different blocks count as uncorrelated, so that the cost follows their number and not its cube.
"""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

_MOST_IN_A_BLOCK = 128  # keeps each eigendecomposition cheap
_ROUNDING = 1e-6  # the relative error of a float32 sum


class Spectrum(NamedTuple):
    """Neighbouring inputs form a block. The last block is padded with inputs that are always zero.

    Attributes:
        mean: (blocks, 1, size)
        variances: Along each axis, (blocks, size).
        axes: As columns, (blocks, size, size).
    """

    mean: Tensor
    variances: Tensor
    axes: Tensor

    @classmethod
    def of(cls, inputs: Tensor, weights: Tensor) -> Self:
        """For `inputs` (rows, inputs), whose rows count by their `weights` (rows,)."""
        shares = weights / weights.sum().clamp_min(torch.finfo(weights.dtype).tiny)
        width = inputs.shape[1]
        count = math.ceil(width / _MOST_IN_A_BLOCK)
        blocks = inputs.new_zeros(count, math.ceil(width / count), len(inputs))
        blocks.flatten(0, 1)[:width] = inputs.T
        mean = blocks @ shares[:, None]
        blocks.sub_(mean).mul_(shares.sqrt())
        variances, axes = torch.linalg.eigh((blocks @ blocks.mT).cpu().double().nan_to_num())
        return cls(mean.mT, variances.clamp_min(0).to(inputs), axes.to(inputs))

    def inverse(self, damping: float | Tensor, centred: bool = True) -> Tensor:
        """The inverse (blocks, size, size) of the damped covariance or, if not `centred`, of the second moments."""
        if not centred:  # else rounding could swamp what is left along a large mean
            damping = damping + _ROUNDING * self.mean @ self.mean.mT
        inverse = self.axes / (self.variances[:, None] + damping) @ self.axes.mT
        if centred:
            return inverse
        along = self.mean @ inverse
        return inverse - along.mT @ along / (1 + along @ self.mean.mT)


def times_blocks(weights: Tensor, blocks: Tensor) -> Tensor:
    """`weights` (..., inputs) times the matrix that has `blocks` (count, size, size) along its diagonal."""
    count, size, width = *blocks.shape[:2], weights.shape[-1]
    if count == 1:
        return weights @ blocks[0]
    parts = pad(weights, (0, count * size - width)).view(-1, count, size).transpose(0, 1)
    return (parts @ blocks).transpose(0, 1).reshape(*weights.shape[:-1], count * size)[..., :width]
