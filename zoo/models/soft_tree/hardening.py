"""What a soft tree keeps so that it can be followed along one path: sparse gates, and its hard form's leaves."""

import zlib
from typing import Any

import torch
from torch import Tensor

from zoo.callbacks import Offer, Policy, Probe
from zoo.models.base import CHECKPOINT_KEY
from zoo.models.products import affine
from zoo.models.soft_tree.hard_tree import HardTree, schema_of
from zoo.models.soft_tree.sparse_gates import SparsePolicy, gate_widths, offer_thinning
from zoo.models.trees.gated import GatedModule
from zoo.options import at_least

_SAMPLE_ROWS = 16_384


class HardenableTree(GatedModule):
    """Soft leaves are fitted to be blended, and alone they may lie far beyond any target. So a hard leaf holds the
    average over the training rows that follow the path to it, which a checkpoint keeps in place of the rows.

    Attributes:
        sparse: Whether `Pruning` has been given `max_features`. A weight of zero then stays zero.
    """

    def __init__(self, **training: Any) -> None:
        super().__init__(**training)
        self.sparse = False
        self.max_features: int | None = None
        self._hard_leaves: tuple[int, Tensor] | None = (
            None  # with the checksum of the weights that they are for
        )

    @property
    def widest_gate(self) -> int:
        """The most columns that a gate reads."""
        return max(gate_widths(self), default=0)

    def limit_features(self, max_features: int, price: float) -> Policy:
        """Switch to sparse gates. Gives the policy that thins them to `max_features` columns, then prunes."""
        self.sparse, self.max_features = True, at_least("max_features", max_features, 1)
        return SparsePolicy(at_least("price", price, 0), max_features)

    @property
    def within_limits(self) -> bool:
        """Whether no gate reads more columns than `limit_features` allows."""
        return self.max_features is None or self.widest_gate <= self.max_features

    def gate_logits(self, x: Tensor) -> Tensor:
        if not self.sparse:
            return super().gate_logits(x)
        # A zero gets no gradient, unless its whole gate is still blank.
        kept = self.gate_weight != 0
        return affine(self.gate_weight * (kept | ~kept.any(1, keepdim=True)), self.gate_bias, x)

    def propose_thinning(self, probe: Probe, *, max_features: int) -> Offer:
        return offer_thinning(self, probe, max_features)

    def to_hard_tree(self, rows: Any = None) -> HardTree:
        """The numpy tree that follows each gate's sign. Raw `rows` serve only to measure its `agreement`."""
        if self._hard_leaves and self._hard_leaves[0] == self._checksum():
            leaves = self._hard_leaves[1]
        else:
            leaves = self.task.mean(self.task.link(self.leaf_values))
        tree = HardTree.from_gates(schema_of(self), self.topology, self.gate_weight, self.gate_bias, leaves)
        if rows is not None:
            tree.agreement = tree.agreement_of(self, rows)
        return tree

    def on_fit_end(self) -> None:
        super().on_fit_end()
        self._fit_hard_leaves()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        self._fit_hard_leaves()
        checkpoint[CHECKPOINT_KEY] |= {"sparse": self.sparse, "hard_leaves": self._hard_leaves}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.sparse = self.sparse or checkpoint[CHECKPOINT_KEY].get("sparse", False)
        self._hard_leaves = checkpoint[CHECKPOINT_KEY].get("hard_leaves")

    def _checksum(self) -> int:
        weights = [each.detach().flatten() for each in (self.gate_weight, self.gate_bias, self.leaf_values)]
        return zlib.crc32(torch.cat(weights).float().cpu().numpy().tobytes())

    def _leaf_reached(self, x: Tensor) -> Tensor:
        logits = self.gate_logits(x)
        return self.router.descend(x, lambda at: logits.gather(0, at[None])[0] > 0)

    @torch.no_grad()
    def _fit_hard_leaves(self) -> None:
        """Averages the soft tree's answers. A sparse tree is judged as printed, so it averages the targets."""
        data, checksum = self._datamodule(), self._checksum()
        if not data or self.trainer.state.fn != "fit" or (self._hard_leaves or [None])[0] == checksum:
            return
        x, y, weight = data.train_rows
        rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:_SAMPLE_ROWS].sort().values
        x, y, weight = x[rows], y[rows], (torch.ones(len(rows)) if weight is None else weight[rows])[:, None]
        reached = torch.cat([*map(self._leaf_reached, x.to(self.gate_weight).split(self.block_rows))]).cpu()
        own = self.task.mean(self.task.link(self.leaf_values)).float().cpu()
        mass = torch.zeros(len(own), 1).index_add_(0, reached, weight)

        def sums(values: Tensor) -> Tensor:
            return torch.zeros_like(own).index_add_(0, reached, weight * values.float())

        answers = self.task.mean(self.outputs_for(x))
        leaves = torch.where(mass > 0, sums(answers) / mass, own)
        if self.n_outputs == 1:
            leaves = leaves.clamp(answers.min(), answers.max())
        if self.sparse:
            targets = y[:, None] if self.n_outputs == 1 else y[:, None] == torch.arange(self.n_outputs)
            leaves = (sums(targets) + leaves) / (mass + 1)
        self._hard_leaves = checksum, leaves
