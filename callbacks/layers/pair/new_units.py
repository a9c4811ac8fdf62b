"""Finding the new units that would remove most loss from a frozen network, and what each is worth.

Let a be the residual of a candidate's activation after a regression on the present units, and w its incoming weights.
With g, h and λ as in `quadratic`, one Newton step on its outgoing weights removes

    gain = ½ Σ_k (Σ_i a_i g_ik)² / (Σ_i a_i² h_ik + λ)  −  ½ λ ‖w‖²

New units enter with zero outgoing weights, so the outputs do not change. Policies that put no price on a unit
get a random one, or one fitted to the residual.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .layout import Activation
from .quadratic import Quadratic
from .spectrum import times_blocks

# Half the layer's width within these bounds, which limit the time.
_LEAST_CANDIDATES, _MOST_CANDIDATES = 16, 128
_DRAWS_PER_CANDIDATE = 2  # screening a random unit is cheaper than fitting one
# A unit's sharpness is the sd of its pre-activation. This range goes from nearly linear to nearly a step.
_BLUNTEST, _SHARPEST = 0.3, 3.0
_SHARPEST_ON_ONE_INPUT = 8.0  # with one or two inputs a sharp unit often points the right way by chance
_DIRECTION_NOISE = 0.07  # separates candidates that were drawn from the same two rows
_LEAST_SPREAD = 0.05  # keeps the weights finite along a direction in which the rows hardly vary
_STEPS, _STEP_LENGTH = 5, 0.5  # a few long steps of ascent are enough, since training goes on to fit the unit
# Training could not reach the huge weights that exploit a slight difference between two units.
_DAMPING = 0.003
_TINY = 1e-12
# One unit for a policy with no price: the best of a small pool, each trained by a short run of Adam.
_UNPRICED_CANDIDATES, _UNPRICED_STEPS, _UNPRICED_RATE = 4, 40, 0.05
_RANDOM_SD = 0.1  # small, so that a random unit hardly moves the outputs


class Units(NamedTuple):
    """Incoming weights (units, in) and biases (units,)."""

    weight: Tensor
    bias: Tensor

    def sums(self, inputs: Tensor) -> Tensor:
        """The pre-activations (rows, units). Transposed like this, the product is fast for any memory layout."""
        return torch.addmm(self.bias[:, None], self.weight, inputs.T).T


def best_units(loss: Quadratic, limit: int, least: int, biased: bool) -> tuple[list[float], Units]:
    """At most `limit` units, best first, and the net gain of each given those before it.

    The list goes on to the first unit with no net gain, or to `least` units.
    """
    count = min(max(_LEAST_CANDIDATES, len(loss.outgoing) // 2, least), _MOST_CANDIDATES)
    candidates = _fit_candidates(loss, count, biased)
    gains, chosen = _choose(loss, candidates, min(limit, count), least)
    weight, bias = candidates.weight[chosen], candidates.bias[chosen]
    if least:
        # The prior shrinks candidates with no gain into copies of each other, which training cannot separate.
        # Random units take their places, centred so that they stay alive if their weights shrink too.
        idle, inputs = torch.tensor(gains, device=bias.device) <= 0, loss.sample.inputs
        drawn = _draw_candidates(inputs, loss.sample.gradient, count).weight
        weight[idle] = drawn[: len(gains)][idle]
        bias[idle] = -weight[idle] @ inputs.mean(0) * biased
    return gains, Units(weight, bias)


def _fit_candidates(loss: Quadratic, count: int, biased: bool) -> Units:
    """Screen many random units, then improve the best ones in parallel by gradient ascent on their gains."""
    spectrum = loss.input_spectrum
    whitening = spectrum.inverse(spectrum.variances.mean() + _TINY, centred=biased)
    inputs = loss.sample.inputs
    centre = spectrum.mean.flatten()[: inputs.shape[1]] * biased

    def gains(weight: Tensor, bias: Tensor) -> Tensor:
        """Here a bias is the pre-activation at the mean input, which decouples it from the weights."""
        values = loss.activation(Units(weight, bias - weight @ centre).sums(inputs))
        novel = loss.novel_part(values)
        stiffness = novel.square().T @ loss.curvature + (loss.decay + _TINY)
        return _gains(loss, novel.T @ loss.gradient, stiffness, weight)

    weight, bias = _draw_candidates(inputs, loss.sample.gradient, count * _DRAWS_PER_CANDIDATE)
    bias = (bias + weight @ centre) * biased
    best = gains(weight, bias).topk(count).indices
    weight, bias = weight[best], bias[best]
    for step in range(_STEPS):
        with torch.enable_grad():
            tensors = weight.detach().requires_grad_(), bias.detach().requires_grad_()
            of_weight, of_bias = torch.autograd.grad(gains(*tensors).sum(), tensors)
        # Whitened, a step moves a pre-activation by about its length, however the inputs are scaled or correlated.
        uphill, of_bias = times_blocks(of_weight, whitening), of_bias * biased
        steepness = ((uphill * of_weight).sum(1) + of_bias.square()).clamp_min(_TINY**2).sqrt()
        length = _STEP_LENGTH * (1 - step / _STEPS) / steepness
        weight, bias = weight.addcmul(length[:, None], uphill), bias.addcmul(length, of_bias)
    return Units(weight, bias - weight @ centre)


def _draw_candidates(inputs: Tensor, gradient: Tensor, count: int) -> Units:
    """Units whose hyperplane passes through one badly fitted row, and is normal to the line to another."""
    rows = torch.multinomial(gradient.square().sum(1) + _TINY, 2 * count, replacement=True)
    anchors, others = inputs[rows].chunk(2)
    weight = anchors - others
    spread = weight.square().mean().sqrt().clamp_min(_TINY)
    weight = weight + _DIRECTION_NOISE * spread * torch.randn_like(weight)
    sharpest = max(_SHARPEST, _SHARPEST_ON_ONE_INPUT / inputs.shape[1])
    wanted = _BLUNTEST * (sharpest / _BLUNTEST) ** torch.rand_like(weight[:, 0])
    weight *= (wanted / (others @ weight.T).std(0).clamp_min(_LEAST_SPREAD * spread**2)).unsqueeze(1)
    return Units(weight, -(weight * anchors).sum(1))


def _gains(loss: Quadratic, slope: Tensor, stiffness: Tensor, weight: Tensor) -> Tensor:
    """The Newton decrement of each unit's outgoing weights, less the prior's penalty on its incoming ones."""
    return ((slope.square() / stiffness).sum(1) - loss.decay * weight.square().sum(1)) / 2


def _choose(loss: Quadratic, candidates: Units, limit: int, least: int) -> tuple[list[float], list[int]]:
    """Greedy forward selection: take the best candidate, regress it out of the others, and repeat while any gains."""
    count = len(candidates.bias)
    sums = candidates.sums(loss.sample.inputs)
    values, sensitivity = loss.activation(sums), loss.sensitivity(sums)
    novel = torch.cat([loss.novel_part(values), torch.eye(count).to(values) * loss.decay**0.5])
    gradient = nn.functional.pad(loss.gradient, (0, 0, 0, count))
    curvature = nn.functional.pad(loss.curvature, (0, 0, 0, count), value=1.0)
    row_weights = curvature.mean(1)
    damping = _DAMPING * loss.centred(values).square().T @ loss.sample.curvature + _TINY
    # Half of the penalty is for the optimism of the training loss, which grows if only a sample of the rows is used.
    # The other half is for the loss that the noise in the fitted weights adds on new rows.
    penalty = loss.complexity_penalty * (loss.sample.coverage + 1) / 2
    worth: list[float] = []
    chosen: list[int] = []
    while len(chosen) < limit and (len(worth) < max(least, 1) or worth[-1] > 0):
        slope, stiffness = novel.T @ gradient, novel.square().T @ curvature + damping
        free = loss.degrees_of_freedom(sensitivity, slope / stiffness, stiffness - loss.decay)
        net = (_gains(loss, slope, stiffness, candidates.weight) - penalty * free).nan_to_num(-torch.inf)
        net[chosen] = -torch.inf
        chosen.append(int(net.argmax()))
        worth.append(float(net[chosen[-1]]))
        taken = novel[:, chosen[-1]]
        overlap = (taken * row_weights) @ novel
        novel = torch.addr(novel, taken, overlap / (overlap[chosen[-1]] + _TINY), alpha=-1)
    return worth, chosen


def random_units(inputs: Tensor, n_outputs: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Incoming weights (count, in), biases (count,) and outgoing weights (out, count), all small and random."""
    weight, bias, outgoing = (
        inputs.new_empty(shape).normal_(0, _RANDOM_SD)
        for shape in [(count, inputs.shape[1]), (count,), (n_outputs, count)]
    )
    return weight, bias, outgoing


@torch.enable_grad()
def residual_unit(
    inputs: Tensor, residual: Tensor, activation: Activation, biased: bool
) -> tuple[Tensor, Tensor]:
    """The best of several candidates trained side by side to correlate with the residual, as in cascade-correlation.

    Takes `inputs` (rows, in) and `residual` (rows, out); returns weights (1, in) and bias (1,).
    """
    residual = residual - residual.mean(0)
    weight = inputs.new_empty(_UNPRICED_CANDIDATES, inputs.shape[1]).normal_(0, _RANDOM_SD).requires_grad_()
    bias = inputs.new_zeros(_UNPRICED_CANDIDATES).requires_grad_(biased)

    def correlation() -> Tensor:
        values = activation(torch.addmm(bias, inputs, weight.T))
        values = values - values.mean(0)
        return (residual.T @ values).abs().sum(0) / (values.square().sum(0) + _TINY).sqrt()

    optimizer = torch.optim.Adam([weight, bias], lr=_UNPRICED_RATE, maximize=True, fused=True)
    for _ in range(_UNPRICED_STEPS):
        optimizer.zero_grad()
        correlation().sum().backward()
        optimizer.step()
    best = correlation().argmax(0, keepdim=True)
    return weight.detach()[best], bias.detach()[best]
