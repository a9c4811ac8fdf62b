"""Adding hidden units between epochs."""

import math
import sys
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import LightningModule

from .base import ArchitectureCallback
from .cost import CostName
from .edits import Offer, Ranking
from .layers.network.named import NamedWidth
from .layers.network.network import Network
from .layers.network.selection import Selection
from .options import at_least, one_of
from .policies import GainPolicy, GrowthPolicyName, Policy, ThresholdPolicy, ValidationPolicy
from .policies.base import DEFAULT_PRICE, choose
from .probing.probe import Probe
from .protocols import Deepenable, GrowthInit, HasGrowthPolicy, Resizer, Widenable, Widening, find_part
from .scheduling.timing import Timing

_MOST_UNITS = 256  # stops growth that was given no limit before it makes every step slow


class UnitInsertion(ArchitectureCallback[Widenable | Resizer]):
    """Widens hidden layers while training goes on.

    A model that implements `Widenable` says how it grows. In any other module it finds every width that can grow
    safely. By default it takes, before each epoch, all growth that gains more than `price`. For one layer the rule is
    `GainPolicy`, which stops when the training loss no longer falls, and for a whole network it is `WideningPolicy`.
    Both are in policies/grow_or_stop.py.

    Args:
        layers: One width alone: the layer that makes its units and the layer that reads them, by name.
        growth_policy: When to grow: "gain", "threshold", "validation", or a policy object.
        growth_init: "residual" fits a new unit to the frozen network's residual, and leaves the outputs as
            they were. "random" draws small weights. A whole network takes the best of random units either way.
        max_hidden: The most units that a layer may have. Unless `max_params` is the limit, it is by default 256,
            or twice what a wider layer starts with.
        price: The nats of training loss that a unit must remove under the gain policy. Higher gives smaller.
            In a whole network it scales what each new parameter must explain of the gradient.
        sample_rows: The training rows on which gains are measured. By default up to some thousands: fewer if they are
            long, more where the model asks for them on a large table.
        max_params: The most parameters that the module may grow to. A teacher's do not count.
        include: Grow only the widths that these layers make. They are names, in which * stands for anything.
        exclude: Leave the widths that these layers make.
        equal_widths: Keep a width equal in all blocks, and write it into a Hugging Face model's config, so that
            `from_pretrained` can load the model. Widths that the config cannot describe are left.
        cost: What new units compete by: their gain for each of their "parameters", their "flops" or their "latency".
            See `Pruning`. `max_params` still counts parameters.
        round_to: A width that grows gets a multiple of this.
        start: When to take the first growth step: a number of optimizer steps, or a share of the run under 1.
        every_n_steps: The optimizer steps between two growth steps. By default an epoch.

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
        max_hidden: int | None = None,
        price: float = DEFAULT_PRICE,
        sample_rows: int | None = None,
        *,
        max_params: int | None = None,
        include: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        equal_widths: bool = False,
        cost: CostName = "parameters",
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
            return NamedWidth(module, self._selection, growing=True, state=self)
        if not self._selection.name and (target := find_part(module, Widenable)):  # type: ignore[type-abstract]
            self._selection.refuse_for(target)
            return target
        if isinstance(module, Deepenable):
            raise ValueError(
                f"UnitInsertion finds no hidden layer to widen in {type(module).__name__}. "
                "A tree grows with TreeDeepening."
            )
        return Network(module, self._selection, growing=True, state=self)

    def choose_policy(self) -> Policy | None:
        if self.growth_policy == "gain" and isinstance(self.target, HasGrowthPolicy):
            return self.target.growth_policy(self.price)
        return None

    def propose_growth(self, probe: Probe) -> Offer:
        budget = self.max_params or math.inf
        widening = Widening(self._room, budget, self.price, self.growth_init, self.policy.priced)
        return self.resizer.offer_units(probe, widening)

    def propose_removals(self, probe: Probe, ranking: Ranking) -> Offer:
        return self.resizer.offer_removals(probe, ranking)

    def _room(self, name: str, size: int) -> int:
        """How many more units the width of that `name` may get."""
        first = self._first_sizes.setdefault(name, size)
        return (self.max_hidden or (sys.maxsize if self.max_params else max(_MOST_UNITS, 2 * first))) - size

    def _reset(self) -> None:
        super()._reset()
        self._first_sizes: dict[str, int] = {}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"first_sizes": dict(self._first_sizes)}

    def _restore(self, state_dict: dict[str, Any]) -> None:
        super()._restore(state_dict)
        self._first_sizes = dict(state_dict["first_sizes"])
