"""Running a LightningModule's own code with no side effects on the module or on the random generators."""

import threading
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..edits import submodules, successor
from .lending import LEAST_LENT_BYTES, Lender, parameter_bytes

WITH_GENERATOR = ("cuda", "mps")
"""The accelerators that draw from a random generator of their own."""
# A sandbox changes settings of the whole process, so threads take turns.
_SWITCHES = threading.RLock()
_DICTS = frozenset({dict, OrderedDict, defaultdict, Counter})
_COPIED = _DICTS | {list, set, deque}
_SILENCED = ("log", "log_dict", "print", "toggle_optimizer", "untoggle_optimizer", "clip_gradients")


@contextmanager
def sandbox(root: LightningModule, keep_modes: bool = False) -> Iterator[Callable[[object], bool]]:
    """Put `root` in eval mode with logging and optimizers switched off; on exit, undo all that happened to it.

    Each submodule works on copies of its tensors, lists and dicts, so metric updates,
    running statistics, hooks, counters and trial edits all vanish with the copy. A large model's parameters are not
    copied but lent (see `Lender`). The function that it gives lends one more tensor, or says that it must be copied.
    """
    modules = _reachable_modules(root)
    steppers = [] if root.automatic_optimization else _steppers(root)
    with ExitStack() as stack:
        lender = Lender() if parameter_bytes(root) >= LEAST_LENT_BYTES else None
        if lender:
            stack.callback(lender.undo)
            stack.enter_context(lender)
        lends = lender.lends if lender else lambda _: False
        stack.enter_context(swapped_attributes(modules, partial(_disposable, lends)))
        stack.enter_context(swapped_attributes(steppers, dict.copy))
        for module in modules:
            if isinstance(module, torch.jit.ScriptModule):  # its state is out of Python's reach
                stack.callback(setattr, module, "training", module.training)
                module.training = False
            else:
                _set_mode(module, keep_modes and module.training)
            if isinstance(module, LightningModule):
                vars(module).update(dict.fromkeys(_SILENCED, _ignore), toggled_optimizer=_untoggled)
        for stepper in steppers:
            _disarm(stepper)
        stack.callback(setattr, root.trainer, "loggers", root.trainer.loggers)
        root.trainer.loggers = [DummyLogger() for _ in root.trainer.loggers]
        stack.enter_context(_SWITCHES)
        # A fused transformer layer would skip hooks, and compiled code would recompile for each trial.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield lends


def _set_mode(module: nn.Module, training: bool) -> None:
    # In training mode SyncBatchNorm exchanges statistics with the other processes, which a trace cannot follow.
    vars(module)["training"] = training and not isinstance(module, nn.SyncBatchNorm)
    if isinstance(module, nn.RNNBase) and not training:
        # cuDNN backpropagates through a recurrent layer only in training mode. Without dropout the outputs are equal.
        vars(module).update(training=True, dropout=0.0)


def is_hookable_leaf(module: nn.Module) -> bool:
    return not [*module.children()] and not isinstance(module, torch.jit.ScriptModule)


def _reachable_modules(root: nn.Module) -> set[nn.Module]:
    """The submodules, and those that `root` keeps in plain lists and dicts, as is common for metrics."""
    holders = [value for value in vars(root).values() if type(value) in (list, tuple, dict)]
    held = [each for value in holders for each in (value.values() if isinstance(value, dict) else value)]
    return submodules([root, *(each for each in held if isinstance(each, nn.Module))])


def _disposable(lends: Callable[[object], bool], value: Any) -> Any:
    """A copy of a tensor or container that can be changed freely. Within dicts, it copies those too."""
    if isinstance(value, Tensor):
        is_lent = isinstance(value, nn.Parameter) and lends(value)
        return successor(value, value.data if is_lent else value.detach().clone())
    copy = value.copy()
    if value and type(value) in _DICTS:
        for key, inner in value.items():
            if type(inner) in _COPIED or (isinstance(inner, Tensor) and not nn.parameter.is_lazy(inner)):
                copy[key] = _disposable(lends, inner)
    return copy


@contextmanager
def swapped_attributes(owners: Iterable[object], copy: Callable[[Any], Any]) -> Iterator[None]:
    """Within it, each of `owners` has a `copy` of its attributes, so that what is set on it does not last."""
    originals = [(owner, vars(owner)) for owner in owners]
    try:
        for owner, attributes in originals:
            object.__setattr__(owner, "__dict__", copy(attributes))
        yield
    finally:
        for owner, attributes in originals:
            object.__setattr__(owner, "__dict__", attributes)


def _steppers(root: LightningModule) -> list[Any]:
    """The optimizers and schedulers that a manual `training_step` can reach."""
    trainer = root.trainer
    held = [root.optimizers(), trainer.optimizers, [each.scheduler for each in trainer.lr_scheduler_configs]]
    held += vars(root).values()
    flat = [each for value in held for each in (value if isinstance(value, list | tuple) else [value])]
    return list({id(each): each for each in flat if isinstance(each, Optimizer | LRScheduler)}.values())


def _disarm(stepper: Any) -> None:
    """Make an optimizer's or a scheduler's `step` change nothing."""
    if isinstance(stepper, LRScheduler):
        vars(stepper)["step"] = _ignore
        return
    groups = [group.copy() for group in stepper.param_groups]
    vars(stepper).update(step=_run_closure, zero_grad=_ignore, param_groups=groups, toggle_model=_untoggled)


def _run_closure(closure: Callable[[], Any] | None = None, **_: Any) -> Any:
    return closure and closure()


def _ignore(*args: Any, **kwargs: Any) -> None:
    return None


def _untoggled(*args: Any, **kwargs: Any) -> AbstractContextManager[None]:
    return nullcontext()


@contextmanager
def own_randomness(key: object, device: torch.device) -> Iterator[None]:
    """Seed torch from `key`, and afterwards put back the global generators of torch, numpy and Python."""
    with isolate_rng(include_cuda=False), seeded(zlib.crc32(str(key).encode()), device):
        yield


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's generators for the CPU and for `device`, and put them back afterwards."""
    on_gpu = device.type in WITH_GENERATOR
    with torch.random.fork_rng([device] if on_gpu else [], device_type=device.type if on_gpu else "cuda"):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        elif on_gpu:
            torch.mps.manual_seed(seed)
        yield
