"""Adding hidden units between epochs."""

import math
import sys
from collections.abc import Sequence
from typing import ClassVar

from lightning.pytorch import LightningModule

from .base import ArchitectureCallback, architecture_callbacks
from .cost import CostName
from .edits import Offer, Ranking
from .layers.network.named import NamedWidth
from .layers.network.network import Network
from .layers.network.scope.selection import Selection
from .options import at_least, one_of
from .policies import (
    ForecastPolicy,
    GainPolicy,
    GrowthPolicyName,
    Policy,
    StagedPolicy,
    ThresholdPolicy,
    ValidationPolicy,
)
from .policies.base import DEFAULT_PRICE, choose
from .probing.probe import Probe
from .protocols import Deepenable, GrowthInit, HasGrowthPolicy, Resizer, Widenable, Widening
from .scheduling.timing import Timing

_MOST_UNITS = 256  # stops growth that was given no limit before it makes every step slow
_FREE_SLOWDOWN = 1.25  # a whole network takes new units at once until its step is so much slower


class UnitInsertion(ArchitectureCallback[Widenable | Resizer]):
    """Widens hidden layers while training goes on.

    A model that implements `Widenable` says how it grows. In any other module it finds every width that can grow
    safely. By default one layer takes, before each epoch, all growth that gains more than `price`, until the training
    loss no longer falls (`GainPolicy`).

    A whole network weighs the time that new units add to every later step. Given `max_params` or `max_hidden`, it
    spreads the growth to that size over the run (`StagedPolicy`). Otherwise it grows only where its learning curve
    shows that a wider model will be ahead at the end (`ForecastPolicy`).

    Args:
        layers: One width alone: the layer that makes its units and the layer that reads them, by name.
        growth_policy: When to grow: "gain", "threshold", "validation", or a policy object.
        growth_init: "residual" fits a new unit to the frozen network's residual, and leaves the outputs as
            they were. "random" draws small weights. A whole network takes the best of random units either way.
        max_hidden: The most units that a layer may have. Unless `max_params` is the limit, it is by default 256,
            or twice what a wider layer starts with.
        price: The nats of training loss that a unit must remove under the gain policy. Higher gives smaller.
            In a whole network, a price above the default sets what each new unit must explain of the gradient.
        sample_rows: The training rows on which gains are measured. By default up to some thousands: fewer if they are
            long, more where the model asks for them on a large table.
        max_params: The most parameters that the module may grow to. A teacher's do not count.
        include: Grow only the widths that these layers make. They are names, in which * stands for anything.
        exclude: Leave the widths that these layers make.
        equal_widths: Keep a width equal in all blocks, and write it into a Hugging Face model's config, so that
            `from_pretrained` can load the model. Widths that the config cannot describe are left.
        cost: What new units compete by: their gain for each of their "parameters", their "flops" or their "latency".
            See `Pruning`. For a whole network it is by default "flops". `max_params` still counts parameters.
        round_to: A width that grows gets a multiple of this.
        start: When to take the first growth step: a number of optimizer steps, or a share of the run under 1.
        every_n_steps: The optimizer steps between two growth steps. By default an epoch, or for a whole network a
            small share of the run.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> from zoo import GALNetwork
        >>> from zoo.datamodules import IrisDataModule
        >>> model, insertion = GALNetwork(), UnitInsertion(max_hidden=4)
        >>> Trainer(max_epochs=3, barebones=True, devices=1, callbacks=[insertion]).fit(model, IrisDataModule())
        >>> model.size <= 4
        True
    """

    plain_state: ClassVar = [*ArchitectureCallback.plain_state, "first_sizes"]

    def __init__(
        self,
        layers: tuple[str, str] | None = None,
        growth_policy: GrowthPolicyName | Policy = "gain",
        growth_init: GrowthInit = "residual",
        max_hidden: int | None = None,
        price: float = DEFAULT_PRICE,
        sample_rows: int | None = None,
        *,
        max_params: int | None = None,
        include: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        equal_widths: bool = False,
        cost: CostName | None = None,
        round_to: int = 1,
        start: int | float | None = None,
        every_n_steps: int | None = None,
    ) -> None:
        self.layers = layers
        self.growth_policy = growth_policy
        self.growth_init = one_of("growth_init", growth_init, ("residual", "random"))
        self.max_hidden = at_least("max_hidden", max_hidden, 1)
        self.max_params = at_least("max_params", max_params, 1)
        self.price = price
        self._selection = Selection(layers, include, exclude, equal_widths, cost, round_to)
        policies = {
            "gain": GainPolicy(at_least("price", price, 0)),
            "threshold": ThresholdPolicy(),
            "validation": ValidationPolicy(),
        }
        timing = Timing(start, every_n_steps)
        super().__init__(choose(growth_policy, policies), self._selection.name, sample_rows, timing)

    def find_target(self, module: LightningModule) -> Widenable | Resizer:
        if self.layers:
            return NamedWidth(module, self._selection, self)
        if target := self._selection.own_target(module, Widenable):  # type: ignore[type-abstract]
            return target
        if isinstance(module, Deepenable):
            raise ValueError(
                f"UnitInsertion finds no hidden layer to widen in {type(module).__name__}. "
                "A tree grows with TreeDeepening."
            )
        return Network(module, self._selection, self)

    def choose_policy(self) -> Policy | None:
        if self.growth_policy != "gain":
            return None
        if isinstance(self.target, HasGrowthPolicy):
            return self.target.growth_policy(self.price)
        if self.resizer.paced:
            return (StagedPolicy if self.max_params or self.max_hidden else ForecastPolicy)(_FREE_SLOWDOWN)
        return None

    def final_cost(self, probe: Probe) -> float:
        return self.resizer.most_cost(probe, self._widening(self.max_params or math.inf))

    def propose_growth(self, probe: Probe) -> Offer:
        to_come = math.prod(each.growth_to_come for each in architecture_callbacks(probe.module.trainer))
        return self.resizer.offer_units(probe, self._widening((self.max_params or math.inf) / to_come))

    def _widening(self, budget: float) -> Widening:
        price = max(self.price - DEFAULT_PRICE, 0.0) if self.policy.charges_time else self.price
        return Widening(self._room, budget, price, self.growth_init, self.policy.priced)

    def propose_removals(self, probe: Probe, ranking: Ranking) -> Offer:
        return self.resizer.offer_removals(probe, ranking)

    def _room(self, name: str, size: int) -> int:
        """How many more units the width of that `name` may get."""
        first = self.first_sizes.setdefault(name, size)
        return (self.max_hidden or (sys.maxsize if self.max_params else max(_MOST_UNITS, 2 * first))) - size

    def _reset(self) -> None:
        super()._reset()
        self.first_sizes: dict[str, int] = {}
