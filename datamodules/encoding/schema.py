"""All that a checkpoint needs to take raw rows to features, and outputs to labels."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from ..splitting.rules import RowRules
from .columns import as_state
from .encoder import Encoder
from .future import Future
from .intervals import Intervals
from .profile import Profile
from .target import Target


@dataclass(frozen=True)
class Schema:
    """What a model knows of its table.

    Attributes:
        encoder: Takes raw rows to features.
        target: Takes labels to tensors, and back.
        layout: How the training file was written, to settle what a short file to predict leaves open.
        rules: How the rows were chosen and split, so that the run finds the same held-out rows again.
        intervals: How far the truth may lie from a predicted number, once held-out rows have shown it.
        profile: How the training rows are distributed. Explanations measure against rows made up from it.
        future: How a trained model's answers go on after the training dates.

    Example:
        >>> schema = Schema(Encoder.fit([[1.0], [2.0]]), Target("sold", ["no", "yes"]))
        >>> Schema.from_dict(schema.to_dict()) == schema
        True
    """

    encoder: Encoder
    target: Target
    layout: dict[str, Any] = field(default_factory=dict)
    rules: RowRules = field(default_factory=RowRules)
    intervals: Intervals | None = field(default=None, compare=False)
    profile: Profile | None = field(default=None, compare=False)
    future: Future | None = field(default=None, compare=False)

    def before_training(self) -> Self:
        """Without the threshold, the intervals and the future, which hold only for the weights that gave them."""
        target = replace(self.target, positive=None, threshold=None)
        return replace(self, target=target, intervals=None, future=None)

    def require_intervals(self, advice: str) -> Intervals:
        """Raises ValueError if there are none, with the caller's `advice` on how to get them."""
        if self.target.classes:
            raise ValueError(f"Intervals are for numbers, and {self.target.name!r} has classes.")
        if self.intervals is None:
            raise ValueError(f"This model has no intervals, which are measured on held-out rows. {advice}")
        return self.intervals

    def to_dict(self) -> dict[str, Any]:
        """Plain Python values only."""
        return dict(as_state(self))

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> Self:
        return cls(
            Encoder.from_dict(state["encoder"]),
            Target(**state["target"]),
            dict(state["layout"]),
            RowRules(**state["rules"]),
            Intervals(**state["intervals"]) if state["intervals"] else None,
            Profile(**state["profile"]) if state["profile"] else None,
            Future(**state["future"]) if state["future"] else None,
        )
