"""Running a LightningModule's own code without leaving a trace on it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer

from .internals import detach_storage_dicts


@contextmanager
def sandbox(root: LightningModule) -> Iterator[None]:
    """Put `root` in eval mode with logging and optimizers switched off; on exit, undo all that happened to it.

    Each submodule works on a shallow copy of its attributes, so metric updates, running statistics, hooks,
    counters and trial edits all vanish with the copy.
    """
    originals = [(module, vars(module).copy()) for module in root.modules()]
    try:
        for module, attributes in originals:
            vars(module).update({name: _disposable(value) for name, value in attributes.items()})
            detach_storage_dicts(module)
            module.training = False
            if isinstance(module, LightningModule):
                vars(module).update(log=_ignore, log_dict=_ignore, print=_ignore)
        if not root.automatic_optimization:
            _disarm_optimizers(root)
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, attributes in originals:
            vars(module).clear()
            vars(module).update(attributes)


def _disposable(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    return copy(value) if isinstance(value, list | dict | set) else value


def _ignore(*args: Any, **kwargs: Any) -> None:
    return None


class _Inert:
    """Stands in for an optimizer or scheduler under manual optimization: it can be read, and does nothing."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._real, name)
        return _ignore if callable(value) and not name.startswith("get_") else value

    def step(self, closure: Callable[[], Any] | None = None, **_: Any) -> Any:
        return closure() if callable(closure) else None

    def toggle_model(self, *_: Any, **__: Any) -> AbstractContextManager[None]:
        return nullcontext()


def _disarm_optimizers(root: LightningModule) -> None:
    def inert(real: Any) -> Any:
        return [_Inert(each) for each in real] if isinstance(real, list) else real and _Inert(real)

    def untoggled(optimizer: Optimizer) -> AbstractContextManager[None]:
        return nullcontext()

    optimizers, schedulers = inert(root.optimizers()), inert(root.lr_schedulers())
    vars(root).update(
        optimizers=lambda *_, **__: optimizers,
        lr_schedulers=lambda: schedulers,
        toggle_optimizer=_ignore,
        untoggle_optimizer=_ignore,
        toggled_optimizer=untoggled,
        clip_gradients=_ignore,
    )
