"""A first layer that can bend along each column, under a prior that the training rows set for each.

    z = s ⊙ [x, ramps(x)]        a ramp rises across one bin of one feature, and is flat outside

All weights on z have one Gaussian prior, of precision λ, so the scale s says how far an input is trusted. Inputs share
a scale in groups: a number, the flags of a column, or the ramps of a feature. Before each round, a group's scale is
set by MacKay's (1992) rule for the prior under which the rows are likeliest,

    s² ← s² λ ‖W‖² / k

where W are the weights on the group, and k counts those of them that the rows decide rather than the prior. k takes the
loss's curvature as the Kronecker product of the inputs' and the units'. Columns of noise fade, and so do the ramps of
a feature that acts linearly. Where a scale rises, W is lowered to match. Where one falls, W stays, and training wins
back only what the rows support.
"""

import math
from abc import abstractmethod
from typing import Any, Self

import torch
from torch import Tensor

from zoo.callbacks.probing.sampling import RowSample
from zoo.callbacks.probing.sandbox import own_randomness
from zoo.callbacks.trainer.internals import averaged_copies
from zoo.datamodules import Rows
from zoo.models.base import Batch
from zoo.models.bins import ROWS_A_BIN, FullPrecision, bin_edges
from zoo.models.blocks import blocks
from zoo.models.precision import at_least_float32
from zoo.models.training import GradientModule
from zoo.options import at_least

_MOST_BINS_IN_ALL = 256
_RAMP_SPAN = 0.5  # beside a standardised feature's 1, so that a bend starts out less trusted than a line
_ROWS_A_RAMP = 10  # with fewer, the ramps start at a lower scale
_UNBOUNDED = 1e30  # finite, since weight averaging may blend it
_NUMBER, _FLAG, _RAMP = range(3)
_SAMPLE_ROWS = 4096
_ROWS_A_SAMPLED_ROW, _MOST_SEARCHED_ROWS = 6, 65_536
# Inputs further apart than this count as uncorrelated, so that the cost follows the width and not its cube.
_INPUTS_AT_ONCE = 384
# A group of few weights leans on the others of its kind, and a kind on the scale 1, as if by so many weights.
_PSEUDO_WEIGHTS = 2.0
_LONGEST_MOVE = 2.0
# With many classes the rule holds a network too tight. This was set by trial.
_MANY_CLASS_SLACK = 1.5
_LEAST_SCALE, _MOST_SCALE = 0.05, 4.0


