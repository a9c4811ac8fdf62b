"""Every private attribute of Lightning and torch that the callbacks and the models rely on."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.loops.fit_loop import RestartStage
from torch import Tensor, nn
from torch.optim import LBFGS
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

WRAPPED = "_orig_mod"
"""The attribute in which a wrapper of `torch.compile` holds its module. It is left out of the names of layers."""

Stage = Literal[
    "in step", "before validation", "after validation", "between steps", "epoch end", "between epochs"
]


def callbacks_of(trainer: Trainer) -> list[Any]:
    return trainer.callbacks  # type: ignore[attr-defined,no-any-return]


def leave_signals_alone(trainer: Trainer) -> None:
    """Keep the Trainer from installing its SIGTERM and requeue handlers."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]


def connect(trainer: Trainer, module: LightningModule) -> None:
    """Give the Trainer its module, as a fit begins by doing."""
    trainer.strategy.connect(module)
    trainer._data_connector.attach_datamodule(module)


def prepare_batch(trainer: Trainer, batch: Any) -> Any:
    """Take a batch from a loader through the conversions and transfer hooks that a training batch passes."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch)
    return trainer.strategy.batch_to_device(batch)


def validation_loaders(trainer: Trainer) -> list[Any]:
    """The fit's validation loaders, which Lightning would otherwise make only when it first needs them."""
    if not trainer.enable_validation:
        return []
    loop = trainer.fit_loop.epoch_loop.val_loop
    loop.setup_data()
    loaders = [] if loop._combined_loader is None else loop._combined_loader.flattened
    return [each for each in loaders if each != []]


# Weight averaging


def averaged_copies(trainer: Trainer) -> list[nn.Module]:
    """The copies of the LightningModule in which weight-averaging callbacks keep their averages."""
    copies: list[nn.Module] = []
    for callback in callbacks_of(trainer):
        if isinstance(callback, WeightAveraging) and callback._average_model is not None:
            copies.append(callback._average_model.module)
        elif isinstance(callback, StochasticWeightAveraging) and callback._average_model is not None:
            copies.append(callback._average_model)
    return copies


def restart_averages(trainer: Trainer) -> None:
    for callback in callbacks_of(trainer):
        if isinstance(callback, WeightAveraging) and callback._average_model is not None:
            callback._average_model.n_averaged.zero_()
        elif isinstance(callback, StochasticWeightAveraging):
            callback._init_n_averaged = 0  # what a resumed run will count from
            if callback.n_averaged is not None:
                callback.n_averaged.zero_()


def training_epochs(trainer: Trainer) -> int | None:
    """The Trainer's `max_epochs`, less the epoch that SWA adds just to measure BatchNorm statistics."""
    for callback in callbacks_of(trainer):
        if isinstance(callback, StochasticWeightAveraging):
            return getattr(callback, "_max_epochs", trainer.max_epochs)
    return trainer.max_epochs


# Optimizers


# The attributes of torch's schedulers that are lists with an entry for each parameter group.
_GROUP_SETTINGS = (
    "base_lrs",
    "max_lrs",
    "min_lrs",
    "lr_lambdas",
    "base_momentums",
    "max_momentums",
    "_last_lr",
)


def reset_lbfgs(optimizer: LBFGS) -> None:
    """Forget curvature pairs, which are flat vectors over all parameters, and the cached size."""
    optimizer.state.clear()
    optimizer._params = optimizer.param_groups[0]["params"]
    optimizer._numel_cache = None


def drop_group_settings(scheduler: Any, at: int) -> None:
    """Have a scheduler, and those that it chains, forget the parameter group at that position."""
    kept = vars(scheduler)
    for name in kept.keys() & _GROUP_SETTINGS:
        kept[name] = [*kept[name][:at], *kept[name][at + 1 :]]
    for each in kept.get("_schedulers", ()):
        drop_group_settings(each, at)


# Modules


def children_by_name(module: nn.Module) -> dict[str, Any]:
    """The very dict in which `module` holds its children."""
    return module._modules


