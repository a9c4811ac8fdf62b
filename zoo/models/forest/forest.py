"""A forest of soft trees, trained side by side.

    z        = the inputs: x and its ramps             so a linear gate can bend along a feature (`zoo.models.inputs`)
    π_l(x)   = Π sigmoid(±(w_g · z + b_g))             over the gates on the path to leaf l
    s_t(x)   = Σ π_l(x) v_l                            over the leaves of tree t: it blends scores, not probabilities
    P(y | x) = mean over t of softmax(s_t(x))          for a number, the mean of s_t(x)

Each tree minimises its own loss, under a Gaussian prior on its gates. Every other tree selects
features: its prior is tighter on those that it hardly uses. That wins where most columns are noise, and the
plain trees win where many columns each say a little.

The forest starts large, and is regularised by its prior, by dropout of its inputs and by averaging. Each tree also
leaves out a fold of the rows. After each round the prior is tightened as far as the trees are overconfident there
(`out_of_bag`), so on pure noise the gates go blank and give the base rate. `ForestSearch` finds the leaves to split and
to merge.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from zoo.callbacks import Offer, Policy, Probe
from zoo.callbacks.migrations import CHECKPOINT_KEY
from zoo.callbacks.options import at_least
from zoo.callbacks.protocols import Ranking
from zoo.callbacks.scheduling.round_schedule import round_schedules
from zoo.models.base import Batch, weighted_mean
from zoo.models.forest.out_of_bag import OutOfBag
from zoo.models.forest.policy import ForestPolicy
from zoo.models.inputs import NUMBER
from zoo.models.numerics.blocks import blocks
from zoo.models.numerics.precision import NEGLIGIBLE, TINY, at_least_float32, exact_affine, exact_product
from zoo.models.recipe import SMALL_BATCHES, Plan, batch_size_for
from zoo.models.trees.linear import LinearTrees
from zoo.models.trees.routing import Router
from zoo.models.trees.search import LeafSearch, Splits, Twins
from zoo.models.trees.topology import Topology

_LR, _STEPS = 0.06, 40  # of a round: slow enough, and long enough, for the new gates to settle
_LEAF_RATE = 3.0  # each leaf is one of many in a blend, so it must move far to have an effect
_PRECISION = 3.0  # of the prior on a gate's weights, which keeps the gates soft
# Overconfidence may cost this share of the base rate's loss. At k times as much, the prior gets k times as tight.
_TOLERATED_OVERCONFIDENCE = 0.005
_LOGITS_PER_VALUE = 3.0  # a class's logit has further to go than a standardised number
_MOST_TIGHTENING = 30.0  # so that a feature that was dropped early can come back
_GATE_SHARPNESS = 2.0  # the sd of a new gate's logit, as soft as the trained ones are
_MOST_DROPOUT = 0.3  # the rate of a table with about as many inputs as rows

_MOST_LEAVES_PER_TREE = 512  # beyond which a step takes too long
# Training holds about a dozen copies of the weights. Beyond a floor, they must stay small beside the table.
_WEIGHTS_PER_TREE, _CELLS_PER_WEIGHT = 2**16, 64


class SoftForest(LinearTrees):
    """Soft trees of any shapes, routed at once. `forward` maps (rows, n_features) to (rows, n_outputs).

    Args:
        n_features: The width of a row. By default the DataModule gives it.
        n_outputs: The number of classes, or 1 for regression. By default the DataModule gives it.
        n_trees: How many trees there are.
        depth: The depth of the complete trees to start with, within the limits of `TreeDeepening`.
        bins: The most piecewise-linear bins for a feature, fitted on the DataModule's training rows. By default,
            more the more rows there are for each feature. 0 switches them off.
        dropout: The chance that training leaves a bin or a two-valued feature out of a row. By default, higher
            the fewer rows there are for each of a gate's inputs.
        optimizer: "adam", or "sgd" with momentum 0.9. By default Shampoo; see `recipe_for`.
        lr: The peak learning rate, of Adam unless `optimizer` is set. By default it follows from the data.
        schedule: "rounds" stops the run once the size is settled. "constant" keeps the rate until `max_epochs`.
        regularization: Scales the prior's penalty. 0 switches it off.
        loss, quantile, tweedie_power: For a number: "squared", "absolute", "quantile", "poisson" or "tweedie", and
            the quantile or the power that goes with it.
        plan_for: "cpu" or "gpu": whose batch size and rate to train with. By default those of the Trainer's device.

    Example:
        >>> forest = SoftForest(n_features=4, n_outputs=3, n_trees=2, depth=2)
        >>> forest.n_leaves, forest(torch.zeros(5, 4)).shape
        (8, torch.Size([5, 3]))
    """

    def __init__(
        self,
        n_features: int = 0,
        n_outputs: int = 0,
        n_trees: int = 8,
        depth: int = 5,
        bins: int | None = None,
        dropout: float | None = None,
        **training: Any,
    ) -> None:
        super().__init__(**training)
        self.save_hyperparameters()
        self.initial_trees = at_least("n_trees", n_trees, 1)
        self.initial_depth = at_least("depth", depth, 0)
        self.most_bins = bins if bins is None else at_least("bins", bins, 0)
        self.dropout = dropout
        self._prior_factor, self._settling = 1.0, False
        self._out_of_bag: OutOfBag | None = None
        if dropout is not None and not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and under 1, not {dropout!r}.")
        self.build(n_features, n_outputs)

    def build(self, n_features: int, n_outputs: int) -> None:
        self.inputs = self.fitted_inputs(n_features, self.most_bins)
        topology = self.starting_topology(self.initial_depth, self.initial_trees)
        inputs, bound = self.n_inputs, math.sqrt(3 / max(n_features, 1))
        self.router = Router(topology)
        self.gate_weight = nn.Parameter(torch.empty(topology.n_gates, inputs).uniform_(-bound, bound))
        self.gate_bias = nn.Parameter(torch.zeros(topology.n_gates, 1))
        self.leaf_values = nn.Parameter(
            self.base_scores(n_outputs).repeat(topology.n_leaves, 1) / _LOGITS_PER_VALUE
        )

    def tree_outputs(self, inputs: Tensor) -> Tensor:
        """Each tree's outputs (trees, n_outputs, rows), for rows with their bins."""
        logits = exact_affine(self.gate_bias, self.gate_weight, inputs.T)
        scores = at_least_float32(self.leaf_values) * self.leaf_scale
        return self.task.link(self.router.blend_by_tree(logits, scores), 1)

    def forward(self, x: Tensor) -> Tensor:
        outputs = self.tree_outputs(self.inputs(x))
        return self.task.blend(outputs.new_full((), -math.log(self.n_trees)), outputs).T

    @property
    def needs_positions(self) -> bool:
        return self.schedule == "rounds" and self.regularization > 0

    def batch_loss(self, x: Tensor, y: Tensor, weight: Tensor | None) -> Tensor:
        inputs = self.inputs(x)
        if self.training and (rate := self.dropout_rate):
            # Other numbers are spared: small differences between them may be all that parts two classes.
            kept = 1 - rate * ~self.inputs.is_kind(NUMBER)
            inputs = _uniform_like(inputs).lt_(kept).mul_(inputs).div_(kept)
        outputs = self.task.true_class(self.tree_outputs(inputs), y)
        return weighted_mean(self.task.true_class_losses(outputs, y), weight)

    def penalty(self) -> Tensor:
        weight = at_least_float32(self.gate_weight)
        by_tree = exact_product(self.router.table(_gates_of_trees, weight), weight.square())
        # Each tree selects by its own weights. Those of the others would tell it of the rows that it leaves out.
        use = self.inputs.sum_by_value(by_tree[::2])
        squares = (use * _tightening(use.detach())).sum() + by_tree[1::2].sum()
        gates: Tensor = squares * (_PRECISION / 2 * self._prior_factor / self.n_trees)
        return gates + self.inputs.penalty()

    def plan(self, n_rows: int) -> Plan:
        return Plan(_LR, batch_size_for(n_rows, SMALL_BATCHES, self.plans_for_gpu), _STEPS, "shampoo")

    @property
    def relative_rates(self) -> tuple[float, float]:
        return 1.0, _LEAF_RATE

    def build_tables(self, like: Tensor) -> None:
        self.router.prepare(like, by_tree=True)
        self.router.table(_gates_of_trees, like)

    @property
    def row_cells(self) -> int:
        return max(self.n_leaves, self.n_inputs)

    @property
    def n_trees(self) -> int:
        return self.n_leaves - len(self.gate_weight)

    @property
    def leaf_scale(self) -> float:
        """Scores are this many times the stored values."""
        return _LOGITS_PER_VALUE if self.n_outputs > 1 else 1.0

    @torch.no_grad()
    def propose_splits(self, probe: Probe, *, max_depth: int, jitter: float, priced: bool) -> Offer:
        return ForestSearch(self, probe).offer_splits(max_depth, jitter, priced)

    @torch.no_grad()
    def propose_removals(self, probe: Probe, *, ranking: Ranking = "loss") -> Offer:
        return ForestSearch(self, probe).offer_cuts()

    def growth_policy(self, price: float) -> Policy:
        """What `TreeDeepening` goes by under its default rule."""
        return ForestPolicy(price)

    def on_train_start(self) -> None:
        super().on_train_start()
        data = self._datamodule() if self.needs_positions else None
        self._out_of_bag = OutOfBag(data, self.task, self.n_trees, self.device) if data else None
        self.fold_weights = self._out_of_bag.fold_weights if self._out_of_bag else None

    def on_train_end(self) -> None:
        super().on_train_end()
        self._out_of_bag = None

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        super().on_train_batch_end(outputs, batch, batch_idx)
        # Before the growth step, so that it prices splits under the new prior, and before a checkpoint is saved.
        if self._out_of_bag and self.trainer.is_last_batch and not self._settling:
            own = self._out_of_bag.overconfidence(lambda x: self.tree_outputs(self.inputs(self._as_input(x))))
            self._prior_factor *= max(1.0, self.trainer.strategy.broadcast(own) / _TOLERATED_OVERCONFIDENCE)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        self._settling = round_schedules(self.trainer).in_last_epoch
        if self._settling:  # nothing more will be measured, so every tree learns from every row
            self.fold_weights = None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[CHECKPOINT_KEY]["prior_factor"] = self._prior_factor

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._prior_factor = checkpoint[CHECKPOINT_KEY]["prior_factor"]

    @property
    def dropout_rate(self) -> float:
        """`dropout`, or by default the number of inputs for each row."""
        if self.dropout is not None:
            return self.dropout
        return min(_MOST_DROPOUT, self.n_inputs / max(1, self.n_rows * self.informative_share))


