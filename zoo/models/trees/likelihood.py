"""A task's likelihood as the search for splits sees it: in closed form, as a function of one number a row.

A leaf's *means* (n_outputs,) are its class probabilities, or its value. A row's *answer* is the mean that its
loss depends on, which mixes linearly over the leaves. `columns` (rows, n_outputs) marks that mean with a 1.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

_PSEUDO_ROWS = 0.2
_LEAST_PROBABILITY = 1e-8
_LEAST_VARIANCE = 1e-6


class Likelihood(ABC):
    noise = 1.0
    """How much of the task's loss is one nat."""

    @abstractmethod
    def columns(self, y: Tensor) -> Tensor: ...

    @abstractmethod
    def log(self, answers: Tensor, y: Tensor) -> Tensor: ...

    @abstractmethod
    def slope(self, answers: Tensor, y: Tensor) -> Tensor:
        """The derivative of `log`."""

    @abstractmethod
    def curvature(self, answers: Tensor) -> Tensor | float:
        """Minus the second derivative of `log`."""

    @abstractmethod
    def vectors(self, y: Tensor, columns: Tensor) -> Tensor:
        """Targets (..., rows, n_outputs) whose average is the best mean."""

    @abstractmethod
    def average(self, sums: Tensor, mass: Tensor) -> Tensor:
        """A leaf's means, from the weighted sum (..., n_outputs) of its `vectors` and their weight (..., 1)."""

    @abstractmethod
    def improve(self, means: Tensor, pull: Tensor, mass: Tensor) -> Tensor:
        """One EM step for a leaf. `pull` is the gradient of the log-likelihood, and `mass` the arriving weight."""

    @abstractmethod
    def misfit(self, observed: Tensor, expected: Tensor, mass: Tensor) -> Tensor:
        """The nats to be won on rows whose `vectors` sum to `observed`, and whose predictions to `expected`."""

    @abstractmethod
    def leaf_values(self, means: Tensor) -> Tensor:
        """The parameters of leaves with these means."""


class Categorical(Likelihood):
    def __init__(self, n_classes: int) -> None:
        self.n_classes = n_classes

    def columns(self, y: Tensor) -> Tensor:
        return one_hot(y, self.n_classes)

    def log(self, answers: Tensor, y: Tensor) -> Tensor:
        return answers.clamp_min(_LEAST_PROBABILITY).log()

    def slope(self, answers: Tensor, y: Tensor) -> Tensor:
        return answers.clamp_min(_LEAST_PROBABILITY).reciprocal()

    def curvature(self, answers: Tensor) -> Tensor:
        return self.slope(answers, answers).square()

    def vectors(self, y: Tensor, columns: Tensor) -> Tensor:
        return columns

    def average(self, sums: Tensor, mass: Tensor) -> Tensor:
        return normalize(sums.clamp_min(0) + _PSEUDO_ROWS / self.n_classes, p=1, dim=-1)

    def improve(self, means: Tensor, pull: Tensor, mass: Tensor) -> Tensor:
        return self.average(means * pull, mass)

    def misfit(self, observed: Tensor, expected: Tensor, mass: Tensor) -> Tensor:
        return (observed * (self.average(observed, mass) / self.average(expected, mass)).log()).sum(-1)

    def leaf_values(self, means: Tensor) -> Tensor:
        logits = means.clamp_min(_LEAST_PROBABILITY).log()
        return logits - logits.mean(-1, keepdim=True)


class Gaussian(Likelihood):
    """Of the variance that the tree's residuals have now."""

    def __init__(self, variance: float) -> None:
        self.noise = max(variance, _LEAST_VARIANCE)

    def columns(self, y: Tensor) -> Tensor:
        return torch.ones_like(y)[..., None]

    def log(self, answers: Tensor, y: Tensor) -> Tensor:
        return (answers - y).square() / (-2 * self.noise)

    def slope(self, answers: Tensor, y: Tensor) -> Tensor:
        return (y - answers) / self.noise

    def curvature(self, answers: Tensor) -> float:
        return 1 / self.noise

    def vectors(self, y: Tensor, columns: Tensor) -> Tensor:
        return y.mT

    def average(self, sums: Tensor, mass: Tensor) -> Tensor:
        return sums / mass.clamp_min(_PSEUDO_ROWS)

    def improve(self, means: Tensor, pull: Tensor, mass: Tensor) -> Tensor:
        return means + self.average(pull * self.noise, mass)

    def misfit(self, observed: Tensor, expected: Tensor, mass: Tensor) -> Tensor:
        excess = observed - expected
        return (excess * self.average(excess, mass)).sum(-1) / (2 * self.noise)

    def leaf_values(self, means: Tensor) -> Tensor:
        return means