def share_gradient_hooks(old: Tensor, new: Tensor) -> None:
    """Give `new` the very dicts that hold `old`'s hooks, so that the user's handles still remove them."""
    if old._backward_hooks is not None:
        new._backward_hooks = old._backward_hooks
    if old._post_accumulate_grad_hooks is not None:
        new._post_accumulate_grad_hooks = old._post_accumulate_grad_hooks


def load_pre_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [getattr(wrapper, "hook", wrapper) for wrapper in module._load_state_dict_pre_hooks.values()]


def unsaved_keys(pretrained: nn.Module) -> set[str]:
    """The tensors that a Hugging Face model leaves out when it is saved, and computes anew when it is loaded."""
    return {*(getattr(pretrained, "_keys_to_ignore_on_save", None) or ())}


def leave_unsaved(pretrained: nn.Module, key: str) -> None:
    vars(pretrained)["_keys_to_ignore_on_save"] = unsaved_keys(pretrained) | {key}


def uncompiled_path(path: str) -> str:
    """A submodule's name without the wrappers that `torch.compile` has put on the way to it."""
    return ".".join(step for step in path.split(".") if step != WRAPPED)


def is_compiled(root: nn.Module) -> bool:
    """Whether `torch.compile` has been applied to any part of `root`."""
    return any(
        module._compiled_call_impl is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
        or hasattr(getattr(module, "training_step", None), "_torchdynamo_orig_callable")
        for module in root.modules()
    )


def without_recomputation() -> AbstractContextManager[None]:
    """Have `torch.utils.checkpoint` just call its function, so that forward hooks run once. torch has no switch."""
    # From torch 2.14 the generator that is called has a longer name.
    generators = [
        name for name in vars(checkpoint) if name.startswith("_checkpoint_without_reentrant_generator")
    ]
    return _patched_checkpoint(
        lambda function, _, *arguments: function(*arguments),
        dict.fromkeys(generators, lambda *_, **__: (None for _ in range(1))),
    )


def without_reentrancy() -> AbstractContextManager[None]:
    """Have `torch.utils.checkpoint` always record its graph. The reentrant form hides the layers from autograd."""

    def recorded(function: Callable[..., Any], same_random_numbers: bool, *arguments: Any) -> Any:
        return checkpoint.checkpoint(
            function, *arguments, use_reentrant=False, preserve_rng_state=same_random_numbers
        )

    return _patched_checkpoint(recorded, {})


@contextmanager
def _patched_checkpoint(reentrant: Callable[..., Any], others: dict[str, Any]) -> Iterator[None]:
    names, patches = vars(checkpoint), {"CheckpointFunction": SimpleNamespace(apply=reentrant), **others}
    saved = {name: names[name] for name in patches}
    names.update(patches)
    try:
        yield
    finally:
        names.update(saved)


def unwatched() -> AbstractContextManager[Any]:
    """Within it, no watch sees the operations or slows them down."""
    return _disable_current_modes()


class WriteWatch(TorchDispatchMode):
    """Within `with`, sees each tensor that an operation is about to change in place."""

    def before_write(self, tensor: Tensor) -> None:
        raise NotImplementedError

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for at, argument in enumerate(operation._schema.arguments) if operation._schema.is_mutable else ():
            if argument.alias_info and argument.alias_info.is_write:
                value = args[at] if at < len(args) else (kwargs or {}).get(argument.name)
                for each in value if isinstance(value, list | tuple) else [value]:
                    if isinstance(each, Tensor):
                        self.before_write(each)
        return operation(*args, **kwargs or {})


