"""The record of what the callbacks changed, and why."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass
class Change:
    """One change of architecture, made before the first batch of `epoch`.

    Attributes:
        epoch: The epochs trained before the change.
        action: "grow", "prune" or "undo".
        size_before: The size that the model had.
        size_after: The size that it got.
        unit: What the sizes count.
        reason: Why, in the policy's words.
        predicted_gain: The nats of training loss that the change was expected to remove, where it was priced.
            A removal's is minus its cost.
        realised_gain: The nats by which that loss had fallen at the next growth step.

    Example:
        >>> print(Change(3, "grow", 2, 5, "units", "worth 41.0 nats"))
        epoch 3: grow 2 -> 5 units (worth 41.0 nats)
    """

    epoch: int
    action: str
    size_before: int
    size_after: int
    unit: str
    reason: str
    predicted_gain: float | None = None
    realised_gain: float | None = None

    def __str__(self) -> str:
        return f"epoch {self.epoch}: {self.action} {self.size_before} -> {self.size_after} {self.unit} ({self.reason})"


def in_order(histories: Iterable[list[Change]]) -> list[Change]:
    """Several callbacks' histories as one. Within an epoch, an undo comes before pruning, and growth last."""
    turn = {"undo": 0, "prune": 1, "grow": 2}
    return list(heapq.merge(*histories, key=lambda change: (change.epoch, turn.get(change.action, 1))))
