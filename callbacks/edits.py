"""Edits, which resize a module's tensors or rearrange its blocks, and offers, which rank the possible edits."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from .trainer.internals import share_gradient_hooks

NEW = -1
EXTRA_STATE = "_extra_state"
_LENGTH_ATTRIBUTES = "num_features", "num_channels", "num_parameters"
SIZE_ATTRIBUTES = frozenset(
    {"in_features", "out_features", "in_channels", "out_channels", "nx", "nf", "normalized_shape"}
    | {"num_embeddings", "embedding_dim", *_LENGTH_ATTRIBUTES}
)
"""The sizes that layers keep beside their tensors, and that `assign` keeps true."""

Ranking = Literal["loss", "variance", "contribution", "features"]
"""How removals are ranked: by the loss that they add, by the variance of a unit's activation, or by that activation's
sd times the summed outgoing weights. "features" ranks the columns that a tree's gates read."""


class Place(NamedTuple):
    """Where a parameter or buffer is held."""

    module: nn.Module
    name: str

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = getattr(self.module, self.name)
        return tensor


@dataclass(frozen=True)
class TensorEdit:
    """Gives one parameter or buffer a new value, of any size.

    Attributes:
        module: The module that owns the tensor directly.
        name: The tensor's attribute, or `EXTRA_STATE` for what `module.set_extra_state` takes.
        value: The tensor after the edit.
        source: For each slice of `value` along `dim`, the old slice that it continues, or `NEW`.
            Optimizer state and averaged weights follow it. With `None`, they start afresh.
        dim: The dimension that changes size.

    Example:
        >>> layer = nn.Linear(3, 2)
        >>> edit = TensorEdit(layer, "bias", torch.zeros(3), source=torch.tensor([1, 0, NEW]))
        >>> edit.carry(torch.tensor([5.0, 7.0]))
        tensor([7., 5., 0.])
    """

    module: nn.Module
    name: str
    value: Any
    source: Tensor | None = None
    dim: int = 0

    def carry(self, old: Tensor) -> Tensor:
        """Lay out a tensor of the old shape like the new one, with zeros in the new slices."""
        assert self.source is not None
        source = self.source.to(old.device)
        survivors = (source != NEW).nonzero().squeeze(1)
        return old.new_zeros(self.value.shape).index_copy_(
            self.dim, survivors, old.index_select(self.dim, source[survivors])
        )


@dataclass(frozen=True)
class StackEdit:
    """Removes or copies children of a ModuleList or a Sequential, such as residual blocks.

    Attributes:
        module: The container.
        sources: For each child after the edit, the position that it had. A position that comes again gives a copy,
            which starts with the same weights, optimizer state and averages.
        origins: Each child's position in a freshly built container, where loading needs that. It is filled in when
            the edit is applied.

    Example:
        >>> blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        >>> without_the_second, doubled = StackEdit(blocks, (0, 2)), StackEdit(blocks, (0, 1, 2, 0, 1, 2))
    """

    module: nn.Module
    sources: tuple[int, ...]
    origins: tuple[int, ...] | None = None


Edit = Sequence[TensorEdit | StackEdit]
"""Its changes of containers are applied last, so a copy has the new tensors of its original."""


def tensor_edits(edit: Edit) -> list[TensorEdit]:
    return [each for each in edit if isinstance(each, TensorEdit)]


def stack_edits(edit: Edit) -> list[StackEdit]:
    return [each for each in edit if isinstance(each, StackEdit)]


@dataclass(frozen=True)
class Offer:
    """Changes that a model could make, the most attractive first.

    Attributes:
        values: One number a change: the gain of growing or the cost of pruning, given the changes before it.
        take: Makes the edit for the first `count` changes.
        noise: The dispersion of the model's loss: how much of that loss, summed, counts as one nat in `values`.
        model_costs: The whole model's `Cost` after each change, where working it out from the edit would be slow.
        slowdowns: For growth, the factor by which a step takes longer after each change, where that is known.

    Example:
        >>> layer = nn.Linear(3, 4)
        >>> offer = Offer([0.1, 2.5], lambda count: [reslice(layer, "weight", keep=range(count, 4))])
        >>> offer.take(1)[0].value.shape
        torch.Size([3, 3])
    """

    values: Sequence[float] = ()
    take: Callable[[int], Edit] = lambda count: ()
    noise: float = 1.0
    model_costs: Sequence[int] = ()
    slowdowns: Sequence[float] = ()


