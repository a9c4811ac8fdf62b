"""What all ways of computing contributions share.

As in SHAP, a row's contributions add up to its answer less the mean answer over some *background* rows. An *answer*
is a class's probability, or the standardised number that is predicted. Comparing each row with each background row
would take as many passes as there are pairs. So each row, and each background row, is compared with one centre, and
a pair's difference is that of their two results. This is exact for a model that adds up its columns' effects.
"""

import math
from abc import ABC, abstractmethod
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from zoo.datamodules import Encoder
from zoo.models.base import TabularModule, schema_of
from zoo.models.numerics.blocks import CACHE, block_size

# Over all classes the background is explained at most 3 times, but each class gets at least 16 of its rows.
_BACKGROUND_PASSES, _FEWEST_ROWS = 3, 16
_SIGMOID_POINTS = 2  # of the quadrature in `through_sigmoid`, whose second term makes up for its error
_LEAST_SQUARES, _LEAST_SIZE = 1e-3, 1e-30  # keep divisions away from zero


class Shares(NamedTuple):
    """Each row's score (..., rows), and its `parts` (..., rows, columns), which sum to the score minus a constant."""

    scores: Tensor
    parts: Tensor


class Attribution(ABC):
    """A model's contributions against the encoded `background` rows.

    Attributes:
        baselines: The background's mean answer, for each output.
    """

    def __init__(self, model: TabularModule, background: Tensor) -> None:
        self.model, self.background, self.schema = model, background, schema_of(model)
        self.background_outputs = model.outputs_for(background)
        self.baselines = self.answers(self.background_outputs).mean(0)

    def answers(self, outputs: Tensor) -> Tensor:
        """(rows, outputs), in float64. A number is held at the target's floor, as its prediction is."""
        target = self.schema.target
        return outputs.double().exp() if target.classes else target.choose(outputs.double())[:, None]

    def contributions(self, x: Tensor, outputs: Tensor, asked: Tensor) -> Tensor:
        """The columns' contributions (rows, columns) for encoded rows. `asked` is the output to explain in each."""
        differs = x.ne(self.background[0]) | self.background.ne(self.background[0]).any(0)
        total = self.answers(outputs).gather(1, asked[:, None])[:, 0] - self.baselines[asked]
        parts = self._estimate(x, outputs, asked)
        return adding_up(parts, total, by_column(self.schema.encoder, differs.float()) > 0)

    @abstractmethod
    def _estimate(self, x: Tensor, outputs: Tensor, asked: Tensor) -> Tensor:
        """The `contributions` in float64, up to rounding."""


