"""The product with a sparse matrix of zeros and ones, at a cost in proportion to its ones."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, chain, zip_longest
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad


class _Bags(NamedTuple):
    members: Tensor
    starts: Tensor

    @classmethod
    def of(cls, bags: Sequence[Sequence[int]], device: torch.device) -> Self:
        lists = [*chain(*bags)], [0, *accumulate(map(len, bags))][:-1]
        return cls(*(torch.tensor(each, dtype=torch.long, device=device) for each in lists))


class Selection:
    """Maps (n_lines, rows) to (len(chosen), rows): output i is the sum of the lines `chosen[i]`."""

    def __init__(self, chosen: Sequence[Sequence[int]], n_lines: int, device: torch.device) -> None:
        choosers: list[list[int]] = [[] for _ in range(n_lines)]
        for output, lines in enumerate(chosen):
            for line in lines:
                choosers[line].append(output)
        self._chosen = chosen
        self._bags = _Bags.of(chosen, device), _Bags.of(choosers, device)

    def __call__(self, lines: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            # ONNX would loop over the bags. This takes each one's first line, then its second..., or else zeros.
            padded, turns = pad(lines, (0, 0, 0, 1)), zip_longest(*self._chosen, fillvalue=lines.shape[0])
            return reduce(torch.add, (padded.index_select(0, torch.tensor(turn)) for turn in turns))
        sums: Tensor = _Sums.apply(lines, *self._bags)  # type: ignore[no-untyped-call]
        return sums


class _Sums(torch.autograd.Function):
    """The gradient is the transposed selection, which is much quicker than `embedding_bag`'s own."""

    @staticmethod
    def forward(context: Any, lines: Tensor, bags: _Bags, transposed: _Bags) -> Tensor:
        context.bags = transposed, bags
        return embedding_bag(bags.members, lines.detach().contiguous(), bags.starts, mode="sum")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Sums.apply(gradient, *context.bags), None, None  # type: ignore[no-untyped-call]
