"""A gradient model's contributions, in a few passes however many columns there are.

These are integrated gradients (Sundararajan, Taly and Yan 2017) of the number, or of a class's log-odds. They follow
the straight line from the background's mean inputs to the first layer to the row's. The piecewise-linear encoding
comes before those inputs, so the answer is smooth along the line and a few points measure it.
"""

import math
from copy import deepcopy
from typing import Any, cast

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
# What a row's parts may miss of their sum, as a share of their sizes, before it takes more points.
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
        self._centre = self._layer(background).mean(0, keepdim=True)
        # Inputs that read a principal component start at the mean row, from which `_by_feature` measures them.
        of_components = self._layer.source.round() >= self._layer.n_features
        self._centre[:, of_components] = self._layer(self._mean_row)[:, of_components]
        vectors = self._vectors(background)
        self._mean_vectors = None if vectors is None else vectors.mean(-1, keepdim=True)
        self._centre_outputs = self._outputs(self._centre, self._mean_vectors)

    def _vectors(self, x: Tensor) -> Tensor | None:
        """The ensemble's members have embeddings of their own, beside the inputs that they share."""
        return self._rest.vectors(x) if isinstance(self._rest, GALEnsemble) else None

    def _outputs(self, inputs: Tensor, vectors: Tensor | None) -> Tensor:
        rest: Any = self._rest
        return cast(Tensor, rest(inputs) if vectors is None else rest.outputs_from(inputs, vectors))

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
        ends = [(self._centre, self._layer(x)), (self._mean_vectors, self._vectors(x))]
        lines = [(start, end - start) for start, end in ends if start is not None and end is not None]
        slopes = [torch.zeros_like(change) for _, change in lines]
        for share, weight in quadrature(n_points):
            inputs, *vectors = points = [
                start.add(change, alpha=share).requires_grad_() for start, change in lines
            ]
            score = _score(self._outputs(inputs, next(iter(vectors), None)), asked).sum()
            for total, slope in zip(slopes, torch.autograd.grad(score, points), strict=True):
                total.add_(slope, alpha=weight)
        of_inputs, *of_vectors = (
            total.mul_(change) for total, (_, change) in zip(slopes, lines, strict=True)
        )
        parts = _by_feature(self._layer, of_inputs, x - self._mean_row)
        for each in of_vectors:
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