def reslice(
    module: nn.Module,
    name: str,
    *,
    keep: Sequence[int] | Tensor | None = None,
    append: Tensor | None = None,
    dim: int = 0,
    value: Tensor | None = None,
) -> TensorEdit:
    """Keep some slices of a tensor (by default all) and append others.

    `value`, of the old shape, stands in for the tensor where surviving slices change too.
    """
    old: Tensor = getattr(module, name).detach()
    old = old if value is None else value.to(old)
    source = torch.arange(old.shape[dim]) if keep is None else torch.as_tensor(keep, dtype=torch.long).cpu()
    new = old.index_select(dim, source.to(old.device))
    if append is not None:
        new = torch.cat([new, append.detach().to(old)], dim)
        source = torch.cat([source, torch.full((append.shape[dim],), NEW)])
    return TensorEdit(module, name, new, source, dim)


def for_followers(edit: Edit, followers: Mapping[Place, Place]) -> list[TensorEdit]:
    """The same edit for tensors that follow the edited ones, as a moving average does. Call it before applying.

    `followers` has, for each such tensor, the one that it follows. Each keeps its difference from that one, so it
    also gets the edit's refitting of the surviving weights.
    """
    by_place: dict[Place, list[TensorEdit]] = {}
    for change in tensor_edits(edit):
        by_place.setdefault(Place(change.module, change.name), []).append(change)
    found = []
    for own, its in followers.items():
        lag = None
        for change in by_place.get(its, ()):
            value = change.value
            if change.source is not None and value.is_floating_point():
                lag = change.carry(own.tensor - its.tensor.to(own.tensor) if lag is None else lag)
                value = value.to(lag) + lag
            found.append(replace(change, module=own.module, name=own.name, value=value))
    return found


def assign(module: nn.Module, name: str, value: Any, copy: bool = True) -> None:
    """Put `value`, by default a `copy`, in the slot of a parameter or buffer, with the old one's dtype and device."""
    if name == EXTRA_STATE:
        module.set_extra_state(value)
        return
    old = getattr(module, name)
    # A tensor made during validate or test would be an inference tensor, and break a later fit.
    with torch.inference_mode(False):
        data = old.new_empty(value.shape).copy_(value.detach()) if copy else value.data.to(old).contiguous()
        # A new object, since DDP and live graphs hold on to the shape of the old one.
        new = successor(old, data)
        share_gradient_hooks(old, new)
        setattr(module, name, new)
    _refresh_sizes(module, name, old, new)


def successor(old: Tensor, data: Tensor) -> Tensor:
    """`data` with the attributes that the user has set on `old` and, for a parameter, with its class."""
    if isinstance(old, nn.Parameter):
        kind = type(old) if issubclass(type(old), nn.Parameter) else nn.Parameter
        data = nn.Parameter.__new__(kind, data, old.requires_grad)
    vars(data).update(vars(old) | vars(data))
    return data


def _refresh_sizes(module: nn.Module, name: str, old: Tensor, new: Tensor) -> None:
    """Bring the sizes that a layer keeps beside its tensors up to date."""
    if old.shape == new.shape:
        return
    kept = vars(module)
    if name == "weight" and isinstance(module, nn.Linear):
        module.out_features, module.in_features = new.shape
    elif name == "weight" and {"groups", "in_channels", "transposed"} <= kept.keys():
        if 1 < kept["groups"] == kept["in_channels"]:  # depthwise
            kept["groups"] = kept["groups"] * len(new) // len(old)
        sides = len(new), new.shape[1] * kept["groups"]
        kept["in_channels"], kept["out_channels"] = sides if kept["transposed"] else sides[::-1]
    elif name == "weight" and {"nx", "nf"} <= kept.keys():  # Hugging Face's Conv1D
        kept["nx"], kept["nf"] = new.shape
    elif name == "weight" and isinstance(module, nn.Embedding):
        module.num_embeddings, module.embedding_dim = new.shape
    elif isinstance(kept.get("normalized_shape"), tuple):
        kept["normalized_shape"] = tuple(new.shape)
    elif new.ndim == 1:
        if isinstance(module, nn.GroupNorm) and module.num_groups == module.num_channels > 1:
            module.num_groups = len(new)
        kept.update({key: len(new) for key in _LENGTH_ATTRIBUTES if kept.get(key) == len(old)})


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers that `module` holds directly."""
    return dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))


def submodules(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """The `modules`, and all that lie within them."""
    return {each for module in modules for each in module.modules()}


def state_edit(root: nn.Module, state: dict[str, Any]) -> Edit:
    """The edit that takes `root` back to an earlier `state_dict()` of its own, whatever its shapes were."""
    edit = []
    for path, module in root.named_modules():
        prefix = f"{path}." if path else ""
        names = [name for name in (*own_tensors(module), EXTRA_STATE) if prefix + name in state]
        edit += [TensorEdit(module, name, state[prefix + name]) for name in names]
    return edit
