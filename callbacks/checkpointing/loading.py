"""Loading weights whose shapes differ from the module's."""

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..edits import EXTRA_STATE, assign, own_tensors
from ..migrations import migrate_weights
from ..stacks.restacking import edits_to_fit, note_irreplaceable, restack
from ..trainer.internals import load_pre_hooks, uncompiled_path
from .pretrained import update_configs
from .rollback import undone_on_failure

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def load_resized(module: ModuleT, state_dict: Mapping[str, Any]) -> ModuleT:
    """Load grown or pruned weights into a freshly built module, and return it.

    Make optimizers afterwards: a resized parameter is a new object.

    Args:
        module: The module, at any size and with any number of like blocks. It or the saved one may be compiled.
        state_dict: Its weights, or a whole Lightning checkpoint. Tied weights may be stored once.

    Example:
        >>> load_resized(nn.Linear(4, 2), nn.Linear(4, 7).state_dict())
        Linear(in_features=4, out_features=7, bias=True)
    """
    saved = {uncompiled_path(key): value for key, value in state_dict.get("state_dict", state_dict).items()}
    for path, part in module.named_modules():
        migrate_weights(part, saved, f"{uncompiled_path(path)}.".lstrip("."))
    with undone_on_failure(module):
        _restack_to_fit(module, saved, "")
        state = _matched(module, saved)
    _resize_to_fit(module, state, "")
    module.load_state_dict(state)
    return module


def _matched(module: nn.Module, saved: dict[str, Any]) -> dict[str, Any]:
    """The `saved` values under the module's own keys."""
    state = module.state_dict(keep_vars=True)
    own = {uncompiled_path(key): value for key, value in state.items()}
    by_tensor = {id(own[key]): saved[key] for key in own if key in saved and isinstance(own[key], Tensor)}
    saved = {key: by_tensor[id(value)] for key, value in own.items() if id(value) in by_tensor} | saved
    if mismatched := sorted(key for key in saved.keys() ^ own.keys() if not key.endswith(EXTRA_STATE)):
        raise ValueError(
            f"These weights are not those of a {type(module).__name__}: only one side has {mismatched[:5]}."
        )
    for key in [*state]:
        del state[key]  # in place, to keep the modules' version numbers that torch hangs on it
        if uncompiled_path(key) in saved:
            state[key] = saved[uncompiled_path(key)]
    return state


def resize_on_load(module: nn.Module) -> RemovableHandle | None:
    """Make every later `load_state_dict` on `module` adopt the shapes that it is given, unless it already does.

    Call it in a LightningModule's `__init__`, and `load_from_checkpoint` takes grown or pruned weights.

    Args:
        module: The module, at any size.

    Example:
        >>> layer = nn.Linear(4, 2)
        >>> hook = resize_on_load(layer)
        >>> report = layer.load_state_dict(nn.Linear(4, 7).state_dict())
        >>> layer.out_features
        7
    """
    if _resize_to_fit in load_pre_hooks(module):
        return None
    handle: RemovableHandle = module.register_load_state_dict_pre_hook(_resize_to_fit)
    return handle


def adopt_next_shapes(module: nn.Module) -> None:
    """Like `resize_on_load`, for one load."""
    if resizing := resize_on_load(module):

        def forget(*_: Any) -> None:
            resizing.remove()
            forgetting.remove()

        forgetting = module.register_load_state_dict_post_hook(forget)


def _restack_to_fit(root: nn.Module, state_dict: Mapping[str, Any], prefix: str) -> None:
    for edit in edits_to_fit(root, state_dict, prefix):
        note_irreplaceable(root, edit)
        restack([(root, edit)])


def _resize_to_fit(root: nn.Module, state_dict: Mapping[str, Any], prefix: str, *_: Any) -> None:
    _restack_to_fit(root, state_dict, prefix)
    resized: dict[Tensor, Tensor] = {}
    holders = set()
    for path, module in root.named_modules():
        for name, tensor in own_tensors(module).items():
            saved = state_dict.get(f"{prefix}{path}.{name}" if path else prefix + name)
            # A tensor that already fits stays the same object, because an optimizer may hold it.
            if isinstance(saved, Tensor) and not nn.parameter.is_lazy(tensor) and saved.shape != tensor.shape:
                assign(module, name, saved)
                # Tied weights stay tied.
                setattr(module, name, resized.setdefault(tensor, getattr(module, name)))
                holders.add(module)
    if holders:
        update_configs(root, holders)
