"""What must be found out about an unknown module's `training_step` before its losses can be read."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from .batches import count_rows, map_tensors
from .probe import NoLossError, Probe

POSITIONS_PER_ROW = 8


@torch.no_grad()
def usable_batches(module: LightningModule, batches: Sequence[Any], max_rows: int) -> list[Any]:
    """The batches that the step does not skip, as many as keep a layer's trace bounded.

    A layer that runs on every token of a sequence sees many positions for each row.
    """
    probe = Probe(module, batches, 0)
    usable: list[Any] = []
    positions: dict[nn.Module, int] = {}

    def count(layer: nn.Module, inputs: Any, output: Tensor) -> None:
        positions[layer] = positions.get(layer, 0) + output.shape[:-1].numel()

    with probe.trial():
        for layer in module.modules():
            if isinstance(layer, nn.Linear):
                layer.register_forward_hook(count)
        for batch in batches:
            with suppress(NoLossError):
                probe.batch_loss(batch)
                usable.append(batch)
            if usable and max(positions.values(), default=0) >= POSITIONS_PER_ROW * max_rows:
                break
    if not usable:
        raise NoLossError(module)
    return usable


@torch.no_grad()
def sums_its_loss(module: LightningModule, batch: Any) -> bool:
    """Whether the loss grows in step with the rows, as a sum does and a mean does not."""
    n_rows = count_rows(batch)
    probe = Probe(module, [batch], 0)

    def loss_of(copies: int) -> float:
        repeated = map_tensors(batch, lambda t: torch.cat([t] * copies) if t.shape[:1] == (n_rows,) else t)
        return float(probe.batch_loss(repeated))

    try:
        with probe.trial():
            once, twice, thrice = loss_of(1), loss_of(2), loss_of(3)
    except Exception:  # a batch that cannot be repeated, such as a graph: go by the usual, a mean
        return False
    rise = twice - once
    return abs(rise) > 0.1 * abs(once) and abs(thrice - twice - rise) < 0.1 * abs(rise)
