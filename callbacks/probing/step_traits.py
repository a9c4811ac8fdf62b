"""What must be found out about an unknown module's `training_step` before its losses can be read."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn

from .batches import joined, tensors_in
from .probe import NoLossError, Probe
from .sandbox import is_hookable_leaf

POSITIONS_PER_ROW = 8
_ACTIVATIONS_PER_PASS = 2**22


@torch.no_grad()
def survey(module: LightningModule, batches: Sequence[Any], max_rows: int) -> tuple[list[Any], bool]:
    """The batches to probe the module with, and whether its loss is a sum over their rows."""
    batches, activations = _usable(module, batches, max_rows)
    summed = _sums_its_loss(module, batches[0])
    # A small model's pass costs the same for many rows as for few, so join batches if that changes nothing.
    count = _ACTIVATIONS_PER_PASS * len(batches) // max(activations, 1)
    with suppress(Exception):  # batches of several shapes, or a step that takes only its own
        if count > 1:
            fewer = [joined(batches[start : start + count]) for start in range(0, len(batches), count)]
            if math.isclose(
                *(Probe(module, each, 0, summed).loss() for each in (fewer, batches)), rel_tol=1e-5
            ):
                return fewer, summed
    return batches, summed


def _usable(module: LightningModule, batches: Sequence[Any], max_rows: int) -> tuple[list[Any], int]:
    """The batches that the step does not skip, and the numbers that the innermost modules put out for them.

    A layer that runs on every token of a sequence sees many positions for each row, so fewer batches are taken.
    """
    probe = Probe(module, batches, 0)
    usable: list[Any] = []
    positions: dict[nn.Module, int] = {}
    activations = 0

    def count(layer: nn.Module, inputs: Any, output: Any) -> None:
        nonlocal activations
        activations += sum(tensor.numel() for tensor in tensors_in(output))
        if isinstance(layer, nn.Linear):
            positions[layer] = positions.get(layer, 0) + output.shape[:-1].numel()

    with probe.trial():
        for layer in filter(is_hookable_leaf, module.modules()):
            layer.register_forward_hook(count)
        for batch in batches:
            with suppress(NoLossError):
                probe.batch_loss(batch)
                usable.append(batch)
            if usable and max(positions.values(), default=0) >= POSITIONS_PER_ROW * max_rows:
                break
    if not usable:
        raise NoLossError(module)
    return usable, activations


def _sums_its_loss(module: LightningModule, batch: Any) -> bool:
    """Whether the loss grows in step with the rows, as a sum does and a mean does not."""
    try:
        once, twice, thrice = (Probe(module, [joined([batch] * copies)], 0).loss() for copies in (1, 2, 3))
    except Exception:  # a batch that cannot be repeated, such as a graph: go by the usual, a mean
        return False
    rise = twice - once
    return abs(rise) > 0.1 * abs(once) and abs(thrice - twice - rise) < 0.1 * abs(rise)
