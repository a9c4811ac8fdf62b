"""Splitting a tree's leaves between epochs."""

from dataclasses import replace
from typing import Literal

from lightning.pytorch import LightningModule

from .base import ArchitectureCallback
from .edits import Offer
from .options import at_least, one_of
from .policies import GainPolicy, GrowthPolicyName, Policy, ThresholdPolicy, TrialPolicy
from .policies.base import DEFAULT_PRICE, choose
from .probing.probe import Probe
from .protocols import Deepenable, HasGrowthPolicy, find_part

# The "validation" policy shares the epochs among its trials, so each needs a fair part of the run.
_MOST_TRIALS = 15


class TreeDeepening(ArchitectureCallback[Deepenable]):
    """Deepens a tree while training goes on.

    By default it takes, before each epoch, all growth that gains more than `price`, and stops when the training
    loss no longer falls. That rule is `GainPolicy`, in policies/grow_or_stop.py.

    Args:
        growth_policy: When to grow: "gain", "threshold", "validation", or a policy object. "validation" shares
            the epochs between the sizes, and undoes the first growth that does not improve the validation loss.
        mode: Whether the threshold and validation policies split a whole "level" at a time, or the one "leaf"
            that most error reaches. The gain policy splits whichever leaves pay.
        max_depth: The most gates on a path.
        max_leaves: The most leaves. Where more splits pay than fit, the best are taken.
        jitter: The sd of the noise that separates two new children. With 0, a gate that starts at zero never learns.
        price: The nats of training loss that a split must remove under the gain policy. Higher gives smaller.
        tree: The submodule to deepen, by name, where a model has several trees.
        sample_rows: The most training rows on which gains are measured. By default some thousands, or more
            where the model asks for them on a large table.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> from zoo import SoftDecisionTree
        >>> from zoo.datamodules import IrisDataModule
        >>> model, deepening = SoftDecisionTree(), TreeDeepening(max_leaves=4)
        >>> Trainer(max_epochs=3, barebones=True, devices=1, callbacks=[deepening]).fit(model, IrisDataModule())
        >>> model.n_leaves <= 4
        True
    """

    def __init__(
        self,
        growth_policy: GrowthPolicyName | Policy = "gain",
        mode: Literal["level", "leaf"] = "level",
        max_depth: int = 12,
        max_leaves: int | None = None,
        jitter: float = 0.2,
        price: float = DEFAULT_PRICE,
        tree: str | None = None,
        sample_rows: int | None = None,
    ) -> None:
        self.growth_policy = growth_policy
        self.max_depth = at_least("max_depth", max_depth, 1)
        self.max_leaves = at_least("max_leaves", max_leaves, 2)
        self.jitter = at_least("jitter", jitter, 0)
        self.price = at_least("price", price, 0)
        self.tree = tree
        self.mode = mode
        by_level = one_of("mode", mode, ("level", "leaf")) == "level"
        policies = {
            "gain": GainPolicy(price),
            "threshold": ThresholdPolicy(all_at_once=by_level),
            "validation": TrialPolicy(
                max_depth if by_level else min(2**max_depth - 1, _MOST_TRIALS), by_level
            ),
        }
        super().__init__(choose(growth_policy, policies), tree, sample_rows)

    def find_target(self, module: LightningModule) -> Deepenable:
        if target := find_part(module, Deepenable, self.tree):  # type: ignore[type-abstract]
            return target
        raise ValueError(
            f"TreeDeepening finds no tree {f'named {self.tree!r} ' if self.tree else ''}in {type(module).__name__}. "
            "It needs a module that implements Deepenable; a hidden layer grows with UnitInsertion."
        )

    def choose_policy(self) -> Policy | None:
        if self.growth_policy == "gain" and isinstance(self.target, HasGrowthPolicy):
            return self.target.growth_policy(self.price)
        return None

    def propose_growth(self, probe: Probe) -> Offer:
        room = None if self.max_leaves is None else self.max_leaves - self.target.size
        if room is not None and room <= 0:
            return Offer()
        priced = self.policy.priced
        offer = self.target.propose_splits(probe, max_depth=self.max_depth, jitter=self.jitter, priced=priced)
        if priced and room is not None:
            room -= room // 2  # keep half of the room for the new leaves, whose splits may gain more
        return replace(offer, values=offer.values[:room])
