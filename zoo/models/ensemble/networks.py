"""Networks of one shape, computed side by side, and the ways to join, widen and thin them."""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from zoo.callbacks.edits import Edit, TensorEdit

_FIRST_SUM_SD = 0.5
_BIAS_SD = 0.3


class Networks(NamedTuple):
    """The weights of M networks, each with L hidden ReLU layers of H units.

    Attributes:
        first: (M, H, inputs)
        hidden: (L - 1, M, H, H)
        bias: (L, M, H, 1)
        output: (M, outputs, H)
        offset: (M, outputs, 1)
    """

    first: Tensor
    hidden: Tensor
    bias: Tensor
    output: Tensor
    offset: Tensor

    def __call__(self, inputs: Tensor) -> Tensor:
        """(inputs, rows) to scores (M, outputs, rows)."""
        first_bias, *biases = self.bias
        inputs = inputs.to(self.first.dtype)
        # All members read the same rows, so their first layers are one product.
        sums = first_bias.flatten(0, 1).addmm(self.first.flatten(0, 1), inputs)
        units = sums.relu_().unflatten(0, self.first.shape[:2])
        for weight, bias in zip(self.hidden, biases, strict=True):
            units = bias.baddbmm(weight, units).relu_()
        return self.offset.baddbmm(self.output, units)

    @classmethod
    def draw(cls, members: int, layers: int, width: int, spread: Tensor, n_outputs: int) -> Self:
        """Random units that no output reads yet, for inputs whose standard deviations are `spread`."""
        return cls(
            torch.randn(members, width, len(spread)) * _FIRST_SUM_SD / float(spread.norm().clamp_min(1e-3)),
            torch.randn(layers - 1, members, width, width) / max(width, 1) ** 0.5,
            torch.randn(layers, members, width, 1) * _BIAS_SD,
            torch.zeros(members, n_outputs, width),
            torch.zeros(members, n_outputs, 1),
        )

    @property
    def width(self) -> int:
        return self.first.shape[1]

    def member(self, index: int) -> "Networks":
        at = slice(index, index + 1)
        return Networks(
            self.first[at], self.hidden[:, at], self.bias[:, at], self.output[at], self.offset[at]
        )

    def times(self, factor: Tensor | float) -> "Networks":
        return self._replace(output=self.output * factor, offset=self.offset * factor)

    def plus(self, other: "Networks") -> "Networks":
        """Networks whose scores are the sum of both. Their units stand side by side, and do not read each other."""
        hidden = nn.functional.pad(self.hidden, (0, other.width, 0, other.width))
        hidden[..., self.width :, self.width :] = other.hidden
        return Networks(
            torch.cat([self.first, other.first], 1),
            hidden,
            torch.cat([self.bias, other.bias], 2),
            torch.cat([self.output, other.output], 2),
            self.offset + other.offset,
        )

    def widened(self, width: int, spread: Tensor) -> "Networks":
        """The same scores from wider layers. The new units read all of the layer below, and nothing reads them."""
        layers, members = self.bias.shape[:2]
        fresh = self.draw(members, layers, width, spread, self.offset.shape[1])
        wider = Networks(*(each.to(self.first) for each in fresh))
        for new, old in zip(wider, self, strict=True):
            rows, columns = old.shape[-2:]
            new[..., :rows, :] = nn.functional.pad(old, (0, new.shape[-1] - columns))
        return wider

    def emptied(self) -> "Networks":
        """No units, and scores of zero."""
        no_units = self.bias.new_zeros(*self.bias.shape[:2], 0, dtype=torch.long)
        return self.of_units(no_units)._replace(offset=torch.zeros_like(self.offset))

    def of_units(self, units: Tensor) -> "Networks":
        """Only the units at `units`, (L, M, fewer)."""
        rows, columns = units[..., None], units[..., None, :]
        return Networks(
            self.first.take_along_dim(rows[0], 1),
            self.hidden.take_along_dim(rows[1:], 2).take_along_dim(columns[:-1], 3),
            self.bias.take_along_dim(rows, 2),
            self.output.take_along_dim(columns[-1], 2),
            self.offset,
        )

    def strengths(self, spread: Tensor) -> tuple[Tensor, Tensor]:
        """Of each input (inputs,) and unit (L, M, H): the squared weights of the paths through it, summed."""
        weights = [each.float().square() for each in (self.first, *self.hidden)]
        arriving, leaving = (
            [spread.float().square()[:, None]],
            [self.output.float().square().sum(1, keepdim=True)],
        )
        for weight, bias in zip(weights, self.bias.float(), strict=True):
            arriving.append(weight @ arriving[-1] + bias.square())
        for weight in reversed(weights):
            leaving.insert(0, leaving[0] @ weight)
        of_inputs, *of_units = (a[..., 0] * b[:, 0] for a, b in zip(arriving, leaving, strict=True))
        return of_inputs.sum(0), torch.stack(of_units)


class Holder(nn.Module):
    """Keeps `Networks` in a module: as parameters if they learn, else as buffers."""

    first: Tensor

    def __init__(self, networks: Networks, learns: bool) -> None:
        super().__init__()
        for name, tensor in networks._asdict().items():
            setattr(self, name, nn.Parameter(tensor) if learns else nn.Buffer(tensor))

    @property
    def networks(self) -> Networks:
        return Networks(*(getattr(self, name) for name in Networks._fields))

    @property
    def width(self) -> int:
        return self.first.shape[1]

    def replaced_by(self, networks: Networks) -> Edit:
        return [TensorEdit(self, name, tensor.detach()) for name, tensor in networks._asdict().items()]
