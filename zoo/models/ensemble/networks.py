"""Networks of one shape, computed side by side, and the ways to widen and thin them."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from zoo.callbacks.edits import EXTRA_STATE, Edit, TensorEdit
from zoo.models.embeddings import WIDTH, Codes
from zoo.models.inputs import Inputs
from zoo.models.monotone import SignRule, output_directions
from zoo.models.numerics.precision import exact_affine

_FIRST_SUM_SD = 0.5  # of a new unit's weighted sum: small, so that the lasso can clear the weights on noise
_BIAS_SD = 0.3  # embeddings start at zero, so with no bias a unit that reads only them would get no gradient


class Networks(NamedTuple):
    """The weights of M networks, each with L hidden ReLU layers of H units.

    Attributes:
        first: (M, H, inputs)
        hidden: (L - 1, M, H, H)
        bias: (L, M, H, 1)
        output: (M, outputs, H)
        offset: (M, outputs, 1)
        table: (M, categories, embedding width) Each member's own embedding table, which has not seen its fold either.
        reader: (M, H, embedded columns * embedding width) The first layer's weights on the embeddings.
    """

    first: Tensor
    hidden: Tensor
    bias: Tensor
    output: Tensor
    offset: Tensor
    table: Tensor
    reader: Tensor

    def __call__(self, inputs: Tensor, vectors: Tensor | None) -> Tensor:
        """Scores (M, outputs, rows). All members read `inputs` (inputs, rows), or each its own (M, inputs, rows).

        `vectors` are the rows' embeddings, as `looked_up` in the `table`, if any column is embedded.
        """
        return exact_affine(self.offset, self.output, self.last_units(inputs, vectors))

    def last_units(self, inputs: Tensor, vectors: Tensor | None) -> Tensor:
        """The values of the last hidden layer, (M, H, rows)."""
        units: Tensor
        first_bias, *biases = self.bias.unbind()
        if vectors is not None:
            first_bias = exact_affine(first_bias, self.reader, vectors)
        if inputs.ndim == 2:  # the first layers are then one product
            sums = exact_affine(first_bias.flatten(0, 1), self.first.flatten(0, 1), inputs)
            units = sums.relu_().unflatten(0, self.first.shape[:2])
        else:
            units = exact_affine(first_bias, self.first, inputs).relu_()
        for weight, bias in zip(self.hidden.unbind(), biases, strict=True):
            units = bias.baddbmm(weight, units).relu_()
        return units

    @classmethod
    def draw(
        cls, members: int, layers: int, width: int, spread: Tensor, n_outputs: int, codes: Codes
    ) -> Self:
        """Random units that no output reads yet, for inputs whose standard deviations are `spread`."""
        return cls(
            torch.randn(members, width, len(spread)) * _FIRST_SUM_SD / float(spread.norm().clamp_min(1e-3)),
            torch.randn(layers - 1, members, width, width) / max(width, 1) ** 0.5,
            torch.randn(layers, members, width, 1) * _BIAS_SD,
            torch.zeros(members, n_outputs, width),
            torch.zeros(members, n_outputs, 1),
            torch.zeros(members, codes.n_lines, WIDTH),
            torch.randn(members, width, codes.n_columns * WIDTH) / WIDTH**0.5,
        )

    @property
    def width(self) -> int:
        return self.first.shape[1]

    def shapes_at(self, width: int) -> list[tuple[int, ...]]:
        """The shapes that the weights would have at another width."""
        (layers, members), inputs, outputs = self.bias.shape[:2], self.first.shape[2], self.offset.shape[1]
        return [
            (members, width, inputs),
            (layers - 1, members, width, width),
            (layers, members, width, 1),
            (members, outputs, width),
            (members, outputs, 1),
            (*self.table.shape,),
            (members, width, self.reader.shape[2]),
        ]

    def times(self, factor: Tensor | float) -> "Networks":
        return self._replace(output=self.output * factor, offset=self.offset * factor)

    def widened(self, width: int, inputs: Inputs) -> "Networks":
        """The same scores from wider layers. The new units read all of the layer below, and nothing reads them."""
        layers, members = self.bias.shape[:2]
        fresh = self.draw(members, layers, width, inputs.spread, self.offset.shape[1], inputs.codes)
        wider = Networks(*(each.to(self.first) for each in fresh))
        for new, old in zip(wider, self, strict=True):
            rows, columns = old.shape[-2:]
            new[..., :rows, :] = nn.functional.pad(old, (0, new.shape[-1] - columns))
        return wider

    def sign_rules(self, inputs: Inputs) -> list[SignRule]:
        """A unit is increasing, free or decreasing by its index modulo 3, which widening does not change."""
        units = 1 - torch.arange(self.width, device=self.first.device) % 3
        return [
            SignRule(self.first, units, inputs.direction),
            SignRule(self.hidden, units, units),
            SignRule(self.output, output_directions(self.output.shape[1], self.output), units),
        ]

    def of_units(self, units: Tensor) -> "Networks":
        """Only the units at `units`, (L, M, fewer)."""
        rows, columns = units[..., None], units[..., None, :]
        return Networks(
            self.first.take_along_dim(rows[0], 1),
            self.hidden.take_along_dim(rows[1:], 2).take_along_dim(columns[:-1], 3),
            self.bias.take_along_dim(rows, 2),
            self.output.take_along_dim(columns[-1], 2),
            self.offset,
            self.table,
            self.reader.take_along_dim(rows[0], 1),
        )

    def strengths(self, spread: Tensor) -> tuple[Tensor, Tensor]:
        """Of each input (M, inputs) and unit (L, M, H): the squared weights of the paths through it, summed."""
        weights = [each.float().square() for each in (self.first, *self.hidden)]
        arriving, leaving = (
            [spread.float().square()[:, None]],
            [self.output.float().square().sum(1, keepdim=True)],
        )
        constants, of_vectors = self.bias.float().square(), self.table.float().square().mean().nan_to_num()
        constants[0] += self.reader.float().square().sum(2, keepdim=True) * of_vectors
        for weight, constant in zip(weights, constants, strict=True):
            arriving.append(weight @ arriving[-1] + constant)
        for weight in reversed(weights):
            leaving.insert(0, leaving[0] @ weight)
        of_inputs, *of_units = (a[..., 0] * b[:, 0] for a, b in zip(arriving, leaving, strict=True))
        return of_inputs, torch.stack(of_units)


class Live(nn.Module):
    """The `Networks` that are learning."""

    first: Tensor
    table: Tensor
    reader: Tensor

    def __init__(self, networks: Networks) -> None:
        super().__init__()
        for name, tensor in networks._asdict().items():
            setattr(self, name, nn.Parameter(tensor))
        self._freeze_empty()
        self.register_load_state_dict_post_hook(Live._freeze_empty)  # type: ignore[no-untyped-call]

    def _freeze_empty(self, _: object = None) -> None:
        """Without embeddings, DDP would wait for the gradients of their empty tensors."""
        for parameter in (self.table, self.reader):
            parameter.requires_grad_(parameter.numel() > 0)

    @property
    def networks(self) -> Networks:
        return Networks(*[getattr(self, name) for name in Networks._fields])

    def replaced_by(self, networks: Networks) -> Edit:
        return [TensorEdit(self, name, tensor.detach()) for name, tensor in networks._asdict().items()]


class Kept(nn.Module):
    """The `Networks` that earlier rounds left, of any widths, packed into one frozen tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(0), requires_grad=False)
        self.widths: list[int] = []

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.widths, dtype=torch.long)

    def set_extra_state(self, state: Tensor) -> None:
        self.widths = state.tolist()

    def unpacked(self, like: Networks) -> list[Networks]:
        """Views of the weights. All their sizes but the width are those of `like`."""
        shapes = [shape for width in self.widths for shape in like.shapes_at(width)]
        pieces = self.weights.split_with_sizes([*map(math.prod, shapes)]) if shapes else ()
        tensors = map(Tensor.view, pieces, shapes)
        return [Networks(*islice(tensors, len(Networks._fields))) for _ in self.widths]

    def replaced_by(self, parts: Sequence[Networks]) -> Edit:
        weights = torch.cat([self.weights[:0], *(each.detach().flatten() for part in parts for each in part)])
        widths = torch.tensor([part.width for part in parts], dtype=torch.long)
        return [TensorEdit(self, "weights", weights), TensorEdit(self, EXTRA_STATE, widths)]