class OperationWatch(TorchDispatchMode):
    """Within `with`, sees each basic operation of a forward pass, beneath autograd and autocast."""

    def viewed(self, tensor: Tensor, result: Any) -> None:
        """Called before `after`, for an operation whose results share the memory of `tensor`."""

    def execute(self, operation: Callable[[], Any]) -> Any:
        return operation()

    def after(self, name: str, arguments: dict[str, Any], result: Any) -> None:
        """`arguments` are named as in the operation's signature, with its defaults filled in."""

    def composite(self, whole: Callable[[], Any], in_parts: Callable[[], Any], inputs: Any) -> Any:
        """Run an operation that torch defines by basic ones, but for which this device has a kernel of its own.

        MPS has one for `linear`. By default the definition is run, so that every device shows the same operations.
        """
        with self:
            return in_parts()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        whole = partial(operation, *args, **kwargs or {})
        if torch._C._current_graph_task_id() >= 0:  # a step that takes gradients of its own
            return whole()
        definition = torch.DispatchKey.CompositeImplicitAutograd
        if torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), definition):

            def in_parts() -> Any:
                # A function mode, such as that of `torch.set_default_device`, would call the operation whole again.
                with torch._C.DisableTorchFunction():
                    return operation._op_dk(definition, *args, **kwargs or {})

            return self.composite(whole, in_parts, args)
        result = self.execute(whole)
        arguments = {each.name: each.default_value for each in operation._schema.arguments}
        arguments |= dict(zip(arguments, args, strict=False)) | (kwargs or {})
        if operation.is_view:
            self.viewed(args[0], result)
        self.after(operation.overloadpacket.__name__, arguments, result)
        return result


# The fit loop's position


def loop_stage(trainer: Trainer) -> Stage:
    """Where in its round of steps, validation and epoch ends the fit loop stands."""
    epochs: Any = trainer.fit_loop.epoch_progress.current
    loop = trainer.fit_loop.epoch_loop
    batches: Any = loop.batch_progress.current
    if epochs.ready > epochs.started or batches.ready > batches.processed:
        return "in step"
    if epochs.started == epochs.processed:
        return "epoch end" if epochs.processed > epochs.completed else "between epochs"
    if trainer.validating:
        return "after validation" if loop.val_loop.batch_progress.is_last_batch else "before validation"
    return "before validation" if batches.processed > batches.completed else "between steps"


def epochs_started(trainer: Trainer) -> int:
    return int(trainer.fit_loop.epoch_progress.state_dict()["current"]["started"])


def continue_loop(trainer: Trainer, stage: Stage, started: int) -> None:
    """Make a restored fit loop go on from `stage` of the last of `started` epochs. Call it in `on_train_start`.

    Left to itself, Lightning skips or repeats validation, epoch hooks and plateau steps there. It keeps the
    cases that cannot be exact: a step that was cut short, or a loader that cannot say where it was.
    """
    fit: Any = trainer.fit_loop
    loop = fit.epoch_loop
    batches_done = loop._num_ready_batches_reached()
    resumable = all(hasattr(loader, "load_state_dict") for loader in fit._combined_loader.flattened)
    if stage == "in step" or not (batches_done or resumable):
        return
    for each in (fit, loop, loop.val_loop):
        each.on_iteration_done()
    _set_epochs(trainer, started, finished=started - 1)
    if batches_done and stage in ("epoch end", "between epochs"):
        if stage == "epoch end":
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        _set_epochs(trainer, started, finished=started)
        return

    # A module that counts its steps in configure_optimizers has made the loaders before their state came.
    if states := fit._combined_loader_states_to_load:
        fit._combined_loader._load_state_dicts(states)
        fit._combined_loader_states_to_load = []
        iter(fit._data_fetcher)
    fit._restart_stage = RestartStage.RESTARTED_MID_EPOCH
    fit._resuming_from_checkpoint = True

    def finish_step() -> None:
        del loop.reset
        if loop.batch_progress.current.completed < loop.batch_progress.current.processed:
            loop.batch_progress.increment_completed()
        if stage in ("before validation", "after validation"):
            loop._skip_next_val = stage == "after validation"
            loop.on_advance_end(fit._data_fetcher)

    # In the place of the epoch's one call of `reset`, which would clear its counters.
    loop.reset = finish_step


def _set_epochs(trainer: Trainer, started: int, finished: int) -> None:
    counts = {"ready": started, "started": started, "processed": finished, "completed": finished}
    trainer.fit_loop.epoch_progress.load_state_dict({"total": counts, "current": counts})
