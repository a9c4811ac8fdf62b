"""Removing what a model does not need, between epochs."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from lightning.pytorch import LightningModule, Trainer

from .base import SAMPLE_ROWS, ArchitectureCallback
from .edits import Offer
from .layers.pair import LinearPair, checked_layers
from .options import at_least
from .policies.base import DEFAULT_PRICE, PRUNING_MARGIN, Decision, Evidence, Policy
from .probing.probe import Probe
from .protocols import Prunable, Ranking, find_part

_STEPS_TO_MATURE = 500
_STEPS_TO_RECOVER = 100


@dataclass
class CostPolicy(Policy):
    """Remove every part that is worth less than a share, `PRUNING_MARGIN`, of the `price`.

    It waits until growth has ended, so the two cannot chase each other. Under a `RoundSchedule` it then prunes
    once, and the finishing epochs repair the model. Otherwise it gives the model some hundreds of steps to learn,
    or half of the epochs that are left, and then prunes and pauses in turn until every part is worth keeping.

    Args:
        price: The nats of training loss, summed over the rows, that a part had to remove to enter.

    Example:
        >>> pruning = Pruning(policy=CostPolicy(price=10))
    """

    state_keys = ("last_growing_epoch", "due_at_step")
    priced = True

    price: float = DEFAULT_PRICE
    last_growing_epoch: int = field(default=0, init=False)
    due_at_step: int = field(default=_STEPS_TO_MATURE, init=False)

    def decide(self, evidence: Evidence) -> Iterator[Decision]:
        if evidence.others_growing:
            self.last_growing_epoch, self.due_at_step = evidence.epoch, evidence.step + _STEPS_TO_MATURE
        elif evidence.in_rounds and self.last_growing_epoch:
            if removal := self._removal(evidence):
                yield removal
            yield Decision("finish")
        elif (
            not evidence.learns_between_checks
            or evidence.step >= self.due_at_step
            or evidence.epoch - self.last_growing_epoch >= evidence.epochs_left
        ):
            self.due_at_step = evidence.step + _STEPS_TO_RECOVER
            yield self._removal(evidence) or Decision("finish")

    def _removal(self, evidence: Evidence) -> Decision | None:
        bar = self.price * PRUNING_MARGIN
        costs = list(takewhile(lambda cost: cost < bar, evidence.costs()))
        return Decision("prune", f"worth under {bar:g} nats each", len(costs)) if costs else None


class Pruning(ArchitectureCallback[Prunable]):
    """Removes hidden units, subtrees or stored rows that are not worth their price. The tensors shrink.

    Its rule is `CostPolicy`. After a removal, a monitored `ModelCheckpoint` ranks the pruned model above the
    earlier ones.

    Args:
        layers: The Linear that makes the hidden units and the Linear that reads them, by name. Not needed
            for a model that implements `Prunable`.
        price: The nats of training loss that a part must be worth.
        policy: A policy object to use in place of the priced one.
        part: The submodule to prune, by name, where a model has several prunable ones.
        sample_rows: The most training rows on which costs are measured.
        max_features: For a soft tree, the most columns that a gate may read. The others are taken out over some
            epochs, and the tree is trained to be followed along one path. With 1 it is axis-aligned.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> from zoo import GALNetwork
        >>> from zoo.datamodules import IrisDataModule
        >>> model, pruning = GALNetwork(initial_hidden=16), Pruning(price=1000)
        >>> Trainer(max_epochs=3, barebones=True, devices=1, callbacks=[pruning]).fit(model, IrisDataModule())
        >>> model.size < 16
        True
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
        if max_features is not None and (policy or layers):
            raise ValueError("max_features is for a soft tree's gates, and takes neither policy nor layers.")
        self.max_features = (
            max_features if max_features is None else at_least("max_features", max_features, 1)
        )
        self.price = at_least("price", price, 0)
        self.layers = checked_layers(layers)
        self.part = part
        super().__init__(policy or CostPolicy(price), layers[0] if layers else part, sample_rows)

    @property
    def within_limits(self) -> bool:
        return getattr(self.target, "within_limits", True)

    def find_target(self, module: LightningModule) -> Prunable:
        if self.layers:
            return LinearPair.named(module, self.layers)
        if target := find_part(module, Prunable, self.part):  # type: ignore[type-abstract]
            return target
        raise ValueError(
            f"Pruning finds nothing to prune in {type(module).__name__}. "
            "Name two Linear layers, as in layers=('net.0', 'net.2')."
        )

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        if self.max_features is not None:
            if not hasattr(self.target, "limit_features"):
                raise ValueError(
                    f"max_features needs a SoftDecisionTree, not a {type(self.target).__name__}."
                )
            self._use_policy(self.target.limit_features(self.max_features, self.price))

    def verify(self, probe: Probe) -> None:
        if isinstance(self.target, LinearPair):
            self.target.layout(probe)

    def propose_removals(self, probe: Probe, ranking: Ranking) -> Offer:
        return self.target.propose_removals(probe, ranking=ranking)
