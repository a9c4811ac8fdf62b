"""Removing what a model does not need, between epochs."""

from typing import cast

from lightning.pytorch import LightningModule

from .base import SAMPLE_ROWS, ArchitectureCallback
from .edits import Offer
from .layers import LinearPair
from .options import at_least
from .policies import CostPolicy, Policy, SparsePolicy
from .policies.gain import DEFAULT_PRICE
from .probing.probe import Probe
from .protocols import Prunable, Ranking, Thinnable, find_part


class Pruning(ArchitectureCallback[Prunable]):
    """Removes hidden units, subtrees or stored rows that are not worth their price. The tensors shrink.

    Args:
        layers: The Linear that makes the hidden units and the Linear that reads them, by name. Not needed
            for a model that implements `Prunable`.
        price: The nats of training loss that a part must be worth.
        policy: A policy object to use in place of the priced one.
        part: The submodule to prune, by name, where a model has several prunable ones.
        sample_rows: The most rows to look at.
        max_features: For a soft tree, the most columns that a gate may read. The others are taken out over some
            epochs, and the tree is trained to be followed along one path. With 1 it is axis-aligned.
    """

    grows = False

    def __init__(
        self,
        layers: tuple[str, str] | None = None,
        price: float = DEFAULT_PRICE,
        policy: Policy | None = None,
        part: str | None = None,
        sample_rows: int = SAMPLE_ROWS,
        max_features: int | None = None,
    ) -> None:
        self.max_features = max_features
        if max_features is not None:
            if policy or layers:
                raise ValueError(
                    "max_features is for a soft tree's gates, and takes neither policy nor layers."
                )
            policy = SparsePolicy(at_least("price", price, 0), at_least("max_features", max_features, 1))
        self.layers = layers
        self.part = part
        super().__init__(
            policy or CostPolicy(at_least("price", price, 0)), layers[0] if layers else part, sample_rows
        )

    @property
    def within_limits(self) -> bool:
        return self.max_features is None or cast(Thinnable, self.target).widest_gate <= self.max_features

    def find_target(self, module: LightningModule) -> Prunable:
        if self.layers:
            return LinearPair.named(module, self.layers)
        if target := find_part(module, Prunable, self.part):  # type: ignore[type-abstract]
            if self.max_features is not None:
                if not isinstance(target, Thinnable):
                    raise ValueError(f"max_features needs a SoftDecisionTree, not a {type(target).__name__}.")
                target.sparse = True
            return target
        raise ValueError(
            f"Pruning finds nothing to prune in {type(module).__name__}. "
            "Name two Linear layers, as in layers=('net.0', 'net.2')."
        )

    def verify(self, probe: Probe) -> None:
        if isinstance(self.target, LinearPair):
            self.target.layout(probe)

    def propose_removals(self, probe: Probe, ranking: Ranking) -> Offer:
        if ranking == "features" and self.max_features:
            return cast(Thinnable, self.target).propose_thinning(probe, max_features=self.max_features)
        return self.target.propose_removals(probe, ranking=ranking)
