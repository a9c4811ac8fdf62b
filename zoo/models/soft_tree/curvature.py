"""The inverse Hessians of many gates at once, at a cost in proportion to the features.

    H = Σ_i h_i x_i x_iᵀ + the prior's precision

Each gate weighs the rows by its own h. Its bias is eliminated exactly, which centres the rows on their h-weighted
mean. What is left of H counts as diagonal in coordinates that all gates share: a row's positions along the table's
principal axes and, where those do not span it, the remainder of each feature.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from zoo.models.numerics.blocks import SMALL_SAMPLE, evenly_spaced

_AXES = 64  # the strongest axes hold most of the correlation
_ROUNDING = 1e-5  # of a sum of squares: what the centring may leave of it by mistake


def principal_axes(x: Tensor, most: int) -> Tensor:
    """The directions (features, axes) along which the rows `x` are largest, the least of them first.

    They are exact for at most `most` features, and else come from two steps of subspace iteration.
    """
    rows = evenly_spaced(x, SMALL_SAMPLE).cpu().contiguous()
    basis = torch.eye(min(most, x.shape[1]), dtype=rows.dtype)
    if x.shape[1] > most:
        basis = torch.randn(x.shape[1], most, dtype=rows.dtype, generator=torch.Generator().manual_seed(0))
        for _ in range(2):
            basis = torch.linalg.qr(rows.T @ (rows @ basis)).Q
        rows = rows @ basis
    turn: Tensor = torch.linalg.eigh((rows.T @ rows / len(rows)).double()).eigenvectors
    return (basis @ turn.to(basis)).to(x.device)


class Coordinates:
    """The shared coordinates of rows `x` (rows, features). Turning there and back changes nothing.

    Attributes:
        shares: How much of a dimension each coordinate stands for. Remainders overlap, and have less than one.
    """

    def __init__(self, x: Tensor) -> None:
        self._axes = principal_axes(x - x.mean(0), _AXES)
        self._squares = self._axes.square()
        self._n_axes = n_axes = self._axes.shape[1]
        self._left = (1 - self._squares.sum(1)).clamp_min(_ROUNDING) if n_axes < x.shape[1] else None
        self.shares = x.new_ones(n_axes) if self._left is None else pad(self._left, (n_axes, 0), value=1)

    def turn(self, x: Tensor) -> Tensor:
        """(..., features) to (..., coordinates)"""
        along = x @ self._axes
        return along if self._left is None else torch.cat([along, x - along @ self._axes.T], -1)

    def turn_back(self, turned: Tensor) -> Tensor:
        if self._left is None:
            return turned @ self._axes.T
        along, rest = turned[..., : self._n_axes], turned[..., self._n_axes :]
        return rest + (along - rest @ self._axes) @ self._axes.T

    def diagonal(self, of_features: Tensor) -> Tensor:
        """The diagonal, in these coordinates, of a matrix that is diagonal in the features."""
        along = of_features @ self._squares
        return along if self._left is None else torch.cat([along, of_features * self._left], -1)


class InverseHessians:
    """H⁻¹ for each of n gates, whose last weight is the bias.

    Args:
        x: (..., rows, features + 1), ending in a 1.
        squares: The squared `coordinates` of those rows, (..., rows, coordinates).
        curvature: h, (..., n, rows).
        precision: The prior's, (..., n, features + 1).
    """

    def __init__(
        self, coordinates: Coordinates, x: Tensor, squares: Tensor, curvature: Tensor, precision: Tensor
    ) -> None:
        self._coordinates, self._x, self._squares = coordinates, x, squares
        sums = curvature @ x
        self._total = sums[..., -1:] + precision[..., -1:]
        self._centre = sums[..., :-1] / self._total
        self._turned_centre = coordinates.turn(self._centre)
        diagonal = coordinates.diagonal(precision[..., :-1]).add(curvature @ squares, alpha=1 + _ROUNDING)
        self._inverse = coordinates.shares / diagonal.addcmul_(
            self._turned_centre.square(), self._total, value=-1
        )

    def times(self, pull: Tensor) -> Tensor:
        """H⁻¹ `pull`, (..., n, features + 1)."""
        of_weights, of_bias = pull[..., :-1], pull[..., -1:]
        turned = self._coordinates.turn(of_weights.addcmul(self._centre, of_bias, value=-1))
        return self._with_bias(turned, of_bias / self._total)

    def variances(self) -> Tensor:
        """x_iᵀ H⁻¹ x_i, (..., n, rows)."""
        centre = self._turned_centre
        constant = 1 / self._total - (centre.square() * self._inverse).sum(-1, keepdim=True)
        linear = self._with_bias(-2 * centre, constant)
        return (self._inverse @ self._squares.mT).add_(linear @ self._x.mT).clamp_min_(0)

    def _with_bias(self, turned: Tensor, at_centre: Tensor) -> Tensor:
        """The gates with the weights H⁻¹ `turned`, and these logits `at_centre`."""
        weights = self._coordinates.turn_back(turned * self._inverse)
        return torch.cat([weights, at_centre - (weights * self._centre).sum(-1, keepdim=True)], -1)
