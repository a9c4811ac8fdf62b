"""Classification or regression: the one place that knows the likelihood.

A model's last layer gives unconstrained *scores*. The `link` turns them into *outputs* (rows, n_outputs), which are
log-probabilities of the classes, or one standardised number. Their *means* are the class probabilities, or the same
number. A row's loss depends on only one of these, that of its *true class*; in regression that is the only one. The
true class's mean is called `predicted` below.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import nll_loss, normalize, one_hot

from zoo.models.numerics.precision import TINY, at_least_float32, exact_product

ALPHA = 0.05  # the usual level of significance
OUTLIER_SDS = 4.0  # a normal variable almost never lies further out
# Those that are tried in a blend with an overconfident answer. They are finest near 0, where the loss is steepest.
BASE_RATE_SHARES = torch.linspace(0, 1, 201, device="cpu").square()
PSEUDO_ROWS = 0.2  # keeps a leaf that almost no row reaches from getting an extreme value
PROBABILITY_FLOOR = 1e-8  # keeps the logarithm and its derivatives finite in float32


@dataclass(frozen=True)
class Task(ABC):
    """The loss, the error, and the closed forms with which constant leaves are fitted.

    Args:
        n_outputs: The number of classes, or 1 for regression.
        noise: What `losses` is divided by to give nats. A search for splits sets it to the model's `dispersion`.

    Example:
        >>> Task.of(1).losses(torch.tensor([[3.0]]), torch.tensor([1.0]))
        tensor([2.])
    """

    n_outputs: int
    noise: float = 1.0

    @staticmethod
    def of(n_outputs: int) -> "Task":
        """One output means regression, since a classifier has one for each of at least two classes."""
        return Regression(1) if n_outputs == 1 else Classification(n_outputs)

    @property
    def statistic(self) -> str:
        """The statistic of the targets that minimises this loss, in words."""
        return "mean"

    # Outputs and their loss

    @abstractmethod
    def link(self, raw: Tensor, dim: int = -1) -> Tensor:
        """Outputs from unconstrained scores, which lie along `dim`."""

    @abstractmethod
    def mean(self, outputs: Tensor) -> Tensor:
        """The expected target: class probabilities, or the number."""

    @abstractmethod
    def from_mean(self, mean: Tensor) -> Tensor:
        """The inverse of `mean`."""

    @abstractmethod
    def losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Each row's negative log-likelihood, (rows,)."""

    @abstractmethod
    def errors(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Each row's error, (rows,): 1 for a wrong class, or for a number twice its loss."""

    def dispersion(self, loss: Tensor) -> Tensor | float:
        """The estimate of `noise` for a model whose mean loss is `loss`: for the squared error, the variance."""
        return 1.0

    @abstractmethod
    def curvature_draw(self, outputs: Tensor, y: Tensor) -> Tensor:
        """A random gradient for `outputs`. Backpropagated, its mean square estimates the Fisher information."""

    # Several parts side by side: leaves, experts or trees

    def leaf_means(self, leaf_values: Tensor) -> Tensor:
        """The means of constant leaves, from their scores (leaves, n_outputs)."""
        return self.mean(self.link(leaf_values))

    def mix(self, path_prob: Tensor, leaf_values: Tensor) -> Tensor:
        """The outputs of constant leaves (leaves, n_outputs), weighted by `path_prob` (leaves, rows)."""
        # With the rows last, as they lie in memory, the product is several times as fast.
        return self.from_mean(exact_product(self.leaf_means(leaf_values).mT, path_prob)).mT

    def mixture_losses(self, path_prob: Tensor, leaf_values: Tensor, y: Tensor) -> Tensor:
        """The `losses` of `mix`."""
        return self.losses(self.mix(path_prob, leaf_values), y)

    @abstractmethod
    def blend(self, log_shares: Tensor, outputs: Tensor) -> Tensor:
        """The outputs of a mixture of the parts along the first dimension. It is their means that are averaged."""

    @abstractmethod
    def true_class(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Of outputs (parts, n_outputs, rows), the one that each row's loss depends on, (parts, rows)."""

    @abstractmethod
    def true_class_losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        """`losses`, from what `true_class` gives."""

    @abstractmethod
    def leaf_losses(self, leaf_values: Tensor, y: Tensor) -> Tensor:
        """The loss of each constant leaf on each row, (leaves, rows)."""

    @abstractmethod
    def score_derivatives(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The loss's gradient and Hessian diagonal in the scores behind `outputs` (parts, n_outputs, rows)."""

    # For the soft tree's search: the log-likelihood as a function of means, which mix linearly over the leaves

    @abstractmethod
    def targets(self, y: Tensor) -> Tensor:
        """Vectors (..., rows, n_outputs) whose average is the best mean."""

    def working_targets(self, means: Tensor, targets: Tensor) -> Tensor:
        """The working response, as in iteratively reweighted least squares, of rows that now get these `means`."""
        return targets

    def constant_for(self, y: Tensor, weight: Tensor | None) -> Tensor:
        """The outputs (1, n_outputs) of the best model that gives all these rows one answer."""
        weight = torch.ones(len(y), device=y.device) if weight is None else at_least_float32(weight)
        return self.from_mean(self.average(self._target_sums(y, weight)[None], weight.sum()))

    def _target_sums(self, y: Tensor, weight: Tensor) -> Tensor:
        return (weight * y).sum(0, keepdim=True)

    @abstractmethod
    def log_likelihood(self, predicted: Tensor, y: Tensor) -> Tensor: ...

    @abstractmethod
    def slope(self, predicted: Tensor, y: Tensor) -> Tensor:
        """The derivative of `log_likelihood`."""

    @abstractmethod
    def curvature(self, predicted: Tensor) -> Tensor | float:
        """Minus the second derivative of `log_likelihood`. For a number, its mean over the possible targets."""

    @abstractmethod
    def average(self, sums: Tensor, mass: Tensor) -> Tensor:
        """A leaf's means, from the weighted sum (..., n_outputs) of its `targets` and their weight (..., 1)."""

    @abstractmethod
    def em_step(self, means: Tensor, gradient: Tensor, mass: Tensor) -> Tensor:
        """A leaf's means after a step of expectation maximisation, from their gradient and the leaf's weight."""

    @abstractmethod
    def misfit(self, observed: Tensor, expected: Tensor, mass: Tensor) -> Tensor:
        """The nats that their own constant would gain, on rows with these sums of `targets` and of means."""

    @abstractmethod
    def leaf_values(self, means: Tensor) -> Tensor:
        """The inverse of `leaf_means`."""


class Classification(Task):
    """The categorical likelihood."""

    def link(self, raw: Tensor, dim: int = -1) -> Tensor:
        return at_least_float32(raw).log_softmax(dim)

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.exp()

    def from_mean(self, mean: Tensor) -> Tensor:
        return mean.clamp(torch.finfo(mean.dtype).tiny, 1.0).log()

    def losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        return nll_loss(outputs, y, reduction="none")

    def errors(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (outputs.argmax(-1) != y).to(outputs.dtype)

    def curvature_draw(self, outputs: Tensor, y: Tensor) -> Tensor:
        return torch.randn_like(outputs).sign() * (outputs / 2).exp()

    def mixture_losses(self, path_prob: Tensor, leaf_values: Tensor, y: Tensor) -> Tensor:
        return -self.from_mean((path_prob * self.leaf_means(leaf_values).index_select(-1, y)).sum(0))

    def blend(self, log_shares: Tensor, outputs: Tensor) -> Tensor:
        return (log_shares + outputs).logsumexp(0).clamp_max(0.0)  # the shares may round to more than 1

    def true_class(self, outputs: Tensor, y: Tensor) -> Tensor:
        return outputs.gather(1, y.expand(len(outputs), -1)[:, None]).squeeze(1)

    def true_class_losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        return -outputs

    def leaf_losses(self, leaf_values: Tensor, y: Tensor) -> Tensor:
        return (-self.link(leaf_values)).index_select(-1, y)

    def score_derivatives(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        p = outputs.exp()
        return p - self.targets(y).T, p * (1 - p)

    def targets(self, y: Tensor) -> Tensor:
        return one_hot(y, self.n_outputs)

    def _target_sums(self, y: Tensor, weight: Tensor) -> Tensor:
        return weight.new_zeros(self.n_outputs).index_add_(0, y, weight)

    def log_likelihood(self, predicted: Tensor, y: Tensor) -> Tensor:
        return predicted.clamp_min(PROBABILITY_FLOOR).log()

    def slope(self, predicted: Tensor, y: Tensor) -> Tensor:
        return predicted.clamp_min(PROBABILITY_FLOOR).reciprocal()

    def curvature(self, predicted: Tensor) -> Tensor:
        return self.slope(predicted, predicted).square()

    def average(self, sums: Tensor, mass: Tensor) -> Tensor:
        return normalize(sums.clamp_min(0) + PSEUDO_ROWS / self.n_outputs, p=1, dim=-1)

    def em_step(self, means: Tensor, gradient: Tensor, mass: Tensor) -> Tensor:
        return self.average(means * gradient, mass)

    def misfit(self, observed: Tensor, expected: Tensor, mass: Tensor) -> Tensor:
        return (observed * (self.average(observed, mass) / self.average(expected, mass)).log()).sum(-1)

    def leaf_values(self, means: Tensor) -> Tensor:
        logits = means.clamp_min(PROBABILITY_FLOOR).log()
        return logits - logits.mean(-1, keepdim=True)


class Regression(Task):
    """Half the squared error: the Gaussian likelihood, of variance `noise`. losses.py builds others on it."""

    def link(self, raw: Tensor, dim: int = -1) -> Tensor:
        return at_least_float32(raw)

    def link_slope(self, outputs: Tensor) -> Tensor:
        """The derivative of `link`, where it gives `outputs`."""
        return torch.ones_like(outputs)

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs

    def from_mean(self, mean: Tensor) -> Tensor:
        return mean

    def losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        return self.true_class_losses(outputs.squeeze(-1), y)

    def errors(self, outputs: Tensor, y: Tensor) -> Tensor:
        return 2 * self.losses(outputs, y)

    def dispersion(self, loss: Tensor) -> Tensor:
        return 2 * loss.detach()

    def curvature_draw(self, outputs: Tensor, y: Tensor) -> Tensor:
        noise = max(float(self.dispersion(self.losses(outputs, y).mean())), TINY)
        return torch.randn_like(outputs).sign() * replace(self, noise=noise).curvature(outputs) ** 0.5

    def blend(self, log_shares: Tensor, outputs: Tensor) -> Tensor:
        return (log_shares.exp() * outputs).sum(0)

    def true_class(self, outputs: Tensor, y: Tensor) -> Tensor:
        return outputs.squeeze(1)

    def true_class_losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (outputs - y).square() / 2

    def leaf_losses(self, leaf_values: Tensor, y: Tensor) -> Tensor:
        return self.true_class_losses(self.link(leaf_values), y)

    def score_derivatives(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        rate = self.link_slope(outputs)
        slope, curvature = self.slope(outputs, y), self.curvature(outputs)
        return slope * rate * -self.noise, rate.square() * curvature * self.noise

    def targets(self, y: Tensor) -> Tensor:
        return y[..., None]

    def log_likelihood(self, predicted: Tensor, y: Tensor) -> Tensor:
        return self.true_class_losses(predicted, y) / -self.noise

    def slope(self, predicted: Tensor, y: Tensor) -> Tensor:
        return (y - predicted) * self.curvature(predicted)

    def curvature(self, predicted: Tensor) -> Tensor | float:
        return 1 / self.noise

    def average(self, sums: Tensor, mass: Tensor) -> Tensor:
        return sums / mass.clamp_min(PSEUDO_ROWS)

    def em_step(self, means: Tensor, gradient: Tensor, mass: Tensor) -> Tensor:
        return means + gradient / self.curvature(means) / mass.clamp_min(PSEUDO_ROWS)

    def misfit(self, observed: Tensor, expected: Tensor, mass: Tensor) -> Tensor:
        curvature = self.curvature(self.average(observed + expected, 2 * mass))
        return ((observed - expected).square() * curvature / (2 * mass.clamp_min(PSEUDO_ROWS))).sum(-1)

    def leaf_values(self, means: Tensor) -> Tensor:
        return means
