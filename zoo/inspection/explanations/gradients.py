"""A gradient model's contributions, in a few passes however many columns there are.

These are integrated gradients (Sundararajan, Taly and Yan 2017) of the number, or of a class's log-odds. They follow
the straight line from the background's mean inputs to the first layer to the row's. The piecewise-linear encoding
comes before those inputs, so the answer is smooth along the line and a few points measure it.
"""

import math
from copy import deepcopy

import torch
from torch import Tensor, nn

from zoo.inspection.explanations.attribution import (
    CentredAttribution,
    Shares,
    adding_up,
    by_column,
    quadrature,
    through_sigmoid,
)
from zoo.models.base import TabularModule
from zoo.models.bins import Bins
from zoo.models.ensemble.inputs import Inputs
from zoo.models.relevance import ScaledInputs

_FEW_POINTS, _MORE_POINTS = 2, 8
# What a row's parts may miss of their sum, as a share of their sizes, before it takes more points.
_TOLERANCE = 0.05
_LEAST_DISTANCE = 1e-4


def input_layer(model: TabularModule) -> str | None:
    """The name of the part that adds the ramps. Someone else's `forward` may read the features past it."""
    if not model.forward.__module__.startswith("zoo."):
        return None
    layers = (name for name, each in model.named_children() if isinstance(each, ScaledInputs | Bins | Inputs))
    return next(layers, None)


class IntegratedGradients(CentredAttribution):
    """For a model with an `input_layer`. It works on a copy in two halves: that layer, and all that follows it."""

    def __init__(self, model: TabularModule, background: Tensor) -> None:
        super().__init__(model, background)
        self._rest = deepcopy(model, {id(model.schema): model.schema}).to("cpu", torch.float32)
        self._rest.eval().requires_grad_(False)
        self._layer = self._rest.get_submodule(input_layer(model) or "")
        self._inputs_of, self._layer.forward = self._layer.forward, lambda inputs, *_: inputs
        self._rows_last = isinstance(self._layer, Inputs)
        self._mean_row = background.mean(0, keepdim=True)
        self._centre = self._inputs_of(background).mean(int(self._rows_last), keepdim=True)
        if isinstance(self._layer, Inputs):  # `_by_feature` measures a contrast from the mean row
            of_contrasts = self._layer.source >= self._layer.n_features
            self._centre[of_contrasts] = self._inputs_of(self._mean_row)[of_contrasts]
        self._centre_outputs = self._rest(self._centre)

    def _shares(self, x: Tensor, outputs: Tensor, asked: Tensor) -> Shares:
        scores, size = _score(outputs.float(), asked), self._rest.block_rows
        parts = map(self._parts, x.split(size), scores.split(size), asked.split(size))
        return Shares(scores, torch.cat([*parts]))

    def _converted(self, own: Shares, theirs: Shares) -> Tensor:
        return through_sigmoid(own, theirs) if self.schema.target.classes else super()._converted(own, theirs)

    def _parts(self, x: Tensor, scores: Tensor, asked: Tensor) -> Tensor:
        total = scores - _score(self._centre_outputs.expand(len(x), -1), asked)
        parts = self._integrate(x, asked, _FEW_POINTS)
        rough = (total - parts.sum(1)).abs() > _TOLERANCE * parts.abs().sum(1)
        if rough.any():
            parts[rough] = self._integrate(x[rough], asked[rough], _MORE_POINTS)
        return adding_up(parts, total, parts != 0)

    @torch.enable_grad()
    def _integrate(self, x: Tensor, asked: Tensor, n_points: int) -> Tensor:
        change = self._inputs_of(x) - self._centre
        slopes = torch.zeros_like(change)
        for share, weight in quadrature(n_points):
            inputs = self._centre.add(change, alpha=share).requires_grad_()
            score = _score(self._rest(inputs), asked).sum()
            slopes.add_(torch.autograd.grad(score, inputs)[0], alpha=weight)
        parts = slopes.mul_(change)
        by_feature = _by_feature(self._layer, parts if self._rows_last else parts.T, (x - self._mean_row).T)
        return by_column(self.schema.encoder, by_feature.T)


def _score(outputs: Tensor, asked: Tensor) -> Tensor:
    """The number, or the log-odds of each row's `asked` class."""
    if outputs.shape[1] == 1:
        return outputs[:, 0]
    outputs, own = outputs.T, asked[None]
    return outputs.gather(0, own)[0] - outputs.scatter(0, own, -math.inf).logsumexp(0)


def _by_feature(layer: nn.Module, parts: Tensor, moved: Tensor) -> Tensor:
    """The inputs' `parts` (inputs, rows), summed for the feature that each reads. `moved` is (features, rows)."""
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
