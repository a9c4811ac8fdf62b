"""A soft tree's hard form: an ordinary decision tree on raw rows, in which each row follows the sign of each gate.

A leaf holds the soft tree's mean answer over a sample of the training rows that reach it. A tree that was trained on a
plain DataLoader, or was changed by hand since, has no such means, and keeps the values of its soft leaves.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from zoo.datamodules import DataReport, Feature, Schema, as_raw, take
from zoo.datamodules.encoding.features import CategoryFlag, DerivedFeature, MissingFlag, Value
from zoo.datamodules.encoding.scaling import shortest
from zoo.datamodules.report import reporting
from zoo.models.base import TabularModule
from zoo.models.numerics.blocks import CACHE, LEAST_BATCH, block_size, block_slices
from zoo.models.scoring.metrics import score
from zoo.models.soft_tree.questions import Question, question_of
from zoo.models.trees.topology import ROOT, Topology

_LARGEST_READING = 1e200  # stands in for an infinity, which a weight of zero would turn into NaN


class Split(NamedTuple):
    """A question, and the node that each answer leads to: another `Split`, or a leaf's number."""

    question: Question
    yes: "Node"
    no: "Node"


Node = Split | int


class HardTree:
    """Answers each gate's question with yes or no, in the user's units, and predicts what the leaf holds.

    Args:
        schema: The columns that the questions read, and the target.
        root: The first `Split`, or the only leaf. Leaves keep the soft tree's numbers.
        leaves: Class probabilities (leaves, classes), or numbers (leaves, 1) in the target's units.

    Attributes:
        features: Those that the questions read.
        agreement: With the soft tree, on the rows that it was measured on; see `agreement_of`.

    Example:
        >>> from zoo import SoftDecisionTree
        >>> tree = SoftDecisionTree(n_features=4, n_outputs=3, depth=2).to_hard_tree()
        >>> tree.n_leaves, tree.predict_proba(np.zeros((5, 4))).shape
        (4, (5, 3))
    """

    def __init__(self, schema: Schema, root: Node, leaves: NDArray[np.float64]) -> None:
        self.schema, self.root, self.leaves = schema, root, leaves
        self.agreement: float | None = None
        classes = schema.target.classes
        self.answers = schema.target.predict(torch.from_numpy(leaves)) if classes else leaves[:, 0]
        self._compile()

    @classmethod
    def from_gates(
        cls,
        schema: Schema,
        topology: Topology,
        weight: torch.Tensor,
        bias: torch.Tensor,
        leaves: torch.Tensor,
    ) -> Self:
        """From gates (gates, features) and (gates, 1) on encoded rows, and each leaf's expected target."""
        below: dict[int, Node] = {edge: leaf for leaf, edge in enumerate(topology.leaf_edges)}
        for gate in reversed(range(topology.n_gates)):
            question, right = question_of(schema.encoder, weight[gate].tolist(), bias[gate].item())
            yes, no = below[2 * gate + right], below[2 * gate + (not right)]
            below[topology.gate_edges[gate]] = Split(question, yes, no) if question else yes
        target, values = schema.target, leaves.detach().cpu().double().numpy()
        if target.classes is None:
            numbers = target.predict(torch.from_numpy(values))
            # Outliers can make the target's scale far larger than the differences between the leaves.
            slack = min(target.scale / 1000, (np.ptp(numbers) or abs(numbers[0])) / 100)
            values = np.array([[shortest(number, slack)] for number in numbers])
        return cls(schema, below[ROOT], values)

    @property
    def n_leaves(self) -> int:
        """The leaves that a row can reach."""
        return sum(not isinstance(node, Split) for node, _ in self.walk())

    @property
    def depth(self) -> int:
        return max(depth for _, depth in self.walk())

    def walk(self) -> Iterator[tuple[Node, int]]:
        """Each node with its depth: a split, then all under its "yes", then all under its "no"."""
        stack = [(self.root, 0)]
        while stack:
            node, depth = stack.pop()
            yield node, depth
            if isinstance(node, Split):
                stack += [(node.no, depth + 1), (node.yes, depth + 1)]

    def apply(self, rows: Any, report: DataReport | None = None) -> NDArray[np.intp]:
        """The leaf that each raw row reaches, (rows,).

        Cells that are amiss are added to `report`. Without one, they raise one `DataWarning`.
        """
        rows, encoder, leaves = as_raw(rows), self.schema.encoder, []
        with reporting(report) as report:
            for run in block_slices(len(rows), 8 * len(encoder.columns)):
                values = encoder.values(take(rows, run), report)
                blocks = values.split(max(LEAST_BATCH, block_size(4 * max(self._weights.shape), CACHE)))
                leaves += [self._descend(block.numpy()) for block in blocks]
        return np.concatenate(leaves)

    def predict(self, rows: Any) -> NDArray[Any]:
        """The user's labels, or numbers in the target's units, for a frame or array of raw rows."""
        return self.answers[self.apply(rows)]

    def predict_proba(self, rows: Any) -> NDArray[np.float64]:
        """Class probabilities (rows, classes)."""
        if self.schema.target.classes is None:
            raise ValueError("A regression tree has no class probabilities: use predict.")
        return self.leaves[self.apply(rows)]

    def agreement_of(self, model: TabularModule, rows: Any) -> float:
        """The share of rows given the model's label, or the R² of these predictions against the model's."""
        target, outputs = self.schema.target, model.outputs_for_raw(rows, self.schema.encoder)
        soft = target.predict(model.task.mean(outputs))
        return score(target, soft, self.answers[self.apply(rows, DataReport())])

    def _compile(self) -> None:
        """Lays the tree out as arrays. The splits come first, and a leaf leads back to itself."""
        splits = [node for node, _ in self.walk() if isinstance(node, Split)]
        sums = [split.question.as_sum() for split in splits]
        self.features = [*dict.fromkeys(feature for each in sums for feature in each.terms)]
        self._read = _Readings(self.features)
        self._weights = np.array([[each.terms.get(one, 0.0) for each in sums] for one in self.features])
        self._weights = self._weights.reshape(len(self.features), len(sums))
        self._limits = np.array([each.limit + each.slack for each in sums])
        places = {id(split): at for at, split in enumerate(splits)}

        def place(node: Node) -> int:
            return places[id(node)] if isinstance(node, Split) else len(splits) + node

        nodes = [child for split in splits for child in (split.no, split.yes)]
        self._children = np.array([*map(place, nodes), *np.arange(len(self.leaves)).repeat(2) + len(splits)])
        self._start, self._depth = place(self.root), self.depth

    def _descend(self, values: NDArray[np.float64]) -> NDArray[np.intp]:
        n_splits = len(self._limits)
        with np.errstate(over="ignore", invalid="ignore"):
            yes = (self._read(values) @ self._weights <= self._limits).ravel()
        node: NDArray[np.intp] = np.full(len(values), self._start)
        row_start = np.arange(len(values)) * n_splits
        for _ in range(self._depth):
            # A row that has reached its leaf reads some other answer, and both lead back to the leaf.
            node = self._children.take(2 * node + yes.take(row_start + node, mode="clip"))
        return node - n_splits


