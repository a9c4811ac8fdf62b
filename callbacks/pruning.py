"""Removing what a model does not need, between epochs."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, ClassVar

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from .base import ArchitectureCallback, architecture_callbacks
from .cost import CostName
from .edits import Offer, Ranking
from .layers.network.named import NamedWidth
from .layers.network.network import Network
from .layers.network.scope.selection import Selection
from .options import at_least
from .policies import BudgetPolicy, CostPolicy, Policy
from .policies.base import DEFAULT_PRICE
from .probing.probe import Probe
from .protocols import HasFeatureLimit, HasPruningPolicy, Prunable, Resizer
from .records.summary import PruningReport, Summary
from .scheduling.round_schedule import round_schedules
from .scheduling.timing import Timing


class Pruning(ArchitectureCallback[Prunable | Resizer]):
    """Removes hidden units, channels, attention heads, residual blocks, subtrees or stored rows. The tensors shrink.

    A model that implements `Prunable` says what can go. In any other module it finds every width that can be resized
    safely. It removes what is worth less than its price (`CostPolicy`) or, given `amount` or `max_params`, what adds
    the least loss for its `cost` (`BudgetPolicy`). Unless told when to `start`, it waits while the learning rate
    rises. After a removal, a monitored `ModelCheckpoint` ranks the pruned model above the earlier ones.

    Args:
        layers: One width alone: the layer that makes its units and the layer that reads them, by name.
        price: The nats of training loss that a part must be worth.
        policy: A policy object to use in place of the priced one.
        part: The submodule to prune, by name, where a model has several prunable ones.
        sample_rows: The training rows on which costs are measured. By default up to some thousands: fewer if they are
            long, more where the model asks for them on a large table.
        max_features: For a soft tree, the most columns that a gate may read. The others are taken out over some
            epochs, and the tree is trained to be followed along one path. With 1 it is axis-aligned.
        amount: The share of the module's `cost` to remove. A teacher does not count, here or in `max_params`.
        max_params: The most parameters that the module may keep.
        cost: What `amount` is a share of, and what units compete by: "parameters", "flops" or "latency". The last two
            are those of the step's forward pass on one batch, in eval mode. Latency is timed on the present device, so
            two runs do not prune exactly alike.
        round_to: A width that shrinks gets a multiple of this, as kernels and quantisers prefer. For attention heads
            it counts their features.
        blocks: Let whole residual blocks compete with units. The later blocks are renumbered, and a Hugging Face config
            follows. `include`, `exclude` and `report` go by the names that the layers had at the start.
        include: Prune only the widths that these layers make. They are names, in which * stands for anything.
        exclude: Leave the widths that these layers make.
        equal_widths: Keep a width equal in all blocks, and write it into a Hugging Face model's config, so that
            `from_pretrained` can load the model. Widths that the config cannot describe are left.
        start: When to take the first growth step: a number of optimizer steps, or a share of the run under 1.
        every_n_steps: The optimizer steps between two growth steps. By default an epoch, or with a budget a share of
            the run.

    Attributes:
        report: For a whole network, what the run has done to it. It is printed when the fit ends.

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
    plain_state: ClassVar = [*ArchitectureCallback.plain_state, "summaries"]
    summaries: list[dict[str, Any]]

    def __init__(
        self,
        layers: tuple[str, str] | None = None,
        price: float = DEFAULT_PRICE,
        policy: Policy | None = None,
        part: str | None = None,
        sample_rows: int | None = None,
        max_features: int | None = None,
        *,
        amount: float | None = None,
        max_params: int | None = None,
        cost: CostName = "parameters",
        round_to: int = 1,
        blocks: bool = False,
        include: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        equal_widths: bool = False,
        start: int | float | None = None,
        every_n_steps: int | None = None,
    ) -> None:
        if max_features is not None and (policy or layers):
            raise ValueError("max_features is for a soft tree's gates, and takes neither policy nor layers.")
        if amount is not None or max_params is not None:
            if policy or max_features:
                raise ValueError(
                    "amount and max_params bring their own rule, and take neither policy nor max_features."
                )
            policy = BudgetPolicy(amount or 0.0, max_params)
        self.max_features = at_least("max_features", max_features, 1)
        self.price = at_least("price", price, 0)
        self.layers = layers
        self.part = part
        self._selection = Selection(layers, include, exclude, equal_widths, cost, round_to, blocks)
        if cost != "parameters" and (not (policy and policy.budgeted) or getattr(policy, "max_params", None)):
            raise ValueError(
                f"cost={cost!r} says what `amount` is a share of. Give an amount, and no max_params."
            )
        self._has_default_policy = policy is None
        if policy is None:
            policy = CostPolicy(price)
            if start is not None:
                policy.due_at_step = 0
        super().__init__(policy, self._selection.name or part, sample_rows, Timing(start, every_n_steps))

    @property
    def within_limits(self) -> bool:
        too_wide = isinstance(self.target, HasFeatureLimit) and not self.target.within_limits
        return not too_wide and not self.shortfall

    @property
    def shortfall(self) -> str:
        """Says by how much the model is over its budget, or is empty."""
        goal, cost = self._goal, self.resizer.cost
        if goal is None or cost.total() <= goal * (1 + cost.tolerance):
            return ""
        return f"Pruning found no more to remove, {cost.total() - goal:,} {cost.unit} short of its budget."

    @property
    def report(self) -> PruningReport | None:
        return PruningReport(*(Summary(**each) for each in self.summaries)) if self.summaries[1:] else None

    def summarise(self, probe: Probe) -> PruningReport:
        """Measure the model for `report`. Until the first removal this sets its `before`, and then its `after`."""
        earlier = Summary(**self.summaries[0]) if self.history and self.summaries else None
        now = self.resizer.summary(probe, earlier)
        self.summaries = [asdict(each) for each in (earlier, now) if each]
        return PruningReport(earlier or now, now)

    def find_target(self, module: LightningModule) -> Prunable | Resizer:
        if self.layers:
            return NamedWidth(module, self._selection, self)
        if target := self._selection.own_target(module, Prunable, self.part):  # type: ignore[type-abstract]
            return target
        if self.part:
            raise ValueError(
                f"Pruning finds nothing to prune in {type(module).__name__}: {self.part!r} is not Prunable. "
                f"For the widths within it, use include={self.part!r}."
            )
        return Network(module, self._selection, self)

    def choose_policy(self) -> Policy | None:
        if self.max_features is not None:
            if not isinstance(self.target, HasFeatureLimit):
                raise ValueError(
                    f"max_features needs a SoftDecisionTree, not a {type(self.target).__name__}."
                )
            return self.target.limit_features(self.max_features, self.price)
        if self._has_default_policy and isinstance(self.target, HasPruningPolicy):
            return self.target.pruning_policy(self.price)
        return None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if self.policy.budgeted and not round_schedules(trainer):
            self.timing.spread_cuts(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        if shortfall := self.shortfall:
            rank_zero_warn(shortfall)
        if self.history and self.summaries and (probe := self.samples["train"].probe()):
            report = self.summarise(probe)
            rank_zero_info(f"{type(pl_module).__name__}, before and after {self.state_key}:\n{report}")

    def verify(self, probe: Probe) -> None:
        others = (each for each in architecture_callbacks(probe.module.trainer) if each is not self)
        self.resizer.spared = {module for each in others for module in each.resizer.held}
        super().verify(probe)
        cost, goal = self.resizer.cost, self._goal
        if goal is not None and goal < (least := self.resizer.least_cost()):
            raise ValueError(
                f"Pruning cannot take {type(probe.module).__name__} from {cost.total():,} {cost.unit} to "
                f"{goal:,}: with its widths at their narrowest it still has {least:,}."
            )

    def waits(self, trainer: Trainer) -> bool:
        warming_up = self.timing.start is None and self.timing.warming_up(trainer)
        return warming_up and self.policy.waits_for_warm_up(*self.timing.periods(trainer))

    def propose_removals(self, probe: Probe, ranking: Ranking) -> Offer:
        if self.resizer.verbose and not self.history:
            self.summarise(probe)
        return self.resizer.offer_removals(probe, ranking, self._goal, self.policy.removal_bar)

    @property
    def _goal(self) -> int | None:
        return self.policy.goal_for(self.resizer.cost.total()) if self.policy.budgeted else None

    def _reset(self) -> None:
        super()._reset()
        self.summaries = []
