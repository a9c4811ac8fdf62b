"""A gradient model's contributions, in a few passes however many columns there are.

These are integrated gradients (Sundararajan, Taly and Yan 2017) of the number, or of a class's log-odds. They follow
the straight line from the background's mean inputs to the first layer to the row's. The piecewise-linear encoding
comes before those inputs, so the answer is smooth along the line and a few points measure it.
"""

import math
from copy import deepcopy
from typing import cast

import torch
from torch import Tensor

from zoo.inspection.explanations.attribution import (
    CentredAttribution,
    Shares,
    adding_up,
    by_column,
    quadrature,
    through_sigmoid,
)
from zoo.inspection.fitted import frozen_copy
from zoo.models.base import TabularModule
from zoo.models.embeddings import WIDTH
from zoo.models.ensemble import GALEnsemble
from zoo.models.inputs import Inputs, InputsModule

_FEW_POINTS, _MORE_POINTS = 2, 8
# A row gets more quadrature points if its parts miss their known sum by over this share of their absolute values.
_TOLERANCE = 0.05
_LEAST_DISTANCE = 1e-4


def has_input_layer(model: TabularModule) -> bool:
    """Whether all that the model reads passes through its `inputs`. Someone else's `forward` may go round them."""
    return isinstance(model, InputsModule) and model.forward.__module__.startswith("zoo.")


class IntegratedGradients(CentredAttribution):
    """For a model that `has_input_layer`. It works on a copy in two halves: that layer, and all that follows it."""

    def __init__(self, model: TabularModule, background: Tensor) -> None:
        super().__init__(model, background)
        self._rest = frozen_copy(model, torch.float32)
        self._layer = deepcopy(cast(Inputs, self._rest.inputs))
        vars(self._rest.inputs)["forward"] = lambda inputs: inputs  # so that the copy starts after that layer
        self._mean_row = background.mean(0, keepdim=True)
        inputs, *embeddings = self._first_half(background)
        centre = inputs.mean(0, keepdim=True)
        # Inputs that read a principal component start at the mean row, from which `_by_feature` measures them.
        of_components = self._layer.source.round() >= self._layer.n_features
        centre[:, of_components] = self._layer(self._mean_row)[:, of_components]
        self._centre = [centre, *(each.mean(-1, keepdim=True) for each in embeddings)]
        self._second_half = cast(GALEnsemble, self._rest).outputs_from if embeddings else self._rest
        self._centre_outputs = self._second_half(*self._centre)

    def _first_half(self, x: Tensor) -> list[Tensor]:
        """The input layer's values. Then, for an ensemble whose members have embeddings of their own, those."""
        embeddings = self._rest.vectors(x) if isinstance(self._rest, GALEnsemble) else None
        return [self._layer(x)] if embeddings is None else [self._layer(x), embeddings]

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
        moves = [end - start for start, end in zip(self._centre, self._first_half(x), strict=True)]
        slopes = [*map(torch.zeros_like, moves)]
        for share, weight in quadrature(n_points):
            lines = zip(self._centre, moves, strict=True)
            points = [start.add(move, alpha=share).requires_grad_() for start, move in lines]
            score = _score(self._second_half(*points), asked).sum()
            for total, slope in zip(slopes, torch.autograd.grad(score, points), strict=True):
                total.add_(slope, alpha=weight)
        of_inputs, *of_embeddings = map(Tensor.mul_, slopes, moves)
        parts = _by_feature(self._layer, of_inputs, x - self._mean_row)
        for each in of_embeddings:
            parts[:, self._layer.codes.digits.long()] += each.sum((0, 1)).unflatten(0, (-1, WIDTH)).sum(1).T
        return by_column(self.schema.encoder, parts)


def _score(outputs: Tensor, asked: Tensor) -> Tensor:
    """The number, or the log-odds of each row's `asked` class."""
    if outputs.shape[1] == 1:
        return outputs[:, 0]
    outputs, own = outputs.T, asked[None]
    return outputs.gather(0, own)[0] - outputs.scatter(0, own, -math.inf).logsumexp(0)


def _by_feature(layer: Inputs, parts: Tensor, moved: Tensor) -> Tensor:
    """The inputs' `parts` (rows, inputs), summed for the feature that each reads. `moved` is (rows, features)."""
    own, joint = layer.sum_by_value(parts).tensor_split([layer.n_features], 1)
    # A component is a weighted sum of features, and its part goes to them by how far each moved it.
    distances = moved @ layer.components.T
    per_unit = torch.where(distances.abs() > _LEAST_DISTANCE, joint / distances, 0)
    return own + moved * (per_unit @ layer.components)
