"""Monotone constraints: an answer that never falls, or never rises, along some columns, whatever the others hold.

They hold by the signs of the weights, and so for any row. Each input and each hidden unit has a *direction*: +1 if it
rises as the answer must, -1 if it falls, and 0 if no constrained column moves it. A number's feature and its ramps
all rise with it, and so have its constraint as their direction. An activation that never falls keeps a unit's
direction. So it is enough that for each weight from a source whose direction is not 0,

    weight · the source's direction · the reader's direction ≥ 0,    and weight = 0 if the reader's direction is 0

where the answer's direction is +1. Of two classes, the second's score has +1 and the first's -1. Weights from the
other sources are free. A rising unit gives a convex piece and a falling one, read with a negative weight, a concave
piece, so a network can still take any monotone shape.

Training is projected gradient descent: after each step, the weights that have the wrong sign are set to zero. Our
optimizers mix the gradients of many weights, so before a step those that only push against that bound are dropped.
"""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from zoo.datamodules import Schema, match_columns, quote
from zoo.datamodules.encoding.features import Value

Constraints = Mapping[str, int] | Sequence[int]
"""As in scikit-learn: 1 (rising), -1 (falling) or 0 (free), by a column's name or for every column in order."""


def checked(constraints: Any) -> Constraints | None:
    """As plain values, which a checkpoint can hold."""
    if constraints is None:
        return None
    named = dict(constraints) if hasattr(constraints, "keys") else None
    signs = [*named.values()] if named is not None else np.atleast_1d(constraints).tolist()
    if not all(isinstance(each, Real) and each in (-1, 0, 1) for each in signs):
        raise ValueError(
            f"monotonic_cst must give 1, -1 or 0 for columns by name, or for each in order, not {constraints!r}."
        )
    plain = [*map(int, signs)]
    return plain if named is None else dict(zip(map(str, named), plain, strict=True))


def feature_directions(constraints: Constraints | None, schema: Schema) -> Tensor:
    """(features,). Raises ValueError for a column or a target that cannot be constrained."""
    encoder, names = schema.encoder, schema.encoder.input_names
    if isinstance(constraints, Mapping):
        found = match_columns([*constraints], names, "For monotonic_cst, the table")
        signs = {names[at]: sign for at, sign in zip(found, constraints.values(), strict=True)}
    elif constraints is not None and len(constraints) != len(names):
        raise ValueError(f"monotonic_cst has {len(constraints)} entries, and the table {len(names)} columns.")
    else:
        signs = dict(zip(names, constraints or (), strict=False))
    if any(signs.values()) and schema.target.n_outputs > 2:
        raise ValueError(
            f"monotonic_cst is for a number or two classes, and {schema.target.name!r} has {schema.target.n_outputs}."
        )
    # A column that is left out moves nothing, and so keeps any constraint.
    if others := [each.name for each in encoder.columns if signs.get(each.name) and each.kind != "number"]:
        raise ValueError(f"monotonic_cst is for columns of numbers, and not for {quote(others)}.")
    return torch.tensor(
        [signs.get(each.column_name, 0) * isinstance(each, Value) for each in encoder.features]
    ).float()


def output_directions(n_outputs: int, like: Tensor) -> Tensor:
    """+1 for a number, and -1 and +1 for two classes."""
    return torch.linspace(-1, 1, 2, device=like.device, dtype=like.dtype)[-n_outputs:]


class SignRule(NamedTuple):
    """A layer's `weight` (..., readers, sources), with the directions of those."""

    weight: Tensor
    readers: Tensor
    sources: Tensor

    def broken_by(self, values: Tensor) -> Tensor:
        """Where `values`, in the weight's place, are constrained and not strictly of the right sign."""
        return (self.sources != 0) & (values * self.readers[:, None] * self.sources <= 0)

    def project(self) -> None:
        self.weight.data.masked_fill_(self.broken_by(self.weight.data), 0)

    def drop_blocked_gradient(self) -> None:
        if (gradient := self.weight.grad) is not None:
            gradient.masked_fill_(self.broken_by(self.weight.data) & self.broken_by(-gradient), 0)