class _Readings:
    """Takes values (rows, columns) to the readings (rows, features), with the values and the flags in bulk."""

    def __init__(self, features: list[Feature]) -> None:
        values = {at: each for at, each in enumerate(features) if isinstance(each, Value)}
        flags = {at: each.code for at, each in enumerate(features) if isinstance(each, CategoryFlag)}
        self._columns = np.array([each.column for each in features], np.intp)
        self._centers = np.array([values[at].center if at in values else 0.0 for at in range(len(features))])
        self._logs = np.array([at for at, each in values.items() if each.log], np.intp)
        self._spreads = np.array([values[at].spread for at in self._logs])
        self._held = [(at, each.within) for at, each in values.items() if each.within]
        self._flags, self._codes = np.array([*flags], np.intp), np.array([*flags.values()])
        self._missing = np.flatnonzero([isinstance(each, MissingFlag) for each in features])
        self._derived = [(at, each) for at, each in enumerate(features) if isinstance(each, DerivedFeature)]

    def __call__(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        cells = values.take(self._columns, axis=1)
        for at, feature in self._derived:
            cells[:, at] = feature.read(torch.from_numpy(cells[:, at]))
        for at, ends in self._held:
            cells[:, at] = cells[:, at].clip(*ends)
        cells[:, self._flags] = cells[:, self._flags] == self._codes
        cells[:, self._missing] = np.isnan(cells[:, self._missing])
        if not np.isfinite(cells).all():
            cells = np.where(np.isnan(cells), self._centers, cells.clip(-_LARGEST_READING, _LARGEST_READING))
        u = (cells[:, self._logs] - self._centers[self._logs]) / self._spreads
        cells[:, self._logs] = np.copysign(np.log1p(np.abs(u)), u)
        return cells
