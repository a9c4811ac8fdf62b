"""All that a checkpoint needs to take raw rows to features, and outputs to labels."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

from .encoder import Encoder
from .target import Target


@dataclass(frozen=True)
class Schema:
    """``layout`` records how a training file was written, to settle what a short file to predict leaves open."""

    encoder: Encoder
    target: Target
    layout: dict[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Plain Python values only."""
        return asdict(self)

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> Self:
        return cls(Encoder.from_dict(state["encoder"]), Target(**state["target"]), dict(state["layout"]))
