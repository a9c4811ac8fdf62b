"""Removing what a model does not need, between epochs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from .base import ArchitectureCallback
from .edits import Offer, count_parameters
from .layers.network.named import NamedWidth
from .layers.network.network import Network
from .layers.network.selection import Selection
from .options import at_least
from .policies.base import DEFAULT_PRICE, PRUNING_MARGIN, Decision, Evidence, Policy
from .policies.budget import BudgetPolicy
from .probing.probe import Probe
from .protocols import Prunable, Ranking, find_part
from .scheduling.round_schedule import round_schedules
from .scheduling.run_length import RunLength
from .scheduling.timing import Timing

_STEPS_TO_MATURE = 500
_STEPS_TO_RECOVER = 100
# The cuts towards a budget begin after this share of the run, and are this share of the rest apart.
_SHARE_BEFORE_CUTS, _SHARE_BETWEEN_CUTS = 0.2, 0.2
_EPOCHS_OF_AN_OPEN_RUN = 20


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
    """Removes hidden units, channels, attention heads, subtrees or stored rows. The tensors shrink.

    A model that implements `Prunable` says what can go. In any other module it finds every width that can be resized
    safely. It removes what is not worth its price (`CostPolicy`) or, given `amount` or `max_params`, what costs the
    least loss for each parameter (`BudgetPolicy`). Unless told when to `start`, it waits out a rising learning rate.
    After a removal, a monitored `ModelCheckpoint` ranks the pruned model above the earlier ones.

    Args:
        layers: One width alone: the layer that makes its units and the layer that reads them, by name.
        price: The nats of training loss that a part must be worth.
        policy: A policy object to use in place of the priced one.
        part: The submodule to prune, by name, where a model has several prunable ones.
        sample_rows: The training rows on which costs are measured. By default up to some thousands: fewer if they are
            long, more where the model asks for them on a large table.
        max_features: For a soft tree, the most columns that a gate may read. The others are taken out over some
            epochs, and the tree is trained to be followed along one path. With 1 it is axis-aligned.
        amount: The share of the module's parameters to remove. A teacher's do not count, here or in `max_params`.
        max_params: The most parameters that the module may keep.
        include: Prune only the widths that these layers make. They are names, in which * stands for anything.
        exclude: Leave the widths that these layers make.
        equal_widths: Keep a width equal in all blocks, and write it into a Hugging Face model's config, so that
            `from_pretrained` can load the model. Widths that the config cannot describe are left.
        start: When to look first: a number of optimizer steps, or a share of the run under 1.
        every_n_steps: The optimizer steps between two looks. By default an epoch, or with a budget a share of the run.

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
        sample_rows: int | None = None,
        max_features: int | None = None,
        *,
        amount: float | None = None,
        max_params: int | None = None,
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
        self.max_features = (
            max_features if max_features is None else at_least("max_features", max_features, 1)
        )
        self.price = at_least("price", price, 0)
        self.layers = layers
        self.part = part
        self._selection = Selection.checked(layers, include, exclude, equal_widths)
        self._has_default_policy = policy is None
        if policy is None:
            policy = CostPolicy(price)
            if start is not None:
                policy.due_at_step = 0
        super().__init__(policy, self._selection.name or part, sample_rows, Timing(start, every_n_steps))

    @property
    def within_limits(self) -> bool:
        return getattr(self.target, "within_limits", True) and self._excess <= 0

    def find_target(self, module: LightningModule) -> Prunable:
        if self.layers:
            return NamedWidth(module, self._selection, growing=False, twins=self.twins)
        if not self._selection.name and (target := find_part(module, Prunable, self.part)):  # type: ignore[type-abstract]
            return target
        if self.part:
            raise ValueError(
                f"Pruning finds nothing to prune in {type(module).__name__}: {self.part!r} is not Prunable. "
                f"For the widths within it, use include={self.part!r}."
            )
        return Network(module, self._selection, growing=False, twins=self.twins)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        self._module = pl_module
        if self.max_features is not None:
            if not hasattr(self.target, "limit_features"):
                raise ValueError(
                    f"max_features needs a SoftDecisionTree, not a {type(self.target).__name__}."
                )
            self._use_policy(self.target.limit_features(self.max_features, self.price))
        elif self._has_default_policy and hasattr(self.target, "pruning_policy"):
            self._use_policy(self.target.pruning_policy(self.price))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if isinstance(self.policy, BudgetPolicy) and not round_schedules(trainer):
            self._spread_cuts(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        if self._excess > 0:
            rank_zero_warn(
                f"Pruning found no more to remove, {self._excess:,} parameters short of its budget."
            )

    def verify(self, probe: Probe) -> None:
        super().verify(probe)
        goal = self._goal
        if (
            goal is not None
            and isinstance(self.target, Network)
            and goal < (fewest := self.target.fewest_parameters())
        ):
            raise ValueError(
                f"Pruning cannot take {type(probe.module).__name__} from {self._count_parameters():,} parameters to "
                f"{goal:,}: with its widths at their narrowest it still has {fewest:,}."
            )

    def waits(self, trainer: Trainer) -> bool:
        if self.timing.start is not None or not self.timing.warming_up(trainer):
            return False
        passed, left = self.timing.periods(trainer)
        return passed < left if isinstance(self.policy, BudgetPolicy) else type(self.policy) is CostPolicy

    def propose_removals(self, probe: Probe, ranking: Ranking) -> Offer:
        if isinstance(self.target, Network):
            bar = self.policy.price * PRUNING_MARGIN if isinstance(self.policy, CostPolicy) else 0.0
            return self.target.propose_removals(probe, ranking=ranking, budget=self._goal, bar=bar)
        return self.target.propose_removals(probe, ranking=ranking)

    def _count_parameters(self) -> int:
        return count_parameters(self._module, apart=self.teachers)

    @property
    def _goal(self) -> int | None:
        return (
            self.policy.goal_for(self._count_parameters()) if isinstance(self.policy, BudgetPolicy) else None
        )

    @property
    def _excess(self) -> int:
        return 0 if (goal := self._goal) is None else self._count_parameters() - goal

    def _spread_cuts(self, trainer: Trainer) -> None:
        """Time the cuts by the length of the run, so that even one epoch trains before, between and after them."""
        length, timing = RunLength.of(trainer), self.timing
        steps = length.steps
        if steps == math.inf or trainer.early_stopping_callbacks:
            steps = min(steps, _EPOCHS_OF_AN_OPEN_RUN * length.epoch_steps)
        if steps < math.inf:
            if timing.start is None:
                timing.first_step = round(_SHARE_BEFORE_CUTS * steps)
            rest = steps - (timing.first_step or 0)
            timing.interval = timing.interval or max(1, round(_SHARE_BETWEEN_CUTS * rest))
