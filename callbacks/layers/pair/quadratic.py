"""A second-order approximation of the loss, in which adding or removing a hidden unit has a closed form.

g is the gradient of the module's own loss at the outputs of the layer that reads the units, for row i and output k.
The curvature h is a finite difference of g under small changes of those outputs, so no task is assumed. Both are
divided by the dispersion Σg² / Σh, as in quasi-likelihood. That puts any loss, at any scale, in nats.

A unit fitted to noise also shows a gain, so each pays a complexity penalty for its effective degrees of freedom:
Σ c / (c + λ) over the curvatures c along its weights, where λ is the precision of their Gaussian prior.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from ...probing.probe import Probe
from .layout import Activation
from .spectrum import Spectrum

LossOfOutputs = Callable[[Tensor], Tensor]
"""The loss, summed over a probe's rows, if the reader's outputs were these (rows, out)."""

_MAX_ROWS = 16384  # bounds the time for a sequence model, which gives a row for each token
_SPECTRUM_ROWS, _DIMENSION_ROWS = 1024, 256  # subsamples for two statistics that need only be rough
# Floors on a row's curvature, as shares of its squared gradient and of the mean curvature. Without them, a row on a
# flat part of the loss could be moved any distance at no cost.
_OUTLIER_CURVATURE, _LEAST_CURVATURE = 0.25, 0.3
_RIDGE = 1e-7  # keeps the Gram matrix invertible when two units are equal
TINY = 1e-30
_SIGMAS = 3.0  # a covariance counts as real beyond so many standard deviations of chance
_ACTIVATION_STEP = 0.01  # for the activation's slope by central differences
# The step for the curvature starts at this share of the outputs' sd, and is lengthened while rounding hides it.
_OUTPUT_STEP, _MOST_STEP_TRIES = 0.05, 6
_LEAST_DECAY = 1e-3  # stands in for the prior's precision in the degrees of freedom, if there is no prior
# Floors on the nats for each degree of freedom. Without a prior nothing else stops a layer from fitting every row.
_LEAST_PENALTY, _LEAST_PENALTY_WITHOUT_PRIOR = 0.16, 0.45


@dataclass(frozen=True)
class Derivatives:
    """Tensors are (rows, features). Losses and their derivatives are in nats, summed over the training rows.

    Attributes:
        inputs, sums: What the writer reads and writes.
        hidden: What the reader reads.
        gradient, curvature: The first and second derivative along each of the reader's outputs.
        explained: By how much the loss would rise if the reader gave every row its mean output.
        residual_share: The summed squares of the gradient, as a share of what they would be under that mean output.
        noise: How much of the module's own summed loss counts as one nat.
        coverage: How many training rows one of these rows stands for.
    """

    inputs: Tensor
    sums: Tensor
    hidden: Tensor
    gradient: Tensor
    curvature: Tensor
    explained: float
    residual_share: float
    noise: float
    coverage: float


def differentiate(
    probe: Probe, writer: nn.Linear, reader: nn.Linear, loss_of: LossOfOutputs | None = None
) -> Derivatives | None:
    """The loss's derivatives at the reader's outputs. None if its gradient or its curvature is zero."""
    written, read = probe.trace(writer, reader)

    @torch.enable_grad()
    def gradient_after(shift: Tensor) -> Tensor:
        if loss_of:
            outputs = (read.outputs + shift).requires_grad_()
            return torch.autograd.grad(loss_of(outputs), outputs)[0]
        with reader.register_forward_hook(_adding(shift)):
            return probe.trace(reader)[0].gradient

    gradient = gradient_after(torch.zeros_like(read.outputs)) if loss_of else read.gradient
    if not gradient.abs().sum() > 0:
        return None

    def change(shift: Tensor) -> Tensor:
        return (gradient_after(shift) - gradient).abs()

    # Random signs estimate the Hessian's diagonal (Hutchinson). A second step, along the gradient's own signs, finds
    # the larger curvature of outputs that compete, as under a softmax.
    signs = torch.randn_like(gradient).sign()
    step = _OUTPUT_STEP * (float(read.outputs.std(0, correction=0).mean()) or 1.0)
    for _ in range(_MOST_STEP_TRIES):
        diagonal = change(signs * step) / step
        # Outputs that are still far smaller than their targets need a longer step, or it is lost in rounding.
        moved = float(diagonal.sum() / gradient.abs().sum()) * step
        if moved > _OUTPUT_STEP / 10:
            break
        step *= _OUTPUT_STEP / max(moved, _OUTPUT_STEP / 100)
    noise = float(gradient.square().sum() / diagonal.sum())
    if not 0 < noise < math.inf:
        return None
    curvature = torch.maximum(diagonal, change(gradient.sign() * step) / step)
    curvature = torch.maximum(curvature, gradient.square() * (_OUTLIER_CURVATURE / noise))
    curvature = curvature.clamp_min(_LEAST_CURVATURE * curvature.mean())

    to_mean = read.outputs.mean(0) - read.outputs
    idle = gradient_after(to_mean)
    # By the trapezoid rule. The loss itself is never read, since a constant in it must change nothing.
    explained = float(((gradient + idle) * to_mean).sum()) / 2

    most = max(_MAX_ROWS, probe.n_sampled)
    rows = torch.randperm(len(gradient))[:most] if len(gradient) > most else slice(None)
    coverage = probe.n_rows / probe.n_sampled * max(1, len(gradient) / most)
    return Derivatives(
        inputs=written.inputs[rows],
        sums=written.outputs[rows],
        hidden=read.inputs[rows],
        gradient=gradient[rows] * (coverage / noise),
        curvature=curvature[rows] * (coverage / noise),
        explained=explained * probe.n_rows / probe.n_sampled / noise,
        residual_share=float(gradient.square().sum() / idle.square().sum()),
        noise=noise,
        coverage=coverage,
    )


def _adding(shift: Tensor) -> Callable[[nn.Module, object, Tensor], Tensor]:
    """A forward hook that adds the rows of `shift` to a layer's outputs, as they come over its calls."""
    used = 0

    def add(layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
        nonlocal used
        start, used = used, used + output.numel() // shift.shape[1]
        return output + shift[start:used].view(output.shape).to(output)

    return add


class Quadratic:
    """Moving the reader's outputs by u (rows, out) adds sum(gradient * u + curvature * u² / 2) nats.

    The Gaussian prior on the outgoing weights enters as in ridge regression: as one more row for each unit.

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
    def input_spectrum(self) -> Spectrum:
        """The principal components of the writer's inputs, with rows weighted by their curvature."""
        rows = slice(None, None, math.ceil(len(self.sample.inputs) / _SPECTRUM_ROWS))
        return Spectrum.of(self.sample.inputs[rows], self._shares[0, rows])

    @cached_property
    def inverse_gram(self) -> Tensor:
        """The inverse of the basis's weighted inner products, in float64 on the CPU."""
        scaled = (self.basis * self.row_weights.sqrt()).cpu().double()
        gram = scaled.T @ scaled
        inverse: Tensor = torch.linalg.inv(
            gram + (_RIDGE * (gram.diag() + gram.diag().median()) + TINY).diag()
        )
        return inverse

    def novel_part(self, values: Tensor) -> Tensor:
        """The residuals (rows, units) of the activations `values` (sampled rows, units), regressed on the basis."""
        padded = nn.functional.pad(values, (0, 0, 0, len(self.outgoing)))
        return torch.addmm(padded, self.basis, self._projection @ values, alpha=-1)

    def centred(self, values: Tensor) -> Tensor:
        """`values` (sampled rows, columns) less their mean, with rows weighted by their curvature."""
        return values - self._shares @ values

    def sensitivity(self, sums: Tensor) -> Tensor:
        """The loss's curvature (units, out) along the pre-activations `sums` (sampled rows, units)."""
        step = _ACTIVATION_STEP
        slopes = (self.activation(sums + step) - self.activation(sums - step)) / (2 * step)
        return self.centred(slopes).square().T @ self.sample.curvature

    def degrees_of_freedom(self, sensitivity: Tensor, outgoing: Tensor, stiffness: Tensor) -> Tensor:
        """Each unit's effective degrees of freedom: the weights that the data determine, and not the prior.

        The arguments are (units, out). `stiffness` is the curvature along each of the `outgoing` weights.
        """
        variances = self.input_spectrum.variances.flatten()
        incoming = (sensitivity * outgoing.square()).sum(1, keepdim=True) * variances
        curvatures = torch.cat([incoming, stiffness], 1)
        return (curvatures / (curvatures + max(self.decay, _LEAST_DECAY))).sum(1)

    @cached_property
    def present_degrees_of_freedom(self) -> Tensor:
        stiffness = self.centred(self.sample.hidden).square().T @ self.sample.curvature
        return self.degrees_of_freedom(self.sensitivity(self.sample.sums), self.outgoing, stiffness)

    @cached_property
    def complexity_penalty(self) -> float:
        """The nats that each degree of freedom of a unit must gain. It follows the share of the loss left unexplained.

        Where the layer explains nothing it is 2: Akaike's one nat, and as much again for picking the best of many
        candidates. The more the layer explains, the likelier a further gain is real, and the lower the penalty.
        Akaike's penalty throughout stops far too early, because a frozen network's gain understates what retraining
        brings. This schedule is tuned, not derived: a lower power leaves many classes of few rows without their units.
        """
        # Optimism: each degree of freedom lowers the training loss by about half a nat, even on noise.
        optimism, left = float(self.present_degrees_of_freedom.sum()) / 2, self.sample.residual_share
        real = optimism < self.sample.explained and left < 1
        unexplained = left + (1 - left) * optimism / self.sample.explained if real else 1.0
        share = min(unexplained, self._chance_share())
        return max(share + share**6, _LEAST_PENALTY if self.decay else _LEAST_PENALTY_WITHOUT_PRIOR)

    def _chance_share(self) -> float:
        """An upper bound on the share of the residuals' covariance with the inputs that is due to chance.

        A low share reveals a signal that a narrow layer has hardly begun to explain, as with many classes of few rows.
        """
        inputs, gradient = (each - each.mean(0) for each in (self.sample.inputs, self.sample.gradient))
        dimensions = _dimensions(inputs) * _dimensions(gradient)
        found = (gradient.T @ inputs).square().sum()
        expected = inputs.square_().sum(1) @ gradient.square().sum(1)
        return float((expected * (1 + _SIGMAS * (2 / dimensions).sqrt()) / found).nan_to_num(1.0))

    @cached_property
    def _projection(self) -> Tensor:
        weighted = (self.basis * self.row_weights)[: len(self.sample.hidden)]
        return (self.inverse_gram @ weighted.T.cpu().double()).to(self.basis)


def _dimensions(rows: Tensor) -> Tensor:
    """The effective dimension (participation ratio) of the columns. The subsample understates a high one."""
    some = rows[:: math.ceil(len(rows) / _DIMENSION_ROWS)].contiguous()
    gram = some @ some.T
    return 1 / (gram / gram.trace()).square().sum()