def _uniform_like(matrix: Tensor) -> Tensor:
    """Uniform numbers from only one draw for each row and one for each column. Each row's are independent."""
    return (torch.rand_like(matrix[0])[:, None] + torch.rand_like(matrix[:, 0])).frac_().T


def _gates_of_trees(topology: Topology, like: Tensor) -> Tensor:
    """(trees, gates): a 1 where a gate belongs to a tree. Trees without a gate are left out."""
    roots = torch.tensor([path[0] // 2 if path else gate for gate, path in enumerate(topology.gate_paths)])
    trees: Tensor = roots.unique()
    return (trees[:, None] == roots).to(like)


def _tightening(use: Tensor) -> Tensor:
    """The factor on each feature's prior: how many times less it is used than the features that the gates rely on."""
    use = use + TINY
    typical = use.square().sum(-1, keepdim=True) / use.sum(-1, keepdim=True)  # the mean use, weighted by use
    return (typical / use).clamp(1.0, _MOST_TIGHTENING)


class ForestSearch(LeafSearch[SoftForest]):
    """What splitting a leaf or merging two sibling leaves would do to its tree's loss, to second order, in nats.

    Both change the tree's scores by `u * step`, for some `u` over the rows and `step` over the outputs, and so its
    loss by `step · (u g) + step² · (u² h) / 2`, with g and h the loss's slope and curvature.
    """

    def __init__(self, forest: SoftForest, probe: Probe) -> None:
        super().__init__(forest, probe)
        self.inputs = forest.inputs(self.x)
        outputs = torch.cat([*map(forest.tree_outputs, self.inputs.split(forest.block_rows))], -1)
        self.measure_noise(self.task.true_class_losses(self.task.true_class(outputs, self.y), self.y).mean(0))
        self.loss_scale /= forest.n_trees  # the forest's loss is the mean of its trees'
        self.rows_per_sample = probe.n_rows / len(self.y)
        weight = self.weight / self.rows_per_sample
        # No tree's split is fitted to the rows that it leaves out.
        if probe.module is forest and forest.fold_weights:
            batches = map(forest.training_rows, probe.batches)
            own = [each.weight for each in batches if each.weight is not None]
            weight = torch.cat(own, -1).unsqueeze(-2) if own else weight
        scale = weight / self.task.noise
        derivatives = self.task.score_derivatives(outputs, self.y)
        self.slope, self.curvature = ((each * scale).to(outputs) for each in derivatives)

    def room(self, priced: bool) -> int:
        forest = self.model
        cells = self.probe.n_rows * forest.n_features
        most_weights = max(_WEIGHTS_PER_TREE * forest.n_trees, cells // _CELLS_PER_WEIGHT)
        return (
            min(_MOST_LEAVES_PER_TREE * forest.n_trees, most_weights // self.inputs.shape[1])
            - forest.n_leaves
        )

    def fit_splits(self, leaves: Tensor) -> Splits:
        wanted, found = set(leaves.tolist()), []
        for tree, own, _, _, path_prob in self._trees():
            if lines := [line for line, leaf in enumerate(own) if leaf in wanted]:
                numbers = leaves.new_tensor(own)
                for some in blocks(leaves.new_tensor(lines), 8 * len(self.y)):
                    found.append((numbers[some], *self._fit_gates(tree, path_prob[some])))
        leaves, gains, weight, bias, step = map(torch.cat, zip(*found, strict=True))
        children = (
            self.model.leaf_values[leaves, None] + torch.stack([-step, step], 1) / self.model.leaf_scale
        )
        return Splits(leaves, gains, (weight, bias, children))

    def price_cuts(
        self, topology: Topology, gates: list[int], leaves: list[int], leaf_values: Tensor
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Only twins are cut, and all are priced at once, so `topology` is always the whole forest's."""
        costs, merged = self.slope.new_full((len(gates), 2), torch.inf), dict[int, Tensor]()
        for tree, own, own_gates, shape, path_prob in self._trees():
            values = leaf_values[own]
            twins = Twins.of(shape, path_prob @ self.weight, values)
            left, right = twins.leaves.unbind(1)
            u = twins.right_share * path_prob[left] - (1 - twins.right_share) * path_prob[right]
            slope, curvature = self._sums(tree, u)
            step = (values[right] - values[left]) * self.model.leaf_scale
            above = [own_gates[gate] for gate in twins.gates]
            costs[above, 1] = (step * slope + step.square() * curvature / 2).sum(1) * self.rows_per_sample
            merged.update(zip(above, twins.merged, strict=True))
        return costs, merged

    def _trees(self) -> Iterator[tuple[int, list[int], list[int], Topology, Tensor]]:
        """Each tree's number, leaves, gates, shape and path probabilities. One at a time bounds the memory."""
        forest = self.model
        for tree, leaves in enumerate(forest.topology.trees):
            shape, gates = forest.topology.part(leaves)
            logits = forest.gate_bias[gates].addmm(forest.gate_weight[gates], self.inputs.T)
            yield tree, leaves, gates, shape, Router(shape)(logits)

    def _sums(self, tree: int, u: Tensor) -> tuple[Tensor, Tensor]:
        return u @ self.slope[tree].T, u.square() @ self.curvature[tree].T

    def _fit_gates(self, tree: int, path_prob: Tensor) -> tuple[Tensor, ...]:
        """For each leaf: the gain, the gate's weight and bias, and the step from the leaf to its right child.

        The gate takes the direction in which the loss's slope varies most, along a random mix of the outputs. The
        children then take one Newton step.
        """
        inputs, mass = self.inputs.to(path_prob), path_prob.sum(-1, keepdim=True) + TINY
        shares = path_prob / mass
        step = torch.randn(len(path_prob), self.model.n_outputs).to(inputs)
        pull = -step @ self.slope[tree]
        weight = pull.sub_(_row_sums(shares, pull)).mul_(shares) @ inputs
        weight = weight / (weight.norm(dim=-1, keepdim=True) + TINY)
        logits = weight @ inputs.T
        bias = -_row_sums(shares, logits)
        sharpen = _GATE_SHARPNESS * (_row_sums(shares, logits.add_(bias).square()) + NEGLIGIBLE).rsqrt()
        u = logits.mul_(sharpen).sigmoid_().mul_(2).sub_(1).mul_(path_prob)
        slope, curvature = self._sums(tree, u)
        curvature = curvature + 1  # a standard normal prior keeps the step where the second order holds
        step = -slope / curvature
        weight, bias = sharpen * weight, sharpen * bias
        # What one free weight would gain from noise alone; the gate has as many as it has inputs, or rows.
        by_chance = (u.square() @ self.slope[tree].square().T / curvature).mean(-1) / 2
        free = 1 / (1 / (inputs.shape[1] + step.shape[-1]) + 1 / mass.squeeze(-1))
        gains = (slope.square() / curvature).sum(-1) / 2 - by_chance * free
        return gains * self.rows_per_sample, weight, bias, step


def _row_sums(shares: Tensor, values: Tensor) -> Tensor:
    return (shares * values).sum(-1, keepdim=True)
