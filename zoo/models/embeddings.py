"""Entity embeddings (Guo and Berkhahn 2016): a short learnt vector for each category of a column of many.

The encoder gives such a column a code in place of flags (`zoo.datamodules.encoding.derived.entities`). The code picks
a line of a table, and the model's first layer reads that line as so many more inputs. Memory thus follows the
categories, and the time of a step hardly depends on them.

Every line starts at zero and has a Gaussian prior, so a category of few rows stays near the average one. A cell with
no code of its own, such as an unseen category, reads its column's first line.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from zoo.datamodules import Feature
from zoo.datamodules.encoding.features import CategoryCode

WIDTH = 8
"""The numbers in a category's vector. Few, so that categories share what their vectors mean."""

_PRECISION = 4.0  # of the prior: a vector's numbers are then about half as large as a standardised feature


class Codes(nn.Module):
    """Maps encoded rows (rows, features) to lines of the table (rows, columns with codes), or to None.

    Attributes:
        digits: (columns,) The feature that is a column's first digit. The second follows it.
        sizes: (columns,) A column's lines, which follow those of the column before.

    Both are floats, because weight averaging would truncate integers.
    """

    digits: Tensor
    sizes: Tensor

    def __init__(self, features: Sequence[Feature] = ()) -> None:
        super().__init__()
        coded = {at: each for at, each in enumerate(features) if isinstance(each, CategoryCode) and each.high}
        self.digits = nn.Buffer(torch.tensor([*coded], dtype=torch.float32))
        self.sizes = nn.Buffer(
            torch.tensor([1 + each.n_embedded for each in coded.values()], dtype=torch.float32)
        )

    @property
    def n_columns(self) -> int:
        return len(self.digits)

    @property
    def n_lines(self) -> int:
        return round(float(self.sizes.sum()))

    def forward(self, x: Tensor) -> Tensor | None:
        if not self.n_columns:
            return None
        digits, sizes = self.digits.round().long(), self.sizes.round().long()
        high, low = (x.index_select(1, digits + place).round().long() for place in (0, 1))
        return (high * CategoryCode.BASE + low).clamp_min(0).minimum(sizes - 1) + (sizes.cumsum(0) - sizes)


def looked_up(table: Tensor, lines: Tensor) -> Tensor:
    """The vectors (tables, columns * WIDTH, rows) from several tables (tables, lines, WIDTH).

    All read the same `lines` (rows, columns), or each its own (tables, rows, columns).
    """
    n_tables, n_lines = table.shape[:2]
    places = lines + torch.arange(n_tables, device=lines.device)[:, None, None] * n_lines
    return (
        table.flatten(0, 1).index_select(0, places.flatten()).view(n_tables, -1, lines.shape[-1] * WIDTH).mT
    )


def prior_penalty(table: Tensor) -> Tensor:
    """Minus the log prior of one table, or its mean over several."""
    return table.square().sum() * (_PRECISION / 2 / len(table))
