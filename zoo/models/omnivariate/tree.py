"""The omnivariate decision tree of Yıldız and Alpaydın (2001): a hard tree whose nodes choose their kind of gate.

    univariate    right if  ±x_j > t
    linear        right if  w · x + b > 0
    nonlinear     right if  v · tanh(W x + c) + b > 0

The first epoch counts the classes, and `TreeDeepening` adds a level before each later one. At each leaf,
`node_selection` chooses a gate by cross-validation, and measures how much likelier it makes the held-out labels. Each
leaf draws its own sample from the whole table, so deep nodes are fitted as well as the root. `Pruning` merges sibling
leaves that gain too little on the training rows.

A gate separates its own training rows better than new ones, so the class counts in its leaves are too pure. A leaf
therefore predicts from *expected* counts: each class of its parent is divided between the two children in the
proportion in which the cross-validation sent that class's held-out rows left and right.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.nn.functional import pad

from zoo.callbacks import Edit, Offer, Probe, TensorEdit, TreeDeepening, reslice
from zoo.callbacks.options import at_least, one_of
from zoo.callbacks.protocols import Ranking
from zoo.models.gradient_free import GradientFreeModule, sum_by
from zoo.models.numerics.blocks import CACHE, blocks
from zoo.models.numerics.precision import at_least_float32, without_autocast
from zoo.models.omnivariate.node_selection import RULES, Choice, Rule, choose_gate, split_gain
from zoo.models.omnivariate.splitters import SPLITTERS, UNITS, Gates, Kind
from zoo.models.trees.routing import Router
from zoo.models.trees.topology import Topology

KINDS = tuple(SPLITTERS)

_PSEUDO_COUNT = 1e-3  # rows; it matters only for a class that has no rows at all
_GATE_TENSORS = "gate_weight", "gate_bias", "gate_output", "gate_kind", "gate_rule"
_LEAF_TENSORS = "leaf_counts", "expected_counts", "leaf_open"


class _Split(NamedTuple):
    value: float
    leaf: int
    choice: Choice
    counts: Tensor
    expected: Tensor


class OmnivariateDecisionTree(GradientFreeModule):
    """A hard tree in which each gate is a threshold on one feature, a linear discriminant or a small perceptron,
    whichever cross-validation at that node prefers. A leaf predicts the class shares expected of new rows there.

    Args:
        n_features: The width of a row. By default the DataModule gives it.
        n_outputs: The number of classes. By default the DataModule gives it.
        kinds: The kinds of gate to try. `["linear"]` gives the multivariate tree.
        selection: "accuracy" takes the kind with the best 3-fold accuracy. "test" takes the simplest that the
            5x2cv F test does not find worse than the best, and goes by accuracy where a group has under 50 rows.
        min_rows: The fewest rows that a leaf needs to be split.

    Attributes:
        gate_weight, gate_bias, gate_output: The gates, as `Gates` describes them.
        leaf_counts: The training weight of each class in each leaf, (leaves, classes).
        expected_counts: What `leaf_counts` would be had no gate seen the rows. The leaves predict from these.
        leaf_open: False for a leaf that was tried and gained nothing, (leaves,).

    Example:
        >>> from zoo.datamodules import ArrayDataModule
        >>> from zoo.fitting import fit_quietly
        >>> x = torch.arange(100.0)[:, None].numpy() / 7
        >>> model = OmnivariateDecisionTree()
        >>> _ = fit_quietly(model, ArrayDataModule(x, x[:, 0] > 7), [], seed=0)
        >>> model.predict([[1.0], [13.0]]).tolist()
        [False, True]
    """

    size_unit = "leaves"
    gate_weight: Tensor
    gate_bias: Tensor
    gate_output: Tensor
    gate_kind: Tensor
    gate_rule: Tensor
    leaf_counts: Tensor
    expected_counts: Tensor
    leaf_open: Tensor

    def __init__(
        self,
        n_features: int = 0,
        n_outputs: int = 0,
        kinds: Sequence[Kind] = KINDS,
        selection: Rule = "accuracy",
        min_rows: int = 10,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        if not kinds or not {*kinds} <= {*KINDS}:
            raise ValueError(f"kinds must be a list of some of {', '.join(map(repr, KINDS))}, not {kinds!r}.")
        self.kinds = [kind for kind in KINDS if kind in kinds]
        self.selection = one_of("selection", selection, RULES)
        self.min_rows = at_least("min_rows", min_rows, 2)
        self.build(n_features, n_outputs)

    def build(self, n_features: int, n_outputs: int) -> None:
        self.require_classes(n_outputs)
        self.router = Router(Topology())
        self.register_buffer("gate_weight", torch.zeros(0, 1 + UNITS, n_features))
        self.register_buffer("gate_bias", torch.zeros(0, 1 + UNITS))
        self.register_buffer("gate_output", torch.zeros(0, UNITS))
        self.register_buffer("gate_kind", torch.zeros(0, dtype=torch.long))
        self.register_buffer("gate_rule", torch.zeros(0, dtype=torch.long))
        self.register_buffer("leaf_counts", torch.zeros(1, n_outputs))
        self.register_buffer("expected_counts", torch.zeros(1, n_outputs))
        self.register_buffer("leaf_open", torch.ones(1, dtype=torch.bool))

    @property
    def n_features(self) -> int:
        return self.gate_weight.shape[2]

    @property
    def n_outputs(self) -> int:
        return self.leaf_counts.shape[1]

    @property
    def n_leaves(self) -> int:
        return len(self.leaf_counts)

    @property
    def size(self) -> int:
        return self.n_leaves

    @property
    def topology(self) -> Topology:
        return self.router.topology

    @property
    def split_kinds(self) -> list[Kind]:
        """Each gate's kind, in the order of `topology`."""
        return [KINDS[index] for index in self.gate_kind.tolist()]

    @property
    def split_rules(self) -> list[Rule]:
        """The rule that chose each gate's kind."""
        return [RULES[index] for index in self.gate_rule.tolist()]

    def leaf_of(self, x: Tensor) -> Tensor:
        """The leaf that each row reaches, (rows,)."""
        x = at_least_float32(x)
        gates = Gates(*(each.to(x) for each in (self.gate_weight, self.gate_bias, self.gate_output)))

        def descend(rows: Tensor) -> Tensor:
            return self.router.descend(rows, lambda at: gates.pick(at).go_right(rows[:, None])[:, 0])

        with without_autocast(x):
            return torch.cat([*map(descend, blocks(x, (1 + UNITS) * self.n_features, 2 * CACHE))])

    def leaf_outputs(self) -> Tensor:
        """Log class shares, (leaves, classes). They are smoothed with one row that has the overall shares."""
        counts = at_least_float32(self.expected_counts)
        overall = counts.sum(0) + _PSEUDO_COUNT
        smoothed = counts + overall / overall.sum()
        return (smoothed / smoothed.sum(1, keepdim=True)).log()

    def forward(self, x: Tensor) -> Tensor:
        return self.leaf_outputs().index_select(0, self.leaf_of(x))

    def training_loss(self) -> Tensor:
        return -(self.leaf_counts * self.leaf_outputs()).sum() / self.leaf_counts.sum()

    def grower(self) -> TreeDeepening:
        return TreeDeepening()

    def start(self) -> Edit:
        x, y, weight = self.table
        counts = self._count(self.leaf_of(x), self.n_leaves, y, weight)
        return [
            TensorEdit(self, "leaf_counts", counts),
            TensorEdit(self, "expected_counts", counts.clone()),
            TensorEdit(self, "leaf_open", torch.ones_like(self.leaf_open)),
        ]

    def on_train_end(self) -> None:
        super().on_train_end()
        if self.n_leaves == 1:
            rank_zero_warn(
                "The tree is still one leaf, and gives every row the same answer. A split needs a second epoch, "
                f"{self.min_rows} rows, and a gain on held-out rows above TreeDeepening's price."
            )

    @torch.no_grad()
    def propose_splits(self, probe: Probe, *, max_depth: int, jitter: float, priced: bool) -> Offer:
        """Offers a finished gate for each leaf that gains by one, since gates do not learn after they are added."""
        arrived = self.leaf_of(self.table.x)
        members = arrived.argsort(stable=True).split(arrived.bincount(minlength=self.n_leaves).tolist())
        ready = (self.leaf_open & ((self.leaf_counts > 0).sum(1) > 1)).tolist()
        splits = [
            self._try_split(leaf, rows, max(probe.n_sampled, self.min_rows), priced)
            for leaf, (rows, path) in enumerate(zip(members, self.topology.leaf_paths, strict=True))
            if ready[leaf] and len(path) < max_depth and len(rows) >= self.min_rows
        ]
        still_open = self.leaf_open.clone()
        still_open[[split.leaf for split in splits if split.value <= 0]] = False
        splits = sorted((split for split in splits if split.value > 0), key=lambda split: -split.value)
        return Offer([split.value for split in splits], lambda count: self._split(splits[:count], still_open))

    def propose_removals(self, probe: Probe, *, ranking: Ranking = "loss") -> Offer:
        """Offers to merge sibling leaves, at the cost of what they gain on the training rows."""
        pairs = self.topology.twin_leaves().values()
        ranked = sorted((float(split_gain(at_least_float32(self.leaf_counts[pair]))), pair) for pair in pairs)

        def take(count: int) -> Edit:
            left, right = ([pair[side] for _, pair in ranked[:count]] for side in (0, 1))
            merged = {name: self.get_buffer(name).clone() for name in _LEAF_TENSORS}
            for counts in merged["leaf_counts"], merged["expected_counts"]:
                counts[left] += counts[right]
            merged["leaf_open"][left] = False
            topology, gates, leaves = self.topology.cut([self.topology.leaf_edges[leaf] for leaf in right])
            return [
                self.router.reshape(topology),
                *(reslice(self, name, keep=gates) for name in _GATE_TENSORS),
                *(reslice(self, name, keep=leaves, value=value) for name, value in merged.items()),
            ]

        return Offer([cost for cost, _ in ranked], take)

    def _try_split(self, leaf: int, rows: Tensor, most_rows: int, priced: bool) -> _Split:
        x, y, weight = (each[rows] for each in self.table)
        sample = _sample(y, most_rows)
        choice = choose_gate(x[sample], y[sample], weight[sample], self.kinds, self.selection)
        counts = self._count(choice.gate.go_right(x)[0].long(), 2, y, weight)
        errors = counts.sum() - counts.sum(0).max()
        value = choice.gain * len(rows) / len(sample) if priced else float(errors)
        # A policy without a price splits until the training rows are fitted, so its leaves keep their plain counts.
        expected = self._expected_in_children(leaf, choice.held_out, counts) if priced else counts
        return _Split(value if counts.sum(1).all() else 0.0, leaf, choice, counts, expected)

    def _split(self, splits: Sequence[_Split], still_open: Tensor) -> Edit:
        leaves, choices = [split.leaf for split in splits], [split.choice for split in splits]
        new_gates = (
            *map(torch.cat, zip(*(choice.gate for choice in choices), strict=True)),
            torch.tensor([KINDS.index(choice.kind) for choice in choices]),
            torch.tensor([RULES.index(choice.rule) for choice in choices]),
        )
        keep = self.topology.unsplit(leaves)
        return [
            self.router.reshape(self.topology.split(leaves)),
            *(reslice(self, name, append=new) for name, new in zip(_GATE_TENSORS, new_gates, strict=True)),
            reslice(self, "leaf_counts", keep=keep, append=torch.cat([split.counts for split in splits])),
            reslice(self, "expected_counts", keep=keep, append=torch.cat([each.expected for each in splits])),
            reslice(self, "leaf_open", keep=keep, append=torch.ones(2 * len(leaves)), value=still_open),
        ]

    def _expected_in_children(self, leaf: int, held_out: Tensor, counts: Tensor) -> Tensor:
        """(2, classes). A class that is missing from the sample is divided as all rows are."""
        held_out = pad(held_out, (0, self.n_outputs - held_out.shape[1]))
        held_out = held_out + _PSEUDO_COUNT * counts.sum(1, keepdim=True) / counts.sum()
        return self.expected_counts[leaf] * (held_out / held_out.sum(0)).to(self.leaf_counts)

    def _count(self, leaves: Tensor, n_leaves: int, y: Tensor, weight: Tensor) -> Tensor:
        return sum_by(leaves * self.n_outputs + y, weight, n_leaves * self.n_outputs).view(n_leaves, -1)


def _sample(y: Tensor, most_rows: int) -> Tensor:
    """The positions of `most_rows` random rows, and of one more if those are all of one class."""
    order = torch.randperm(len(y)).to(y.device)
    other = (y[order] != y[order[0]]).int().argmax()
    return torch.cat([order[:most_rows], order[other][None]]) if other >= most_rows else order[:most_rows]
