"""Many small networks of one shape, run as batched products."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from zoo.models.numerics.precision import exact_affine

Weights = Mapping[str, Tensor]

_NAMES = "hidden_weight", "hidden_bias", "weight", "bias"


class Perceptrons(nn.Module):
    """`count` networks side by side, each with one hidden layer, or linear where `hidden` is 0.

    Attributes:
        weight, bias: The output layers, (count, outputs, hidden or features) and (count, outputs, 1).
        hidden_weight, hidden_bias: (count, hidden, features) and (count, hidden, 1). Linear networks keep them
            empty and frozen, so that any state dict fits.
    """

    weight: nn.Parameter
    bias: nn.Parameter
    hidden_weight: nn.Parameter

    def __init__(
        self, count: int, n_features: int, hidden: int, n_outputs: int, activation: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        self.activation = activation
        weights = random_weights(count, n_features, hidden, n_outputs)
        for name in _NAMES:
            self.register_parameter(
                name, nn.Parameter(weights.get(name, torch.zeros(0, 0, 0)), name in weights)
            )
        self.register_load_state_dict_post_hook(_freeze_unused)  # type: ignore[no-untyped-call]

    @property
    def weights(self) -> Weights:
        """The parameters that are in use."""
        return {name: getattr(self, name) for name in (_NAMES if self.n_hidden else _NAMES[2:])}

    @property
    def first(self) -> str:
        """How the names of the first layer's weight and bias start."""
        return "hidden_" if self.n_hidden else ""

    @property
    def n_hidden(self) -> int:
        return self.hidden_weight.shape[1]

    def forward(self, x: Tensor, weights: Weights | None = None) -> Tensor:
        """(count, outputs, rows), for shared rows (rows, features) or each network's own (count, rows, features).

        `weights` stands in for the parameters.
        """
        weights = weights or self.weights
        if "hidden_weight" in weights:
            x = self.activation(_layer(weights["hidden_weight"], weights["hidden_bias"], x)).mT
        return _layer(weights["weight"], weights["bias"], x)


def _layer(weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
    if x.ndim == 3:
        return exact_affine(bias, weight, x.mT)
    return torch.unflatten(exact_affine(bias.flatten(0, 1), weight.flatten(0, 1), x.T), 0, weight.shape[:2])


def _freeze_unused(networks: Perceptrons, _: object) -> None:
    """DDP would wait for a gradient of the empty tensors."""
    for name in _NAMES[:2]:
        getattr(networks, name).requires_grad_(networks.n_hidden > 0 and networks.weight.requires_grad)


def random_weights(count: int, n_features: int, hidden: int, n_outputs: int) -> dict[str, Tensor]:
    """Uniform in ±1/√inputs. With no features they are zeros, and no random number is drawn."""
    layers = (
        {"hidden_": (hidden, n_features), "": (n_outputs, hidden)}
        if hidden
        else {"": (n_outputs, n_features)}
    )
    weights = {}
    for prefix, (n_out, n_in) in layers.items():
        for name, width in (("weight", n_in), ("bias", 1)):
            value = weights[prefix + name] = torch.zeros(count, n_out, width)
            if n_features:
                value.uniform_(-(n_in**-0.5), n_in**-0.5)
    return weights


def squares(weights: Weights) -> Tensor:
    """Each network's sum of squared weights, biases aside, (count,)."""
    flat = torch.cat([value.flatten(1) for name, value in weights.items() if name.endswith("weight")], 1)
    return (flat * flat).sum(1)
