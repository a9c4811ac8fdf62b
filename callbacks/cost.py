"""The size of a model as a cost: the quantity that a budget limits, and by which units of different layers compete."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from .edits import Edit, Offer, Place


class Cost(ABC):
    """A measure of a model's size that is a weighted count of the entries of its tensors."""

    unit: ClassVar[str]

    @abstractmethod
    def total(self, edit: Edit = ()) -> int:
        """The cost that the model has, or would have after `edit`."""

    @abstractmethod
    def per_entry(self, place: Place) -> int:
        """What each entry of one tensor adds to the total."""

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
        left_out = {each for module in self.excluded for each in module.parameters()}
        values = {id(getattr(each.module, each.name, None)): each.value for each in edit}
        counted = (each for each in self.root.parameters() if each not in left_out)
        return sum(values.get(id(each), each).numel() for each in counted)

    def per_entry(self, place: Place) -> int:
        return int(isinstance(place.tensor, nn.Parameter))
