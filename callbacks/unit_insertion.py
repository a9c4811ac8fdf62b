"""Adding hidden units between epochs."""

import math
import sys
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from .base import ArchitectureCallback
from .edits import Offer
from .layers.network.named import NamedWidth
from .layers.network.network import Network
from .layers.network.selection import Selection
from .options import at_least, choose, one_of
from .policies import GainPolicy, GrowthPolicyName, Policy, ThresholdPolicy, ValidationPolicy
from .policies.base import DEFAULT_PRICE
from .policies.widening import WideningPolicy
from .probing.probe import Probe
from .protocols import Deepenable, GrowthInit, Prunable, Ranking, Widenable, find_part
from .scheduling.timing import Timing

_MOST_UNITS = 256
# What a new parameter of a whole network must explain of the gradient, at the default price. Tuned, not derived.
_SHARE_FOR_A_PARAMETER = 3e-6


class UnitInsertion(ArchitectureCallback[Widenable | Network]):
    """Widens hidden layers while training goes on.

    A model that implements `Widenable` says how it grows. In any other module it finds every width that can grow
    safely. By default it takes, before each epoch, all growth that gains more than `price`. For one layer the rule is
    `GainPolicy`, in policies/grow_or_stop.py, which stops when the loss no longer bears the gains out. For a whole
    network it is in policies/widening.py.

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
        start: When to look first: a number of optimizer steps, or a share of the run under 1.
        every_n_steps: The optimizer steps between two looks. By default an epoch.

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
        start: int | float | None = None,
        every_n_steps: int | None = None,
    ) -> None:
        self.layers = layers
        self.growth_policy = growth_policy
        self.growth_init = one_of("growth_init", growth_init, ("residual", "random"))
        self.max_hidden = max_hidden if max_hidden is None else at_least("max_hidden", max_hidden, 1)
        self.max_params = max_params if max_params is None else at_least("max_params", max_params, 1)
        self.price = price
        self._selection = Selection.checked(layers, include, exclude, equal_widths)
        self._has_default_policy = growth_policy == "gain"
        policies = {
            "gain": GainPolicy(at_least("price", price, 0)),
            "threshold": ThresholdPolicy(),
            "validation": ValidationPolicy(),
        }
        timing = Timing(start, every_n_steps)
        super().__init__(choose(growth_policy, policies), self._selection.name, sample_rows, timing)

    def find_target(self, module: LightningModule) -> Widenable | Network:
        if self.layers:
            return NamedWidth(module, self._selection, growing=True, twins=self.twins)
        if not self._selection.name and (target := find_part(module, Widenable)):  # type: ignore[type-abstract]
            return target
        if isinstance(module, Deepenable):
            raise ValueError(
                f"UnitInsertion finds no hidden layer to widen in {type(module).__name__}. "
                "A tree grows with TreeDeepening."
            )
        return Network(module, self._selection, growing=True, twins=self.twins)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        if self._has_default_policy and hasattr(self.target, "growth_policy"):
            self._use_policy(self.target.growth_policy(self.price))
        elif self._has_default_policy and type(self.target) is Network:
            self._use_policy(WideningPolicy())

    def propose_growth(self, probe: Probe) -> Offer:
        budget, target, priced = self.max_params or math.inf, self.target, self.policy.priced
        if isinstance(target, NamedWidth) and (pair := target.dense_pair(probe)):
            target = pair
        if isinstance(target, Network):
            # A budget says what size the user can afford, and any real gain is then worth its parameters.
            bar = 0.0 if self.max_params else self.price / DEFAULT_PRICE * _SHARE_FOR_A_PARAMETER
            return target.propose_units(
                probe, room=lambda each: self._room(each.name, each.size), budget=budget, bar=bar
            )
        if (room := self._room("", target.size)) <= 0:
            return Offer()
        offer = target.propose_units(probe, limit=room, init=self.growth_init, priced=priced)
        if self.max_params is None:
            return offer
        counts = range(1, len(offer.values) + 1)
        fitting = bisect_right(
            counts, budget, key=partial(offer.parameters_after, probe.module, apart=self.teachers)
        )
        return replace(offer, values=offer.values[:fitting])

    def propose_removals(self, probe: Probe, ranking: Ranking) -> Offer:
        return (
            self.target.propose_removals(probe, ranking=ranking)
            if isinstance(self.target, Prunable)
            else Offer()
        )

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
        self._first_sizes = dict(state_dict.get("first_sizes", {}))
