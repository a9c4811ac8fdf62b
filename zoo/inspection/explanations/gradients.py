"""A gradient model's answer for a row, less that for a typical row, shared out among the columns in a few passes.

These are integrated gradients (Sundararajan, Taly and Yan 2017), along the straight line between the two rows' inputs
to the first layer. The ramps lie behind by then, so the answer is smooth along the line and a few points measure it.
For a class, the log-odds are shared out that way, and then turned into parts of the probability.
"""

import math
from copy import deepcopy
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from zoo.models.base import TabularModule, schema_of
from zoo.models.bins import Bins
from zoo.models.ensemble.inputs import Inputs
from zoo.models.relevance import ScaledInputs

_FEW_POINTS, _MORE_POINTS = 2, 8
_TOLERANCE = (
    0.05  # what a row's parts may miss of their sum, as a share of their sizes, before it takes more points
)
_ODDS_POINTS = 4
_LEAST_DISTANCE, _LEAST_SIZE = 1e-4, 1e-30


def input_layer(model: TabularModule) -> str | None:
    """The name of the part that adds the ramps. Someone else's `forward` may read the features past it."""
    if not model.forward.__module__.startswith("zoo."):
        return None
    layers = (name for name, each in model.named_children() if isinstance(each, ScaledInputs | Bins | Inputs))
    return next(layers, None)


def integrated_gradients(
    model: TabularModule, x: Tensor, typical: Tensor, outputs: Tensor, asked: Tensor
) -> Tensor:
    """(rows, columns), for the mean of the `asked` one of each row's `outputs`. The model needs an `input_layer`."""
    line, size = _Line(model, typical), model.block_rows
    return torch.cat(
        [*map(line.contributions, x.split(size), outputs.float().split(size), asked.split(size))]
    )


class _Line:
    """A copy of the model in two halves: up to the first layer's inputs, and from there on."""

    def __init__(self, model: TabularModule, typical: Tensor) -> None:
        self.model = deepcopy(model, {id(model.schema): model.schema}).to("cpu", torch.float32)
        self.model.eval().requires_grad_(False)
        self.layer = self.model.get_submodule(input_layer(model) or "")
        self.typical, self.usual = typical, self.model(typical)
        self.inputs_of, self.start = self.layer.forward, self.layer(typical)
        self.layer.forward = lambda inputs, *_: inputs
        self.rows_last = isinstance(self.layer, Inputs)
        self.encoder = schema_of(model).encoder
        self.owners = self.encoder.owners

    def contributions(self, x: Tensor, outputs: Tensor, asked: Tensor) -> Tensor:
        first, last = _score(self.usual.expand(len(x), -1), asked), _score(outputs, asked)
        change, moved = self.inputs_of(x) - self.start, (x - self.typical).T
        parts = self._integrate(change, moved, asked, _FEW_POINTS)
        rough = (last - first - parts.sum(0)).abs() > _TOLERANCE * parts.abs().sum(0)
        if rough.any():
            own = change[:, rough] if self.rows_last else change[rough]
            parts[:, rough] = self._integrate(own, moved[:, rough], asked[rough], _MORE_POINTS)
        differs = self._by_column(moved.abs()) > 0
        parts = _adding_up(parts, last - first, differs)
        if self.model.n_outputs > 1:
            parts, first, last = _of_probability(parts, first), first.sigmoid(), last.sigmoid()
        return _adding_up(parts.double(), last.double() - first.double(), differs).T

    @torch.enable_grad()
    def _integrate(self, change: Tensor, moved: Tensor, asked: Tensor, n_points: int) -> Tensor:
        """(columns, rows), from the `change` in the inputs and how far the features `moved`, (features, rows)."""
        slopes = torch.zeros_like(change)
        for share, weight in quadrature(n_points):
            inputs = self.start.add(change, alpha=share).requires_grad_()
            slopes.add_(torch.autograd.grad(_score(self.model(inputs), asked).sum(), inputs)[0], alpha=weight)
        parts = slopes.mul_(change)
        return self._by_column(_by_feature(self.layer, parts if self.rows_last else parts.T, moved))

    def _by_column(self, parts: Tensor) -> Tensor:
        return parts.new_zeros(len(self.encoder.columns), parts.shape[1]).index_add_(0, self.owners, parts)


@cache
def quadrature(n_points: int) -> list[tuple[float, float]]:
    """Gauss and Legendre's points and weights for a mean from 0 to 1."""
    points, weights = np.polynomial.legendre.leggauss(n_points)
    return [*zip(((points + 1) / 2).tolist(), (weights / 2).tolist(), strict=True)]


def _score(outputs: Tensor, asked: Tensor) -> Tensor:
    """The number, or the log-odds of each row's `asked` class."""
    if outputs.shape[1] == 1:
        return outputs[:, 0]
    outputs, own = outputs.T, asked[None]
    return outputs.gather(0, own)[0] - outputs.scatter(0, own, -math.inf).logsumexp(0)


def _by_feature(layer: nn.Module, parts: Tensor, moved: Tensor) -> Tensor:
    """The inputs' `parts` (inputs, rows), summed for the feature that each reads."""
    if isinstance(layer, Bins):
        return layer.by_feature(parts.contiguous())
    assert isinstance(layer, ScaledInputs | Inputs)
    contrasts = layer.contrasts if isinstance(layer, Inputs) else moved.new_zeros(0, len(moved))
    sums = parts.new_zeros(len(moved) + len(contrasts), parts.shape[1])
    own, joint = sums.index_add_(0, layer.source.round().long(), parts.contiguous()).tensor_split(
        [len(moved)]
    )
    # A contrast is a weighted sum of features, and its part goes to them by how far each moved it.
    distances = contrasts @ moved
    return own + moved * (contrasts.T @ torch.where(distances.abs() > _LEAST_DISTANCE, joint / distances, 0))


def _of_probability(parts: Tensor, start: Tensor) -> Tensor:
    """Shapley's shares of sigmoid(start + the sum of `parts`), for parts (columns, rows) of the log-odds.

    A column's is what it adds when each other column has come before it with one chance, averaged over that chance.
    The others' sum is taken as normal, and the mean of its sigmoid is MacKay's (1992) approximation.
    """
    others, spread = parts.sum(0) - parts, (parts.square().sum(0) - parts.square()).clamp_min(0)
    shares = torch.zeros_like(parts)
    for chance, weight in quadrature(_ODDS_POINTS):
        before, sharpness = (
            start + chance * others,
            (1 + math.pi / 8 * chance * (1 - chance) * spread).rsqrt(),
        )
        shares += weight * (((before + parts) * sharpness).sigmoid() - (before * sharpness).sigmoid())
    return shares * (parts != 0)


def _adding_up(parts: Tensor, total: Tensor, differs: Tensor) -> Tensor:
    """Shares out what `parts` miss of `total` by their sizes, or evenly among the columns that differ if all are 0."""
    parts = parts * differs
    sizes = torch.where(parts.any(0), parts.abs(), differs)
    return parts + sizes / sizes.sum(0).clamp_min(_LEAST_SIZE) * (total - parts.sum(0))
