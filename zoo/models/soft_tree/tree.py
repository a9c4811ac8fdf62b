"""The soft decision tree of İrsoy, Yıldız and Alpaydın (2012).

    p_g(x)   = sigmoid(w_g · x + b_g)                  gate g sends a row right with this probability
    π_l(x)   = Π p_g(x) or 1 − p_g(x)                  over the gates on the path to leaf l
    P(y | x) = Σ_l π_l(x) softmax(v_l)                 for a number, Σ_l π_l(x) v_l

Training minimises the mean loss plus the prior's penalty (`prior`) over the rows. `search` finds the leaves to split
and the subtrees to cut, `sparse_gates` takes columns out of the gates, and `hard_tree` follows a single path.
"""

import math
import zlib
from typing import Any

import torch
from torch import Tensor, nn

from zoo.callbacks import Offer, Policy, Probe
from zoo.callbacks.edits import EXTRA_STATE
from zoo.callbacks.options import at_least
from zoo.callbacks.protocols import Ranking
from zoo.datamodules import sampled
from zoo.models.base import schema_of, weighted_mean
from zoo.models.inputs import Inputs
from zoo.models.numerics.blocks import CACHE, LARGE_SAMPLE
from zoo.models.numerics.precision import exact_affine
from zoo.models.recipe import LARGE_BATCHES, Plan, batch_size_for
from zoo.models.soft_tree.hard_tree import HardTree
from zoo.models.soft_tree.prior import gate_penalty
from zoo.models.soft_tree.search import TreeSearch
from zoo.models.soft_tree.sparse_gates import RIDGE, SparsePolicy, gate_widths, offer_thinning
from zoo.models.trees.linear import LinearTrees
from zoo.models.trees.routing import Router

# A number is fitted by blending leaves, which takes finer steps than parting them, above all for the gates.
_LR, _REGRESSION_LR = 0.2, 0.1
_REGRESSION_GATE_RATE = 0.4
_STEPS = 20  # of a round: enough for the new gates to settle
_LEAF_RIDGE, _WIDE_LEAF_RIDGE = 0.05, 0.08  # see `_leaf_ridge`
_REGRESSION_PRIOR = 3.0  # on the gates, since blending needs soft ones
# Where many classes overlap, a leaf has few rows for each. Softer gates then let neighbouring leaves share theirs.
_PRIOR_PER_NAT = 1.5


