"""Automatic relevance determination: GAL and the mixture learn from the rows how far to trust each input.

All first-layer weights have one Gaussian prior, of precision λ. Each input is multiplied by a scale s, so a small s
acts as a tight prior on the weights that read it. Inputs share a scale in groups: a numeric feature, its piecewise-
linear encoding (its *ramps*), or the one-hot features (*flags*) of a column. Before each round but the first and the
last, each scale takes one fixed-point step towards the maximum of the marginal likelihood (MacKay 1992),

    s² ← s² λ ‖W‖² / k

where W are the weights on the group, and k is their effective degrees of freedom: how many of them the rows determine,
rather than the prior. For k, the loss's curvature is approximated as a Kronecker product over the inputs and the units.
Columns of noise then fade, and so do the ramps of a number that acts linearly. If the model has explained no more than
chance would, all scales fall, and it returns to the base rate.

When a scale rises, its weights are lowered to match, so the outputs do not change. When one falls, they are raised
only in part, the more the better the model fits, and training restores whatever else the rows support.

The same measurement gives the optimizer, `optimizers.shampoo`, the second moments by which it whitens the inputs.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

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
from zoo.models.numerics.blocks import LARGE_SAMPLE
from zoo.models.numerics.precision import TINY, at_least_float32
from zoo.models.optimizers.shampoo import Shampoo, whitening_of
from zoo.models.recipe import Plan, batch_size_for

_MOST_RAMPS = 256  # few, since these models are meant to be fast
_SEARCHED_SHARE = 1 / 6  # of a large table's rows, for the search for new parts: on fewer, growth ends early
_PSEUDO_WEIGHTS = 2.0  # a group's scale is shrunk towards that of its kind, as if by so many more weights
_LARGEST_CHANGE = 2.0  # of a scale in one round, since each estimate is noisy
# The marginal likelihood over-regularises many well-separated classes. So there the estimate of a group's variance is
# multiplied by this plus the explained share of the loss, if that is over 1.
_MULTICLASS_SLACK = 0.5
_LEAST_SCALE = 0.05  # so that a faded input can recover
# On noise, each degree of freedom explains up to one nat, and this leaves a margin. If the model does no better, the
# scales are divided by a factor that undoes more than one round's largest rise.
_CHANCE_NATS, _FALL_BY_CHANCE = 1.2, 3.0
_PRIOR_DAMPING = 60.0  # times the prior's precision for a row; with less damping, many classes overfit
# A close regression needs steps as fine as its residuals, so its learning rate is multiplied by a *pace* that follows
# their standard deviation. With no floor, an exact fit would never end.
_PACE_PER_NOISE_SD, _LEAST_PACE = 1.5, 0.04
_LEAST_STEPS = 12  # of a round: enough for a new part to settle
_LARGE_TABLE, _LEAST_RATE_SHARE, _ROWS_PER_STEP = 20_000, 0.5, 1000  # see `shampoo_plan`


def _next_scale(inputs: Inputs, energy: Tensor, freedom: Tensor, by_chance: bool) -> Tensor:
    """One step of the rule, from each input's `energy` λ ‖W‖² and its degrees of `freedom` k, (inputs,)."""

    def pooled(by: Tensor) -> Sequence[Tensor]:
        index = by.round().long()
        sums = energy.new_zeros(int(index.max()) + 1, 2)
        sums.index_add_(0, index, torch.stack([energy * inputs.scale.square(), freedom], 1))
        return sums[index].unbind(1)

    squares, count = pooled(inputs.kind)
    # A geometric mean with 1, since an arithmetic one would keep a kind that is all noise from fading.
    of_kind = (squares / count).nan_to_num(1.0) ** (count / (count + _PSEUDO_WEIGHTS))
    squares, count = pooled(inputs.group.round() * (RAMP + 1) + inputs.kind)
    scale = ((squares + _PSEUDO_WEIGHTS * of_kind) / (count + _PSEUDO_WEIGHTS)).sqrt()
    # The next layer grows to undo about half of any fall, so a fall is doubled on the log scale.
    change = scale / inputs.scale
    change = change.minimum(change.square()).clamp(1 / _LARGEST_CHANGE, _LARGEST_CHANGE)
    scale = (inputs.scale * change).clamp_min(_LEAST_SCALE) / (_FALL_BY_CHANCE if by_chance else 1)
    return scale.where(scale.isfinite(), inputs.scale)


