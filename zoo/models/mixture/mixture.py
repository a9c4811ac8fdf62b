"""The hierarchical mixture of experts of Jordan and Jacobs (1994): a soft tree whose leaves are small networks.

    z        = the inputs: x and its ramps (`zoo.models.inputs`), each with a learnt scale (`zoo.models.relevance`)
    π_e(x)   = Π sigmoid(±gate_g(z))                   over the gates on the path to expert e
    P(y | x) = Σ_e π_e(x) softmax(expert_e(z))         for a number, Σ_e π_e(x) expert_e(z)

All gates run as one batched product, and so do all experts. Their weights have Gaussian priors.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from zoo.callbacks import GainPolicy, Offer, Probe
from zoo.callbacks.protocols import Ranking
from zoo.models.mixture.hard_router import HardRouter
from zoo.models.mixture.perceptrons import Perceptrons, Weights, random_weights, squares
from zoo.models.numerics.blocks import LEAST_BATCH
from zoo.models.numerics.precision import CERTAIN_LOGIT, NEGLIGIBLE, TINY, at_least_float32
from zoo.models.optimizers.short_fit import minimise
from zoo.models.recipe import LARGE_BATCHES, Plan
from zoo.models.relevance import RelevanceModule
from zoo.models.trees.gated import NEW_GATE_SHARPNESS, GatedTree
from zoo.models.trees.routing import Router
from zoo.models.trees.search import Cut, LeafSearch, Splits
from zoo.models.trees.topology import Topology

MOST_DEPTH = 10
MOST_HIDDEN = 1024

# It starts with far more weights than GAL, and so takes more steps on a large table.
_LR, _MOST_STEPS = 0.1, 150
# The precisions of the Gaussian priors on a weight. A row tells less with two classes than with more, and a
# standardised number spans less than logits do.
_EXPERT_PRECISION, _TWO_CLASS_PRECISION, _REGRESSION_PRECISION = 0.5, 1.5, 12.0
_GATE_SHARE = 0.25  # of the experts' precision: a gate must be able to grow sharp

# The trial fit of a split takes as many steps as a round. At a higher rate, a gate with hidden units may lose its cut.
_TRIAL_LR = 0.03
_LINEAR_TRIES, _LINEAR_STEPS = 4, 25  # linear experts depend more on their gate, and are cheap to fit
_HELD_OUT_SHARE = 0.25  # of the rows, on which a trial split is judged
_MOST_CUTS = 64  # each one is priced afresh, which takes time


class HierarchicalMixtureOfExperts(RelevanceModule, GatedTree):
    """Gates over experts, each a small network. `forward` maps (rows, n_features) to (rows, n_outputs).

    Args:
        n_features: The width of a row. By default the DataModule gives it.
        n_outputs: The number of classes, or 1 for regression. By default the DataModule gives it.
        depth: The depth of the complete tree to start with, within the limits of `TreeDeepening`.
        expert_hidden: The ReLU units of each expert. With 0 the experts are linear.
        gate_hidden: The tanh units of each gate. With 0 the gates are linear.
        dropout: The chance that, in training, a gate drops one of its two subtrees for a row (İrsoy and
            Alpaydın 2021).
        bins: The most piecewise-linear bins for a feature, fitted on the DataModule's training rows. By default,
            more the more rows there are for each feature. 0 switches them off.
        optimizer: "adam", or "sgd" with momentum 0.9. By default Shampoo; see `recipe_for`.
        lr: The peak learning rate, of Adam unless `optimizer` is set. By default it follows from the data.
        schedule: "rounds" stops the run once the size is settled. "constant" keeps the rate until `max_epochs`.
        regularization: Scales the prior's penalty. 0 switches it off.
        loss, quantile, tweedie_power: For a number: "squared", "absolute", "quantile", "poisson" or "tweedie", and
            the quantile or the power that goes with it.
        plan_for: "cpu" or "gpu": whose batch size and rate to train with. By default those of the Trainer's device.

    Example:
        >>> mixture = HierarchicalMixtureOfExperts(n_features=4, n_outputs=3)
        >>> mixture.n_experts, mixture(torch.zeros(5, 4)).shape
        (2, torch.Size([5, 3]))
    """

    size_unit = "experts"

    def __init__(
        self,
        n_features: int = 0,
        n_outputs: int = 0,
        depth: int = 1,
        expert_hidden: int = 32,
        gate_hidden: int = 0,
        dropout: float = 0.0,
        bins: int | None = None,
        **training: Any,
    ) -> None:
        super().__init__(bins, **training)
        self.save_hyperparameters()
        for name, value, most in (
            ("depth", depth, MOST_DEPTH),
            ("expert_hidden", expert_hidden, MOST_HIDDEN),
            ("gate_hidden", gate_hidden, MOST_HIDDEN),
            ("dropout", dropout, 1),
        ):
            if not 0 <= value <= most:
                raise ValueError(f"{name} must be from 0 to {most}, not {value!r}.")
        self.initial_depth, self.dropout = depth, dropout
        self._hidden = gate_hidden, expert_hidden
        self.build(n_features, n_outputs)

    def build(self, n_features: int, n_outputs: int) -> None:
        topology = self.starting_topology(self.initial_depth)
        gate_hidden, expert_hidden = self._hidden
        self.router, width = Router(topology), self.build_inputs(n_features, n_outputs)
        self.gates = Perceptrons(topology.n_gates, width, gate_hidden, 1, torch.tanh)
        self.experts = Perceptrons(topology.n_leaves, width, expert_hidden, n_outputs, torch.relu)
        self.experts.bias.data += self.base_scores(n_outputs)[:, None]

    @property
    def n_outputs(self) -> int:
        return self.experts.weight.shape[1]

    @property
    def n_experts(self) -> int:
        return len(self.experts.weight)

    @property
    def row_cells(self) -> int:
        widest = max(self.experts.n_hidden, self.gates.n_hidden, self.n_outputs)
        return max(self.n_experts * widest, self.inputs.width)

    @property
    def input_weights(self) -> list[Tensor]:
        return [part.weights[f"{part.first}weight"] for part in (self.experts, self.gates)]

    @property
    def output_weights(self) -> list[Tensor]:
        return [part.weight for part in (self.experts, self.gates) if part.n_hidden]

    @property
    def precision(self) -> float:
        return {1: _REGRESSION_PRECISION, 2: _TWO_CLASS_PRECISION}.get(self.n_outputs, _EXPERT_PRECISION)

    @property
    def gate_slots(self) -> list[tuple[nn.Module, str]]:
        return [(self.gates, name) for name in self.gates.weights]

    @property
    def leaf_slots(self) -> list[tuple[nn.Module, str]]:
        return [(self.experts, name) for name in self.experts.weights]

    def gate_logits(self, x: Tensor) -> Tensor:
        return self.gates.forward(self.inputs(x)).squeeze(1)

    def log_path_probabilities(self, inputs: Tensor) -> Tensor:
        """The log-probability that each row reaches each expert, (experts, rows)."""
        logits = self.gates.forward(inputs).squeeze(1)
        if self.training and self.dropout:
            draw = torch.rand_like(logits)
            logits = torch.where(
                draw < self.dropout,
                torch.where(draw < self.dropout / 2, CERTAIN_LOGIT, -CERTAIN_LOGIT),
                logits,
            )
        return self.router.forward(logits, log=True)

    def expert_outputs(self, inputs: Tensor, weights: Weights | None = None) -> Tensor:
        """(experts, n_outputs, rows)"""
        return self.task.link(self.experts.forward(inputs, weights), dim=1)

    def forward(self, x: Tensor) -> Tensor:
        return self._outputs(self.inputs(x))

    def shifted_outputs(self, inputs: Tensor, shift: Tensor) -> Tensor:
        weights, bias = self.experts.weights, f"{self.experts.first}bias"
        return self._outputs(inputs, {**weights, bias: weights[bias] + shift})

    def _outputs(self, inputs: Tensor, experts: Weights | None = None) -> Tensor:
        log_shares = self.log_path_probabilities(inputs)[:, None]
        return self.task.blend(log_shares, self.expert_outputs(inputs, experts)).T

    def row_losses(self, x: Tensor, y: Tensor) -> Tensor:
        inputs = self.inputs(x)
        outputs = self.task.true_class(self.expert_outputs(inputs), y)
        return self.task.true_class_losses(self.task.blend(self.log_path_probabilities(inputs), outputs), y)

    def penalties(self, gates: Weights, experts: Weights) -> tuple[Tensor, Tensor]:
        """Minus the log prior of each gate and of each expert."""
        return squares(gates) * (_GATE_SHARE * self.precision / 2), squares(experts) * (self.precision / 2)

    def penalty(self) -> Tensor:
        of_parts = torch.cat(self.penalties(self.gates.weights, self.experts.weights))
        return of_parts.sum() + self.inputs.penalty()

    def plan(self, n_rows: int) -> Plan:
        return self.shampoo_plan(n_rows, _LR, LARGE_BATCHES, _MOST_STEPS)

    def growth_policy(self, price: float) -> GainPolicy:
        """Linear experts may need a second split before the first one pays."""
        return GainPolicy(price, patience=1 if self.experts.n_hidden else 2)

    def to_hard_router(self, rows: Any = None) -> HardRouter:
        """A frozen copy that asks one expert a row, with its agreement with this model on the raw `rows`."""
        return HardRouter(self, rows)

    @torch.no_grad()
    def propose_splits(self, probe: Probe, *, max_depth: int, jitter: float, priced: bool) -> Offer:
        return MixtureSearch(self, probe, jitter).offer_splits(max_depth, jitter, priced)

    @torch.no_grad()
    def propose_removals(self, probe: Probe, *, ranking: Ranking = "loss") -> Offer:
        return MixtureSearch(self, probe).offer_cuts()


class MixtureSearch(LeafSearch[HierarchicalMixtureOfExperts]):
    """What splitting an expert would buy, and what dropping a subtree of experts would cost.

    An expert is replaced by a gate over two copies of itself, parted by `jitter`, and the three are fitted briefly.
    The gain is the fall in the loss on rows that this fit left out, less its standard error. A cut costs the rise in
    the loss when the other side of its gate takes all the rows, unrefitted.

    Attributes:
        log_path_prob, outputs: (experts, rows), the latter for each row's true class.
    """

    def __init__(self, model: HierarchicalMixtureOfExperts, probe: Probe, jitter: float = 0.0) -> None:
        super().__init__(model, probe)
        task, self.jitter = self.task, jitter
        self.inputs = model.inputs(self.x).contiguous()
        self.logits = at_least_float32(model.gates.forward(self.inputs).squeeze(1))
        self.log_path_prob = model.router.forward(self.logits, log=True)
        self.y = self.y.to(self.logits) if model.n_outputs == 1 else self.y
        blocks = zip(self.inputs.split(model.block_rows), self.y.split(model.block_rows), strict=True)
        self.outputs = torch.cat([task.true_class(model.expert_outputs(x), y) for x, y in blocks], 1)
        self.losses = task.true_class_losses(task.blend(self.log_path_prob, self.outputs), self.y)
        self.measure_noise(self.losses)

    def blank_gates(self, count: int) -> list[Tensor]:
        """Their hidden layers are random, or they could never learn."""
        gates = random_weights(count, self.model.inputs.width, self.model.gates.n_hidden, 1)
        return [
            value.to(self.model.experts.weight) * name.startswith("hidden") for name, value in gates.items()
        ]

    def fit_splits(self, leaves: Tensor) -> Splits | None:
        model = self.model
        at_stake = self.log_path_prob.exp() @ (self.weight * self.losses) / self.task.noise
        own_penalty = model.prior_strength * model.penalties(model.gates.weights, model.experts.weights)[1]
        # Two children carry about twice their parent's penalty, so with less at stake a fit is not worth it.
        leaves = leaves[(at_stake > own_penalty)[leaves]]
        if not len(leaves):
            return None
        # A linear expert can do little under a gate that starts badly, and is cheap to try again.
        tries = 1 if model.experts.n_hidden else _LINEAR_TRIES
        tried = leaves.repeat_interleave(tries)
        tensors = self.blank_splits(tried, self.jitter)
        gains = self._fit(tried, tensors)
        best = gains.nan_to_num(-torch.inf).view(-1, tries).argmax(1)
        return Splits(tried, gains, tensors).pick(torch.arange(len(best), device=best.device) * tries + best)

    def price_cuts(
        self, topology: Topology, gates: list[int], leaves: list[int], leaf_values: Tensor
    ) -> tuple[Tensor, dict[int, Tensor]]:
        router, logits = Router(topology), self.logits[gates].clamp(-CERTAIN_LOGIT, CERTAIN_LOGIT)
        means = self.task.mean(self.outputs[leaves])
        return self.shut_each_gate(router, logits, router(logits), lambda rows: means[:, rows])[0], {}

    def cuts_before_pricing_again(self, found: list[Cut], n_taken: int) -> list[Cut]:
        return found[:1] if n_taken < _MOST_CUTS else []

    def _fit(self, leaves: Tensor, tensors: tuple[Tensor, ...]) -> Tensor:
        """Trains each split in its expert's place. Gives its gain, as the rows that it left out show it."""
        model, task, log_path_prob = self.model, self.task, self.log_path_prob[leaves]
        without = (self.log_path_prob.index_fill(0, leaf, -1e4) for leaf in leaves)
        others = torch.stack([task.blend(each, self.outputs) for each in without])

        def named(tensors: Iterable[Tensor]) -> tuple[Weights, Weights]:
            each = iter(tensors)
            gates = {name: next(each) for name in model.gates.weights}
            return gates, {name: next(each).flatten(0, 1) for name in model.experts.weights}

        def changes(tensors: Iterable[Tensor], which: Tensor, rows: Tensor) -> Tensor:
            """The nats that the splits at `which` (n, 1) add to each of their `rows` (n, rows)."""
            gates, children = named(tensors)
            x, y, rest = self.inputs[rows], self.y[rows], others[which, rows][None]
            logits = model.gates.forward(x, gates).squeeze(1)
            outputs = model.expert_outputs(x.repeat_interleave(2, 0), children)
            outputs = (
                task.true_class(outputs, y.repeat_interleave(2, 0)).unflatten(0, (-1, 2)).transpose(0, 1)
            )
            log_shares = logsigmoid(torch.stack([-logits, logits])) + log_path_prob[which, rows]
            blended = task.blend(torch.cat([log_shares, torch.zeros_like(rest)]), torch.cat([outputs, rest]))
            return (task.true_class_losses(blended, y) - self.losses[rows]) / task.noise

        def objective(step: int) -> Tensor:
            rows, weight = batches[step]
            penalty = torch.cat(model.penalties(*named(tensors))).sum()
            change: Tensor = (changes(tensors, every, rows) * weight).sum()
            return change + model.prior_strength * penalty

        steps = max(model.plan(self.probe.n_rows).min_steps, 0 if model.experts.n_hidden else _LINEAR_STEPS)
        held_out = torch.randperm(len(self.y), device=leaves.device)[: int(_HELD_OUT_SHARE * len(self.y))]
        fitting = self.weight.index_fill(0, held_out, 0) / (1 - _HELD_OUT_SHARE)
        # Each split's batches come mostly from the rows that reach it, and are weighted to make up for that.
        reach = log_path_prob.exp() + NEGLIGIBLE
        draws = (reach * fitting + TINY).multinomial(steps * LEAST_BATCH, replacement=True)
        weights = (reach @ fitting)[:, None] / reach.gather(1, draws) / LEAST_BATCH
        batches = [*zip(draws.split(LEAST_BATCH, 1), weights.split(LEAST_BATCH, 1), strict=True)]
        every = torch.arange(len(leaves), device=leaves.device)[:, None]
        self._aim(named(tensors)[0], self.inputs[batches[0][0]])
        minimise(tensors, objective, steps, _TRIAL_LR)
        by_row = [changes((each[one] for each in tensors), one[None], held_out[None]) for one in every]
        gains: Tensor = torch.cat(by_row) * self.weight[held_out] / -_HELD_OUT_SHARE
        return gains.sum(1) - gains.square().sum(1).sqrt()

    def _aim(self, gates: Weights, x: Tensor) -> None:
        """Turns each gate in a random direction, through a point among its rows (gates, rows, features)."""
        gates["weight"].normal_()
        logits = self.model.gates.forward(x, gates)
        scale = NEW_GATE_SHARPNESS / (logits.std(2, keepdim=True) + NEGLIGIBLE)
        gates["weight"].mul_(scale)
        gates["bias"].copy_(-logits[..., :2].mean(2, keepdim=True) * scale)
