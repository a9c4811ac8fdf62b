"""A second-order model of the loss round a hidden layer, in which adding or removing a unit has a closed form."""

from functools import cached_property

import torch
from torch import Tensor, nn

from .derivatives import Derivatives
from .layout import Activation

_RIDGE = 1e-7
_TINY = 1e-30
_SIGMAS = 3.0
_NUDGE = 0.01
# With no prior, a weight counts as decided once the data's curvature along it passes this.
_LEAST_DECAY = 1e-3
_LEAST_CHARGE = 0.16
# Nothing holds such a layer back from fitting its last few rows.
_LEAST_CHARGE_WITHOUT_PRIOR = 0.45


class Quadratic:
    """Moving the reader's outputs by u (rows, out) adds sum(gradient * u + curvature * u² / 2) nats.

    The Gaussian prior on the outgoing weights is one more row for each unit, below the sampled rows.

    Attributes:
        basis: The units' activations, then ones if the reader has a bias, (rows, columns).
        row_weights: The mean curvature of each row, (rows, 1).
        decay: The prior's precision: a weight w costs decay * w² / 2 nats.
    """

    def __init__(self, sample: Derivatives, reader: nn.Linear, activation: Activation, decay: float) -> None:
        self.sample = sample
        self.activation = activation
        self.decay = decay / sample.noise
        self.outgoing = reader.weight.detach().T.to(sample.hidden)
        prior = torch.eye(len(self.outgoing)).to(sample.hidden) * self.decay**0.5
        self.basis = torch.cat([sample.hidden, prior])
        if reader.bias is not None:
            self.basis = nn.functional.pad(self.basis, (0, 1))
            self.basis[: len(sample.hidden), -1] = 1
        self.gradient = torch.cat([sample.gradient, self.outgoing * self.decay**0.5])
        self.curvature = torch.cat([sample.curvature, torch.ones_like(self.outgoing)])
        self.row_weights = self.curvature.mean(1, keepdim=True)
        self._shares = (sample.curvature.sum(1) / sample.curvature.sum()).unsqueeze(0)

    @cached_property
    def inverse_gram(self) -> Tensor:
        """The inverse of the basis's weighted inner products, in float64 on the CPU."""
        scaled = (self.basis * self.row_weights.sqrt()).cpu().double()
        gram = scaled.T @ scaled
        inverse: Tensor = torch.linalg.inv(
            gram + (_RIDGE * (gram.diag() + gram.diag().median()) + _TINY).diag()
        )
        return inverse

    def novel_part(self, values: Tensor) -> Tensor:
        """What the basis cannot imitate of the activations `values` (sampled rows, units), as (rows, units)."""
        padded = nn.functional.pad(values, (0, 0, 0, len(self.outgoing)))
        return torch.addmm(padded, self.basis, self._projection @ values, alpha=-1)

    def centred(self, values: Tensor) -> Tensor:
        """`values` (sampled rows, columns) less their mean, in which rows count by their curvature."""
        return values - self._shares @ values

    def sensitivity(self, sums: Tensor) -> Tensor:
        """How sharply the loss bends, (units, out), with the weighted `sums` (sampled rows, units) of some units."""
        slopes = (self.activation(sums + _NUDGE) - self.activation(sums - _NUDGE)) / (2 * _NUDGE)
        return self.centred(slopes).square().T @ self.sample.curvature

    def free_weights(self, sensitivity: Tensor, outgoing: Tensor, stiffness: Tensor) -> Tensor:
        """For each unit, how many of its weights the data decide rather than the prior.

        All are (units, out). `stiffness` is the curvature along each of the `outgoing` weights.
        """
        incoming = (sensitivity * outgoing.square()).sum(1, keepdim=True) * self._input_spectrum
        curvatures = torch.cat([incoming, stiffness], 1)
        return (curvatures / (curvatures + max(self.decay, _LEAST_DECAY))).sum(1)

    @cached_property
    def present_free_weights(self) -> Tensor:
        stiffness = self.centred(self.sample.hidden).square().T @ self.sample.curvature
        return self.free_weights(self.sensitivity(self.sample.sums), self.outgoing, stiffness)

    @cached_property
    def charge(self) -> float:
        """The nats that each free weight of a unit must earn. It follows the share of the loss left unexplained.

        Where the layer explains nothing it is 2: Akaike's one nat, and as much again for picking the best of many
        candidates. The more the layer explains, the likelier a further gain is real, and the less is charged.
        """
        # Each free weight has taken about half a nat off the training loss by luck.
        loss = self.sample.loss + float(self.present_free_weights.sum()) / 2
        unexplained = loss / self.sample.idle_loss if 0 < loss < self.sample.idle_loss else 1.0
        doubt = min(unexplained, self._chance_share())
        return max(doubt + doubt**6, _LEAST_CHARGE if self.decay else _LEAST_CHARGE_WITHOUT_PRIOR)

    def _chance_share(self) -> float:
        """At most how much of the residuals' covariance with the inputs is chance.

        It shows a signal that a narrow layer has hardly begun to explain, as with many classes of few rows.
        """
        inputs, gradient = (each - each.mean(0) for each in (self.sample.inputs, self.sample.gradient))
        found = (inputs.T @ gradient).square().sum()
        expected = inputs.square().sum(1) @ gradient.square().sum(1)
        dimensions = _dimensions(self._input_spectrum) * _dimensions(_spectrum(gradient))
        return float((expected * (1 + _SIGMAS * (2 / dimensions).sqrt()) / found).nan_to_num(1.0))

    @cached_property
    def _projection(self) -> Tensor:
        weighted = (self.basis * self.row_weights)[: len(self.sample.hidden)]
        return (self.inverse_gram @ weighted.T.cpu().double()).to(self.basis)

    @cached_property
    def _input_spectrum(self) -> Tensor:
        return _spectrum(self.centred(self.sample.inputs) * self._shares.T.sqrt())


def _spectrum(rows: Tensor) -> Tensor:
    """The squared singular values."""
    gram = rows.T @ rows if len(rows) > rows.shape[1] else rows @ rows.T
    spectrum: Tensor = torch.linalg.eigvalsh(gram.cpu().double()).clamp_min(0).to(rows)
    return spectrum


def _dimensions(spectrum: Tensor) -> Tensor:
    """How many equal variances would be as spread out as these."""
    return 1 / (spectrum / spectrum.sum()).square().sum()
