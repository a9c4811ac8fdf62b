"""The GAL ("grow and learn") network: one hidden layer whose width the callbacks decide.

    z         = the inputs: x and its ramps (`zoo.models.inputs`), each with a learnt scale (`zoo.models.relevance`)
    outputs   = link(V f(W z + b) + c)          link: log-softmax for classes, nothing for a number
    objective = mean loss + λ (‖W‖² + ‖V‖²) / (2 rows)

The prior's precision λ only sets where the scales start. Units are found and removed by the search that serves any
pair of dense layers, in `zoo.callbacks.layers.pair`. With fewer units than classes, the hidden layer is a bottleneck:
it may fit the training rows and still lose what tells new rows apart. So the units up to one for each class are judged
by their mean gain, and are added and removed together.
"""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from zoo.callbacks import GainPolicy, Offer, Probe, UnitInsertion
from zoo.callbacks.edits import assign
from zoo.callbacks.layers.pair.layout import Activation, Layout
from zoo.callbacks.layers.pair.pair import LinearPair
from zoo.callbacks.options import at_least, one_of
from zoo.callbacks.protocols import GrowthInit, Ranking
from zoo.models.base import weighted_mean
from zoo.models.monotone import Constraints, SignRule, checked, output_directions
from zoo.models.numerics.blocks import MOST_CPU_BATCH, MOST_PARTS
from zoo.models.numerics.precision import exact_affine
from zoo.models.recipe import Plan
from zoo.models.relevance import RelevanceModule

_ACTIVATIONS: dict[str, Activation] = {
    "silu": torch.nn.functional.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
}

# A small network's step is cheap, and mostly overhead on fewer rows.
_LR, _BATCHES, _MOST_STEPS = 0.06, (2048, MOST_CPU_BATCH), 30
_PRECISION_PER_INPUT = 0.03  # keeps the prior variance of a unit's sum the same for any number of features
_FEW_ROWS = 450  # on a table of this size the prior is twice as tight
_MOST_PRECISION = 5.0  # under a tighter prior, no signal could get started
_REGRESSION_PRECISION = 4.0  # a standardised number spans less than logits do
_FIRST_WEIGHTS = 0.3  # small, since a round has few steps in which to unlearn them