class Measured(NamedTuple):
    """The next scales, 1 - loss / the loss of a constant, and the arguments of `Shampoo.adapt`."""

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

    #: The prior's standard deviation for a feature's ramps together, as a multiple of that for its linear term.
    ramp_span: ClassVar[float] = 1.0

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
        self.inputs = inputs = self.fitted_inputs(n_features, self.most_bins, _MOST_RAMPS)
        if inputs.n_ramps and (data := self._datamodule()):
            rows_per_ramp = len(data.train_rows.x) * self.informative_share / inputs.n_ramps
            is_ramp = inputs.is_kind(RAMP)
            # Many classes take many units, each of which reads every ramp. Few rows then fit them to noise.
            if n_outputs > 2 and self.most_bins is None and rows_per_ramp < ROWS_PER_BIN:
                self.inputs = self.fitted_inputs(n_features, 0, 0)
                return self.inputs.width
            # Divided by √count, so that the prior variance of a feature's effect does not depend on its bins.
            counts = inputs.sum_by_value(is_ramp.float())[inputs.source.long()]
            inputs.slope[is_ramp] *= self.ramp_span / counts[is_ramp].sqrt()
            # With few rows for each ramp, they start with a smaller span, which the rows may later raise.
            inputs.scale[is_ramp] = min(1.0, math.sqrt(rows_per_ramp / ROWS_PER_BIN) / self.ramp_span)
        return inputs.width

    def sample_rows_for(self, n_rows: int) -> int:
        """The rows on which the callbacks should measure: a search on few of them cannot see a small gain."""
        return min(int(n_rows * _SEARCHED_SHARE), LARGE_SAMPLE)

    def shampoo_plan(self, n_rows: int, lr: float, batches: tuple[int, int], most_steps: int) -> Plan:
        """From the rate for a small table, the limits on a batch, and the most steps of a round on a large one.

        A large table can be fitted more finely. So its steps grow with its rows, and its rate falls slowly, with their
        fourth root.
        """
        lr *= min(1.0, max(_LEAST_RATE_SHARE, (_LARGE_TABLE / max(n_rows, 1)) ** 0.25))
        min_steps = min(max(n_rows // _ROWS_PER_STEP, _LEAST_STEPS), most_steps)
        return Plan(lr, batch_size_for(n_rows, batches, self.plans_for_gpu), min_steps, "shampoo")

    def make_optimizer(self, recipe: Plan) -> torch.optim.Optimizer:
        if recipe.optimizer != "shampoo":
            return super().make_optimizer(recipe)
        incoming = {"params": self.input_weights, "units": -2, "whitened": True}
        return Shampoo.of(self, recipe.lr, incoming, {"params": self.output_weights, "units": -1})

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
        settling = later and round_schedules(trainer).in_last_epoch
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
            max(float(each), TINY) for each in (task.dispersion(loss), self.noise_of(loss, self.n_rows))
        )
        slopes *= math.sqrt(residual / noise)
        spectrum = Spectrum.of(at_least_float32(inputs), slopes.square().sum(0))
        # Along an axis that the prior decides rather than the rows, longer steps would only fit noise sooner.
        damping = _PRIOR_DAMPING * self.prior_strength * self.precision * noise / self.n_rows
        whitening, scale = whitening_of(spectrum, damping), self.inputs.scale
        share = float((1 - loss / base_loss).nan_to_num().clamp(0, 1))
        if rescales:
            explained = float(base_loss - loss) * self.n_rows / (noise * self.design_effect)
            scale = self._updated_scale(spectrum, slopes, explained, share)
            shrunk = pad(self.inputs.scale / scale, (0, spectrum.mean.numel() - len(scale)))
            shrunk = shrunk.view_as(spectrum.mean).to(whitening)
            whitening = whitening * shrunk * shrunk.mT
        return Measured(scale, share, whitening, min(1.0, max(_LEAST_PACE, _PACE_PER_NOISE_SD * noise**0.5)))

    def _outputs_and_slopes(self, inputs: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        """The slopes (units, rows) are random gradients with respect to the first layer's pre-activations.

        Their squares, summed over the rows, estimate the diagonal of the Gauss-Newton matrix.
        """
        shift = inputs.new_zeros(*self.input_weights[0].shape[:-1], len(inputs)).requires_grad_()
        with torch.enable_grad():
            outputs = self.shifted_outputs(inputs, shift)
        draw = self.task.curvature_draw(outputs.detach(), rows.y)
        draw = draw if rows.weight is None else draw * rows.weight.sqrt()[:, None]
        slopes = at_least_float32(torch.autograd.grad(outputs, shift, draw.to(outputs))[0]).flatten(0, -2)
        return outputs.detach(), slopes * math.sqrt(self.n_rows / len(inputs))

    def _updated_scale(self, spectrum: Spectrum, slopes: Tensor, explained: float, share: float) -> Tensor:
        """`explained` is the gain in log-likelihood over a constant, and `share` is 1 - loss / the constant's loss."""
        precision, weight = self.prior_strength * self.precision, self.input_weights[0]
        freedom = _degrees_of_freedom(spectrum, slopes / math.sqrt(precision))[: self.inputs.width]
        total_freedom = float(freedom.sum())
        by_chance = explained <= _CHANCE_NATS * total_freedom
        if by_chance and self.curve and self.size > self.curve[-1]["size"]:
            return self.inputs.scale  # what has just grown may find a signal that the rest has missed
        # A unit that has just been added has no effect yet, and its weights have not met the prior.
        energy = precision * at_least_float32(weight).flatten(0, -2)[slopes.any(1)].square().sum(0)
        # Part of ‖W‖² is fitted noise. It is discounted by the larger of two shares: degrees of freedom / effective
        # rows, and the gain that chance would bring / the gain.
        of_chance = 1.0 if by_chance else _CHANCE_NATS * total_freedom / explained
        energy *= max(0.0, 1 - max(total_freedom * self.design_effect / self.n_rows, of_chance))
        if self.n_outputs > 2:
            energy *= max(1.0, _MULTICLASS_SLACK + share)
        return _next_scale(
            self.inputs, energy.to(self.inputs.scale), freedom.to(self.inputs.scale), by_chance
        )


def _degrees_of_freedom(inputs: Spectrum, slopes: Tensor) -> Tensor:
    """For the weights on each input: Σ c / (c + 1), over the loss's curvatures c as multiples of the prior's."""
    of_units = torch.linalg.eigvalsh((slopes @ slopes.T).cpu().double().nan_to_num()).clamp_min(0)
    curvatures = inputs.variances[..., None] * of_units.to(slopes)
    counts: Tensor = inputs.axes.square() @ (curvatures / (curvatures + 1)).sum(2, keepdim=True)
    return counts.flatten()


@torch.no_grad()
def _rescale(model: Any, scale: Tensor, explained_share: float) -> None:
    """The weights make up for a rise of their scale in full, and for a fall by fall ** explained_share."""
    scale = scale.to(model.inputs.scale)
    fall = model.inputs.scale / scale
    for weight in model.input_weights:
        weight.mul_(fall.minimum(fall**explained_share))
    model.inputs.scale.copy_(scale)
