"""Where to start fitting a split: the best of many hard cuts through each leaf's rows."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from zoo.models.trees.frozen import Sample

_DIRECTIONS = 12  # of each kind
_CUTS = 512  # for each leaf, shared between its directions
_RIDGE_PER_FEATURE = 0.25
_DISCRIMINANT_STARTS = 2
# The sd of a start's logit. A discriminant starts soft enough to turn; a blind cut was chosen for where it is.
_SOFT, _SHARP = 4.0, 16.0


def starting_stumps(sample: Sample, predictions: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
    """The best cuts along discriminants, and the best along an axis or a random direction.

    Args:
        sample: Each leaf's centred rows, weighted by arrival, in random order. Cuts pass through the first.
        predictions: The whole tree's means on those rows, (leaves, rows, n_outputs).
        means: The leaves' own, (leaves, 1, n_outputs).

    Returns:
        Gates (leaves, starts, dimensions + 1), and the means (2, leaves, starts, n_outputs) on their two sides.
    """
    likelihood = sample.likelihood
    targets, sizes = likelihood.vectors(sample.y, sample.columns), [means.shape[-1]] * 2 + [1]
    # Side by side, so that one product sums what is observed, what is expected, and the weight.
    terms = pad(torch.cat([targets, predictions], -1), (0, 1), value=1) * sample.weight.mT
    total = terms.sum(1, keepdim=True)
    covariance = sample.x.mT @ ((targets - predictions) * sample.weight.mT)
    fitted = _discriminants(sample, covariance, total[:, 0].split(sizes, -1)[0])
    directions = pad(torch.cat([fitted, _blind_directions(covariance)], 1)[..., :-1], (0, 1))
    positions = directions @ sample.x.mT
    spread = (positions.square() @ sample.weight.mT / total[..., -1:]).sqrt().clamp_min(1e-6)
    positions /= spread

    thresholds = positions[..., : _CUTS // directions.shape[1]]
    right = (positions[:, :, None] >= thresholds[..., None]).to(terms).flatten(1, 2) @ terms
    sides = torch.stack([total - right, right]).unflatten(2, thresholds.shape[1:])
    misfit, threshold = likelihood.misfit(*sides.split(sizes, -1)).sum(0).max(-1)

    n_fitted = fitted.shape[1]
    best_fitted = misfit[:, :n_fitted].topk(min(n_fitted, _DISCRIMINANT_STARTS)).indices
    best = torch.cat([best_fitted, n_fitted + misfit[:, n_fitted:].argmax(1, keepdim=True)], 1)
    leaf = torch.arange(len(best))[:, None]
    threshold = threshold[leaf, best]
    gates = (directions / spread)[leaf, best]
    gates[..., -1] = -thresholds[leaf, best, threshold]
    gates[:, :-1] *= _SOFT
    gates[:, -1] *= _SHARP
    observed, expected, mass = sides[:, leaf, best, threshold].split(sizes, -1)
    return gates, likelihood.average(means * mass + observed - expected, mass)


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