class GALNetwork(RelevanceModule):
    """A network of one hidden layer. `forward` maps (rows, n_features) to (rows, n_outputs).

    Args:
        n_features: The width of a row. By default the DataModule gives it.
        n_outputs: The number of classes, or 1 for regression. By default the DataModule gives it.
        initial_hidden: The hidden units to start with, or the `max_hidden` of `UnitInsertion` if fewer.
        activation: The hidden units' function.
        bins: The most piecewise-linear bins for a feature, fitted on the DataModule's training rows. By default,
            more the more rows there are for each feature. 0 switches them off.
        monotonic_cst: The columns of numbers along which the prediction, or the second class's probability, may only
            rise (1) or only fall (-1), whatever the others hold: a dict by name, or a list with 0 for a free column.
            SiLU, which dips below zero, is then replaced by tanh.
        optimizer: "adam", or "sgd" with momentum 0.9. By default Shampoo; see `recipe_for`.
        lr: The peak learning rate, of Adam unless `optimizer` is set. By default it follows from the data.
        schedule: "rounds" stops the run once the size is settled. "constant" keeps the rate until `max_epochs`.
        regularization: Scales the prior's penalty. 0 switches it off.
        loss, quantile, tweedie_power: For a number: "squared", "absolute", "quantile", "poisson" or "tweedie", and
            the quantile or the power that goes with it.
        plan_for: "cpu" or "gpu": whose batch size and rate to train with. By default those of the Trainer's device.

    Example:
        >>> network = GALNetwork(n_features=4, n_outputs=3)
        >>> network.size, network(torch.zeros(5, 4)).shape
        (2, torch.Size([5, 3]))
    """

    size_unit = "units"
    # Each new unit is chosen for its fit, and with a wider span it would fit noise in the ramps.
    ramp_span = 0.5

    def __init__(
        self,
        n_features: int = 0,
        n_outputs: int = 0,
        initial_hidden: int = 2,
        activation: Literal["silu", "tanh", "sigmoid", "relu"] = "silu",
        bins: int | None = None,
        monotonic_cst: Constraints | None = None,
        **training: Any,
    ) -> None:
        super().__init__(bins, **training)
        self.monotonic_cst = monotonic_cst = checked(monotonic_cst)
        self.save_hyperparameters()
        self.initial_hidden = at_least("initial_hidden", initial_hidden, 1)
        if initial_hidden > MOST_PARTS:
            raise ValueError(f"initial_hidden must be at most {MOST_PARTS:,}, not {initial_hidden!r}.")
        self.activation = _ACTIVATIONS[one_of("activation", activation, _ACTIVATIONS)]
        if monotonic_cst and n_features:
            raise ValueError(
                "monotonic_cst needs the columns of one of zoo.datamodules. Leave n_features out."
            )
        if monotonic_cst and activation == "silu":
            self.activation = torch.tanh
        self.build(n_features, n_outputs)

    def build(self, n_features: int, n_outputs: int) -> None:
        bound = _FIRST_WEIGHTS * max(n_features, 1) ** -0.5
        units = min([self.initial_hidden, *self.limits(UnitInsertion, "max_hidden")])
        self.hidden = uniform_linear(self.build_inputs(n_features, n_outputs), units, bound)
        self.output = uniform_linear(units, n_outputs, units**-0.5)
        assign(self.output, "bias", self.base_scores(n_outputs))

    @property
    def n_outputs(self) -> int:
        return len(self.output.weight)

    @property
    def n_hidden(self) -> int:
        return len(self.hidden.weight)

    @property
    def size(self) -> int:
        return self.n_hidden

    @property
    def row_cells(self) -> int:
        return max(self.n_hidden, self.inputs.width)

    @property
    def input_weights(self) -> list[Tensor]:
        return [self.hidden.weight]

    @property
    def output_weights(self) -> list[Tensor]:
        return [self.output.weight]

    def forward(self, x: Tensor) -> Tensor:
        sums = self.hidden(inputs := self.inputs(x))
        # Pruning and weight averaging may turn a unit's direction between two steps.
        for rule in () if self.training else self.sign_rules():
            sums = sums - inputs @ (rule.weight * rule.broken_by(rule.weight)).T
        return self._outputs(sums)

    def shifted_outputs(self, inputs: Tensor, shift: Tensor) -> Tensor:
        return self._outputs(self.hidden(inputs) + shift.T)

    def _outputs(self, sums: Tensor) -> Tensor:
        return self.task.link(self.output(self.activation(sums)))

    def sign_rules(self) -> list[SignRule]:
        """A unit's direction is that in which it moves the answer. A new one moves nothing yet, and is free."""
        if not self.monotonic_cst:
            return []
        outgoing = self.output.weight.detach()
        units = (output_directions(self.n_outputs, outgoing) @ outgoing).sign()
        return [SignRule(self.hidden.weight, units, self.inputs.direction * units.abs()[:, None])]

    def penalty(self) -> Tensor:
        squares = self.hidden.weight.square().sum() + self.output.weight.square().sum()
        return squares * (self.precision / 2) + self.inputs.penalty()

    def plan(self, n_rows: int) -> Plan:
        return self.shampoo_plan(n_rows, _LR, _BATCHES, _MOST_STEPS)

    def propose_units(self, probe: Probe, *, limit: int, init: GrowthInit, priced: bool) -> Offer:
        return self._pair(probe).propose_units(probe, limit=limit, init=init, priced=priced)

    def propose_removals(self, probe: Probe, *, ranking: Ranking = "loss") -> Offer:
        return self._pair(probe).propose_removals(probe, ranking=ranking)

    @property
    def precision(self) -> float:
        """Of the Gaussian prior on a weight: tighter the more inputs a unit sums, and on a small table."""
        for_few_rows = 1 + _FEW_ROWS / max(self.n_rows * self.informative_share, 1)
        precision = _PRECISION_PER_INPUT * max(self.n_features - 1, 1) * for_few_rows
        return min(precision * (_REGRESSION_PRECISION if self.n_outputs == 1 else 1), _MOST_PRECISION)

    def growth_policy(self, price: float) -> GainPolicy:
        """A second stalled round is allowed where one may hide progress.

        Without ramps, a bend may take several units before any of them pays. And under a GPU's plan, the first round
        leaves the next little to show.
        """
        return GainPolicy(price, patience=1 if self.inputs.n_ramps and not self.plans_for_gpu else 2)

    def _pair(self, probe: Probe) -> LinearPair:
        full_rank = self.n_outputs if self.n_outputs > 2 else 1
        pair = partial(LinearPair, self.hidden, self.output, Layout(self.activation), full_rank=full_rank)
        # As the head of someone else's module, this one has neither the loss nor its penalty.
        if probe.module is not self:
            return pair()
        _, y, weight = self.sampled_rows(probe)

        def loss_of(scores: Tensor) -> Tensor:
            return weighted_mean(self.task.losses(self.task.link(scores), y), weight) * len(y)

        noise = self.noise_of(torch.tensor(probe.score().loss), probe.n_rows) if self.n_outputs == 1 else 1.0
        return pair(self.prior_strength * self.precision * float(noise), loss_of=loss_of)


class RowsLastLinear(nn.Linear):
    """A Linear whose product has the rows last, as the ramps lie in memory. For a few units it is far faster."""

    def forward(self, x: Tensor) -> Tensor:
        return exact_affine(self.bias[:, None], self.weight, x.T).T if x.ndim == 2 else super().forward(x)


def uniform_linear(n_inputs: int, n_outputs: int, bound: float) -> nn.Linear:
    """A Linear with weights uniform in ±`bound` and zero biases. It may have no inputs or outputs yet."""
    layer = RowsLastLinear(1, 1, device="meta").to_empty(device=torch.get_default_device())
    assign(layer, "weight", torch.empty(n_outputs, n_inputs).uniform_(-bound, bound))
    assign(layer, "bias", torch.zeros(n_outputs))
    return layer
