"""A first layer that can bend along each column, under a prior that the training rows set for each.

    z = s ⊙ [x, ramps(x)]        a ramp rises across one bin of one feature, and is flat outside

All weights on z have one Gaussian prior, of precision λ, so the scale s says how far an input is trusted. Inputs share
a scale in groups: a number, the flags of a column, or the ramps of a feature. Before each round, a group's scale is
set by MacKay's (1992) rule for the prior under which the rows are likeliest,

    s² ← s² λ ‖W‖² / k

where W are the weights on the group, and k counts those of them that the rows decide rather than the prior. k takes the
loss's curvature as the Kronecker product of the inputs' and the units'. Columns of noise fade, and so do the ramps of
a feature that acts linearly. Where a scale rises, W is lowered to match. Where one falls, W rises to match only as
far as the model explains the rows, and training wins back what else they support. A model that has explained no more
than chance would has all its scales lowered.

The same measurement gives the optimizer, `optimizers.shampoo`, the inputs' second moments.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torch.nn.functional import pad

from zoo.callbacks.layers.pair.spectrum import Spectrum
from zoo.callbacks.options import at_least
from zoo.callbacks.scheduling.round_schedule import round_schedules
from zoo.callbacks.trainer.internals import averaged_copies
from zoo.datamodules import Rows
from zoo.models.base import Batch, weighted_mean
from zoo.models.inputs import RAMP, ROWS_PER_BIN, Inputs, InputsModule
from zoo.models.optimizers.shampoo import Shampoo
from zoo.models.precision import at_least_float32
from zoo.models.training import Plan

_MOST_BINS_IN_ALL = 256
_RAMP_SPAN = 0.5  # beside a standardised feature's 1, so that a bend starts out less trusted than a line
_ROWS_A_RAMP = 10  # with fewer, the ramps start at a lower scale
_ROWS_A_SAMPLED_ROW, _MOST_SEARCHED_ROWS = 6, 65_536
# A group of few weights leans on the others of its kind, and a kind on the scale 1, as if by so many weights.
_PSEUDO_WEIGHTS = 2.0
_LONGEST_MOVE = 2.0
# The rule holds a network too tight where it tells many classes well apart. This was set by trial.
_MANY_CLASS_SLACK = 0.5
_LEAST_SCALE, _MOST_SCALE = 0.05, 4.0
# Chance explains up to a nat for each decided weight, give or take.
_CHANCE_NATS, _FALL_BY_CHANCE = 1.2, 3.0
# An axis of the inputs is whitened in full where its variance passes this, plus so many times the prior's for a row.
_LEAST_DAMPING, _PRIOR_DAMPING = 0.001, 60.0
_MOST_DAMPING = 1.0  # a feature's own variance: more would only shorten every step, on a table of a few rows
_STEP_IN_NOISE_SD = 1.5
_LEAST_PACE = 0.04  # else a target with no noise is crept up on for ever
_LEAST_NOISE = 1e-12
_GPU_BATCH, _GPU_STEPS = 16_384, 40
_MANY_ROWS, _LEAST_RATE = 20_000, 0.5
_STEPS_A_PASS, _MOST_BATCH_GROWTH = 64, 4
_ROWS_A_STEP = 1000


def likeliest_scale(inputs: Inputs, spent: Tensor, decided: Tensor, by_chance: bool) -> Tensor:
    """From each input's λ ‖W‖² and its k, (inputs,). All fall further if the model fits only `by_chance`."""

    def pooled(by: Tensor) -> Sequence[Tensor]:
        index = by.round().long()
        sums = spent.new_zeros(int(index.max()) + 1, 2)
        sums.index_add_(0, index, torch.stack([spent * inputs.scale.square(), decided], 1))
        return sums[index].unbind(1)

    squares, count = pooled(inputs.kind)
    # A geometric mean with 1, since an arithmetic one would keep a kind that is all noise from fading.
    of_kind = (squares / count).nan_to_num(1.0) ** (count / (count + _PSEUDO_WEIGHTS))
    squares, count = pooled(inputs.group.round() * (RAMP + 1) + inputs.kind)
    scale = ((squares + _PSEUDO_WEIGHTS * of_kind) / (count + _PSEUDO_WEIGHTS)).sqrt()
    # The next layer makes up for half of any shrinking, so that goes twice as far.
    change = scale / inputs.scale
    change = change.minimum(change.square()).clamp(1 / _LONGEST_MOVE, _LONGEST_MOVE)
    scale = (inputs.scale * change).clamp(_LEAST_SCALE, _MOST_SCALE) / (_FALL_BY_CHANCE if by_chance else 1)
    return scale.where(scale.isfinite(), inputs.scale)


class Measured(NamedTuple):
    """The scales to go on with, the share of a constant's loss that is gone, and the arguments of `Shampoo.adapt`."""

    scale: Tensor
    explained_share: float
    whitening: Tensor
    pace: float


