"""Where to start fitting a split: the best of many hard cuts through each leaf's rows."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from zoo.models.tree_sample import Sample

_DIRECTIONS = 12  # of each kind
_THRESHOLDS = 12
_RIDGE_PER_FEATURE = 0.25
_DISCRIMINANT_STARTS = 2
# The sd of a start's logit. A discriminant starts soft enough to turn; a blind cut was chosen for where it is.
_SOFT, _SHARP = 4.0, 16.0


def starting_stumps(sample: Sample) -> tuple[Tensor, Tensor]:
    """The best cuts along discriminants, and the best along an axis or a random direction.

    `sample` holds each leaf's centred rows, in random order. Cuts pass through the first of them.

    Returns:
        Gates (leaves, starts, dimensions + 1), and the means (2, leaves, starts, n_outputs) on their two sides.
    """
    likelihood = sample.likelihood
    # Each row's weighted target, and last its weight, so that one product sums both.
    terms = pad(likelihood.vectors(sample.y, sample.columns), (0, 1), value=1) * sample.weight.mT
    total = terms.sum(1, keepdim=True)
    covariance = sample.x.mT @ terms[..., :-1]
    fitted = _discriminants(sample, covariance, total[:, 0, :-1])
    directions = pad(torch.cat([fitted, _blind_directions(covariance)], 1)[..., :-1], (0, 1))
    positions = directions @ sample.x.mT
    spread = (positions.square() @ sample.weight.mT / total[..., -1:]).sqrt().clamp_min(1e-6)
    positions /= spread

    thresholds = positions[..., :_THRESHOLDS]
    right = (positions[:, :, None] >= thresholds[..., None]).to(terms).flatten(1, 2) @ terms
    sides = torch.stack([total - right, right]).unflatten(2, thresholds.shape[1:])
    purity, threshold = likelihood.purity(sides[..., :-1], sides[..., -1:]).sum(0).max(-1)

    n_fitted = fitted.shape[1]
    best_fitted = purity[:, :n_fitted].topk(min(n_fitted, _DISCRIMINANT_STARTS)).indices
    best = torch.cat([best_fitted, n_fitted + purity[:, n_fitted:].argmax(1, keepdim=True)], 1)
    leaf = torch.arange(len(best))[:, None]
    threshold = threshold[leaf, best]
    gates = (directions / spread)[leaf, best]
    gates[..., -1] = -thresholds[leaf, best, threshold]
    gates[:, :-1] *= _SOFT
    gates[:, -1] *= _SHARP
    sides = sides[:, leaf, best, threshold]
    return gates, likelihood.average(sides[..., :-1], sides[..., -1:])


def _discriminants(sample: Sample, covariance: Tensor, class_mass: Tensor) -> Tensor:
    """Ridge regressions on the target: on each large class against the rest, and on random halves of the classes."""
    ridge = torch.full_like(sample.x[:, :1], _RIDGE_PER_FEATURE * (1 + sample.n_features))
    by_class = torch.cholesky_solve(covariance, sample.hessian_root(sample.weight, ridge)[:, 0]).mT
    n_leaves, n_outputs = class_mass.shape
    if n_outputs <= 2:
        return by_class[:, :1]
    largest = one_hot(class_mass.topk(min(n_outputs, _DIRECTIONS)).indices, n_outputs)
    halves = torch.randint(2, (n_leaves, _DIRECTIONS, n_outputs), device=largest.device)
    return torch.cat([largest, halves], 1).to(by_class) @ by_class


def _blind_directions(covariance: Tensor) -> Tensor:
    """Axes and random directions, which find what no discriminant sees: a corner of a checkerboard."""
    n_leaves, width, _ = covariance.shape
    axes = covariance[:, :-1].square().sum(-1).topk(min(width - 1, _DIRECTIONS)).indices
    random = torch.randn_like(covariance[:, :, 0].expand(_DIRECTIONS, n_leaves, width)).transpose(0, 1)
    return torch.cat([one_hot(axes, width).to(covariance), random], 1)
