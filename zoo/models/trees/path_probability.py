"""The product of the gates' probabilities along each path, and its gradient, at a cost in proportion to the nodes."""

from functools import reduce
from itertools import accumulate, chain, groupby, zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, logsigmoid, pad

from zoo.models.trees.topology import ROOT, Topology

_CELLS_AT_ONCE = 2**18


class Arrival:
    """Maps logits (gates, rows) to the probability of reaching each leaf, (leaves, rows), for one `Topology`."""

    def __init__(self, topology: Topology, like: Tensor) -> None:
        def indices(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=like.device)

        n_gates, depths = topology.n_gates, [len(path) for path in topology.gate_paths]
        order = sorted(range(n_gates), key=depths.__getitem__)
        # A table has a line for each edge: all left ones with the gates in this order, then all right ones.
        line = {2 * gate + side: side * n_gates + at for at, gate in enumerate(order) for side in (0, 1)}
        levels = [[*gates] for _, gates in groupby(order, depths.__getitem__)]
        self._order, self._signs = indices(order), like.new_tensor([-1, 1])[:, None, None]
        self._level_sizes = [*map(len, levels)]
        self._parents = [indices([line[topology.gate_edges[gate]] for gate in gates]) for gates in levels[1:]]
        self._leaves = indices([line.get(edge, 0) for edge in topology.leaf_edges])
        self._lone = indices([leaf for leaf, edge in enumerate(topology.leaf_edges) if edge == ROOT])
        self._paths = [[line[edge] for edge in path] for path in topology.leaf_paths]

        under: list[list[int]] = [[] for _ in range(2 * n_gates)]
        for leaf, path in enumerate(topology.leaf_paths):
            for edge in path:
                under[edge % 2 * n_gates + edge // 2].append(leaf)
        self._under, self._starts = indices([*chain(*under)]), indices([0, *accumulate(map(len, under))][:-1])

    def __call__(self, logits: Tensor, log: bool) -> Tensor:
        """With `log`, gives the logarithms, which tell apart probabilities too small for a float."""
        certain = float(not log)
        if not self._level_sizes:
            lone = logits.new_full((len(self._leaves), logits.shape[1]), certain)
            # The empty sum keeps the gates in the graph, where DDP looks for them.
            return lone if torch.compiler.is_exporting() else lone + logits.sum()
        if torch.compiler.is_exporting():
            # ONNX cannot write in place. This takes each path's first edge, then its second, and so on.
            edges = pad(self._sides(logits, log).flatten(0, 1), (0, 0, 0, 1), value=certain)
            turns = zip_longest(*self._paths, fillvalue=edges.shape[0] - 1)
            factors = (edges.index_select(0, torch.tensor(turn)) for turn in turns)
            return reduce(torch.add if log else torch.mul, factors)
        if logits.is_cpu and not logits.requires_grad and logits.numel() > 4 * _CELLS_AT_ONCE:
            return self._in_blocks(logits, log)
        arrival: Tensor = _Differentiable.apply(logits, self, log)  # type: ignore[no-untyped-call]
        return arrival

    def multiply_down(self, logits: Tensor, log: bool) -> Tensor:
        """A level at a time, each edge's probability is multiplied by that of reaching its gate."""
        sides, multiply = self._sides(logits, log), Tensor.add_ if log else Tensor.mul_
        edges, levels = sides.flatten(0, 1), sides.split_with_sizes(self._level_sizes, 1)
        for level, parents in zip(levels[1:], self._parents, strict=True):
            multiply(level, edges.index_select(0, parents))
        arrival = edges.index_select(0, self._leaves)
        return arrival.index_fill_(0, self._lone, float(not log)) if len(self._lone) else arrival

    def sum_up(self, per_leaf: Tensor) -> Tensor:
        """The sums over the leaves to the left and to the right of each gate, (2, gates, rows)."""
        sums = embedding_bag(self._under, per_leaf.contiguous(), self._starts, mode="sum")
        return torch.unflatten(sums, 0, (2, -1))

    def _in_blocks(self, logits: Tensor, log: bool) -> Tensor:
        arrival, rows = (
            logits.new_empty(len(self._leaves), logits.shape[1]),
            max(64, _CELLS_AT_ONCE // len(logits)),
        )
        for place, block in zip(arrival.split(rows, 1), logits.split(rows, 1), strict=True):
            place.copy_(self.multiply_down(block, log))
        return arrival

    def _sides(self, logits: Tensor, log: bool) -> Tensor:
        # Both signs, since 1 - sigmoid would round a small probability to zero.
        signed = logits.index_select(0, self._order) * self._signs
        return logsigmoid(signed) if log else signed.sigmoid_()


class _Differentiable(torch.autograd.Function):
    """A logit scales the leaves to its right at the rate 1 - p, and those to its left at the rate -p."""

    @staticmethod
    def forward(context: Any, logits: Tensor, paths: Arrival, log: bool) -> Tensor:
        arrival = paths.multiply_down(logits, log)
        context.save_for_backward(logits, arrival)
        context.paths, context.log = paths, log
        return arrival

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        logits, arrival = context.saved_tensors
        left, right = context.paths.sum_up(gradient if context.log else arrival * gradient)
        return right.lerp(-left, logits.sigmoid()), None, None
