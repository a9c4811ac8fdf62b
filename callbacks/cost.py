"""The size of a model as a cost: the quantity that a budget limits, and by which units of different layers compete."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import nn

from .edits import Edit, Offer, stack_edits, tensor_edits
from .trainer.internals import children_by_name

CostName = Literal["parameters", "flops", "latency"]


class Cost(ABC):
    """A measure of a model's size.

    Attributes:
        tolerance: For a cost that is measured, the share by which a total may exceed a budget and still meet it.
    """

    unit: ClassVar[str]
    tolerance: ClassVar[float] = 0.0

    @abstractmethod
    def total(self, edit: Edit = ()) -> int:
        """The cost that the model has, or would have after `edit`."""

    def after(self, offer: Offer, count: int) -> int:
        """The total after the first `count` changes of `offer`."""
        return offer.model_costs[count - 1] if offer.model_costs and count else self.total(offer.take(count))


@dataclass
class ParameterCount(Cost):
    """Counts the parameters of `root`, except those of the submodules in `excluded`."""

    unit = "parameters"

    root: nn.Module
    excluded: Collection[nn.Module] = ()

    def total(self, edit: Edit = ()) -> int:
        return sum(shape.numel() for shape in self.shapes(edit))

    def shapes(self, edit: Edit = ()) -> Iterator[torch.Size]:
        """The shape that each counted parameter has after `edit`."""
        left_out = {each for module in self.excluded for each in module.parameters()}
        values = {id(getattr(each.module, each.name, None)): each.value for each in tensor_edits(edit)}
        uses: dict[torch.Tensor, int] = {}
        for change in stack_edits(edit):
            for at, child in enumerate(children_by_name(change.module).values()):
                uses |= dict.fromkeys(child.parameters(), change.sources.count(at))
        for each in self.root.parameters():
            if each not in left_out:
                yield from [values.get(id(each), each).shape] * uses.get(each, 1)
