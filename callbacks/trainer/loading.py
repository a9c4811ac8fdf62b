"""Loading weights whose shapes differ from the module's."""

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..edits import assign, own_tensors
from .internals import load_pre_hooks

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def load_resized(module: ModuleT, state_dict: Mapping[str, Any]) -> ModuleT:
    """Load grown or pruned weights into a freshly built module, and return it.

    `state_dict` may also be a whole Lightning checkpoint. Make optimizers afterwards: a resized
    parameter is a new object.
    """
    state_dict = state_dict.get("state_dict", state_dict)
    if mismatched := sorted(state_dict.keys() ^ module.state_dict().keys()):
        raise ValueError(
            f"These weights are not those of a {type(module).__name__}: only one side has {mismatched[:5]}."
        )
    _resize_to_fit(module, state_dict, "")
    module.load_state_dict(state_dict)
    return module


def resize_on_load(module: nn.Module) -> RemovableHandle | None:
    """Make every later `load_state_dict` on `module` adopt the shapes that it is given, unless it already does."""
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


def _resize_to_fit(root: nn.Module, state_dict: Mapping[str, Any], prefix: str, *_: Any) -> None:
    for path, module in root.named_modules():
        for name, tensor in own_tensors(module).items():
            saved = state_dict.get(f"{prefix}{path}.{name}" if path else prefix + name)
            # A tensor that already fits stays the same object, because an optimizer may hold it.
            if isinstance(saved, Tensor) and not nn.parameter.is_lazy(tensor) and saved.shape != tensor.shape:
                assign(module, name, saved)