class RelevanceModule(InputsModule):
    """A model whose first layers read `inputs`. Their scales are set in rounds, while there is a prior.

    Args:
        bins: The most piecewise-linear bins for a feature, fitted on the DataModule's training rows. By default,
            more the more rows there are for each feature. 0 switches them off.
    """

    def __init__(self, bins: int | None = None, **training: Any) -> None:
        super().__init__(**training)
        self.most_bins = bins if bins is None else at_least("bins", bins, 0)

    @property
    @abstractmethod
    def input_weights(self) -> list[Tensor]:
        """The parameters (..., inputs) that read `inputs`. The scales are measured on the first."""

    @property
    @abstractmethod
    def output_weights(self) -> list[Tensor]:
        """The parameters (..., outputs, units) that read hidden units."""

    @property
    @abstractmethod
    def precision(self) -> float:
        """Of the Gaussian prior on the first of `input_weights`."""

    @abstractmethod
    def shifted_outputs(self, inputs: Tensor, shift: Tensor) -> Tensor:
        """The outputs, with `shift` (..., rows) added to the sums that the first of `input_weights` make."""

    def build_inputs(self, n_features: int, n_outputs: int) -> int:
        """Makes `inputs`, and gives their number."""
        self.inputs = inputs = self.fitted_inputs(n_features, self.most_bins, _MOST_BINS_IN_ALL)
        if inputs.n_ramps and (data := self._datamodule()):
            rows_per_ramp, is_ramp = len(data.train_rows.x) / inputs.n_ramps, inputs.is_kind(RAMP)
            # Many classes take many units, each of which reads every ramp. Few rows then fit them to noise.
            if n_outputs > 2 and self.most_bins is None and rows_per_ramp < ROWS_PER_BIN:
                self.inputs = self.fitted_inputs(n_features, 0, 0)
                return self.inputs.width
            # A feature's ramps together then span the same, however many there are.
            counts = inputs.sum_by_value(is_ramp.float())[inputs.source.long()]
            inputs.slope *= torch.where(is_ramp, _RAMP_SPAN / counts.sqrt(), 1.0)
            inputs.scale[is_ramp] = min(1.0, rows_per_ramp / _ROWS_A_RAMP) ** 0.5
        return inputs.width

    def sample_rows_for(self, n_rows: int) -> int:
        """The rows on which the callbacks should measure: a search on few of them cannot see a small gain."""
        return min(n_rows // _ROWS_A_SAMPLED_ROW, _MOST_SEARCHED_ROWS)

    def shampoo_plan(self, n_rows: int, lr: float, batch_size: int, steps: tuple[int, int]) -> Plan:
        """From the rate and the batch size for a small table on a CPU, and the range of a round's `steps`."""
        fewest, most = steps
        if self.plans_for_gpu:
            batch_size, most = _GPU_BATCH, _GPU_STEPS
        # A large table is fitted more finely, and has the steps for it.
        lr *= min(1.0, max(_LEAST_RATE, (_MANY_ROWS / max(n_rows, 1)) ** 0.25))
        batch_size = min(max(batch_size, n_rows // _STEPS_A_PASS), _MOST_BATCH_GROWTH * batch_size)
        return Plan(lr, batch_size, max(fewest, min(n_rows // _ROWS_A_STEP, most)))

    def make_optimizer(self, plan: Plan) -> torch.optim.Optimizer:
        if not self.chooses_optimizer:
            return super().make_optimizer(plan)
        matrices = {"inputs": self.input_weights, "outputs": self.output_weights}
        taken = {*self.input_weights, *self.output_weights}
        sides = matrices | {"other": [each for each in self.parameters() if each not in taken]}
        # Its steps are as long for a noisy gradient as for a sure one, so smaller batches need a lower rate.
        rows = getattr(self.trainer.train_dataloader, "batch_size", None) or plan.batch_size
        lr = plan.lr * min(1.0, rows / min(plan.batch_size, self.n_rows)) ** 0.5
        groups = [{"params": weights, "side": side} for side, weights in sides.items()]
        return Shampoo(groups, lr)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        # After the callbacks' growth step, which must see the model at rest. A resume may skip the epoch's own hook.
        if batch_idx == 0:
            self._start_round()

    def _start_round(self) -> None:
        trainer, later = self.trainer, self.current_epoch > 0
        rescales = later and self._sets_scales
        adapting = [each for each in trainer.optimizers if isinstance(each, Shampoo)]
        # In the last epoch the rate is too low to win back what a falling scale takes.
        settling = later and any(each.in_last_epoch for each in round_schedules(trainer))
        if settling or not (rescales or adapting):
            return
        with self.measuring() as rows:
            if rows is None:
                return
            measured = self._measure(rows, rescales)
        measured = trainer.strategy.broadcast(move_data_to_device(measured, "cpu"))
        for optimizer in adapting:
            optimizer.adapt(measured.whitening.to(self.device), measured.pace)
        for model in (self, *averaged_copies(trainer)) if rescales else ():
            _rescale(model, measured.scale, measured.explained_share)

    @property
    def _sets_scales(self) -> bool:
        learning = all(each.requires_grad for each in self.input_weights)
        return bool(self.schedule == "rounds" and self.regularization and learning)

    def _measure(self, rows: Rows, rescales: bool) -> Measured:
        task, inputs = self.task, self.inputs(rows.x)
        outputs, slopes = self._outputs_and_slopes(inputs, rows)
        constant = task.from_mean(task.mean(outputs).mean(0)).expand_as(outputs)
        loss, base_loss = (
            weighted_mean(task.losses(each, rows.y), rows.weight) for each in (outputs, constant)
        )
        residual, noise = (
            max(float(each), _LEAST_NOISE)
            for each in (task.dispersion(loss), self.noise_of(loss, self.n_rows))
        )
        slopes *= math.sqrt(residual / noise)
        spectrum = Spectrum.of(at_least_float32(inputs), slopes.square().sum(0))
        # Along an axis that the prior decides rather than the rows, longer steps would only fit noise sooner.
        damping = _LEAST_DAMPING + _PRIOR_DAMPING * self.prior_strength * self.precision * noise / self.n_rows
        damping = min(damping, _MOST_DAMPING)
        whitening, scale = spectrum.inverse(damping, centred=False), self.inputs.scale
        share = float((1 - loss / base_loss).nan_to_num().clamp(0, 1))
        if rescales:
            explained = float(base_loss - loss) * self.n_rows / (noise * self.design_effect)
            scale = self._likeliest_scale(spectrum, slopes, explained, share)
            shrunk = pad(self.inputs.scale / scale, (0, spectrum.mean.numel() - len(scale)))
            shrunk = shrunk.view_as(spectrum.mean).to(whitening)
            whitening = whitening * shrunk * shrunk.mT
        # A number that is fitted closely needs steps as fine as its residuals.
        return Measured(scale, share, whitening, min(1.0, max(_LEAST_PACE, _STEP_IN_NOISE_SD * noise**0.5)))

    def _outputs_and_slopes(self, inputs: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        """The squares of the slopes (units, rows) sum to the curvature along each unit's sum, over all rows."""
        shift = inputs.new_zeros(*self.input_weights[0].shape[:-1], len(inputs)).requires_grad_()
        with torch.enable_grad():
            outputs = self.shifted_outputs(inputs, shift)
        draw = self.task.curvature_draw(outputs.detach(), rows.y)
        draw = draw if rows.weight is None else draw * rows.weight.sqrt()[:, None]
        slopes = at_least_float32(torch.autograd.grad(outputs, shift, draw.to(outputs))[0]).flatten(0, -2)
        return outputs.detach(), slopes * math.sqrt(self.n_rows / len(inputs))

    def _likeliest_scale(self, spectrum: Spectrum, slopes: Tensor, explained: float, share: float) -> Tensor:
        """For a model that has taken `explained` nats, which are that `share`, off the training loss of a constant."""
        precision, weight = self.prior_strength * self.precision, self.input_weights[0]
        decided = _decided_weights(spectrum, slopes / math.sqrt(precision))[: self.inputs.width]
        n_decided = float(decided.sum())
        by_chance = explained <= _CHANCE_NATS * n_decided
        if by_chance and self.curve and self.size > self.curve[-1]["size"]:
            return self.inputs.scale  # what has just grown may find a signal that the rest has missed
        # A unit that has just been added has no effect yet, and its weights have not met the prior.
        spent = precision * at_least_float32(weight).flatten(0, -2)[slopes.any(1)].square().sum(0)
        # The weights overstate the signal by the share of the rows that the fit has used up, or by the share of
        # the explained nats that chance accounts for.
        of_chance = 1.0 if by_chance else _CHANCE_NATS * n_decided / explained
        spent *= max(0.0, 1 - max(n_decided * self.design_effect / self.n_rows, of_chance))
        if self.n_outputs > 2:
            spent *= max(1.0, _MANY_CLASS_SLACK + share)
        return likeliest_scale(
            self.inputs, spent.to(self.inputs.scale), decided.to(self.inputs.scale), by_chance
        )


def _decided_weights(inputs: Spectrum, slopes: Tensor) -> Tensor:
    """For each input, how many weights on it the rows decide: Σ c / (c + 1) over curvatures c, in the prior's."""
    of_units = torch.linalg.eigvalsh((slopes @ slopes.T).cpu().double().nan_to_num()).clamp_min(0)
    curvatures = inputs.variances[..., None] * of_units.to(slopes)
    counts: Tensor = inputs.axes.square() @ (curvatures / (curvatures + 1)).sum(2, keepdim=True)
    return counts.flatten()


@torch.no_grad()
def _rescale(model: Any, scale: Tensor, kept: float) -> None:
    scale = scale.to(model.inputs.scale)
    fall = model.inputs.scale / scale
    for weight in model.input_weights:
        weight.mul_(fall.minimum(fall**kept))
    model.inputs.scale.copy_(scale)
