"""The optimizer of GAL, the mixture, the soft tree and the forest. It needs about a third of Adam's steps.

Neighbouring ramps are nearly the same input, and hidden units learn nearly the same thing. Adam moves each weight
on its own, so it takes many steps to tell either apart. This optimizer preconditions a whole matrix from both sides.
Weights (units, inputs) with the gradient G move by

    L^(-1/2) momentum(G M)        L = the running mean of G M Gᵀ

M whitens the inputs: it is the inverse of their second moments, which the model measures on a sample of its rows.
L is the left factor of Shampoo (Gupta, Koren and Singer 2018). For the many gates of a tree only its diagonal is
kept, which gives each gate a step size of its own. Output weights have an L and no M, and the rest follows Adam.
"""

from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn

from zoo.callbacks.layers.pair.spectrum import Spectrum, times_blocks
from zoo.models.numerics.blocks import MOST_DENSE
from zoo.models.numerics.precision import UNDERFLOW, at_least_float32
from zoo.models.optimizers.capturable import MOMENTUM, Capturable, Number, blend_in, count_step, descend

_LEAST_DAMPING = 0.001  # keeps M finite where inputs are collinear
_UNIT_STEP = 5.0  # how far a unit's weights move together, where a lone weight moves by the learning rate
_NODES = 0.15, 0.7, 3.0  # of the quadrature in `_inverse_root`


class Shampoo(Capturable):
    """Takes steps of about the same length along every axis of the inputs and of the units.

    Args:
        groups: Besides "params", each may set "units", the dimension of its tensors that runs over the units: -2 for
            incoming weights and -1 for outgoing ones. "whitened" marks the weights that read the inputs, and
            "diagonal" those whose units are preconditioned one by one.
        lr: The rate, which means about what it does for Adam.

    Example:
        >>> layer = torch.nn.Linear(3, 2)
        >>> optimizer = Shampoo.of(layer, 0.05, {"params": [layer.weight], "units": -2, "whitened": True})
        >>> optimizer.adapt(whitening=torch.eye(3)[None], pace=1.0)
    """

    whitening: Tensor | None = None  # not in a parameter's state, which a resize may drop

    def __init__(self, groups: list[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, {"lr": lr, "units": None, "whitened": False, "diagonal": False, "pace": 1.0})

    @classmethod
    def of(cls, module: nn.Module, lr: float, *matrices: dict[str, Any]) -> Self:
        """For the groups `matrices`, and one more that has all other parameters of `module`."""
        taken = {weight for group in matrices for weight in group["params"]}
        return cls([*matrices, {"params": [each for each in module.parameters() if each not in taken]}], lr)

    def adapt(self, whitening: Tensor, pace: float) -> None:
        """Go on with M, as its blocks (count, size, size), and at the share `pace` of the scheduled rate."""
        self.whitening = whitening
        for group in self.param_groups:
            group["pace"] = pace

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"whitening": self.whitening}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.whitening = state_dict.get("whitening")

    def numbers(self, group: dict[str, Any]) -> tuple[float, ...]:
        return (group["lr"] * group["pace"] * (_UNIT_STEP if group["units"] else 1),)

    def update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any], *numbers: Number) -> None:
        whitening = self.whitening if group["whitened"] else None
        descend(weight, _move(at_least_float32(gradient), self.state[weight], group, whitening), *numbers)


def whitening_of(inputs: Spectrum, damping: float) -> Tensor:
    """M, for `Shampoo.adapt`. Damping beyond a standardised feature's variance would only shorten every step."""
    return inputs.inverse(min(_LEAST_DAMPING + damping, 1.0), centred=False)


def _move(gradient: Tensor, state: dict[str, Any], group: dict[str, Any], whitening: Tensor | None) -> Tensor:
    gradient = gradient.mT if group["units"] == -1 else gradient
    whitened = gradient if whitening is None else times_blocks(gradient, whitening.to(gradient))
    jointly = group["units"] and not group["diagonal"] and 1 < gradient.shape[-2] <= MOST_DENSE
    if jointly:
        square = whitened @ gradient.mT
    elif not group["units"]:
        square = gradient * gradient
    else:
        square = (whitened * gradient).sum(-1, keepdim=True).abs_()
    # An edit leaves no state where the units have changed, unless they happen to be as many as the inputs.
    if "steps" not in state or state["square"].shape != square.shape:
        state.update(steps=0, momentum=torch.zeros_like(whitened), square=torch.zeros_like(square))
    elif state["square"].dtype != square.dtype:  # loading casts the state like the weights
        state.update(momentum=state["momentum"].to(square), square=state["square"].to(square))
    share = count_step(state, gradient)
    ahead = whitened.lerp(blend_in(state["momentum"], whitened, share, MOMENTUM), MOMENTUM)
    square = blend_in(state["square"], square, share, MOMENTUM)
    move: Tensor = _inverse_root(square) @ ahead if jointly else ahead * (square + UNDERFLOW).rsqrt_()
    return move.mT if group["units"] == -1 else move


def _inverse_root(squares: Tensor) -> Tensor:
    """About the power -1/2 of `squares` (..., n, n), but bounded along their least eigenvalues.

    x^(-1/2) is the integral of 2 / (π (x + t²)) over t > 0. Three terms of it are near enough, and unlike an
    eigendecomposition they do not make a GPU wait for the host.
    """
    size = squares.diagonal(dim1=-2, dim2=-1).mean(-1, keepdim=True).abs_().add_(UNDERFLOW).sqrt_()
    nodes = size * _nodes(size.ndim, size.dtype, size.device)
    shifted = squares / nodes[..., None]
    shifted.diagonal(dim1=-2, dim2=-1).add_(nodes)
    inverses: Tensor = torch.linalg.inv_ex(shifted).inverse
    return inverses.sum(0)


@cache
def _nodes(ndim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(_NODES, dtype=dtype).view(-1, *[1] * ndim).to(device)
