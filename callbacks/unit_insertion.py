"""Adding hidden units between epochs."""

from lightning.pytorch import LightningModule

from .base import SAMPLE_ROWS, ArchitectureCallback
from .edits import Offer
from .layers.pair import LinearPair, checked_layers
from .options import at_least, choose, one_of
from .policies import GainPolicy, GrowthPolicyName, Policy, ThresholdPolicy, ValidationPolicy
from .policies.base import DEFAULT_PRICE
from .probing.probe import Probe
from .protocols import GrowthInit, Prunable, Ranking, Widenable, find_part


class UnitInsertion(ArchitectureCallback[Widenable]):
    """Widens a hidden layer while training goes on.

    By default it takes, before each epoch, all growth that gains more than `price`, and stops when the loss no
    longer bears the gains out. That rule is `GainPolicy`, in policies/grow_or_stop.py.

    Args:
        layers: The Linear that makes the hidden units and the Linear that reads them, by name. Not needed
            for a model that implements `Widenable`.
        growth_policy: When to grow: "gain", "threshold", "validation", or a policy object.
        growth_init: "residual" fits a new unit to the frozen network's residual, and leaves the outputs as
            they were. "random" draws small weights.
        max_hidden: The most units that the layer may have.
        price: The nats of training loss that a unit must remove under the gain policy. Higher gives smaller.
        sample_rows: The most training rows on which gains are measured.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> from zoo import GALNetwork
        >>> from zoo.datamodules import IrisDataModule
        >>> model, insertion = GALNetwork(), UnitInsertion(max_hidden=4)
        >>> Trainer(max_epochs=3, barebones=True, devices=1, callbacks=[insertion]).fit(model, IrisDataModule())
        >>> model.size <= 4
        True
    """

    def __init__(
        self,
        layers: tuple[str, str] | None = None,
        growth_policy: GrowthPolicyName | Policy = "gain",
        growth_init: GrowthInit = "residual",
        max_hidden: int = 256,
        price: float = DEFAULT_PRICE,
        sample_rows: int = SAMPLE_ROWS,
    ) -> None:
        self.layers = checked_layers(layers)
        self.growth_init = one_of("growth_init", growth_init, ("residual", "random"))
        self.max_hidden = at_least("max_hidden", max_hidden, 1)
        policies = {
            "gain": GainPolicy(at_least("price", price, 0)),
            "threshold": ThresholdPolicy(),
            "validation": ValidationPolicy(),
        }
        super().__init__(choose(growth_policy, policies), layers and layers[0], sample_rows)

    def find_target(self, module: LightningModule) -> Widenable:
        if self.layers:
            return LinearPair.named(module, self.layers)
        if target := find_part(module, Widenable):  # type: ignore[type-abstract]
            return target
        raise ValueError(
            f"UnitInsertion finds no hidden layer to widen in {type(module).__name__}. Name two Linear layers, "
            "as in layers=('net.0', 'net.2'); a tree grows with TreeDeepening."
        )

    def verify(self, probe: Probe) -> None:
        if isinstance(self.target, LinearPair):
            self.target.layout(probe)

    def propose_growth(self, probe: Probe) -> Offer:
        if (room := self.max_hidden - self.target.size) <= 0:
            return Offer()
        return self.target.propose_units(probe, limit=room, init=self.growth_init, priced=self.policy.priced)

    def propose_removals(self, probe: Probe, ranking: Ranking) -> Offer:
        return (
            self.target.propose_removals(probe, ranking=ranking)
            if isinstance(self.target, Prunable)
            else Offer()
        )
