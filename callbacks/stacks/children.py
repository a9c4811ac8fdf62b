"""Rearranging the children of a container, and telling whether two of them are alike."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from ..edits import SIZE_ATTRIBUTES, own_tensors
from ..trainer.internals import children_by_name

CONTAINERS = nn.ModuleList, nn.Sequential
# The usual names of a block's position, such as `layer_idx`, and of the number of blocks, such as `n_layers`.
_POSITION = re.compile(r"((layer|block|depth)_?(idx|index|id|num|number)|^idx|^index)$")
_COUNT = re.compile(r"(layers|blocks|depth|n_layer|num_layer)$")
_COPY_SUFFIX = re.compile(r"_copy\d+$")


def children(container: nn.Module) -> list[nn.Module]:
    """Unlike `container.children()`, this repeats a module that is held twice."""
    return [*children_by_name(container).values()]


def is_numbered(container: nn.Module) -> bool:
    return all(name == str(at) for at, name in enumerate(children_by_name(container)))


def rearrange(root: nn.Module, container: nn.Module, sources: Sequence[int]) -> dict[Tensor, Tensor]:
    """Give `container` its children at `sources`. Returns, for each parameter of a copy, the one that it copies."""
    held, offsets = children_by_name(container), _positions(container)
    old, names = children(container), [*map(str, range(len(sources)))]
    if not is_numbered(container):
        names = [*_with_suffixes([_COPY_SUFFIX.sub("", [*held][source]) for source in sources])]
    copies: dict[Tensor, Tensor] = {}
    new = []
    for at, source in enumerate(sources):
        block = old[source]
        if source in sources[:at]:
            block = _copied(root, block)
            pairs = zip(block.parameters(), old[source].parameters(), strict=True)
            copies |= {own: its for own, its in pairs if own is not its}
        new.append(block)
    for at, block in enumerate(new):
        for path, module in block.named_modules():
            vars(module).update(
                {key: at + offsets[path, key] for key in vars(module) if (path, key) in offsets}
            )
    held.clear()
    held.update(zip(names, new, strict=True))
    for holder in (each for each in root.modules() if container in {*each.children()}):
        recount(holder, len(old), len(new))
    return copies


def recount(owner: object, old: int, new: int) -> None:
    """Update the attributes in which `owner` keeps the number of blocks."""
    kept = vars(owner)
    kept.update({key: new for key, value in kept.items() if _is_count(key, value) and value == old})


def _is_count(key: str, value: Any) -> bool:
    return type(value) is int and bool(_COUNT.search(key))


def _with_suffixes(names: Sequence[str]) -> Iterator[str]:
    seen: Counter[str] = Counter()
    for name in names:
        yield f"{name}_copy{seen[name]}" if seen[name] else name
        seen[name] += 1


def _copied(root: nn.Module, block: nn.Module) -> nn.Module:
    """A deep copy that shares with `block` what the rest of the model does, such as a config or a tied weight."""
    shared: dict[int, Any] = {}
    waiting = [root]
    while waiting:
        if (module := waiting.pop()) is not block:
            shared |= {
                id(each): each for each in (module, *vars(module).values(), *own_tensors(module).values())
            }
            waiting += module.children()
    shared.pop(id(block), None)
    with torch.inference_mode(False):
        return deepcopy(block, shared)


def _positions(container: nn.Module) -> dict[tuple[str, str], int]:
    """The attributes that hold a child's position, by their module's path in it and their name, each with its offset.

    A cache of keys and values is indexed by such a number.
    """
    found: dict[tuple[str, str], list[int]] = {}
    for at, child in enumerate(children(container)):
        for path, module in child.named_modules():
            for key, value in vars(module).items():
                if type(value) is int and key not in SIZE_ATTRIBUTES:
                    found.setdefault((path, key), []).append(value - at)
    return {
        (path, key): offsets[0]
        for (path, key), offsets in found.items()
        if len({*offsets}) == 1 and (_POSITION.search(key) or (offsets[1:] and offsets[0] == 0))
    }


def descriptions(container: nn.Module, for_training: bool = True) -> list[object]:
    """For each child, what a state dict does not tell of it: its classes and settings, other than sizes and position.

    Args:
        for_training: Whether to include what matters only in training: rates of dropout, and which weights are frozen.
    """
    positions = _positions(container)

    def describe(path: str, module: nn.Module) -> object:
        tensors, saved = own_tensors(module), module.state_dict(keep_vars=True)
        settings = {
            key: _plain(value)
            for key, value in (vars(module) | tensors).items()
            if key not in saved and key != "training" and not key.startswith("_")
            if not ((path, key) in positions or _is_size(module, key) or _is_count(key, value))
            if for_training or "drop" not in (key + type(module).__name__).lower()
        }
        frozen = {name: for_training and not each.requires_grad for name, each in tensors.items()}
        return path, type(module).__name__, settings, frozen

    def matters(path: str, module: nn.Module) -> bool:
        # Stochastic depth at a rate of zero is often built as an Identity.
        return for_training or "drop" not in path or bool([*module.parameters()])

    return [
        [describe(*each) for each in child.named_modules() if matters(*each)] for child in children(container)
    ]


def _is_size(module: nn.Module, key: str) -> bool:
    kept = vars(module)
    channels = kept.get("in_channels", kept.get("num_channels"))
    return key in SIZE_ATTRIBUTES or (key in ("groups", "num_groups") and kept[key] == channels)


def _plain(value: Any) -> object:
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    if isinstance(value, Tensor):
        return None if value.is_meta else float(value.detach().float().nan_to_num().sum())
    if isinstance(value, int | float | str | None):
        return value
    return getattr(value, "__qualname__", type(value).__name__)
