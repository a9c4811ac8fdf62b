"""The choices that decide which rows a run reads from its file, and which of them it holds out."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class RowRules:
    """A checkpoint keeps its run's rules in place of the rows' positions, and the split is made again from them.

    A new run always takes the defaults. Any other value comes from a stored run: were its rules to change, rows that
    it held out could become training rows.

    Attributes:
        copies: Which repeats of a row stay on one side of a split: "near" ones too, only "exact" ones, or none.
        history: When a column of dates makes the latest rows the held-out ones: if the rows are "roughly" in its
            order, only if they are "strictly" so, or never.
        whole_folds: Whether every fold keeps copies, time and groups together. If False, the folds of `fold` keep
            only groups together, fewer than ten groups are parted inside a fit, and a group's name must match in
            letter case too.
        checks_labels: Whether spellings of one label are merged, a target that should be a number and is not is
            refused, and rows of totals are found by their sums.
        derives_features: Whether `derive_features` may add any.
        reads_layouts: Whether a header of two rows, ragged rows and a point between thousands are recognised.
        assumed_spelling: Fields of `Spelling` that are taken as given, and not worked out from the cells, in a column
            whose spelling the schema does not hold, such as the target.
    """

    copies: Literal["near", "exact"] | None = "near"
    history: Literal["roughly", "strictly"] | None = "roughly"
    whole_folds: bool = True
    checks_labels: bool = True
    derives_features: bool = True
    reads_layouts: bool = True
    assumed_spelling: dict[str, Any] = field(default_factory=dict)