class SoftDecisionTree(LinearTrees):
    """Linear gates over constant leaves. `forward` maps (rows, n_features) to (rows, n_outputs).

    Args:
        n_features: The width of a row. By default the DataModule gives it.
        n_outputs: The number of classes, or 1 for regression. By default the DataModule gives it.
        depth: The depth of the complete tree to start with, within the limits of `TreeDeepening`.
        balance: The weight of the penalty on gates that send most of their rows one way.
        optimizer: "adam", or "sgd" with momentum 0.9. By default Shampoo; see `recipe_for`.
        lr: The peak learning rate, of Adam unless `optimizer` is set. By default it follows from the data.
        schedule: "rounds" stops the run once the size is settled. "constant" keeps the rate until `max_epochs`.
        regularization: Scales the prior's penalty. 0 switches it off.
        loss, quantile, tweedie_power: For a number: "squared", "absolute", "quantile", "poisson" or "tweedie", and
            the quantile or the power that goes with it.
        plan_for: "cpu" or "gpu": whose batch size and rate to train with. By default those of the Trainer's device.

    Attributes:
        gate_weight, gate_bias, leaf_values: (gates, n_features), (gates, 1) and (leaves, n_outputs).
        sparse: Whether `limit_features` has been called. A weight of zero then stays zero.

    Example:
        >>> tree = SoftDecisionTree(n_features=4, n_outputs=3, depth=2)
        >>> tree.n_leaves, tree(torch.zeros(5, 4)).shape
        (4, torch.Size([5, 3]))
    """

    def __init__(
        self, n_features: int = 0, n_outputs: int = 0, depth: int = 1, balance: float = 0.0, **training: Any
    ) -> None:
        super().__init__(**training)
        self.save_hyperparameters()
        self.initial_depth = at_least("depth", depth, 0)
        self.balance = at_least("balance", balance, 0)
        self.sparse = False
        self.max_features: int | None = None
        # With the checksum of the weights that they are for.
        self._hard_leaves: tuple[int, Tensor] | None = None
        self.build(n_features, n_outputs)

    def build(self, n_features: int, n_outputs: int) -> None:
        topology, bound = self.starting_topology(self.initial_depth), math.sqrt(6 / (n_features + 1))
        self.inputs, self.router = Inputs(n_features, bypass=True), Router(topology)
        self.gate_weight = nn.Parameter(torch.empty(topology.n_gates, n_features).uniform_(-bound, bound))
        self.gate_bias = nn.Parameter(torch.zeros(topology.n_gates, 1))
        self.leaf_values = nn.Parameter(torch.zeros(topology.n_leaves, n_outputs))

    def gate_logits(self, x: Tensor) -> Tensor:
        weight: Tensor = self.gate_weight
        if self.sparse:
            # A zero gets no gradient, unless its whole gate is still blank.
            kept = weight != 0
            weight = weight * (kept | ~kept.any(1, keepdim=True))
        return exact_affine(self.gate_bias, weight, self.inputs(x).T)

    def forward(self, x: Tensor) -> Tensor:
        return self.task.mix(self.path_probabilities(x), self.leaf_values)

    def batch_loss(self, x: Tensor, y: Tensor, weight: Tensor | None) -> Tensor:
        task, path_prob = self.task, self.path_probabilities(x)
        losses = task.mixture_losses(path_prob, self.leaf_values, y)
        if self.sparse:
            # Half is the loss of following one path at random, under which blending leaves earns nothing.
            losses = (losses + (path_prob * task.leaf_losses(self.leaf_values, y)).sum(0)) / 2
        loss = weighted_mean(losses, weight)
        return loss.add(self.router.imbalance(path_prob), alpha=self.balance) if self.balance else loss

    def penalty(self) -> Tensor:
        if self.sparse:
            return self.gate_weight.square().sum() * RIDGE
        leaves = self.leaf_values.square().sum() * self._leaf_ridge
        return leaves.add(gate_penalty(self.gate_weight), alpha=self.gate_prior_weight)

    def plan(self, n_rows: int) -> Plan:
        lr = _REGRESSION_LR if self.n_outputs == 1 else _LR
        # A step holds several numbers for each row and leaf, so a tree that starts large takes smaller batches.
        least, most = LARGE_BATCHES
        limits = least, max(least, min(most, 4 * CACHE >> self.initial_depth))
        return Plan(lr, batch_size_for(n_rows, limits, self.plans_for_gpu), _STEPS, "shampoo")

    @property
    def relative_rates(self) -> tuple[float, float]:
        return (_REGRESSION_GATE_RATE if self.n_outputs == 1 else 1.0), 1.0

    @property
    def learns_embeddings(self) -> bool:
        """No one could read a rule on them."""
        return False

    @property
    def whitens(self) -> bool:
        """Whitening mixes the inputs, and so would move the zeros of sparse gates."""
        return not self.sparse

    @property
    def gate_prior_weight(self) -> float:
        if self.n_outputs == 1:
            return _REGRESSION_PRIOR
        last_loss = self.curve[-1].get("train_loss", 0.0) if self.curve and self.schedule == "rounds" else 0.0
        return max(1.0, _PRIOR_PER_NAT * last_loss)

    @property
    def _leaf_ridge(self) -> float:
        """Large leaves under a faint gate are a linear regression that escapes the gate's prior.

        On a wide table that would fit the noise, so there the leaves of a number are held tighter.
        """
        if self.n_outputs > 1 or not self.n_rows:
            return _LEAF_RIDGE
        return (
            _LEAF_RIDGE
            + _WIDE_LEAF_RIDGE * self.n_rows / self.design_effect * self.input_share(self.n_rows) ** 2
        )

    # Growing and shrinking

    @torch.no_grad()
    def propose_splits(self, probe: Probe, *, max_depth: int, jitter: float, priced: bool) -> Offer:
        return TreeSearch(self, probe, self.gate_prior_weight).offer_splits(max_depth, jitter, priced)

    @torch.no_grad()
    def propose_removals(self, probe: Probe, *, ranking: Ranking = "loss") -> Offer:
        """Offers subtrees, or with the ranking "features" to narrow the widest gates by one column at a time."""
        if ranking == "features":
            return offer_thinning(self, probe, self.max_features) if self.max_features else Offer()
        return TreeSearch(self, probe, self.gate_prior_weight).offer_cuts()

    def limit_features(self, max_features: int, price: float) -> Policy:
        """Switch to sparse gates. Gives the policy that thins them to `max_features` columns, then prunes."""
        self.sparse, self.max_features = True, at_least("max_features", max_features, 1)
        return SparsePolicy(at_least("price", price, 0), max_features)

    @property
    def within_limits(self) -> bool:
        """Whether no gate reads more columns than `limit_features` allows."""
        return self.max_features is None or self.widest_gate <= self.max_features

    @property
    def widest_gate(self) -> int:
        """The most columns that a gate reads."""
        return max(gate_widths(self), default=0)

    # The hard form

    def to_hard_tree(self, rows: Any = None) -> HardTree:
        """The numpy tree that follows each gate's sign. Raw `rows` serve only to measure its `agreement`."""
        leaves = self._current_hard_leaves()
        leaves = self.task.leaf_means(self.leaf_values) if leaves is None else leaves
        tree = HardTree.from_gates(schema_of(self), self.topology, self.gate_weight, self.gate_bias, leaves)
        if rows is not None:
            tree.agreement = tree.agreement_of(self, rows)
        return tree

    def on_fit_end(self) -> None:
        super().on_fit_end()
        self._fit_hard_leaves()

    def get_extra_state(self) -> Tensor:
        """`sparse`, then the hard leaves' checksum and values. One tensor, as users expect of a state dict."""
        checksum, leaves = self._hard_leaves or (0, torch.zeros(0))
        return torch.tensor([self.sparse, checksum, *leaves.flatten().tolist()], dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        sparse, checksum, *leaves = state.tolist()
        self.sparse = bool(sparse or self.max_features)
        self._hard_leaves = (int(checksum), torch.tensor(leaves, dtype=torch.float32)) if leaves else None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        self._fit_hard_leaves()
        if "state_dict" in checkpoint:  # which Lightning took before this hook
            checkpoint["state_dict"][EXTRA_STATE] = self.get_extra_state()

    def _current_hard_leaves(self) -> Tensor | None:
        if self._hard_leaves and self._hard_leaves[0] == self._checksum():
            return self._hard_leaves[1].view(self.leaf_values.shape)
        return None

    def _checksum(self) -> int:
        weights = [each.detach().flatten() for each in (self.gate_weight, self.gate_bias, self.leaf_values)]
        return zlib.crc32(torch.cat(weights).float().cpu().numpy().tobytes())

    @torch.no_grad()
    def _fit_hard_leaves(self) -> None:
        """Soft leaves are fitted to be blended, and alone may lie far beyond any target.

        So a hard leaf holds the soft tree's average prediction over the training rows that follow the path to it.
        A sparse tree is judged as printed, so its hard leaves average the targets.
        """
        data = self._datamodule()
        if not data or self.trainer.state.fn != "fit" or self._current_hard_leaves() is not None:
            return
        x, y, weight = data.train_rows
        rows = torch.from_numpy(sampled(len(x), LARGE_SAMPLE)).sort().values
        x, y = x[rows], y[rows]
        weight = (torch.ones(len(rows)) if weight is None else weight[rows]).float()[:, None]
        reached = torch.cat([*map(self.hard_leaf_of, x.to(self.gate_weight).split(self.block_rows))]).cpu()
        own = self.task.leaf_means(self.leaf_values).float().cpu()
        mass = own.new_zeros(len(own), 1).index_add_(0, reached, weight)

        def sums(values: Tensor) -> Tensor:
            return torch.zeros_like(own).index_add_(0, reached, weight * values.float())

        predictions = self.task.mean(self.outputs_for(x)).float()
        leaves = torch.where(mass > 0, sums(predictions) / mass, own)
        if self.n_outputs == 1:
            leaves = leaves.clamp(predictions.min(), predictions.max())
        if self.sparse and self.task.statistic == "mean":
            leaves = (sums(self.task.targets(y)) + leaves) / (mass + 1)
        self._hard_leaves = self._checksum(), leaves
