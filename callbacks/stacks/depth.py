"""The fields of a Hugging Face config that give a container's children: their number, and lists with an entry for each.

They are found by experiment, as in `checkpointing.pretrained`: a model is built without weights, one block deeper.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from ..checkpointing.pretrained import Changes, Field, build, numeric_fields, pretrained_models
from ..edits import StackEdit
from ..trainer.internals import uncompiled_path
from .children import children, descriptions


class DepthFields(NamedTuple):
    """The field that gives the number of blocks, and the lists beside it that have an entry for each."""

    field: Field
    lists: tuple[Field, ...]

    def entries(self, config: Any) -> list[Any]:
        return [_value(config, each) for each in self.lists]

    def changes(self, config: Any, sources: Sequence[int]) -> Changes:
        lists = zip(self.lists, self.entries(config), strict=True)
        edited = {field: type(old)(old[at] for at in sources) for field, old in lists}
        return {self.field: len(sources), **edited}


# Building takes a tenth of a second, and each trial of an edit needs the answer.
_found: WeakKeyDictionary[nn.Module, DepthFields | None] = WeakKeyDictionary()


def model_holding(root: nn.Module, container: nn.Module) -> Any:
    """The Hugging Face model in which `container` lies, or None."""
    return next((each for each in pretrained_models(root) if container in {*each.modules()}), None)


def find_depth(model: Any, container: nn.Module) -> DepthFields | None:
    """None if there is no `model`, or if no field of its config gives the container's length."""
    if model is not None and container not in _found:
        _found[container] = _search(model, container)
    return None if model is None else _found[container]


def depth_changes(model: Any, edit: StackEdit) -> Changes:
    """The changes of the model's config that `edit` calls for."""
    depth = find_depth(model, edit.module)
    return depth.changes(model.config, edit.sources) if depth else {}


def _search(model: Any, container: nn.Module) -> DepthFields | None:
    count, path = len(children(container)), _path(model, container)

    def deepens(depth: DepthFields) -> bool:
        built = _within(build(model, depth.changes(model.config, [*range(count), count - 1])), path)
        return built is not None and len(children(built)) == count + 1

    for field in (field for field, value in numeric_fields(model.config) if value == count):
        beside = vars(_value(model.config, field[:-1])) if isinstance(field[-1], str) else {}
        lists = tuple(
            (*field[:-1], name)
            for name, each in beside.items()
            if type(each) in (list, tuple) and len(each) == count
        )
        # A list may have that length by chance. It is per layer if its name says so, or if the build needs it longer.
        named = tuple(each for each in lists if "layer" in str(each[-1]))
        if deepens(DepthFields(field, named)):
            return DepthFields(field, named)
        if lists != named and deepens(DepthFields(field, lists)):
            others = {each: tuple(other for other in lists if other != each) for each in lists}
            needed = (
                each for each in lists if each in named or not deepens(DepthFields(field, others[each]))
            )
            return DepthFields(field, tuple(needed))
    return None


def describes(model: Any, container: nn.Module, sources: Sequence[int]) -> bool:
    """Whether a config can build the children at `sources` as they are, and all other tensors as before."""
    if (depth := find_depth(model, container)) is None:
        return False
    path = _path(model, container)
    old, new = (build(model, each) for each in ({}, depth.changes(model.config, sources)))
    before, after = _within(old, path), _within(new, path)
    if old is None or new is None or before is None or after is None:
        return False
    expected = descriptions(before, for_training=False)
    return (
        descriptions(after, for_training=False) == [expected[at] for at in sources]
        and [*map(_shapes, children(after))] == [_shapes(children(before)[at]) for at in sources]
        and _shapes(old, f"{path}.") == _shapes(new, f"{path}.")
    )


def _shapes(module: nn.Module, left_out: str = ".") -> dict[str, object]:
    state = module.state_dict()
    return {key: getattr(each, "shape", None) for key, each in state.items() if not key.startswith(left_out)}


def _value(config: Any, field: Field) -> Any:
    return reduce(getattr, map(str, field), config)


def _path(model: nn.Module, container: nn.Module) -> str:
    return next(uncompiled_path(path) for path, each in model.named_modules() if each is container)


def _within(built: nn.Module | None, path: str) -> nn.Module | None:
    with suppress(AttributeError):
        return None if built is None else built.get_submodule(path)
    return None
