"""Applying a `StackEdit`, and finding the one that makes a module fit a state dict.

The keys of a state dict show how many children a container has, but not which have gone. Usually that does not matter,
since the blocks are alike and a fresh container can just lose its last ones. Where it does matter, the container gets
a buffer, `ORIGINS`, with the position that each child has in a freshly built one.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

from ..checkpointing.pretrained import configs_within, write_config
from ..edits import StackEdit, own_tensors
from ..trainer.internals import children_by_name, leave_unsaved, uncompiled_path
from .children import CONTAINERS, children, descriptions, is_numbered, rearrange, recount
from .depth import depth_changes, find_depth, model_holding

ORIGINS = "block_origins"
# The containers that have lost a child for which no copy of another can stand in.
_irreplaceable: WeakSet[nn.Module] = WeakSet()


def restack(edits: Sequence[tuple[nn.Module, StackEdit]]) -> dict[Tensor, Tensor]:
    """Apply each edit within its root, configs included. Returns, for each new parameter, the one that it copies."""
    # All changes are worked out first, since a model and its twin may share one config.
    models = [model_holding(root, edit.module) for root, edit in edits]
    changes = [depth_changes(model, edit) for model, (_, edit) in zip(models, edits, strict=True)]
    copies: dict[Tensor, Tensor] = {}
    for (root, edit), model, its_changes in zip(edits, models, changes, strict=True):
        container, count = edit.module, len(children(edit.module))
        copies |= rearrange(root, container, edit.sources)
        if its_changes:
            write_config(model, its_changes, root)
            # An encoder or a decoder may have a copy of the config, from which it sizes its cache.
            for holder in (each for each in model.modules() if container in {*each.children()}):
                config = vars(holder).get("config")
                if config and not any(config is each for each in configs_within([model])):
                    recount(config, count, len(edit.sources))
        if edit.origins is not None:
            container.register_buffer(ORIGINS, next(root.parameters()).new_tensor(edit.origins))
            for path, each in model.named_modules() if model else ():
                if each is container:
                    leave_unsaved(model, f"{uncompiled_path(path)}.{ORIGINS}")
        elif hasattr(container, ORIGINS):
            delattr(container, ORIGINS)
    return copies


def with_origins(root: nn.Module, edit: StackEdit) -> StackEdit:
    """`edit`, with `origins` if a freshly built container could not be made to fit without them."""
    container, sources, kinds = edit.module, edit.sources, _kinds(root, edit.module)
    plain = None if hasattr(container, ORIGINS) else _by_count(container, len(sources))
    if plain and [kinds[at] for at in plain] == [kinds[at] for at in sources]:
        return edit
    return replace(edit, origins=tuple(_origins(container)[at] for at in sources))


def note_irreplaceable(root: nn.Module, edit: StackEdit) -> None:
    """Record if `edit` removes a child that is unlike the others. Loading then refuses to replace it by a copy."""
    keys, kinds = [*map(_keys, children(edit.module))], _kinds(root, edit.module)
    for at in {*range(len(kinds))} - {*edit.sources}:
        like = [kinds[each] for each in edit.sources if keys[each] == keys[at]]
        if not like or any(each != kinds[at] for each in like):
            _irreplaceable.add(edit.module)


def _kinds(root: nn.Module, container: nn.Module) -> list[object]:
    """Equal for children that differ only in their weights."""
    model = model_holding(root, container)
    lists = depth.entries(model.config) if (depth := find_depth(model, container)) else []
    return [*zip(descriptions(container), *lists, strict=True)]


def _origins(container: nn.Module) -> list[int]:
    if hasattr(container, ORIGINS):
        return _whole_numbers(container.get_buffer(ORIGINS))
    return [*range(len(children(container)))]


def _whole_numbers(origins: Tensor) -> list[int]:
    # They are stored as floats, which a moving average of the buffers cannot round down.
    return [round(each) for each in origins.tolist()]


def _by_count(container: nn.Module, count: int) -> tuple[int, ...] | None:
    """The sources that drop or repeat the last blocks, if the container ends in like blocks."""
    held = children(container)
    tail = held[min(count, len(held)) - 1 :]
    are_blocks = len({*map(type, tail)}) == 1 and all(
        len([*each.modules()]) > 1 and _keys(each) for each in tail
    )
    if count and is_numbered(container) and are_blocks:
        return tuple(min(at, len(held) - 1) for at in range(count))
    return None


def _keys(module: nn.Module) -> set[str]:
    return {*map(uncompiled_path, module.state_dict(keep_vars=True))}


def edits_to_fit(root: nn.Module, state_dict: Mapping[str, Any], prefix: str = "") -> Iterator[StackEdit]:
    """The edits that give the containers of `root` the children of `state_dict`. Apply each before taking the next."""
    state = {uncompiled_path(key): value for key, value in state_dict.items()}

    def visit(module: nn.Module, path: str) -> Iterator[StackEdit]:
        start = f"{path}.".lstrip(".")
        if isinstance(module, CONTAINERS):
            saved = {key.removeprefix(start): value for key, value in state.items() if key.startswith(start)}
            if saved and (edit := _edit_to_fit(root, module, saved, path)):
                yield edit
        for name, child in module.named_children():
            yield from visit(child, uncompiled_path(start + name))

    return visit(root, uncompiled_path(prefix.rstrip(".")))


def _edit_to_fit(
    root: nn.Module, container: nn.Module, saved: Mapping[str, Any], path: str
) -> StackEdit | None:
    """The edit that gives one container the children of `saved`, its part of a state dict, or None if it has them.

    Where either side has `ORIGINS`, children are matched by those. Otherwise only their number can differ.
    """
    held, have = children(container), _origins(container)
    is_marked = ORIGINS in own_tensors(container)
    saved_keys: dict[str, set[str]] = {}
    for name, _, rest in (key.partition(".") for key in saved if key != ORIGINS):
        saved_keys.setdefault(name, set()).add(rest)
    count = max((int(name) + 1 for name in saved_keys if name.isdigit()), default=0)
    if ORIGINS in saved:
        origins = wanted = tuple(_whole_numbers(saved[ORIGINS]))
        # The module may have been built at the saved depth, as from the saved model's config.
        has_depth = len(wanted) == len(held) and not is_marked
        if has_depth and (len({*wanted}) == len(held) or model_holding(root, container)):
            return StackEdit(container, tuple(have), origins)
        if [*wanted] == have:
            return None
    elif is_marked and count:  # saved before the container was edited
        origins, wanted = None, tuple(range(max(count, have[-1] + 1)))
    else:
        sources = None if count == len(held) else _by_count(container, count)
        # A state dict that lacks other keys too is a partial one, and says nothing of the depth.
        is_whole = sources and all(
            saved_keys.get(str(at)) == _keys(held[each]) for at, each in enumerate(sources)
        )
        return StackEdit(container, sources) if sources and is_whole else None
    found: list[int] = []
    for at, origin in enumerate(wanted if is_marked else (min(each, have[-1]) for each in wanted)):
        places = [place for place, each in enumerate(have) if each == origin]
        if not places and container not in _irreplaceable and is_numbered(container):
            places = [place for place, each in enumerate(held) if _keys(each) == saved_keys.get(str(at))][-1:]
        if not places:
            raise ValueError(
                f"These weights need a block that has been removed from {path!r}, which now has "
                f"{[*children_by_name(container)]}. Load them into a freshly built module."
            )
        found.append(next((each for each in places if each not in found), places[-1]))
    return StackEdit(container, tuple(found), origins)
