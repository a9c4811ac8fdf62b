"""Adding residual blocks while training goes on."""

import math
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from .base import ArchitectureCallback, architecture_callbacks
from .edits import Offer
from .layers.network.depth import Depth
from .layers.network.scope.selection import Selection
from .options import at_least
from .policies import ForecastPolicy, Policy, StagedPolicy
from .probing.probe import Probe
from .scheduling.timing import Timing
from .trainer.optimizer_groups import Groups, named_groups, regroup

_GROUPS_KEY = "optimizer_groups"


class BlockInsertion(ArchitectureCallback[Depth]):
    """Deepens each stack of residual blocks while training goes on, so that most steps train a cheaper network.

    Build the module with a block or two in each stack. A stack grows by repeating its blocks, with their optimizer
    state, and a Hugging Face config follows. The loss rises at that moment, and is back within some hundred steps.

    Given `max_blocks`, it spreads the growth over the run (`StagedPolicy`). Otherwise it grows only where its learning
    curve shows that a deeper model will be ahead at the end (`ForecastPolicy`), which suits a Trainer with `max_time`.

    Args:
        max_blocks: The blocks that each stack is to end with. The first block of a ResNet's stage counts, although it
            changes the shape and is not copied.
        growth_policy: A policy object to use in place of the default. Each growth on offer is one block.
        include: Deepen only the stacks that these modules hold. They are names, in which * stands for anything.
        exclude: Leave the stacks that these modules hold.
        start: When to take the first growth step: a number of optimizer steps, or a share of the run under 1.
        every_n_steps: The optimizer steps between two growth steps. By default a small share of the run.

    Example:
        >>> import torch
        >>> from lightning.pytorch import Trainer
        >>> class Encoder(LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.blocks = torch.nn.Sequential(torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
        ...     def training_step(self, x):
        ...         return (self.blocks(x) - x).square().mean()
        ...     def configure_optimizers(self):
        ...         return torch.optim.Adam(self.parameters())
        >>> model, batches = Encoder(), torch.utils.data.DataLoader(torch.randn(24, 5, 8), 2)
        >>> Trainer(max_epochs=1, barebones=True, devices=1, callbacks=[BlockInsertion(4)]).fit(model, batches)
        >>> len(model.blocks)
        4
    """

    measures_on_sample = False
    _saved_groups: list[Groups]

    def __init__(
        self,
        max_blocks: int | None = None,
        *,
        growth_policy: Policy | None = None,
        include: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        start: int | float | None = None,
        every_n_steps: int | None = None,
    ) -> None:
        if max_blocks is not None and type(max_blocks) is not int:
            raise ValueError(f"max_blocks must be a whole number, not {max_blocks!r}.")
        self.max_blocks = at_least("max_blocks", max_blocks, 1)
        self._selection = Selection(include=include, exclude=exclude)
        policy = growth_policy or (StagedPolicy() if max_blocks else ForecastPolicy())
        super().__init__(policy, self._selection.name, None, Timing(start, every_n_steps))

    def find_target(self, module: LightningModule) -> Depth:
        return Depth(module, self._selection, self)

    def final_cost(self, probe: Probe) -> float:
        return sum(max(stack.depth, self.max_blocks or math.inf) for stack in self.target.stacks)

    @property
    def growth_to_come(self) -> float:
        if not self.max_blocks or self.finished:
            return 1.0
        return max(self.max_blocks * len(self.target.stacks) / self.target.size, 1.0)

    def propose_growth(self, probe: Probe) -> Offer:
        growers = (each for each in architecture_callbacks(probe.module.trainer) if each.grows)
        max_params = min(each.max_params or math.inf for each in growers)
        return self.target.offer_blocks(probe, self.max_blocks or math.inf, max_params)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        super().on_save_checkpoint(trainer, pl_module, checkpoint)
        checkpoint[_GROUPS_KEY] = named_groups(trainer)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        self._saved_groups = checkpoint.get(_GROUPS_KEY, [])

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        regroup(trainer, self._saved_groups)
        self._saved_groups = []

    def _reset(self) -> None:
        super()._reset()
        self._saved_groups = []
