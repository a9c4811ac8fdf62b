"""The shape of a binary tree, or of several side by side."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from zoo.models.numerics.blocks import MOST_PARTS

ROOT = -1
MAX_DEPTH = 256  # so that an absurd checkpoint cannot exhaust the memory


@dataclass(frozen=True)
class Topology:
    """Each node's incoming edge. Edge `2 * g` is gate g's left one and `2 * g + 1` its right; a root has `ROOT`.

    A gate always comes after the gate above it.
    """

    gate_edges: tuple[int, ...] = ()
    leaf_edges: tuple[int, ...] = (ROOT,)

    @classmethod
    def complete(cls, depth: int, n_trees: int = 1) -> "Topology":
        if depth > MAX_DEPTH or n_trees * 2**depth > MOST_PARTS:
            trees = f"{n_trees} trees of depth {depth} have" if n_trees > 1 else f"depth {depth} gives"
            raise ValueError(f"{trees} more than the limit of {MOST_PARTS:,} leaves.")
        topology = Topology((), (ROOT,) * n_trees)
        for _ in range(depth):
            topology = topology.split(range(topology.n_leaves))
        return topology

    @classmethod
    def from_tensor(cls, edges: Tensor) -> Self:
        nodes = edges.tolist()
        n_gates = (len(nodes) - nodes.count(ROOT)) // 2
        complete = sorted(edge for edge in nodes if edge != ROOT) == [*range(2 * n_gates)]
        if not complete or any(edge // 2 >= gate for gate, edge in enumerate(nodes[:n_gates])):
            raise ValueError("These edges do not form a tree.")
        depths: list[int] = []
        for edge in nodes[:n_gates]:
            depths.append(1 if edge == ROOT else depths[edge // 2] + 1)
        if max(depths, default=0) > MAX_DEPTH:
            raise ValueError(f"A tree {max(depths):,} gates deep is past the limit of {MAX_DEPTH}.")
        return cls(tuple(nodes[:n_gates]), tuple(nodes[n_gates:]))

    def to_tensor(self) -> Tensor:
        return torch.tensor(self.gate_edges + self.leaf_edges)

    @property
    def n_gates(self) -> int:
        return len(self.gate_edges)

    @property
    def n_leaves(self) -> int:
        return len(self.leaf_edges)

    @cached_property
    def gate_paths(self) -> list[tuple[int, ...]]:
        """The edges from the root down to each gate."""
        paths: list[tuple[int, ...]] = []
        for edge in self.gate_edges:
            paths.append(() if edge == ROOT else (*paths[edge // 2], edge))
        return paths

    @cached_property
    def leaf_paths(self) -> list[tuple[int, ...]]:
        """The edges from the root down to each leaf. A path's length is the leaf's depth."""
        return [() if edge == ROOT else (*self.gate_paths[edge // 2], edge) for edge in self.leaf_edges]

    @property
    def depth(self) -> int:
        return max(map(len, self.leaf_paths))

    @cached_property
    def trees(self) -> list[list[int]]:
        """The leaves of each tree."""
        trees: dict[int, list[int]] = {}
        for leaf, path in enumerate(self.leaf_paths):
            trees.setdefault(path[0] // 2 if path else ~leaf, []).append(leaf)
        return [*trees.values()]

    def part(self, leaves: Sequence[int]) -> tuple["Topology", list[int]]:
        """The shape of the whole trees that have these leaves, and the old numbers of its gates."""
        gates = sorted({edge // 2 for leaf in leaves for edge in self.leaf_paths[leaf]})
        return self._keeping(gates, leaves), gates

    def twin_leaves(self) -> dict[int, list[int]]:
        """For each gate whose children are both leaves, its left and its right one."""
        leaf_under = {edge: leaf for leaf, edge in enumerate(self.leaf_edges)}
        return {
            gate: [leaf_under[2 * gate], leaf_under[2 * gate + 1]]
            for gate in range(self.n_gates)
            if 2 * gate in leaf_under and 2 * gate + 1 in leaf_under
        }

    def unsplit(self, leaves: Collection[int]) -> list[int]:
        """The leaves that remain leaves when these are split."""
        return sorted({*range(self.n_leaves)} - {*leaves})

    def split(self, leaves: Sequence[int]) -> "Topology":
        """Turn leaves into gates, which go last. The other leaves come first, then each gate's left and right."""
        children = range(2 * self.n_gates, 2 * (self.n_gates + len(leaves)))
        return Topology(
            self.gate_edges + tuple(self.leaf_edges[leaf] for leaf in leaves),
            (*(self.leaf_edges[leaf] for leaf in self.unsplit(leaves)), *children),
        )

    def cut(self, edges: Collection[int]) -> tuple["Topology", list[int], list[int]]:
        """Drop what hangs under each edge; the other child takes its gate's place. No gate may lose both.

        Returns the new shape, and the old numbers of the gates and of the leaves that remain.
        """
        cut, bypassed = {*edges}, {edge // 2 for edge in edges}
        gates = [g for g, path in enumerate(self.gate_paths) if g not in bypassed and cut.isdisjoint(path)]
        leaves = [leaf for leaf, path in enumerate(self.leaf_paths) if cut.isdisjoint(path)]
        return self._keeping(gates, leaves), gates, leaves

    def _keeping(self, gates: Sequence[int], leaves: Sequence[int]) -> "Topology":
        number = {old: new for new, old in enumerate(gates)}

        def incoming(path: tuple[int, ...]) -> int:
            kept = (edge for edge in reversed(path) if edge // 2 in number)
            return next((2 * number[edge // 2] + edge % 2 for edge in kept), ROOT)

        return Topology(
            tuple(incoming(self.gate_paths[gate]) for gate in gates),
            tuple(incoming(self.leaf_paths[leaf]) for leaf in leaves),
        )
