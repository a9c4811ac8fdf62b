"""Keeping a Hugging Face model's config true to its shapes, so that `from_pretrained` can rebuild it.

Which field of a config gives which shapes is found by experiment: the model is built without weights, from a copy of
the config with that field changed.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from copy import deepcopy
from functools import reduce
from typing import Any, TypeVar

import torch
from torch import nn

from ..edits import own_tensors
from .internals import uncompiled_path

Shapes = dict[str, tuple[int, ...]]
Differences = dict[tuple[str, int], tuple[int, int]]
"""The sizes before and after, by tensor and axis."""
Field = tuple[str | int, ...]
"""The way from a config to a number: attributes, and last perhaps a place in a list."""
KeyT = TypeVar("KeyT", bound=Hashable)
_MOST_TRIES = 3


def describable(
    root: nn.Module, widths: Mapping[KeyT, tuple[int, Callable[[int], Mapping[Any, tuple[int, ...]]]]]
) -> dict[KeyT, object]:
    """For each width within a pretrained model, the field of its config that gives it, or None.

    `widths` has each one's size, and a function from another size to the shapes of its tensors, by module and name.
    """
    found: dict[KeyT, object] = {}
    for model in _pretrained(root):
        names = {(module, name): key for key, module, name in _tensors(model)}
        now = _shapes(model)
        wanted: dict[KeyT, Differences] = {}
        for key, (size, shapes_at) in widths.items():
            # One more is an odd size, which shows a config that needs a multiple of something.
            shapes = {names[held]: shape for held, shape in shapes_at(size + 1).items() if held in names}
            if shapes:
                found[key], wanted[key] = None, _differences(now, shapes)
        for field, value in _fields(model.config):
            for size in {widths[key][0] for key in wanted if value in (None, widths[key][0])}:
                built = _built(model, field, size + 1)
                moved = _differences(now, built)
                given = [key for key in wanted if wanted[key].items() <= moved.items()]
                if built.keys() == now.keys() and moved.keys() == {at for key in given for at in wanted[key]}:
                    found |= dict.fromkeys(given, (model, field))
                    wanted = {key: each for key, each in wanted.items() if key not in given}
    return found


def update_configs(root: nn.Module) -> None:
    """Write the present widths into the configs of the pretrained models in `root`, where a field can hold them."""
    for model in _pretrained(root):
        now, described = _shapes(model), _built(model)
        wrong = _differences(described, now)
        for field, value in _fields(model.config):
            # An axis is the width or, in a fused layer or over attention heads, a multiple of it.
            sizes = {
                new if value is None else new * value // old
                for old, new in wrong.values()
                if value is None or old % value == new * value % old == 0
            }
            for size in sorted(sizes)[:_MOST_TRIES]:
                built = _built(model, field, size)
                if (
                    built.keys() == described.keys()
                    and (left := _differences(built, now)).items() < wrong.items()
                ):
                    _set(model.config, field, size)
                    wrong = left
                    break


def _pretrained(root: nn.Module) -> Iterator[Any]:
    """The outermost models that are saved with a config."""
    if hasattr(type(root), "save_pretrained") and hasattr(getattr(root, "config", None), "to_dict"):
        yield root
    else:
        for child in root.children():
            yield from _pretrained(child)


def _tensors(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    for path, module in model.named_modules():
        for name in own_tensors(module):
            yield uncompiled_path(f"{path}.{name}"), module, name


def _shapes(model: nn.Module) -> Shapes:
    return {key: tuple(getattr(module, name).shape) for key, module, name in _tensors(model)}


def _differences(built: Shapes, now: Shapes) -> Differences:
    return {
        (name, axis): sizes
        for name in built.keys() & now.keys()
        for axis, sizes in enumerate(zip(built[name], now[name], strict=False))
        if sizes[0] != sizes[1]
    }


def _fields(config: Any, way: Field = ()) -> Iterator[tuple[Field, int | None]]:
    """The positive whole numbers in a config, and then its fields that are unset, which may stand for a default."""
    unset: list[Field] = []
    for name, value in [*vars(config).items()]:
        if hasattr(value, "to_dict"):
            yield from _fields(value, (*way, name))
        elif value is None and not name.startswith("_"):
            unset.append((*way, name))
        entries = (
            {(name, at): each for at, each in enumerate(value)}
            if type(value) in (list, tuple)
            else {(name,): value}
        )
        yield from (((*way, *key), each) for key, each in entries.items() if type(each) is int and each > 0)
    yield from ((field, None) for field in unset)


def _set(config: Any, field: Field, value: int) -> None:
    *way, name = (step for step in field if isinstance(step, str))
    owner = reduce(getattr, way, config)
    if isinstance(place := field[-1], int):
        old = getattr(owner, name)
        setattr(owner, name, type(old)([*old[:place], value, *old[place + 1 :]]))
    else:
        setattr(owner, name, value)


def _built(model: Any, field: Field = (), value: int = 0) -> Shapes:
    """The shapes that the model's config gives with `field` set to `value`. Empty if it is refused."""
    config = deepcopy(model.config)
    try:
        if field:
            _set(config, field, value)
        # Through a dict, as a saved config goes, which runs its checks.
        config = type(config).from_dict(config.to_dict())
        with torch.device("meta"), torch.random.fork_rng([]):
            return _shapes(type(model)(config))
    except Exception:
        return {}
