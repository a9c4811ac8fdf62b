"""Classification or regression: the likelihood, the error and the metrics that all models share.

A model's *outputs* are (rows, n_outputs): log-probabilities of the classes, or one standardised number.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from zoo.models.products import exact_product

# One product gives all classes sooner than the true one can be picked from each leaf, unless they are many.
_MOST_CLASSES_FOR_PRODUCT = 12


class Task(ABC):
    def __init__(self, n_outputs: int) -> None:
        self.n_outputs = n_outputs

    @staticmethod
    def of(n_outputs: int) -> "Task":
        """One output means regression, since a classifier has one for each of at least two classes."""
        return Regression(1) if n_outputs == 1 else Classification(n_outputs)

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

    def dispersion(self, loss: Tensor) -> Tensor | float:
        """How much of `losses` is one nat, for a model whose mean loss is `loss`."""
        return 1.0

    @abstractmethod
    def errors(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Each row's error, (rows,): 1 for a wrong class, or the squared error as a share of the variance."""

    @abstractmethod
    def mix(self, arrival: Tensor, leaf_values: Tensor) -> Tensor:
        """The outputs of a mixture of constant leaves (leaves, n_outputs), weighted by `arrival` (leaves, rows)."""

    @abstractmethod
    def leaf_losses(self, leaf_values: Tensor, y: Tensor) -> Tensor:
        """The loss of each constant leaf on each row, (leaves, rows)."""

    def mixture_losses(self, arrival: Tensor, leaf_values: Tensor, y: Tensor) -> Tensor:
        return self.losses(self.mix(arrival, leaf_values), y)

    @abstractmethod
    def blend(self, log_shares: Tensor, outputs: Tensor) -> Tensor:
        """The mixture of `outputs`, or of `answers`, over their first dimension."""

    @abstractmethod
    def answers(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Of outputs (experts, n_outputs, rows), the one that each row's loss depends on, (experts, rows)."""

    @abstractmethod
    def answer_losses(self, answers: Tensor, y: Tensor) -> Tensor: ...

    @abstractmethod
    def score_derivatives(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The slope and the curvature of the loss in each score behind `outputs` (experts, n_outputs, rows)."""

    @abstractmethod
    def targets_from(self, outputs: Tensor, gradient: Tensor) -> Tensor:
        """The targets that the gradient of someone else's loss points to."""


class Classification(Task):
    def link(self, raw: Tensor, dim: int = -1) -> Tensor:
        return at_least_float32(raw).log_softmax(dim)

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.exp()

    def from_mean(self, mean: Tensor) -> Tensor:
        return mean.clamp(torch.finfo(mean.dtype).tiny, 1.0).log()

    def losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        return torch.nn.functional.nll_loss(outputs, y, reduction="none")

    def errors(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (outputs.argmax(-1) != y).to(outputs.dtype)

    def mix(self, arrival: Tensor, leaf_values: Tensor) -> Tensor:
        return self.from_mean(self._probabilities(arrival, leaf_values)).mT

    def leaf_losses(self, leaf_values: Tensor, y: Tensor) -> Tensor:
        return (-self.link(leaf_values)).index_select(-1, y)

    def mixture_losses(self, arrival: Tensor, leaf_values: Tensor, y: Tensor) -> Tensor:
        if self.n_outputs <= _MOST_CLASSES_FOR_PRODUCT:
            return -self.from_mean(self._probabilities(arrival, leaf_values).gather(0, y[None]).squeeze(0))
        true_class = at_least_float32(leaf_values).softmax(-1).index_select(-1, y)
        return -self.from_mean((arrival * true_class).sum(0))

    def _probabilities(self, arrival: Tensor, leaf_values: Tensor) -> Tensor:
        """(classes, rows). With the rows last, as they lie in memory, the product is several times as fast."""
        return exact_product(at_least_float32(leaf_values).mT.softmax(0), arrival)

    def blend(self, log_shares: Tensor, outputs: Tensor) -> Tensor:
        return (log_shares + outputs).logsumexp(0).clamp_max(0.0)  # the shares may round to more than 1

    def answers(self, outputs: Tensor, y: Tensor) -> Tensor:
        return outputs.gather(1, y.expand(len(outputs), -1)[:, None]).squeeze(1)

    def answer_losses(self, answers: Tensor, y: Tensor) -> Tensor:
        return -answers

    def score_derivatives(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        p = outputs.exp()
        return p - torch.nn.functional.one_hot(y, self.n_outputs).T, p * (1 - p)

    def targets_from(self, outputs: Tensor, gradient: Tensor) -> Tensor:
        return gradient.argmin(-1)


class Regression(Task):
    def link(self, raw: Tensor, dim: int = -1) -> Tensor:
        return at_least_float32(raw)

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs

    def from_mean(self, mean: Tensor) -> Tensor:
        return mean

    def losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        return self.errors(outputs, y) / 2

    def dispersion(self, loss: Tensor) -> Tensor:
        return 2 * loss.detach()

    def errors(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (outputs.squeeze(-1) - y).square()

    def mix(self, arrival: Tensor, leaf_values: Tensor) -> Tensor:
        return exact_product(arrival.mT, self.link(leaf_values))

    def leaf_losses(self, leaf_values: Tensor, y: Tensor) -> Tensor:
        return (leaf_values - y).square() / 2

    def blend(self, log_shares: Tensor, outputs: Tensor) -> Tensor:
        return (log_shares.exp() * outputs).sum(0)

    def answers(self, outputs: Tensor, y: Tensor) -> Tensor:
        return outputs.squeeze(1)

    def answer_losses(self, answers: Tensor, y: Tensor) -> Tensor:
        return (answers - y).square() / 2

    def score_derivatives(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return outputs - y, torch.ones_like(outputs)

    def targets_from(self, outputs: Tensor, gradient: Tensor) -> Tensor:
        # The gradient of a squared error is twice the miss.
        return (outputs - gradient / 2).squeeze(-1)


def at_least_float32(tensor: Tensor) -> Tensor:
    """Half precision is too coarse for log-probabilities."""
    return tensor.float() if tensor.element_size() < 4 else tensor