class ScaledInputs(FullPrecision):
    """Maps rows (rows, features) to their features and then their ramps, each times its scale, (rows, inputs).

    Args:
        n_features: The width of a row. There are no ramps until `fit` or a state dict gives some.

    Attributes:
        source, low, high, centre, slope, scale: An input is (x[source], held within low and high, less centre)
            times slope and scale. All are floats, (inputs,), since weight averaging would truncate integers.
        group, kind: The inputs that share a scale, and whether each is a number, a flag or a ramp.

    Example:
        >>> x = torch.linspace(-1, 1, 100)[:, None]
        >>> ScaledInputs.fit(x, most_bins=4, owners=torch.tensor([0]))(x).shape
        torch.Size([100, 5])
    """

    optional_state = True
    source: Tensor
    low: Tensor
    high: Tensor
    centre: Tensor
    slope: Tensor
    scale: Tensor
    group: Tensor
    kind: Tensor
    features: Tensor

    def __init__(self, n_features: int) -> None:
        super().__init__()
        usual = {"low": -_UNBOUNDED, "high": _UNBOUNDED, "centre": 0, "slope": 1, "scale": 1, "kind": _NUMBER}
        for name, value in usual.items():
            self.register_buffer(name, torch.full((n_features,), float(value)))
        for name in ("source", "group"):
            self.register_buffer(name, torch.arange(float(n_features)))
        self.register_buffer("features", torch.zeros(n_features, 0))  # only its shape is read

    @classmethod
    def fit(cls, x: Tensor, most_bins: int | None, owners: Tensor) -> Self:
        """With ramps for the training rows `x`. `owners` (features,) gives the column that each feature is from."""
        sample, edges, two_valued = bin_edges(x, most_bins, _MOST_BINS_IN_ALL)
        n_features, counts = len(edges), torch.tensor([len(each[1:]) for each in edges])
        low, high = torch.cat([each[:-1] for each in edges]), torch.cat([each[1:] for each in edges])
        source, self = torch.repeat_interleave(counts), cls(n_features)
        self.kind[two_valued] = _FLAG
        self.group[two_valued] = (n_features + owners[two_valued]).to(self.group)
        sums = [block[:, source].clamp_(low, high).sum(0) for block in blocks(sample, len(low))]
        ramps = {
            "source": source,
            "low": low,
            "high": high,
            "centre": torch.stack(sums).sum(0) / len(sample),
            # A feature's ramps together then span the same, however many there are.
            "slope": _RAMP_SPAN / (high - low) / counts[source].sqrt(),
            "scale": torch.full_like(low, min(1.0, len(x) / _ROWS_A_RAMP / max(1, len(low))) ** 0.5),
            "group": source + n_features + len(owners) + int(owners.max()),
            "kind": torch.full_like(low, _RAMP),
        }
        for name, values in ramps.items():
            setattr(self, name, torch.cat([getattr(self, name), values.to(low)]))
        return self

    @property
    def n_features(self) -> int:
        return len(self.features)

    @property
    def width(self) -> int:
        return len(self.scale)

    def forward(self, x: Tensor) -> Tensor:
        if self.width == self.n_features:
            return x * self.scale.to(x)
        # With the rows last, picking features copies whole lines of memory.
        picked = x.T.to(self.scale).contiguous().index_select(0, self.source.round().long())
        picked.clamp_(self.low[:, None], self.high[:, None]).sub_(self.centre[:, None])
        return picked.mul_((self.slope * self.scale)[:, None]).T.to(x)

    def by_feature(self, weights: Tensor) -> Tensor:
        """How strongly `weights` (..., inputs) read each feature, its ramps included, (..., features)."""
        squares = (weights.to(self.scale) * self.scale).square()
        sums = squares.new_zeros(*squares.shape[:-1], self.n_features)
        return sums.index_add_(-1, self.source.round().long(), squares).sqrt()

    def likeliest_scale(self, spent: Tensor, decided: Tensor) -> Tensor:
        """From each input's λ ‖W‖² and its k, (inputs,)."""

        def pooled(by: Tensor, otherwise: Tensor | float) -> Tensor:
            index = by.round().long()
            sums = spent.new_zeros(int(index.max()) + 1, 2)
            sums.index_add_(0, index, torch.stack([spent * self.scale.square(), decided], 1))
            return (sums[index, 0] + _PSEUDO_WEIGHTS * otherwise) / (sums[index, 1] + _PSEUDO_WEIGHTS)

        scale = pooled(self.group, pooled(self.kind, 1.0)).sqrt()
        # The next layer makes up for half of any shrinking, so that goes twice as far.
        change = scale / self.scale
        scale = self.scale * change.minimum(change.square()).clamp(1 / _LONGEST_MOVE, _LONGEST_MOVE)
        return scale.clamp(_LEAST_SCALE, _MOST_SCALE).where(scale.isfinite(), self.scale)