class CentredAttribution(Attribution):
    """Attributes a *score*, such as the log-odds, against one centre, and then converts that to the answer's scale."""

    def __init__(self, model: TabularModule, background: Tensor) -> None:
        super().__init__(model, background)
        self._of_background: dict[int, Shares] = {}

    @abstractmethod
    def _shares(self, x: Tensor, outputs: Tensor, asked: Tensor) -> Shares:
        """The score of each row's `asked` output, and the columns' parts of it."""

    def _converted(self, own: Shares, theirs: Shares) -> Tensor:
        """The rows' contributions, from their shares and the background's. Here the score is the answer itself.

        Where the target's floor lifts a prediction, a pair's parts all shrink by as much as their sum does.
        """
        target = self.schema.target
        held, their_held = (
            each.scores if target.classes else target.choose(each.scores[:, None]) for each in (own, theirs)
        )
        gaps = own.scores[:, None] - theirs.scores
        shrinking = torch.where(gaps != 0, (held[:, None] - their_held) / gaps, (held == own.scores)[:, None])
        return _mean_differences(shrinking, own.parts, theirs.parts)

    def _estimate(self, x: Tensor, outputs: Tensor, asked: Tensor) -> Tensor:
        scores, parts = self._shares(x, outputs, asked)
        for output in asked.unique().tolist():
            if output not in self._of_background:
                self._of_background[output] = self._background_shares(output)
            for rows in (asked == output).nonzero()[:, 0].split(block_size(len(self.background), CACHE)):
                parts[rows] = self._converted(Shares(scores[rows], parts[rows]), self._of_background[output])
        return parts.double()

    def _background_shares(self, output: int) -> Shares:
        """Each class takes a pass of its own. With many, each uses a sample that is stratified by its probability."""
        n_rows = len(self.background)
        count = min(n_rows, max(_FEWEST_ROWS, n_rows * _BACKGROUND_PASSES // self.model.n_outputs))
        middles = (2 * torch.arange(count) + 1) * n_rows // (2 * count)  # of `count` equal strata
        rows = self.background_outputs[:, output].argsort()[middles]
        asked = torch.full((count,), output)
        return self._shares(self.background[rows], self.background_outputs[rows], asked)


def through_sigmoid(own: Shares, theirs: Shares) -> Tensor:
    """Approximate Shapley values (..., rows, columns) of sigmoid(score), averaged over the background rows.

    For a pair of rows, a column that moves the score by d gets slope * d + bend * d². The slope is the sigmoid's mean
    slope at a column's turn, taking the columns that came before it as a normal sum (MacKay 1992). The bend then
    makes the values add up. Both terms are matrix products, so no tensor has a cell for each pair and column.
    """
    start, end = theirs.scores[..., None, :], own.scores[..., None]
    total, squares = end - start, torch.cdist(own.parts, theirs.parts).square_()
    slope = torch.zeros_like(total)
    for share, weight in quadrature(_SIGMOID_POINTS):
        # Each other column has come with the chance `share`, and a column's own step is a uniform spread.
        sharpness = squares.mul(math.pi / 8 * (share * (1 - share) + 1 / 12)).add_(1).rsqrt_()
        chances = start.add(total, alpha=share).mul_(sharpness).sigmoid_()
        slope.addcmul_(sharpness.mul_(chances), 1 - chances, value=weight)
    bend = (end.sigmoid() - start.sigmoid()).sub_(slope * total).div_(squares.add_(_LEAST_SQUARES))
    mean_products = bend @ theirs.parts / start.shape[-1]
    bent = _mean_differences(bend, own.parts.square(), -theirs.parts.square()) - 2 * own.parts * mean_products
    return _mean_differences(slope, own.parts, theirs.parts) + bent


def _mean_differences(factors: Tensor, own: Tensor, theirs: Tensor) -> Tensor:
    """For each row i, the mean over the background rows j of factors[i, j] * (own[i] - theirs[j])."""
    return own * factors.mean(-1, keepdim=True) - factors @ theirs / factors.shape[-1]


def adding_up(parts: Tensor, total: Tensor, differs: Tensor) -> Tensor:
    """Makes `parts` (rows, columns) sum to `total`. A column gets none unless it `differs` from the background.

    The residual is spread in proportion to the parts' absolute values, or evenly if they are all 0.
    """
    parts = parts * differs
    sizes = torch.where(parts.any(1, keepdim=True), parts.abs(), differs)
    return parts + sizes * ((total - parts.sum(1)) / sizes.sum(1).clamp_min(_LEAST_SIZE))[:, None]


def by_column(encoder: Encoder, parts: Tensor) -> Tensor:
    """Sums (..., features) over each column's features."""
    sums = parts.new_zeros(*parts.shape[:-1], len(encoder.columns))
    return sums.index_add_(-1, encoder.owners, parts)


@cache
def quadrature(n_points: int) -> list[tuple[float, float]]:
    """The points and weights of Gauss-Legendre quadrature, for a mean over the interval from 0 to 1."""
    points, weights = np.polynomial.legendre.leggauss(n_points)
    return [*zip(((points + 1) / 2).tolist(), (weights / 2).tolist(), strict=True)]
