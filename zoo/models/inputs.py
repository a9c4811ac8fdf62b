"""The input layer of the gradient models: the encoded features, and a piecewise-linear encoding of each number.

A number's range is cut into bins at its quantiles. Each bin gives one more input, a *ramp*, which is flat below the
bin, rises linearly across it, and is flat above it (Gorishniy, Rubachev and Babenko 2022). A weighted sum of ramps is
any piecewise-linear curve, so a model's first layer can bend along a single column.

For a feature with the bins [-1, 0] and [0, 2], before centring:

    feature    -2     -0.5    1      3
    inputs     -2     -0.5    1      3       the feature itself
                0      0.5    1      1       the first ramp
                0      0      0.5    1       the second ramp

The soft tree bypasses the layer, so that its rules stay readable. The ensemble adds two more kinds of input, which
`ensemble.inputs` explains. `zoo.datamodules.encoding` describes how a table's columns become features.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from zoo.callbacks.edits import Edit, reslice
from zoo.datamodules import Feature
from zoo.models.embeddings import WIDTH, Codes, looked_up, prior_penalty
from zoo.models.monotone import SignRule, feature_directions
from zoo.models.numerics.blocks import CACHE, LARGE_SAMPLE, blocks, evenly_spaced
from zoo.models.numerics.precision import exact_product
from zoo.models.training import GradientModule

NUMBER, FLAG, RAMP = range(3)
"""The kinds of input. A flag is a feature with at most two values, such as one level of a category."""

ROWS_PER_BIN = 30  # by default, over the bins of all features together
_FEWEST_BINS, MOST_BINS = 6, 48  # for one feature: enough for a bend, and as fine as still lowers the error
MOST_RAMPS = 800  # of all features together, which bounds the time of a step
_NARROWEST_BIN = 2**-7  # a narrower one would magnify rounding errors
_UNBOUNDED = 1e30  # finite, because weight averaging may blend it
_PER_INPUT = "source", "low", "high", "centre", "slope", "scale", "spread", "kind", "group", "direction"


class Inputs(nn.Module):
    """Maps encoded rows (rows, features) to inputs (rows, inputs).

        input = (clamp(value[source], low, high) - centre) * slope * scale

    The values are the features, followed by any `components`. The inputs are these values, followed by the ramps.
    To build one for a table, `add` what it needs and then call `centre_on`, or let `InputsModule` do both.

    Args:
        n_features: The width of a row. At first the inputs equal the features.
        bypass: Whether to hold no entries at all, and so pass the features on at no cost.

    Attributes:
        components: (components, features) Weighted sums of the features that count as further values.
        peaks: The last inputs, one for each of these, read their value's distance from it in place of the value.
        codes, table: Those of `zoo.models.embeddings`. The table (1, lines, width) is a parameter unless it is empty.
            Its vectors are added to the last inputs. It stays empty in the ensemble, whose members have their own.
        source, low, high, centre, slope: (inputs,) The terms of the formula.
        scale: (inputs,) A factor that starts at 1, and that a model may adjust as it trains.
        spread: (inputs,) The standard deviation on the rows of `centre_on`.
        kind: (inputs,) `NUMBER`, `FLAG` or `RAMP`.
        group: (inputs,) Numbers the inputs that carry the same information, such as a column's flags or a number and
            its ramps. A feature that was derived from a column, such as a date's weekday, has a group of its own.
        direction: (inputs,) Which way the answer must go as the input rises, as in `zoo.models.monotone`.

    All are floats, because weight averaging would truncate integers.

    Example:
        >>> inputs = Inputs(n_features=1)
        >>> inputs.add_ramps(torch.linspace(-1, 1, 101)[:, None], numbers=[0], n_bins=2)
        >>> inputs(torch.tensor([[-2.0], [0.5]]))
        tensor([[-2.0000,  0.0000,  0.0000],
                [ 0.5000,  1.0000,  0.5000]])
    """

    components: Tensor
    peaks: Tensor
    table: Tensor
    source: Tensor
    low: Tensor
    high: Tensor
    centre: Tensor
    slope: Tensor
    scale: Tensor
    spread: Tensor
    kind: Tensor
    group: Tensor
    direction: Tensor

    def __init__(self, n_features: int, bypass: bool = False) -> None:
        super().__init__()
        self.components, self.peaks = nn.Buffer(torch.zeros(0, n_features)), nn.Buffer(torch.zeros(0))
        for name in _PER_INPUT:
            setattr(self, name, nn.Buffer(torch.zeros(0)))
        self.add(torch.arange(0 if bypass else n_features))
        self.codes, self.table = Codes(), nn.Buffer(torch.zeros(1, 0, WIDTH))
        self.register_load_state_dict_post_hook(_learn_loaded_table)  # type: ignore[no-untyped-call]

    @classmethod
    def of(cls, x: Tensor, features: Sequence[Feature], directions: Tensor) -> tuple[Self, list[int]]:
        """The `features` with their kinds and groups, and those of them that are worth bending along.

        A target statistic is not: its fine detail is the noise of other rows' labels.
        """
        self, is_flag = cls(len(features)), ((x == x.amin(0)) | (x == x.amax(0))).all(0)
        keys = [(each.column, each.role if each.derived else None) for each in features]
        groups = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        self.group = self.group.new_tensor([groups[key] for key in keys])
        self.kind[is_flag] = FLAG
        self.codes, self.direction = Codes(features), directions
        is_code = torch.tensor([each.role == "code" for each in features])
        self.low[is_code] = self.high[is_code] = 0  # a code is only looked up
        bends = [each.role not in ("statistic", "code") for each in features]
        return self, [at for at, each in enumerate(bends) if each and not is_flag[at]]

    @property
    def n_features(self) -> int:
        return self.components.shape[1]

    @property
    def n_values(self) -> int:
        return self.n_features + len(self.components)

    @property
    def width(self) -> int:
        """The number of inputs."""
        return len(self.source) or self.n_features

    @property
    def n_ramps(self) -> int:
        return int(self.is_kind(RAMP).sum())

    def is_kind(self, kind: int) -> Tensor:
        return self.kind.round() == kind

    def forward(self, x: Tensor) -> Tensor:
        if not len(self.source):
            return x
        # The work is done with the rows last, where picking a feature copies one run of memory.
        values = x.T.to(self.slope)
        if len(self.components):
            values = torch.cat([values, exact_product(self.components, values)])
        inputs = values.contiguous().index_select(0, self.source.round().long())
        if len(self.peaks):
            inputs[-len(self.peaks) :].sub_(self.peaks[:, None]).abs_()
        # One clamp between two tensors takes four times as long as these two.
        inputs.clamp_min_(self.low[:, None]).clamp_max_(self.high[:, None]).sub_(self.centre[:, None])
        if self.table.numel():
            vectors = looked_up(self.table, self.codes(x))[0]
            inputs[-len(vectors) :] += vectors
        return inputs.mul_((self.slope * self.scale)[:, None]).T.to(x)

    def add(self, source: Tensor, **terms: Tensor | float) -> None:
        """Appends inputs that read the values at `source`. Unless `terms` say otherwise, they pass them on."""
        plain = {"low": -_UNBOUNDED, "high": _UNBOUNDED, "centre": 0, "slope": 1, "scale": 1, "spread": 1}
        values = {"source": source, "kind": NUMBER, "group": source, "direction": 0, **plain, **terms}
        for name in _PER_INPUT:
            setattr(self, name, torch.cat([getattr(self, name), torch.zeros(len(source)) + values[name]]))

    def add_ramps(self, x: Tensor, numbers: Sequence[int], n_bins: int) -> None:
        """At most `n_bins` for each of the features `numbers`, placed by the rows `x`."""
        if numbers and n_bins > 1:
            edges = [_edges(x[:, feature].to(self.low), n_bins) for feature in numbers]
            source = torch.tensor(numbers).repeat_interleave(torch.tensor([len(each) - 1 for each in edges]))
            low, high = torch.cat([each[:-1] for each in edges]), torch.cat([each[1:] for each in edges])
            self.add(
                source,
                low=low,
                high=high,
                centre=low,
                slope=1 / (high - low),
                kind=RAMP,
                group=self.group[source],
                direction=self.direction[source],
            )

    def add_embeddings(self) -> None:
        """Appends the inputs that the table's vectors fill. They must be the last."""
        if self.codes.n_columns:
            source = self.codes.digits.repeat_interleave(WIDTH)
            self.add(source, low=0, high=0, group=self.group[source.long()])
            self.table = nn.Parameter(torch.zeros(1, self.codes.n_lines, WIDTH))

    def penalty(self) -> Tensor | float:
        """Minus the log prior of the embeddings."""
        return prior_penalty(self.table) if self.table.numel() else 0.0

    def centre_on(self, x: Tensor) -> None:
        """Gives each input a mean of zero on the rows `x`, and measures its `spread` there."""
        pieces = map(self, blocks(x.to(self.slope), self.width, CACHE))
        sums = torch.stack([torch.stack([each.sum(0), each.square().sum(0)]) for each in pieces]).sum(0)
        mean, mean_square = sums / len(x)
        self.centre, self.spread = (
            self.centre + mean / (self.slope * self.scale),
            (mean_square - mean.square()).clamp_min(0).sqrt(),
        )

    def sum_by_value(self, per_input: Tensor) -> Tensor:
        """Adds up (..., inputs) over each value and its ramps, to (..., values)."""
        by_input = per_input.movedim(-1, 0)  # adding whole rows is far faster
        sums = by_input.new_zeros(self.n_values, *by_input.shape[1:])
        return sums.index_add(0, self.source.round().long(), by_input).movedim(0, -1)

    def by_feature(self, weights: Tensor) -> Tensor:
        """How strongly `weights` (..., inputs) read each feature, its ramps included, (..., features)."""
        return self.sum_by_value((weights.to(self.scale) * self.scale).square()).sqrt()

    def keeping(self, stays: Tensor) -> Edit:
        """The edit that leaves only the inputs where `stays` is true."""
        peaks = stays[len(stays) - len(self.peaks) :]
        edit = [reslice(self, name, keep=stays.nonzero()[:, 0]) for name in _PER_INPUT]
        return [*edit, reslice(self, "peaks", keep=peaks.nonzero()[:, 0])]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Ignores a cast to half precision, which would shift narrow bins."""

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return converted if converted.element_size() >= 4 else tensor.to(converted.device)

        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        return self


class InputsModule(GradientModule):
    """A gradient model whose first layer reads `inputs`."""

    inputs: Inputs

    @property
    def n_features(self) -> int:
        return self.inputs.n_features

    @property
    def n_inputs(self) -> int:
        return self.inputs.width

    @property
    def learns_embeddings(self) -> bool:
        """Not if the user has given `n_features`, since the layer is then built without the data."""
        return not self.hparams.get("n_features")

    def sign_rules(self) -> list[SignRule]:
        """What `monotonic_cst` demands of the weights, in a model that takes it."""
        return []

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        for rule in self.sign_rules():
            rule.drop_blocked_gradient()

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, *args: Any, **options: Any) -> None:
        super().optimizer_step(epoch, batch_idx, optimizer, *args, **options)
        # The ensemble's pruning reorders its units, and is followed only by a step that moves nothing.
        if self.monotonic_cst and any(group["lr"] for group in optimizer.param_groups):
            for rule in self.sign_rules():
                rule.project()

    def fitted_inputs(self, n_features: int, bins: int | None, most_ramps: int = MOST_RAMPS) -> Inputs:
        """With `bins` for each number, or by default `default_bins`. Without a DataModule there are none."""
        if (data := self._datamodule()) is None:
            return Inputs(n_features)
        sample = evenly_spaced(data.train_rows.x, LARGE_SAMPLE)
        inputs, numbers = Inputs.of(
            sample, data.schema.encoder.features, feature_directions(self.monotonic_cst, data.schema)
        )
        if bins is None:
            n_rows = round(len(data.train_rows.x) * self.informative_share)
            bins = default_bins(n_rows, len(numbers), most_ramps)
        inputs.add_ramps(sample, numbers, bins)
        inputs.centre_on(sample)
        inputs.add_embeddings()
        return inputs


def default_bins(
    n_rows: int, n_numbers: int, most_ramps: int = MOST_RAMPS, fewest: int = _FEWEST_BINS
) -> int:
    """The bins for each number: more on more rows, within `most_ramps` in all."""
    n_numbers = max(1, n_numbers)
    return min(max(fewest, n_rows // (ROWS_PER_BIN * n_numbers)), MOST_BINS, most_ramps // n_numbers)


def _learn_loaded_table(inputs: Inputs, _: object) -> None:
    if inputs.table.numel() and not isinstance(inputs.table, nn.Parameter):
        inputs.table = nn.Parameter(inputs.table)


def _edges(column: Tensor, n_bins: int) -> Tensor:
    """Quantiles in which a value weighs the root of its count, so a column of mostly zeros has bins for the rest."""
    values, counts = column.unique(return_counts=True)
    reached = counts.sqrt().cumsum(0)
    wanted = torch.linspace(0, float(reached[-1]), n_bins + 1)
    edges: Tensor = values[torch.searchsorted(reached, wanted).clamp(max=len(values) - 1)]
    edges = (edges / _NARROWEST_BIN).round().unique()
    return edges * _NARROWEST_BIN