class RelevanceModule(GradientModule):
    """A model whose first layers read `inputs`. Their scales are set in rounds, while there is a prior.

    Args:
        bins: The most piecewise-linear bins for a feature, fitted on the DataModule's training rows. By default,
            more the more rows there are for each feature. 0 switches them off.
    """

    def __init__(self, bins: int | None = None, **training: Any) -> None:
        super().__init__(**training)
        self.most_bins = bins if bins is None else at_least("bins", bins, 0)
        self.register_load_state_dict_pre_hook(_default_inputs)  # type: ignore[no-untyped-call]

    @property
    @abstractmethod
    def input_weights(self) -> list[Tensor]:
        """The parameters (..., inputs) that read `inputs`. The scales are measured on the first."""

    @property
    @abstractmethod
    def precision(self) -> float:
        """Of the Gaussian prior on the first of `input_weights`."""

    @abstractmethod
    def shifted_outputs(self, inputs: Tensor, shift: Tensor) -> Tensor:
        """The outputs, with `shift` (..., rows) added to the sums that the first of `input_weights` make."""

    @property
    def n_features(self) -> int:
        return self.inputs.n_features

    def build_inputs(self, n_features: int, n_outputs: int) -> int:
        """Makes `inputs`, and gives their number."""
        self.inputs = ScaledInputs(n_features)
        if data := self._datamodule():
            x, owners = data.train_rows.x, data.schema.encoder.owners
            self.inputs = ScaledInputs.fit(x, self.most_bins, owners)
            # Many classes take many units, each of which reads every ramp. Few rows then fit them to noise.
            crowded = n_outputs > 2 and len(x) < ROWS_A_BIN * (self.inputs.width - n_features)
            if crowded and self.most_bins is None:
                self.inputs = ScaledInputs.fit(x, 0, owners)
        return self.inputs.width

    def sample_rows_for(self, n_rows: int) -> int:
        """The rows on which the callbacks should measure: a search on few of them cannot see a small gain."""
        return min(n_rows // _ROWS_A_SAMPLED_ROW, _MOST_SEARCHED_ROWS)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        # After the callbacks' growth step, which must see the model at rest. A resume may skip the epoch's own hook.
        if batch_idx == 0 and self.current_epoch and self._sets_scales:
            with own_randomness(f"scales {self.current_epoch}", self.device), torch.no_grad():
                if probe := RowSample(self.trainer, self.trainer.train_dataloader, _SAMPLE_ROWS, 0).probe():
                    with probe.trial():
                        scale = self._measure_scale(self.sampled_rows(probe))
                    scale = self.trainer.strategy.broadcast(scale.cpu())
                    for model in (self, *averaged_copies(self.trainer)):
                        _rescale(model, scale)

    @property
    def _sets_scales(self) -> bool:
        learning = all(each.requires_grad for each in self.input_weights)
        return bool(self.schedule == "rounds" and self.regularization and learning and len(self.inputs.group))

    def _measure_scale(self, rows: Rows) -> Tensor:
        inputs, weight = self.inputs(rows.x), self.input_weights[0]
        shift = inputs.new_zeros(*weight.shape[:-1], len(inputs)).requires_grad_()
        with torch.enable_grad():
            outputs = self.shifted_outputs(inputs, shift)
        draw = self.task.curvature_draw(outputs.detach(), rows.y)
        draw = draw if rows.weight is None else draw * rows.weight.sqrt()[:, None]
        slopes = at_least_float32(torch.autograd.grad(outputs, shift, draw.to(outputs))[0]).flatten(0, -2)
        precision = self.regularization * self.precision
        slopes *= math.sqrt(self.n_rows / len(inputs) / precision)
        decided = _decided_weights(at_least_float32(inputs), slopes)
        # A unit that has just been added has no effect yet, and its weights have not met the prior.
        spent = precision * at_least_float32(weight).flatten(0, -2)[slopes.any(1)].square().sum(0)
        # The fit has used up a share of the rows, so the residuals understate the noise.
        spent *= max(0.0, 1 - float(decided.sum()) / self.n_rows)
        if self.n_outputs > 2:
            spent *= _MANY_CLASS_SLACK
        return self.inputs.likeliest_scale(spent.to(self.inputs.scale), decided.to(self.inputs.scale))


def _decided_weights(inputs: Tensor, slopes: Tensor) -> Tensor:
    """For each of `inputs` (rows, inputs), how many weights on it the rows decide: Σ c / (c + 1) over curvatures c.

    The squares of `slopes` (units, rows) are the loss's curvature along each unit's sum, in units of the prior's.
    """
    shares = slopes.square().sum(0)
    shares = shares / shares.sum().clamp_min(torch.finfo(shares.dtype).tiny)
    inputs = (inputs - shares @ inputs).mul_(shares.sqrt()[:, None])
    of_units = torch.linalg.eigvalsh((slopes @ slopes.T).cpu().double().nan_to_num()).clamp_min(0)
    counts = []
    for some in inputs.tensor_split(math.ceil(inputs.shape[1] / _INPUTS_AT_ONCE), 1):
        of_inputs, directions = torch.linalg.eigh((some.T @ some).cpu().double().nan_to_num())
        curvatures = of_inputs.clamp_min(0)[:, None] * of_units
        counts.append(directions.square() @ (curvatures / (curvatures + 1)).sum(1))
    return torch.cat(counts)


def _rescale(model: Any, scale: Tensor) -> None:
    scale = scale.to(model.inputs.scale)
    for weight in model.input_weights:
        weight.mul_((model.inputs.scale / scale).clamp_max(1))
    model.inputs.scale.copy_(scale)


def _default_inputs(model: RelevanceModule, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """The weights of 0.1.0 read the features as they are, and with no groups they go on doing so."""
    weight = model.input_weights[0]
    name = next(name for name, each in model.named_parameters() if each is weight)
    if prefix + name in state_dict and f"{prefix}inputs.scale" not in state_dict:
        model.inputs = ScaledInputs(weight.shape[-1]).to(weight)
        model.inputs.group = model.inputs.group[:0]
        state_dict.update(model.inputs.state_dict(prefix=f"{prefix}inputs."))
